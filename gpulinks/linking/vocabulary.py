"""The terms of the fitted corpus, with their inverse segment frequencies and latent topics."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from gpulinks.linking.batch import LinkBatch
from gpulinks_kernels.ragged import SparseRows, sum_by_group

MAX_TERMS = 100_000
TOPIC_COUNT = 80
_EIGENVALUE_SHRINKAGE = 0.9
"""The fraction of the smallest eigenvalue that is subtracted from all eigenvalues."""
_POWER_ITERATIONS = 3
_RANK_TOLERANCE = 1e-10
_TEXT_PSEUDOCOUNT = 1000
"""Added to the corpus's text count, so that no term is treated as common in a corpus of a few pages."""


@dataclass(frozen=True)
class Vocabulary:
    """Terms have the indexes 0 to T - 1. Index T represents all out-of-vocabulary terms."""

    term_ids: Tensor
    """int64 [T], sorted."""
    idf: Tensor
    """float64 [T + 1] inverse segment frequency over the corpus, from 0 to 1."""
    topic_basis: Tensor
    """float32 [T + 1, d] a basis of the leading subspace of the corpus's paragraphs."""

    @classmethod
    def fit(cls, batch: LinkBatch, seed: int) -> "Vocabulary":
        """Fit on the `MAX_TERMS` terms that occur in the most texts of `batch`."""
        slot_frequency = batch.paragraph_frequency + batch.description_frequency
        frequency = sum_by_group(batch.slot_terms, slot_frequency, len(batch.term_ids))
        selected = frequency.argsort(descending=True, stable=True)[:MAX_TERMS].sort().values
        text_count = len(batch.paragraphs) + int(batch.descriptions.offsets.diff().count_nonzero()) + _TEXT_PSEUDOCOUNT
        term_ids = batch.term_ids[selected]
        idf = 1 - pad(frequency[selected], (0, 1), value=1).log() / math.log(text_count)
        slot_indexes = _find_indexes(term_ids, batch.term_ids)[batch.slot_terms]
        paragraphs = _apply_idf(remap_columns(batch.paragraphs, slot_indexes), idf)
        return cls(term_ids, idf, _fit_topic_basis(paragraphs.take(batch.paragraph_order), len(idf), seed))

    def __len__(self) -> int:
        return len(self.term_ids) + 1

    def find_term_indexes(self, term_ids: Tensor) -> Tensor:
        """Map int64 `term_ids` [n] to int64 vocabulary indexes [n]."""
        return _find_indexes(self.term_ids, term_ids)

    def find_slot_indexes(self, batch: LinkBatch) -> Tensor:
        """Return the vocabulary index of each slot of `batch`, int64 [slots]."""
        return self.find_term_indexes(batch.term_ids)[batch.slot_terms]

    def embed_counts(self, counts: SparseRows) -> Tensor:
        """Map float64 term `counts` [n, T + 1] to float64 unit topic vectors [n, d]."""
        return normalize((_apply_idf(counts, self.idf) @ self.topic_basis).double())


def remap_columns(rows: SparseRows, new_columns: Tensor) -> SparseRows:
    """Replace each column c of `rows` with `new_columns[c]`, given int64 `new_columns` [columns]."""
    return SparseRows(rows.offsets, new_columns.take(rows.columns), rows.values)


def _find_indexes(sorted_ids: Tensor, term_ids: Tensor) -> Tensor:
    indexes = torch.searchsorted(sorted_ids, term_ids)
    return indexes.where(pad(sorted_ids, (0, 1))[indexes] == term_ids, len(sorted_ids))


def _apply_idf(counts: SparseRows, idf: Tensor) -> SparseRows:
    return counts.with_values(counts.values.sqrt() * idf.take(counts.columns))


def _fit_topic_basis(rows: SparseRows, term_count: int, seed: int) -> Tensor:
    """Find the leading subspace of `rows` by subspace iteration; `torch.svd_lowrank` would use the global generator."""
    rows = rows.normalize_rows()
    rows = rows.with_values(rows.values.float())
    columns = rows.transpose_matrix(term_count)
    rank = max(1, min(TOPIC_COUNT, len(rows), term_count))
    generator = torch.Generator().manual_seed(seed)
    basis = torch.randn(term_count, rank, generator=generator, dtype=torch.float32).to(rows.values)
    for _ in range(_POWER_ITERATIONS):
        basis = _orthonormalize_columns(columns @ (rows @ basis))
    # The weakest directions are mostly initialization noise, so they are downweighted smoothly instead of truncated.
    projected = (rows @ basis).double()
    eigenvalues, eigenvectors = torch.linalg.eigh(projected.T @ projected)
    median = max(float(eigenvalues[rank // 2]), 0)
    scales = (eigenvalues - _EIGENVALUE_SHRINKAGE * eigenvalues[0]).clamp(0, median).sqrt()
    basis = basis @ (eigenvectors * scales).float()
    basis[-1] = 0
    return basis


def _orthonormalize_columns(matrix: Tensor) -> Tensor:
    """Return a basis of the column span, with zero columns beyond the rank. Much faster than QR on a tall `matrix`."""
    matrix64 = matrix.double()
    eigenvalues, eigenvectors = torch.linalg.eigh(matrix64.T @ matrix64)
    scales = eigenvalues.rsqrt().where(eigenvalues > _RANK_TOLERANCE * eigenvalues[-1], 0)
    return matrix @ (eigenvectors * scales).float()
