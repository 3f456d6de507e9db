"""Full-precision assignment in Triton: a tensor-core matmul with fused argmin, then the exact distances."""

import torch
import triton
import triton.language as tl
from torch.nn import functional

from gpulinks_kernels.kmeans.definition import MIN_DISTANCE_RATIO, center_centroids, compute_error_ratio
from gpulinks_kernels.kmeans.gpu_half import MAX_TILE_COLUMNS, HalfPoints, split_columns
from gpulinks_kernels.kmeans.gpu_sums import sum_clusters
from gpulinks_kernels.launch import Tile, launch_kernel

__all__ = ["HalfPoints", "assign_clusters", "sum_clusters"]

# Points by centroids.
TILES = (Tile(64, 32, 4, 1), Tile(128, 32, 8, 2))
# Points by columns. It determines the order of summation, so it is fixed.
_DISTANCE_TILE = Tile(32, 32, 4, 1)
_MIN_AUTOTUNE_POINTS = 1 << 22
_MIN_DISTANCE_RATIO = tl.constexpr(MIN_DISTANCE_RATIO)


def assign_clusters(points: torch.Tensor, centroids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Assign contiguous float32 `points` [N, D] to `centroids` [k, D].

    Returns int64 labels [N] and float32 squared distances [N].
    """
    (point_count, column_count), k = points.shape, len(centroids)
    blocks = split_columns(column_count, 64 if column_count <= 96 else 32)
    origin, centered, half_norms = center_centroids(centroids)
    column_padding = blocks["HEADS"] * blocks["HEAD"] + blocks["TAIL"] - column_count
    weights = functional.pad(centered, (0, column_padding, 0, -k % MAX_TILE_COLUMNS))
    labels, distances = points.new_empty(point_count, dtype=torch.int64), points.new_empty(point_count)

    def compute_grid(rows: int, _: int) -> tuple[int]:
        return (triton.cdiv(point_count, rows),)

    # `distances` carries each point's gap between its two best scores from the first kernel to the second.
    outputs = (half_norms, labels, distances, point_count, k)
    launch_kernel(
        _label_points,
        compute_grid,
        TILES,
        *(points, origin, weights, *outputs),
        autotune=point_count >= _MIN_AUTOTUNE_POINTS,
        WIDTH=column_count,
        **blocks,
    )
    arguments = (points, centroids, *outputs, compute_error_ratio(points))
    launch_kernel(_verify_labels, compute_grid, [_DISTANCE_TILE], *arguments, WIDTH=column_count)
    return labels, distances


@triton.jit
def _subtract_blocks(
    rows: tl.tensor, other_rows: tl.tensor, first: int, COUNT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    column = first + tl.arange(0, COUNT)[None, :]
    return tl.load(rows + column, column < WIDTH, 0.0) - tl.load(other_rows + column, column < WIDTH, 0.0)


@triton.jit(do_not_specialize=["point_count", "k"])
def _label_points(
    points: tl.tensor,
    origin: tl.tensor,
    weights: tl.tensor,
    half_norms: tl.tensor,
    labels: tl.tensor,
    gaps: tl.tensor,
    point_count: int,
    k: int,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    point = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows = points + tl.minimum(point, point_count - 1)[:, None] * WIDTH
    TAIL_START: tl.constexpr = HEADS * HEAD
    tail = _subtract_blocks(rows, origin, TAIL_START, TAIL, WIDTH)
    if HEADS == 1:  # Keep the columns in registers instead of reloading them for each block of centroids.
        head = _subtract_blocks(rows, origin, 0, HEAD, WIDTH)
    best = tl.full((ROWS,), float("inf"), tl.float32)
    second, label = best, tl.zeros((ROWS,), tl.int32)
    for first in range(0, k, COLUMNS):
        centroid = first + tl.arange(0, COLUMNS)[None, :]
        block = weights + centroid.to(tl.int64) * (TAIL_START + TAIL)
        products = tl.dot(tail, tl.load(block + TAIL_START + tl.arange(0, TAIL)[:, None]), input_precision="tf32x3")
        if HEADS == 1:
            products = tl.dot(head, tl.load(block + tl.arange(0, HEAD)[:, None]), products, input_precision="tf32x3")
        else:
            for start in range(0, TAIL_START, HEAD):
                operand = _subtract_blocks(rows, origin, start, HEAD, WIDTH)
                factors = tl.load(block + start + tl.arange(0, HEAD)[:, None])
                products = tl.dot(operand, factors, products, input_precision="tf32x3")
        scores = tl.load(half_norms + centroid, centroid < k, float("inf")) - products
        block_best = tl.min(scores, 1)
        block_label = tl.min(tl.where(scores == block_best[:, None], centroid, k - 1), 1)
        block_second = tl.min(tl.where(centroid == block_label[:, None], float("inf"), scores), 1)
        second = tl.minimum(tl.minimum(second, block_second), tl.maximum(best, block_best))
        label = tl.where(block_best < best, block_label, label)
        best = tl.minimum(best, block_best)
    tl.store(labels + point, label, point < point_count)
    tl.store(gaps + point, second - best, point < point_count)


@triton.jit
def _compute_distances(
    rows: tl.tensor, other_rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        difference = _subtract_blocks(rows, other_rows, start, COLUMNS, WIDTH)
        squares += difference * difference
    return tl.sum(squares, 1)


@triton.jit(do_not_specialize=["point_count", "k"])
def _verify_labels(
    points: tl.tensor,
    centroids: tl.tensor,
    half_norms: tl.tensor,
    labels: tl.tensor,
    distances: tl.tensor,
    point_count: int,
    k: tl.tensor,
    error_ratio: float,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Replace the score gaps in `distances` by squared distances, and correct the labels that rounding decided."""
    point = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    is_point, rows = point < point_count, points + tl.minimum(point, point_count - 1)[:, None] * WIDTH
    label, gap = tl.load(labels + point, is_point, 0), tl.load(distances + point, is_point, float("inf"))
    distance = _compute_distances(rows, centroids + label[:, None] * WIDTH, WIDTH, ROWS, COLUMNS)
    half_norm = tl.load(half_norms + label)
    is_ambiguous = (distance < half_norm * _MIN_DISTANCE_RATIO) & (gap <= half_norm * error_ratio)
    distance = tl.where(is_ambiguous, float("inf"), distance)
    for centroid in range(0, k.to(tl.int64) * tl.max(is_ambiguous.to(tl.int32))):
        candidate = _compute_distances(rows, centroids + centroid * WIDTH, WIDTH, ROWS, COLUMNS)
        is_nearer = is_ambiguous & (candidate < distance)
        label, distance = tl.where(is_nearer, centroid, label), tl.where(is_nearer, candidate, distance)
    tl.debug_barrier()  # No thread may overwrite a label or gap that another has yet to read.
    tl.store(labels + point, label, is_point)
    tl.store(distances + point, distance, is_point)
