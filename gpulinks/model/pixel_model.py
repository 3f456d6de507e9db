"""The fitted components that read pixels: from images to visterm histograms and descriptors."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor
from upath import UPath

from gpulinks.errors import TooLargeError
from gpulinks.model.batches import IMAGE_SHAPE
from gpulinks.model.pixel_backend import InferenceContext
from gpulinks.model.pixel_requests import Arrays, ArraySpec, PixelBackend, PixelRequest, allocate_arrays, slice_arrays
from gpulinks.model.static_batch import StaticBatch, Tensors
from gpulinks.schemas import PREVIEW_SIZE
from gpulinks.tagging.descriptor import Descriptor
from gpulinks.tagging.inputs import DIMENSIONS, THUMBNAIL_LENGTH
from gpulinks.vision.features import ImageFeatures
from gpulinks.vision.visterms import VistermEncoder

logger = logging.getLogger(__name__)

_CUDA_HOST_REGISTER_PORTABLE = 1


class PixelModel(PixelBackend):
    """Thread-safe. To add an input or an output, extend `input_specs` or `output_specs`, and `_compute_tensors`.

    A chunk never mixes requests, so an image's outputs do not depend on the process that computes them.
    """

    def __init__(
        self, context: InferenceContext, visterms: VistermEncoder, descriptor: Descriptor, use_graphs: bool = False
    ) -> None:
        """`use_graphs`: whether to capture CUDA graphs. No other code of the process may use CUDA meanwhile."""
        self._context, self._visterms, self._descriptor, self._use_graphs = context, visterms, descriptor, use_graphs
        self.capacity = context.max_batch_size
        """The maximum number of images in a chunk."""
        self._static_batches: dict[bool, StaticBatch] = {}
        """By `needs_histograms`. The device lock guards it."""

    @classmethod
    def load(cls, directory: UPath, context: InferenceContext, use_graphs: bool = False) -> Self:
        settings, device = context.settings, context.device
        with context.acquire_device():
            visterms = VistermEncoder.load(directory, settings.vision, device)
            return cls(context, visterms, Descriptor.load(directory, settings, device), use_graphs)

    @property
    def input_specs(self) -> dict[str, ArraySpec]:
        specs = {"pixels": ArraySpec(IMAGE_SHAPE, "uint8")}
        if clip := self._context.feature_extractor.clip:
            specs["crops"] = ArraySpec((3, clip.files.crop_spec.size, clip.files.crop_spec.size), "uint8")
            specs["tokens"] = ArraySpec((clip.files.context_length,), "int32")
        return specs

    @property
    def output_specs(self) -> dict[str, ArraySpec]:
        histogram_width = len(self._visterms.centroids) + (self._context.feature_extractor.detector is not None)
        clip = self._context.feature_extractor.clip
        return ({"embeddings": ArraySpec((clip.files.dimensions,), "float16")} if clip else {}) | {
            "vectors": ArraySpec((DIMENSIONS,), "float16"),
            "thumbnails": ArraySpec((THUMBNAIL_LENGTH,), "uint8"),
            "previews": ArraySpec((PREVIEW_SIZE**2,), "uint8"),
            "histograms": ArraySpec((histogram_width,), "float32"),
        }

    def submit_request(self, request: PixelRequest) -> Callable[[], Arrays]:
        outputs = allocate_arrays(request.select_output_specs(self.output_specs), len(request))
        self.compute_outputs(request, outputs)
        return lambda: outputs

    def compute_outputs(self, request: PixelRequest, outputs: Arrays) -> None:
        """Fill `outputs`. The chunk size is halved, for all later calls too, whenever the device is out of memory."""
        start = 0
        while start < len(request):
            rows = slice(start, start + (chunk_size := self._context.batch_size))
            try:
                self._compute_chunk(request[rows], slice_arrays(outputs, rows), chunk_size)
                start += chunk_size
            except TooLargeError as error:
                self._context.halve_batch_size(chunk_size, error)

    def describe_features(self, features: ImageFeatures, needs_histograms: bool) -> Arrays:
        """Return the outputs for images whose `features` are already computed."""
        with self._context.acquire_device():
            chunks = [
                self._describe_chunk(features[start : start + self.capacity], needs_histograms)
                for start in range(0, len(features), self.capacity)
            ]
            return {name: torch.cat([chunk[name] for chunk in chunks]).numpy(force=True) for name in chunks[0]}

    @contextmanager
    def pin_memory(self, memory: np.ndarray) -> Iterator[None]:
        """Page-lock `memory`, so that copies are asynchronous. If CUDA refuses, they are only slower."""
        context, is_pinned = self._context, False
        if context.device.type == "cuda":
            runtime, pointer = torch.cuda.cudart(), memory.ctypes.data
            with context.acquire_device():
                status = int(runtime.cudaHostRegister(pointer, memory.nbytes, _CUDA_HOST_REGISTER_PORTABLE))
                is_pinned = not status
                if status:
                    logger.info("copying from pageable memory: cudaHostRegister returned %d", status)
                    # CUDA reports the error again at the next kernel launch, so launch one here to clear it.
                    with suppress(RuntimeError):
                        torch.ones(1, device=context.device)
        try:
            yield
        finally:
            if is_pinned:
                with context.acquire_device():
                    runtime.cudaHostUnregister(pointer)

    def _compute_chunk(self, request: PixelRequest, outputs: Arrays, chunk_size: int) -> None:
        """On CUDA, wait for the device once, after the lock is released."""
        context, is_cuda = self._context, self._context.device.type == "cuda"
        with context.acquire_device():
            extractor = context.feature_extractor
            if request.is_text:
                assert extractor.clip is not None
                tensors = {"embeddings": extractor.clip.encode_tokens(request.arrays["tokens"])}
            # Face detectors and learned encoders synchronize with the host, and padding would multiply their work.
            elif is_cuda and extractor.detector is None and extractor.encoder is None:
                inputs = context.upload_inputs(request)
                tensors = self._get_static_batch(request.needs_histograms, chunk_size).compute_tensors(inputs)
            else:
                tensors = self._compute_tensors(
                    context.upload_inputs(request), request.needs_histograms, request.encoded
                )
            for name, array in outputs.items():
                torch.from_numpy(array).copy_(tensors[name][: len(request)], non_blocking=is_cuda)
            if not is_cuda:
                return
            # A blocking event sleeps instead of spinning on a core that a worker needs.
            copied = torch.cuda.Event(blocking=True)
            copied.record()
        copied.synchronize()

    def _get_static_batch(self, needs_histograms: bool, row_count: int) -> StaticBatch:
        if any(batch.row_count != row_count for batch in self._static_batches.values()):
            self._static_batches.clear()
        if needs_histograms not in self._static_batches:
            function = partial(self._compute_tensors, needs_histograms=needs_histograms)
            batch = StaticBatch(function, self.input_specs, row_count, self._context.device, self._use_graphs)
            self._static_batches[needs_histograms] = batch
        return self._static_batches[needs_histograms]

    def _compute_tensors(
        self, inputs: Tensors, needs_histograms: bool, encoded: list[bytes | None] | None = None
    ) -> Tensors:
        features = self._context.feature_extractor(inputs["pixels"], encoded, inputs.get("crops"))
        return self._describe_chunk(features, needs_histograms)

    def _describe_chunk(self, features: ImageFeatures, needs_histograms: bool) -> Tensors:
        histograms = features.regions.new_empty(len(features), 0)
        if needs_histograms or "visterms" in self._descriptor.kernels:
            histograms = self._visterms.count_labels(self._assign_regions(features.regions), features.faces)
        vectors, thumbnails = self._descriptor.compute_tensors(features, histograms)
        assert features.previews is not None
        outputs = {"vectors": vectors, "thumbnails": thumbnails, "previews": features.previews}
        if features.embeddings is not None and self._context.settings.vision.clip != "off":
            outputs["embeddings"] = features.embeddings.half()
        return outputs | ({"histograms": histograms} if needs_histograms else {})

    def _assign_regions(self, regions: Tensor) -> Tensor:
        """`VistermEncoder.assign_regions`, on CUDA without its validation, which synchronizes with the host."""
        if regions.is_cpu:
            return self._visterms.assign_regions(regions)
        centroids = self._visterms.centroids
        scores = self._visterms.standardize_regions(regions) @ centroids.T
        return scores.sub_(centroids.square().sum(1) / 2).argmax(-1)
