"""Backend selection.

Each op's package has the same functions in up to three modules: `definition` (torch), `cpu` (Numba), `gpu` (Triton).
"""

import os
import shutil
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Literal

import torch

from gpulinks_kernels.errors import TensorError

Backend = Literal["auto", "torch", "numba", "triton"]
_MODULES = {"torch": "definition", "numba": "cpu", "triton": "gpu"}


@cache
def get_default_backend(device: torch.device) -> Backend:
    """Return "numba" for the CPU, "triton" for Ampere and later NVIDIA GPUs, and "torch" for any other device."""
    if device.type == "cpu":
        return "numba"
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    # Triton builds its launcher with a C compiler, which many container images lack.
    has_triton = find_spec("triton") and ("CC" in os.environ or shutil.which("gcc") or shutil.which("clang"))
    if is_nvidia and has_triton and torch.cuda.get_device_capability(device) >= (8, 0):
        return "triton"
    return "torch"


def load_backend(op: str, device: torch.device, backend: str) -> ModuleType:
    """Import the module that implements `op` with `backend`; "auto" selects the default for `device`."""
    name = get_default_backend(device) if backend == "auto" else backend
    if name not in _MODULES:
        raise TensorError(f"backend must be auto, torch, numba or triton, got {backend!r}")
    if name == "numba" and device.type != "cpu":
        raise TensorError(f"the numba backend requires CPU tensors, got device {device}")
    return import_module(f"gpulinks_kernels.{op}.{_MODULES[name]}")
