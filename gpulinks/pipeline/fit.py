"""The fit stage: fits the visterms, the linker and the descriptor on a sample."""

import tempfile
from dataclasses import dataclass
from typing import ClassVar

from upath import UPath

from gpulinks.errors import InputError
from gpulinks.executors.base import CheckpointView, Stage, Task, TaskResult
from gpulinks.executors.context import RunContext
from gpulinks.linking.labels import Labels
from gpulinks.model.batches import Batch
from gpulinks.model.extractor import Extractor
from gpulinks.model.model import serialize_components
from gpulinks.model.pixel_backend import InferenceContext
from gpulinks.model.serialization import ModelManifest, contains_model, write_model
from gpulinks.output_directory import OutputLayout
from gpulinks.pipeline.arguments import RunArguments
from gpulinks.pipeline.extract import ExtractStage
from gpulinks.pipeline.metrics import Progress
from gpulinks.pipeline.sampler import FitSampler, list_batches_with_features
from gpulinks.planning.planner import create_plan
from gpulinks.vision.features import ImageFeatures

FitSample = list[tuple[Batch, ImageFeatures]]


@dataclass(frozen=True)
class FitStage(Stage[FitSample]):
    """Writes `layout.fitted_model`. It has no task if that model exists."""

    name: ClassVar[str] = "fit"
    description: ClassVar[str] = "fitting the model"

    layout: OutputLayout
    model_manifest: ModelManifest
    labels: Labels | None

    def list_tasks(self, checkpoint: CheckpointView) -> list[Task[FitSample]]:
        return [] if contains_model(self.layout.fitted_model) else [Task(checkpoint.get_fit_sample(), is_local=True)]

    def run_task(self, task: Task[FitSample], context: RunContext) -> TaskResult:
        extractor = Extractor.fit(context.get_inference_context(), task.payload, self.labels)
        write_model(self.layout.fitted_model, serialize_components(self.model_manifest, [extractor]))
        return TaskResult()


def extract_input_features(arguments: RunArguments, show_progress: bool = True) -> tuple[InferenceContext, FitSample]:
    """Load the whole input as a fit sample: the batches that have images, with their features, in input order.

    Nothing is written to `arguments.output_directory`.
    """
    with (
        Progress(show_progress) as progress,
        tempfile.TemporaryDirectory() as cache_directory,
        arguments.create_context() as context,
    ):
        context.check_optional_components()
        plan = create_plan(
            arguments.inputs,
            UPath(cache_directory),
            mapper=context.pool.map_in_workers,
            settings=arguments.settings.inputs,
        )
        sampler = FitSampler(context, arguments.create_jobs(plan.shards), None)
        inference = context.get_inference_context()
        with progress.measure_stage(ExtractStage.name, ExtractStage.description):
            sampler.collect_shards(progress, lambda shard: None)
        batches = list_batches_with_features(sorted(sampler.cached_shards, key=lambda shard: shard.job.shard_id))
    if not batches:
        raise InputError(f"no usable image was found in {', '.join(map(str, arguments.inputs))}")
    return inference, batches
