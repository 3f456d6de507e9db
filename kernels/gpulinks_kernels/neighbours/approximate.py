"""Approximate k-nearest-neighbor search: a float16 product with a binned maximum, then exact rescoring.

The points are shuffled into bins, and each query keeps the best point of each bin. A neighbor is lost only if it shares
a bin with a better one, so the expected recall is 1 - k / (2 * bin_count).
"""

import torch
from torch import Tensor
from torch.nn import functional

from gpulinks_kernels.backends import Backend, load_backend
from gpulinks_kernels.neighbours.exact import Neighbors, check_arguments, nearest_neighbours

_MIN_BIN_COUNT = 4096
_BINS_PER_NEIGHBOR = 64
# The step index replaces up to 12 mantissa bits of a score, which leaves the precision of float16.
_MAX_STEP_COUNT = 1 << 12
# Extra candidates that are rescored, because float16 can misorder those near rank k.
_RESCORE_MARGIN = 16
_MAX_BLOCK_ELEMENTS = 1 << 27


def find_approximate_neighbors(
    points: Tensor, k: int, queries: Tensor | None = None, *, seed: int = 0, backend: Backend = "auto"
) -> Neighbors:
    """`nearest_neighbours` at an expected recall of 0.99, several times faster on tensor cores.

    The returned similarities are exact float32 products. The result is deterministic for a `seed` and device.
    """
    bin_count = _round_to_power_of_2(max(_MIN_BIN_COUNT, _BINS_PER_NEIGHBOR * k, len(points) // _MAX_STEP_COUNT + 1))
    if len(points) <= bin_count or not k or not points.numel():
        return nearest_neighbours(points, k, queries)
    exclude_self, points = queries is None, points.detach()
    queries = points if queries is None else queries.detach()
    check_arguments(points, k, queries)
    # There is no Numba kernel: without tensor cores the exact search is as fast.
    backend_module = load_backend(
        "neighbours", points.device, "torch" if backend == "auto" and points.is_cpu else backend
    )
    generator = torch.Generator(points.device).manual_seed(seed)
    order = torch.randperm(len(points), generator=generator, device=points.device)
    packed = _pack_points(points, order, bin_count)
    step_mask, candidate_count = _round_to_power_of_2(len(packed)) - 1, k + _RESCORE_MARGIN
    indexes = points.new_empty((len(queries), k), dtype=torch.int64)
    similarities = points.new_empty((len(queries), k), dtype=torch.float32)
    block_rows = _round_to_power_of_2(_MAX_BLOCK_ELEMENTS // max(bin_count, candidate_count * points.shape[1]))
    with torch.autocast(points.device.type, enabled=False):
        for start in range(0, len(queries), block_rows):
            block = queries[start : start + block_rows].float()
            # A positive factor per query does not change its ranking.
            scaled = functional.pad(block / _find_magnitude(block, dim=1), (0, packed.shape[2] - block.shape[1]))
            maxima = backend_module.compute_bin_maxima(scaled.half().contiguous(), packed, len(points), step_mask)
            scores, bins = maxima.topk(candidate_count, dim=1, sorted=False)
            candidates = order[(scores.view(torch.int32) & step_mask).long() * bin_count + bins]
            neighbors = points.index_select(0, candidates.flatten()).view(len(block), candidate_count, -1)
            products = neighbors.float().mul_(block[:, None]).sum(2)
            if exclude_self:
                rows = torch.arange(start, start + len(block), device=points.device)
                products.masked_fill_(candidates == rows[:, None], -torch.inf)
            similarities[start : start + block_rows], ranks = products.topk(k, dim=1)
            indexes[start : start + block_rows] = candidates.gather(1, ranks)
    return Neighbors(indexes, similarities)


def _pack_points(points: Tensor, order: Tensor, bin_count: int) -> Tensor:
    """Return `points[order]`, centered and scaled, as zero-padded float16 [steps, bin_count, width].

    A common offset or a positive factor does not change the ranking of the points for any query.
    """
    point_count, column_count = points.shape
    width = 32 if column_count <= 32 else -(-column_count // 64) * 64
    packed = points.new_zeros((-(-point_count // bin_count) * bin_count, width), dtype=torch.float16)
    origin = points[order[:255]].float().sort(0).values[min(point_count, 255) // 2]
    magnitude = _find_magnitude(torch.stack(points.aminmax(dim=0)).float() - origin, dim=(0, 1))
    block_rows = max(1, _MAX_BLOCK_ELEMENTS // column_count)
    for rows, output in zip(order.split(block_rows), packed[:point_count].split(block_rows), strict=True):
        # The upper end of float16's range leaves nine decades for points that are shorter than the longest.
        output[:, :column_count] = points.index_select(0, rows).float().sub_(origin).div_(magnitude).mul_(2**15)
    return packed.view(-1, bin_count, width)


def _find_magnitude(values: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    return values.abs().amax(dim, keepdim=True).clamp_min(torch.finfo(torch.float32).tiny)


def _round_to_power_of_2(value: int) -> int:
    return 1 << (max(value, 1) - 1).bit_length()
