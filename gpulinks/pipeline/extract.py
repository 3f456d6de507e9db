"""The extract stage: loads each shard, links its images, and writes its pages, linked rows and tag inputs.

It imports torch only for linking, so that a worker without torch can finish a shard that the main process has linked.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import pyarrow as pa
from upath import UPath

from gpulinks.errors import Skip, UnusableError
from gpulinks.executors.base import CheckpointView, Stage, Task, TaskResult
from gpulinks.executors.context import RunContext
from gpulinks.executors.recovery import WorkerFailure, hash_key
from gpulinks.executors.shard_loader import CachedShard, LoadSummary, ShardLoader, describe_shard
from gpulinks.io.shards import ShardJob
from gpulinks.model.batches import Batch, ExtractedBatch, build_skip_table
from gpulinks.model.pixel_requests import Arrays, PixelRequest
from gpulinks.output_directory import OutputLayout, get_part_name
from gpulinks.pipeline.checkpoint import CompletionRecord, ShardCounts
from gpulinks.pipeline.metrics import count_shard
from gpulinks.results.segments import write_terms
from gpulinks.schemas import PAGES
from gpulinks.storage import is_partial_file, list_directory, remove_file, write_ipc_table, write_table

if TYPE_CHECKING:
    from gpulinks.linking.linker import Linker

logger = logging.getLogger(__name__)

_PROBE_PARAGRAPH = "A heron stands in the river."


@dataclass(frozen=True, slots=True)
class LinkedShard:
    shard_id: int
    batches: list[Batch]
    extracted_batches: list[ExtractedBatch]
    """One per batch that has images."""
    summary: LoadSummary


PendingShard = ShardJob | CachedShard | LinkedShard


@dataclass(frozen=True)
class ExtractStage(Stage[PendingShard]):
    """The `value` of each result is the shard's `ShardCounts`."""

    name: ClassVar[str] = "extract"
    description: ClassVar[str] = "reading and linking"
    is_sharded: ClassVar[bool] = True
    reads_input: ClassVar[bool] = True

    layout: OutputLayout

    def list_tasks(self, checkpoint: CheckpointView) -> list[Task[PendingShard]]:
        return [
            Task(shard, is_local=True, description=describe_shard(shard.job.shard))
            if isinstance(shard, CachedShard)
            else Task(shard, description=describe_shard(shard.shard))
            for shard in checkpoint.take_pending_shards()
        ]

    def prepare_task(self, task: Task[PendingShard], context: RunContext) -> Task[PendingShard]:
        """Link a cached shard where its features are."""
        from gpulinks.model.pixel_model import PixelModel

        shard, extracted_batches = task.payload, []
        assert isinstance(shard, CachedShard)
        model = context.get_pixel_backend(self.layout.fitted_model)
        assert isinstance(model, PixelModel)
        for batch, features in zip(shard.batches, shard.features, strict=True):
            if features is None:
                continue
            with context.measure_tensor_work(shard.summary.timings, "image features"):
                needs_histograms = self._get_linker(context).needs_histograms(batch.link_inputs)
                if batch.pixels is None:
                    outputs = model.describe_features(features, needs_histograms)
                else:
                    outputs = model.submit_request(PixelRequest.from_batch(batch, needs_histograms))()
            extracted_batches.append(self._link_batch(batch, outputs, shard.summary, context))
        batches = [replace(batch, pixels=None, crops=None, encoded=[]) for batch in shard.batches]
        return replace(task, payload=LinkedShard(shard.job.shard_id, batches, extracted_batches, shard.summary))

    def run_task(self, task: Task[PendingShard], context: RunContext) -> TaskResult:
        shard = self._link_job(task.payload, context) if isinstance(task.payload, ShardJob) else task.payload
        assert isinstance(shard, LinkedShard)
        summary, tables = replace(shard.summary, skips=list(shard.summary.skips)), []
        with summary.timings.measure_time("text analysis"):
            for extracted in shard.extracted_batches:
                tag_inputs, skips, is_transient = build_tag_inputs(extracted, context)
                tables.append((extracted.linked_rows, tag_inputs))
                summary.skips += skips
                summary.has_transient_skips |= is_transient
        context.attempt.start_long_operation()
        if context.attempt.history.failed_documents:
            remove_file(self.layout.skipped / get_part_name(shard.shard_id))
        shard_counts = write_shard(self.layout, shard.shard_id, shard.batches, tables, summary)
        return TaskResult(shard.shard_id, shard_counts.counts.images, dict(summary.timings.seconds), shard_counts)

    def commit_outputs(self, context: RunContext) -> None:
        """Remove the files that killed workers were writing."""
        layout = self.layout
        for directory in (layout.pages, layout.skipped, layout.linked, layout.tag_inputs, layout.completion_records):
            remove_partial_files(directory)

    def _link_job(self, job: ShardJob, context: RunContext) -> LinkedShard:
        loader = context.create_shard_loader(job.shard)
        try:
            return self._link_batches(job.shard_id, loader, context)
        except UnusableError as error:
            # The device decoder rejected a corrupt file. The CPU decoder reports that file as a skip.
            if not loader.defer_jpeg:
                raise
            logger.info("retrying %s with the CPU decoder: %s", describe_shard(job.shard), str(error))
        loader = context.create_shard_loader(job.shard, allow_device_decoding=False)
        return self._link_batches(job.shard_id, loader, context)

    def _link_batches(self, shard_id: int, loader: ShardLoader, context: RunContext) -> LinkedShard:
        """A device server works on each batch while the next is loaded, and on the last while the first is linked."""
        batches, submitted, extracted_batches, summary = [], [], [], loader.summary
        for batch in loader:
            if len(batch):
                with context.measure_tensor_work(summary.timings, "image features"):
                    backend = context.get_pixel_backend(self.layout.fitted_model)
                    needs_histograms = self._get_linker(context).needs_histograms(batch.link_inputs)
                    submitted.append((batch, backend.submit_request(PixelRequest.from_batch(batch, needs_histograms))))
            batch.release_pixels()
            batches.append(batch)
        for batch, get_outputs in submitted:
            with summary.timings.measure_time("image features"):
                outputs = get_outputs()
            extracted_batches.append(self._link_batch(batch, outputs, summary, context))
        return LinkedShard(shard_id, batches, extracted_batches, summary)

    def _link_batch(self, batch: Batch, outputs: Arrays, summary: LoadSummary, context: RunContext) -> ExtractedBatch:
        from gpulinks.model.extractor import link_batch

        with context.measure_tensor_work(summary.timings, "linking"):
            backend = context.get_pixel_backend(self.layout.fitted_model)
            return link_batch(self._get_linker(context), batch, outputs, context.settings, backend)

    def _get_linker(self, context: RunContext) -> "Linker":
        """On the CPU for every device: linking is many small operations, which would each be a kernel launch."""
        import torch

        from gpulinks.linking.linker import Linker

        return context.get_cached(
            "linker", lambda: Linker.load(self.layout.fitted_model, context.settings, torch.device("cpu"))
        )


