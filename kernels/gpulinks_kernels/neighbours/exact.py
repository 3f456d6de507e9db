"""Exact k-nearest-neighbor search by inner product, in blocks of bounded size."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpulinks_kernels.errors import TensorError

_BLOCK_ELEMENTS = {"cpu": 1 << 23}
_DEVICE_BLOCK_ELEMENTS = 1 << 29


class Neighbors(NamedTuple):
    indexes: Tensor
    """int64 [Q, k], nearest first."""
    similarities: Tensor
    """float32 [Q, k]."""


def check_arguments(points: Tensor, k: int, queries: Tensor) -> None:
    if points.ndim != 2 or queries.ndim != 2 or points.shape[1] != queries.shape[1]:
        raise TensorError(f"expected points [N, D] and queries [Q, D], got {list(points.shape)}, {list(queries.shape)}")
    if k < 0:
        raise TensorError(f"k must not be negative, got {k}")
    if not (points.sum(dtype=torch.float32) + queries.sum(dtype=torch.float32)).isfinite():
        raise TensorError("points and queries must not contain NaN or infinity")


def nearest_neighbours(points: Tensor, k: int, queries: Tensor | None = None) -> Neighbors:
    """Find the `k` rows of `points` [N, D] with the largest inner product with each row of `queries` [Q, D].

    Computes in float32 for any input dtype. If `queries` is None, each point is a query and is excluded from its own
    result. `k` is reduced to the number of candidates.
    """
    exclude_self = queries is None
    queries = points if queries is None else queries
    check_arguments(points, k, queries)
    points = points.detach().float()
    queries = points if exclude_self else queries.detach().float()

    k = max(min(k, len(points) - exclude_self), 0)
    indexes = points.new_empty((len(queries), k), dtype=torch.int64)
    similarities = points.new_empty((len(queries), k))
    # With fewer than 128 rows, the product is memory-bound.
    block_rows = max(_BLOCK_ELEMENTS.get(points.device.type, _DEVICE_BLOCK_ELEMENTS) // max(len(points), 1), 128)
    buffer = points.new_empty((min(block_rows, len(queries)), len(points)))
    for start in range(0, len(queries), block_rows):
        block = queries[start : start + block_rows]
        products = torch.mm(block, points.T, out=buffer[: len(block)])
        if exclude_self:
            products.diagonal(start).fill_(-torch.inf)
        similarities[start : start + block_rows], indexes[start : start + block_rows] = products.topk(k, dim=1)
    return Neighbors(indexes, similarities)
