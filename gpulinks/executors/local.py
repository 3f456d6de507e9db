"""The executor for one machine. Torch is imported on first use, so that workers can load shards in the meantime."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from gpulinks.executors.base import Executor, Payload, Stage, Task, TaskResult, WarmUp
from gpulinks.executors.context import Item, Result, RunContext
from gpulinks.executors.log_forwarding import get_log_level
from gpulinks.executors.pool import WorkerPool
from gpulinks.executors.server_pool import InProcessServer, ServerPool, ServerProcess
from gpulinks.executors.shared_memory import write_shared_object
from gpulinks.executors.worker import TaskFunction, WorkerConfig
from gpulinks.model.serialization import Plugins
from gpulinks.settings import Settings

if TYPE_CHECKING:
    from gpulinks.devices import Device
    from gpulinks.model.pixel_backend import InferenceContext


class LocalContext(RunContext):
    """The context of the main process, which owns the machine's workers and device servers."""

    def __init__(self, settings: Settings, device: "Device", plugins: Plugins, worker_count: int) -> None:
        super().__init__(settings, device, plugins, plugins.faces is not None or settings.vision.faces != "off")
        self.pool = WorkerPool(worker_count, WorkerConfig(settings, self.keep_encoded, get_log_level()))
        self._servers: ServerPool | None = None
        self._caller_thread_count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            # Their fork servers reap them, so that the resource usage of this process's children includes theirs.
            self.pool.stop_workers()
            self.stop_device_servers()
        self.pool.close()
        self.stop_device_servers()
        self.release_shared_state()
        self.cache.clear()
        self.restore_thread_count()

    def get_inference_context(self) -> "InferenceContext":
        """The first call must come from the main thread."""
        if not self.has_inference_context:
            import torch

            self._caller_thread_count = torch.get_num_threads()
        return super().get_inference_context()

    def check_optional_components(self) -> None:
        """Load a non-default device or component now, so that a missing one fails before the slow input listing."""
        vision = self.settings.vision
        components = (self.settings.text.tagger, vision.faces, vision.encoder, vision.clip, vision.decoder)
        has_defaults = components == ("lexicon", "off", "gabor", "off", "pillow")
        if not has_defaults or self.requested_device not in (None, "cpu") or self.plugins:
            self.get_inference_context()

    def restore_thread_count(self) -> None:
        """Set torch's thread count back to the caller's."""
        if self._caller_thread_count:
            import torch

            torch.set_num_threads(self._caller_thread_count)

    def preload_workers(self, warm_up: WarmUp) -> None:
        """Prepare, in the background, workers that run whole tasks. Without this call, stages are assumed small."""
        if self.pool.worker_count:
            self.pool.start_preloading(warm_up)

    def start_device_servers(self) -> ServerPool | None:
        """Start a server for each device, unless they are running. Return None if workers do their own pixel work."""
        inference = self.get_inference_context()
        if self._servers is None and self.pool.worker_count:
            from gpulinks.devices import list_devices

            if self.plugins:
                self._servers = ServerPool([InProcessServer(inference)])
            elif inference.device.type == "cuda" or self.settings.run.device_server:
                devices = list_devices(self.requested_device)[: self.pool.worker_count]
                self._servers = ServerPool(
                    ServerProcess(self.pool.get_root_server, self.settings, str(device)) for device in devices
                )
        return self._servers

    def stop_device_servers(self) -> None:
        if self._servers:
            self._servers.close()
            self._servers = None

    def release_shared_state(self) -> None:
        if self.pool.shared_state is not None:
            os.close(self.pool.shared_state)
            self.pool.shared_state = None

    def call_isolated(self, function: TaskFunction, description: str, servers: ServerPool | None = None) -> Any:
        """Return `function(context)` from a worker, or from this thread if there are none. Call from a pool thread."""
        return self.pool.call_in_worker(function, description, servers) if self.pool.worker_count else function(self)

    def map_items(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        if not self.pool.is_preloading:
            return super().map_items(function, items)
        self.pool.use_preloaded_workers()
        return self.pool.map_in_workers(function, items)


class LocalExecutor(Executor):
    """Runs sharded tasks on the pool of `context`, and other tasks in the calling thread. Preserves task order."""

    def __init__(self, context: LocalContext, keep_workers: bool = False) -> None:
        """Unless `keep_workers` is set, workers and servers stop after each sharded stage, to release memory."""
        self.context, self._keep_workers = context, keep_workers

    def run_tasks(self, stage: Stage[Payload], tasks: Iterable[Task[Payload]]) -> Iterator[TaskResult]:
        context = self.context
        if stage.is_sharded:
            yield from self._run_sharded_tasks(stage, tasks)
        else:
            context.restore_thread_count()
            for task in tasks:
                yield stage.run_task(task, context)
        if stage.is_sharded and not self._keep_workers:
            context.pool.stop_workers()
            context.stop_device_servers()
            context.release_shared_state()

    def _run_sharded_tasks(self, stage: Stage[Payload], tasks: Iterable[Task[Payload]]) -> Iterator[TaskResult]:
        context, pool = self.context, self.context.pool
        context.get_inference_context()
        shared_state = stage.load_shared_state(context)
        context.cache.update(shared_state)
        if not stage.reads_input and not pool.is_preloading:
            return pool.map_in_threads(lambda task: stage.run_task(task, context), tasks)
        pool.use_preloaded_workers()
        if shared_state and pool.worker_count and pool.shared_state is None:
            pool.shared_state = write_shared_object(shared_state)

        def run_task(arguments: tuple[Task[Payload], ServerPool | None]) -> TaskResult:
            task, servers = arguments
            if task.is_local:
                task = stage.prepare_task(task, context)
            return context.call_isolated(partial(stage.run_task, task), task.description, servers)

        def get_servers(task: Task[Payload]) -> ServerPool | None:
            # With `vision.clip`, tagging encodes text on the device.
            uses_device = stage.reads_input or context.settings.vision.clip != "off"
            return context.start_device_servers() if uses_device and not task.is_local else None

        return pool.map_in_threads(run_task, ((task, get_servers(task)) for task in tasks))
