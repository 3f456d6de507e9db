"""The contracts between stages, which define the work, and executors, which schedule it. Imports no torch."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar

from gpulinks.executors.context import RunContext
from gpulinks.executors.shard_loader import CachedShard
from gpulinks.io.shards import ShardJob
from gpulinks.model.batches import Batch
from gpulinks.output_directory import Manifest

if TYPE_CHECKING:
    from gpulinks.vision.features import ImageFeatures

Payload = TypeVar("Payload")


@dataclass(frozen=True, slots=True)
class Task(Generic[Payload]):
    """One unit of a stage's work. Only the stage interprets `payload`."""

    payload: Payload
    is_local: bool = False
    """Whether `payload` holds decoded data. Such a task stays on this machine, and uses no device server."""
    description: str = "a task"
    """Names the task in log records and errors."""


@dataclass(frozen=True, slots=True)
class TaskResult:
    shard_id: int | None = None
    """None for a stage that is not sharded."""
    image_count: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    """Duration by timer name."""
    value: object = None
    """A picklable, stage-specific value for the runner."""


class CheckpointView(Protocol):
    """The state of a run, from which a stage lists its tasks in the main process."""

    def get_image_counts(self) -> Mapping[int, int]:
        """Return the image count of each extracted shard, by shard ID."""

    def get_fit_sample(self) -> list[tuple[Batch, "ImageFeatures"]]:
        """Return the batches to fit the model on."""

    def take_pending_shards(self) -> list[ShardJob | CachedShard]:
        """Return the shards that are not yet extracted, as a `CachedShard` where one is already loaded."""

    def build_manifest(self) -> Manifest:
        """Return the manifest with the counts and timings so far."""


class Stage(Protocol[Payload]):
    """One step of a run. A stage is picklable, and its tasks are idempotent: an executor may repeat any of them."""

    name: ClassVar[str]
    """The stage's key in `Manifest.seconds`."""
    description: ClassVar[str]
    """The label of the progress bar."""
    is_sharded: ClassVar[bool] = False
    """True: one task per shard, run concurrently. False: at most one task, run in the main process on all threads."""
    reads_input: ClassVar[bool] = False
    """Whether tasks process untrusted input, and so run in workers even in a small run. They may use the device."""

    def list_tasks(self, checkpoint: CheckpointView) -> list[Task[Payload]]:
        """Return the tasks that no earlier attempt completed."""

    def load_shared_state(self, context: RunContext) -> dict[str, Any]:
        """Return entries for each task's `context.cache`. Called once per machine; workers share their arrays."""
        return {}

    def prepare_task(self, task: Task[Payload], context: RunContext) -> Task[Payload]:
        """Do the part of an `is_local` task that belongs in the main process, and return the rest."""
        return task

    def run_task(self, task: Task[Payload], context: RunContext) -> TaskResult:
        """Run `task` and write its output files atomically."""

    def commit_outputs(self, context: RunContext) -> None:
        """Called in the main process after all tasks have succeeded."""
        return


class Executor(Protocol):
    """Runs the tasks of any stage. It owns concurrency, retries and timeouts."""

    def run_tasks(self, stage: Stage[Payload], tasks: Iterable[Task[Payload]]) -> Iterator[TaskResult]:
        """Yield one result per task, in any order. Raise the first error that no retry can resolve."""


WarmUp = Callable[[], None]
"""A picklable function that imports and initializes what workers need, so that they inherit it."""
