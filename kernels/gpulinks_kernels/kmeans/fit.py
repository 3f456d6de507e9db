"""k-means: k-means++ on a sample, then Lloyd steps on samples of increasing size and finally on all points."""

from dataclasses import dataclass

import torch

from gpulinks_kernels.backends import Backend, load_backend
from gpulinks_kernels.checks import check_count, check_finite, check_matrix, describe_value
from gpulinks_kernels.errors import TensorError
from gpulinks_kernels.kmeans.lloyd import LloydSolver
from gpulinks_kernels.kmeans.nearest import check_inertia
from gpulinks_kernels.kmeans.precision import Float32Transform
from gpulinks_kernels.kmeans.starts import extend_centroids, sample_indexes

_INIT_POINTS_PER_CENTROID = 12
_MIN_INIT_POINTS = 4096
_SAMPLE_GROWTH = 3
# Iteration stops when a step reduces the inertia by less than this fraction. The tolerance is proportionally lower
# where N x k x D is below _FULL_TOLERANCE_COST, or ten times that for points of few dimensions, which converge slowly.
_TOLERANCE = 0.012
_FULL_TOLERANCE_COST = 1e8
_MAX_LOW_DIMENSIONS = 32


@dataclass(frozen=True)
class KMeansResult:
    centroids: torch.Tensor
    """float32 [k, D] (float64 for float64 points). It has fewer rows if there are fewer than k distinct points."""
    labels: torch.Tensor
    """int64 [N]: each point's nearest centroid."""
    inertia: float
    """The sum of the squared distances from the points to their centroids."""
    iterations: int
    """The number of Lloyd steps on the full data."""


@torch.no_grad()
def kmeans(
    points: torch.Tensor,
    k: int,
    seed: int = 0,
    *,
    weights: torch.Tensor | None = None,
    start: torch.Tensor | None = None,
    max_iterations: int | None = None,
    tolerance: float | None = None,
    backend: Backend = "auto",
) -> KMeansResult:
    """Cluster real `points` [N, D] on their device, in float32. The result is deterministic for a `seed` and device.

    `weights` [N] are sample weights. `start` [k, D] replaces the k-means++ initialization. Iteration stops after
    `max_iterations` (default 300), or when a step reduces the inertia by less than the fraction `tolerance`. Its
    default is 1.2% for large problems and proportionally less for small ones. At 0, iteration continues until the
    labels are stable.
    """
    max_iterations = 300 if max_iterations is None else max_iterations
    _check_arguments(points, k, weights, start, max_iterations)
    if not len(points):
        return KMeansResult(points.float(), points.new_empty(0, dtype=torch.int64), 0.0, 0)
    if tolerance is None:
        full_cost = _FULL_TOLERANCE_COST * (10 if points.shape[1] <= _MAX_LOW_DIMENSIONS else 1)
        tolerance = _TOLERANCE * min(1, points.numel() * k / full_cost)
    transform = Float32Transform.fit(points, points)
    data = transform.convert_rows(points)
    weights = None if weights is None else weights.detach().to(data).contiguous()
    with torch.autocast(points.device.type, enabled=False):
        solver = LloydSolver(load_backend("kmeans", points.device, backend), max_iterations, tolerance)
        if start is None:
            generator = torch.Generator(points.device).manual_seed(int(seed))
            centroids = _initialize_centroids(solver, data, weights, int(k), generator)
        else:
            centroids = transform.convert_rows(start.to(points.device))
        centroids, iterations = solver.refine_centroids(data, centroids, weights)
        labels, distances = solver.backend_module.assign_clusters(data, centroids)
    inertia = check_inertia(float((distances if weights is None else distances * weights).sum()), data)
    return KMeansResult(
        transform.restore_rows(centroids), labels, inertia / transform.scale / transform.scale, iterations
    )


def _check_arguments(
    points: torch.Tensor, k: int, weights: torch.Tensor | None, start: torch.Tensor | None, max_iterations: int
) -> None:
    check_matrix(points, "points", "[N, D]")
    check_count(k, "k")
    check_count(max_iterations, "max_iterations")
    if not points.shape[1]:
        raise TensorError(f"points must have at least one column, got {describe_value(points)}")
    if weights is not None:
        check_finite(weights, "weights")
        if weights.shape != points.shape[:1] or bool((weights < 0).any()) or not weights.any():
            raise TensorError(f"weights must have shape [{len(points)}] and be non-negative and not all zero")
    if start is not None:
        check_finite(start, "start")
        if start.shape != (k, points.shape[1]):
            raise TensorError(f"start must have shape [{k}, {points.shape[1]}], got {describe_value(start)}")


def _initialize_centroids(
    solver: LloydSolver, points: torch.Tensor, weights: torch.Tensor | None, k: int, generator: torch.Generator
) -> torch.Tensor:
    """Return nearly converged centroids, fitted on samples at a fraction of the cost of steps on all `points`."""
    min_sample_size = max(_MIN_INIT_POINTS, _INIT_POINTS_PER_CENTROID * k)
    sizes = [len(points)]
    while sizes[0] // _SAMPLE_GROWTH >= min_sample_size:
        sizes.insert(0, sizes[0] // _SAMPLE_GROWTH)
    sizes.pop()
    if weights is None:
        order = torch.randperm(len(points), generator=generator, device=points.device)
    else:
        order = sample_indexes(weights, max([min_sample_size, *sizes]), generator)
    sample = points.index_select(0, order[: max([min_sample_size, *sizes])])
    centroids = extend_centroids(solver.backend_module, sample[:min_sample_size], sample[:1], k, generator)
    if len(centroids) < k:
        return extend_centroids(
            solver.backend_module, points if weights is None else points[weights > 0], centroids, k, generator
        )
    for size in sizes:
        centroids = solver.refine_centroids(sample[:size], centroids)[0]
    return centroids
