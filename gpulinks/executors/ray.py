"""The executor for a Ray cluster: one `LocalExecutor` per GPU, or per group of cores, in Ray Data actors."""

import logging
import pickle
import re
import socket
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from gpulinks.errors import GpulinksError, MissingDependencyError, OutputError, SettingsError
from gpulinks.executors.base import Executor, Payload, Stage, Task, TaskResult, WarmUp
from gpulinks.executors.local import LocalContext, LocalExecutor
from gpulinks.executors.log_forwarding import emit_log_record, forward_log_records, get_log_level
from gpulinks.model.serialization import Plugins
from gpulinks.output_directory import OutputLayout
from gpulinks.settings import Settings
from gpulinks.storage import list_directory

try:
    import ray
    import ray.data
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError as error:
    raise MissingDependencyError("--ray needs Ray: install gpulinks with its `ray` extra") from error

logger = logging.getLogger(__name__)

# An actor with several workers receives this many tasks per worker in one call, to limit idle time at the call's end.
_TASKS_PER_WORKER = 4
# By default, Ray Data retries indefinitely a task that kills every actor that runs it.
_MAX_ATTEMPTS = 9
# Smaller actors fit more evenly on unequal nodes, but each has its own copy of the clustering.
_MAX_CORES_PER_CPU_ACTOR = 16
_RAY_DATA_LOGGER = logging.getLogger("ray.data")


@dataclass(frozen=True, slots=True)
class ActorConfig:
    stage: Stage[Any]
    layout: OutputLayout
    settings: Settings
    plugins: Plugins
    device: str
    worker_count: int
    warm_up: WarmUp
    log_level: int
    attempt_counter: Any
    """The actor handle of an `AttemptCounter`."""


class AttemptCounter:
    """Outlives the actors whose attempts it counts. Ray Data has deprecated its own limit, `max_task_retries`."""

    def __init__(self) -> None:
        self._counts = Counter[int]()

    def count_attempt(self, row_index: int) -> int:
        self._counts[row_index] += 1
        return self._counts[row_index]


class StageActor:
    """Runs tasks on a `LocalExecutor`. Tasks are idempotent, so Ray may repeat those of a failed node."""

    def __init__(self, config: ActorConfig) -> None:
        self._stage, self._layout, self._attempt_counter = config.stage, config.layout, config.attempt_counter
        self._log_records: list[logging.LogRecord] = []
        forward_log_records(self._log_records.append, config.log_level)
        context = LocalContext(config.settings, config.device, config.plugins, config.worker_count)
        context.preload_workers(config.warm_up)
        self._executor = LocalExecutor(context, keep_workers=True)

    def __call__(self, row: dict[str, Any]) -> dict[str, bytes]:
        results: list[TaskResult] | Exception
        try:
            if ray.get(self._attempt_counter.count_attempt.remote(int(row["index"]))) > _MAX_ATTEMPTS:
                raise GpulinksError("Ray actors keep crashing, possibly because they are out of memory")
            results = self._run_tasks(pickle.loads(row["tasks"]))
        except (GpulinksError, OSError) as error:
            # Returned instead of raised, so that the user sees its message without Ray's tracebacks.
            results = error
        log_records = [self._log_records.pop(0) for _ in range(len(self._log_records))]
        return {"results": pickle.dumps(results), "log_records": pickle.dumps(log_records)}

    def _run_tasks(self, tasks: list[Task[Any]]) -> list[TaskResult]:
        layout = self._layout
        if layout.plan.name not in list_directory(layout.work_directory):
            raise OutputError(
                f"a node of the cluster can't access {layout.output_directory}: use storage that all nodes share"
            )
        return list(self._executor.run_tasks(self._stage, tasks))


