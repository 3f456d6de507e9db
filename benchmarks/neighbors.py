"""The approximate neighbor graph on a GPU, compared with chunked `mm` and `topk` in torch."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.nn import functional

from benchmarks.harness import Timing, check_result, measure_peak_megabytes, measure_seconds
from benchmarks.records import PROJECT_NAME, BenchmarkRow
from benchmarks.setup import BenchmarkSetup
from gpulinks_kernels.neighbours import find_approximate_neighbors

_COLUMN_COUNT, _NEIGHBOR_COUNT = 128, 64
_PEER_QUERY_COUNT = 1 << 15
_MAX_CHUNK_SCORES = 1 << 30


def make_descriptors(point_count: int, device: str) -> torch.Tensor:
    """Return float16 unit vectors [point_count, 128] in overlapping clusters of about 200."""
    generator = torch.Generator(device).manual_seed(0)
    centers = torch.randn((point_count // 200, _COLUMN_COUNT), generator=generator, device=device)
    points = centers[torch.randint(len(centers), (point_count,), generator=generator, device=device)]
    return functional.normalize(points + torch.randn(points.shape, generator=generator, device=device)).half()


def _search_with_torch(points: torch.Tensor, query_count: int) -> torch.Tensor:
    indexes, chunk_rows = [], min(query_count, _MAX_CHUNK_SCORES // len(points))
    for index, chunk in enumerate(points[:query_count].split(chunk_rows)):
        products = chunk @ points.T
        products.diagonal(index * chunk_rows).fill_(-torch.inf)
        indexes.append(products.topk(_NEIGHBOR_COUNT).indices)
    return torch.cat(indexes)


def benchmark_graph(setup: BenchmarkSetup) -> Iterator[BenchmarkRow]:
    """Time the whole graph. The peers, whose time is proportional to the queries, answer only the first of them."""
    if not setup.is_cuda and not setup.is_quick:
        return
    point_count, query_count = (5000, 100) if setup.is_quick else (1_000_000, _PEER_QUERY_COUNT)
    points = make_descriptors(point_count, setup.device)
    exact_search = partial(_search_with_torch, points.float(), query_count)
    workloads = {
        PROJECT_NAME: lambda: find_approximate_neighbors(points, _NEIGHBOR_COUNT).indexes,
        f"chunked torch, float32, {query_count:,} queries": exact_search,
    }
    if setup.is_cuda:
        workloads[f"chunked torch, float16, {query_count:,} queries"] = partial(_search_with_torch, points, query_count)
    expected = exact_search()
    for name, workload in workloads.items():
        actual = workload()
        recall = float((actual[:query_count, :, None] == expected[:, None]).any(1).float().mean())
        check_result(recall >= 0.98 or name != PROJECT_NAME, f"{name} has a recall of {recall:.4f}")
        timing = Timing.from_samples([measure_seconds(workload) for _ in range(setup.rounds)])
        figures = {"recall": recall}
        figures |= setup.compute_flops_utilization(2 * len(actual) * points.numel(), timing.median)
        case = setup.format_case(f"{point_count:,} x {_COLUMN_COUNT}, k={_NEIGHBOR_COUNT}")
        memory = measure_peak_megabytes(workload, setup.device)
        yield BenchmarkRow(case, name, timing, len(actual), "queries", memory, figures)
