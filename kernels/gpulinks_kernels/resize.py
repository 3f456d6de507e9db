"""Antialiased bilinear resize on the CPU, in Pillow's fixed-point arithmetic, so the pixels are identical.

Both passes blend whole rows, which the compiler vectorizes. Worker processes use this module, so it does not import
torch.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from gpulinks_kernels.caching import jit_cached

_PRECISION_BITS = 22
# Rows transposed at a time: one cache line of pixels.
_STRIP_ROWS = 16


def resize(pixels: NDArray[np.uint32], size: int, box: tuple[float, float, float, float]) -> NDArray[np.uint8]:
    """Resize the region `box` (left, top, right, bottom) of packed RGBX uint32 [H, W] to uint8 [3, size, size]."""
    read_only = pixels.view()
    read_only.flags.writeable = False  # Numba compiles separately for writable arrays.
    return _resize_packed(read_only, *_get_taps(pixels.shape, size, box))


@lru_cache(maxsize=64)
def _get_taps(shape: tuple[int, int], size: int, box: tuple[float, ...]) -> tuple[NDArray[np.integer], ...]:
    left, top, right, bottom = np.array(box, np.float32)
    return *_compute_taps(shape[1], left, right, size), *_compute_taps(shape[0], top, bottom, size)


@jit_cached
def _compute_taps(length, start, stop, size):  # type: ignore[no-untyped-def]
    """Return each output pixel's half-open range of input pixels, int64 [size, 2], and their int32 weights."""
    scale = np.float64(stop - start) / size
    radius = max(scale, 1.0)
    ranges, weights = np.empty((size, 2), np.int64), np.zeros((size, 2 * int(np.ceil(radius)) + 1), np.int32)
    triangle = np.empty(weights.shape[1])
    for output_index in range(size):
        center = start + (output_index + 0.5) * scale
        first, last = max(int(center - radius + 0.5), 0), min(int(center + radius + 0.5), length)
        total = 0.0
        for tap in range(last - first):
            triangle[tap] = max(1 - abs((tap + first - center + 0.5) * (1 / radius)), 0.0)
            total += triangle[tap]
        for tap in range(last - first):
            weights[output_index, tap] = int(0.5 + triangle[tap] / total * (1 << _PRECISION_BITS))
        ranges[output_index, 0], ranges[output_index, 1] = first, last
    return ranges, weights


@jit_cached
def _resize_packed(pixels, column_ranges, column_weights, row_ranges, row_weights):  # type: ignore[no-untyped-def]
    (height, width), size = pixels.shape, len(row_ranges)
    transposed, blended = np.zeros((width, _STRIP_ROWS), np.uint32), np.empty((size, _STRIP_ROWS), np.uint32)
    resized_rows = np.empty((height, size), np.uint32)
    for top in range(0, height, _STRIP_ROWS):
        row_count = min(_STRIP_ROWS, height - top)
        for row in range(row_count):
            for column in range(width):
                transposed[column, row] = pixels[np.uint64(top + row), column]
        _blend_rows(transposed.view(np.uint8), column_ranges, column_weights, blended.view(np.uint8))
        for row in range(row_count):
            for column in range(size):
                resized_rows[np.uint64(top + row), column] = blended[column, row]
    resized = np.empty((size, size), np.uint32)
    _blend_rows(resized_rows.view(np.uint8), row_ranges, row_weights, resized.view(np.uint8))
    planes, packed = np.empty((3, size * size), np.uint8), resized.ravel()
    for channel in range(3):
        for index in range(size * size):
            planes[channel, index] = packed[index] >> 8 * channel
    return planes.reshape(3, size, size)


@jit_cached
def _blend_rows(input_rows, ranges, weights, output_rows):  # type: ignore[no-untyped-def]
    sums = np.empty(input_rows.shape[1], np.int32)
    for row in range(len(output_rows)):
        for index in range(len(sums)):
            sums[index] = 1 << _PRECISION_BITS - 1
        for tap in range(ranges[row, 1] - ranges[row, 0]):
            input_row, weight = np.uint64(ranges[row, 0] + tap), weights[row, tap]
            for index in range(len(sums)):
                sums[index] += input_rows[input_row, index] * weight
        for index in range(len(sums)):
            output_rows[row, index] = min(sums[index] >> _PRECISION_BITS, 255)
