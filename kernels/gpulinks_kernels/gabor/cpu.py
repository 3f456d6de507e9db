"""Region features in one fused Numba pass.

For each strip of 16 output rows: filter vertically, transpose, and filter vertically again. Every load is then a full
aligned vector at any stride, and a strip stays in cache from pixels to region moments.
"""

from functools import cache
from typing import Any

import numpy as np
import torch

from gpulinks_kernels.gabor import bank
from gpulinks_kernels.gabor.bank import (
    ANGLE_COUNT,
    FEATURE_COUNT,
    GRAY_WEIGHTS,
    GRID_SIZE,
    IMAGE_SIZE,
    REGION_COUNT,
    REGION_SIZE,
)
from gpulinks_kernels.simd import (
    HAS_AVX512,
    VECTOR_WIDTH,
    allocate_aligned,
    broadcast_scalar,
    extract_element,
    fma,
    jit_inline,
    jit_kernel,
    load_vector,
    shuffle_xor,
    sqrt,
    store_vector,
    transpose_block,
)
from gpulinks_kernels.threads import parallel_for

Array = np.ndarray
_STRIP_ROWS = 16
# The envelope, then the cosine and sine of three carriers. Both passes use the same seven filters.
_FILTER_COUNT = 7
_ROW_STRIDE = _FILTER_COUNT * IMAGE_SIZE
_BLOCK_WIDTH = 32 if HAS_AVX512 else VECTOR_WIDTH
_PIXEL_COUNT = IMAGE_SIZE * IMAGE_SIZE


def region_features(images: torch.Tensor, exact: bool, variance: bool) -> torch.Tensor:
    """Map contiguous `images` [B, 3, 160, 160], uint8 or float32 in 0..1, to float32 [B, 100, 66]."""
    features = torch.empty((len(images), REGION_COUNT, FEATURE_COUNT), dtype=torch.float32, device="cpu")
    pixel_scale = np.float32(1 / 255 if images.dtype == torch.uint8 else 1)
    arguments = (images.numpy(), pixel_scale, *_build_tables(exact), variance, features.numpy())
    parallel_for(_compute_features, len(images), *arguments)
    return features


