"""Approximate assignment in Triton, on points that are converted to float16 once for all Lloyd steps.

The two columns after a point's own are 1, and those of a centroid hold -|c|^2 / 2 as a high and a low part, so the
product is the whole score. The centroid's index replaces the score's low mantissa bits, so argmax is one `maximum`.
"""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl

from gpulinks_kernels.kmeans.definition import find_origin
from gpulinks_kernels.kmeans.gpu_sums import select_label_dtype
from gpulinks_kernels.launch import Tile, launch_kernel

# Points by centroids.
HALF_TILES = (Tile(128, 64, 4, 3), Tile(256, 64, 8, 3), Tile(128, 128, 8, 3), Tile(128, 64, 8, 3), Tile(64, 128, 4, 2))
# Reloading the columns after the first 64 takes more registers.
_WIDE_TILES = (Tile(64, 64, 4, 2), Tile(128, 64, 8, 2))
MAX_TILE_COLUMNS = 128
_MIN_AUTOTUNE_POINTS = 1 << 22


def split_columns(column_count: int, head: int) -> dict[str, int]:
    """Split columns into HEADS blocks of `head` and a short TAIL: 66 are padded to 64 + 16 instead of 128."""
    head_count = (column_count - 1) // head
    return {
        "HEADS": head_count,
        "HEAD": head,
        "TAIL": max(16, triton.next_power_of_2(column_count - head_count * head)),
    }


@dataclass(frozen=True)
class HalfPoints:
    values: torch.Tensor
    """float16 [N, padded width]: points * scale + shift, then two ones."""
    scale: torch.Tensor
    shift: torch.Tensor

    @classmethod
    def from_points(cls, points: torch.Tensor) -> "HalfPoints":
        """Convert float32 `points` [N, D], scaled so that their norms are at most 128."""
        column_count, origin = points.shape[1], find_origin(points)
        magnitude = (torch.stack(points.aminmax(dim=0)) - origin).abs().max().clamp_min(1e-18)
        # A power of 2 scales without rounding.
        scale = (128 / column_count**0.5 / magnitude).log2().floor().exp2()
        blocks = split_columns(column_count + 2, 64)
        values = points.new_zeros((len(points), blocks["HEADS"] * 64 + blocks["TAIL"]), dtype=torch.float16)
        values[:, column_count : column_count + 2] = 1
        shift = origin * -scale
        torch.addcmul(shift, points, scale, out=values[:, :column_count])
        return cls(values, scale, shift)

    def sample_points(self, stride: int) -> "HalfPoints":
        return replace(self, values=self.values[::stride].contiguous())

    def label_points(self, centroids: torch.Tensor) -> torch.Tensor:
        """Return the integer index [N] of each point's nearest of float32 `centroids` [k, D], to float16 precision."""
        (k, column_count), (point_count, width) = centroids.shape, self.values.shape
        padded_count = triton.cdiv(k, MAX_TILE_COLUMNS) * MAX_TILE_COLUMNS
        weights = self.values.new_empty((padded_count, width))
        launch_kernel(
            _pack_centroids,
            lambda rows, _: (padded_count // rows,),
            [Tile(16 if width <= 256 else 1, triton.next_power_of_2(width))],
            *(centroids, self.scale, self.shift, weights, k, 256 / column_count**0.5),
            WIDTH=column_count,
            PADDED_WIDTH=width,
        )
        labels = self.values.new_empty(point_count, dtype=select_label_dtype(k))
        launch_kernel(
            _label_half_points,
            lambda rows, _: (triton.cdiv(point_count, rows),),
            HALF_TILES if width <= 128 else _WIDE_TILES,
            *(self.values, weights, labels, point_count, k, padded_count, triton.next_power_of_2(padded_count) - 1),
            autotune=point_count >= _MIN_AUTOTUNE_POINTS,
            **split_columns(column_count + 2, 64),
        )
        return labels


@triton.jit(do_not_specialize=["k"])
def _pack_centroids(
    centroids: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    weights: tl.tensor,
    k: int,
    limit: float,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Padding rows repeat the last centroid. Clamping to `limit` keeps |c|^2 / 2 within the range of float16."""
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    values = tl.load(centroids + tl.minimum(row, k - 1) * WIDTH + column, column < WIDTH, 0.0) * tl.load(scale)
    values += tl.load(shift + column, column < WIDTH, 0.0)
    values = tl.minimum(tl.maximum(values, -limit), limit).to(tl.float16).to(tl.float32)
    bias = tl.sum(values * values, 1, keep_dims=True) * -0.5
    high = bias.to(tl.float16).to(tl.float32)
    values = tl.where(column == WIDTH, high, tl.where(column == WIDTH + 1, bias - high, values))
    tl.store(weights + row * PADDED_WIDTH + column, values.to(tl.float16), column < PADDED_WIDTH)


@triton.jit(do_not_specialize=["point_count", "k"])
def _label_half_points(
    points: tl.tensor,
    weights: tl.tensor,
    labels: tl.tensor,
    point_count: int,
    k: int,
    padded_count: int,
    index_mask: int,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    TAIL_START: tl.constexpr = HEADS * HEAD
    point = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows = points + tl.minimum(point, point_count - 1)[:, None] * (TAIL_START + TAIL)
    head_index, tail_index = tl.arange(0, HEAD), TAIL_START + tl.arange(0, TAIL)
    tail = tl.load(rows + tail_index[None, :])
    if HEADS > 0:
        head = tl.load(rows + head_index[None, :])
    tile_column = tl.arange(0, COLUMNS)[None, :]
    best = tl.full((ROWS, COLUMNS), float("-inf"), tl.float32)
    for first in range(0, padded_count, COLUMNS):
        block = weights + (first + tile_column).to(tl.int64) * (TAIL_START + TAIL)
        scores = tl.dot(tail, tl.load(block + tail_index[:, None]))
        if HEADS > 0:
            scores = tl.dot(head, tl.load(block + head_index[:, None]), scores)
        for start in range(HEAD, TAIL_START, HEAD):
            operand = tl.load(rows + start + head_index[None, :])
            scores = tl.dot(operand, tl.load(block + start + head_index[:, None]), scores)
        packed = (scores.to(tl.int32, bitcast=True) & (-1 - index_mask)) | first
        best = tl.maximum(best, packed.to(tl.float32, bitcast=True))
    best = (best.to(tl.int32, bitcast=True) | tile_column).to(tl.float32, bitcast=True)
    label = tl.minimum(tl.max(best, 1).to(tl.int32, bitcast=True) & index_mask, k - 1)
    tl.store(labels + point, label.to(labels.dtype.element_ty), point < point_count)
