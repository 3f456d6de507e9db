"""The cost of one worker and of one device server, measured inside them."""

import tempfile
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
from upath import UPath

from gpulinks.executors.base import Task, TaskResult
from gpulinks.executors.channel import Channel, create_socket_pair
from gpulinks.executors.context import RunContext
from gpulinks.executors.device_client import DeviceClient
from gpulinks.executors.device_server import DeviceServer
from gpulinks.executors.local import LocalContext, LocalExecutor
from gpulinks.io.shards import ShardJob
from gpulinks.model.batches import IMAGE_SHAPE
from gpulinks.model.pixel_backend import InferenceContext
from gpulinks.model.pixel_model import PixelModel
from gpulinks.model.pixel_requests import PixelRequest, allocate_arrays
from gpulinks.model.serialization import Plugins, read_model, resolve_settings, write_model
from gpulinks.output_directory import OutputLayout
from gpulinks.pipeline.extract import ExtractStage, PendingShard
from gpulinks.pipeline.preload import warm_up_worker
from gpulinks.planning.planner import create_plan


@dataclass(frozen=True)
class WorkerCost:
    image_count: int
    cpu_seconds: float
    private_megabytes: float
    timer_seconds: dict[str, float]


class MeasuredExtractStage(ExtractStage):
    def run_task(self, task: Task[PendingShard], context: RunContext) -> TaskResult:
        start = time.process_time()
        result = super().run_task(task, context)
        cpu_seconds, megabytes = time.process_time() - start, psutil.Process().memory_full_info().uss / 1e6
        return replace(result, value=WorkerCost(result.image_count, cpu_seconds, megabytes, result.seconds))


def measure_worker(corpus: Path, model_directory: Path, device: str, use_server: bool, shard_count: int) -> WorkerCost:
    """Extract `shard_count` shards of `corpus` in one worker, after one that warms it up unless there is no other."""
    model = read_model(model_directory)
    settings = resolve_settings(model.manifest, None, {"run.device_server": use_server})
    with tempfile.TemporaryDirectory() as directory, LocalContext(settings, device, Plugins(), 1) as context:
        context.preload_workers(partial(warm_up_worker, settings))
        layout = OutputLayout(UPath(directory))
        write_model(layout.fitted_model, model)
        shards = create_plan([corpus], layout.scan_cache).shards[: shard_count + 1]
        tasks: list[Task[PendingShard]] = [Task(ShardJob(*pair)) for pair in enumerate(shards)]
        results = LocalExecutor(context).run_tasks(MeasuredExtractStage(layout), tasks)
        costs = [result.value for result in results if isinstance(result.value, WorkerCost)]
    costs = costs[1:] or costs
    return WorkerCost(
        sum(cost.image_count for cost in costs),
        sum(cost.cpu_seconds for cost in costs),
        max(cost.private_megabytes for cost in costs),
        {name: sum(cost.timer_seconds.get(name, 0) for cost in costs) for name in costs[0].timer_seconds},
    )


def measure_server(model_directory: Path, device: str, batch_count: int) -> tuple[int, float, float]:
    """Return the image count, the server's CPU seconds without its kernels, and the elapsed seconds, for one client.

    On CUDA the kernels take no host time. On the CPU they are replaced with constant outputs.
    """
    context = InferenceContext(resolve_settings(read_model(model_directory).manifest, None, None), device, Plugins())
    server, (client_end, server_end) = DeviceServer(lambda: context, use_graphs=True), create_socket_pair()
    thread_count, channel = torch.get_num_threads(), Channel(client_end)
    server.accept_connection(server_end)
    client = DeviceClient(channel, UPath(model_directory), lambda: None)
    model, size = server.model, context.batch_size
    assert isinstance(model, PixelModel)
    if context.device.type == "cpu":
        outputs = {name: torch.from_numpy(array) for name, array in allocate_arrays(model.output_specs, size).items()}
        vars(model)["_compute_tensors"] = lambda *_: outputs
    pixels = np.random.default_rng(0).integers(0, 256, (size, *IMAGE_SHAPE), np.uint8)
    request = PixelRequest({"pixels": pixels}, [None] * size, [None] * size)
    for _ in range(3):
        client.submit_request(request)()
    start, cpu_start = time.perf_counter(), time.process_time() - time.thread_time()
    for get_outputs in [client.submit_request(request) for _ in range(batch_count)]:
        get_outputs()
    cpu_seconds, seconds = time.process_time() - time.thread_time() - cpu_start, time.perf_counter() - start
    channel.close()
    torch.set_num_threads(thread_count)
    return size * batch_count, cpu_seconds, seconds
