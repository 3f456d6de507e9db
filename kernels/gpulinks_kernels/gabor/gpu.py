"""Region features in Triton. Both filter passes are banded matrix products, which run on tensor cores.

One kernel writes the color moments and a reflection-padded gray plane, whose mean is subtracted so that float16
represents it accurately. A second kernel reduces a window of that plane to region moments, so no filter response is
written to global memory.
"""

from functools import cache, partial

import torch
import triton
import triton.language as tl

from gpulinks_kernels.gabor import bank
from gpulinks_kernels.gabor.bank import Scale
from gpulinks_kernels.launch import Tile, launch_kernel

# The warp count determines the order of summation, so it is the same in all candidates.
PLANE_TILES = (Tile(8, 128), Tile(16, 256), Tile(4, 256))
# One program computes 16 x 16 outputs for all angles, reading its window in `columns` x `columns` blocks.
TILES = (Tile(16, 64, stages=1), Tile(16, 32, stages=2))
EXACT_TILES = (Tile(16, 32, stages=1),)
_MIN_AUTOTUNE_IMAGES = 2048

_IMAGE_SIZE = tl.constexpr(bank.IMAGE_SIZE)
_GRID_SIZE = tl.constexpr(bank.GRID_SIZE)
_REGION_SIZE = tl.constexpr(bank.REGION_SIZE)
_FEATURE_COUNT = tl.constexpr(bank.FEATURE_COUNT)
_ANGLE_COUNT = tl.constexpr(bank.ANGLE_COUNT)
_BASE_ANGLE_COUNT = tl.constexpr(bank.BASE_ANGLE_COUNT)
_COLOR_STD_OFFSET, _GABOR_MEAN_OFFSET = tl.constexpr(bank.COLOR_STD_OFFSET), tl.constexpr(bank.GABOR_MEAN_OFFSET)
_GABOR_STD_OFFSET = tl.constexpr(bank.GABOR_STD_OFFSET)
_RED, _GREEN, _BLUE = (tl.constexpr(weight) for weight in bank.GRAY_WEIGHTS)


def region_features(images: torch.Tensor, exact: bool, variance: bool) -> torch.Tensor:
    """Map contiguous `images` [B, 3, 160, 160], uint8 or float32 in 0..1, to float32 [B, 100, 66]."""
    image_count, scales = len(images), bank.make_scales(exact)
    dtype = torch.float32 if exact else torch.float16
    border = max(_compute_window(scale)[1] for scale in scales)
    plane_size = border + max(_count_tiles(scale) * 16 * scale.stride + _compute_window(scale)[1] for scale in scales)
    features = images.new_empty((image_count, bank.REGION_COUNT, bank.FEATURE_COUNT), dtype=torch.float32)
    planes = images.new_empty((image_count, plane_size, plane_size), dtype=dtype)
    plane_means = features.new_empty(image_count)
    pixel_scale = 1 / 255 if images.dtype == torch.uint8 else 1.0
    plane_options = {"BORDER": border, "PLANE": plane_size, "VARIANCE": variance}
    autotune = image_count >= _MIN_AUTOTUNE_IMAGES
    arguments = (images, planes, plane_means, features, pixel_scale)
    launch_kernel(
        _prepare_planes, lambda *_: (image_count,), PLANE_TILES, *arguments, autotune=autotune, **plane_options
    )
    for index, scale in enumerate(scales):
        tile_count, (window, margin) = _count_tiles(scale), _compute_window(scale)
        launch_kernel(
            _filter_tiles,
            partial(_compute_filter_grid, image_count * tile_count**2),
            EXACT_TILES if exact else TILES,
            *(planes, plane_means, *_build_band_matrices(scale, dtype, images.device), features),
            index * bank.ANGLE_COUNT,
            autotune=autotune,
            STRIDE=scale.stride,
            TILE_COUNT=tile_count,
            WINDOW=window,
            MARGIN=margin,
            **plane_options,
        )
    return features


def _compute_filter_grid(program_count: int, *_: int) -> tuple[int]:
    return (program_count,)


