"""The assignment and update phases of a Lloyd step in Numba: a register-tiled matmul with fused argmin, and a
scatter-add.
"""

from typing import Any

import numpy as np
import torch

from gpulinks_kernels.kmeans.definition import MIN_DISTANCE_RATIO, ClusterSums, compute_error_ratio, find_origin
from gpulinks_kernels.simd import (
    HAS_AVX512,
    VECTOR_WIDTH,
    allocate_aligned,
    broadcast_scalar,
    fma,
    jit_inline,
    jit_kernel,
    load_vector,
    make_element_indexes,
    minimum,
    reduce_min,
    reduce_sum,
    select_less,
    store_vector,
)
from gpulinks_kernels.threads import parallel_for

Array = np.ndarray
# A tile of 6 points by _TILE_CENTROIDS centroids occupies three quarters of the vector registers.
_TILE_POINTS = 6
_TILE_CENTROIDS = 64 if HAS_AVX512 else 16
# Points scored against a block of centroids while it is in the L1 cache.
_GROUP_POINTS = 4 * _TILE_POINTS
# The minimum number of multiply-adds per parallel task.
_GRAIN = 1 << 22


def assign_clusters(points: torch.Tensor, centroids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Assign contiguous float32 `points` [N, D] to `centroids` [k, D].

    Returns int64 labels [N] and float32 squared distances [N].
    """
    point_count = len(points)
    centroid_array, block_count = centroids.numpy(), -(-len(centroids) // _TILE_CENTROIDS)
    origin = find_origin(centroids).numpy()
    blocks, biases = _pack_centroids(centroid_array, origin, block_count * _TILE_CENTROIDS)
    labels, distances = np.empty(point_count, np.int64), np.empty(point_count, np.float32)
    arguments = (points.numpy(), centroid_array, origin, blocks, biases, labels, distances, compute_error_ratio(points))
    parallel_for(_assign_points, point_count, *arguments, grain=max(_GROUP_POINTS, _GRAIN // blocks.size))
    return torch.from_numpy(labels), torch.from_numpy(distances)


def sum_clusters(
    points: torch.Tensor, centroids: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor | None = None
) -> ClusterSums:
    """Sum contiguous float32 `points` [N, D] with `weights` [N] by int64 `labels` [N]."""
    k, column_count = centroids.shape
    # The partitions depend only on the data, so the sums do not depend on the thread count.
    partition_count = min(16, 1 + len(points) // max(4096, 32 * k))
    partials = np.empty((partition_count, k, column_count + 2))
    weight_array = np.empty(0, np.float32) if weights is None else weights.numpy()
    arguments = (points.numpy(), centroids.numpy(), labels.numpy(), weight_array, partials)
    parallel_for(_sum_partitions, partition_count, *arguments)
    sums = partials.sum(0)
    return ClusterSums(*map(torch.as_tensor, (sums[:, :-2], sums[:, -2:-1], sums[:, -1].sum())))


@jit_kernel
def _pack_centroids(centroids: Array, origin: Array, padded_count: int) -> tuple[Array, Array]:
    """Return origin - centroids as flat [blocks, D, _TILE_CENTROIDS], and half their squared norms, padded with inf."""
    k, column_count = centroids.shape
    blocks, biases = allocate_aligned(padded_count * column_count), allocate_aligned(padded_count)
    for centroid in range(padded_count):
        start, square_sum = (
            centroid // _TILE_CENTROIDS * _TILE_CENTROIDS * column_count + centroid % _TILE_CENTROIDS,
            0.0,
        )
        for column in range(column_count if centroid < k else 0):
            value = origin[column] - centroids[centroid, column]
            blocks[start + column * _TILE_CENTROIDS] = value
            square_sum += value * value
        biases[centroid] = square_sum / 2 if centroid < k else np.inf
    return blocks, biases


@jit_inline
def _center_point(points: Array, point: int, origin: Array, group: Array, row: int) -> None:
    column_count = len(origin)
    for column in range(column_count if column_count < VECTOR_WIDTH else 0):
        group[row * column_count + column] = points[point, column] - origin[column]
    for first in range(0, column_count if column_count >= VECTOR_WIDTH else 0, VECTOR_WIDTH):
        column = min(first, column_count - VECTOR_WIDTH)  # The last vector overlaps the one before.
        values = load_vector(points, point * column_count + column, VECTOR_WIDTH)
        store_vector(group, row * column_count + column, values - load_vector(origin, column, VECTOR_WIDTH))


@jit_inline
def _score_tile(
    group: Array, first: int, column_count: int, blocks: Array, block: int, biases: Array
) -> tuple[Any, ...]:
    a = b = c = d = e = f = load_vector(biases, block, _TILE_CENTROIDS)
    for column in range(column_count):
        weights = load_vector(blocks, block * column_count + column * _TILE_CENTROIDS, _TILE_CENTROIDS)
        offset = np.uint64(first * column_count + column)
        stride = np.uint64(column_count)
        a = fma(weights, group[offset], a)
        b = fma(weights, group[offset + stride], b)
        c = fma(weights, group[offset + stride * np.uint64(2)], c)
        d = fma(weights, group[offset + stride * np.uint64(3)], d)
        e = fma(weights, group[offset + stride * np.uint64(4)], e)
        f = fma(weights, group[offset + stride * np.uint64(5)], f)
    return a, b, c, d, e, f


@jit_inline
def _find_argmin(scores: Array, start: int, count: int) -> int:
    best, best_offsets = broadcast_scalar(np.inf, VECTOR_WIDTH), broadcast_scalar(0, VECTOR_WIDTH)
    for offset in range(0, count, VECTOR_WIDTH):
        values = load_vector(scores, start + offset, VECTOR_WIDTH)
        best_offsets = select_less(values, best, offset, best_offsets)
        best = minimum(values, best)
    return int(reduce_min(select_less(reduce_min(best), best, np.inf, best_offsets + make_element_indexes())))


@jit_inline
def _compute_squared_distance(points: Array, point: int, centroids: Array, centroid: int) -> float:
    column_count = points.shape[1]
    vectorized_count = column_count - column_count % VECTOR_WIDTH
    squares = broadcast_scalar(0, VECTOR_WIDTH)
    for offset in range(0, vectorized_count, VECTOR_WIDTH):
        difference = load_vector(points, point * column_count + offset, VECTOR_WIDTH) - load_vector(
            centroids, centroid * column_count + offset, VECTOR_WIDTH
        )
        squares = fma(difference, difference, squares)
    distance = reduce_sum(squares)
    for offset in range(vectorized_count, column_count):
        tail_difference = points[point, offset] - centroids[centroid, offset]
        distance += tail_difference * tail_difference
    return distance


@jit_kernel
def _assign_points(
    start: int,
    stop: int,
    points: Array,
    centroids: Array,
    origin: Array,
    blocks: Array,
    biases: Array,
    labels: Array,
    distances: Array,
    error_ratio: float,
) -> None:
    column_count, padded_count = points.shape[1], len(biases)
    group, scores = allocate_aligned(_GROUP_POINTS * column_count), allocate_aligned(_GROUP_POINTS * padded_count)
    for first in range(start, stop, _GROUP_POINTS):
        size = min(_GROUP_POINTS, stop - first)
        for row in range(size):
            _center_point(points, first + row, origin, group, row)
        for block in range(0, padded_count, _TILE_CENTROIDS):
            for row in range(0, size, _TILE_POINTS):
                for index, values in enumerate(_score_tile(group, row, column_count, blocks, block, biases)):
                    store_vector(scores, (row + index) * padded_count + block, values)
        for row in range(size):
            labels[first + row] = _find_argmin(scores, row * padded_count, padded_count)
        # Separate loops let the processor overlap the latencies of successive points.
        for point in range(first, first + size):
            distances[point] = _compute_squared_distance(points, point, centroids, labels[point])
        for point in range(first, first + size):
            label, offset = labels[point], (point - first) * padded_count
            if distances[point] < MIN_DISTANCE_RATIO * biases[label]:
                limit = np.float32(scores[offset + label] + error_ratio * biases[label])
                if _count_up_to(scores, offset, padded_count, limit) > 1:
                    labels[point], distances[point] = _verify_label(points, point, centroids, scores, offset, limit)


@jit_inline
def _count_up_to(scores: Array, start: int, count: int, limit: float) -> float:
    counts = broadcast_scalar(0, VECTOR_WIDTH)
    for offset in range(start, start + count, VECTOR_WIDTH):
        counts = counts + select_less(limit, load_vector(scores, offset, VECTOR_WIDTH), 0, 1)
    return reduce_sum(counts)


@jit_inline
def _verify_label(
    points: Array, point: int, centroids: Array, scores: Array, offset: int, limit: float
) -> tuple[int, float]:
    """Return the nearest of the centroids whose score is at most `limit`, and its squared distance."""
    label, distance = 0, np.inf
    for centroid in range(len(centroids)):
        if scores[offset + centroid] <= limit:
            candidate = _compute_squared_distance(points, point, centroids, centroid)
            if candidate < distance:
                label, distance = centroid, candidate
    return label, distance


@jit_kernel
def _sum_partitions(
    start: int, stop: int, points: Array, centroids: Array, labels: Array, weights: Array, sums: Array
) -> None:
    """Each row of `sums` [partitions, k, D + 2] gets the residuals, the weight and the inertia of a cluster."""
    column_count = points.shape[1]
    for partition in range(start, stop):
        sums[partition] = 0
        for point in range(len(points) * partition // len(sums), len(points) * (partition + 1) // len(sums)):
            label, weight = labels[point], np.float64(weights[point]) if len(weights) else 1.0
            for column in range(np.uint64(column_count)):
                sums[partition, label, column] += weight * (points[point, column] - centroids[label, column])
            sums[partition, label, column_count] += weight
            sums[partition, label, column_count + 1] += weight * _compute_squared_distance(
                points, point, centroids, label
            )
