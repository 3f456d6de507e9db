"""Nearest-centroid assignment as a custom op."""

import math

import torch

from gpulinks_kernels.backends import Backend, load_backend
from gpulinks_kernels.checks import check_finite, check_matrix, describe_value
from gpulinks_kernels.errors import TensorError
from gpulinks_kernels.kmeans.precision import Float32Transform


def check_inertia(inertia: float, points: torch.Tensor) -> float:
    """Return `inertia`, a sum of squared distances of `points` [N, D]; raise `TensorError` if it is not finite.

    NaN or infinity in `points` propagates to the sum, which saves a validation pass over them.
    """
    if not math.isfinite(inertia):
        check_finite(points, "points")
        raise TensorError("squared distances overflow float32; rescale points")
    return inertia


def _assign_points(points: torch.Tensor, centroids: torch.Tensor, backend: str) -> tuple[torch.Tensor, torch.Tensor]:
    if not len(points):
        return _allocate_outputs(points)
    check_finite(centroids, "centroids")
    transform = Float32Transform.fit(centroids, points)
    points, centroids = map(transform.convert_rows, (points, centroids))
    with torch.autocast(points.device.type, enabled=False):
        labels, distances = load_backend("kmeans", points.device, backend).assign_clusters(points, centroids)
    check_inertia(float(distances.sum()), points)
    return labels, transform.restore_squares(distances)


def _allocate_outputs(points: torch.Tensor, *_: object) -> tuple[torch.Tensor, torch.Tensor]:
    point_count = points.shape[0]
    return points.new_empty(point_count, dtype=torch.int64), points.new_empty(point_count, dtype=torch.float32)


torch.library.define("gpulinks::nearest_centroid", "(Tensor points, Tensor centroids, str backend) -> (Tensor, Tensor)")
torch.library.impl("gpulinks::nearest_centroid", "default", _assign_points)
torch.library.register_fake("gpulinks::nearest_centroid", _allocate_outputs)


def nearest_centroid(
    points: torch.Tensor, centroids: torch.Tensor, *, backend: Backend = "auto"
) -> tuple[torch.Tensor, torch.Tensor]:
    """Assign real `points` [N, D] to `centroids` [k, D]. Returns int64 labels and float32 squared distances [N]."""
    check_matrix(points, "points", "[N, D]")
    check_matrix(centroids, "centroids", "[k, D]")
    if centroids.shape[1] != points.shape[1] or centroids.numel() == 0:
        raise TensorError(
            f"centroids must have shape [k, {points.shape[1]}] with k >= 1, got {describe_value(centroids)}"
        )
    return torch.ops.gpulinks.nearest_centroid(points.detach(), centroids.detach().to(points.device), backend)
