"""Interleaved timing and peak memory measurement."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch

Workload = Callable[[], object]


class WrongResultError(Exception):
    """A workload returned an incorrect result, so it is not timed."""


@dataclass(frozen=True)
class Timing:
    """Durations in seconds. The field names are keys of results.json."""

    median: float
    fastest: float
    slowest: float
    runs: int

    @classmethod
    def from_samples(cls, seconds: list[float]) -> "Timing":
        return cls(statistics.median(seconds), min(seconds), max(seconds), len(seconds))


def check_result(is_correct: object, message: str) -> None:
    if not is_correct:
        raise WrongResultError(message)


def is_installed(module: str) -> bool:
    return find_spec(module) is not None


def measure_seconds(workload: Workload) -> float:
    _synchronize_cuda()
    start = time.perf_counter()
    workload()
    _synchronize_cuda()
    return time.perf_counter() - start


def time_interleaved(workloads: Mapping[str, Workload], rounds: int = 5) -> dict[str, Timing]:
    """Time warmed-up `workloads` round-robin, so that system noise affects all of them equally."""
    seconds: dict[str, list[float]] = {name: [] for name in workloads}
    for _ in range(rounds):
        for name, workload in workloads.items():
            _wait_until_idle()
            samples = [measure_seconds(workload)]
            while sum(samples) < 0.1:
                samples.append(measure_seconds(workload))
            seconds[name] += samples
    return {name: Timing.from_samples(values) for name, values in seconds.items()}


def measure_peak_megabytes(workload: Workload, device: str = "cpu") -> float:
    """Return the peak memory increase during `workload`: RSS on the CPU (Linux), torch's allocations on CUDA."""
    gc.collect()
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        workload()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    resident_before = read_process_megabytes("VmRSS")
    workload()
    return read_process_megabytes("VmHWM") - resident_before


def read_process_megabytes(field: str = "VmHWM") -> float:
    """Return `field` of /proc/self/status in MB; by default the peak RSS."""
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def _wait_until_idle(interval: float = 0.03, max_intervals: int = 30) -> None:
    """Wait for the previous workload's idle threads to stop spinning, which takes 0.1 s for OpenBLAS."""
    for _ in range(max_intervals):
        cpu_start = time.process_time()
        time.sleep(interval)
        if time.process_time() - cpu_start < interval / 10:
            return


def _synchronize_cuda() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
