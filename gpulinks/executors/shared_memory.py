"""Memory that several processes map.

The backing files are anonymous, so the size of /dev/shm does not limit them and SIGKILL leaves no file behind.
"""

import math
import mmap
import os
import pickle
import sys
import tempfile
from collections.abc import Mapping
from typing import Any

import cloudpickle
import numpy as np

from gpulinks.model.pixel_requests import Arrays, ArraySpec

DocumentHash = int
"""Identifies the document, the paragraph or the position in an archive that a worker is processing."""
NO_DOCUMENT: DocumentHash = 0
DEVICE_SERVER: DocumentHash = -1
"""The worker is waiting for its device server."""

HEARTBEAT_BYTES = mmap.PAGESIZE
_UPDATE_COUNT, _TIMEOUT, _DOCUMENT_HASH = range(3)
_ALIGNMENT = 256


def create_shared_file(size: int) -> int:
    """Return the descriptor of a new anonymous file of `size` zero bytes."""
    if sys.platform == "linux":
        descriptor = os.memfd_create("gpulinks")
    else:
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)  # noqa: PTH108
    os.ftruncate(descriptor, size)
    return descriptor


class Heartbeat:
    """A worker's current document and timeout. The main process can read both after the worker has exited."""

    def __init__(self, descriptor: int) -> None:
        self._fields = memoryview(mmap.mmap(descriptor, HEARTBEAT_BYTES)).cast("q")

    def start_operation(self, document_hash: DocumentHash, timeout: int) -> None:
        """Called by the worker. `timeout` is in seconds; 0 disables it."""
        self._fields[_DOCUMENT_HASH], self._fields[_TIMEOUT] = document_hash, timeout
        self._fields[_UPDATE_COUNT] += 1

    @property
    def update_count(self) -> int:
        return self._fields[_UPDATE_COUNT]

    @property
    def timeout(self) -> int:
        return self._fields[_TIMEOUT]

    @property
    def document_hash(self) -> DocumentHash:
        return self._fields[_DOCUMENT_HASH]


class RingBuffer:
    """`slot_count` slots, each with one array [`capacity`, *spec.shape] per entry of `specs`."""

    def __init__(
        self, specs: Mapping[str, ArraySpec], capacity: int, slot_count: int, descriptor: int | None = None
    ) -> None:
        """Map the file `descriptor`, or a new one. The caller closes `self.descriptor`."""
        sizes = {name: capacity * math.prod(spec.shape) * np.dtype(spec.dtype).itemsize for name, spec in specs.items()}
        size = slot_count * sum(map(_align_size, sizes.values()))
        self.descriptor = create_shared_file(size) if descriptor is None else descriptor
        self.memory = np.frombuffer(mmap.mmap(self.descriptor, size), np.uint8)
        self.slots: list[Arrays] = [{} for _ in range(slot_count)]
        offset = 0
        for slot in self.slots:
            for name, spec in specs.items():
                slot[name] = self.memory[offset : offset + sizes[name]].view(spec.dtype).reshape(capacity, *spec.shape)
                offset += _align_size(sizes[name])


def write_shared_object(value: object) -> int:
    """Pickle `value`, which may hold closures, to a new anonymous file, and return its descriptor."""
    buffers: list[pickle.PickleBuffer] = []
    payload = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    descriptor, ranges = create_shared_file(0), []
    with open(descriptor, "wb", closefd=False) as file:
        for buffer in buffers:
            start = file.seek(_align_size(file.tell()))
            ranges.append((start, start + file.write(buffer.raw())))
        footer = pickle.dumps((payload, ranges))
        file.write(footer + len(footer).to_bytes(8))
    return descriptor


def map_shared_object(descriptor: int) -> Any:
    """Load a file of `write_shared_object`. The arrays are copy-on-write views, so all processes share one copy."""
    content = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
    payload, ranges = pickle.loads(content[-8 - int.from_bytes(content[-8:]) : -8])
    return pickle.loads(payload, buffers=[content[start:stop] for start, stop in ranges])


def _align_size(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
