"""Reference implementation of the binned maximum of inner products, in torch."""

import torch


def compute_bin_maxima(queries: torch.Tensor, points: torch.Tensor, point_count: int, step_mask: int) -> torch.Tensor:
    """Return the largest product of each of float16 `queries` [Q, D] with each bin of `points` [steps, bins, D].

    The result is float32 [Q, bins], with the step of the maximum in the mantissa bits `step_mask`. Only the first
    `point_count` points are read; the rest of the last step is padding.
    """
    queries, bin_count = queries.float(), points.shape[1]
    maxima = queries.new_full((len(queries), bin_count), -torch.inf)
    for step, block in enumerate(points.flatten(0, 1)[:point_count].split(bin_count)):
        packed = ((queries @ block.float().T).view(torch.int32) & ~step_mask) | step
        maxima[:, : len(block)].clamp_(min=packed.view(torch.float32))
    return maxima
