"""The order of the stages, and the loop that runs them. Each stage resumes from what an earlier attempt completed."""

import logging
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

from gpulinks import __version__
from gpulinks.devices import use_cpu_as_default_device
from gpulinks.executors.base import CheckpointView, Executor, Stage, TaskResult, WarmUp
from gpulinks.executors.local import LocalContext
from gpulinks.executors.shard_loader import CachedShard
from gpulinks.io.shards import ShardJob
from gpulinks.model import Model
from gpulinks.model.extractor import Extractor
from gpulinks.output_directory import Counts, Manifest, OutputLayout, Part, check_lease, get_part_name
from gpulinks.pipeline.arguments import RunArguments
from gpulinks.pipeline.checkpoint import Checkpoint, ShardCounts
from gpulinks.pipeline.cluster import ClusterStage, ClusterSummary
from gpulinks.pipeline.extract import ExtractStage, build_tag_inputs, write_shard
from gpulinks.pipeline.fit import FitSample, FitStage
from gpulinks.pipeline.metrics import Progress, count_shard, count_skips, sum_counts
from gpulinks.pipeline.preload import MAX_MAIN_PROCESS_IMAGES
from gpulinks.pipeline.publish import IndexStage, ReportStage
from gpulinks.pipeline.sampler import FitSampler, list_batches_with_features
from gpulinks.pipeline.summary import create_no_images_error
from gpulinks.pipeline.tag import TagStage
from gpulinks.planning.planner import Plan
from gpulinks.results import Results
from gpulinks.tagging.clustering import cluster_corpus
from gpulinks.tagging.graph import require_faiss
from gpulinks.threads import map_in_threads

logger = logging.getLogger(__name__)


def create_stages(arguments: RunArguments, layout: OutputLayout) -> list[Stage[Any]]:
    """Return the stages in execution order. Progress, logs and `Manifest.seconds` all follow from this list."""
    return [
        FitStage(layout, arguments.model_manifest, arguments.labels),
        ExtractStage(layout),
        ClusterStage(layout),
        TagStage(layout, arguments.model_manifest),
        IndexStage(layout),
        ReportStage(layout),
    ]


class PipelineRunner(CheckpointView):
    """Runs each stage on `executor`, and records the results in `checkpoint` and `progress`."""

    def __init__(
        self,
        arguments: RunArguments,
        context: LocalContext,
        executor: Executor,
        checkpoint: Checkpoint,
        sampler: FitSampler,
        progress: Progress,
    ) -> None:
        self._arguments, self._context, self._executor = arguments, context, executor
        self._checkpoint, self._sampler, self._progress = checkpoint, sampler, progress
        self._layout, self._device = checkpoint.layout, context.get_inference_context().device
        self._image_count, self._cluster_count = checkpoint.compute_counts().images, 0

    @use_cpu_as_default_device()
    def run_stages(self, expected_image_count: int, warm_up: WarmUp | None) -> Results:
        """`warm_up` prepares the local workers once there is enough work for them; None if a cluster does that work."""
        require_faiss(expected_image_count, self._device)
        # Loading the sample is the first part of the extraction, and is timed as such.
        with self._progress.measure_stage(ExtractStage.name, ExtractStage.description):
            self._sampler.collect_shards(self._progress, self._write_empty_shard)
        has_remaining_jobs = len(self._sampler.cached_shards) < len(self._checkpoint.pending_jobs)
        for stage in create_stages(self._arguments, self._layout):
            check_lease(self._layout.root)
            self._checkpoint.write_unused_rows()
            self._check_has_images()
            if warm_up and (has_remaining_jobs or self._image_count > 2 * MAX_MAIN_PROCESS_IMAGES):
                self._context.preload_workers(warm_up)
            self._run_stage(stage)
        return self._checkpoint.commit_run(self.build_manifest())

    def get_image_counts(self) -> dict[int, int]:
        return {shard_id: shard.counts.images for shard_id, shard in self._checkpoint.completed_shards.items()}

    def get_fit_sample(self) -> FitSample:
        return list_batches_with_features(self._sampler.get_sampled_shards())

    def take_pending_shards(self) -> list[ShardJob | CachedShard]:
        return self._sampler.take_shards(self._checkpoint.pending_jobs)

    def build_manifest(self) -> Manifest:
        counts = self._checkpoint.compute_counts().model_copy(update={"clusters": self._cluster_count})
        parts = [
            Part(name=get_part_name(shard_id), images=shard.counts.images, pages=shard.page_row_count)
            for shard_id, shard in sorted(self._checkpoint.completed_shards.items())
        ]
        return _build_manifest(self._arguments, self._context, self._progress, counts, parts)

    def _run_stage(self, stage: Stage[Any]) -> None:
        tasks = stage.list_tasks(self)
        if not stage.is_sharded and not len(tasks):
            logger.info("%s skipped: its output exists", stage.name)
            return
        with self._progress.measure_stage(stage.name, stage.description, len(tasks) if stage.is_sharded else 0):
            for result in self._executor.run_tasks(stage, tasks):
                self._record_result(stage, result)
            stage.commit_outputs(self._context)

    def _record_result(self, stage: Stage[Any], result: TaskResult) -> None:
        self._progress.record_task_seconds(stage.name, result.seconds)
        if result.shard_id is None:
            if isinstance(result.value, ClusterSummary):
                self._cluster_count = result.value.cluster_count
            return
        logger.debug("%s: shard %d completed with %d images", stage.name, result.shard_id, result.image_count)
        self._progress.record_shard(result.image_count)
        if isinstance(result.value, ShardCounts):
            self._checkpoint.completed_shards[result.shard_id] = result.value
            self._image_count += result.image_count
            # The plan may have underestimated the image count.
            require_faiss(self._image_count, self._device)

    def _write_empty_shard(self, shard: CachedShard) -> None:
        shard_id = shard.job.shard_id
        shard_counts = write_shard(self._layout, shard_id, shard.batches, [], shard.summary)
        self._checkpoint.completed_shards[shard_id] = shard_counts
        logger.debug("%s: shard %d completed with 0 images", ExtractStage.name, shard_id)

    def _check_has_images(self) -> None:
        """Raise `InputError` if all shards are extracted and none has an image."""
        if not self._image_count and not self._checkpoint.pending_jobs:
            self._checkpoint.discard_model()
            counts = self._checkpoint.compute_counts()
            suffix = f"; {self._layout.skipped} lists them" if counts.skipped else ""
            raise create_no_images_error(self._arguments.inputs, counts, suffix)


