"""Message passing on a dense matrix, in Numba."""

import numpy as np
import torch

from gpulinks_kernels import simd
from gpulinks_kernels.affinity.cpu_rows import (
    RowPartitions,
    TopScores,
    init_top_scores,
    reduce_top_scores,
    update_top_scores,
)
from gpulinks_kernels.affinity.messages import Edges
from gpulinks_kernels.simd import VECTOR_WIDTH, fma, jit_inline, jit_kernel, load_masked, maximum, store_masked

Array = np.ndarray


class DenseMessages:
    """Keeps responsibilities in factored form: a step is memory-bound, and they would be two fifths of its traffic.

    A step adds s(i,k) minus row i's maximum score to each r(i,k), except at the argmax k. Therefore

        r(i,k) = scale * s(i,k) - damped_maxima(i)

    plus a correction for the few k that have ever been the argmax of row i.
    """

    def __init__(self, edges: Edges, damping: float) -> None:
        point_count = len(edges.similarity)
        self.edges, self.damping, self.scale = edges, damping, 0.0
        # NumPy allocates huge pages.
        self.availability = np.zeros((point_count, point_count), np.float32)
        np.fill_diagonal(self.availability, -np.inf)
        self.partitions = RowPartitions(point_count, point_count**2, edges_per_partition=1 << 19)
        self.damped_maxima = np.zeros(point_count, np.float32)
        self.argmax_columns = np.full((point_count, 2), -1, np.int32)
        self.corrections = np.zeros((point_count, 2), np.float32)

    def update_messages(self, support: torch.Tensor, self_scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self.argmax_columns[:, -1].max() >= 0:  # A row has no free slot for another argmax column.
            self.argmax_columns = np.pad(self.argmax_columns, ((0, 0), (0, 8)), constant_values=-1)
            self.corrections = np.pad(self.corrections, ((0, 0), (0, 8)))
        previous_scale, self.scale = self.scale, self.damping * self.scale + 1 - self.damping
        factors = np.array([self.damping, previous_scale, self.scale], np.float32)
        state = (
            self.edges.similarity.numpy(),
            self.availability,
            self.damped_maxima,
            self.argmax_columns,
            self.corrections,
        )
        return self.partitions.run_kernel(_update_dense, support, self_scores, *factors, *state)


@jit_kernel
def _update_dense(
    counter: Array,
    support: Array,
    self_scores: Array,
    max_scores: Array,
    positive_sums: Array,
    damping: float,
    previous_scale: float,
    scale: float,
    similarity: Array,
    availability: Array,
    damped_maxima: Array,
    argmax_columns: Array,
    corrections: Array,
) -> None:
    point_count = len(self_scores)
    vectorized_count = point_count - point_count % VECTOR_WIDTH
    while True:
        partition = simd.fetch_and_increment(counter)
        if partition >= len(positive_sums):
            return
        sums = positive_sums[partition]
        sums[:] = 0
        start_row = point_count * partition // len(positive_sums)
        stop_row = point_count * (partition + 1) // len(positive_sums)
        for row in range(start_row, stop_row):
            s_row, a_row, row_max = similarity[row], availability[row], damped_maxima[row]
            _preapply_corrections(
                s_row, a_row, support, argmax_columns[row], corrections[row], damping, previous_scale, row_max
            )
            top_scores = init_top_scores()
            for column in range(0, vectorized_count, VECTOR_WIDTH):
                simd.prefetch(s_row, column + point_count)
                simd.prefetch(a_row, column + point_count)
                top_scores = _update_dense_availabilities(
                    s_row, a_row, support, column, VECTOR_WIDTH, damping, previous_scale, row_max, top_scores
                )
            top_scores = _update_dense_availabilities(
                s_row,
                a_row,
                support,
                vectorized_count,
                point_count - vectorized_count,
                damping,
                previous_scale,
                row_max,
                top_scores,
            )
            max_scores[row], argmax, new_max, margin = reduce_top_scores(top_scores, self_scores[row])
            damped_maxima[row] = row_max = row_max + (new_max - row_max) * (1 - damping)
            saved_diagonal = sums[row]
            for column in range(0, vectorized_count, VECTOR_WIDTH):
                _accumulate_positive(s_row, sums, column, VECTOR_WIDTH, scale, row_max)
            _accumulate_positive(s_row, sums, vectorized_count, point_count - vectorized_count, scale, row_max)
            sums[row] = saved_diagonal
            _update_corrections(argmax_columns[row], corrections[row], damping, argmax, margin)
            _accumulate_corrections(s_row, sums, argmax_columns[row], corrections[row], scale, row_max)


@jit_inline
def _update_dense_availabilities(
    similarity: Array,
    availability: Array,
    support: Array,
    offset: int,
    remaining: int,
    damping: float,
    scale: float,
    row_max: float,
    top_scores: TopScores,
) -> TopScores:
    s_values = load_masked(similarity, offset, remaining, 0)
    support_values = load_masked(support, offset, remaining, 0)
    a_undamped = support_values - maximum(fma(s_values, scale, -row_max), 0)
    return update_top_scores(availability, offset, remaining, damping, a_undamped, s_values, top_scores)


@jit_inline
def _accumulate_positive(
    similarity: Array, sums: Array, offset: int, remaining: int, scale: float, row_max: float
) -> None:
    r_values = fma(load_masked(similarity, offset, remaining, 0), scale, -row_max)
    store_masked(sums, offset, remaining, load_masked(sums, offset, remaining, 0) + maximum(r_values, 0))


@jit_inline
def _preapply_corrections(
    similarity: Array,
    availability: Array,
    support: Array,
    argmax_columns: Array,
    corrections: Array,
    damping: float,
    scale: float,
    row_max: float,
) -> None:
    """Add the effect of `corrections` to `availability` in advance, because the vectorized pass ignores them."""
    for slot, column in enumerate(argmax_columns):
        if column < 0:
            break
        uncorrected = scale * similarity[column] - row_max
        a_undamped = support[column] - max(uncorrected + corrections[slot], 0)
        a_uncorrected = support[column] - max(uncorrected, 0)
        availability[column] += (min(a_undamped, 0) - min(a_uncorrected, 0)) * (1 - damping) / damping


@jit_inline
def _update_corrections(argmax_columns: Array, corrections: Array, damping: float, argmax: int, margin: float) -> None:
    for slot in range(len(argmax_columns)):
        corrections[slot] *= damping
        if margin > 0 and (argmax_columns[slot] == argmax or argmax_columns[slot] < 0):
            argmax_columns[slot] = argmax
            corrections[slot] += margin * (1 - damping)
            margin = 0


@jit_inline
def _accumulate_corrections(
    similarity: Array, sums: Array, argmax_columns: Array, corrections: Array, scale: float, row_max: float
) -> None:
    for slot, column in enumerate(argmax_columns):
        if column < 0:
            break
        uncorrected = scale * similarity[column] - row_max
        sums[column] += max(uncorrected + corrections[slot], 0) - max(uncorrected, 0)
