"""k-means compared with FAISS and scikit-learn; one Lloyd step compared with chunked torch and flash-kmeans."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn import functional

from benchmarks.harness import check_result, is_installed, measure_peak_megabytes, time_interleaved
from benchmarks.records import PROJECT_NAME, BenchmarkRow
from benchmarks.setup import BenchmarkSetup
from gpulinks_kernels.backends import load_backend
from gpulinks_kernels.kmeans import definition, kmeans
from gpulinks_kernels.kmeans.lloyd import LloydSolver

Clusters = tuple[torch.Tensor, torch.Tensor]


def _fit_gpulinks(points: torch.Tensor, k: int) -> Clusters:
    result = kmeans(points, k)
    return result.centroids, result.labels


def _fit_faiss(points: torch.Tensor, k: int) -> Clusters:
    """Use the FAISS defaults: 25 iterations on at most 256 points per centroid."""
    import faiss

    faiss.omp_set_num_threads(torch.get_num_threads())
    model = faiss.Kmeans(points.shape[1], k)
    model.train(points.numpy())
    return torch.from_numpy(model.centroids), torch.from_numpy(model.assign(points.numpy())[1])


def _fit_minibatch(points: torch.Tensor, k: int) -> Clusters:
    """Use scikit-learn's faster estimator; its `KMeans` is many times slower."""
    from sklearn.cluster import MiniBatchKMeans
    from threadpoolctl import threadpool_limits

    with threadpool_limits(torch.get_num_threads()):
        model = MiniBatchKMeans(k, batch_size=2048, random_state=0).fit(points.numpy())
    return torch.from_numpy(model.cluster_centers_), torch.from_numpy(model.labels_).long()


def _compute_inertia(points: torch.Tensor, clusters: Clusters) -> float:
    return float((points - clusters[0][clusters[1].long()]).square().sum(1).double().sum())


def benchmark_fit(setup: BenchmarkSetup) -> Iterator[BenchmarkRow]:
    sizes = [(2000, 20)] if setup.is_quick else [(10_000, 100), (150_000, 500)]
    for point_count, k in sizes + [(10_000_000, 500)] * (setup.is_cuda and not setup.is_quick):
        points = setup.compute_regions(point_count)
        peers = {"FAISS": ("faiss", _fit_faiss), "scikit-learn MiniBatchKMeans": ("sklearn", _fit_minibatch)}
        workloads = {PROJECT_NAME: partial(_fit_gpulinks, points, k)} | {
            name: partial(fit, points, k)
            for name, (module, fit) in peers.items()
            if is_installed(module) and not setup.is_cuda
        }
        inertias = {name: _compute_inertia(points, workload()) for name, workload in workloads.items()}
        check_result(
            inertias[PROJECT_NAME] <= 1.01 * inertias.get("FAISS", torch.inf),
            f"gpulinks inertia exceeds FAISS's by over 1%: {inertias}",
        )
        for name, timing in time_interleaved(workloads, setup.rounds).items():
            memory = measure_peak_megabytes(workloads[name], setup.device)
            figures = {"inertia / ours": inertias[name] / inertias[PROJECT_NAME]}
            yield BenchmarkRow(
                setup.format_case(f"{point_count:,} x 66, k={k}"), name, timing, point_count, "points", memory, figures
            )


def _make_lloyd_step(points: torch.Tensor, centroids: torch.Tensor) -> Callable[[], Clusters]:
    """Return one step. As for the peers, the float16 copy of `points` on a GPU is made beforehand."""
    solver = LloydSolver(load_backend("kmeans", points.device, "auto"), max_iterations=1, tolerance=0)
    label_points = solver.create_labeler(points, centroids, allow_half=True)

    def run_step() -> Clusters:
        labels = label_points(centroids)
        sums = solver.backend_module.sum_clusters(points, centroids, labels)
        return (centroids + sums.residuals / sums.weights.clamp_min(1)).float(), labels

    return run_step


def _run_torch_step(points: torch.Tensor, cast_points: torch.Tensor, centroids: torch.Tensor) -> Clusters:
    weights = centroids.to(cast_points.dtype)
    half_norms = weights.square().sum(1) / 2
    chunks = cast_points.split(1 << 18 if points.is_cuda else 1 << 11)
    labels = torch.cat([torch.addmm(half_norms, chunk, weights.T, alpha=-1).min(1).indices for chunk in chunks])
    sums = torch.zeros_like(centroids).index_add_(0, labels, points)
    return sums / torch.bincount(labels, minlength=len(centroids))[:, None].clamp_min(1), labels


def _run_flash_step(padded: torch.Tensor, norms: torch.Tensor, centroids: torch.Tensor) -> Clusters:
    """Run only the iteration: the padded float16 copy and its norms are precomputed."""
    from flash_kmeans.kmeans_triton_impl import _euclid_iter

    means, _, labels = _euclid_iter(padded, norms, functional.pad(centroids, (0, 62)).half()[None])
    return means[0, :, :66].float(), labels[0]


def benchmark_step(setup: BenchmarkSetup) -> Iterator[BenchmarkRow]:
    point_count, k = (2000, 20) if setup.is_quick else (10_000_000 if setup.is_cuda else 150_000, 500)
    points = setup.compute_regions(point_count)
    centroids = points[:: point_count // k][:k].contiguous()
    workloads = {
        PROJECT_NAME: _make_lloyd_step(points, centroids),
        "chunked torch": partial(_run_torch_step, points, points.half() if setup.is_cuda else points, centroids),
    }
    if setup.is_cuda and is_installed("flash_kmeans"):
        padded = functional.pad(points, (0, 62)).half()[None]
        workloads["flash-kmeans"] = partial(_run_flash_step, padded, padded.square().sum(2), centroids)
    initial_inertia = float(definition.assign_clusters(points, centroids)[1].double().sum())
    for name, workload in workloads.items():
        means, labels = workload()
        check_result(
            _compute_inertia(points, (centroids, labels)) < 1.01 * initial_inertia,
            f"{name} does not assign the nearest centroids",
        )
        check_result(_compute_inertia(points, (means, labels)) < initial_inertia, f"{name} does not lower the inertia")
    for name, timing in time_interleaved(workloads, setup.rounds).items():
        memory = measure_peak_megabytes(workloads[name], setup.device)
        figures = setup.compute_flops_utilization(2 * point_count * k * 66, timing.median)
        yield BenchmarkRow(
            setup.format_case(f"{point_count:,} x 66, k={k}"), name, timing, point_count, "points", memory, figures
        )
