"""`gpulinks doctor`: the devices, back ends and packages that a run would use, and why."""

import argparse
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from gpulinks import __version__
from gpulinks.cli.options import Subparsers, add_command, add_common_options, load_settings_from_options
from gpulinks.log import escape_for_terminal

if TYPE_CHECKING:
    import torch

    from gpulinks.settings import Settings

_NOT_INSTALLED = "not installed"


class Diagnostic(NamedTuple):
    component: str
    value: str
    status: str


def register_commands(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "doctor",
        handle_doctor,
        help="show devices, back ends and versions",
        description="Show what a run with these options would use, and why. Fails if such a run could not start.",
    )
    add_common_options(parser)


def handle_doctor(options: argparse.Namespace) -> None:
    settings = load_settings_from_options(options)
    for component, value, status in _iter_diagnostics(settings, options.device, options.workers):
        print(escape_for_terminal(f"{component:<15} {value:<24} {status}"), flush=True)


def _iter_diagnostics(settings: "Settings", device_name: str | None, worker_count: int | None) -> Iterator[Diagnostic]:
    """The last step loads the models that `settings` names, and raises the errors that a run would raise."""
    import platform

    import torch
    from PIL import features

    from gpulinks.devices import select_device
    from gpulinks.executors.pool import get_cpu_count
    from gpulinks.model.pixel_backend import InferenceContext
    from gpulinks.model.serialization import Plugins

    yield Diagnostic("gpulinks", __version__, f"on Python {platform.python_version()}, {platform.platform(terse=True)}")
    yield Diagnostic("torch", torch.__version__, "used for all tensor work")
    device = select_device(device_name)
    yield from _describe_devices(device, get_cpu_count() if worker_count is None else worker_count)
    yield from _describe_kernels(device)
    formats = ", ".join(name for name in ("libjpeg_turbo", "webp", "avif") if features.check(name))
    yield Diagnostic(
        "pillow", _get_version("pillow"), f"used to decode images; built with {formats or 'no optional codec'}"
    )
    yield Diagnostic("pyarrow", _get_version("pyarrow"), "used for the result tables")
    yield from _describe_optional_packages(settings)
    InferenceContext(settings, device, Plugins()).load_components()
    yield Diagnostic("ready", "yes", "a run with these settings can start")


def _describe_devices(device: "torch.device", worker_count: int) -> Iterator[Diagnostic]:
    import torch

    from gpulinks.devices import explain_missing_cuda
    from gpulinks.executors.pool import get_cpu_count

    cpu_role = "reads, decodes and computes" if device.type == "cpu" else "reads and decodes"
    yield Diagnostic("cpu", f"{get_cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}", f"used: {cpu_role}")
    yield Diagnostic("workers", str(worker_count), "at most; each starts when it has a shard to read")
    if not torch.cuda.is_available():
        yield Diagnostic("cuda", "not available", f"not used: {explain_missing_cuda()}")
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        status = (
            "used" if device == torch.device("cuda", index) else f"not used: --device cuda:{index} or --ray uses it"
        )
        yield Diagnostic(f"cuda:{index}", f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB", status)


def _describe_kernels(device: "torch.device") -> Iterator[Diagnostic]:
    from gpulinks_kernels.backends import get_default_backend

    backend = get_default_backend(device)
    reasons = {
        "numba": "its kernels are for the CPU",
        "triton": "its kernels need Triton, a C compiler and an NVIDIA GPU of compute capability 8.0 or more",
    }
    for name, reason in reasons.items():
        status = "used for the fused kernels" if backend == name else f"not used on {device}: {reason}"
        yield Diagnostic(name, _get_version(name), status)
    if backend == "torch":
        yield Diagnostic("kernels", "plain torch", "used, since no fused kernel suits this device")


def _describe_optional_packages(settings: "Settings") -> Iterator[Diagnostic]:
    text, vision = settings.text, settings.vision
    enabled_by_setting = [
        ("spacy", "text.tagger", text.tagger, "lexicon"),
        ("kornia", "vision.faces", vision.faces, "off"),
        ("torchvision", "vision.encoder", vision.encoder, "gabor"),
        ("open_clip_torch", "vision.clip", vision.clip, "off"),
        ("torchcodec", "vision.decoder", vision.decoder, "pillow"),
    ]
    for package, key, value, disabled_value in enabled_by_setting:
        yield Diagnostic(
            package, _get_version(package), f"{'not used' if value == disabled_value else 'needed'}: {key} is {value}"
        )
    on_demand = [
        ("faiss", _get_version("faiss-gpu", "faiss-cpu", "faiss"), "for large corpora only", "`cpu` or `gpu`"),
        ("ray", _get_version("ray"), "with --ray only", "`ray`"),
        ("s3fs", _get_version("s3fs"), "for s3:// paths only", "`s3`"),
    ]
    for package, installed_version, condition, extra in on_demand:
        is_installed = installed_version != _NOT_INSTALLED
        status = f"used {condition}" if is_installed else f"needed {condition}: install the extra {extra}"
        yield Diagnostic(package, installed_version, status)


def _get_version(*distributions: str) -> str:
    from importlib.metadata import PackageNotFoundError, version

    for name in distributions:
        with suppress(PackageNotFoundError):
            return version(name)
    return _NOT_INSTALLED
