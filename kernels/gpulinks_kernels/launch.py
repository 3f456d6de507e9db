"""Triton kernel launches, with tile sizes that are autotuned for large inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import triton
from triton.testing import do_bench

from gpulinks_kernels.caching import get_fallback_directory, is_writable
from gpulinks_kernels.fork import create_lock

# Triton's autotuner stores the current call's arguments on itself, so it is not thread-safe.
_autotuner_lock = create_lock()
if not is_writable(triton.knobs.cache.dir):
    triton.knobs.cache.dir = get_fallback_directory()


@dataclass(frozen=True)
class Tile:
    """The `ROWS` and `COLUMNS` arguments of a kernel, and its launch options."""

    rows: int
    columns: int
    warps: int = 4
    stages: int = 2

    def to_config(self) -> triton.Config:
        return triton.Config({"ROWS": self.rows, "COLUMNS": self.columns}, self.warps, self.stages)


def launch_kernel(
    kernel: Any,
    compute_grid: Callable[[int, int], tuple[int, ...]],
    tiles: Sequence[Tile],
    *arguments: Any,
    autotune: bool = False,
    **constants: Any,
) -> None:
    """Launch `kernel` on the device of the tensor `arguments[0]`, on the grid `compute_grid(ROWS, COLUMNS)`.

    It uses `tiles[0]` or, with `autotune`, the fastest of `tiles`, which are timed once per value of `constants` and
    recorded in Triton's disk cache. So `kernel` must be idempotent, and give the same result with each of `tiles`.
    """

    def get_grid(options: dict[str, Any]) -> tuple[int, ...]:
        return compute_grid(options["ROWS"], options["COLUMNS"])

    # Triton launches on the current device, regardless of the tensors' device.
    with torch.cuda.device_of(arguments[0]):
        if autotune and arguments[0].is_cuda:
            with _autotuner_lock:
                _create_autotuner(kernel, tuple(tiles), tuple(constants))[get_grid](*arguments, **constants)
        else:
            tile = tiles[0]
            options = {"ROWS": tile.rows, "COLUMNS": tile.columns, "num_warps": tile.warps, "num_stages": tile.stages}
            kernel[get_grid](*arguments, **constants, **options)


@cache
def _create_autotuner(kernel: Any, tiles: tuple[Tile, ...], key_names: tuple[str, ...]) -> Any:
    configs, benchmark = [tile.to_config() for tile in tiles], partial(do_bench, warmup=2, rep=10)
    return triton.autotune(configs, list(key_names), do_bench=benchmark, cache_results=True)(kernel)
