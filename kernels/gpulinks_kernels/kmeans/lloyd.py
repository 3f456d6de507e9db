"""Lloyd iteration and its stopping rule, shared by all backends."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import torch

from gpulinks_kernels.kmeans.nearest import check_inertia

# Successive Lloyd steps move in a consistent direction, so over-relaxation converges in fewer steps.
_OVERRELAXATION = 1.7
_PRECISION_SAMPLE_SIZE = 8192
# Below this N x k x D, a step at full precision takes less time than the conversion to float16 and its check.
_MIN_HALF_COST = 1 << 33


@dataclass(frozen=True)
class LloydSolver:
    backend_module: ModuleType
    """Provides `assign_clusters`, `sum_clusters` and optionally `HalfPoints`."""
    max_iterations: int
    tolerance: float

    def refine_centroids(
        self, points: torch.Tensor, centroids: torch.Tensor, weights: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, int]:
        """Iterate from float32 `centroids` [k, D] on float32 `points` [N, D] with optional `weights` [N].

        Returns the final float32 centroids [k, D] and the number of steps.
        """
        previous_inertia, is_approximate = math.inf, self.tolerance >= 1e-4
        label_points = self.create_labeler(points, centroids, allow_half=is_approximate)
        for iteration in range(1, self.max_iterations + 1):
            sums = self.backend_module.sum_clusters(points, centroids, label_points(centroids), weights)
            shifts = sums.residuals / sums.weights.clamp_min(1e-300)
            # Reassigning the points reduces the inertia by about as much again as the centroid shift.
            statistics = torch.stack([sums.inertia, 2 * (shifts * sums.residuals).sum(), sums.weights.min()])
            inertia, gain, min_weight = statistics.tolist()  # The step's only host synchronization.
            check_inertia(inertia, points)
            if not inertia:
                break
            is_last = iteration == self.max_iterations or inertia >= previous_inertia
            is_last |= min_weight > 0 and gain <= self.tolerance * inertia
            step_size = _OVERRELAXATION if is_approximate and min_weight > 0 and not is_last else 1
            updated = centroids.add(shifts, alpha=step_size).float()
            if not min_weight:
                distances = self.backend_module.assign_clusters(points, centroids)[1]
                empty = (sums.weights[:, 0] == 0).nonzero()[:, 0]
                _relocate_empty_clusters(updated, empty, points, distances if weights is None else distances * weights)
            if is_last:
                return updated, iteration
            centroids, previous_inertia = updated, inertia
        return centroids, iteration

    def create_labeler(
        self, points: torch.Tensor, centroids: torch.Tensor, allow_half: bool
    ) -> Callable[[torch.Tensor], torch.Tensor]:
        """Return a function from centroids to the labels of `points`.

        With `allow_half` it uses float16, if the backend has it and it raises a sample's inertia by under 0.05%.
        """
        is_large = points.numel() * len(centroids) >= _MIN_HALF_COST
        if allow_half and is_large and hasattr(self.backend_module, "HalfPoints"):
            half_points = self.backend_module.HalfPoints.from_points(points)
            stride = max(1, len(points) // _PRECISION_SAMPLE_SIZE)
            sample, labels = points[::stride].contiguous(), half_points.sample_points(stride).label_points(centroids)
            full_inertia = self.backend_module.assign_clusters(sample, centroids)[1].sum()
            if (sample - centroids[labels.long()]).square().sum() <= 1.0005 * full_inertia:
                return half_points.label_points
        return lambda centroids: self.backend_module.assign_clusters(points, centroids)[0]


def _relocate_empty_clusters(
    centroids: torch.Tensor, empty: torch.Tensor, points: torch.Tensor, distances: torch.Tensor
) -> None:
    """Move the centroids with the indexes `empty` to the points with the largest `distances`, in place."""
    farthest = points[distances.topk(min(len(empty), len(points))).indices].unique(dim=0)
    centroids[empty[: len(farthest)]] = farthest
