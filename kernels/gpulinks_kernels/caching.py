"""Disk caches of compiled kernels, also where neither the package nor the home directory is writable."""

import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba


@cache
def get_fallback_directory() -> str:
    """Return a directory for compiled code that only this user can write, so that the user's processes share it."""
    path = Path(tempfile.gettempdir(), f"gpulinks-cache-{os.getuid()}")
    path.mkdir(mode=0o700, exist_ok=True)
    status = path.lstat()
    is_private = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077
    return str(path) if is_private else tempfile.mkdtemp(prefix="gpulinks-cache-")


def jit_cached(function: Callable[..., Any], **options: Any) -> Any:
    """`numba.njit(nogil=True, cache=True)`, which does not raise if Numba finds no writable cache directory."""
    dispatcher: Any = numba.njit(nogil=True, **options)(function)
    try:
        dispatcher.enable_caching()
    except RuntimeError:
        config: Any = numba.config
        previous_directory = config.CACHE_DIR
        with suppress(OSError, RuntimeError):  # With no writable directory at all, each process compiles.
            config.CACHE_DIR = get_fallback_directory()
            dispatcher.enable_caching()
        config.CACHE_DIR = previous_directory
    return dispatcher


def is_writable(directory: str) -> bool:
    """Return whether a file can be created in `directory`, which is created if it is missing."""
    try:
        Path(directory).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return False
    return True
