"""The model components that need no fitting, bound to one device and shared by any number of threads."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property

import torch
from torch import Tensor

from gpulinks.devices import Device, select_device, use_cpu_as_default_device
from gpulinks.errors import TooLargeError
from gpulinks.model.batches import IMAGE_SHAPE, Batch
from gpulinks.model.pixel_requests import PixelRequest
from gpulinks.model.serialization import Plugins
from gpulinks.settings import Settings
from gpulinks.text.analyzer import Analyzer
from gpulinks.vision.decode import DeviceDecoder
from gpulinks.vision.features import FeatureExtractor, ImageFeatures
from gpulinks_kernels.fork import create_lock

logger = logging.getLogger(__name__)

# Bounds the ring buffers and the padding, whatever `run.batch_images` is.
_MAX_BATCH_SIZE = 512


class InferenceContext:
    """Lazily loads the text analyzer, the feature extractor and the decoder, and serializes access to the device."""

    def __init__(self, settings: Settings, device: Device, plugins: Plugins) -> None:
        self.settings = settings
        self.device = select_device(device)
        self.plugins = plugins
        self.max_batch_size = self.batch_size = min(settings.run.batch_images, _MAX_BATCH_SIZE)
        """Images per kernel launch. `batch_size` is halved whenever the device is out of memory."""
        self.text_lock = create_lock()
        # GPU memory is sized for one batch at a time, and `plugins` may not be thread-safe.
        self._device_lock = create_lock(threading.RLock) if self.device.type == "cuda" or plugins else nullcontext()

    def __reduce__(self) -> tuple[type["InferenceContext"], tuple[Settings, Device, Plugins]]:
        return InferenceContext, (self.settings, self.device, self.plugins)

    @cached_property
    def analyzer(self) -> Analyzer:
        return Analyzer(self.settings.text)

    @cached_property
    def feature_extractor(self) -> FeatureExtractor:
        return FeatureExtractor(self.settings.vision, self.device, self.plugins.faces, self.plugins.encoder)

    @cached_property
    def decoder(self) -> DeviceDecoder | None:
        return DeviceDecoder(self.device) if self.settings.vision.decoder == "device" else None

    def load_components(self) -> None:
        """Load every lazy component, so that a missing dependency or weight file fails early."""
        _ = self.analyzer, self.feature_extractor, self.decoder

    @contextmanager
    def acquire_device(self) -> Iterator[None]:
        """Hold the device lock, with the caller's autocast, gradient mode and default device disabled."""
        current_device = torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
        full_precision = torch.autocast(self.device.type, enabled=False)
        with (
            self._device_lock,
            current_device,
            use_cpu_as_default_device(),
            torch.no_grad(),
            full_precision,
            self._translate_memory_errors(),
        ):
            yield

    def warm_up_device(self) -> None:
        """Load the components, initialize the device and compile the feature kernels."""
        self.load_components()
        with self.acquire_device():
            pixels = torch.zeros(1, *IMAGE_SHAPE, dtype=torch.uint8, device=self.device)
            regions = self.feature_extractor.region_features(pixels)
            (regions.mT @ regions).cpu()

    def extract_features(self, batch: Batch, batch_size: int) -> ImageFeatures:
        """Return the features of the unique images of `batch`, on `device`, at most `batch_size` images at a time."""
        request, batch_size = PixelRequest.from_batch(batch), min(batch_size, self.batch_size)
        while True:
            try:
                with self.acquire_device():
                    requests = [request[start : start + batch_size] for start in range(0, len(request), batch_size)]
                    chunks = [self._extract_chunk(chunk) for chunk in requests or [request]]
                    return chunks[0] if len(chunks) == 1 else ImageFeatures.concatenate_batches(chunks)
            except TooLargeError as error:
                batch_size = self.halve_batch_size(batch_size, error)

    def _extract_chunk(self, request: PixelRequest) -> ImageFeatures:
        inputs = self.upload_inputs(request)
        return self.feature_extractor(inputs["pixels"], request.encoded, inputs.get("crops"))

    def halve_batch_size(self, failed_size: int, error: TooLargeError) -> int:
        """Lower `batch_size` after `error` at `failed_size`, and return it."""
        if failed_size == 1:
            raise TooLargeError(f"{error}, even with one image at a time") from error
        self.batch_size = min(self.batch_size, failed_size // 2)
        logger.info("retrying with batch size %d: %s", self.batch_size, str(error))
        return self.batch_size

    def upload_inputs(self, request: PixelRequest) -> dict[str, Tensor]:
        """Return `request.arrays` on the device, with the deferred images decoded. Call within `acquire_device`.

        On CUDA the copies run on their own stream, so they overlap with the kernels of the previous batch.
        """
        tensors = {name: torch.from_numpy(array) for name, array in request.arrays.items()}
        if self.device.type == "cuda":
            with torch.cuda.stream(self._upload_stream):
                tensors = {name: tensor.to(self.device, non_blocking=True) for name, tensor in tensors.items()}
            compute_stream = torch.cuda.current_stream()
            compute_stream.wait_stream(self._upload_stream)
            for tensor in tensors.values():
                tensor.record_stream(compute_stream)
        if indexes := [index for index, size in enumerate(request.deferred_sizes) if size]:
            assert self.decoder is not None
            files = [request.encoded[index] or b"" for index in indexes]
            tensors["pixels"][indexes] = self.decoder(files, [request.deferred_sizes[index] for index in indexes])
        return tensors

    @cached_property
    def _upload_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    @contextmanager
    def _translate_memory_errors(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise TooLargeError(f"{self.device} is out of memory: {str(error).partition('. ')[0]}") from error
