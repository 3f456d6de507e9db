"""The tag stage: appends clusters and tags to each shard's linked rows, then writes `images/` and `model/`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from gpulinks.executors.base import CheckpointView, Stage, Task, TaskResult
from gpulinks.executors.context import RunContext
from gpulinks.executors.timing import TimingAccumulator
from gpulinks.model.batches import append_tag_columns
from gpulinks.model.clip_rows import rerank_tags
from gpulinks.model.extractor import Extractor
from gpulinks.model.model import serialize_components
from gpulinks.model.serialization import ModelManifest, write_model
from gpulinks.output_directory import OutputLayout, get_part_name
from gpulinks.pipeline.checkpoint import list_shard_ids
from gpulinks.pipeline.cluster import CLUSTERING_KEY, get_clustering, list_clustered_shard_ids, release_clustering
from gpulinks.pipeline.extract import remove_partial_files
from gpulinks.schemas import IMAGES
from gpulinks.storage import make_directory, move_file, read_ipc_table, remove_tree, write_table
from gpulinks.tagging.pixel_tags import PixelTagger


@dataclass(frozen=True, slots=True)
class TagJob:
    shard_id: int
    shard_index: int | None
    """The index among the clustered shards; None for a shard without images."""


@dataclass(frozen=True)
class TagStage(Stage[TagJob]):
    name: ClassVar[str] = "tag"
    description: ClassVar[str] = "tagging"
    is_sharded: ClassVar[bool] = True

    layout: OutputLayout
    model_manifest: ModelManifest

    def list_tasks(self, checkpoint: CheckpointView) -> list[Task[TagJob]]:
        shard_indexes = {shard_id: index for index, shard_id in enumerate(list_clustered_shard_ids(checkpoint))}
        tagged_ids = list_shard_ids(self.layout.tagged) | list_shard_ids(self.layout.images)
        pending_ids = sorted(checkpoint.get_image_counts().keys() - tagged_ids)
        return [
            Task(TagJob(shard_id, shard_indexes.get(shard_id)), description=f"shard {shard_id}")
            for shard_id in pending_ids
        ]

    def load_shared_state(self, context: RunContext) -> dict[str, Any]:
        return {CLUSTERING_KEY: get_clustering(self.layout, context)}

    def run_task(self, task: Task[TagJob], context: RunContext) -> TaskResult:
        layout, job, rows = self.layout, task.payload, IMAGES.empty_table()
        if job.shard_index is not None:
            tag_inputs = read_ipc_table(layout.get_tag_inputs_path(job.shard_id))
            clustering = get_clustering(layout, context)
            with context.measure_tensor_work(TimingAccumulator(), "tagging"):
                clusters, tags = clustering.tag_shard(job.shard_index, tag_inputs)
            groups = clustering.get_duplicate_groups(job.shard_index)
            linked_rows = read_ipc_table(layout.get_linked_path(job.shard_id))
            if context.settings.vision.clip != "off":
                tagger = context.get_cached("pixel tagger", lambda: PixelTagger.load(layout.fitted_model))
                with context.measure_tensor_work(TimingAccumulator(), "tagging"):
                    backend = context.get_pixel_backend(layout.fitted_model)
                    tags = rerank_tags(tagger, tags, tag_inputs, linked_rows, backend, context.settings)
            rows = append_tag_columns(linked_rows, clusters, tags, groups)
        write_table(layout.tagged / get_part_name(job.shard_id), rows)
        return TaskResult(job.shard_id, len(rows))

    def commit_outputs(self, context: RunContext) -> None:
        layout = self.layout
        remove_partial_files(layout.tagged)
        if layout.tagged != layout.images:
            make_directory(layout.images)
            for part_name in map(get_part_name, list_shard_ids(layout.tagged)):
                move_file(layout.tagged / part_name, layout.images / part_name)
            remove_tree(layout.tagged)
        extractor = Extractor.load(layout.fitted_model, context.get_inference_context())
        tagger = get_clustering(layout, context).tagger
        write_model(layout.model, serialize_components(self.model_manifest, [extractor, tagger]))
        release_clustering(context)
