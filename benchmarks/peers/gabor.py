"""Region features by OpenCV, convolution and FFT. Each maps uint8 [B, 3, 160, 160] to float32 [B, 100, 66]."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch.nn import functional

from gpulinks_kernels.gabor.bank import (
    ANGLE_COUNT,
    GRAY_WEIGHTS,
    GRID_SIZE,
    IMAGE_SIZE,
    REGION_SIZE,
    Scale,
    make_scales,
)
from gpulinks_kernels.gabor.definition import compute_region_moments


@cache
def _get_filters(scale: Scale, device: torch.device) -> torch.Tensor:
    return scale.compute_filters().float().to(device)


def _compute_opencv_image(image: np.ndarray) -> np.ndarray:
    import cv2

    color = image.astype(np.float32) / 255
    gray = np.tensordot(np.float32(GRAY_WEIGHTS), color, 1)
    magnitudes = [
        cv2.magnitude(cv2.filter2D(gray, -1, real), cv2.filter2D(gray, -1, imaginary))
        for scale in make_scales(exact=True)
        for real, imaginary in zip(*_get_filters(scale, torch.device("cpu")).numpy(), strict=True)
    ]
    blocks = []
    for planes in (color, np.stack(magnitudes)):
        stacked = planes.reshape(-1, IMAGE_SIZE)
        mean, square = (
            cv2.resize(values, (GRID_SIZE, len(stacked) // REGION_SIZE), interpolation=cv2.INTER_AREA).reshape(
                len(planes), -1
            )
            for values in (stacked, stacked * stacked)
        )
        blocks += [mean, np.sqrt(np.maximum(square - mean * mean, 0))]
    return np.concatenate(blocks).T


def compute_opencv_features(images: torch.Tensor) -> torch.Tensor:
    """Use `filter2D` with one image per torch thread; OpenCV's own threading gains little on images this small."""
    import cv2

    cv2.setNumThreads(1)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return torch.from_numpy(np.stack(list(pool.map(_compute_opencv_image, images.numpy()))))


def _filter_by_convolution(gray: torch.Tensor, scale: Scale) -> torch.Tensor:
    filters = _get_filters(scale, gray.device).flatten(0, 1)[:, None]
    responses = functional.conv2d(functional.pad(gray, [scale.margin] * 4, "reflect"), filters, stride=scale.stride)
    return responses[:, :ANGLE_COUNT].square().addcmul_(responses[:, ANGLE_COUNT:], responses[:, ANGLE_COUNT:]).sqrt_()


@cache
def _get_spectra(scale: Scale, fft_size: int, device: torch.device) -> torch.Tensor:
    return torch.fft.fft2(torch.complex(*_get_filters(scale, device)), (fft_size, fft_size))


def _filter_by_fft(gray: torch.Tensor, scale: Scale) -> torch.Tensor:
    fft_size = next_fast_len(IMAGE_SIZE + 2 * scale.margin, real=True)
    spectrum = torch.fft.fft2(functional.pad(gray, [scale.margin] * 4, "reflect"), (fft_size, fft_size))
    valid = slice(2 * scale.margin, 2 * scale.margin + IMAGE_SIZE)
    responses = torch.fft.ifft2(spectrum * _get_spectra(scale, fft_size, gray.device))[..., valid, valid]
    return responses.real.square().addcmul_(responses.imag, responses.imag).sqrt_()


def compute_torch_features(images: torch.Tensor, use_fft: bool, batch_size: int) -> torch.Tensor:
    """Filter exactly by FFT, or by `conv2d` at strides 2, 2, 2, 4, 4, with precomputed filters."""
    outputs = []
    for chunk in images.split(batch_size):
        color = chunk / 255
        gray = torch.einsum("c,bcyx->byx", color.new_tensor(GRAY_WEIGHTS), color)[:, None]
        magnitudes = (
            (_filter_by_fft if use_fft else _filter_by_convolution)(gray, scale) for scale in make_scales(exact=use_fft)
        )
        means, deviations = zip(*(compute_region_moments(planes, False) for planes in magnitudes), strict=True)
        outputs.append(torch.cat([*compute_region_moments(color, False), *means, *deviations], 2))
    return torch.cat(outputs)
