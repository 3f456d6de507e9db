"""Equation 2 for retrieval across pages. The fitted corpus replaces the page in equation 1."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpulinks.linking.batch import count_tokens, find_unique_keys
from gpulinks.linking.cross_media import mix_similarities, project_images, project_segments
from gpulinks.linking.linker import Linker
from gpulinks.linking.vocabulary import remap_columns
from gpulinks.text.analyzer import Terms
from gpulinks_kernels.ragged import SparseRows, compute_group_ids


@dataclass(frozen=True, slots=True)
class RetrievalVectors:
    """S segments or queries: unit term vectors in CSR form, and the factors of the cross-media measure."""

    ids: NDArray[np.int64]
    """[entries] term ids."""
    weights: NDArray[np.float32]
    """[entries]"""
    offsets: NDArray[np.int64]
    """[S + 1]"""
    media_factors: NDArray[np.float32]
    """[S, 2, l]. The inner product of a query's and a segment's row 0 is equation 6; that of row 1 is equation 7."""


class RetrievalModel:
    """Encodes segments and queries with a fitted `linker`, and scores their pairs."""

    def __init__(self, linker: Linker) -> None:
        self._linker = linker
        self.text_weight = linker.settings.text_weight

    def encode_segments(self, terms: Terms) -> RetrievalVectors:
        """Encode each text of `terms` as a segment."""
        term_ids, term_indexes, rows = self._compute_term_vectors(terms)
        factors = project_segments(self._linker.state.bottleneck, remap_columns(rows, term_indexes))
        return _build_vectors(term_ids, rows, factors)

    def encode_queries(self, terms: Terms, histograms: Tensor) -> RetrievalVectors:
        """Encode Q images from the Q texts of `terms`, which may be empty, and float32 visterm `histograms` [Q, V]."""
        term_ids, _, rows = self._compute_term_vectors(terms)
        factors = project_images(self._linker.state.bottleneck, histograms)
        return _build_vectors(term_ids, rows, factors)

    def compute_scores(
        self, text_cosine: NDArray[np.float32], image_to_text: NDArray[np.float32], text_to_image: NDArray[np.float32]
    ) -> NDArray[np.float32]:
        """Return equation 2 [n], given equations 3, 6 and 7, each [n], for the same n pairs."""
        products = torch.from_numpy(np.stack([image_to_text, text_to_image], -1))
        return mix_similarities(torch.tensor(text_cosine), products, self._linker.settings).float().numpy()

    def _compute_term_vectors(self, terms: Terms) -> tuple[Tensor, Tensor, SparseRows]:
        """Return the U unique term ids, their vocabulary indexes, and unit TF-IDF vectors [texts, U]."""
        vocabulary = self._linker.state.vocabulary
        tokens, offsets = (torch.tensor(array, dtype=torch.int64) for array in (terms.ids, terms.offsets))
        term_ids, columns = find_unique_keys(tokens)
        counts, _ = count_tokens(columns, compute_group_ids(offsets), len(offsets) - 1)
        term_indexes = vocabulary.find_term_indexes(term_ids)
        weights = counts.values * vocabulary.idf[term_indexes[counts.columns]]
        return term_ids, term_indexes, counts.with_values(weights).normalize_rows()


def _build_vectors(term_ids: Tensor, rows: SparseRows, media_factors: Tensor) -> RetrievalVectors:
    tensors = term_ids[rows.columns], rows.values.float(), rows.offsets, media_factors.float()
    return RetrievalVectors(*(tensor.numpy() for tensor in tensors))
