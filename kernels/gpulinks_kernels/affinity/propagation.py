"""Affinity propagation's iteration, convergence test and validation, for all backends and both matrix layouts."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import torch

from gpulinks_kernels.affinity.dense import DenseGraph
from gpulinks_kernels.affinity.messages import MAX_MAGNITUDE, Edges
from gpulinks_kernels.affinity.sparse import SparseGraph
from gpulinks_kernels.affinity.values import compute_median, sample_sorted, scale_values
from gpulinks_kernels.backends import Backend, load_backend
from gpulinks_kernels.checks import check_count, check_finite, check_matrix, describe_value
from gpulinks_kernels.errors import TensorError

# The messages of two equally good exemplars oscillate unless their preferences differ slightly.
_JITTER = 1e-5
_MAX_SEARCH_RUNS = 16


@dataclass(frozen=True)
class AffinityResult:
    labels: torch.Tensor
    """int64 [n]: each point's cluster, as an index into `exemplars`."""
    exemplars: torch.Tensor
    """int64 [clusters], ascending: the index of each cluster's exemplar."""
    converged: bool
    """If False, the clusters are those of the last iteration: valid, but possibly suboptimal."""
    iterations: int


@torch.no_grad()
def affinity_propagation(
    similarity: torch.Tensor,
    damping: float = 0.7,
    preference: float | torch.Tensor | None = None,
    *,
    clusters: int | None = None,
    max_iterations: int = 200,
    stable_iterations: int = 15,
    seed: int = 0,
    backend: Backend = "auto",
) -> AffinityResult:
    """Cluster by real `similarity` [n, n], dense or sparse, on its device and in float32.

    Entry (i, k) is the suitability of k as the exemplar of i. `preference`, a scalar or [n], replaces the diagonal;
    higher values give more clusters. It defaults to the median of the stored similarities. Alternatively, `clusters`
    searches for the preference whose cluster count is nearest to it. Duplicate points count once and share a cluster.
    The run has converged when the exemplars are unchanged for `stable_iterations`.
    """
    _check_arguments(similarity, damping, preference, clusters, max_iterations, stable_iterations)
    points = torch.arange(len(similarity), device=similarity.device)
    if not len(points):
        return AffinityResult(points, points, True, 0)
    similarity = similarity.detach()
    graph = DenseGraph(similarity) if similarity.layout == torch.strided else SparseGraph.from_tensor(similarity)
    representatives = graph.find_duplicates()
    while not torch.equal(representatives, representatives[representatives]):
        representatives = representatives[representatives]
    unique_indexes, inverse_indexes = representatives.unique(return_inverse=True)
    if len(unique_indexes) == 1:
        return AffinityResult(inverse_indexes, unique_indexes, True, 0)
    exponent = graph.exponent
    if len(unique_indexes) < len(points):
        graph = graph.merge_duplicates(unique_indexes, inverse_indexes)
        exponent += graph.exponent
    if preference is None:
        requested = _convert_preference(compute_median(graph.values))
    else:
        requested = scale_values(_convert_preference(preference), exponent)
    preferences = requested.clamp(-MAX_MAGNITUDE, MAX_MAGNITUDE).float().to(points.device).expand(len(points))
    preferences = preferences[unique_indexes]
    max_similarity = float(graph.values.max().nan_to_num(neginf=0)) if graph.values.numel() else 0.0
    if requested.numel() > 1:
        preferences = _clamp_preferences(preferences, graph.values, max_similarity)
    generator = torch.Generator().manual_seed(int(seed))
    jitter = torch.rand(len(unique_indexes), generator=generator, dtype=torch.float32, device="cpu").to(points.device)
    backend_module = load_backend("affinity", points.device, backend)
    propagate = partial(
        _iterate_messages,
        backend_module,
        graph.get_edges(),
        max_similarity,
        jitter,
        damping,
        max_iterations,
        stable_iterations,
    )
    if clusters is not None:
        value_range = _estimate_range(graph.values, preferences, max_similarity)
        preferences = _search_preference(propagate, clusters, max_similarity, max(value_range, 1e-20), preferences)
    exemplars, converged, iterations = propagate(preferences)
    exemplars, labels = graph.assign_exemplars(exemplars, preferences).unique(return_inverse=True)
    return AffinityResult(labels[inverse_indexes], unique_indexes[exemplars], converged, iterations)


