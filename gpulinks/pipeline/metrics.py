"""The progress, timings and row counts of a run."""

import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Self

import pyarrow as pa

from gpulinks.errors import Skip
from gpulinks.executors.timing import TimingAccumulator
from gpulinks.log import ProgressBar
from gpulinks.model.batches import Batch
from gpulinks.output_directory import Counts
from gpulinks.tagging.inputs import find_textless_rows

logger = logging.getLogger(__name__)


class SetupPhase(NamedTuple):
    """Work that precedes the stages, and is timed like one."""

    name: str
    description: str


PLAN_PHASE = SetupPhase("plan", "listing the input")
START_PHASE = SetupPhase("start", "loading libraries")


class Progress:
    """Shows a progress bar on standard error, logs each stage, and records the timings for the manifest."""

    def __init__(self, show_progress: bool) -> None:
        self.stage_timings = TimingAccumulator()
        self.task_timings: dict[str, TimingAccumulator] = {}
        """The timers that tasks reported, by stage name."""
        self._descriptions = dict([PLAN_PHASE, START_PHASE])
        """By stage name: the setup phases, then the stages in order of their first start."""
        self._image_count, self._start_time = 0, time.perf_counter()
        self._bar = ProgressBar(START_PHASE.description, enabled=show_progress, unit="shard")

    def __enter__(self) -> Self:
        self._bar.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.__exit__(None, None, None)

    @contextmanager
    def measure_stage(self, name: str, description: str, shard_count: int = 0) -> Iterator[None]:
        """Add the block's duration to the stage `name`. `shard_count` is 0 if it is unknown or not applicable."""
        self._descriptions[name] = description
        self._image_count, self._start_time = 0, time.perf_counter()
        self._bar.reset(description, total=shard_count or None)
        logger.info("%s started: %s%s", name, description, f", {shard_count:,} shards" if shard_count else "")
        with self.stage_timings.measure_time(name):
            yield
        logger.info("%s finished in %.1f s", name, time.perf_counter() - self._start_time)

    def record_shard(self, image_count: int) -> None:
        """Count one more completed shard of the current stage."""
        self._image_count += image_count
        images_per_second = self._image_count / (time.perf_counter() - self._start_time)
        self._bar.update(postfix=f"{self._image_count:,} images ({images_per_second:,.0f}/s)")

    def record_task_seconds(self, stage_name: str, seconds: dict[str, float]) -> None:
        self.task_timings.setdefault(stage_name, TimingAccumulator()).add_seconds(seconds)

    def get_stage_seconds(self) -> dict[str, float]:
        seconds = self.stage_timings.seconds
        return {name: round(seconds[name], 3) for name in self._descriptions if name in seconds}

    def describe_bottleneck(self) -> str:
        """Name the longest stage and, if its tasks reported timers, the one with the largest fraction."""
        stage_seconds = self.stage_timings.seconds
        stage_name = max(stage_seconds, key=stage_seconds.__getitem__)
        task_seconds = self.task_timings.get(stage_name, TimingAccumulator()).seconds
        if not task_seconds:
            return f"{stage_name}: {self._descriptions[stage_name]}"
        timer_name = max(task_seconds, key=task_seconds.__getitem__)
        return f"{stage_name}: {timer_name} ({task_seconds[timer_name] / sum(task_seconds.values()):.0%} of it)"


def count_skips(skips: Iterable[Skip]) -> Counts:
    return Counts(skipped=Counter(skip.reason.value for skip in skips))


def count_shard(
    batches: Sequence[Batch],
    linked_tables: Sequence[pa.Table],
    skips: Iterable[Skip],
    tag_inputs: Sequence[pa.Table] = (),
) -> Counts:
    return Counts(
        pages=sum(len(batch.pages) - batch.pages["page"].null_count for batch in batches),
        paragraphs=sum(len(batch.pages["paragraphs"].combine_chunks().flatten()) for batch in batches),
        images=sum(map(len, batches)),
        linked=sum(len(table) - table["paragraph"].null_count for table in linked_tables),
        without_text=sum(int(find_textless_rows(table).sum()) for table in tag_inputs),
        skipped=count_skips(skips).skipped,
    )


def sum_counts(all_counts: Iterable[Counts]) -> Counts:
    sums, skipped = Counter[str](), Counter[str]()
    for counts in all_counts:
        sums.update(counts.model_dump(exclude={"skipped"}))
        skipped.update(counts.skipped)
    return Counts.model_validate({**sums, "skipped": dict(sorted(skipped.items()))})
