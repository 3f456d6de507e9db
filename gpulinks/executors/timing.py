"""Named timers."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


class TimingAccumulator:
    """Seconds by timer name, summed over threads and worker processes."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def measure_time(self, timer_name: str) -> Iterator[None]:
        start_time = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[timer_name] += time.perf_counter() - start_time

    def add_seconds(self, seconds: Mapping[str, float]) -> None:
        for timer_name, duration in seconds.items():
            self.seconds[timer_name] += duration
