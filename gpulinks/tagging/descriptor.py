"""Compact image descriptors whose inner products approximate a mixture of base kernels."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from upath import UPath

from gpulinks.errors import InputError
from gpulinks.settings import KernelName, Settings
from gpulinks.storage import read_arrays, write_arrays
from gpulinks.tagging.inputs import DIMENSIONS, Descriptors
from gpulinks.vision.features import ImageFeatures
from gpulinks.vision.previews import RGB_TO_GRAY
from gpulinks_kernels.kmeans import kmeans

_FILE_NAME = "descriptor.safetensors"
# `state_dict` key -> key in `_FILE_NAME`. The values are part of the stored format.
_STORED_KEYS = {
    "mean": "mean",
    "projection": "projection",
    "base_kernels.mean": "base.mean",
    "base_kernels.whitening": "base.whitening",
    "base_kernels.component_means": "base.centres",
    "base_kernels.component_stds": "base.spreads",
}

_GRID_SIZE = 10
_WHITENED_DIMENSIONS = 24
_COMPONENT_COUNT = 16
_MAX_FIT_REGIONS = 30_000
# Added before the logarithm, so that it does not amplify noise in uniform regions.
_LOG_EPSILON = 1e-3
_NEWTON_SCHULZ_STEPS = 5
_RGB_TO_OPPONENT = [[1 / 3, 1.0, 0.5], [1 / 3, -1.0, 0.5], [1 / 3, 0.0, -1.0]]
# The intermediate tensors of this many images fit in a core's cache.
_CPU_CHUNK_SIZE = 32
_ENCODER_WEIGHT = 0.8


class BaseKernels(nn.Module):
    """Feature maps of the base image kernels: a kernel's value is the cosine of two images' vectors."""

    mean: Tensor
    whitening: Tensor
    component_means: Tensor
    """[16, 26]: the means of a Gaussian mixture over whitened region features and region positions."""
    component_stds: Tensor
    """[16, 26]: its standard deviations."""
    rgb_to_opponent: Tensor

    def __init__(self, uses_variance: bool) -> None:
        super().__init__()
        self.uses_variance = uses_variance
        self.register_buffer("mean", torch.zeros(66))
        self.register_buffer("whitening", torch.zeros(66, _WHITENED_DIMENSIONS))
        self.register_buffer("component_means", torch.zeros(_COMPONENT_COUNT, _WHITENED_DIMENSIONS + 2))
        self.register_buffer("component_stds", torch.ones(_COMPONENT_COUNT, _WHITENED_DIMENSIONS + 2))
        # Constants are buffers, because a CUDA graph can't contain a copy from the host.
        self.register_buffer("rgb_to_opponent", torch.tensor(_RGB_TO_OPPONENT, dtype=torch.float32), persistent=False)
        self.float()

    def fit(self, regions: Tensor, seed: int) -> None:
        """Fit the whitening transform and the Gaussian mixture on a sample of `regions`, float32 [N, 100, 66]."""
        sample = torch.randperm(len(regions) * _GRID_SIZE**2, generator=torch.Generator().manual_seed(seed))
        sample = sample[:_MAX_FIT_REGIONS].to(regions.device)
        points = self._to_perceptual(regions.flatten(0, 1)[sample])
        scale, self.mean = torch.std_mean(points, dim=0)
        scale = scale + 0.01
        variances, axes = torch.linalg.eigh(((points - self.mean) / scale).T.cov().cpu())
        leading = slice(-_WHITENED_DIMENSIONS, None)
        whitening = axes[:, leading] * (variances[leading].clamp(min=0) + 0.01).rsqrt()
        self.whitening = whitening.to(scale) / scale[:, None]

        positions = _make_region_positions(points)[sample % _GRID_SIZE**2]
        points = torch.cat([(points - self.mean) @ self.whitening, positions], dim=1)
        result = kmeans(points, _COMPONENT_COUNT, seed=seed)
        membership = nn.functional.one_hot(result.labels, len(result.centroids)).T.float()
        squared_errors = membership @ (points - result.centroids[result.labels]).square()
        # With fewer unique regions than `_COMPONENT_COUNT`, components repeat, so that the output width is fixed.
        components = torch.arange(_COMPONENT_COUNT, device=points.device) % len(result.centroids)
        self.component_means = result.centroids[components]
        self.component_stds = (squared_errors / membership.sum(1, keepdim=True).clamp(min=1) + 0.1).sqrt()[components]

    def forward(self, regions: Tensor, histograms: Tensor, kernels: tuple[KernelName, ...]) -> list[Tensor]:
        """Map float32 `regions` [N, 100, 66] and visterm `histograms` [N, V] to one float32 [N, D] per kernel."""
        perceptual = self._to_perceptual(regions)
        positions = _make_region_positions(regions).expand(len(regions), -1, -1)
        points = torch.cat([(perceptual - self.mean) @ self.whitening, positions], dim=2)
        feature_maps = {
            "colour": lambda: _average_pool(regions[..., :3], 5),
            "texture": lambda: _average_pool(perceptual[..., 6:], 2),
            "visterms": lambda: histograms.sqrt(),
            "fisher": lambda: self._compute_fisher_vectors(points),
            "covariance": lambda: _compute_moment_square_root(points),
        }
        return [feature_maps[kernel]() for kernel in kernels]

    def _to_perceptual(self, regions: Tensor) -> Tensor:
        """Convert the three mean colors to opponent colors, and take the logarithm of the other features."""
        amplitudes = regions[..., 3:].clamp(min=0)
        if self.uses_variance:
            amplitudes = torch.cat([amplitudes[..., :3].sqrt(), amplitudes[..., 3:33], amplitudes[..., 33:].sqrt()], -1)
        colors = regions[..., :3] @ self.rgb_to_opponent
        return torch.cat([colors, (amplitudes + _LOG_EPSILON).log()], dim=-1)

    def _compute_fisher_vectors(self, points: Tensor) -> Tensor:
        """Return the power-normalized gradients for each component's mean and variance. `points` is [N, 100, 26]."""
        means, stds = self.component_means, self.component_stds
        precision = stds**-2
        powers = torch.cat([points, points.square()], dim=2)
        constant = -(means.square() * precision).sum(1) / 2 - stds.log().sum(1)
        log_likelihoods = powers @ torch.cat([means * precision, -precision / 2], dim=1).T + constant
        responsibilities = log_likelihoods.softmax(dim=2).mT
        counts = responsibilities.sum(2, keepdim=True)
        sums, squares = (responsibilities @ powers).chunk(2, dim=2)
        first_order = (sums - counts * means) / stds
        second_order = (squares - 2 * sums * means + counts * means.square()) * precision - counts
        gradient = torch.cat([first_order, second_order / 2**0.5], dim=2).flatten(1)
        return gradient * (gradient.abs() + 1e-3).rsqrt()


