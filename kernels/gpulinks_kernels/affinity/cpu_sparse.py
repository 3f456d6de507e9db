"""Message passing on a sparse graph, in Numba."""

import numpy as np
import torch

from gpulinks_kernels.affinity.cpu_lists import (
    PREFETCH_DISTANCE,
    EdgeLists,
    gather_support,
    scatter_positive,
    update_availabilities,
    update_responsibilities,
)
from gpulinks_kernels.affinity.cpu_rows import RowPartitions
from gpulinks_kernels.affinity.messages import Edges, Messages
from gpulinks_kernels.simd import VECTOR_WIDTH, allocate_aligned, fetch_and_increment, jit_kernel

Array = np.ndarray


class SparseMessages(Messages):
    def __init__(self, edges: Edges, damping: float, bound: float) -> None:
        super().__init__(edges, damping, bound)
        assert edges.offsets is not None
        self._buffer_size = max(PREFETCH_DISTANCE, int(edges.offsets.diff().max()))
        self._partitions = RowPartitions(len(edges.offsets) - 1, len(edges.similarity), edges_per_partition=1 << 16)

    def update_messages(self, support: torch.Tensor, self_scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        edges = self.edges
        tensors = (edges.similarity, self.responsibility, self.availability, edges.columns, edges.offsets)
        *values, columns, offsets = (tensor.numpy() for tensor in tensors if tensor is not None)
        edge_lists = (*values, columns.view(np.uint32))
        return self._partitions.run_kernel(
            _update_sparse, support, self_scores, np.float32(self.damping), edge_lists, offsets, self._buffer_size
        )


@jit_kernel
def _update_sparse(
    counter: Array,
    support: Array,
    self_scores: Array,
    max_scores: Array,
    positive_sums: Array,
    damping: float,
    edge_lists: EdgeLists,
    offsets: Array,
    buffer_size: int,
) -> None:
    """Process rows in groups of up to `buffer_size` edges, so that the cache misses of random accesses overlap."""
    point_count = len(self_scores)
    gathered = allocate_aligned(buffer_size + VECTOR_WIDTH)
    positive_edges = np.empty(buffer_size + 1, np.uint32)
    _, responsibility, _, columns = edge_lists
    while True:
        partition = fetch_and_increment(counter)
        if partition >= len(positive_sums):
            return
        sums = positive_sums[partition]
        sums[:] = 0
        start_row = point_count * partition // len(positive_sums)
        partition_end = point_count * (partition + 1) // len(positive_sums)
        while start_row < partition_end:
            stop_row, base = start_row + 1, offsets[start_row]
            while stop_row < partition_end and offsets[stop_row + 1] - base <= buffer_size:
                stop_row += 1
            gather_support(support, columns[base : offsets[stop_row]], gathered)
            for row in range(start_row, stop_row):
                first, last = offsets[row], offsets[row + 1]
                summary = update_availabilities(
                    edge_lists, first, last, gathered, first - base, self_scores[row], damping
                )
                update_responsibilities(edge_lists, first, last, summary, damping)
                max_scores[row] = summary[0]
            scatter_positive(
                responsibility[base : offsets[stop_row]], columns[base : offsets[stop_row]], positive_edges, sums
            )
            start_row = stop_row
