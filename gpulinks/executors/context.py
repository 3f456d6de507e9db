"""The services that a task may use, in a worker or in the main process. Torch is imported on first use."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from upath import UPath

from gpulinks.executors.recovery import Attempt
from gpulinks.executors.shard_loader import ShardLoader
from gpulinks.executors.timing import TimingAccumulator
from gpulinks.io.shards import Shard
from gpulinks.model.pixel_requests import PixelBackend
from gpulinks.model.serialization import Plugins
from gpulinks.settings import Settings
from gpulinks.threads import map_in_threads, set_single_threaded

if TYPE_CHECKING:
    from gpulinks.devices import Device
    from gpulinks.model.pixel_backend import InferenceContext

Item = TypeVar("Item")
Result = TypeVar("Result")


class RunContext:
    def __init__(self, settings: Settings, device: "Device", plugins: Plugins, keep_encoded: bool) -> None:
        """`keep_encoded`: whether batches keep their image files, for a face detector."""
        self.settings, self.requested_device, self.plugins, self.keep_encoded = settings, device, plugins, keep_encoded
        self.cache: dict[str, Any] = {}
        """Objects that the tasks of this process share, such as the fitted model."""
        self.attempt = Attempt(settings.run.timeout)
        """The current attempt of a worker's task. In the main process, tasks are neither timed nor retried."""
        self._inference_context: InferenceContext | None = None
        self._cache_lock, self._thread_state = threading.RLock(), threading.local()

    @property
    def has_inference_context(self) -> bool:
        return self._inference_context is not None

    def get_inference_context(self) -> "InferenceContext":
        """Return the device and the model components that need no fitting. The first call imports torch."""
        if self._inference_context is None:
            from gpulinks.model.pixel_backend import InferenceContext

            inference = InferenceContext(self.settings, self.requested_device, self.plugins)
            inference.load_components()
            self._inference_context = inference
        return self._inference_context

    def get_cached(self, key: str, load: Callable[[], Result]) -> Result:
        """Return `cache[key]`, which the first of any concurrent callers sets to `load()`."""
        with self._cache_lock:
            if key not in self.cache:
                self.cache[key] = load()
            return self.cache[key]

    def get_pixel_backend(self, model_directory: UPath) -> PixelBackend:
        """Return the pixel components of the model in `model_directory`, in this process or in a device server."""
        from gpulinks.model.pixel_model import PixelModel

        return self.get_cached("pixel backend", lambda: PixelModel.load(model_directory, self.get_inference_context()))

    def create_shard_loader(self, shard: Shard, allow_device_decoding: bool = True) -> ShardLoader:
        # A JPEG that crashes the device decoder would do so at every attempt.
        defer_jpeg = self.settings.vision.decoder == "device" and self.attempt.history.server_failure_count < 2
        return ShardLoader(shard, self.settings, self.keep_encoded, defer_jpeg and allow_device_decoding, self.attempt)

    def map_items(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """A parallel `map` for a stage that is not sharded. It may run a copy of `function` in workers."""
        return map_in_threads(function, items)

    @contextmanager
    def measure_tensor_work(self, timings: TimingAccumulator, timer_name: str) -> Iterator[None]:
        """Time a block of a sharded task. Torch uses one thread in it, so rounding is independent of concurrency."""
        if not hasattr(self._thread_state, "is_single_threaded"):
            set_single_threaded()
            self._thread_state.is_single_threaded = True
        self.attempt.start_long_operation()
        with timings.measure_time(timer_name):
            yield
