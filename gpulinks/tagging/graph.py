"""The k-nearest-neighbor graph of the unique images: exact for small corpora, approximate for large ones."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gpulinks.errors import MissingDependencyError
from gpulinks_kernels.backends import get_default_backend
from gpulinks_kernels.neighbours import Neighbors, find_approximate_neighbors, nearest_neighbours

# Image counts: exact search is faster than FAISS up to the first, and is the fallback without FAISS up to the second.
_CPU_EXACT_LIMITS = 10_000, 200_000
_CUDA_EXACT_LIMITS = 500_000, 5_000_000
# Where the Triton kernels run, they replace FAISS, and exact search above this image count.
_TRITON_EXACT_LIMIT = 100_000
_BLOCK_SIZE = 1 << 15
_PROBE_COUNT = 24
_TRAINING_POINTS_PER_LIST = 40


@dataclass(frozen=True, slots=True)
class NeighborGraph:
    neighbors: NDArray[np.int32]
    """[P, k]: indexes, nearest first, padded with -1."""
    similarities: NDArray[np.float16]
    """[P, k]: the corresponding inner products."""

    def __getitem__(self, rows: NDArray[np.int64]) -> "NeighborGraph":
        return NeighborGraph(self.neighbors[rows], self.similarities[rows])


def require_faiss(image_count: int, device: torch.device | str = "cpu") -> None:
    """Raise `MissingDependencyError` if `image_count` images need FAISS on `device` and it is not installed."""
    limit = _get_exact_limits(device)[1]
    if image_count > limit and not _has_triton(device) and not find_spec("faiss"):
        raise MissingDependencyError(
            f"clustering more than {limit:,} images needs FAISS, and the input has about {image_count:,}: "
            "pip install 'gpulinks[cpu]', or 'gpulinks[gpu]' on a machine with CUDA"
        )


def build_graph(vectors: NDArray[np.float16], k: int, device: torch.device | str, seed: int) -> NeighborGraph:
    """Find the `k` neighbors of each of `vectors`, float16 [P, D], by the fastest available method."""
    require_faiss(len(vectors), device)
    if len(vectors) > _TRITON_EXACT_LIMIT and _has_triton(device):
        return _to_graph(find_approximate_neighbors(torch.from_numpy(vectors).to(device), k, seed=seed))
    if len(vectors) <= _get_exact_limits(device)[0] or not find_spec("faiss"):
        return build_exact_graph(vectors, k, device)
    import faiss

    if _is_cuda(device) and not faiss.get_num_gpus() and len(vectors) <= _get_exact_limits(device)[1]:
        return build_exact_graph(vectors, k, device)
    previous_thread_count = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(torch.get_num_threads())
    try:
        return build_approximate_graph(vectors, k, device, seed)
    finally:
        faiss.omp_set_num_threads(previous_thread_count)


def build_exact_graph(
    vectors: NDArray[np.float16], k: int, device: torch.device | str, queries: NDArray[np.float16] | None = None
) -> NeighborGraph:
    """Find the `k` nearest of `vectors` [P, D] for each of `queries` [Q, D] or, by default, for each vector."""
    points = torch.from_numpy(vectors).to(device)
    return _to_graph(nearest_neighbours(points, k, None if queries is None else torch.from_numpy(queries).to(device)))


def _to_graph(result: Neighbors) -> NeighborGraph:
    return NeighborGraph(result.indexes.int().numpy(force=True), result.similarities.half().numpy(force=True))


def build_approximate_graph(
    vectors: NDArray[np.float16], k: int, device: torch.device | str, seed: int, probe_count: int = _PROBE_COUNT
) -> NeighborGraph:
    """Find `k` neighbors of each of `vectors` [P, D] in the `probe_count` nearest lists of a FAISS IVF index."""
    index, vector_count = _build_ivf_index(vectors, device, seed, probe_count), len(vectors)
    graph = NeighborGraph(np.empty((vector_count, k), np.int32), np.empty((vector_count, k), np.float16))
    # Cache locality: queries with the same signs on the leading axes probe the same lists.
    order = np.lexsort(np.packbits(vectors[:, :16] > 0, axis=1).T[::-1])
    for rows in np.split(order, range(_BLOCK_SIZE, vector_count, _BLOCK_SIZE)):
        similarities, neighbors = index.search(vectors[rows].astype(np.float32), k + 1)
        non_self_columns = np.argsort(neighbors == rows[:, None], axis=1, kind="stable")[:, :k]
        graph.neighbors[rows] = np.take_along_axis(neighbors, non_self_columns, axis=1)
        graph.similarities[rows] = np.take_along_axis(similarities, non_self_columns, axis=1).clip(-1, 1)
    return graph


def _build_ivf_index(vectors: NDArray[np.float16], device: torch.device | str, seed: int, probe_count: int) -> Any:
    import faiss

    vector_count, dimensions = vectors.shape
    list_count = max(min(int(3 * vector_count**0.5), vector_count // _TRAINING_POINTS_PER_LIST), 1)
    index: Any = faiss.index_factory(dimensions, f"IVF{list_count},SQ8", faiss.METRIC_INNER_PRODUCT)
    if _is_cuda(device) and faiss.get_num_gpus():
        # FAISS cannot allocate memory that torch's caching allocator has reserved.
        torch.cuda.empty_cache()
        index = faiss.index_cpu_to_gpu(faiss.StandardGpuResources(), torch.device(device).index or 0, index)
    else:
        # Many similar images share one list; scanning all of it for each of them would take quadratic time.
        index.max_codes = 3 * probe_count * vector_count // list_count
    index.cp.seed, index.nprobe = seed % 2**31, probe_count
    sample = np.random.default_rng(seed).permutation(vector_count)[: list_count * _TRAINING_POINTS_PER_LIST]
    index.train(vectors[sample].astype(np.float32))
    for start in range(0, vector_count, _BLOCK_SIZE):
        index.add(vectors[start : start + _BLOCK_SIZE].astype(np.float32))
    return index


def _get_exact_limits(device: torch.device | str) -> tuple[int, int]:
    return _CUDA_EXACT_LIMITS if _is_cuda(device) else _CPU_EXACT_LIMITS


def _has_triton(device: torch.device | str) -> bool:
    return _is_cuda(device) and torch.cuda.is_available() and get_default_backend(torch.device(device)) == "triton"


def _is_cuda(device: torch.device | str) -> bool:
    return torch.device(device).type == "cuda"
