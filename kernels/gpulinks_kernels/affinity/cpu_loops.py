"""The messages from each point to itself, in Numba, because a step can take less time than a dozen torch calls."""

import numpy as np
import torch

from gpulinks_kernels.affinity.messages import MAX_MAGNITUDE, SelfMessages
from gpulinks_kernels.simd import VECTOR_WIDTH, fma, jit_kernel, load_masked, minimum, store_masked

Array = np.ndarray


class NumbaSelfMessages(SelfMessages):
    def __init__(self, preferences: torch.Tensor, damping: float) -> None:
        super().__init__(preferences, damping)
        state = (preferences, self.responsibility, self.availability, self.is_exemplar, self.support, self.self_scores)
        self._rate, self._state = np.float32(1 - damping), [tensor.numpy() for tensor in state]

    def update_messages(self, max_scores: torch.Tensor, positive_sums: torch.Tensor) -> bool:
        return _update_self_messages(max_scores.numpy(), positive_sums.numpy(), self._rate, *self._state)


@jit_kernel
def _update_self_messages(
    max_scores: Array,
    positive_sums: Array,
    rate: np.float32,
    preferences: Array,
    responsibility: Array,
    availability: Array,
    is_exemplar: Array,
    support: Array,
    self_scores: Array,
) -> bool:
    for offset in range(0, len(self_scores), VECTOR_WIDTH):
        remaining = len(self_scores) - offset
        preference_values = load_masked(preferences, offset, remaining, 0)
        sum_values = load_masked(positive_sums, offset, remaining, 0)
        r_values = load_masked(responsibility, offset, remaining, 0)
        a_values = load_masked(availability, offset, remaining, 0)
        r_values = fma(
            minimum(preference_values - load_masked(max_scores, offset, remaining, 0), MAX_MAGNITUDE) - r_values,
            rate,
            r_values,
        )
        a_values = fma(sum_values - a_values, rate, a_values)
        store_masked(responsibility, offset, remaining, r_values)
        store_masked(availability, offset, remaining, a_values)
        store_masked(support, offset, remaining, r_values + sum_values)
        store_masked(self_scores, offset, remaining, preference_values + a_values)
    changed = False
    for point in range(len(self_scores)):
        is_positive = responsibility[point] + availability[point] > 0
        changed |= is_positive != is_exemplar[point]
        is_exemplar[point] = is_positive
    return changed
