"""Reference implementation of region features as batched convolutions: differentiable, for any device."""

import torch
from torch.nn import functional

from gpulinks_kernels.gabor.bank import ANGLE_COUNT, GRAY_WEIGHTS, GRID_SIZE, make_scales


def region_features(images: torch.Tensor, exact: bool, variance: bool) -> torch.Tensor:
    """Map `images` [B, 3, 160, 160], uint8 or float in 0..1, to features [B, 100, 66].

    The result is float32 for uint8 input and otherwise has the dtype of `images`.
    """
    color = images / 255 if images.dtype == torch.uint8 else images
    gray = GRAY_WEIGHTS[0] * color[:, :1] + GRAY_WEIGHTS[1] * color[:, 1:2] + GRAY_WEIGHTS[2] * color[:, 2:]
    means, deviations = [], []
    for scale in make_scales(exact):
        filters = scale.compute_filters().flatten(0, 1)[:, None].to(gray)
        padded = functional.pad(gray, [scale.margin] * 4, "reflect")
        # cuDNN uses TF32, with a 10-bit mantissa, unless the caller has disabled it.
        dtype = torch.float64 if exact and gray.is_cuda else gray.dtype
        responses = functional.conv2d(padded.to(dtype), filters.to(dtype), stride=scale.stride).to(gray)
        magnitudes = _safe_sqrt(responses[:, :ANGLE_COUNT] ** 2 + responses[:, ANGLE_COUNT:] ** 2)
        mean, deviation = compute_region_moments(magnitudes, variance)
        means.append(mean)
        deviations.append(deviation)
    return torch.cat([*compute_region_moments(color, variance), *means, *deviations], 2)


def compute_region_moments(planes: torch.Tensor, variance: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each region's mean and standard deviation (or `variance`) of float `planes` [B, C, S, S].

    Both are [B, 100, C] in the dtype of `planes`.
    """
    size = planes.shape[-1] // GRID_SIZE
    cells = planes.unflatten(3, (GRID_SIZE, size)).unflatten(2, (GRID_SIZE, size))
    mean = cells.mean((3, 5), keepdim=True)
    deviation = ((cells - mean) ** 2).mean((3, 5))
    return mean.flatten(2).mT, (deviation if variance else _safe_sqrt(deviation)).flatten(2).mT


def _safe_sqrt(squares: torch.Tensor) -> torch.Tensor:
    """Return the square root, with a gradient of zero instead of infinity on constant regions."""
    if not squares.requires_grad:
        return squares.sqrt()
    return squares.clamp_min(1e-30).sqrt()
