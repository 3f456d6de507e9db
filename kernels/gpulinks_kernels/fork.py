"""Fork safety: a child inherits the parent's thread pools and locks, but none of the threads behind them."""

import ctypes
import os
import re
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

_OMP_PAUSE_SOFT = 1
_locks: WeakSet[Any] = WeakSet()


def create_lock(factory: Callable[[], Any] = threading.Lock) -> AbstractContextManager[bool]:
    """Return a `threading.Lock` or `RLock` that is unlocked in a forked child, even if another thread held it."""
    lock: AbstractContextManager[bool] = factory()
    _locks.add(lock)
    return lock


def _reset_locks() -> None:
    for lock in _locks:
        lock._at_fork_reinit()


def _stop_openmp_threads() -> None:
    """Stop the calling thread's idle GNU OpenMP workers, for which a child would wait forever.

    Parent and child each start new ones at their next parallel region. torch and FAISS bundle separate runtimes.
    """
    with suppress(OSError):
        for path in set(re.findall(rb"/.*/libgomp[^/\s]*$", Path("/proc/self/maps").read_bytes(), re.MULTILINE)):
            with suppress(AttributeError):  # Runtimes before OpenMP 5 lack the function.
                ctypes.CDLL(os.fsdecode(path)).omp_pause_resource_all(_OMP_PAUSE_SOFT)


def register_fork_handlers() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_stop_openmp_threads, after_in_child=_reset_locks)
