"""Thread pools whose tasks run torch single-threaded, so that rounding does not depend on the thread count."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from itertools import islice
from operator import call
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]
"""`map_in_threads`, or a `map` that runs a copy of the function in other processes."""
_MAX_PENDING_PER_THREAD = 2


def map_in_order(
    executor: Executor, function: Callable[[Item], Result], items: Iterable[Item], max_pending: int
) -> Iterator[Result]:
    """Submit eagerly and yield the results in the order of `items`, with at most `max_pending` unconsumed."""
    futures = (executor.submit(function, item) for item in items)
    return _iter_results(deque(islice(futures, max_pending)), futures)


def map_in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map` on a pool of `torch.get_num_threads()` threads."""
    import torch

    thread_count = torch.get_num_threads()
    executor = ThreadPoolExecutor(thread_count, "gpulinks-task", set_single_threaded)
    try:
        yield from map_in_order(executor, function, items, _MAX_PENDING_PER_THREAD * thread_count)
    finally:
        executor.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)


def run_concurrently(*functions: Callable[[], Any]) -> list[Any]:
    """Call `functions` on the pool of `map_in_threads` and return their results in order."""
    return list(map_in_threads(call, functions))


def set_single_threaded() -> None:
    """Set torch's thread count to 1 for the calling thread. New threads inherit that until the count is set again."""
    import torch

    # torch initializes a thread's count lazily from the global default. Trigger that before setting the count.
    torch.get_num_threads()
    torch.set_num_threads(1)


def _iter_results(pending: deque[Future[Result]], remaining: Iterator[Future[Result]]) -> Iterator[Result]:
    while pending:
        yield pending.popleft().result()
        pending.extend(islice(remaining, 1))
