"""Verification of candidate duplicates: align two previews by scale and shift, then test every pixel's residual.

A global similarity cannot separate copies from plots or screenshots that share a frame and differ in a small area.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from gpulinks.schemas import PREVIEW_SIZE
from gpulinks.tagging.inputs import Previews
from gpulinks.threads import map_in_threads

_CHUNK_SIZE = 64
_MAX_ITERATIONS = 5
_MIN_STEP = 0.03
# The standard deviation of the Gaussian resampling filter, in preview pixels. It suppresses the previews' aliasing.
_SIGMA = 0.8
# The largest displacement of an edge, in preview pixels: a crop of 7.5% from one side.
_MAX_SHIFT = 3.0
# Keeps the normal equations solvable for uniform images.
_DAMPING = 100.0
# The tolerance of a residual, in gray levels, is the sum of four terms. Compression noise grows as the smaller file
# shrinks: these are its levels at some geometric-mean side lengths.
_SIDE_LENGTHS, _NOISE_LEVELS = (100, 250, 500, 1000), (4.5, 3.0, 1.6, 1.2)
# Fractions of the range of the residual's 3 x 3 neighborhood, for resampling errors.
_RESIZE_FRACTION, _CROP_FRACTION = 0.05, 0.13
# A fraction of the image's mean range. Photographs get more tolerance than the mostly blank images that look alike.
_TEXTURE_FRACTION = 0.08


def compute_mismatches(previews: Previews, pairs: NDArray[np.intp]) -> NDArray[np.float32]:
    """Return the largest residual of each pair, relative to its tolerance: at most 1 for copies.

    `pairs` holds indexes in `previews`, [2, pair count].
    """

    def compare_chunk(start: int) -> NDArray[np.float32]:
        indexes = pairs[:, start : start + _CHUNK_SIZE]
        sizes, pixels = previews.sizes[indexes], torch.from_numpy(previews.pixels[indexes]).float()
        noise_levels = np.interp(np.sqrt(sizes.prod(2, dtype=np.float64).min(0)), _SIDE_LENGTHS, _NOISE_LEVELS)
        parameters = np.array([noise_levels, _RESIZE_FRACTION * (sizes[0] != sizes[1]).any(1)], np.float32)
        first, second = pixels.unflatten(2, (PREVIEW_SIZE, PREVIEW_SIZE))
        return _compare_previews(first, second, *torch.from_numpy(parameters)).numpy()

    chunks = map_in_threads(compare_chunk, range(0, pairs.shape[1], _CHUNK_SIZE))
    return np.concatenate([np.empty(0, np.float32), *chunks])


def _compare_previews(first: Tensor, second: Tensor, noise_levels: Tensor, resize_fractions: Tensor) -> Tensor:
    """`first` and `second` are float32 [B, S, S]. Each pair is aligned by Gauss-Newton iteration until it converges."""
    mismatches, indexes = first.new_empty(len(first)), torch.arange(len(first), device=first.device)
    shifts = first.new_zeros(len(first), 2, 2)  # For each axis, the displacements of the two edges.
    for iteration in range(_MAX_ITERATIONS):
        mean, residual, is_valid = _warp_pair(first[indexes], second[indexes], shifts)
        steps = _solve_step(mean, residual, is_valid)
        is_final = (steps.abs().amax((1, 2)) < _MIN_STEP) | (iteration == _MAX_ITERATIONS - 1)
        final_indexes, ranges = indexes[is_final], _compute_local_ranges(mean[is_final])
        # Aliasing differs between the previews only if they are shifted by a noticeable part of a pixel.
        crop_fractions = _CROP_FRACTION * (2 * shifts[is_final].abs().amax((1, 2)) - 0.2).clamp_(0, 1)
        fractions = resize_fractions[final_indexes] + crop_fractions
        constants = noise_levels[final_indexes] + _TEXTURE_FRACTION * ranges.mean((1, 2))
        tolerance = constants[:, None, None] + fractions[:, None, None] * ranges
        mismatches[final_indexes] = (residual[is_final].abs_() / tolerance).amax((1, 2))
        if is_final.all():
            break
        indexes, shifts = indexes[~is_final], (shifts + steps)[~is_final].clamp_(-_MAX_SHIFT, _MAX_SHIFT)
    return mismatches


def _solve_step(mean: Tensor, residual: Tensor, is_valid: Tensor) -> Tensor:
    """Return the least-squares update [B, 2, 2] of the shifts."""
    basis = _make_basis(mean)
    vertical, horizontal = (gradient.mul_(is_valid) for gradient in torch.gradient(mean, dim=(1, 2)))
    jacobian = torch.cat([vertical[:, None] * basis[:, :, None], horizontal[:, None] * basis[:, None]], 1).flatten(2)
    normal_matrix = jacobian @ jacobian.mT + _DAMPING * torch.eye(4, dtype=mean.dtype, device=mean.device)
    return torch.linalg.solve(normal_matrix, jacobian @ residual.flatten(1)[..., None]).view(-1, 2, 2)


def _make_basis(like: Tensor) -> Tensor:
    """Return [2, S]: the weights of the two edges' displacements at each coordinate."""
    fractions = torch.linspace(0, 1, PREVIEW_SIZE, dtype=like.dtype, device=like.device)
    return torch.stack([1 - fractions, fractions])


def _warp_pair(first: Tensor, second: Tensor, shifts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Move each image by half of `shifts`. Return their mean, their difference, and a mask without cropped margins."""
    coordinates = torch.arange(PREVIEW_SIZE, dtype=first.dtype, device=first.device)
    offsets = shifts @ _make_basis(first) / 2
    margins = torch.minimum(coordinates, PREVIEW_SIZE - 1 - coordinates)
    is_inside = ((offsets.abs() < _MIN_STEP) | (margins >= offsets.abs() + 1.5 * _SIGMA)).to(first.dtype)
    is_valid = is_inside[:, 0, :, None] * is_inside[:, 1, None]
    first, second = _resample_previews(first, coordinates - offsets), _resample_previews(second, coordinates + offsets)
    return (first + second).mul_(0.5), first.sub_(second).mul_(is_valid), is_valid


def _resample_previews(images: Tensor, centers: Tensor) -> Tensor:
    """Sample `images` [B, S, S] at the row and column coordinates `centers` [B, 2, S]."""
    coordinates = torch.arange(PREVIEW_SIZE, dtype=images.dtype, device=images.device)
    # The lower bound avoids denormal numbers, which are slow.
    taps = (centers[..., None] - coordinates).square_().mul_(-0.5 / _SIGMA**2).clamp_(min=-20).softmax(-1)
    return taps[:, 0] @ images @ taps[:, 1].mT


def _compute_local_ranges(images: Tensor) -> Tensor:
    """Return the maximum minus the minimum of each 3 x 3 neighborhood."""
    extremes = pad(torch.stack([images, -images], 1), (1, 1, 1, 1), "replicate")
    for _ in range(2):
        extremes = extremes[..., :-2, :].maximum(extremes[..., 1:-1, :]).maximum(extremes[..., 2:, :]).mT
    return extremes.sum(1)