class Descriptor(nn.Module):
    """Projects the weighted, concatenated kernel vectors, of total width `input_width`, to `DIMENSIONS`."""

    mean: Tensor
    projection: Tensor
    rgb_to_gray: Tensor

    def __init__(self, settings: Settings, input_width: int = 0) -> None:
        super().__init__()
        self.kernels = settings.tagging.kernels
        self.base_kernels = BaseKernels(settings.vision.variance)
        self.register_buffer("mean", torch.zeros(input_width))
        self.register_buffer("projection", torch.zeros(input_width, DIMENSIONS))
        self.register_buffer("rgb_to_gray", torch.tensor(RGB_TO_GRAY, dtype=torch.float32), persistent=False)
        self.float()

    @classmethod
    @torch.no_grad()
    def fit(cls, features: ImageFeatures, histograms: Tensor, settings: Settings) -> Self:
        """Fit on the `features` of N images and their visterm `histograms`, float32 [N, V], on the same device."""
        generator = torch.Generator().manual_seed(settings.seed)
        descriptor = cls(settings).to(histograms.device)
        descriptor.base_kernels.fit(features.regions, settings.seed)
        blocks = descriptor._compute_blocks(features, histograms)
        # Dividing by N + 1 shrinks the mean, so that centering identical images leaves more than rounding error.
        descriptor.mean = torch.cat(blocks, dim=1).sum(0) / (len(histograms) + 1)
        descriptor.projection = _estimate_principal_axes(descriptor._mix_blocks(blocks, features), generator)
        return descriptor

    def forward(self, features: ImageFeatures, histograms: Tensor) -> Descriptors:
        """Return the results of `compute_tensors` as NumPy arrays."""
        vectors, thumbnails = self.compute_tensors(features, histograms)
        return Descriptors(vectors.numpy(force=True), thumbnails.numpy(force=True))

    @torch.no_grad()
    def compute_tensors(self, features: ImageFeatures, histograms: Tensor) -> tuple[Tensor, Tensor]:
        """Return float16 vectors [N, DIMENSIONS] and uint8 thumbnails [N, THUMBNAIL_LENGTH], without a host sync.

        `histograms` is float32 [N, V]. V may be 0 unless `kernels` includes "visterms".
        """
        with torch.autocast(histograms.device.type, enabled=False):
            mixture = self._mix_blocks(self._compute_blocks(features, histograms), features)
            vectors = normalize(mixture @ self.projection)
            gray = features.regions[..., :3] @ self.rgb_to_gray
            chroma = _average_pool(features.regions[..., 0:3:2] - gray[..., None], 5) / 2 + 0.5
        return vectors.half(), (torch.cat([gray, chroma], dim=1) * 255).round().byte()

    def _compute_blocks(self, features: ImageFeatures, histograms: Tensor) -> list[Tensor]:
        """Return L2-normalized vectors [N, D] for each base kernel, then for the encoder's embeddings, if any."""
        chunk_size = _CPU_CHUNK_SIZE if histograms.is_cpu else max(len(histograms), 1)
        chunks = zip(features.regions.split(chunk_size), histograms.split(chunk_size), strict=True)
        outputs = (self.base_kernels(*chunk, self.kernels) for chunk in chunks)
        blocks = list(map(torch.cat, zip(*outputs, strict=True)))
        if features.embeddings is not None:
            blocks.append(features.embeddings)
        return [normalize(block) for block in blocks]

    def _mix_blocks(self, blocks: list[Tensor], features: ImageFeatures) -> Tensor:
        """Center each block, scale its norm to the square root of its kernel's weight, and concatenate."""
        widths = [block.shape[1] for block in blocks]
        if sum(widths) != len(self.mean):
            raise InputError(
                f"the model was fitted with another encoder (feature width {len(self.mean)}, got {sum(widths)}): "
                "pass the same encoder, or refit the model"
            )
        encoder_weights = [] if features.embeddings is None else [_ENCODER_WEIGHT]
        weights = [(1 - sum(encoder_weights)) / len(self.kernels)] * len(self.kernels) + encoder_weights
        parts = zip(blocks, self.mean.split(widths), weights, strict=True)
        return torch.cat([normalize(block - mean) * weight**0.5 for block, mean, weight in parts], dim=1)

    def save(self, directory: UPath) -> None:
        arrays = {_STORED_KEYS[name]: tensor.numpy(force=True) for name, tensor in self.state_dict().items()}
        write_arrays(directory / _FILE_NAME, arrays)

    @classmethod
    def load(cls, directory: UPath, settings: Settings, device: torch.device | str = "cpu") -> Self:
        arrays = read_arrays(directory / _FILE_NAME)
        state = {name: torch.tensor(arrays[key]) for name, key in _STORED_KEYS.items()}
        descriptor = cls(settings, len(state["mean"]))
        descriptor.load_state_dict(state)
        return descriptor.to(device)


