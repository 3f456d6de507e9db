"""The cluster stage: clusters the images of all shards and fits the tagger."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from gpulinks.executors.base import CheckpointView, Stage, Task, TaskResult
from gpulinks.executors.context import RunContext
from gpulinks.output_directory import OutputLayout
from gpulinks.storage import read_ipc_table, write_bytes
from gpulinks.tagging.clustering import Clustering, cluster_corpus

CLUSTERING_KEY = "clustering"


@dataclass(frozen=True, slots=True)
class ClusterSummary:
    cluster_count: int


@dataclass(frozen=True)
class ClusterStage(Stage[list[int]]):
    """The payload is the IDs of the shards to cluster, and the result's `value` is a `ClusterSummary`."""

    name: ClassVar[str] = "cluster"
    description: ClassVar[str] = "clustering"

    layout: OutputLayout

    def list_tasks(self, checkpoint: CheckpointView) -> list[Task[list[int]]]:
        return [Task(list_clustered_shard_ids(checkpoint))]

    def run_task(self, task: Task[list[int]], context: RunContext) -> TaskResult:
        """If an earlier attempt stored the clustering, only load it."""
        layout, inference = self.layout, context.get_inference_context()
        with inference.acquire_device():
            if layout.clustering_marker.exists():
                clustering = get_clustering(layout, context)
            else:
                tag_inputs = _LazyTables(layout, task.payload)
                clustering = cluster_corpus(tag_inputs, context.settings, inference.device, context.map_items)
                clustering.save(layout.clustering)
                write_bytes(layout.clustering_marker, b"")
                context.cache[CLUSTERING_KEY] = clustering
        return TaskResult(value=ClusterSummary(len(clustering.tagger.clusters)))


def list_clustered_shard_ids(checkpoint: CheckpointView) -> list[int]:
    """Return the IDs of the shards that have images, in the order of the clustering's rows."""
    return sorted(shard_id for shard_id, image_count in checkpoint.get_image_counts().items() if image_count)


def get_clustering(layout: OutputLayout, context: RunContext) -> Clustering:
    """Return the stored clustering, which is loaded once per context."""
    return context.get_cached(
        CLUSTERING_KEY,
        lambda: Clustering.load(layout.clustering, context.settings, context.get_inference_context().device),
    )


def release_clustering(context: RunContext) -> None:
    context.cache.pop(CLUSTERING_KEY, None)


class _LazyTables(Sequence[Any]):
    """The tag inputs of `shard_ids`, which are read on each access and not cached."""

    def __init__(self, layout: OutputLayout, shard_ids: list[int]) -> None:
        self._layout, self._shard_ids = layout, shard_ids

    def __len__(self) -> int:
        return len(self._shard_ids)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _LazyTables(self._layout, self._shard_ids[index])
        return read_ipc_table(self._layout.get_tag_inputs_path(self._shard_ids[index]))
