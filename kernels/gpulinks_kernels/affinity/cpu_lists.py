"""Row updates on edge lists, shared by the sparse and the pruned Numba steps."""

import numpy as np

from gpulinks_kernels.affinity.cpu_rows import init_top_scores, reduce_top_scores, update_top_scores
from gpulinks_kernels.simd import (
    VECTOR_WIDTH,
    fma,
    jit_inline,
    load_masked,
    load_vector,
    maximum,
    prefetch,
    store_masked,
)

Array = np.ndarray
EdgeLists = tuple[Array, Array, Array, Array]
"""Flat arrays of each edge's similarity, responsibility, availability and column."""
RowSummary = tuple[float, int, float, float]
"""The result of `reduce_top_scores`."""
PREFETCH_DISTANCE = 1024


@jit_inline
def gather_support(support: Array, columns: Array, gathered: Array) -> None:
    for edge in range(len(columns)):
        gathered[edge] = support[columns[edge]]


@jit_inline
def update_availabilities(
    edge_lists: EdgeLists,
    first: int,
    last: int,
    gathered: Array,
    gathered_offset: int,
    self_score: float,
    damping: float,
) -> RowSummary:
    """Update the availabilities of edges `first:last`. `gathered[gathered_offset:]` holds their columns' support."""
    similarity, responsibility, availability, columns = edge_lists
    top_scores = init_top_scores()
    for offset in range(first, last, VECTOR_WIDTH):
        prefetch(similarity, offset + PREFETCH_DISTANCE)
        prefetch(responsibility, offset + PREFETCH_DISTANCE)
        prefetch(availability, offset + PREFETCH_DISTANCE)
        prefetch(columns, offset + PREFETCH_DISTANCE)
        remaining = last - offset
        support_values = load_vector(gathered, gathered_offset + offset - first, VECTOR_WIDTH)
        a_undamped = support_values - maximum(load_masked(responsibility, offset, remaining, 0), 0)
        s_values = load_masked(similarity, offset, remaining, 0)
        top_scores = update_top_scores(availability, offset, remaining, damping, a_undamped, s_values, top_scores)
    return reduce_top_scores(top_scores, self_score)


@jit_inline
def update_responsibilities(edge_lists: EdgeLists, first: int, last: int, summary: RowSummary, damping: float) -> None:
    """Update the responsibilities of edges `first:last`."""
    similarity, responsibility, _, _ = edge_lists
    _, argmax, row_max, margin = summary
    for offset in range(first, last, VECTOR_WIDTH):
        remaining = last - offset
        increment = (load_masked(similarity, offset, remaining, 0) - row_max) * (1 - damping)
        r_values = fma(load_masked(responsibility, offset, remaining, 0), damping, increment)
        store_masked(responsibility, offset, remaining, r_values)
    if margin > 0:
        responsibility[first + argmax] += margin * (1 - damping)


@jit_inline
def scatter_positive(responsibility: Array, columns: Array, positive_edges: Array, sums: Array) -> None:
    """Add positive responsibilities to `sums`. They are rare, so a branchless compaction first avoids cache misses."""
    positive_count = np.uint64(0)
    for edge in range(len(columns)):
        positive_edges[positive_count] = edge
        positive_count += np.uint64(responsibility[edge] > 0)
    for edge in positive_edges[:positive_count]:
        sums[columns[edge]] += responsibility[edge]
