"""The update phase of a Lloyd step in Triton. Points are sorted by label, so the sums need no atomics."""

import torch
import triton
import triton.language as tl

from gpulinks_kernels.kmeans.definition import ClusterSums
from gpulinks_kernels.launch import Tile, launch_kernel

# One warp adds its points in sequence, so `rows`, the unroll factor, does not change the sums.
SUM_TILES = (Tile(8, 128, 1, 1), Tile(16, 128, 1, 1), Tile(4, 128, 1, 1))
_MERGE_TILE = Tile(32, 32)
_MIN_AUTOTUNE_POINTS = 1 << 22


def sum_clusters(
    points: torch.Tensor, centroids: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor | None = None
) -> ClusterSums:
    """Sum contiguous float32 `points` [N, D] with `weights` [N] by integer `labels` [N], in a deterministic order."""
    (point_count, column_count), k = points.shape, len(centroids)
    sorted_labels, order = labels.to(select_label_dtype(k)).sort(stable=True)
    starts = torch.searchsorted(sorted_labels, torch.arange(k + 1, dtype=sorted_labels.dtype, device=points.device))
    # Equal segments of the sorted points balance the load. Row segment + cluster of `partials` has their intersection.
    segment_size = min(512, max(32, point_count // 8192))
    segment_count, width = triton.cdiv(point_count, segment_size), 2 * column_count + 1
    partials = points.new_empty((segment_count + k, width))
    sums = points.new_empty((k, width), dtype=torch.float64)
    launch_kernel(
        _sum_segments,
        lambda _, columns: (segment_count, triton.cdiv(column_count, columns)),
        SUM_TILES,
        *(points, centroids, weights, sorted_labels, order, starts, partials, point_count, segment_size),
        autotune=point_count >= _MIN_AUTOTUNE_POINTS,
        WIDTH=column_count,
    )
    launch_kernel(
        _merge_segments,
        lambda _, columns: (k, triton.cdiv(width, columns)),
        [_MERGE_TILE],
        *(partials, starts, sums, segment_size, width),
    )
    return ClusterSums(sums[:, :column_count], sums[:, -1:], sums[:, column_count:-1].sum())


def select_label_dtype(k: int) -> torch.dtype:
    """Return the narrowest type that holds `k`, because the time of a radix sort grows with the key's width."""
    return torch.int16 if k < 2**15 else torch.int32


@triton.jit(do_not_specialize=["point_count", "segment_size"])
def _sum_segments(
    points: tl.tensor,
    centroids: tl.tensor,
    weights: tl.tensor,
    sorted_labels: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    partials: tl.tensor,
    point_count: int,
    segment_size: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    segment, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_column, start = column < WIDTH, segment * segment_size
    segment_stop = tl.minimum(start + segment_size, point_count)
    while start < segment_stop:
        cluster = tl.load(sorted_labels + start).to(tl.int64)
        member_count = (tl.minimum(tl.load(starts + cluster + 1), segment_stop) - start).to(tl.int32)
        centroid = tl.load(centroids + cluster * WIDTH + column, is_column, 0.0)
        residual_sum, square_sum, weight_sum = tl.zeros_like(centroid), tl.zeros_like(centroid), 0.0
        for first in range(0, member_count, ROWS):
            # All loads precede the arithmetic, so that their latencies overlap.
            indexes, rows = (), ()
            for offset in tl.static_range(ROWS):
                member = start + tl.minimum(first + offset, member_count - 1)
                indexes += (tl.load(order + member),)  # type: ignore[assignment]
            for offset in tl.static_range(ROWS):
                rows += (tl.load(points + indexes[offset] * WIDTH + column, is_column, 0.0),)  # type: ignore[assignment]
            for offset in tl.static_range(ROWS):
                weight = tl.where(first + offset < member_count, 1.0, 0.0)
                if weights is not None:
                    weight *= tl.load(weights + indexes[offset])
                residual = rows[offset] - centroid
                residual_sum = tl.fma(residual, weight, residual_sum)
                square_sum = tl.fma(residual * weight, residual, square_sum)
                weight_sum += weight
        output = partials + (segment + cluster) * (2 * WIDTH + 1)
        tl.store(output + column, residual_sum, is_column)
        tl.store(output + WIDTH + column, square_sum, is_column)
        tl.store(output + 2 * WIDTH, weight_sum)
        start += member_count


@triton.jit(do_not_specialize=["segment_size", "width"])
def _merge_segments(
    partials: tl.tensor,
    starts: tl.tensor,
    sums: tl.tensor,
    segment_size: int,
    width: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    cluster, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start, stop = tl.load(starts + cluster), tl.load(starts + cluster + 1)
    segment_stop = tl.where(stop > start, (stop + segment_size - 1) // segment_size, 0)
    total = tl.zeros((ROWS, COLUMNS), tl.float64)
    for first in range(start // segment_size, segment_stop, ROWS):
        segment = first + tl.arange(0, ROWS)[:, None]
        is_value = (segment < segment_stop) & (column[None, :] < width)
        total += tl.load(partials + (segment + cluster) * width + column[None, :], is_value, 0.0).to(tl.float64)
    tl.store(sums + cluster * width + column, tl.sum(total, 0), column < width)
