"""Affinity propagation: dense compared with scikit-learn, one dense step, and sparse graphs of increasing size."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.harness import (
    Timing,
    Workload,
    check_result,
    is_installed,
    measure_peak_megabytes,
    measure_seconds,
    time_interleaved,
)
from benchmarks.records import PROJECT_NAME, BenchmarkRow
from benchmarks.setup import BenchmarkSetup
from gpulinks_kernels.affinity import affinity_propagation, neighbour_graph
from gpulinks_kernels.affinity.cpu_dense import DenseMessages
from gpulinks_kernels.affinity.dense import DenseGraph
from gpulinks_kernels.backends import load_backend

NEIGHBOR_COUNT = 32


def make_region_similarity(setup: BenchmarkSetup, point_count: int) -> torch.Tensor:
    """Return negative squared distances between distinct photograph regions, float32 [point_count, point_count]."""
    points = setup.compute_regions(20 * point_count).unique(dim=0)
    points = points[torch.randperm(len(points), generator=torch.Generator().manual_seed(0))[:point_count]]
    return torch.cdist(points, points).square_().neg_()


def _compute_adjusted_rand_index(labels: torch.Tensor, other_labels: torch.Tensor) -> float:
    """Return the adjusted Rand index without scikit-learn, which may not be installed."""

    def count_pairs(values: torch.Tensor) -> float:
        counts = values.unique(return_counts=True)[1]
        return float((counts * (counts - 1)).sum())

    joint_pairs = count_pairs(labels * len(labels) + other_labels)
    label_pairs = count_pairs(labels)
    other_pairs = count_pairs(other_labels)
    expected_pairs = label_pairs * other_pairs / (len(labels) * (len(labels) - 1))
    return (joint_pairs - expected_pairs) / ((label_pairs + other_pairs) / 2 - expected_pairs)


def _fit_scikit_learn(similarity: torch.Tensor) -> torch.Tensor:
    """Run on float32, which is faster and uses less memory than scikit-learn's usual float64."""
    from sklearn.cluster import affinity_propagation as propagate

    return torch.from_numpy(propagate(similarity.numpy(), damping=0.7, random_state=0)[1])


def _fit_gpulinks(similarity: torch.Tensor) -> torch.Tensor:
    return affinity_propagation(similarity).labels


def benchmark_dense(setup: BenchmarkSetup) -> Iterator[BenchmarkRow]:
    for point_count in (100,) if setup.is_quick else (300, 3000):
        similarity = make_region_similarity(setup, point_count)
        workloads = {PROJECT_NAME: partial(_fit_gpulinks, similarity)}
        if is_installed("sklearn") and not setup.is_cuda:
            workloads["scikit-learn"] = partial(_fit_scikit_learn, similarity)
        labels = _fit_gpulinks(similarity)
        agreement = {name: _compute_adjusted_rand_index(labels, workload()) for name, workload in workloads.items()}
        check_result(min(agreement.values()) >= 0.98, f"the labels disagree: {agreement}")
        for name, timing in time_interleaved(workloads, setup.rounds).items():
            memory = measure_peak_megabytes(workloads[name], setup.device)
            figures = {"adjusted Rand index": agreement[name]}
            yield BenchmarkRow(
                setup.format_case(f"n={point_count:,}"), name, timing, point_count, "points", memory, figures
            )


def make_affinity_step(similarity: torch.Tensor, backend: str = "auto") -> Workload:
    """Return a step over all edges, because the work of the CPU's pruned step is not constant."""
    self_scores, bound = similarity[:64].median().expand(len(similarity)).contiguous(), -2 * float(similarity.min())
    edges = DenseGraph(similarity).get_edges()
    if similarity.is_cpu and backend == "auto":
        return partial(DenseMessages(edges, 0.7).update_messages, self_scores / 8, self_scores)
    return partial(
        load_backend("affinity", similarity.device, backend).create_messages(edges, 0.7, bound).update_messages,
        self_scores / 8,
        self_scores,
    )