def _count_tiles(scale: Scale) -> int:
    return -(-bank.IMAGE_SIZE // (16 * scale.stride))


def _compute_window(scale: Scale) -> tuple[int, int]:
    """Return the size of the input window of 16 outputs, rounded up for tensor cores, and its margin per side."""
    window = 64 if 16 * scale.stride + 2 * scale.margin <= 64 else 128
    return window, (window - 16 * scale.stride) // 2


@cache
def _build_band_matrices(scale: Scale, dtype: torch.dtype, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the band matrices [cosine or sine, angle, output, pixel] and each angle's DC gain."""
    vertical, horizontal = scale.compute_taps()
    window, margin = _compute_window(scale)
    bands = vertical.new_zeros((2, bank.BASE_ANGLE_COUNT, 16, window))
    for output in range(16):
        start = margin + output * scale.stride - scale.margin
        bands[:, :, output, start : start + scale.length] = vertical.transpose(0, 1)
    return bands.to(device, dtype), (vertical[:, 0].sum(1) * horizontal[:, 0].sum(1)).to(device, torch.float32)


@triton.jit
def _reflect_index(index: tl.tensor) -> tl.tensor:
    return -tl.abs(tl.abs(index) - (_IMAGE_SIZE - 1)) + (_IMAGE_SIZE - 1)


@triton.jit
def _prepare_planes(
    images: tl.tensor,
    planes: tl.tensor,
    plane_means: tl.tensor,
    features: tl.tensor,
    pixel_scale: float,
    BORDER: tl.constexpr,
    PLANE: tl.constexpr,
    VARIANCE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    image = tl.program_id(0).to(tl.int64)
    images += image * (3 * _IMAGE_SIZE * _IMAGE_SIZE)
    cell_index = tl.arange(0, _REGION_SIZE)
    cell = cell_index[None, :, None] * _IMAGE_SIZE + cell_index[None, None, :]
    gray_sum = tl.zeros((16,), tl.float32)
    for first in range(0, 3 * _GRID_SIZE * _GRID_SIZE, 16):
        index = first + tl.arange(0, 16)
        channel = index // (_GRID_SIZE * _GRID_SIZE)
        region = index % (_GRID_SIZE * _GRID_SIZE)
        is_region = index < 3 * _GRID_SIZE * _GRID_SIZE
        corner = (index // _GRID_SIZE * _IMAGE_SIZE + index % _GRID_SIZE) * _REGION_SIZE
        values = tl.load(images + corner[:, None, None] + cell, is_region[:, None, None], 0).to(tl.float32)
        mean = tl.sum(tl.sum(values, 2), 1) / (_REGION_SIZE * _REGION_SIZE)
        deviation = values - mean[:, None, None]
        mean_square = tl.sum(tl.sum(deviation * deviation, 2), 1) * (
            pixel_scale * pixel_scale / (_REGION_SIZE * _REGION_SIZE)
        )
        output = features + (image * (_GRID_SIZE * _GRID_SIZE) + region) * _FEATURE_COUNT + channel
        tl.store(output, mean * pixel_scale, is_region)
        tl.store(output + _COLOR_STD_OFFSET, mean_square if VARIANCE else tl.sqrt(mean_square), is_region)
        gray_sum += mean * tl.where(channel == 0, _RED, tl.where(channel == 1, _GREEN, _BLUE))
    plane_mean = tl.sum(gray_sum) * (pixel_scale / (_GRID_SIZE * _GRID_SIZE))
    tl.store(plane_means + image, plane_mean)
    for top in range(0, PLANE, ROWS):
        for left in range(0, PLANE, COLUMNS):
            y, x = top + tl.arange(0, ROWS)[:, None], left + tl.arange(0, COLUMNS)[None, :]
            is_pixel = (y < PLANE) & (x < PLANE)
            source = images + _reflect_index(y - BORDER) * _IMAGE_SIZE + _reflect_index(x - BORDER)
            gray = tl.load(source, is_pixel, 0).to(tl.float32) * _RED
            gray += tl.load(source + _IMAGE_SIZE * _IMAGE_SIZE, is_pixel, 0).to(tl.float32) * _GREEN
            gray += tl.load(source + 2 * _IMAGE_SIZE * _IMAGE_SIZE, is_pixel, 0).to(tl.float32) * _BLUE
            tl.store(planes + (image * PLANE + y) * PLANE + x, gray * pixel_scale - plane_mean, is_pixel)


@triton.jit
def _store_moments(
    real: tl.tensor,
    imaginary: tl.tensor,
    output: tl.tensor,
    mask: tl.tensor,
    CELLS: tl.constexpr,
    VARIANCE: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = 16 // CELLS
    magnitude = tl.reshape(tl.sqrt(real * real + imaginary * imaginary), (_BASE_ANGLE_COUNT, CELLS, SIZE, CELLS, SIZE))
    mean = tl.sum(tl.sum(magnitude, 4), 2) / (SIZE * SIZE)
    deviation = magnitude - mean[:, :, None, :, None]
    mean_square = tl.sum(tl.sum(deviation * deviation, 4), 2) / (SIZE * SIZE)
    tl.store(output + _GABOR_MEAN_OFFSET, mean, mask)
    tl.store(output + _GABOR_STD_OFFSET, mean_square if VARIANCE else tl.sqrt(mean_square), mask)


@triton.jit(do_not_specialize=["first_column"])
def _filter_tiles(
    planes: tl.tensor,
    plane_means: tl.tensor,
    bands: tl.tensor,
    dc_gains: tl.tensor,
    features: tl.tensor,
    first_column: int,
    BORDER: tl.constexpr,
    PLANE: tl.constexpr,
    VARIANCE: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE_COUNT: tl.constexpr,
    WINDOW: tl.constexpr,
    MARGIN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Filter one tile. `cs` is the response to the vertical cosine and the horizontal sine, and so on."""
    tl.static_assert(ROWS == 16)
    image = (tl.program_id(0) // (TILE_COUNT * TILE_COUNT)).to(tl.int64)
    tile_row, tile_column = tl.program_id(0) // TILE_COUNT % TILE_COUNT, tl.program_id(0) % TILE_COUNT
    planes += (
        (image * PLANE + tile_row * 16 * STRIDE + BORDER - MARGIN) * PLANE + tile_column * 16 * STRIDE + BORDER - MARGIN
    )
    SINES: tl.constexpr = _BASE_ANGLE_COUNT * 16 * WINDOW
    pixel, angle = tl.arange(0, COLUMNS), tl.arange(0, _BASE_ANGLE_COUNT)[:, None, None]
    vertical = bands + tl.arange(0, _BASE_ANGLE_COUNT * 16)[:, None] * WINDOW + pixel[None, :]
    horizontal = (
        bands
        + ((-angle + (_BASE_ANGLE_COUNT - 1)) * 16 + tl.arange(0, 16)[None, None, :]) * WINDOW
        + pixel[None, :, None]
    )
    cs = tl.zeros((_BASE_ANGLE_COUNT, 16, 16), tl.float32)
    cc, sc, ss = cs + tl.load(dc_gains + angle) * tl.load(plane_means + image), cs, cs
    for x in range(0, WINDOW, COLUMNS):
        cosine = tl.zeros((_BASE_ANGLE_COUNT * 16, COLUMNS), tl.float32)
        sine = cosine
        for y in range(0, WINDOW, COLUMNS):
            gray = tl.load(planes + (y + pixel[:, None]) * PLANE + x + pixel[None, :])
            cosine = tl.dot(tl.load(vertical + y), gray, cosine, input_precision="tf32x3")
            sine = tl.dot(tl.load(vertical + SINES + y), gray, sine, input_precision="tf32x3")
        by_cosine, by_sine = tl.load(horizontal + x), tl.load(horizontal + SINES + x)
        cosines = tl.reshape(cosine.to(by_sine.dtype), (_BASE_ANGLE_COUNT, 16, COLUMNS))
        sines = tl.reshape(sine.to(by_sine.dtype), (_BASE_ANGLE_COUNT, 16, COLUMNS))
        cc = tl.dot(cosines, by_cosine, cc, input_precision="tf32x3")
        cs = tl.dot(cosines, by_sine, cs, input_precision="tf32x3")
        sc = tl.dot(sines, by_cosine, sc, input_precision="tf32x3")
        ss = tl.dot(sines, by_sine, ss, input_precision="tf32x3")
    row = tile_row * STRIDE + tl.arange(0, STRIDE)[None, :, None]
    column = tile_column * STRIDE + tl.arange(0, STRIDE)[None, None, :]
    output = features + ((image * _GRID_SIZE + row) * _GRID_SIZE + column) * _FEATURE_COUNT + first_column
    is_region = (row < _GRID_SIZE) & (column < _GRID_SIZE)
    _store_moments(cc - ss, sc + cs, output + angle, is_region, STRIDE, VARIANCE)
    has_mirror = (angle > 0) & (angle < _BASE_ANGLE_COUNT - 1)
    _store_moments(cc + ss, sc - cs, output + _ANGLE_COUNT - angle, is_region & has_mirror, STRIDE, VARIANCE)
