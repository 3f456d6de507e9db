"""The entry points of worker processes and their fork servers. Imports no torch.

A worker answers each request with any number of `logging.LogRecord` objects, followed by one reply.
"""

import gc
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from upath import UPath

from gpulinks.errors import GpulinksError, Reason
from gpulinks.executors.channel import Channel
from gpulinks.executors.context import RunContext
from gpulinks.executors.device_client import DeviceClient, ServerFailure
from gpulinks.executors.fork_server import call_before_forking, serve_forks
from gpulinks.executors.log_forwarding import forward_log_records
from gpulinks.executors.recovery import Attempt, FailureHistory, WorkerFailure
from gpulinks.executors.shared_memory import DEVICE_SERVER, NO_DOCUMENT, Heartbeat, map_shared_object
from gpulinks.model.pixel_requests import PixelBackend
from gpulinks.model.serialization import Plugins
from gpulinks.process import disable_arrow_pandas_support
from gpulinks.settings import Settings

TaskFunction = Callable[[RunContext], Any]


@dataclass(frozen=True, slots=True)
class WorkerConfig:
    settings: Settings
    keep_encoded: bool
    log_level: int


@dataclass(frozen=True, slots=True)
class TaskRequest:
    function: TaskFunction
    history: FailureHistory
    attachments: tuple[str, ...] = ()
    """The meaning of each descriptor that accompanies the request: `SHARED_STATE` or `SERVER_CONNECTION`."""


SHARED_STATE, SERVER_CONNECTION = "shared state", "server connection"


@dataclass(frozen=True, slots=True)
class FatalErrorReply:
    """A `GpulinksError` or `OSError`. The main process raises it, which ends the run."""

    error: Exception


class WorkerContext(RunContext):
    def __init__(self, config: WorkerConfig) -> None:
        super().__init__(config.settings, "cpu", Plugins(), config.keep_encoded)
        self.server_channel: Channel | None = None

    def get_pixel_backend(self, model_directory: UPath) -> PixelBackend:
        if (channel := self.server_channel) is None:
            return super().get_pixel_backend(model_directory)

        def start_waiting() -> None:
            self.attempt.start_long_operation(DEVICE_SERVER)

        return self.get_cached("device client", lambda: DeviceClient(channel, model_directory, start_waiting))

    def attach_descriptor(self, name: str, descriptor: int) -> None:
        if name == SERVER_CONNECTION:
            self.server_channel = Channel(descriptor)
        else:
            self.cache.update(map_shared_object(descriptor))
            os.close(descriptor)


def serve_as_root(channel_descriptor: int, parent_id: int) -> None:
    # A batch keeps many small objects alive, which the default thresholds would scan for cycles repeatedly.
    gc.set_threshold(20_000, 50)
    call_before_forking(disable_arrow_pandas_support)
    serve_forks(Channel(channel_descriptor), parent_id)


def serve_preloaded(warm_up: Callable[[], None], channel: Channel) -> None:
    """Become a fork server whose children inherit what `warm_up` loads."""
    parent_id = os.getppid()
    _hide_gpus()
    call_before_forking(warm_up)
    serve_forks(channel, parent_id)


def serve_tasks(config: WorkerConfig, channel: Channel, heartbeat_descriptor: int) -> None:
    """Answer one `TaskRequest` at a time. The reply is the result, a `FatalErrorReply` or a `WorkerFailure`."""
    _hide_gpus()
    context, heartbeat, send_lock = WorkerContext(config), Heartbeat(heartbeat_descriptor), threading.RLock()

    def send_message(message: object) -> None:
        # Any thread may log.
        with send_lock, suppress(ConnectionError):
            channel.send_message(message)

    def answer_request(request: TaskRequest, descriptors: list[int]) -> object:
        context.attempt = Attempt(config.settings.run.timeout, request.history, heartbeat.start_operation)
        context.attempt.start_long_operation()
        try:
            for name, descriptor in zip(request.attachments, descriptors, strict=True):
                context.attach_descriptor(name, descriptor)
            return request.function(context)
        except (GpulinksError, OSError) as error:
            return FatalErrorReply(error)
        except ServerFailure as error:
            return WorkerFailure(DEVICE_SERVER, Reason.CRASHED, str(error))
        except Exception as error:
            detail = f"{type(error).__name__}: {error}".removesuffix(": ")
            return WorkerFailure(heartbeat.document_hash, Reason.CRASHED, detail, isinstance(error, MemoryError))

    forward_log_records(send_message, config.log_level)
    while True:
        reply = answer_request(*channel.receive_with_descriptors())
        heartbeat.start_operation(NO_DOCUMENT, 0)
        send_message(reply)
        del reply


def _hide_gpus() -> None:
    """Only device servers use a GPU: a CUDA context costs each process hundreds of megabytes, and breaks forking."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
