"""The visual vocabulary, which encodes an image as a histogram of visterms."""

from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor, nn
from upath import UPath

from gpulinks.errors import InputError, TensorError
from gpulinks.settings import VisionSettings
from gpulinks.storage import write_bytes
from gpulinks_kernels.checks import check_count, describe_value
from gpulinks_kernels.gabor import RegionFeatures
from gpulinks_kernels.kmeans import kmeans, nearest_centroid

FEATURE_COUNT = 66
FILE_NAME = "visterms.safetensors"
# A feature with a smaller standard deviation is only rounding noise, which standardizing would amplify.
_MIN_STANDARD_DEVIATION = 1e-6


class VistermEncoder(nn.Module):
    """Images, uint8 or float in 0..1 [B, 3, H, W] -> float32 [B, V]: the count of regions assigned to each visterm.

    A new encoder has no vocabulary. Get one from `fit`, from `Model.visterms`, or with `load_state_dict`.
    Counts are not differentiable, so input that requires a gradient gets that of a soft assignment.
    """

    # The buffer names are `state_dict` keys, and so the stored keys of `FILE_NAME`.
    mean: Tensor
    scale: Tensor
    centroids: Tensor
    """float32 [V, 66], in standardized units."""

    def __init__(self, exact: bool = False, variance: bool = False) -> None:
        super().__init__()
        self.features = RegionFeatures(exact=exact, variance=variance)
        self.register_buffer("mean", torch.zeros(FEATURE_COUNT, dtype=torch.float32))
        self.register_buffer("scale", torch.ones(FEATURE_COUNT, dtype=torch.float32))
        self.register_buffer("centroids", torch.empty(0, FEATURE_COUNT, dtype=torch.float32))
        self.register_load_state_dict_pre_hook(_resize_centroids)

    @classmethod
    def fit(cls, regions: Tensor, visterms: int | VisionSettings | None = None, seed: int = 0) -> Self:
        """Cluster float `regions` [N, 100, 66] into `visterms` centroids (default 500), at most one per unique region.

        If `regions` was computed with `exact` or `variance`, pass a `VisionSettings` with those values as `visterms`.
        """
        settings = visterms if isinstance(visterms, VisionSettings) else VisionSettings()
        if visterms is not None and not isinstance(visterms, VisionSettings):
            check_count(visterms, "visterms")
            settings = VisionSettings(visterms=int(visterms))
        _check_regions(regions)
        if not len(regions):
            raise TensorError("regions must have at least one image to fit a visterm vocabulary, got 0")
        encoder = cls(settings.exact, settings.variance).to(regions.device)
        points = regions.detach().flatten(0, 1).float()
        deviation, encoder.mean = torch.std_mean(points, dim=0, correction=0)
        encoder.scale = torch.where(deviation > _MIN_STANDARD_DEVIATION, deviation, 1)
        encoder.centroids = kmeans(encoder.standardize_regions(points), settings.visterms, seed=seed).centroids
        return encoder

    def standardize_regions(self, regions: Tensor) -> Tensor:
        """Float [..., 66] -> float32 z-scores of the same shape, by the fitted `mean` and `scale`."""
        return (regions.float() - self.mean.float()) / self.scale.float()

    def match_regions(self, regions: Tensor) -> tuple[Tensor, Tensor]:
        """Float [N, 100, 66] -> the nearest visterms, int64 [N, 100], and the squared distances, float32 [N, 100]."""
        _check_regions(regions)
        if not len(self.centroids):
            raise TensorError("this VistermEncoder has no vocabulary: use VistermEncoder.fit or load_state_dict")
        points = self.standardize_regions(regions.detach()).flatten(0, 1)
        labels, distances = nearest_centroid(points, self.centroids.float())
        return labels.view(regions.shape[:2]), distances.view(regions.shape[:2])

    def assign_regions(self, regions: Tensor) -> Tensor:
        """Float [N, 100, 66] -> the nearest visterms, int64 [N, 100]."""
        return self.match_regions(regions)[0]

    def compute_histograms(self, regions: Tensor, faces: Tensor | None = None) -> Tensor:
        """Float [N, 100, 66] -> float32 counts [N, V], or [N, V + 1] with `faces`, int64 [N], as the last column."""
        counts = self.count_labels(self.assign_regions(regions), faces)
        if regions.requires_grad and torch.is_grad_enabled():
            soft_counts = self._compute_soft_counts(regions)
            counts = counts + nn.functional.pad(soft_counts - soft_counts.detach(), (0, int(faces is not None)))
        return counts

    def count_labels(self, labels: Tensor, faces: Tensor | None = None) -> Tensor:
        """Return the histograms of the visterms `labels`, int64 [N, 100]. See `compute_histograms`."""
        counts = torch.zeros(len(labels), len(self.centroids), dtype=torch.float32, device=labels.device)
        counts = counts.scatter_add(1, labels, torch.ones_like(labels, dtype=torch.float32))
        return counts if faces is None else torch.cat([counts, faces.to(counts)[:, None]], dim=1)

    def forward(self, images: Tensor) -> Tensor:
        return self.compute_histograms(self.features(images))

    def _compute_soft_counts(self, regions: Tensor) -> Tensor:
        """Return float32 [N, V]: summed responsibilities of unit-variance Gaussians centered on the visterms."""
        centroids = self.centroids.float()
        with torch.autocast(regions.device.type, enabled=False):
            logits = self.standardize_regions(regions) @ centroids.T - centroids.square().sum(1) / 2
            return logits.softmax(-1).sum(1)

    def save(self, directory: UPath) -> None:
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self.state_dict().items()}
        write_bytes(directory / FILE_NAME, safetensors.torch.save(tensors))

    @classmethod
    def load(cls, directory: UPath, settings: VisionSettings, device: torch.device | str = "cpu") -> Self:
        encoder = cls(settings.exact, settings.variance)
        try:
            encoder.load_state_dict(safetensors.torch.load((directory / FILE_NAME).read_bytes()))
        except (OSError, RuntimeError, safetensors.SafetensorError) as error:
            raise InputError(f"{directory / FILE_NAME} is not a visterm vocabulary: {error}") from error
        return encoder.to(device)


def _check_regions(regions: Tensor) -> None:
    if not isinstance(regions, Tensor) or regions.ndim != 3 or regions.shape[2] != FEATURE_COUNT:
        raise TensorError(f"regions must be a tensor of shape [N, 100, {FEATURE_COUNT}], got {describe_value(regions)}")


def _resize_centroids(encoder: VistermEncoder, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """`load_state_dict` pre-hook: the visterm count depends on the data, so take it from `state`."""
    if (centroids := state.get(f"{prefix}centroids")) is not None:
        encoder.centroids = encoder.centroids.new_empty(len(centroids), FEATURE_COUNT)
