"""A device server does the pixel work of many workers on one device. `device_client` describes the protocol.

Each connection has a thread. A thread holds the device lock only while it enqueues a batch's copies and kernels, so
the upload of one batch overlaps with the kernels of another.
"""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue

from upath import UPath

from gpulinks.errors import GpulinksError
from gpulinks.executors.channel import Channel
from gpulinks.executors.device_client import SLOT_COUNT, RingLayout, ServerFailure, ServerReply
from gpulinks.executors.log_forwarding import forward_log_records
from gpulinks.model.pixel_backend import InferenceContext
from gpulinks.model.pixel_model import PixelModel
from gpulinks.model.pixel_requests import Arrays, PixelRequest, slice_arrays
from gpulinks.model.serialization import Plugins
from gpulinks.settings import Settings
from gpulinks.threads import set_single_threaded


class DeviceServer:
    def __init__(self, create_context: Callable[[], InferenceContext], use_graphs: bool) -> None:
        self.log_records: SimpleQueue[logging.LogRecord] = SimpleQueue()
        """Sent with the next reply."""
        self.unexpected_error: Exception | None = None
        self._create_context, self._use_graphs = create_context, use_graphs
        self.model: PixelModel | None = None
        self._lock = threading.Lock()

    def accept_connection(self, descriptor: int) -> None:
        threading.Thread(target=self._serve_connection, args=[Channel(descriptor)], daemon=True).start()

    def _serve_connection(self, channel: Channel) -> None:
        set_single_threaded()
        try:
            with suppress(EOFError, ConnectionError):
                self._answer_requests(channel)
        finally:
            channel.close()

    def _answer_requests(self, channel: Channel) -> None:
        layout = self._send_result(channel, partial(self._load_model, channel.receive_message()))
        if not isinstance(layout, RingLayout) or (model := self.model) is None:
            return
        ring = layout.map_ring(*channel.receive_with_descriptors()[1])
        os.close(ring.descriptor)

        def process_request(request: PixelRequest, slot: Arrays) -> None:
            arrays = slice_arrays(slot, slice(len(request)))
            model.compute_outputs(
                replace(request, arrays={name: arrays[name] for name in layout.input_specs}),
                {name: arrays[name] for name in request.select_output_specs(layout.output_specs)},
            )

        with model.pin_memory(ring.memory):
            while True:
                for slot_index in range(SLOT_COUNT):
                    request = channel.receive_message()
                    self._send_result(channel, partial(process_request, request, ring.slots[slot_index]))

    def _load_model(self, directory: UPath) -> RingLayout:
        with self._lock:
            if self.model is None:
                self.model = PixelModel.load(directory, self._create_context(), self._use_graphs)
        return RingLayout(self.model.input_specs, self.model.output_specs, self.model.capacity)

    def _send_result(self, channel: Channel, function: Callable[[], object]) -> object:
        value: object
        try:
            value = function()
        except (GpulinksError, OSError) as error:
            value = error
        except Exception as error:
            # After a CUDA error, the process's context is unusable.
            self.unexpected_error, value = error, ServerFailure(f"{type(error).__name__}: {error}")
        records = []
        with suppress(Empty):
            while True:
                records.append(self.log_records.get_nowait())
        channel.send_message(ServerReply(value, records))
        return value


def serve_device(settings: Settings, device: str, use_graphs: bool, log_level: int, channel: Channel) -> None:
    """The entry point of a server process. Each message on `channel` carries a worker's connection."""
    contexts: list[InferenceContext] = []

    def get_context() -> InferenceContext:
        if not contexts:
            context = InferenceContext(settings, device, Plugins())
            context.warm_up_device()
            contexts.append(context)
        return contexts[0]

    server = DeviceServer(get_context, use_graphs)
    forward_log_records(server.log_records.put, log_level)
    # The model is still being fitted. The first connection repeats a failing step, and reports its error.
    with suppress(Exception):
        get_context()
    while True:
        server.accept_connection(*channel.receive_with_descriptors()[1])
