"""The stored CLIP embeddings of a run's images, and maximum inner product search over them."""

import io
from collections.abc import Iterable
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray
from upath import UPath

from gpulinks.errors import InputError
from gpulinks.results.postings import map_flat_arrays, write_flat_arrays
from gpulinks.storage import is_local, open_atomic_writer

# Relative to the output directory.
EMBEDDINGS_PATH = "index/embeddings.npy"
_FAISS_INDEX_PATH = "index/embeddings_faiss.arrow"
MAX_EXACT_IMAGES = 100_000
"""Above this, FAISS preselects the rows to score, if it is installed."""
_BLOCK_ROWS = 1 << 14
_TRAINING_ROWS = 1 << 14
# 4 bits for each 4 dimensions. An inverted file would lose recall, since text queries lie far from all images.
_SUBVECTOR_DIMENSIONS = 4


def write_embeddings(
    output_directory: UPath, batches: Iterable[NDArray[np.float16]], shape: tuple[int, int], seed: int
) -> None:
    """Write `batches`, which have a total `shape` of [images, E], in row order."""
    with open_atomic_writer(output_directory / EMBEDDINGS_PATH) as stream:
        np.lib.format.write_array_header_1_0(stream, {"descr": "<f2", "fortran_order": False, "shape": shape})
        for batch in batches:
            stream.write(batch.tobytes())
    if shape[0] > MAX_EXACT_IMAGES and find_spec("faiss"):
        import faiss

        embeddings, factory = load_embeddings(output_directory, shape[0]), f"PQ{shape[1] // _SUBVECTOR_DIMENSIONS}x4fs"
        index = faiss.index_factory(shape[1], factory, faiss.METRIC_INNER_PRODUCT)
        sample = np.sort(np.random.default_rng(seed).permutation(shape[0])[:_TRAINING_ROWS])
        index.train(embeddings[sample].astype(np.float32))
        for start in range(0, shape[0], _BLOCK_ROWS):
            index.add(embeddings[start : start + _BLOCK_ROWS].astype(np.float32))
        write_flat_arrays(output_directory / _FAISS_INDEX_PATH, {"index": faiss.serialize_index(index)})


def load_embeddings(output_directory: UPath, row_count: int) -> NDArray[np.float16]:
    """Return [row_count, E]. A local file is memory-mapped; a remote one is read whole."""
    path = output_directory / EMBEDDINGS_PATH
    try:
        embeddings = np.load(path.path, mmap_mode="r") if is_local(path) else np.load(io.BytesIO(path.read_bytes()))
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path} is missing or damaged: {error}") from error
    if len(embeddings) != row_count:
        raise InputError(f"{path} is stale: it has {len(embeddings)} of {row_count} rows")
    return embeddings


class EmbeddingIndex:
    def __init__(self, output_directory: UPath, row_count: int) -> None:
        self.embeddings = load_embeddings(output_directory, row_count)
        self._faiss_path = output_directory / _FAISS_INDEX_PATH

    def select_candidates(self, query: NDArray[np.float32], count: int) -> NDArray[np.int64]:
        """Return rows that include the `count` best for `query` [E]: approximately with FAISS, else all rows."""
        if self._faiss_index is None or count >= len(self.embeddings):
            return np.arange(len(self.embeddings))
        rows = self._faiss_index.search(query[None], count)[1][0]
        return rows[rows >= 0]

    def compute_products(self, query: NDArray[np.float32], rows: NDArray[np.int64]) -> NDArray[np.float32]:
        """Return the inner product of `query` [E] with each of `rows`."""
        blocks = np.split(rows, range(_BLOCK_ROWS, len(rows), _BLOCK_ROWS))
        return np.concatenate([self.embeddings[block].astype(np.float32) @ query for block in blocks])

    @cached_property
    def _faiss_index(self) -> Any:
        if not (self._faiss_path.exists() and find_spec("faiss")):
            return None
        import faiss

        try:
            return faiss.deserialize_index(map_flat_arrays(self._faiss_path)["index"])
        except RuntimeError as error:
            raise InputError(f"{self._faiss_path} is damaged: {error}") from error
