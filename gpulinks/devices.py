"""Selection of the torch device."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from gpulinks.errors import SettingsError

Device = str | torch.device | None


def select_device(name: Device = None) -> torch.device:
    """Validate `name` and return its device. None and "auto" select CUDA if it is available, otherwise the CPU."""
    if name is None or name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device_type, colon, index = str(name).partition(":")
    if device_type not in ("cpu", "cuda") or (colon and not index.isdecimal()):
        raise SettingsError(f"unknown device {name}: use cpu, cuda or cuda:N")
    if device_type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise SettingsError(f"device {name} can't be used: {explain_missing_cuda()}. Use --device cpu")
    if index and int(index) >= torch.cuda.device_count():
        raise SettingsError(f"there is no device {name}: the last is cuda:{torch.cuda.device_count() - 1}")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def list_devices(name: Device = None) -> list[torch.device]:
    """Like `select_device`, but "cuda" without an index, or its automatic selection, gives every visible GPU."""
    if (device := select_device(name)).type == "cpu" or ":" in str(name):
        return [device]
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


@contextmanager
def use_cpu_as_default_device() -> Iterator[None]:
    """Override the caller's `torch.set_default_device`: gpulinks omits `device=` only for CPU tensors."""
    with nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
        yield


def explain_missing_cuda() -> str:
    if not torch.backends.cuda.is_built():
        return "this build of torch has no CUDA support"
    return "torch finds no NVIDIA GPU with a working driver"
