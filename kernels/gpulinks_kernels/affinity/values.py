"""Statistics of a similarity matrix that is too large to copy."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch

from gpulinks_kernels.errors import TensorError
from gpulinks_kernels.threads import map_in_parallel

CPU_CHUNK_SIZE = 1 << 18
# Rounding makes the similarities of exact duplicates differ by up to this fraction of their magnitude.
DUPLICATE_TOLERANCE = 2e-6
# That magnitude is at most this multiple of a high quantile's, so that a far outlier does not make all points equal.
MAX_OUTLIER_RATIO = 1024
# Between these powers of 2, messages and their sums neither overflow nor approach the constants of `messages`.
_MIN_EXPONENT, _MAX_EXPONENT = -20, 60


def get_chunk_size(device: torch.device) -> int:
    """Return the elements per chunk: cache-sized on the CPU, large enough to amortize a kernel launch elsewhere."""
    return CPU_CHUNK_SIZE if device.type == "cpu" else 256 * CPU_CHUNK_SIZE


def check_max_similarity(max_similarity: torch.Tensor) -> None:
    """Raise `TensorError` if the float maxima (any shape) contain NaN or +inf. NaN propagates to a maximum."""
    if not bool((max_similarity < math.inf).all()):
        raise TensorError("similarity must not contain NaN or +infinity; -infinity is allowed and means no edge")


def normalize_values(values: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Return contiguous float32 `values` * 2**exponent, and the exponent, which is 0 for all but extreme magnitudes.

    A power of 2 changes no rounding, so the clusters do not depend on the scale of the similarities.
    """
    values = (values if values.dtype == torch.float64 else values.float()).contiguous()
    if not values.numel():
        return values.float(), 0
    magnitudes = sample_sorted(values).abs()
    magnitudes = magnitudes[magnitudes > 0]
    magnitude = float(torch.maximum(magnitudes.median().nan_to_num(0), values.max().nan_to_num(0, 0, 0).abs()))
    exponent = math.frexp(magnitude)[1]
    exponent = min(max(exponent, _MIN_EXPONENT), _MAX_EXPONENT) - exponent
    return scale_values(values, exponent).float(), exponent


def scale_values(values: torch.Tensor, exponent: int) -> torch.Tensor:
    """Return `values` * 2**exponent, in two factors because one may exceed the range of their dtype."""
    return (values * 2.0 ** (exponent // 2)).mul_(2.0 ** (exponent - exponent // 2)) if exponent else values


def sample_sorted(values: torch.Tensor) -> torch.Tensor:
    """Return a sorted 1-D random sample of contiguous float `values` (any shape), without -inf, in the same dtype."""
    flat = values.view(-1)
    size = min(max(len(flat) // 256, 1 << 10), 1 << 16)
    if len(flat) > size:
        generator = torch.Generator(flat.device).manual_seed(0)
        flat = flat.take(torch.randint(len(flat), (size,), generator=generator, device=flat.device))
    return _sort_values(flat[flat > -math.inf])


def _sort_values(values: torch.Tensor) -> torch.Tensor:
    """Sort 1-D `values`. On the CPU, NumPy is many times faster than torch."""
    return torch.from_numpy(np.sort(values.numpy())) if values.is_cpu else values.sort().values


def _select_ranks(values: torch.Tensor, ranks: list[int]) -> list[float]:
    if values.is_cpu:  # np.partition is slower for several ranks at once than for one at a time.
        return [float(np.partition(values.numpy(), rank)[rank]) for rank in ranks]
    return _sort_values(values)[ranks].tolist()


def compute_median(values: torch.Tensor) -> float:
    """Return the exact median of the finite elements of contiguous float `values` (any shape).

    Only the elements in an interval around the median of a sample are ranked.
    """
    sampled = sample_sorted(values)
    if not len(sampled):
        return 0.0
    margin = 3 * math.isqrt(len(sampled))
    low, high = sampled[
        [max(0, len(sampled) // 2 - margin), min(len(sampled) - 1, len(sampled) // 2 + margin)]
    ].tolist()
    chunks = values.view(-1).split(get_chunk_size(values.device))
    partition_chunk = partial(_partition_values, low=low, high=high)
    results = map_in_parallel(partition_chunk, chunks) if values.is_cpu else list(map(partition_chunk, chunks))
    missing_count, below_count = sum(result[0] for result in results), sum(result[1] for result in results)
    middle, finite_count = torch.cat([in_range for _, _, in_range in results]), values.numel() - missing_count
    ranks = [missing_count + rank - below_count for rank in ((finite_count - 1) // 2, finite_count // 2)]
    return sum(_select_ranks(middle, [min(max(rank, 0), len(middle) - 1) for rank in ranks])) / 2


def _partition_values(values: torch.Tensor, low: float, high: float) -> tuple[int, int, torch.Tensor]:
    """Return the count of -inf, the count of values below `low`, and the values in [`low`, `high`]."""
    # NumPy's masks are several times faster than torch's.
    chunk: Any = values.numpy() if values.is_cpu else values
    count_nonzero: Any = np.count_nonzero if values.is_cpu else torch.count_nonzero
    is_low = chunk < low
    missing_count = int(count_nonzero(chunk == -math.inf)) if chunk.min() == -math.inf else 0
    return (
        missing_count,
        int(count_nonzero(is_low)),
        torch.as_tensor(chunk[is_low ^ (chunk <= high)], device=values.device),
    )
