import os

import numpy as np
import pyarrow as pa

from gpulinks.executors.shared_memory import RingBuffer, map_shared_object, write_shared_object
from gpulinks.model.pixel_requests import ArraySpec


def test_shared_object_round_trips_and_writes_stay_private():
    arrays = [np.arange(length, dtype=dtype) for length in (3, 0, 1000, 0) for dtype in ("uint8", "float64")]
    descriptor = write_shared_object({"arrays": arrays, "terms": pa.array(["heron"]), "sum": lambda: arrays[5].sum()})
    first, second = map_shared_object(descriptor), map_shared_object(descriptor)
    os.close(descriptor)
    first["arrays"][5][:] = 0
    np.testing.assert_equal(second["arrays"], arrays)
    assert (first["sum"](), second["sum"](), second["terms"].to_pylist()) == (0, 499_500, ["heron"])


def test_ring_arrays_are_disjoint_and_shared():
    specs = {"bytes": ArraySpec((3, 5), "uint8"), "halves": ArraySpec((7,), "float16")}
    writer = RingBuffer(specs, 3, 2)
    reader = RingBuffer(specs, 3, 2, writer.descriptor)
    os.close(writer.descriptor)
    for value, array in enumerate(array for slot in writer.slots for array in slot.values()):
        array[...] = value
    assert [set(array.ravel()) for slot in reader.slots for array in slot.values()] == [{0}, {1}, {2}, {3}]