def benchmark_step(setup: BenchmarkSetup) -> Iterator[BenchmarkRow]:
    point_count = 100 if setup.is_quick else 20_000 if setup.is_cuda else 3000
    similarity = make_region_similarity(setup, point_count)
    workloads = {
        PROJECT_NAME: make_affinity_step(similarity),
        "torch definition": make_affinity_step(similarity, "torch"),
    }
    torch.testing.assert_close(*(workload() for workload in workloads.values()), rtol=1e-3, atol=1e-2)
    for name, timing in time_interleaved(workloads, setup.rounds).items():
        # Three matrices read and two written; the CPU kernel stores no responsibilities.
        figures = setup.compute_bandwidth_utilization((5 if setup.is_cuda else 3) * similarity.nbytes, timing.median)
        yield BenchmarkRow(
            setup.format_case(f"n={point_count:,}"), name, timing, point_count**2, "edges", None, figures
        )


def _find_neighbors(similarity: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    values, indexes = similarity.clone().fill_diagonal_(-torch.inf).topk(NEIGHBOR_COUNT)
    return indexes, values


def make_shuffled_graph(similarity: torch.Tensor, point_count: int) -> torch.Tensor:
    """Return perturbed copies of one real graph as float32 CSR, with points shuffled to remove memory locality."""
    indexes, values = _find_neighbors(similarity)
    generator = torch.Generator(values.device).manual_seed(0)
    permutations = torch.randperm(point_count, generator=generator, device=values.device).view(-1, len(values))
    neighbors = indexes.new_empty((point_count, NEIGHBOR_COUNT), dtype=torch.int32)
    similarities = values.new_empty(point_count, NEIGHBOR_COUNT)
    for points in permutations:
        neighbors[points] = points[indexes].int()
        similarities[points] = values * (1 + torch.rand(values.shape, generator=generator, device=values.device) / 10)
    return neighbour_graph(neighbors, similarities)


def benchmark_sparse(setup: BenchmarkSetup) -> Iterator[BenchmarkRow]:
    similarity = make_region_similarity(setup, 100 if setup.is_quick else 5000)
    indexes, values = _find_neighbors(similarity)
    for name, preference in (("median edge", values.median()), ("median of all pairs", similarity.median())):
        sparse = partial(affinity_propagation, neighbour_graph(indexes, values), preference=preference)
        result, dense = sparse(), affinity_propagation(similarity, preference=preference)
        figures = {"clusters": len(result.exemplars), "dense clusters": len(dense.exemplars)}
        figures["adjusted Rand index with dense"] = _compute_adjusted_rand_index(result.labels, dense.labels)
        case = setup.format_case(f"n={len(values):,}, preference: {name}")
        timing = Timing.from_samples([measure_seconds(sparse)])
        yield BenchmarkRow(
            case, PROJECT_NAME, timing, values.numel() * result.iterations, "edge updates", None, figures
        )
    for point_count in (1000,) if setup.is_quick else (10_000, 100_000, 1_000_000):
        yield _benchmark_sparse_graph(setup, make_shuffled_graph(similarity, point_count))


def _benchmark_sparse_graph(setup: BenchmarkSetup, graph: torch.Tensor) -> BenchmarkRow:
    results, seconds, point_count = [], [], len(graph)

    def run_timed() -> None:
        seconds.append(measure_seconds(lambda: results.append(affinity_propagation(graph))))

    memory = (
        measure_peak_megabytes(run_timed, setup.device) + (graph.values().nbytes + graph.col_indices().nbytes) / 1e6
    )
    result, neighbors = results[0], graph.col_indices().view(point_count, NEIGHBOR_COUNT)
    assigned = result.exemplars[result.labels]
    is_reachable = (neighbors == assigned[:, None]).any(1) | (
        assigned == torch.arange(point_count, device=assigned.device)
    )
    check_result(is_reachable.float().mean() > 0.999, "points have exemplars that are not their neighbours")
    figures = {"clusters": len(result.exemplars), "iterations": result.iterations}
    updates = point_count * NEIGHBOR_COUNT * result.iterations
    return BenchmarkRow(
        setup.format_case(f"n={point_count:,}"),
        PROJECT_NAME,
        Timing.from_samples(seconds),
        updates,
        "edge updates",
        memory,
        figures,
    )
