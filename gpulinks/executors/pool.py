"""Worker processes, each driven by one thread of the main process that sends it tasks and retries them."""

import logging
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from gpulinks.errors import Reason
from gpulinks.executors.base import WarmUp
from gpulinks.executors.context import RunContext
from gpulinks.executors.fork_server import ChildProcess, ForkServer, RootForkServer, describe_exit_status
from gpulinks.executors.log_forwarding import emit_log_record
from gpulinks.executors.recovery import FailureHistory, WorkerFailure
from gpulinks.executors.server_pool import ServerHandle, ServerPool
from gpulinks.executors.shared_memory import (
    DEVICE_SERVER,
    HEARTBEAT_BYTES,
    NO_DOCUMENT,
    Heartbeat,
    create_shared_file,
    write_shared_object,
)
from gpulinks.executors.worker import (
    SERVER_CONNECTION,
    SHARED_STATE,
    FatalErrorReply,
    TaskFunction,
    TaskRequest,
    WorkerConfig,
    serve_preloaded,
    serve_tasks,
)
from gpulinks.io.image_decode import enable_compiled_resize
from gpulinks.threads import map_in_order

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")
_MAX_PENDING_PER_THREAD = 32
_MAPPED_FUNCTION_KEY = "mapped function"
# Applies between a request and the worker's first heartbeat, during which its fork server may still be warming up.
_STARTUP_TIMEOUT = 900


def get_cpu_count() -> int:
    """Return the number of usable cores, given the process's CPU affinity and its cgroup quota."""
    import joblib

    return joblib.cpu_count()


class WorkerProcess:
    def __init__(self, fork_server: ForkServer, config: WorkerConfig) -> None:
        descriptor = create_shared_file(HEARTBEAT_BYTES)
        self._heartbeat = Heartbeat(descriptor)
        self.process = fork_server.start_process(partial(serve_tasks, config), [descriptor])
        os.close(descriptor)
        self.has_shared_state = False
        self.server: ServerHandle | None = None

    def send_request(self, function: TaskFunction, history: FailureHistory, attachments: dict[str, int]) -> Any:
        """Return the reply. Raise `WorkerFailure` if the worker crashes or times out."""
        try:
            request = TaskRequest(function, history, tuple(attachments))
            self.process.channel.send_message(request, list(attachments.values()))
            reply = self._receive_reply()
        except (EOFError, ConnectionError):
            status, document_hash = self.process.kill_process(), self._heartbeat.document_hash
            # Waiting for the server can't crash a worker. The kernel's out-of-memory killer sends SIGKILL.
            raise WorkerFailure(
                NO_DOCUMENT if document_hash == DEVICE_SERVER else document_hash,
                Reason.CRASHED,
                f"the worker {describe_exit_status(status)}",
                is_transient=status == -signal.SIGKILL,
            ) from None
        if isinstance(reply, FatalErrorReply):
            raise reply.error
        if isinstance(reply, WorkerFailure):
            raise reply
        return reply

    def _receive_reply(self) -> Any:
        """Emit the worker's log records until its reply arrives. Only a heartbeat resets the timeout."""
        heartbeat, channel = self._heartbeat, self.process.channel
        update_count, stalled_seconds = heartbeat.update_count, 0.0
        while True:
            start_time = time.monotonic()
            if channel.wait_readable(1):
                if not isinstance(message := channel.receive_message(), logging.LogRecord):
                    return message
                # Time in the caller's log handlers is not the worker's.
                waited_seconds = time.monotonic() - start_time
                emit_log_record(message)
            else:
                waited_seconds = 1
            previous_count, update_count = update_count, heartbeat.update_count
            # At most 1 s per poll, because the clock also advances while the whole job is suspended.
            stalled_seconds = stalled_seconds + min(waited_seconds, 1) if update_count == previous_count else 0
            timeout = heartbeat.timeout if update_count else _STARTUP_TIMEOUT
            if timeout and stalled_seconds >= timeout:
                detail = f"the worker made no progress for {timeout} s"
                raise WorkerFailure(heartbeat.document_hash, Reason.TIMEOUT, detail)


