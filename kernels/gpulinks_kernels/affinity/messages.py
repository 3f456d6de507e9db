"""The state that one step of affinity propagation reads and updates.

Each backend has `create_messages(edges, damping, bound)`, which returns zero-initialized messages between distinct
points, with an `update_messages` method like that in `definition`. `create_self_messages(preferences, damping)` returns
the messages from each point to itself.
"""

from dataclasses import dataclass

import torch

# Availabilities are capped here instead of at zero: damping toward zero produces subnormals, which are slow on many
# CPUs.
MAX_AVAILABILITY = -1e-30
MAX_MAGNITUDE = 1e30
"""A finite substitute for infinity that can be added to itself without overflow."""


@dataclass(frozen=True)
class Edges:
    similarity: torch.Tensor
    """float32 [n, n], or [edges] in CSR order."""
    diagonal_indexes: torch.Tensor
    """int64: the flat indexes of the diagonal entries."""
    offsets: torch.Tensor | None = None
    """int64 [n + 1]: the row offsets of a sparse graph."""
    columns: torch.Tensor | None = None
    """int32 [edges]: the column indexes of a sparse graph."""


class Messages:
    """A float32 responsibility and availability per edge. `bound` is an upper bound on the responsibilities."""

    def __init__(self, edges: Edges, damping: float, bound: float) -> None:
        self.edges, self.damping, self.bound = edges, damping, bound
        self.availability = torch.zeros_like(edges.similarity)
        # The diagonal stays at -inf, which excludes it from every maximum and sum.
        self.availability.view(-1).index_fill_(0, edges.diagonal_indexes, -torch.inf)
        self.responsibility = self.availability.clone()

    def compute_fixed_point_scale(self, point_count: int) -> float:
        """Return the int64 fixed-point scale that makes a sum of `point_count` responsibilities order-independent."""
        return min(2.0**61 / point_count / self.bound, 1e37)


class SelfMessages:
    """The messages from each point to itself, and the derived step inputs `support` and `self_scores`: float32 [n]."""

    def __init__(self, preferences: torch.Tensor, damping: float) -> None:
        self.preferences, self.damping = preferences, damping
        self.responsibility, self.availability, self.support = (torch.zeros_like(preferences) for _ in range(3))
        self.self_scores, self.is_exemplar = preferences.clone(), torch.zeros_like(preferences, dtype=torch.bool)

    def update_messages(self, max_scores: torch.Tensor, positive_sums: torch.Tensor) -> bool:
        """Apply the two float32 [n] outputs of a step, and return whether the exemplars changed."""
        # A point without edges has a maximum score of -inf; an infinite self-responsibility would produce NaN.
        self.responsibility.lerp_((self.preferences - max_scores).clamp_(max=MAX_MAGNITUDE), 1 - self.damping)
        self.availability.lerp_(positive_sums, 1 - self.damping)
        self.support, self.self_scores = self.responsibility + positive_sums, self.preferences + self.availability
        previous, self.is_exemplar = self.is_exemplar, self.responsibility + self.availability > 0
        return not torch.equal(previous, self.is_exemplar)
