"""Shared by the Numba steps: row partitioning, and tracking of a row's two highest scores."""

from functools import partial
from typing import Any

import numpy as np
import torch

from gpulinks_kernels import simd
from gpulinks_kernels.affinity.messages import MAX_AVAILABILITY
from gpulinks_kernels.simd import (
    VECTOR_WIDTH,
    broadcast_scalar,
    fma,
    jit_inline,
    load_masked,
    maximum,
    minimum,
    select_less,
    store_masked,
)
from gpulinks_kernels.threads import run_on_threads

Array = np.ndarray
TopScores = tuple[Any, Any, Any, Any]
"""Per vector element: the highest score, the second highest, the index of the highest, and the next index."""
_MAX_PARTITIONS = 16


class RowPartitions:
    """Row ranges with separate sums. They depend only on the data, so results do not depend on the thread count."""

    def __init__(self, point_count: int, edge_count: int, edges_per_partition: int) -> None:
        partition_count = min(max(edge_count // max(edges_per_partition, 4 * point_count), 1), _MAX_PARTITIONS)
        # Round down to a power of two, which common thread counts divide evenly.
        self._partial_sums = np.empty((1 << partition_count.bit_length() - 1, point_count), np.float32)

    def __len__(self) -> int:
        return len(self._partial_sums)

    def run_kernel(
        self, kernel: Any, support: torch.Tensor, self_scores: torch.Tensor, *arguments: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Run `kernel` on all partitions. Returns the maximum scores and the positive sums, both float32 [n]."""
        max_scores = np.empty(len(self_scores), np.float32)
        # A step can take under a millisecond, so threads claim partitions without returning to Python.
        task = partial(
            kernel,
            np.zeros(1, np.int64),
            support.numpy(),
            self_scores.numpy(),
            max_scores,
            self._partial_sums,
            *arguments,
        )
        run_on_threads(task, torch.get_num_threads() if len(self) > 1 else 1)
        partial_sums = self._partial_sums
        # torch sums on all threads but has a higher call overhead.
        positive_sums = (
            torch.from_numpy(partial_sums.sum(0))
            if partial_sums.size < 1 << 18
            else torch.from_numpy(partial_sums).sum(0)
        )
        return torch.from_numpy(max_scores), positive_sums


@jit_inline
def init_top_scores() -> TopScores:
    return (
        broadcast_scalar(-np.inf, VECTOR_WIDTH),
        broadcast_scalar(-np.inf, VECTOR_WIDTH),
        simd.make_element_indexes(),
        simd.make_element_indexes(),
    )


@jit_inline
def update_top_scores(
    availability: Array,
    offset: int,
    remaining: int,
    damping: float,
    a_undamped: Any,
    s_values: Any,
    top_scores: TopScores,
) -> TopScores:
    """Update one vector of availabilities and merge the resulting scores into `top_scores`."""
    a_values = fma(
        load_masked(availability, offset, remaining, -np.inf),
        damping,
        minimum(a_undamped, MAX_AVAILABILITY) * (1 - damping),
    )
    store_masked(availability, offset, remaining, a_values)
    first, second, max_indexes, next_indexes = top_scores
    score = a_values + s_values
    second = maximum(second, minimum(first, score))
    return (
        maximum(first, score),
        second,
        select_less(first, score, next_indexes, max_indexes),
        next_indexes + VECTOR_WIDTH,
    )


@jit_inline
def reduce_top_scores(top_scores: TopScores, self_score: float) -> tuple[float, int, float, float]:
    """Return a row's highest edge score, its index, the row maximum including `self_score`, and a margin.

    All edges but the argmax compete with the row maximum; the argmax competes with the row maximum minus the margin.
    """
    first, second, max_indexes, _ = top_scores
    max_score = simd.reduce_max(first)
    argmax = simd.reduce_min(select_less(first, max_score, np.inf, max_indexes))
    second_max = simd.reduce_max(
        select_less(max_indexes, argmax, first, select_less(argmax, max_indexes, first, second))
    )
    return max_score, int(argmax), max(max_score, self_score), max(max_score, self_score) - max(second_max, self_score)