class RayExecutor(Executor):
    """Runs sharded tasks on a cluster. Tasks that are not sharded or have `is_local` set run on `local_executor`."""

    def __init__(
        self,
        local_executor: LocalExecutor,
        layout: OutputLayout,
        address: str | None,
        worker_count: int | None,
        warm_up: WarmUp,
    ) -> None:
        """With `address` None, connect to the cluster that Ray discovers, or start one on this machine.

        `worker_count` applies to each GPU actor; None means one worker per core.
        """
        self._local_executor, self._layout = local_executor, layout
        self._address, self._worker_count, self._warm_up = address, worker_count, warm_up
        self._device = str(local_executor.context.requested_device)

    def __enter__(self) -> Self:
        self._owns_connection = not ray.is_initialized()
        if (self._address or "").startswith("ray://"):
            raise SettingsError("Ray Data doesn't work over ray://. Run on a node of the cluster, with --ray HOST:6379")
        if self._device.startswith("cuda:"):
            raise SettingsError(f"--ray uses every GPU of the cluster, so it can't be restricted to {self._device}")
        if self._owns_connection:
            try:
                if self._address and (server := re.fullmatch(r"([\w.-]+):(\d+)", self._address)):
                    # `ray.init` would retry an unreachable address for minutes.
                    socket.create_connection((server[1], int(server[2])), timeout=20).close()
                ray.init(self._address, logging_level=logging.ERROR, log_to_driver=False, include_dashboard=False)
            except (OSError, ValueError, RuntimeError) as error:
                raise SettingsError(f"--ray {self._address or ''} can't be reached: {error}") from error
        # Ray Data logs its execution plans, which would interleave with the progress bar.
        self._previous_log_level = _RAY_DATA_LOGGER.level
        _RAY_DATA_LOGGER.setLevel(logging.ERROR)
        return self

    def __exit__(self, *_: object) -> None:
        _RAY_DATA_LOGGER.setLevel(self._previous_log_level)
        if self._owns_connection:
            ray.shutdown()

    def run_tasks(self, stage: Stage[Payload], tasks: Iterable[Task[Payload]]) -> Iterator[TaskResult]:
        local_tasks: list[Task[Payload]] = []
        remote_tasks: list[Task[Payload]] = []
        for task in tasks:
            (local_tasks if task.is_local or not stage.is_sharded else remote_tasks).append(task)
        if local_tasks:
            yield from self._local_executor.run_tasks(stage, local_tasks)
        if remote_tasks:
            yield from self._run_remote_tasks(stage, remote_tasks)

    def _run_remote_tasks(self, stage: Stage[Payload], tasks: Sequence[Task[Payload]]) -> Iterator[TaskResult]:
        # An actor may be assigned this process's GPU.
        torch.cuda.empty_cache()
        gpu_count, core_count, actor_count = self._compute_actor_resources()
        worker_count = core_count if self._worker_count is None or not gpu_count else self._worker_count
        this_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        config = ActorConfig(
            stage=stage,
            layout=self._layout,
            settings=self._local_executor.context.settings,
            plugins=self._local_executor.context.plugins,
            device="cuda" if gpu_count else "cpu",
            worker_count=worker_count,
            warm_up=self._warm_up,
            log_level=get_log_level(),
            attempt_counter=ray.remote(AttemptCounter).options(num_cpus=0, scheduling_strategy=this_node).remote(),
        )
        chunk_size = _TASKS_PER_WORKER * worker_count if worker_count > 1 else 1
        rows = [
            {"index": start, "tasks": pickle.dumps(tasks[start : start + chunk_size])}
            for start in range(0, len(tasks), chunk_size)
        ]
        actor_count = min(actor_count, len(rows))
        logger.info("%s: running %d tasks on %d Ray actors", stage.name, len(tasks), actor_count)
        dataset = ray.data.from_items(rows, override_num_blocks=len(rows))
        dataset.context.enable_progress_bars = False
        replies = dataset.map(
            StageActor,
            fn_constructor_args=(config,),
            compute=ray.data.ActorPoolStrategy(
                min_size=1, max_size=actor_count, initial_size=actor_count, max_tasks_in_flight_per_actor=1
            ),
            num_cpus=core_count,
            num_gpus=gpu_count,
        )
        try:
            for reply in replies.iter_rows():
                for record in pickle.loads(reply["log_records"]):
                    emit_log_record(record)
                if isinstance(results := pickle.loads(reply["results"]), Exception):
                    raise results
                yield from results
        except ray.exceptions.RayActorError as error:
            raise GpulinksError(
                f"Ray actors keep crashing, possibly because they are out of memory: {error}"
            ) from error

    def _compute_actor_resources(self) -> tuple[int, int, int]:
        """Return the GPUs per actor, the cores per actor, and the number of actors that fit in the cluster."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpu_nodes = [node for node in nodes if node.get("CPU", 0) >= node.get("GPU", 0) >= 1]
        if not gpu_nodes and self._device == "cuda":
            raise SettingsError("--device cuda needs a node of the cluster with a GPU, and a core for each of its GPUs")
        if gpu_nodes and self._device != "cpu":
            core_count = int(min(node["CPU"] // node["GPU"] for node in gpu_nodes))
            return 1, core_count, int(sum(node["GPU"] for node in gpu_nodes))
        node_core_counts = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1] or [1]
        core_count = min(_MAX_CORES_PER_CPU_ACTOR, *node_core_counts)
        return 0, core_count, sum(count // core_count for count in node_core_counts)
