"""Learned image embeddings for tagging, and the lookup of optional pretrained weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from gpulinks.errors import MissingDependencyError, SettingsError, TensorError


@dataclass(frozen=True)
class PretrainedModel:
    """An optional model whose weights come from the Hugging Face Hub or from a local directory."""

    setting: str
    disabled_value: str
    """The value of `setting` that disables the model."""
    hub_value: str
    """The value of `setting` that downloads the weights from the Hub."""
    repository: str
    file_name: str

    @property
    def _disable_hint(self) -> str:
        return f"or disable it: --set {self.setting}={self.disabled_value}"

    @contextmanager
    def translate_import_errors(self) -> Iterator[None]:
        try:
            yield
        except ImportError as error:
            raise MissingDependencyError(
                f"{self.setting} needs the package {error.name}. "
                f"Install gpulinks with its `vision` extra, {self._disable_hint}"
            ) from error

    def resolve_weights(self, value: str) -> Path:
        """Return the weights file for `value`, which is `hub_value` or a directory."""
        if value == self.hub_value:
            return self._download_weights()
        path = Path(value).expanduser() / self.file_name
        if not path.is_file():
            raise SettingsError(
                f"{self.setting} must be {self.disabled_value}, {self.hub_value}, "
                f"or a directory that contains {self.file_name}, got {value!r}"
            )
        return path

    def _download_weights(self) -> Path:
        with self.translate_import_errors():
            from huggingface_hub import hf_hub_download, try_to_load_from_cache

        # Prefer the cache: it needs no request, and the Hub may have newer weights than a model was fitted with.
        if isinstance(cached := try_to_load_from_cache(self.repository, self.file_name), str):
            return Path(cached)
        try:
            return Path(hf_hub_download(self.repository, self.file_name))
        except OSError as error:
            raise MissingDependencyError(
                f"can't download the weights for {self.setting}={self.hub_value}. Put {self.file_name} from "
                f"https://huggingface.co/{self.repository} in a directory and use --set {self.setting}=DIRECTORY, "
                f"{self._disable_hint}"
            ) from error


RESNET = PretrainedModel("vision.encoder", "gabor", "resnet18", "timm/resnet18.a1_in1k", "model.safetensors")


def get_network_batch_size(device: torch.device) -> int:
    """On the CPU, small batches keep convolution activations in the cache."""
    return 16 if device.type == "cpu" else 256


def load_encoder(value: str) -> nn.Module | None:
    """Return the module for `vision.encoder=value`: None for `gabor`, else ResNet-18 from the Hub or a directory."""
    if value == RESNET.disabled_value:
        return None
    weights_path = RESNET.resolve_weights(value)
    with RESNET.translate_import_errors():
        from torchvision.models import resnet18
        from torchvision.transforms import Normalize

    # The meta device skips random initialization, so the global RNG state is unchanged.
    with torch.device("meta"):
        network = resnet18()
    try:
        network.load_state_dict(safetensors.torch.load_file(weights_path), assign=True)
    except (RuntimeError, safetensors.SafetensorError) as error:
        raise SettingsError(f"{RESNET.setting}: {weights_path} does not contain ResNet-18 weights") from error
    network.fc = nn.Identity()
    imagenet_normalization = Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    return nn.Sequential(imagenet_normalization, network).eval()


def compute_embeddings(encoder: nn.Module, pixels: Tensor) -> Tensor:
    """uint8 [N, 3, H, W] -> float32 [N, E] with unit-norm rows. Feature maps [B, E, h, w] are average-pooled."""
    if not len(pixels):
        # Some modules reject an empty batch, and E is known only from an output.
        return compute_embeddings(encoder, pixels.new_zeros(1, *pixels.shape[1:]))[:0]
    dtype = next((weight.dtype for weight in encoder.parameters() if weight.is_floating_point()), torch.float32)
    outputs = []
    for batch in pixels.split(get_network_batch_size(pixels.device)):
        output = encoder(batch.to(dtype) / 255)
        if not isinstance(output, Tensor) or output.ndim not in (2, 4) or len(output) != len(batch):
            actual = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise TensorError(f"encoder must map {list(batch.shape)} to [{len(batch)}, E], got {actual}")
        outputs.append(output.float() if output.ndim == 2 else output.float().mean((2, 3)))
    embeddings = torch.cat(outputs)
    if not embeddings.isfinite().all():
        raise TensorError("the encoder returned NaN or infinity")
    return nn.functional.normalize(embeddings, dim=1)