def fit_in_memory(
    arguments: RunArguments, context: LocalContext, sampler: FitSampler, plan: Plan, progress: Progress
) -> tuple[Model, Manifest]:
    """Do the work of the stages up to `ClusterStage` on the sample alone, and write only the model."""
    inference, all_counts = context.get_inference_context(), [count_skips(plan.skips)]
    require_faiss(min(arguments.settings.run.fit_images, plan.image_count), inference.device)
    with progress.measure_stage(ExtractStage.name, ExtractStage.description):
        sampler.collect_shards(
            progress, lambda shard: all_counts.append(count_shard(shard.batches, [], shard.summary.skips))
        )
    sampled_shards = sampler.get_sampled_shards()
    if not (sample := list_batches_with_features(sampled_shards)):
        raise create_no_images_error(arguments.inputs, sum_counts(all_counts))
    with progress.measure_stage(FitStage.name, FitStage.description):
        extractor = Extractor.fit(inference, sample, arguments.labels)
        extracted_batches = list(map_in_threads(lambda pair: extractor.extract_batch(*pair), sample))
        results = context.pool.map_in_threads(
            lambda extracted: context.call_isolated(partial(build_tag_inputs, extracted), "the text of the sample"),
            extracted_batches,
        )
        tag_inputs, analysis_skips, _ = zip(*results, strict=True)
    with progress.measure_stage(ClusterStage.name, ClusterStage.description), inference.acquire_device():
        tagger = cluster_corpus(tag_inputs, arguments.settings, inference.device).tagger
    model = Model(extractor, tagger, arguments.model_manifest)
    model.save(arguments.output_directory)
    skips = chain(*(shard.summary.skips for shard in sampled_shards), *analysis_skips)
    linked_tables = [extracted.linked_rows for extracted in extracted_batches]
    all_counts.append(count_shard([batch for batch, _ in sample], linked_tables, skips, tag_inputs))
    all_counts[0].clusters = len(tagger.clusters)
    return model, _build_manifest(arguments, context, progress, sum_counts(all_counts))


def _build_manifest(
    arguments: RunArguments, context: LocalContext, progress: Progress, counts: Counts, parts: Sequence[Part] = ()
) -> Manifest:
    return Manifest(
        version=__version__,
        inputs=arguments.model_manifest.inputs,
        settings=arguments.settings,
        device=str(context.get_inference_context().device),
        workers=context.pool.worker_count,
        counts=counts,
        parts=list(parts),
        seconds=progress.get_stage_seconds(),
        limited_by=progress.describe_bottleneck(),
    )
