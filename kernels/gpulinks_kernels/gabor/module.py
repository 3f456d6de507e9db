"""Region features as a custom op, a function and a module."""

import torch
from torch.nn import functional

from gpulinks_kernels.backends import Backend, load_backend
from gpulinks_kernels.checks import check_finite, describe_value
from gpulinks_kernels.errors import TensorError
from gpulinks_kernels.gabor import definition
from gpulinks_kernels.gabor.bank import FEATURE_COUNT, IMAGE_SIZE, REGION_COUNT

# These bound the scratch memory of the resize and of the backends that store whole planes.
_CPU_BATCH_SIZE, _DEVICE_BATCH_SIZE = 512, 2048


def _resize_images(images: torch.Tensor) -> torch.Tensor:
    """Resize to IMAGE_SIZE x IMAGE_SIZE. uint8 stays uint8, as in Pillow; floats are cast to float32."""
    is_uint8 = images.dtype == torch.uint8
    if images.shape[2:] == (IMAGE_SIZE, IMAGE_SIZE):
        return images if is_uint8 else images.float()
    # interpolate supports uint8 only on the CPU.
    source = images if is_uint8 and images.device.type == "cpu" else images.float()
    resized = functional.interpolate(source, (IMAGE_SIZE, IMAGE_SIZE), mode="bilinear", antialias=True)
    return resized.round().to(torch.uint8) if is_uint8 and source is not images else resized


def _compute_features(images: torch.Tensor, exact: bool, variance: bool, backend: str) -> torch.Tensor:
    if not len(images):
        return _allocate_features(images)
    check_finite(images, "images")
    kernel = load_backend("gabor", images.device, backend).region_features
    batches = images.detach().split(_CPU_BATCH_SIZE if images.device.type == "cpu" else _DEVICE_BATCH_SIZE)
    outputs = [kernel(_resize_images(batch).contiguous(), exact, variance) for batch in batches]
    return outputs[0].contiguous() if len(outputs) == 1 else torch.cat(outputs)


def _allocate_features(images: torch.Tensor, *_: object) -> torch.Tensor:
    return images.new_empty((images.shape[0], REGION_COUNT, FEATURE_COUNT), dtype=torch.float32)


# `torch.library.custom_op` would import the compiler at the first call, which takes seconds.
torch.library.define("gpulinks::region_features", "(Tensor images, bool exact, bool variance, str backend) -> Tensor")
torch.library.impl("gpulinks::region_features", "default", _compute_features)
torch.library.register_fake("gpulinks::region_features", _allocate_features)


def region_features(
    images: torch.Tensor, *, exact: bool = False, variance: bool = False, backend: Backend = "auto"
) -> torch.Tensor:
    """Map `images` [B, 3, H, W], uint8 or float in 0..1, to float32 [B, 100, 66] on the same device.

    Columns: 3 RGB means, 3 RGB standard deviations, then 30 means and 30 standard deviations of Gabor magnitudes
    (finest scale first). `exact` filters at every pixel instead of at strides; `variance` squares the deviations.
    """
    has_valid_dtype = isinstance(images, torch.Tensor) and (images.dtype == torch.uint8 or images.is_floating_point())
    if not has_valid_dtype or images.ndim != 4 or images.shape[1] != 3 or min(images.shape[2], images.shape[3]) == 0:
        raise TensorError(f"images must be a uint8 or float tensor of shape [B, 3, H, W], got {describe_value(images)}")
    if images.device.type == "meta":
        return _allocate_features(images)
    with torch.autocast(images.device.type, enabled=False):
        if images.requires_grad and torch.is_grad_enabled():
            if not torch.compiler.is_compiling():
                check_finite(images, "images")
            return definition.region_features(_resize_images(images), exact, variance)
        return torch.ops.gpulinks.region_features(images, exact, variance, backend)


class RegionFeatures(torch.nn.Module):
    """`region_features` as a module: uint8 or float [B, 3, H, W] -> float32 [B, 100, 66].

    The filter bank is constant, so the module has no state and `.half()` does not reduce its precision.
    """

    def __init__(self, exact: bool = False, variance: bool = False, backend: Backend = "auto") -> None:
        super().__init__()
        self.exact = exact
        self.variance = variance
        self.backend: Backend = backend

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return region_features(images, exact=self.exact, variance=self.variance, backend=self.backend)

    def extra_repr(self) -> str:
        return f"exact={self.exact}, variance={self.variance}"
