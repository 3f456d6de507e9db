"""Message passing on a dense matrix that visits only the edges that can affect the result.

A score a(i,k) + s(i,k) is at most s(i,k). While s(i,k) is below the two highest scores of row i, the edge is not the
argmax and has no positive responsibility, and its messages are determined by its row and column:

    r(i,k) = scale * s(i,k) - damped_maxima(i)        a(i,k) = default_availability(k)

Each row therefore lists only its edges above a threshold, which is lowered when its scores fall. That is typically a
few percent of the edges.
"""

import numpy as np
import torch

from gpulinks_kernels.affinity.cpu_dense import DenseMessages
from gpulinks_kernels.affinity.cpu_lists import (
    EdgeLists,
    gather_support,
    scatter_positive,
    update_availabilities,
    update_responsibilities,
)
from gpulinks_kernels.affinity.cpu_rows import RowPartitions
from gpulinks_kernels.affinity.messages import MAX_AVAILABILITY, Edges
from gpulinks_kernels.simd import (
    VECTOR_WIDTH,
    allocate_aligned,
    broadcast_scalar,
    fetch_and_increment,
    jit_inline,
    jit_kernel,
    load_masked,
    maximum,
    reduce_min,
    select_less,
)

Array = np.ndarray
# A listed edge costs four times the memory and time of a dense one, so longer lists give no speedup.
MAX_LISTED_FRACTION = 1 / 4
_LOWEST_FINITE = float(np.finfo(np.float32).min)