class WorkerPool:
    """Threads and workers start on demand. With `worker_count` 0 there is one thread, and no process.

    Workers are forked from the root fork server, which has not imported torch, until `use_preloaded_workers`.
    """

    def __init__(self, worker_count: int, config: WorkerConfig) -> None:
        self.worker_count, self._config = worker_count, config
        self.shared_state: int | None = None
        """The descriptor of a `write_shared_object` file with entries for the cache of each worker."""
        self._threads = ThreadPoolExecutor(max(worker_count, 1), "gpulinks-pool")
        self._workers_by_thread: dict[int, WorkerProcess] = {}
        self._root: RootForkServer | None = None
        self._preloaded: tuple[ChildProcess, ForkServer] | None = None
        self._warm_up: WarmUp | None = None
        self._uses_preloaded = self._is_closed = False
        self._lock = threading.RLock()

    def close(self) -> None:
        """Kill all processes and wait for them, so that none writes after this call."""
        with self._lock:
            self._is_closed = True
            workers = list(self._workers_by_thread.values())
        if workers and self._root:
            # A fork server that is still warming up would not report its children until it has finished.
            self._root.kill_processes()
        self._threads.shutdown(cancel_futures=True)
        self.stop_workers()
        if self._preloaded:
            self._preloaded[0].close()
        if self._root:
            self._root.close()

    @property
    def is_preloading(self) -> bool:
        """Whether `start_preloading` has been called."""
        return self._warm_up is not None

    def start_preloading(self, warm_up: WarmUp) -> None:
        """Start a second fork server, which runs `warm_up` in the background. Every pool thread must be idle."""
        if not self.is_preloading:
            self._warm_up = warm_up
            # The workers that load the fit sample meanwhile inherit this too.
            self.stop_workers()
            self.get_root_server().call_function(enable_compiled_resize)
            self._get_preloaded_server()

    def use_preloaded_workers(self) -> None:
        """Replace the current workers, if `start_preloading` has been called. Every pool thread must be idle."""
        if self.is_preloading and not self._uses_preloaded:
            self.stop_workers()
            self._uses_preloaded = True

    def get_root_server(self) -> ForkServer:
        with self._lock:
            self.check_open()
            if self._root and self._root.has_exited():
                self._root.close()
                self._root = None
            self._root = self._root or RootForkServer()
            return self._root

    def map_in_threads(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Submit `items` immediately, and return an iterator over the results in input order."""
        return map_in_order(self._threads, function, items, _MAX_PENDING_PER_THREAD * max(self.worker_count, 1))

    def map_in_workers(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Like `map_in_threads`, in the worker processes and without a timeout. They share one copy of `function`."""
        items = list(items)
        if len(items) < 2 or not self.worker_count:
            return map(function, items)
        descriptor = write_shared_object({_MAPPED_FUNCTION_KEY: function})

        def process_item(item: Item) -> Any:
            return self.call_in_worker(partial(_call_mapped_function, item), f"{item!s:.300}", shared_state=descriptor)

        weakref.finalize(process_item, os.close, descriptor)
        return self.map_in_threads(process_item, items)

    def call_in_worker(
        self,
        function: TaskFunction,
        description: str,
        servers: ServerPool | None = None,
        shared_state: int | None = None,
    ) -> Any:
        """Return `function(context)` from the calling pool thread's worker, which is connected to one of `servers`.

        `shared_state` replaces the pool's for this call. After a crash or a timeout, a new worker repeats the call.
        """
        history = FailureHistory()
        while True:
            worker, attachments = self._get_worker(), {}
            if shared_state is not None:
                attachments[SHARED_STATE] = shared_state
            elif self.shared_state is not None and not worker.has_shared_state:
                attachments[SHARED_STATE], worker.has_shared_state = self.shared_state, True
            if servers and worker.server is None:
                worker.server, attachments[SERVER_CONNECTION] = servers.connect_worker()
            try:
                return worker.send_request(function, history, attachments)
            except WorkerFailure as failure:
                with self._lock:
                    del self._workers_by_thread[threading.get_ident()]
                worker.process.close()
                self.check_open()
                if servers and worker.server:
                    servers.disconnect_worker(worker.server, has_failed=failure.document_hash == DEVICE_SERVER)
                history.record_failure(failure, description)
                logger.info("retrying %s in a new worker: %s", description, failure.detail)
            finally:
                if SERVER_CONNECTION in attachments:
                    os.close(attachments[SERVER_CONNECTION])

    def stop_workers(self) -> None:
        """Stop all workers to release their memory. Every pool thread must be idle."""
        while self._workers_by_thread:
            self._workers_by_thread.popitem()[1].process.close()

    def check_open(self) -> None:
        if self._is_closed:
            raise CancelledError

    def _get_worker(self) -> WorkerProcess:
        with self._lock:
            self.check_open()
            if (thread_id := threading.get_ident()) not in self._workers_by_thread:
                fork_server = self._get_preloaded_server() if self._uses_preloaded else self.get_root_server()
                self._workers_by_thread[thread_id] = WorkerProcess(fork_server, self._config)
            return self._workers_by_thread[thread_id]

    def _get_preloaded_server(self) -> ForkServer:
        assert self._warm_up is not None
        with self._lock:
            if self._preloaded and self._preloaded[1].has_exited():
                self._preloaded[0].close()
                self._preloaded = None
            if self._preloaded is None:
                process = self.get_root_server().start_process(partial(serve_preloaded, self._warm_up))
                self._preloaded = process, ForkServer(process.channel)
            return self._preloaded[1]


def _call_mapped_function(item: object, context: RunContext) -> Any:
    context.attempt.start_operation(NO_DOCUMENT, 0)
    return context.cache.pop(_MAPPED_FUNCTION_KEY)(item)
