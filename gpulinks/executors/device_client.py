"""A worker's side of the device server protocol.

1. The worker sends the model's directory, and the server replies with a `RingLayout`.
2. The worker creates its ring buffer and sends the descriptor.
3. For each batch, the worker fills the next slot's inputs and sends a `PixelRequest` without its arrays. The server
   fills that slot's outputs and replies. It answers in order, so the worker loads its next batch in the meantime.
"""

import logging
import os
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from upath import UPath

from gpulinks.executors.channel import Channel
from gpulinks.executors.log_forwarding import emit_log_record
from gpulinks.executors.shared_memory import RingBuffer
from gpulinks.model.pixel_requests import Arrays, ArraySpec, PixelBackend, PixelRequest, allocate_arrays, slice_arrays

SLOT_COUNT = 2


@dataclass(frozen=True, slots=True)
class RingLayout:
    input_specs: dict[str, ArraySpec]
    output_specs: dict[str, ArraySpec]
    capacity: int
    """Images per slot."""

    def map_ring(self, descriptor: int | None = None) -> RingBuffer:
        return RingBuffer(self.input_specs | self.output_specs, self.capacity, SLOT_COUNT, descriptor)


@dataclass(frozen=True, slots=True)
class ServerReply:
    value: object
    """The result, or the exception for the worker to raise."""
    log_records: list[logging.LogRecord]


class ServerFailure(Exception):
    """The device server has exited or is in an unknown state. The main process replaces it."""


class DeviceClient(PixelBackend):
    def __init__(self, channel: Channel, model_directory: UPath, start_waiting: Callable[[], None]) -> None:
        """`start_waiting` is called before each operation that may block on the server."""
        self._channel, self._start_waiting = channel, start_waiting
        self._send_message(model_directory)
        if isinstance(layout := self._receive_value(), Exception):
            raise layout
        self._layout: RingLayout = layout
        self._ring = self._layout.map_ring()
        self._send_message(None, [self._ring.descriptor])
        os.close(self._ring.descriptor)
        self._submitted_count = 0
        self._pending: deque[tuple[Arrays, Arrays, list[Exception]]] = deque()
        """For each occupied slot: its outputs, their destination, and the errors of its request."""

    def submit_request(self, request: PixelRequest) -> Callable[[], Arrays]:
        outputs = allocate_arrays(request.select_output_specs(self._layout.output_specs), len(request))
        errors: list[Exception] = []
        for start in range(0, len(request), self._layout.capacity):
            rows = slice(start, start + self._layout.capacity)
            chunk = request[rows]
            self._wait_until_completed(self._submitted_count - SLOT_COUNT + 1)
            slot = slice_arrays(self._ring.slots[self._submitted_count % SLOT_COUNT], slice(len(chunk)))
            for name, array in chunk.arrays.items():
                slot[name][...] = array
            self._send_message(replace(chunk, arrays={}))
            self._pending.append((slot, slice_arrays(outputs, rows), errors))
            self._submitted_count += 1
        last_count = self._submitted_count

        def get_outputs() -> Arrays:
            self._wait_until_completed(last_count)
            if errors:
                raise errors[0]
            return outputs

        return get_outputs

    def _wait_until_completed(self, chunk_count: int) -> None:
        while self._submitted_count - len(self._pending) < chunk_count:
            error = self._receive_value()
            slot, outputs, errors = self._pending.popleft()
            if error:
                errors.append(error)
            for name, array in outputs.items():
                array[...] = slot[name]

    def _send_message(self, message: object, descriptors: Sequence[int] = ()) -> None:
        self._start_waiting()
        try:
            self._channel.send_message(message, descriptors)
        except ConnectionError:
            raise ServerFailure("the device server has exited") from None

    def _receive_value(self) -> Any:
        self._start_waiting()
        try:
            reply: ServerReply = self._channel.receive_message()
        except EOFError:
            raise ServerFailure("the device server has exited") from None
        for record in reply.log_records:
            emit_log_record(record)
        if isinstance(reply.value, ServerFailure):
            raise reply.value
        return reply.value
