"""Small grayscale previews, on which `tagging.alignment` verifies that two images are copies."""

import numpy as np
import torch
from torch import Tensor, nn

from gpulinks.io.image_decode import IMAGE_SIZE
from gpulinks.schemas import PREVIEW_SIZE
from gpulinks_kernels.caching import jit_cached

RGB_TO_GRAY = (0.299, 0.587, 0.114)
_SCALE = IMAGE_SIZE // PREVIEW_SIZE


class PreviewRenderer(nn.Module):
    """uint8 [N, 3, 160, 160] -> uint8 [N, PREVIEW_SIZE**2]: BT.601 gray, downscaled with a triangle filter."""

    rgb_to_gray: Tensor
    taps: Tensor
    """[PREVIEW_SIZE, 160]. A row has at most `2 * _SCALE` nonzero entries."""

    def __init__(self) -> None:
        super().__init__()
        centers = (np.arange(IMAGE_SIZE) + 0.5) / _SCALE - 0.5
        taps = torch.from_numpy((1 - np.abs(np.arange(PREVIEW_SIZE)[:, None] - centers)).clip(0).astype(np.float32))
        self.register_buffer("taps", taps / taps.sum(1, keepdim=True))
        self.register_buffer("rgb_to_gray", taps.new_tensor(RGB_TO_GRAY, device="cpu"))

    def forward(self, pixels: Tensor) -> Tensor:
        if pixels.is_cpu:
            arrays = (tensor.contiguous().numpy() for tensor in (pixels, self.rgb_to_gray, self.taps))
            return torch.from_numpy(_render_on_cpu(*arrays)).flatten(1)
        return self.render_with_torch(pixels)

    def render_with_torch(self, pixels: Tensor) -> Tensor:
        with torch.autocast(pixels.device.type, enabled=False):
            gray = (pixels * self.rgb_to_gray[:, None, None]).sum(1)
            return (self.taps @ gray @ self.taps.T).flatten(1).round().byte()


@jit_cached
def _render_on_cpu(pixels, rgb_to_gray, taps):  # type: ignore[no-untyped-def]
    previews = np.empty((len(pixels), PREVIEW_SIZE, PREVIEW_SIZE), np.uint8)
    gray, sums = np.empty((IMAGE_SIZE, IMAGE_SIZE), np.float32), np.empty(PREVIEW_SIZE, np.float32)
    row_sums, transposed = np.empty(IMAGE_SIZE, np.float32), np.empty((IMAGE_SIZE, PREVIEW_SIZE), np.float32)
    red, green, blue = rgb_to_gray[0], rgb_to_gray[1], rgb_to_gray[2]
    for index in range(len(pixels)):
        image = pixels[index]
        for y in range(IMAGE_SIZE):
            for x in range(IMAGE_SIZE):
                gray[y, x] = red * image[0, y, x] + green * image[1, y, x] + blue * image[2, y, x]
        for y in range(PREVIEW_SIZE):
            _blend_rows(gray, taps, y, row_sums)
            for x in range(IMAGE_SIZE):
                transposed[x, y] = row_sums[x]
        for x in range(PREVIEW_SIZE):
            _blend_rows(transposed, taps, x, sums)
            for y in range(PREVIEW_SIZE):
                previews[index, y, x] = np.int32(sums[y] + np.float32(0.5))
    return previews


@jit_cached
def _blend_rows(rows, taps, output_index, sums):  # type: ignore[no-untyped-def]
    for column in range(len(sums)):
        sums[column] = 0
    start = _SCALE * output_index - _SCALE // 2
    for row in range(max(start, 0), min(start + 2 * _SCALE, IMAGE_SIZE)):
        weight = taps[output_index, row]
        for column in range(len(sums)):
            sums[column] += weight * rows[np.uint64(row), column]
