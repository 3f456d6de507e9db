"""Thread scaling of each CPU kernel, compared with that of a purely arithmetic load."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.harness import Workload, check_result, time_interleaved
from benchmarks.propagation import make_region_similarity, make_shuffled_graph
from benchmarks.records import PROJECT_NAME, BenchmarkRow
from benchmarks.setup import BenchmarkSetup, run_multiply_adds
from gpulinks_kernels.affinity import affinity_propagation
from gpulinks_kernels.gabor import region_features
from gpulinks_kernels.kmeans import kmeans

_SPARSE_STEPS = 40


def _call_with_threads(thread_count: int, workload: Workload) -> object:
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        return workload()
    finally:
        torch.set_num_threads(previous_count)


def _iter_cases(setup: BenchmarkSetup) -> Iterator[tuple[str, Workload, int]]:
    """Yield (case, workload, rounds). Short calls need many rounds to average out system noise."""
    image_count, point_count, k, dense_size, block_size, sparse_size = (
        (2, 2000, 20, 100, 100, 1000) if setup.is_quick else (64, 150_000, 500, 3000, 5000, 1_000_000)
    )
    yield "multiply-adds alone", partial(run_multiply_adds, 16), 15
    batch = setup.load_photos(image_count)
    yield f"region features, batch of {image_count}", partial(region_features, batch), 30
    samples = setup.compute_regions(point_count)
    yield f"k-means, {point_count:,} x 66, k={k}", lambda: kmeans(samples, k).centroids, 15
    similarity = make_region_similarity(setup, dense_size)
    yield f"dense affinity, n={dense_size:,}", lambda: affinity_propagation(similarity).labels, 15
    graph = make_shuffled_graph(make_region_similarity(setup, block_size), sparse_size)
    propagate = partial(affinity_propagation, graph, max_iterations=_SPARSE_STEPS)
    yield f"sparse affinity, n={sparse_size:,}, {_SPARSE_STEPS} steps", lambda: propagate().labels, 5


def benchmark_scaling(setup: BenchmarkSetup) -> Iterator[BenchmarkRow]:
    if setup.is_cuda or torch.get_num_threads() == 1:
        return
    for case, workload, rounds in _iter_cases(setup):
        workloads = {PROJECT_NAME: workload, "the same on one thread": partial(_call_with_threads, 1, workload)}
        parallel_result, serial_result = (torch.as_tensor(call()) for call in workloads.values())
        check_result(
            torch.equal(parallel_result, serial_result), f"{case}: the result depends on the number of threads"
        )
        for name, timing in time_interleaved(workloads, 1 if setup.is_quick else rounds).items():
            yield BenchmarkRow(setup.format_case(case), name, timing, 1, "calls")