@cache
def _build_tables(exact: bool) -> tuple[Array, Array, Array, Array]:
    """Return the folded taps [scale, pair, filter], each scale's pair count and stride, and reflected pixel indexes."""
    scales = bank.make_scales(exact)
    pair_counts = np.array([(scale.length + 1) // 2 for scale in scales])
    taps = np.zeros((len(scales), pair_counts.max(), _FILTER_COUNT), np.float32)
    for folded, scale, pair_count in zip(taps, scales, pair_counts, strict=True):
        # Cosines are even and sines odd, so each symmetric pair of pixels needs one multiplication.
        folded[:pair_count] = np.delete(scale.compute_taps()[0].flatten(0, 1).numpy(), 1, 0)[:, -pair_count:].T
        if scale.length % 2:
            folded[0] /= 2
    reflected = np.pad(np.arange(IMAGE_SIZE), (IMAGE_SIZE, IMAGE_SIZE), "reflect")
    return taps, pair_counts, np.array([scale.stride for scale in scales]), reflected


@jit_inline
def _filter_vertical(
    gray: Array, taps: Array, pair_count: int, reflected: Array, above: int, below: int, output: Array
) -> None:
    """Compute one output row of the seven vertical filters, centered between the rows `above` and `below`."""
    for x in range(0, IMAGE_SIZE, _BLOCK_WIDTH):
        envelope = cos1 = sin1 = cos2 = sin2 = cos3 = sin3 = broadcast_scalar(0, _BLOCK_WIDTH)
        for pair in range(pair_count):
            upper = load_vector(gray, reflected[np.uint64(above - pair)] * IMAGE_SIZE + x, _BLOCK_WIDTH)
            lower = load_vector(gray, reflected[np.uint64(below + pair)] * IMAGE_SIZE + x, _BLOCK_WIDTH)
            even, odd = lower + upper, lower - upper
            envelope = fma(even, taps[pair, 0], envelope)
            cos1, sin1 = fma(even, taps[pair, 1], cos1), fma(odd, taps[pair, 2], sin1)
            cos2, sin2 = fma(even, taps[pair, 3], cos2), fma(odd, taps[pair, 4], sin2)
            cos3, sin3 = fma(even, taps[pair, 5], cos3), fma(odd, taps[pair, 6], sin3)
        for index, value in enumerate((envelope, cos1, sin1, cos2, sin2, cos3, sin3)):
            store_vector(output, index * IMAGE_SIZE + x, value)


@jit_inline
def _compute_magnitude(real: Any, imaginary: Any) -> Any:
    return sqrt(fma(real, real, imaginary * imaginary))


@jit_inline
def _load_folded(columns: Array, left: int, right: int, plane: int) -> tuple[Any, Any]:
    before = load_vector(columns, left + plane * VECTOR_WIDTH, VECTOR_WIDTH)
    after = load_vector(columns, right + plane * VECTOR_WIDTH, VECTOR_WIDTH)
    return after + before, after - before


@jit_inline
def _filter_horizontal(
    columns: Array, taps: Array, pair_count: int, reflected: Array, before: int, after: int, output: Array, offset: int
) -> None:
    """Compute six magnitudes at one output column. `cs30` is vertical cosine times horizontal sine at 30 degrees."""
    cc0 = cs0 = cc90 = sc90 = cc30 = cs30 = sc30 = ss30 = cc60 = cs60 = sc60 = ss60 = broadcast_scalar(0, VECTOR_WIDTH)
    for pair in range(pair_count):
        left = reflected[np.uint64(before - pair)] * (_FILTER_COUNT * VECTOR_WIDTH)
        right = reflected[np.uint64(after + pair)] * (_FILTER_COUNT * VECTOR_WIDTH)
        even, odd = _load_folded(columns, left, right, 0)
        cc0, cs0 = fma(even, taps[pair, 5], cc0), fma(odd, taps[pair, 6], cs0)
        even, odd = _load_folded(columns, left, right, 1)
        cc30, cs30 = fma(even, taps[pair, 3], cc30), fma(odd, taps[pair, 4], cs30)
        even, odd = _load_folded(columns, left, right, 2)
        sc30, ss30 = fma(even, taps[pair, 3], sc30), fma(odd, taps[pair, 4], ss30)
        even, odd = _load_folded(columns, left, right, 3)
        cc60, cs60 = fma(even, taps[pair, 1], cc60), fma(odd, taps[pair, 2], cs60)
        even, odd = _load_folded(columns, left, right, 4)
        sc60, ss60 = fma(even, taps[pair, 1], sc60), fma(odd, taps[pair, 2], ss60)
        cc90 = fma(_load_folded(columns, left, right, 5)[0], taps[pair, 0], cc90)
        sc90 = fma(_load_folded(columns, left, right, 6)[0], taps[pair, 0], sc90)
    store_vector(output, offset, _compute_magnitude(cc0, cs0))
    store_vector(output, offset + _STRIP_ROWS, _compute_magnitude(cc30 - ss30, sc30 + cs30))
    store_vector(output, offset + 2 * _STRIP_ROWS, _compute_magnitude(cc60 - ss60, sc60 + cs60))
    store_vector(output, offset + 3 * _STRIP_ROWS, _compute_magnitude(cc90, sc90))
    store_vector(output, offset + 4 * _STRIP_ROWS, _compute_magnitude(cc60 + ss60, sc60 - cs60))
    store_vector(output, offset + 5 * _STRIP_ROWS, _compute_magnitude(cc30 + ss30, sc30 - cs30))


@jit_inline
def _average_cells(sums: Any, size: int) -> Any:
    sums = sums + shuffle_xor(sums, 1)
    sums = sums + shuffle_xor(sums, 2)
    if size > 4:
        sums = sums + shuffle_xor(sums, 4)
    if size > 8:
        sums = sums + shuffle_xor(sums, 8)
    return sums * (1 / (size * size))


@jit_inline
def _compute_moments(values: Array, start: int, row_stride: int, size: int, variance: bool) -> tuple[Any, Any]:
    """Return the mean and standard deviation (or `variance`) of the `size` x `size` cells in `size` rows of 16 values.

    Each vector element holds the result of the cell that contains it.
    """
    sums = squares = broadcast_scalar(0, _STRIP_ROWS)
    for row in range(size):
        sums = sums + load_vector(values, start + row * row_stride, _STRIP_ROWS)
    mean = _average_cells(sums, size)
    for row in range(size):
        deviation = load_vector(values, start + row * row_stride, _STRIP_ROWS) - mean
        squares = fma(deviation, deviation, squares)
    dispersion = _average_cells(squares, size)
    return mean, dispersion if variance else sqrt(dispersion)


@jit_inline
def _write_color_features(image: Array, pixel_scale: float, variance: bool, gray: Array, output: Array) -> None:
    for offset in range(0, _PIXEL_COUNT, VECTOR_WIDTH):
        red = load_vector(image, offset, VECTOR_WIDTH)
        green = load_vector(image, _PIXEL_COUNT + offset, VECTOR_WIDTH)
        blue = load_vector(image, 2 * _PIXEL_COUNT + offset, VECTOR_WIDTH)
        store_vector(
            gray, offset, fma(red, GRAY_WEIGHTS[0], fma(green, GRAY_WEIGHTS[1], blue * GRAY_WEIGHTS[2])) * pixel_scale
        )
    for channel in range(3):
        for region in range(REGION_COUNT):
            corner = (
                channel * _PIXEL_COUNT
                + region // GRID_SIZE * REGION_SIZE * IMAGE_SIZE
                + region % GRID_SIZE * REGION_SIZE
            )
            mean, dispersion = _compute_moments(image, corner, IMAGE_SIZE, np.intp(REGION_SIZE), variance)
            output[region, channel] = extract_element(mean, 0) * pixel_scale
            output[region, bank.COLOR_STD_OFFSET + channel] = extract_element(dispersion, 0) * (
                pixel_scale * pixel_scale if variance else pixel_scale
            )


@jit_inline
def _write_strip_features(
    magnitudes: Array, top: int, size: int, first_column: int, variance: bool, output: Array
) -> None:
    """Write the moments of the regions that one strip covers, starting at region row `top`."""
    cell_count = min(_STRIP_ROWS // size, GRID_SIZE - top)
    for region_column in range(GRID_SIZE):
        for angle in range(ANGLE_COUNT):
            start = (region_column * size * ANGLE_COUNT + angle) * _STRIP_ROWS
            mean, dispersion = _compute_moments(magnitudes, start, ANGLE_COUNT * _STRIP_ROWS, size, variance)
            for cell in range(cell_count):
                region = (top + cell) * GRID_SIZE + region_column
                output[region, bank.GABOR_MEAN_OFFSET + first_column + angle] = extract_element(mean, cell * size)
                output[region, bank.GABOR_STD_OFFSET + first_column + angle] = extract_element(dispersion, cell * size)


@jit_kernel
def _compute_features(
    start: int,
    stop: int,
    images: Array,
    pixel_scale: float,
    taps: Array,
    pair_counts: Array,
    strides: Array,
    reflected: Array,
    variance: bool,
    features: Array,
) -> None:
    gray = allocate_aligned(_PIXEL_COUNT)
    rows = allocate_aligned(VECTOR_WIDTH * _ROW_STRIDE)
    columns = allocate_aligned(VECTOR_WIDTH * _ROW_STRIDE)
    magnitudes = allocate_aligned(IMAGE_SIZE * ANGLE_COUNT * _STRIP_ROWS)
    for image in range(start, stop):
        _write_color_features(images[image], pixel_scale, variance, gray, features[image])
        for scale in range(len(strides)):
            stride, folded, pair_count = strides[scale], taps[scale], pair_counts[scale]
            output_size = IMAGE_SIZE // stride
            before, after = IMAGE_SIZE + (stride - 1) // 2, IMAGE_SIZE + stride // 2
            for strip in range(0, output_size, _STRIP_ROWS):
                for top in range(strip, min(strip + _STRIP_ROWS, output_size), VECTOR_WIDTH):
                    for row in range(min(VECTOR_WIDTH, output_size - top)):
                        y = (top + row) * stride
                        _filter_vertical(
                            gray, folded, pair_count, reflected, y + before, y + after, rows[row * _ROW_STRIDE :]
                        )
                    for plane in range(_FILTER_COUNT):
                        for x in range(0, IMAGE_SIZE, VECTOR_WIDTH):
                            target = (x * _FILTER_COUNT + plane) * VECTOR_WIDTH
                            transpose_block(
                                rows, plane * IMAGE_SIZE + x, _ROW_STRIDE, columns, target, _FILTER_COUNT * VECTOR_WIDTH
                            )
                    for column in range(output_size):
                        x, offset = column * stride, column * ANGLE_COUNT * _STRIP_ROWS + top - strip
                        _filter_horizontal(
                            columns, folded, pair_count, reflected, x + before, x + after, magnitudes, offset
                        )
                size = REGION_SIZE // stride
                _write_strip_features(magnitudes, strip // size, size, scale * ANGLE_COUNT, variance, features[image])
