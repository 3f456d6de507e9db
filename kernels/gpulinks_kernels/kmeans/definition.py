"""Reference implementation of the assignment and update phases of a Lloyd step, in torch.

The nearest centroid minimizes the score |c|^2 / 2 - x.c, whose rounding error grows with |c|^2. So points and
centroids are centered first. Where a point is still much nearer to its centroid than that is to the origin, and another
score is within the rounding error of the best, every backend compares the distances themselves.
"""

from typing import NamedTuple

import numpy as np
import torch

_MAX_CHUNK_SCORES = 1 << 24
ORIGIN_SAMPLE_SIZE = 8
# Scores are accurate enough where the squared distance is at least this fraction of the centroid's |c|^2 / 2.
MIN_DISTANCE_RATIO = 0.125


class ClusterSums(NamedTuple):
    """Weighted float64 sums over the points of each cluster."""

    residuals: torch.Tensor
    """[k, D]: the sum of point - centroid."""
    weights: torch.Tensor
    """[k, 1]."""
    inertia: torch.Tensor
    """[]: the sum of all squared residuals."""


def assign_clusters(points: torch.Tensor, centroids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Assign float32 `points` [N, D] to `centroids` [k, D]. Returns int64 labels and float32 squared distances [N]."""
    origin, centered, half_norms = center_centroids(centroids)
    labels, distances = [], []
    for chunk in points.split(max(1, _MAX_CHUNK_SCORES // len(centroids))):
        scores = torch.addmm(half_norms, chunk - origin, centered.T, alpha=-1)
        best, nearest = scores.min(1)
        gaps = scores.scatter_(1, nearest[:, None], torch.inf).amin(1) - best
        distance, half_norm = (chunk - centroids[nearest]).square().sum(1), half_norms[nearest]
        is_ambiguous = (distance < MIN_DISTANCE_RATIO * half_norm) & (gaps <= compute_error_ratio(points) * half_norm)
        rows = is_ambiguous.nonzero()[:, 0]
        if len(rows):
            nearest[rows] = torch.cdist(chunk[rows], centroids, compute_mode="donot_use_mm_for_euclid_dist").argmin(1)
            distance = (chunk - centroids[nearest]).square().sum(1)
        labels.append(nearest)
        distances.append(distance)
    return torch.cat(labels), torch.cat(distances)


def compute_error_ratio(points: torch.Tensor) -> float:
    """Bound the rounding error of the difference of two scores, as a fraction of the nearest centroid's |c|^2 / 2."""
    return (points.shape[1] + 16) * 2.0**-20


def find_origin(rows: torch.Tensor) -> torch.Tensor:
    """Return the column medians [D] of a sample of `rows` [n, D]. Unlike a mean, they do not follow an outlier."""
    sample = rows[:: max(1, len(rows) // ORIGIN_SAMPLE_SIZE)]
    if sample.is_cpu:  # NumPy sorts a small matrix several times faster.
        return torch.from_numpy(np.sort(sample.detach().numpy(), 0)[len(sample) // 2].copy())
    return sample.sort(0).values[len(sample) // 2].contiguous()


def center_centroids(centroids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return an origin [D] for float `centroids` [k, D], the centered centroids and half their squared norms [k]."""
    origin = find_origin(centroids)
    centered = centroids - origin
    return origin, centered, centered.square().sum(1) / 2


def sum_clusters(
    points: torch.Tensor, centroids: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor | None = None
) -> ClusterSums:
    """Sum float32 `points` [N, D] with `weights` [N] by `labels` [N], in a deterministic order."""
    k, column_count = centroids.shape
    sums = points.new_zeros((k, column_count + 2))
    clusters, chunk_rows = torch.arange(k, device=points.device)[:, None], max(1, _MAX_CHUNK_SCORES // k)
    for start in range(0, len(points), chunk_rows):
        chunk = slice(start, start + chunk_rows)
        residuals = points[chunk] - centroids[labels[chunk]]
        squares = residuals.square().sum(1, keepdim=True)
        terms = torch.cat([residuals, torch.ones_like(squares), squares], 1)
        sums.addmm_((clusters == labels[chunk]).float(), terms if weights is None else terms * weights[chunk, None])
    sums = sums.double()
    return ClusterSums(sums[:, :-2], sums[:, -2:-1], sums[:, -1].sum())
