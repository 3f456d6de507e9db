"""Run a Numba kernel on `torch.get_num_threads()` threads.

Numba's threading layers abort in forked DataLoader workers or under concurrent calls, and take longer to compile.
"""

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import TypeVar

import torch

# After each tensor operation, torch's OpenMP threads spin-wait for milliseconds on the cores that a separate pool would
# need. Kernels therefore run on those threads if torch's OpenMP runtime has the GNU interface.
_gomp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
Item = TypeVar("Item")
Result = TypeVar("Result")


def parallel_for(kernel: Callable[..., None], item_count: int, *arguments: object, grain: int = 1) -> None:
    """Call `kernel(start, stop, *arguments)` on ranges of at least `grain` items that cover `range(item_count)`."""
    thread_count = torch.get_num_threads()
    if min(thread_count, item_count // grain) <= 1:
        kernel(0, item_count, *arguments)
        return
    ranges = iter(_split_range(item_count, grain, thread_count))

    def process_ranges() -> None:
        for start, stop in ranges:
            kernel(start, stop, *arguments)

    run_on_threads(process_ranges, thread_count)


def run_on_threads(task: Callable[[], None], thread_count: int) -> None:
    """Call `task` concurrently on up to `thread_count` threads.

    The runtime may start fewer threads, so `task` must claim its work dynamically.
    """
    if thread_count == 1:
        task()
        return
    errors: list[BaseException] = []

    def run_guarded(_: object) -> None:
        try:
            task()
        except BaseException as error:  # Exceptions cannot propagate through C.
            errors.append(error)

    if _gomp_parallel:
        _gomp_parallel(_Task(run_guarded), None, thread_count, 0)
    else:
        with ThreadPoolExecutor(thread_count) as pool:
            pool.map(run_guarded, range(thread_count))
    if errors:
        raise errors[0]


def map_in_parallel(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Apply `function` to `items` in parallel. For single-threaded functions that release the GIL, such as NumPy's."""
    results: dict[int, Result] = {}
    parallel_for(
        lambda start, stop: results.update({index: function(items[index]) for index in range(start, stop)}), len(items)
    )
    return [results[index] for index in range(len(items))]


def _split_range(item_count: int, grain: int, thread_count: int) -> list[tuple[int, int]]:
    """Return ranges of decreasing length (guided scheduling), so that a slow thread does not delay completion."""
    bounds = [0]
    while (remaining := item_count - bounds[-1]) >= 2 * grain:
        bounds.append(bounds[-1] + max(grain, remaining // (2 * thread_count)))
    return list(pairwise([*bounds, item_count]))
