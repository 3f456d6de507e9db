"""The per-cluster data that a model stores. Must not import torch, because the report reads it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from upath import UPath

from gpulinks.storage import read_arrays, write_arrays
from gpulinks.tagging.network import TermNetwork

_FILE_NAME = "tagger_clusters.safetensors"
# `Clusters` field -> key in `_FILE_NAME`. The values are part of the stored format.
_STORED_KEYS = {
    "exemplar_vectors": "exemplars",
    "exemplar_rows": "exemplar_rows",
    "sizes": "sizes",
    "term_weights": "terms",
    "top_terms": "labels",
}


@dataclass(frozen=True, slots=True)
class Clusters:
    exemplar_vectors: NDArray[np.float16]
    """[C, D]: each exemplar's descriptor."""
    exemplar_rows: NDArray[np.int64]
    """[C]: each exemplar's row index in the concatenated shards."""
    sizes: NDArray[np.int64]
    """[C]: row counts, including duplicates."""
    term_weights: csr_array
    """[C, T]: the mean term weights of the members. With `tagging.ranking = "cluster"`, this is equation 1."""
    top_terms: csr_array
    """[C, T]: the few terms that summarize each cluster, by descending score."""

    def __len__(self) -> int:
        return len(self.sizes)

    def get_top_terms(self, cluster: int, network: TermNetwork, count: int) -> list[tuple[str, float]]:
        """Return up to `count` (term, score) pairs of `cluster`, by descending score."""
        entries = slice(*self.top_terms.indptr[cluster : cluster + 2])
        terms = network.terms.take(self.top_terms.indices[entries]).to_pylist()
        return list(zip(terms, self.top_terms.data[entries].tolist(), strict=True))[:count]

    def save(self, directory: UPath) -> None:
        write_arrays(directory / _FILE_NAME, {key: getattr(self, name) for name, key in _STORED_KEYS.items()})

    @classmethod
    def load(cls, directory: UPath) -> Self:
        arrays = read_arrays(directory / _FILE_NAME)
        return cls(**{name: arrays[key] for name, key in _STORED_KEYS.items()})