def _check_arguments(
    similarity: torch.Tensor, damping: float, preference: object, clusters: int | None, *limits: int
) -> None:
    check_matrix(similarity, "similarity", "[n, n]")
    if similarity.shape[0] != similarity.shape[1]:
        raise TensorError(f"similarity must be square, got {describe_value(similarity)}")
    if not 0 < damping < 1:
        raise TensorError(f"damping must be in (0, 1), got {damping}")
    for limit, name in zip(limits, ("max_iterations", "stable_iterations"), strict=True):
        check_count(limit, name)
    if clusters is not None:
        check_count(clusters, "clusters")
    if preference is not None:
        if clusters is not None:
            raise TensorError("specify either preference or clusters, not both")
        values = _convert_preference(preference)
        if values.shape not in ((), (1,), (len(similarity),)):
            raise TensorError(
                f"preference must be a scalar or have shape [{len(similarity)}], got {describe_value(values)}"
            )
        check_finite(values, "preference")


def _convert_preference(preference: object) -> torch.Tensor:
    return torch.as_tensor(preference, dtype=torch.float64, device="cpu").detach()


def _estimate_range(similarities: torch.Tensor, preferences: torch.Tensor, max_similarity: float) -> float:
    """Return `max_similarity` minus the lowest preference or sampled similarity."""
    return max_similarity - float(torch.cat([sample_sorted(similarities), preferences]).min())


def _clamp_preferences(preferences: torch.Tensor, similarities: torch.Tensor, max_similarity: float) -> torch.Tensor:
    """Clamp very low `preferences` to a value that still excludes a point; lower values lose precision in sums."""
    max_preference = preferences.max().clamp(max=max_similarity)
    value_range = _estimate_range(similarities, max_preference[None], max_similarity)
    return (
        preferences.clamp(min=float(max_preference) - 2 * len(preferences) * value_range)
        if value_range > 0
        else preferences
    )


def _iterate_messages(
    backend_module: ModuleType,
    edges: Edges,
    max_similarity: float,
    jitter: torch.Tensor,
    damping: float,
    max_iterations: int,
    stable_iterations: int,
    preferences: torch.Tensor,
) -> tuple[torch.Tensor, bool, int]:
    """Return the exemplar indexes, whether they converged, and the iteration count."""
    preferences = preferences - _JITTER * jitter * torch.maximum(
        (max_similarity - preferences).abs(), preferences.abs() / 4
    )
    bound = max(2 * (max_similarity - float(preferences.min())), 1e-20)
    messages = backend_module.create_messages(edges, damping, bound)
    self_messages = backend_module.create_self_messages(preferences, damping)
    stable_count = 0
    for iteration in range(1, max_iterations + 1):
        outputs = messages.update_messages(self_messages.support, self_messages.self_scores)
        stable_count = 1 if self_messages.update_messages(*outputs) else stable_count + 1
        if stable_count >= stable_iterations and iteration > stable_iterations and self_messages.is_exemplar.any():
            return self_messages.is_exemplar.nonzero()[:, 0], True, iteration
    self_messages.is_exemplar[(self_messages.responsibility + self_messages.availability).argmax()] = True
    return self_messages.is_exemplar.nonzero()[:, 0], False, max_iterations


def _search_preference(
    propagate: Callable[[torch.Tensor], tuple[torch.Tensor, bool, int]],
    clusters: int,
    max_similarity: float,
    value_range: float,
    template: torch.Tensor,
) -> torch.Tensor:
    """Bisect on the logarithm of the cost per cluster, `max_similarity - preference`, preferring converged runs."""
    low, high = math.log(value_range * 1e-6), math.log(value_range * len(template))
    errors = {}
    for _ in range(_MAX_SEARCH_RUNS):
        log_cost = (low + high) / 2
        exemplars, converged, _ = propagate(torch.full_like(template, max_similarity - math.exp(log_cost)))
        errors[log_cost] = (not converged, abs(len(exemplars) - clusters))
        if errors[log_cost] == (False, 0):
            break
        # Non-convergence indicates that the cost is too high, which makes the messages oscillate.
        low, high = (log_cost, high) if converged and len(exemplars) > clusters else (low, log_cost)
    return torch.full_like(template, max_similarity - math.exp(min(errors, key=errors.__getitem__)))