def _make_region_positions(like: Tensor) -> Tensor:
    """Return [100, 2]: each region's row and column, with unit variance, in the dtype and on the device of `like`."""
    coordinates = torch.linspace(-1.57, 1.57, _GRID_SIZE, dtype=like.dtype, device=like.device)
    return torch.cartesian_prod(coordinates, coordinates)


def _average_pool(values: Tensor, output_size: int) -> Tensor:
    """Average `values` [N, 100, K] over a square grid of cells, giving [N, output_size**2 * K]."""
    cell_size = _GRID_SIZE // output_size
    return values.unflatten(1, (output_size, cell_size, output_size, cell_size)).mean((2, 4)).flatten(1)


def _compute_moment_square_root(points: Tensor) -> Tensor:
    """Return the upper triangle of the matrix square root of the second moments of `points` [N, 100, 26].

    Uses the Newton-Schulz iteration, which needs only batched matrix products.
    """
    points = nn.functional.pad(points, (0, 1), value=1)
    moments = points.mT @ points
    root = moments / torch.linalg.matrix_norm(moments, keepdim=True)
    identity = torch.eye(root.shape[1], dtype=root.dtype, device=root.device)
    inverse_root = identity.expand_as(root)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        step = torch.baddbmm(identity, inverse_root, root, beta=1.5, alpha=-0.5)
        root, inverse_root = root @ step, step @ inverse_root
    rows, columns = torch.triu_indices(*identity.shape, device=root.device)
    return root[:, rows, columns]


def _estimate_principal_axes(vectors: Tensor, generator: torch.Generator) -> Tensor:
    """Approximate the leading principal axes [D, DIMENSIONS] of `vectors` [N, D] by subspace iteration.

    The regularization term keeps random orthonormal axes beyond the rank of a small sample, so that the descriptors
    of new images stay distinct.
    """
    width = vectors.shape[1]
    axes = torch.randn(width, min(width, DIMENSIONS), generator=generator, dtype=vectors.dtype).to(vectors)
    for _ in range(4):
        axes = torch.linalg.qr(vectors.T @ (vectors @ axes) + 0.01 * axes).Q
    return nn.functional.pad(axes, (0, DIMENSIONS - axes.shape[1]))
