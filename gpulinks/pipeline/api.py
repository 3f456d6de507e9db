"""`gpulinks.run` and `gpulinks.fit`. Torch is imported only after the workers have started loading shards."""

import logging
import tempfile
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from upath import UPath

from gpulinks.executors.base import Executor
from gpulinks.executors.local import LocalExecutor
from gpulinks.io.image_decode import enable_compiled_resize
from gpulinks.model.serialization import Plugins, check_model_target, contains_model, write_model
from gpulinks.output_directory import Manifest, read_manifest, reserve_output_directory
from gpulinks.pipeline.arguments import Inputs, RunArguments
from gpulinks.pipeline.checkpoint import Checkpoint, open_output_directory
from gpulinks.pipeline.metrics import PLAN_PHASE, START_PHASE, Progress
from gpulinks.pipeline.preload import MAX_MAIN_PROCESS_IMAGES, warm_up_worker
from gpulinks.pipeline.sampler import FitSampler
from gpulinks.planning.planner import create_plan
from gpulinks.results import Results
from gpulinks.settings import Config, Overrides
from gpulinks.storage import Location

if TYPE_CHECKING:
    from torch import nn

    from gpulinks.devices import Device
    from gpulinks.model import Model
    from gpulinks.vision.faces import FaceDetector

logger = logging.getLogger(__name__)


def run(
    inputs: Inputs,
    out: Location,
    *,
    model: "Location | Model | None" = None,
    labels: Location | None = None,
    config: Config = None,
    set: Overrides = None,
    device: "Device" = None,
    workers: int | None = None,
    ray: bool | str | None = None,
    overwrite: bool = False,
    faces: "FaceDetector | None" = None,
    encoder: "nn.Module | None" = None,
    progress: bool = True,
) -> Results:
    """Link and tag the images of `inputs`, and write the results to the directory `out`.

    The arguments are the options of `gpulinks run`. `set` is a list of "KEY=VALUE" or a mapping, and `ray` is True or
    a cluster address. `faces` maps a list of uint8 [3, H, W] to their face counts, and `encoder` maps float
    [B, 3, 160, 160] in 0..1 to [B, E]; they override `vision.faces` and `vision.encoder`.

    Repeating the call resumes an interrupted run, and does nothing if the run has finished.
    """
    arguments = RunArguments(inputs, out, model, labels, config, set, device, workers, Plugins(faces, encoder))
    return run_pipeline(arguments, ray, overwrite, progress)[0]


def run_pipeline(
    arguments: RunArguments, ray: bool | str | None, overwrite: bool, show_progress: bool
) -> tuple[Results, bool]:
    """Return the results, and whether this call changed them."""
    output_directory, run_settings = arguments.output_directory, arguments.settings.run
    warm_up = partial(warm_up_worker, arguments.settings)
    reserve_output_directory(output_directory, "run", check_only=True)
    with ExitStack() as stack:
        progress = stack.enter_context(Progress(show_progress))
        published_layout = stack.enter_context(open_output_directory(output_directory))
        context = stack.enter_context(arguments.create_context())
        checkpoint = Checkpoint(published_layout, arguments.identity, overwrite)
        layout = checkpoint.layout
        local_executor = LocalExecutor(context)
        executor: Executor = local_executor
        with progress.measure_stage(*START_PHASE):
            context.check_optional_components()
            if ray:
                from gpulinks.executors.ray import RayExecutor

                address = ray if isinstance(ray, str) else None
                executor = stack.enter_context(
                    RayExecutor(local_executor, layout, address, arguments.worker_count, warm_up)
                )
        with progress.measure_stage(*PLAN_PHASE):
            plan = create_plan(
                arguments.inputs,
                layout.scan_cache,
                finished=checkpoint.load_provenances(),
                exclude=[output_directory],
                mapper=context.pool.map_in_workers,
                settings=arguments.settings.inputs,
            )
            if checkpoint.apply_plan(plan, arguments.create_jobs):
                logger.info("the results in %s are up to date", output_directory)
                return Results(output_directory, read_manifest(output_directory)), False
            if arguments.model is not None and not checkpoint.is_resumed:
                write_model(layout.fitted_model, arguments.model)
        pending_jobs = checkpoint.pending_jobs
        logger.info("%d of %d shards are pending", len(pending_jobs), len(checkpoint.jobs))
        pending_image_count = sum(job.shard.image_count for job in pending_jobs)
        sample_size = run_settings.fit_images
        if contains_model(layout.fitted_model):
            # There is no fit, but a few shards are linked sooner in this process than workers could import torch.
            sample_size = MAX_MAIN_PROCESS_IMAGES if pending_image_count <= MAX_MAIN_PROCESS_IMAGES and not ray else 0
        is_large = pending_image_count > sample_size and len(pending_jobs) > 1 and not ray
        if is_large:
            context.preload_workers(warm_up)
        if not context.pool.worker_count and pending_image_count > MAX_MAIN_PROCESS_IMAGES:
            enable_compiled_resize()
        sampler = FitSampler(context, pending_jobs, sample_size)
        with progress.measure_stage(*START_PHASE):
            context.get_inference_context()
            if is_large:
                context.start_device_servers()
            from gpulinks.pipeline.runner import PipelineRunner

        runner = PipelineRunner(arguments, context, executor, checkpoint, sampler, progress)
        return runner.run_stages(plan.image_count, None if ray else warm_up), True


def fit(
    inputs: Inputs,
    out: Location,
    *,
    labels: Location | None = None,
    config: Config = None,
    set: Overrides = None,
    device: "Device" = None,
    workers: int | None = None,
    faces: "FaceDetector | None" = None,
    encoder: "nn.Module | None" = None,
    progress: bool = True,
) -> "Model":
    """Fit a model on a sample of `inputs` and save it in the directory `out`. The arguments are those of `run`."""
    arguments = RunArguments(inputs, out, None, labels, config, set, device, workers, Plugins(faces, encoder))
    return fit_model(arguments, progress)[0]


def fit_model(arguments: RunArguments, show_progress: bool) -> tuple["Model", Manifest]:
    """Return the model, and a manifest with the sample's counts and the timings."""
    check_model_target(arguments.output_directory)
    with (
        Progress(show_progress) as progress,
        tempfile.TemporaryDirectory() as cache_directory,
        arguments.create_context() as context,
    ):
        with progress.measure_stage(*START_PHASE):
            context.check_optional_components()
        with progress.measure_stage(*PLAN_PHASE):
            plan = create_plan(
                arguments.inputs,
                UPath(cache_directory),
                exclude=[arguments.output_directory],
                mapper=context.pool.map_in_workers,
                settings=arguments.settings.inputs,
            )
        sampler = FitSampler(context, arguments.create_jobs(plan.shards), arguments.settings.run.fit_images)
        with progress.measure_stage(*START_PHASE):
            context.get_inference_context()
            from gpulinks.pipeline.runner import fit_in_memory

        return fit_in_memory(arguments, context, sampler, plan, progress)
