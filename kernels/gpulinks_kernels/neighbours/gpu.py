"""The binned maximum in Triton: a float16 tensor-core product whose scores never reach global memory."""

import torch
import triton
import triton.language as tl

from gpulinks_kernels.launch import Tile, launch_kernel

# Queries by bins.
TILES = (Tile(128, 64, 4, 3), Tile(256, 64, 8, 4), Tile(128, 128, 8, 3), Tile(64, 128, 4, 2))
# Above 128 dimensions the queries are reloaded, which takes more registers.
_WIDE_TILES = (Tile(64, 64, 4, 2), Tile(128, 64, 8, 2))
_MIN_AUTOTUNE_POINTS = 500_000


def compute_bin_maxima(queries: torch.Tensor, points: torch.Tensor, point_count: int, step_mask: int) -> torch.Tensor:
    """See `definition.compute_bin_maxima`. D is 32 or a multiple of 64, and the bin count a multiple of 128."""
    query_count, (_, bin_count, width) = len(queries), points.shape
    maxima = queries.new_empty((query_count, bin_count), dtype=torch.float32)
    launch_kernel(
        _maximize_bins,
        lambda rows, columns: (triton.cdiv(query_count, rows), bin_count // columns),
        TILES if width <= 128 else _WIDE_TILES,
        *(queries, points, maxima, query_count, point_count, bin_count, step_mask),
        autotune=point_count >= _MIN_AUTOTUNE_POINTS and query_count >= 1024,
        WIDTH=width,
        CHUNK=width if width <= 128 else 64,
    )
    return maxima


@triton.jit(do_not_specialize=["query_count", "point_count", "step_mask"])
def _maximize_bins(
    queries: tl.tensor,
    points: tl.tensor,
    maxima: tl.tensor,
    query_count: int,
    point_count: tl.tensor,
    bin_count: tl.tensor,
    step_mask: int,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    bin_index, dimension = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.arange(0, CHUNK)
    query_pointers = queries + tl.minimum(row, query_count - 1) * WIDTH + dimension[None, :]
    point_offsets = bin_index * WIDTH + dimension[:, None]
    query = tl.load(query_pointers)
    # The last step, which may be partial, initializes the maxima, so that the loop needs no mask.
    last_step, step_size = ((point_count - 1) // bin_count).to(tl.int32), bin_count.to(tl.int64) * WIDTH
    scores = _multiply_tiles(query, query_pointers, points + last_step * step_size + point_offsets, WIDTH, CHUNK)
    is_point = bin_index <= (point_count - 1) % bin_count
    best = tl.where(is_point, _pack_step(scores, last_step, step_mask), float("-inf"))
    for step in range(last_step):
        scores = _multiply_tiles(query, query_pointers, points + step * step_size + point_offsets, WIDTH, CHUNK)
        best = tl.maximum(best, _pack_step(scores, step, step_mask))
    tl.store(maxima + row * bin_count + bin_index, best, row < query_count)


@triton.jit
def _multiply_tiles(
    query: tl.tensor, query_pointers: tl.tensor, point_pointers: tl.tensor, WIDTH: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    """`query` holds the first CHUNK dimensions; any others are reloaded."""
    scores = tl.dot(query, tl.load(point_pointers))
    for start in range(CHUNK, WIDTH, CHUNK):
        scores = tl.dot(tl.load(query_pointers + start), tl.load(point_pointers + start), scores)
    return scores


@triton.jit
def _pack_step(scores: tl.tensor, step: int, step_mask: int) -> tl.tensor:
    return ((scores.to(tl.int32, bitcast=True) & (-1 - step_mask)) | step).to(tl.float32, bitcast=True)
