"""Exceptions, and the records of skipped pages and images. The command prints any `GpulinksError` as one line."""

from dataclasses import dataclass
from enum import StrEnum

from gpulinks_kernels.errors import GpulinksError, TensorError, TooLargeError

__all__ = [
    "GpulinksError",
    "InputError",
    "MissingDependencyError",
    "OutputError",
    "Reason",
    "SettingsError",
    "Skip",
    "TensorError",
    "TooLargeError",
    "UnusableError",
]


class InputError(GpulinksError, ValueError):
    """An input, a model or an output directory is missing or invalid."""


class OutputError(GpulinksError):
    """An output can't be written: it holds other files, another process has locked it, or the disk is full."""


class SettingsError(GpulinksError, ValueError):
    """An option, a setting or a device is invalid."""


class MissingDependencyError(GpulinksError):
    """An optional package or model is missing. The message says how to install it or disable the feature."""


class Reason(StrEnum):
    """The values of the `reason` column of `skipped/`."""

    TOO_SMALL = "too-small"
    ASPECT = "aspect"
    MISSING = "missing"
    UNDECODABLE = "undecodable"
    UNSUPPORTED = "unsupported"
    OUTSIDE_ROOT = "outside-root"
    TOO_LARGE = "too-large"
    UNREADABLE = "unreadable"
    TRUNCATED = "truncated"
    UNUSED = "unused"
    CHANGED = "changed"
    """Only in exports: the image differs from the one that the run read."""
    CRASHED = "crashed"
    TIMEOUT = "timeout"


@dataclass(frozen=True, slots=True)
class Skip:
    """A row of `skipped/`. The field names are the column names."""

    source: str
    page: str | None
    image: str | None
    reason: Reason
    detail: str


class UnusableError(InputError):
    """One page or image can't be processed. A run records it as a `Skip` and continues."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.detail} ({self.reason})"
