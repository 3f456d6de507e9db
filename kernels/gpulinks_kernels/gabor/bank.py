"""The Gabor filter bank. The envelope is isotropic, so each filter is separable."""

import math
from typing import NamedTuple

import torch

IMAGE_SIZE = 160
GRID_SIZE = 10
REGION_SIZE = IMAGE_SIZE // GRID_SIZE
REGION_COUNT = GRID_SIZE * GRID_SIZE
SCALE_COUNT = 5
ANGLE_COUNT = 6
# 0, 30, 60 and 90 degrees. Angle pi - t shares all its passes with angle t.
BASE_ANGLE_COUNT = 4
GRAY_WEIGHTS = (0.299, 0.587, 0.114)

# The first column of each block of features.
COLOR_STD_OFFSET = 3
GABOR_MEAN_OFFSET = 6
GABOR_STD_OFFSET = GABOR_MEAN_OFFSET + SCALE_COUNT * ANGLE_COUNT
FEATURE_COUNT = GABOR_STD_OFFSET + SCALE_COUNT * ANGLE_COUNT

_STRIDES = (2, 2, 2, 4, 4)


class Scale(NamedTuple):
    """One frequency, sampled at the center of every `stride` x `stride` cell of pixels."""

    frequency: float
    stride: int

    @property
    def sigma(self) -> float:
        return 0.562 / self.frequency

    @property
    def length(self) -> int:
        """The number of taps per axis: even if the cell's center lies between two pixels."""
        return 2 * math.ceil(3 * self.sigma) + self.stride % 2

    @property
    def margin(self) -> int:
        """The number of pixels by which the filter extends beyond its cell on each side."""
        return (self.length - self.stride) // 2

    def compute_taps(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the vertical and horizontal factors, each float64 [BASE_ANGLE_COUNT, 2, length]: cosine, then sine."""
        offsets = torch.arange(self.length, dtype=torch.float64, device="cpu") - (self.length - 1) / 2
        envelope = torch.exp(-(offsets**2) / (2 * self.sigma**2))
        angles = torch.arange(BASE_ANGLE_COUNT, dtype=torch.float64, device="cpu") * math.pi / ANGLE_COUNT
        phase = 2 * math.pi * self.frequency * angles.sin()[:, None] * offsets
        cosine, envelope = phase.cos(), envelope / envelope.sum()
        if self.stride > 1:
            # Half-pixel taps are truncated at a different radius. Restore the exact filter's DC gain, which is the
            # entire response on a white background.
            exact = Scale(self.frequency, 1).compute_taps()[0][:, 0]
            cosine = cosine + (exact.sum(1) - cosine @ envelope)[:, None]
        vertical = torch.stack([cosine, phase.sin()], 1) * envelope
        return vertical, vertical.flip(0)  # cos t = sin(pi/2 - t)

    def compute_filters(self) -> torch.Tensor:
        """Return the 2-D filters, float64 [2, ANGLE_COUNT, length, length]: real parts, then imaginary parts."""
        vertical, horizontal = self.compute_taps()
        (cos_cos, cos_sin), (sin_cos, sin_sin) = torch.einsum("aiy,ajx->ijayx", vertical, horizontal)
        real = torch.cat([cos_cos - sin_sin, (cos_cos + sin_sin)[1:3].flip(0)])
        imaginary = torch.cat([sin_cos + cos_sin, (sin_cos - cos_sin)[1:3].flip(0)])
        return torch.stack([real, imaginary])


def make_scales(exact: bool) -> list[Scale]:
    """Return the scales, finest first. Magnitudes are smooth, so they are subsampled unless `exact`."""
    return [Scale(0.4 / 8 ** (index / 4), 1 if exact else _STRIDES[index]) for index in range(SCALE_COUNT)]
