"""Reference implementation of one message-passing step, in torch."""

import torch

from gpulinks_kernels.affinity.messages import MAX_AVAILABILITY, Messages, SelfMessages


class TorchMessages(Messages):
    def update_messages(self, support: torch.Tensor, self_scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Update the availabilities, then the responsibilities, in place.

        `support` is float32 [n]: r(k,k) plus the positive responsibilities that k receives. `self_scores` is float32
        [n]: a(i,i) plus the preference of i. The score of an edge is a(i,k) + s(i,k).

        Returns each point's maximum score over k != i and the sum of the positive responsibilities that it receives,
        both float32 [n].
        """
        edges, damping = self.edges, self.damping
        similarity, responsibility, availability = edges.similarity, self.responsibility, self.availability
        if edges.offsets is None or edges.columns is None:
            rows = torch.arange(len(self_scores), device=self_scores.device)[:, None]
            columns = torch.arange(len(self_scores), device=self_scores.device)
        else:
            rows, columns = torch.repeat_interleave(edges.offsets.diff()), edges.columns.long()

        def reduce_by_point(values: torch.Tensor, points: torch.Tensor, reduction: str, initial: float) -> torch.Tensor:
            if values.ndim == 2:
                return getattr(values, reduction)(1 if points is rows else 0)
            return values.new_full(self_scores.shape, initial).scatter_reduce_(0, points, values, reduction)

        availability.mul_(damping).add_(
            (support[columns] - responsibility.relu()).clamp_(max=MAX_AVAILABILITY), alpha=1 - damping
        )
        scores = availability + similarity
        max_scores = reduce_by_point(scores, rows, "amax", -torch.inf)
        is_max = scores == max_scores[rows]
        second_max = reduce_by_point(scores.masked_fill_(is_max, -torch.inf), rows, "amax", -torch.inf)
        second_max = torch.where(reduce_by_point(is_max.int(), rows, "sum", 0) > 1, max_scores, second_max)
        competing_max = torch.where(
            is_max, torch.maximum(second_max, self_scores)[rows], torch.maximum(max_scores, self_scores)[rows]
        )
        responsibility.mul_(damping).add_(similarity - competing_max, alpha=1 - damping)
        scale = self.compute_fixed_point_scale(len(self_scores))
        return max_scores, reduce_by_point((responsibility.relu() * scale).long(), columns, "sum", 0).float() / scale


create_messages, create_self_messages = TorchMessages, SelfMessages
