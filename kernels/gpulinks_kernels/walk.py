"""Random walk with restart, for a batch of score vectors.

`random_walk` is the reference definition, for dense scores on any device. An image has a few dozen of some hundred
thousand terms, so `sparse_walk` runs the same iteration on CSR rows on the CPU and keeps only each row's top-k scores.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpulinks_kernels.caching import jit_cached
from gpulinks_kernels.errors import TensorError
from gpulinks_kernels.ragged import SparseRows

_UNTOUCHED = -(1 << 31)
_INFINITY = 0x7F800000
# Sixteen buckets per power of two.
_BUCKET_SHIFT = 32 + 19
_BUCKET_COUNT = 128


@dataclass(frozen=True)
class SparseMatrix(SparseRows):
    """A CSR matrix with `width` columns."""

    width: int


def random_walk(scores: Tensor, transition: Tensor, restart: float, steps: int) -> Tensor:
    """Iterate `state = restart * scores + (1 - restart) * state @ transition`, starting from float `scores` [B, T].

    `transition` [T, T] is dense or sparse; row i holds the transition probabilities from i. Returns [B, T] in the dtype
    of `scores`.
    """
    _check_walk(restart, steps)
    if scores.ndim != 2 or transition.shape != (scores.shape[1], scores.shape[1]):
        shapes = f"{list(scores.shape)}, {list(transition.shape)}"
        raise TensorError(f"expected scores [B, T] and a transition matrix [T, T], got {shapes}")
    state = scores
    for _ in range(steps):
        state = restart * scores + (1 - restart) * (state @ transition)
    if not state.isfinite().all():
        raise TensorError("scores and the transition matrix must not contain NaN or infinity")
    return state


def sparse_walk(scores: SparseMatrix, transition: SparseMatrix, restart: float, steps: int, top_k: int) -> SparseMatrix:
    """Run `random_walk` on sparse `scores` [B, T] and `transition` [T, T], keeping `top_k` scores per row and step.

    Returns a sparse [B, T] matrix; each step produces float32 values and int32 columns.
    """
    _check_walk(restart, steps)
    restart_scores = scores.with_values(scores.values * restart)
    state = scores
    for _ in range(steps):
        state = multiply_top_k(state.with_values(state.values * (1 - restart)), transition, top_k, restart_scores)
    return state


def multiply_top_k(
    left: SparseMatrix, right: SparseMatrix, top_k: int, addend: SparseMatrix | None = None
) -> SparseMatrix:
    """Return the `top_k` largest positive entries of each row of `left @ right + addend`, without materializing it.

    `left` is [B, M], `right` [M, T] and `addend` [B, T]. The result is [B, T] with float32 values, int32 columns and
    int64 offsets. Entries are in descending order, ties by ascending column. Columns of `left` beyond the last row of
    `right` are multiplied by zero.
    """
    if addend is None:
        addend = SparseMatrix(torch.zeros_like(left.offsets), left.columns[:0], left.values[:0], 0)
    if top_k < 1 or len(addend.offsets) != len(left.offsets):
        raise TensorError(
            f"top_k must be positive and addend must have as many rows as left, got top_k={top_k} "
            f"and offsets of length {len(addend.offsets)} and {len(left.offsets)}"
        )
    width = max(right.width, addend.width)
    product = _multiply_top_k(
        _to_csr_arrays(left), _to_csr_arrays(right), _to_csr_arrays(addend), width, min(top_k, max(width, 1))
    )
    if not len(product[0]):
        raise TensorError("a sparse matrix contains NaN or infinity, a column index >= width, or decreasing offsets")
    offsets, columns, values = (torch.from_numpy(array).to(left.values.device) for array in product)
    return SparseMatrix(offsets, columns, values, width)


def _check_walk(restart: float, steps: int) -> None:
    if not 0 <= restart <= 1 or steps < 0:
        raise TensorError(f"restart must be in [0, 1] and steps must not be negative, got {restart} and {steps}")


def _to_csr_arrays(matrix: SparseMatrix) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Convert `matrix`, copying only arrays of another dtype: `right` may be far larger than the part that is read."""
    offsets = np.ascontiguousarray(
        matrix.offsets.numpy(force=True), np.int32 if len(matrix.values) < 2**31 else np.int64
    )
    columns = np.ascontiguousarray(matrix.columns.numpy(force=True), np.int32)
    values = np.ascontiguousarray(matrix.values.numpy(force=True), np.float32)
    if not len(offsets) or not offsets[-1] == len(columns) == len(values):
        raise TensorError(f"offsets must end at len(columns) == len(values), got {len(columns)} and {len(values)}")
    return offsets, columns, values