def build_tag_inputs(extracted: ExtractedBatch, context: RunContext) -> tuple[pa.Table, list[Skip], bool]:
    """Return the tag inputs of `extracted`, without the paragraphs on which workers fail, and a skip for each image.

    An image whose paragraph is excluded keeps its link, and is tagged without that paragraph. The third value is
    whether any of these failures is transient.
    """
    task, attempt, skips = extracted.tag_input_task, context.attempt, []
    failures: dict[str, WorkerFailure] = {}
    if attempt.history.isolate_failures:
        rows = extracted.linked_rows.select(["source", "page", "image", "paragraph"]).to_pylist()
        paragraphs = dict.fromkeys(row["paragraph"] for row in rows if row["paragraph"] is not None)
        # The probe makes a new worker load its lexicon. If it fails too, no paragraph is the cause.
        attempt.start_long_operation()
        task.replace_paragraphs(dict.fromkeys(paragraphs, _PROBE_PARAGRAPH))()
        for paragraph in paragraphs:
            if failure := attempt.history.excluded_documents.get(paragraph_hash := hash_key(paragraph)):
                failures[paragraph] = failure
            else:
                attempt.start_operation(paragraph_hash)
                task.replace_paragraphs({paragraph: paragraph})()
        task = task.replace_paragraphs({paragraph: paragraph for paragraph in paragraphs if paragraph not in failures})
        prefix = "tagged without its paragraph"
        skips = [
            Skip(row["source"], row["page"], row["image"], cause.reason, f"{prefix}: {cause.detail}")
            for row in rows
            if (cause := failures.get(row["paragraph"]))
        ]
    attempt.start_long_operation()
    return task(), skips, any(failure.is_transient for failure in failures.values())


def remove_partial_files(directory: UPath) -> None:
    for name in filter(is_partial_file, list_directory(directory)):
        remove_file(directory / name)


def write_shard(
    layout: OutputLayout,
    shard_id: int,
    batches: Sequence[Batch],
    tables: Sequence[tuple[pa.Table, pa.Table]],
    summary: LoadSummary,
) -> ShardCounts:
    """`tables` has the linked rows and the tag inputs of each batch that has images."""
    linked_tables, tag_input_tables = [table for table, _ in tables], [table for _, table in tables]
    part_name = get_part_name(shard_id)
    with summary.timings.measure_time("writing"):
        pages = pa.concat_tables([PAGES.empty_table(), *(batch.pages for batch in batches)])
        write_table(layout.pages / part_name, pages)
        write_terms(layout.output_directory, part_name.removesuffix(".parquet"), [batch.terms for batch in batches])
        if tables:
            write_ipc_table(layout.get_linked_path(shard_id), pa.concat_tables(linked_tables))
            write_ipc_table(layout.get_tag_inputs_path(shard_id), pa.concat_tables(tag_input_tables))
        if summary.skips:
            write_table(layout.skipped / part_name, build_skip_table(summary.skips))
        counts = count_shard(batches, linked_tables, summary.skips, tag_input_tables)
        shard_counts = ShardCounts(counts=counts, page_row_count=len(pages))
        if summary.has_transient_skips:
            logger.warning(
                "shard %d has skips that a lack of memory may have caused: repeat the run to retry", shard_id
            )
        CompletionRecord(
            shard_counts=shard_counts,
            dependencies=summary.dependencies,
            has_transient_skips=summary.has_transient_skips,
        ).write(layout.get_completion_record_path(shard_id))
    return shard_counts
