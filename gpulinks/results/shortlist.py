"""Approximate top-k candidates from a large inverted index, and their exact scores.

Frequent terms have the most entries and contribute least to a cosine, so only the highest-weight prefix of their
posting lists is read. The loops are compiled because they access a few thousand of millions of rows, which
vectorizes poorly.
"""

import numpy as np
from numpy.typing import NDArray

from gpulinks.results.postings import Postings, count_block_rows, find_keys, select_top_rows_with_ties
from gpulinks.results.tables import split_by_range
from gpulinks_kernels.caching import jit_cached
from gpulinks_kernels.simd import prefetch

FloatArray = NDArray[np.float32]
# The first access to each row and each posting list is a cache miss, so they are prefetched.
_PREFETCH_ROW_DISTANCE = 6
_CACHE_LINE_ELEMENTS = 16


def select_candidates(
    postings: Postings, keys: NDArray[np.int64], weights: FloatArray, entry_budget: float, count: int
) -> NDArray[np.intp]:
    """Return the `count` rows with the highest partial scores over about `entry_budget` entries, by ascending index."""
    lookups = [find_keys(block, keys) for block in postings.blocks]
    total_lengths = sum(lengths for _, lengths in lookups)
    read_fractions = np.ones(len(keys))
    if np.sum(total_lengths) > entry_budget:
        # Each key's budget is proportional to its contribution to the query's squared norm.
        squares = np.where(total_lengths, weights**2, 0).clip(min=1e-12)
        read_fractions = np.minimum(entry_budget * squares / squares.sum() / np.maximum(total_lengths, 1), 1)
    scratch = np.zeros(max(map(count_block_rows, postings.blocks)), np.float32)
    block_results = []
    for block, start, (key_indexes, lengths) in zip(postings.blocks, postings.starts, lookups, strict=False):
        spans = block["offsets"][key_indexes], np.ceil(lengths * read_fractions).astype(np.int64)
        block_results.append(_accumulate_spans(block["rows"], block["weights"], *spans, weights, start, scratch))
    rows, sums = map(np.concatenate, zip(*block_results, strict=True))
    if len(rows) > count:
        rows = rows.take(select_top_rows_with_ties(sums, count))
    return np.sort(rows)


def compute_exact_scores(
    postings: Postings, keys: NDArray[np.int64], weights: FloatArray, rows: NDArray[np.intp]
) -> FloatArray:
    """Return the inner products of the query with the sorted `rows`. Requires blocks built with `keep_rows=True`."""
    scores = [np.empty(0, np.float32)]
    for block_index, local_rows in split_by_range(rows, postings.starts):
        block = postings.blocks[block_index]
        key_indexes, lengths = find_keys(block, keys)
        query = np.zeros(len(block["keys"]), np.float32)
        np.add.at(query, key_indexes[lengths > 0], weights[lengths > 0])
        entries = block["row_entries"]
        scores.append(_dot_rows(block["row_offsets"], entries, entries.view(np.float32), local_rows, query))
    return np.concatenate(scores)


@jit_cached
def _accumulate_spans(
    rows: NDArray[np.int32],
    weights: FloatArray,
    starts: NDArray[np.int64],
    lengths: NDArray[np.int64],
    factors: FloatArray,
    row_offset: int,
    scratch: FloatArray,
) -> tuple[NDArray[np.int64], FloatArray]:
    """Return the rows in the spans, plus `row_offset`, and their weighted sums. `scratch` is 0 on entry and exit."""
    result_rows, sums, count = np.empty(lengths.sum(), np.int64), np.empty(lengths.sum(), np.float32), 0
    for span in range(len(starts)):
        if span + 1 < len(starts):
            for entry in range(starts[span + 1], starts[span + 1] + min(lengths[span + 1], 256), _CACHE_LINE_ELEMENTS):
                prefetch(rows, entry)
                prefetch(weights, entry)
        # Unsigned indexes avoid Numba's check for negative indexes.
        factor = factors[span]
        for entry in range(np.uint64(starts[span]), np.uint64(starts[span] + lengths[span])):
            scratch[np.uint32(rows[entry])] += factor * weights[entry]
    for span in range(len(starts)):
        for row in rows[starts[span] : starts[span] + lengths[span]]:
            value = scratch[np.uint32(row)]
            result_rows[np.uint64(count)], sums[np.uint64(count)] = row_offset + row, value
            count += value > 0
            scratch[np.uint32(row)] = 0
    return result_rows[:count], sums[:count]


@jit_cached
def _dot_rows(
    offsets: NDArray[np.int64], keys: NDArray[np.int32], weights: FloatArray, rows: NDArray[np.intp], query: FloatArray
) -> FloatArray:
    """`keys` and `weights` are int32 and float32 views of the same interleaved pairs."""
    scores = np.empty(len(rows), np.float32)
    starts, ends = offsets[rows], offsets[rows + 1]
    for index in range(len(rows)):
        prefetch_index = min(index + _PREFETCH_ROW_DISTANCE, len(rows) - 1)
        for entry in range(2 * starts[prefetch_index], 2 * ends[prefetch_index], _CACHE_LINE_ELEMENTS):
            prefetch(weights, entry)
        total = np.float32(0)
        for entry in range(np.uint64(2 * starts[index]), np.uint64(2 * ends[index]), np.uint64(2)):
            total += query[np.uint32(keys[entry])] * weights[entry + np.uint64(1)]
        scores[index] = total
    return scores
