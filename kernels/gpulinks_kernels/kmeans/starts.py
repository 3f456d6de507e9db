"""Greedy k-means++ initialization, in a few rounds of many candidates so that the work is matrix products."""

import math
from types import ModuleType

import numpy as np
import torch

from gpulinks_kernels.kmeans.definition import find_origin
from gpulinks_kernels.kmeans.nearest import check_inertia

_MAX_CENTROIDS_PER_ROUND = 128
# Candidates are ranked by how much they reduce the costs of the first points.
_MIN_PROBE_POINTS, _PROBE_POINTS_PER_CENTROID = 2048, 16


def extend_centroids(
    backend_module: ModuleType, points: torch.Tensor, centroids: torch.Tensor, k: int, generator: torch.Generator
) -> torch.Tensor:
    """Extend float32 `centroids` [m, D] to [k, D] with rows of float32 `points` [N, D].

    Returns fewer rows if every point equals a centroid before that.
    """
    costs = backend_module.assign_clusters(points, centroids)[1]
    check_inertia(float(costs.sum()), points)
    origin, probes = find_origin(points), slice(max(_MIN_PROBE_POINTS, _PROBE_POINTS_PER_CENTROID * k))
    centered = points[probes] - origin
    norms = centered.square().sum(1)
    while len(centroids) < k and costs.any():
        # Add few centroids in the first and last rounds, when one redundant centroid could leave a cluster without any.
        target_count = min(math.ceil(len(centroids) / 2), math.ceil((k - len(centroids)) / 2), _MAX_CENTROIDS_PER_ROUND)
        sampled = sample_indexes(costs, 3 * target_count + 5, generator)
        candidates = points.index_select(0, sampled)
        offsets = candidates - origin
        reductions = torch.addmm(costs[probes] - norms, offsets, centered.T, alpha=2)
        gains = reductions.sub_(offsets.square().sum(1, keepdim=True)).relu_().sum(1)
        order = gains.argsort(descending=True, stable=True)
        selected = _select_separated(candidates.index_select(0, order), costs.take(sampled.take(order)), target_count)
        costs = torch.minimum(costs, backend_module.assign_clusters(points, selected)[1])
        centroids = torch.cat([centroids, selected])
    return centroids


def sample_indexes(weights: torch.Tensor, sample_count: int, generator: torch.Generator) -> torch.Tensor:
    """Sample int64 indexes [sample_count] with replacement, in proportion to float `weights` [N].

    The cumulative sum is in integers, so it does not depend on the device's summation order.
    """
    bounds = (weights / weights.max() * 2**30).ceil().long().cumsum(0)
    targets = torch.randint(int(bounds[-1]), (sample_count,), generator=generator, device=weights.device)
    return torch.searchsorted(bounds, targets, right=True)


def _select_separated(candidates: torch.Tensor, costs: torch.Tensor, target_count: int) -> torch.Tensor:
    """Return the first `target_count` rows of `candidates` that no previously selected row covers."""
    rows, limits = candidates.cpu().numpy(), 0.75 * costs.cpu().numpy()
    is_covered = np.zeros(len(rows), bool)
    selected: list[int] = []
    while len(selected) < target_count and not is_covered[index := int(is_covered.argmin())]:
        selected.append(index)
        differences = rows - rows[index]
        is_covered |= np.einsum("ij,ij->i", differences, differences) <= limits
    return torch.from_numpy(rows[selected]).to(candidates.device)