class PrunedMessages:
    def __init__(self, edges: Edges, damping: float) -> None:
        point_count = len(edges.similarity)
        self.similarity, self.damping, self.scale = edges.similarity.numpy(), damping, 0.0
        self.partitions = RowPartitions(point_count, point_count**2, edges_per_partition=1 << 19)
        capacity = int(MAX_LISTED_FRACTION * point_count**2)
        # Unlike NumPy, torch does not request huge pages, so memory is committed only as the lists grow.
        dtypes = (torch.float32, torch.float32, torch.float32, torch.uint32)
        self.edge_lists = tuple(torch.empty(capacity, dtype=dtype, device="cpu").numpy() for dtype in dtypes)
        bounds = np.linspace(0, capacity, len(self.partitions) + 1).astype(np.int64)
        self.free_ranges = np.stack([bounds[:-1], bounds[1:]], 1)
        """int64 [partitions, 2]: the start and end of each partition's unallocated range in `edge_lists`."""
        self.list_bounds = np.zeros((point_count, 3), np.int64)
        """int64 [n, 3]: the start and end of each row's list, and the end of its allocated range."""
        self.thresholds = np.full(point_count, np.inf, np.float32)
        self.damped_maxima = np.zeros(point_count, np.float32)
        self.default_availability = np.zeros(point_count, np.float32)

    def update_messages(
        self, support: torch.Tensor, self_scores: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Run one step as in `definition`, or return None if the edge lists exceed their capacity."""
        _update_default_availability(self.default_availability, support.numpy(), np.float32(1 - self.damping))
        state = (
            self.similarity,
            self.edge_lists,
            self.list_bounds,
            self.free_ranges,
            self.thresholds,
            self.damped_maxima,
            self.default_availability,
        )
        outputs = self.partitions.run_kernel(
            _update_pruned, support, self_scores, np.float32(self.damping), np.float32(self.scale), *state
        )
        self.scale += (1 - self.scale) * (1 - self.damping)
        return None if any(start > end for start, end in self.free_ranges.tolist()) else outputs


class AdaptiveMessages:
    """Starts pruned. If the edge lists overflow, as with a few large clusters, replays all steps on every edge."""

    def __init__(self, edges: Edges, damping: float) -> None:
        self.edges, self.damping = edges, damping
        self.messages: PrunedMessages | DenseMessages = PrunedMessages(edges, damping)
        self.history: list[tuple[Array, Array]] = []

    def update_messages(self, support: torch.Tensor, self_scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if (outputs := self.messages.update_messages(support, self_scores)) is None:
            self.messages = DenseMessages(self.edges, self.damping)
            while self.history:
                self.messages.update_messages(*map(torch.from_numpy, self.history.pop(0)))
            return self.messages.update_messages(support, self_scores)
        if isinstance(self.messages, PrunedMessages):
            self.history.append((support.numpy().copy(), self_scores.numpy().copy()))
        return outputs


@jit_kernel
def _update_default_availability(default_availability: Array, support: Array, rate: np.float32) -> None:
    for column in range(len(default_availability)):
        default_availability[column] += (
            min(support[column], np.float32(MAX_AVAILABILITY)) - default_availability[column]
        ) * rate


@jit_kernel
def _update_pruned(
    counter: Array,
    support: Array,
    self_scores: Array,
    max_scores: Array,
    positive_sums: Array,
    damping: float,
    scale: float,
    similarity: Array,
    edge_lists: EdgeLists,
    list_bounds: Array,
    free_ranges: Array,
    thresholds: Array,
    damped_maxima: Array,
    default_availability: Array,
) -> None:
    point_count = len(self_scores)
    gathered, column_buffer = allocate_aligned(point_count + VECTOR_WIDTH), np.empty(point_count + 1, np.uint32)
    _, responsibility, _, columns = edge_lists
    while True:
        partition = fetch_and_increment(counter)
        if partition >= len(positive_sums):
            return
        sums = positive_sums[partition]
        sums[:] = 0
        start_row = point_count * partition // len(positive_sums)
        stop_row = point_count * (partition + 1) // len(positive_sums)
        for row in range(start_row, stop_row):
            gather_support(support, columns[list_bounds[row, 0] : list_bounds[row, 1]], gathered)
            step_damping = np.float32(damping)
            while True:
                first, last = list_bounds[row, 0], list_bounds[row, 1]
                summary = update_availabilities(edge_lists, first, last, gathered, 0, self_scores[row], step_damping)
                max_scores[row], _, row_max, margin = summary
                required_threshold = min(max_scores[row], row_max - margin)
                if not thresholds[row] > required_threshold:  # Negated so that NaN from an overflow also ends the loop.
                    break
                threshold = min(
                    required_threshold if last > first else np.inf, _lower_threshold(similarity[row], thresholds[row])
                )
                added_count = _find_columns_between(similarity[row], row, threshold, thresholds[row], column_buffer)
                if not _reserve_capacity(edge_lists, list_bounds[row], free_ranges[partition], added_count):
                    return
                _append_edges(
                    edge_lists,
                    list_bounds[row],
                    column_buffer[:added_count],
                    similarity[row],
                    scale,
                    damped_maxima[row],
                    default_availability,
                )
                thresholds[row], step_damping = threshold, np.float32(1)  # The availabilities are already updated.
            update_responsibilities(edge_lists, first, last, summary, damping)
            damped_maxima[row] += (row_max - damped_maxima[row]) * (1 - damping)
            scatter_positive(responsibility[first:last], columns[first:last], column_buffer, sums)


@jit_inline
def _lower_threshold(similarity: Array, threshold: float) -> float:
    """Return a threshold that adds some tens of edges: at least one per vector element."""
    maxima = broadcast_scalar(-np.inf, VECTOR_WIDTH)
    for offset in range(0, len(similarity), VECTOR_WIDTH):
        s_values = load_masked(similarity, offset, len(similarity) - offset, -np.inf)
        maxima = maximum(maxima, select_less(s_values, threshold, s_values, -np.inf))
    return reduce_min(maxima)


@jit_inline
def _find_columns_between(similarity: Array, row: int, low: float, high: float, column_buffer: Array) -> int:
    column_count, low = np.uint64(0), max(low, _LOWEST_FINITE)
    for column in range(len(similarity)):
        column_buffer[column_count] = column
        column_count += np.uint64((similarity[column] >= low) & (similarity[column] < high) & (column != row))
    return np.int64(column_count).item()


@jit_inline
def _reserve_capacity(edge_lists: EdgeLists, bounds: Array, free_range: Array, added_count: int) -> bool:
    """Relocate a list if `added_count` more edges exceed its capacity. Return False if `free_range` is exhausted."""
    first, last, end = bounds[0], bounds[1], bounds[2]
    if last + added_count <= end:
        return True
    target = free_range[0]
    free_range[0] += (last - first + added_count) * 3 // 2
    if free_range[0] > free_range[1]:
        return False
    similarity, responsibility, availability, columns = edge_lists
    for old_index in range(first, last):
        new_index = target + old_index - first
        similarity[new_index], responsibility[new_index] = similarity[old_index], responsibility[old_index]
        availability[new_index], columns[new_index] = availability[old_index], columns[old_index]
    bounds[0], bounds[1], bounds[2] = target, target + last - first, free_range[0]
    return True


@jit_inline
def _append_edges(
    edge_lists: EdgeLists,
    bounds: Array,
    added_columns: Array,
    similarity_row: Array,
    scale: float,
    row_max: float,
    default_availability: Array,
) -> None:
    similarity, responsibility, availability, columns = edge_lists
    for column in added_columns:
        offset = bounds[1]
        similarity[offset], responsibility[offset] = similarity_row[column], scale * similarity_row[column] - row_max
        availability[offset], columns[offset] = default_availability[column], column
        bounds[1] += 1