# The helpers below return -1 for a malformed matrix: raising would make Numba count references in every loop.
@jit_cached
def _multiply_top_k(left, right, addend, width, top_k):  # type: ignore[no-untyped-def]
    left_offsets, left_columns, left_values = left
    row_count = len(left_offsets) - 1
    offsets = np.zeros(row_count + 1, np.int64)
    # Memory pages of these two arrays that no row writes are never committed.
    columns = np.empty(row_count * top_k, np.int32)
    values = np.empty(row_count * top_k, np.float32)
    # No sum is negative zero, so that value marks an untouched column.
    sums = np.full(width, -0.0, np.float32)
    bits = sums.view(np.int32)
    touched = np.empty(width + 1, np.int32)
    keys, sorted_keys = np.empty(width, np.int64), np.empty(width, np.int64)
    buckets = np.empty(_BUCKET_COUNT + 1, np.int64)
    for row in range(row_count):
        touched_count = _add_row(sums, bits, touched, 0, *addend, row, np.float32(1))
        if not 0 <= left_offsets[row] <= left_offsets[row + 1] <= len(left_columns):
            touched_count = -1
        for entry in range(left_offsets[row], left_offsets[row + 1]):
            if touched_count < 0:
                break
            if 0 <= left_columns[entry] < len(right[0]) - 1:
                touched_count = _add_row(
                    sums, bits, touched, touched_count, *right, np.int64(left_columns[entry]), left_values[entry]
                )
        selected_count = (
            -1 if touched_count < 0 else _select_top_k(bits, touched[:touched_count], top_k, keys, sorted_keys, buckets)
        )
        if selected_count < 0:
            return offsets[:0], columns[:0], values[:0]
        offsets[row + 1] = offsets[row] + selected_count
        for index in range(selected_count):
            columns[offsets[row] + index] = ~sorted_keys[index] & 0xFFFFFFFF
            values[offsets[row] + index] = np.int32(sorted_keys[index] >> 32).view(np.float32)
    return offsets, columns[: offsets[row_count]], values[: offsets[row_count]]


@jit_cached
def _add_row(sums, bits, touched, touched_count, offsets, columns, values, row, weight):  # type: ignore[no-untyped-def]
    """Add `weight` times `row` to `sums`, append new columns to `touched`, and return the new `touched_count`."""
    if not 0 <= offsets[row] <= offsets[row + 1] <= len(columns):
        return -1
    # Unsigned indexes avoid Numba's negative-index check.
    for index in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
        column = np.uint32(columns[index])
        if column >= len(sums):
            return -1
        # Branchless: a branch on whether the column is new would be mispredicted half of the time.
        touched[np.uint64(touched_count)] = column
        touched_count += bits[column] == _UNTOUCHED
        sums[column] += weight * values[index] + np.float32(0)
    return touched_count


@jit_cached
def _select_top_k(bits, touched, top_k, keys, sorted_keys, buckets):  # type: ignore[no-untyped-def]
    """Reset the touched sums, write the keys of the `top_k` largest to `sorted_keys`, and return their count.

    Positive floats have the same order as their bit patterns, so a key of those bits and the inverted column sorts
    entries and breaks ties. A counting sort on the leading bits discards most entries and leaves the rest nearly
    sorted.
    """
    positive_count = max_key = 0
    for column in touched:
        value = np.int64(bits[np.uint32(column)])
        bits[np.uint32(column)] = _UNTOUCHED
        if value & 0x7FFFFFFF >= _INFINITY:
            return -1
        keys[np.uint64(positive_count)] = key = value << 32 | ~np.int64(column) & 0xFFFFFFFF
        positive_count += value > 0
        max_key = max(max_key, key)
    buckets[:] = 0
    for index in range(positive_count):
        buckets[np.uint64(min((max_key - keys[index]) >> _BUCKET_SHIFT, _BUCKET_COUNT - 1) + 1)] += 1
    last_bucket = 0
    while last_bucket < _BUCKET_COUNT - 1 and buckets[last_bucket + 1] < min(top_k, positive_count):
        last_bucket += 1
        buckets[last_bucket + 1] += buckets[last_bucket]
    candidate_count = buckets[last_bucket + 1]
    for index in range(positive_count):
        bucket = min((max_key - keys[index]) >> _BUCKET_SHIFT, _BUCKET_COUNT - 1)
        if bucket <= last_bucket:
            sorted_keys[buckets[bucket]] = keys[index]
            buckets[bucket] += 1
    for index in range(1, candidate_count):
        key, insert_index = sorted_keys[index], min(index, top_k)
        while insert_index > 0 and sorted_keys[insert_index - 1] < key:
            sorted_keys[insert_index] = sorted_keys[insert_index - 1]
            insert_index -= 1
        sorted_keys[insert_index] = key
    return min(candidate_count, top_k)
