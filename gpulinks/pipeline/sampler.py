"""Loads shards before the model is available, and caches them so that no shard is loaded twice. Imports no torch."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import takewhile
from threading import Condition
from typing import TYPE_CHECKING

from gpulinks.errors import UnusableError
from gpulinks.executors.context import RunContext
from gpulinks.executors.local import LocalContext
from gpulinks.executors.shard_loader import CachedShard, describe_shard
from gpulinks.io.shards import ShardJob
from gpulinks.model.batches import Batch
from gpulinks.pipeline.metrics import Progress

if TYPE_CHECKING:
    from gpulinks.vision.features import ImageFeatures

# In an input with few images, sampling stops after this many shards, provided that it has found one image.
_MAX_SAMPLE_SHARDS = 256


class FitSampler:
    """Samples the shortest prefix of `jobs` that has `target_image_count` images, or all `jobs` if that is None.

    Loading starts immediately, in workers that need no torch. The main process computes the features.
    """

    def __init__(self, context: LocalContext, jobs: Sequence[ShardJob], target_image_count: int | None) -> None:
        self.cached_shards: list[CachedShard] = []
        """The sample, followed by any shards that were being loaded when it became complete."""
        self._context, self._jobs, self._target_image_count = context, jobs, target_image_count
        self._image_counts: dict[int, int] = {}
        """Of the shards that are loaded, or will not be, by index in `jobs`."""
        self._job_indexes: list[int] = []
        """The index in `jobs` of each of `cached_shards`."""
        self._shard_finished = Condition()
        self._results = context.pool.map_in_threads(self._load_if_needed, takewhile(self._is_needed, range(len(jobs))))

    def collect_shards(self, progress: Progress, on_empty_shard: Callable[[CachedShard], None]) -> None:
        """Wait for the sample. A shard without images is passed to `on_empty_shard` instead of being cached."""
        for job_index, shard in enumerate(self._results):
            if shard is None:
                continue
            progress.record_shard(shard.image_count)
            if shard.image_count:
                self.cached_shards.append(shard)
                self._job_indexes.append(job_index)
            else:
                on_empty_shard(shard)
        self.cached_shards = list(self._context.pool.map_in_threads(self._extract_features, self.cached_shards))

    def get_sampled_shards(self) -> list[CachedShard]:
        """The result is independent of the worker count."""
        indexed_shards = zip(self._job_indexes, self.cached_shards, strict=True)
        return [shard for job_index, shard in indexed_shards if self._is_needed(job_index)]

    def take_shards(self, pending_jobs: Sequence[ShardJob]) -> list[ShardJob | CachedShard]:
        """Return the cached shards, to which no reference is kept, and then the other `pending_jobs`."""
        shards, self.cached_shards, self._job_indexes = self.cached_shards, [], []
        cached_ids = {shard.job.shard_id for shard in shards}
        return [*shards, *(job for job in pending_jobs if job.shard_id not in cached_ids)]

    def _is_needed(self, job_index: int, unfinished_image_count: int = 0) -> bool:
        """May return a false positive while earlier shards are still being loaded."""
        if self._target_image_count is None:
            return True
        image_count = sum(count for index, count in self._image_counts.copy().items() if index < job_index)
        target_count = self._target_image_count if job_index < _MAX_SAMPLE_SHARDS else 1
        return image_count + unfinished_image_count < target_count

    def _can_decide(self, job_index: int) -> bool:
        """Whether the shard is unneeded, or expected to be needed. Many workers would otherwise exceed the target."""
        unfinished = (self._jobs[index] for index in range(job_index) if index not in self._image_counts)
        expected_count = sum(job.shard.image_count for job in unfinished)
        return self._is_needed(job_index, expected_count) or not self._is_needed(job_index)

    def _load_if_needed(self, job_index: int) -> CachedShard | None:
        if self._target_image_count is not None:
            with self._shard_finished:
                self._shard_finished.wait_for(partial(self._can_decide, job_index))
        shard = None
        try:
            if self._is_needed(job_index):
                shard = self._load_shard(self._jobs[job_index])
        finally:
            with self._shard_finished:
                self._image_counts[job_index] = shard.image_count if shard else 0
                self._shard_finished.notify_all()
        # While torch is still being imported, the shard keeps its pixels.
        return self._extract_features(shard) if shard and self._context.has_inference_context else shard

    def _load_shard(self, job: ShardJob, allow_device_decoding: bool = True) -> CachedShard:
        return self._context.call_isolated(partial(_load_job, job, allow_device_decoding), describe_shard(job.shard))

    def _extract_features(self, shard: CachedShard) -> CachedShard:
        inference = self._context.get_inference_context()
        # On CUDA, `PixelModel` reads the pixels again, so that the rows equal those of a device server.
        keep_pixels = inference.device.type == "cuda" and self._target_image_count is not None
        for index, batch in enumerate(shard.batches):
            if not len(batch) or shard.features[index] is not None:
                continue
            try:
                with self._context.measure_tensor_work(shard.summary.timings, "image features"):
                    shard.features[index] = inference.extract_features(batch, inference.batch_size)
            except UnusableError:
                # The device decoder rejected a corrupt file. The CPU decoder reports that file as a skip.
                if not batch.needs_decoding.any():
                    raise
                return self._extract_features(self._load_shard(shard.job, allow_device_decoding=False))
            if not keep_pixels:
                batch.release_pixels()
        return shard


def _load_job(job: ShardJob, allow_device_decoding: bool, context: RunContext) -> CachedShard:
    batches = list(loader := context.create_shard_loader(job.shard, allow_device_decoding))
    return CachedShard(job, batches, [None] * len(batches), loader.summary)


def list_batches_with_features(shards: Iterable[CachedShard]) -> list[tuple[Batch, "ImageFeatures"]]:
    pairs = (pair for shard in shards for pair in zip(shard.batches, shard.features, strict=True))
    return [(batch, features) for batch, features in pairs if features is not None]
