"""Argument validation shared by the ops."""

import math

import torch

from gpulinks_kernels.errors import TensorError


def describe_value(value: object) -> str:
    """Format the dtype and shape of a tensor, or the type of any other value, for an error message."""
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, torch.Tensor) else type(value).__name__


def check_matrix(value: object, name: str, shape: str) -> None:
    """Raise `TensorError` unless `value` is a real 2-D tensor. `shape` is the expected shape, for the message."""
    if not isinstance(value, torch.Tensor) or value.ndim != 2 or value.is_complex():
        raise TensorError(f"{name} must be a real tensor of shape {shape}, got {describe_value(value)}")


def check_finite(values: torch.Tensor, name: str) -> None:
    """Raise `TensorError` if `values` (any shape and dtype) contains NaN or infinity."""
    if not values.is_floating_point() or not values.numel():
        return
    # NaN propagates to the minimum and maximum, and aminmax allocates no mask.
    if not all(math.isfinite(extremum) for extremum in torch.aminmax(values.detach())):
        raise TensorError(f"{name} must not contain NaN or infinity")


def check_count(value: int, name: str) -> None:
    """Raise `TensorError` unless `value` is a positive integer."""
    if not hasattr(value, "__index__") or value < 1:
        raise TensorError(f"{name} must be an integer >= 1, got {value!r}")
