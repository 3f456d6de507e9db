"""All features that a run computes from an image's pixels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gpulinks.errors import SettingsError
from gpulinks.settings import VisionSettings
from gpulinks.vision.clip import load_clip_encoder
from gpulinks.vision.encoder import compute_embeddings, load_encoder
from gpulinks.vision.faces import FaceDetector, count_faces, load_detector
from gpulinks.vision.previews import PreviewRenderer
from gpulinks_kernels.gabor import RegionFeatures


@dataclass(frozen=True, slots=True)
class ImageFeatures:
    """The features of N images."""

    regions: Tensor
    """float32 [N, 100, 66]"""
    faces: Tensor | None = None
    """int64 [N]; None without a face detector."""
    embeddings: Tensor | None = None
    """float32 [N, E] with unit-norm rows; None without a learned encoder."""
    previews: Tensor | None = None
    """uint8 [N, PREVIEW_SIZE**2]"""

    def __len__(self) -> int:
        return len(self.regions)

    def __getitem__(self, index: slice | Tensor) -> "ImageFeatures":
        return self._map_tensors(lambda tensor: tensor[index])

    def to(self, device: torch.device | str) -> "ImageFeatures":
        return self._map_tensors(lambda tensor: tensor.to(device))

    @staticmethod
    def concatenate_batches(batches: Sequence["ImageFeatures"]) -> "ImageFeatures":
        faces = [batch.faces for batch in batches if batch.faces is not None]
        embeddings = [batch.embeddings for batch in batches if batch.embeddings is not None]
        previews = [batch.previews for batch in batches if batch.previews is not None]
        return ImageFeatures(
            torch.cat([batch.regions for batch in batches]),
            torch.cat(faces) if faces else None,
            torch.cat(embeddings) if embeddings else None,
            torch.cat(previews) if previews else None,
        )

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> "ImageFeatures":
        optional = self.faces, self.embeddings, self.previews
        mapped = (None if tensor is None else function(tensor) for tensor in optional)
        return ImageFeatures(function(self.regions), *mapped)


class FeatureExtractor:
    """Computes region features, face counts and embeddings. An unavailable model fails in the constructor.

    `faces` and `encoder` override `settings.faces` and `settings.encoder`. `encoder` maps float [B, 3, 160, 160] in
    0..1 to [B, E].
    """

    def __init__(
        self,
        settings: VisionSettings,
        device: torch.device | str,
        faces: FaceDetector | None = None,
        encoder: nn.Module | None = None,
    ) -> None:
        self.device = torch.device(device)
        self.region_features = RegionFeatures(exact=settings.exact, variance=settings.variance).to(self.device)
        self.preview_renderer = PreviewRenderer().to(self.device)
        self.detector = load_detector(settings.faces, self.device) if faces is None else faces
        if settings.clip != "off" and (encoder is not None or settings.encoder != "gabor"):
            raise SettingsError("vision.clip also describes images, so it can't be combined with another encoder")
        self.clip = None if settings.clip == "off" else load_clip_encoder(settings.clip, self.device)
        encoder = load_encoder(settings.encoder) if encoder is None else encoder
        self.encoder = None if encoder is None else _copy_to_device(encoder, self.device)

    @property
    def needs_encoded(self) -> bool:
        """Whether callers should pass `encoded`, the image files, with `pixels`."""
        return self.detector is not None

    @torch.no_grad()
    def __call__(
        self, pixels: Tensor, encoded: Sequence[bytes | None] | None = None, crops: Tensor | None = None
    ) -> ImageFeatures:
        """`pixels` uint8 [N, 3, 160, 160] on any device -> features on `self.device`. `clip` needs `Batch.crops`."""
        pixels = pixels.to(self.device, non_blocking=self.device.type == "cuda")
        regions, previews = self.region_features(pixels), self.preview_renderer(pixels)
        faces = None if self.detector is None else count_faces(self.detector, pixels, encoded)
        if self.clip is not None:
            assert crops is not None
            return ImageFeatures(regions, faces, self.clip.encode_images(crops).float(), previews)
        if self.encoder is None:
            return ImageFeatures(regions, faces, None, previews)
        with _use_eval_mode(self.encoder):
            return ImageFeatures(regions, faces, compute_embeddings(self.encoder, pixels), previews)


def _copy_to_device(module: nn.Module, device: torch.device) -> nn.Module:
    """Return `module` if it is on `device`, else a copy. Moving it would separate it from its optimizer's state."""
    is_on_device = all(tensor.device == device for tensor in (*module.parameters(), *module.buffers()))
    return module if is_on_device else deepcopy(module).to(device)


@contextmanager
def _use_eval_mode(module: nn.Module) -> Iterator[None]:
    """Disable batch statistics and dropout, then restore the modes: the caller may still be training `module`."""
    modes = [(submodule, submodule.training) for submodule in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for submodule, training in modes:
            submodule.training = training
