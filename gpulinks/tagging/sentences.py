"""A shard's texts as sentence-term matrices, and the downweighting of terms that recur throughout a site."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy.sparse import csr_array
from upath import UPath

from gpulinks.storage import read_arrays, write_arrays
from gpulinks.tagging.sparse import (
    build_membership_matrix,
    csr_from_entries,
    gather_values,
    get_row_indexes,
    normalize_rows,
    replace_values,
    resize_columns,
)
from gpulinks.tagging.terms import TextKind

_POSITION_DECAY = 0.08

_STOP_WORDS_FILE = "tagger_sites.safetensors"
# `SiteStopWords` field -> key in `_STOP_WORDS_FILE`. The values are part of the stored format.
_STORED_KEYS = {"site_hashes": "sites", "scores": "degrees"}
_MIN_STOP_WORD_WEIGHT = 0.03
# The fractions of a site's pages between which a term's stop word score rises from 0 to 1. The ramp of concrete nouns
# starts late, because one object can legitimately be in the images of half the pages.
_NAME_RAMP = 0.03, 0.12
_CONCRETE_RAMP = 0.55, 0.9
_DEFAULT_RAMP = 0.2, 0.7
# Subtracted from each term's page count.
_PAGE_COUNT_DISCOUNT = 2
# Page counts are summed in fixed point, so that rounding does not depend on the shard boundaries.
_FIXED_POINT_SCALE = 1 << 24
_MERGE_THRESHOLD = 1 << 22


@dataclass(frozen=True, slots=True)
class Sentences:
    """The S sentences of N images, over W = T + len(unknown_terms) columns."""

    counts: csr_array
    """[S, W]: term frequencies."""
    term_weights: csr_array
    """[S, W], with the sparsity of `counts`: 1 for the first term, which tends to be the subject, then decaying."""
    unknown_terms: pa.StringArray
    """The terms that are not in the network. Sorted, so that ties are broken identically in every shard."""
    text_indexes: NDArray[np.int64]
    """[S], ascending: the text that contains each sentence."""
    image_indexes: NDArray[np.int64]
    """[S]."""
    text_kinds: NDArray[np.int8]
    """[S]: `TextKind` values."""
    text_weights: NDArray[np.float32]
    """[S]."""
    site_hashes: NDArray[np.int64]
    """[N]."""

    @classmethod
    def from_table(cls, table: pa.Table, network_terms: pa.StringArray) -> Self:
        """Build the matrices of a table of tag inputs. The first T columns are `network_terms`."""
        images = table["terms"].combine_chunks()
        texts = images.flatten()
        sentences = texts.flatten()
        encoded = sentences.flatten()
        # With this argument order, Arrow builds its hash table from the shard's few terms, not the network's many.
        dictionary_indexes = pc.index_in(network_terms, encoded.dictionary).fill_null(-1).to_numpy()
        columns, known = np.full(len(encoded.dictionary), -1), np.flatnonzero(dictionary_indexes >= 0)
        columns[dictionary_indexes[known]] = known
        unknown = np.flatnonzero(columns < 0)
        unknown = unknown[pc.sort_indices(encoded.dictionary.take(unknown)).to_numpy()]
        columns[unknown] = len(network_terms) + np.arange(len(unknown))

        rows, text_indexes = _get_parent_indexes(sentences), _get_parent_indexes(texts)
        shape = len(sentences), len(network_terms) + len(unknown)
        positions = np.arange(len(rows)) - np.searchsorted(rows, np.arange(len(sentences)))[rows]
        # Counts are the real part and weights the imaginary part, so that one pass sorts and sums both.
        values = 1 + 1j / (1 + _POSITION_DECAY * positions)
        packed = csr_from_entries(rows, columns[encoded.indices.to_numpy()], values, shape)
        return cls(
            counts=replace_values(packed, packed.data.real.copy()),
            term_weights=replace_values(packed, np.minimum(packed.data.imag, 1)),
            unknown_terms=encoded.dictionary.take(unknown),
            text_indexes=text_indexes,
            image_indexes=_get_parent_indexes(images)[text_indexes],
            text_kinds=table["kinds"].combine_chunks().flatten().to_numpy()[text_indexes],
            text_weights=table["weights"].combine_chunks().flatten().to_numpy()[text_indexes],
            site_hashes=table["site"].to_numpy(),
        )

    @property
    def is_first_in_text(self) -> NDArray[np.bool_]:
        return np.diff(self.text_indexes, prepend=-1) > 0

    @property
    def has_multi_sentence_text(self) -> bool:
        return not self.is_first_in_text.all()

    def sum_by_image(self, matrix: csr_array, factors: np.ndarray | float = 1.0) -> csr_array:
        """Reduce `matrix` [S, W] to [N, W], weighting each sentence by `text_weights * factors`."""
        return build_membership_matrix(self.image_indexes, len(self.site_hashes), self.text_weights * factors) @ matrix

    def compute_term_probabilities(self) -> csr_array:
        """Return P(x, t), [N, W]: each term's weighted fraction of the image's text."""
        return normalize_rows(self.sum_by_image(self.counts))

    def pad_columns(self, matrix: csr_array) -> csr_array:
        """Pad `matrix` from T to W columns, with zeros for `unknown_terms`."""
        return resize_columns(matrix, self.counts.shape[1])


@dataclass(frozen=True, slots=True)
class SiteStopWords:
    """Terms that accompany most images of a site, such as its name, its sections and its file name prefix."""

    site_hashes: NDArray[np.int64]
    """Sorted."""
    scores: csr_array
    """[2 * len(site_hashes), T], in [0, 1]. For site i, row 2i applies to texts and row 2i + 1 to `TextKind.NAME`."""

    def downweight_terms(self, sentences: Sentences) -> Sentences:
        """Scale `sentences.term_weights` by 1 at a score of 0, down to `_MIN_STOP_WORD_WEIGHT` at a score of 1."""
        if not self.scores.nnz:
            return sentences
        site_indexes = np.searchsorted(self.site_hashes, sentences.site_hashes).clip(max=len(self.site_hashes) - 1)
        is_known_site = (self.site_hashes[site_indexes] == sentences.site_hashes)[sentences.image_indexes]
        scopes = 2 * site_indexes[sentences.image_indexes] + (sentences.text_kinds == TextKind.NAME)
        weights, rows = sentences.term_weights, get_row_indexes(sentences.term_weights)
        scores = is_known_site[rows] * gather_values(sentences.pad_columns(self.scores), scopes[rows], weights.indices)
        factors = 1 - (1 - _MIN_STOP_WORD_WEIGHT) * scores
        return replace(sentences, term_weights=replace_values(weights, weights.data * factors))

    def save(self, directory: UPath) -> None:
        write_arrays(directory / _STOP_WORDS_FILE, {key: getattr(self, name) for name, key in _STORED_KEYS.items()})

    @classmethod
    def load(cls, directory: UPath) -> Self:
        arrays = read_arrays(directory / _STOP_WORDS_FILE)
        return cls(**{name: arrays[key] for name, key in _STORED_KEYS.items()})


class SiteTermCounter:
    """Counts the pages of each site whose images have each term. Each of a page's n images counts as 1/n page."""

    def __init__(self, site_hashes: NDArray[np.int64], page_hashes: NDArray[np.int64], term_count: int) -> None:
        self._site_hashes, self._site_indexes = np.unique(site_hashes, return_inverse=True)
        _, first_rows, page_indexes, image_counts = np.unique(
            page_hashes, return_index=True, return_inverse=True, return_counts=True
        )
        self._page_counts = np.bincount(self._site_indexes[first_rows], minlength=len(self._site_hashes))
        is_counted = (self._page_counts > _PAGE_COUNT_DISCOUNT)[self._site_indexes]
        self._row_weights = _FIXED_POINT_SCALE // image_counts[page_indexes] * is_counted
        self._counts = csr_array((2 * len(self._site_hashes), term_count), dtype=np.int64)
        self._pending_entries: list[np.ndarray] = []

    def compute_entries(self, first_row: int, sentences: Sentences) -> NDArray[np.int32]:
        """Return [3, E]: the weight, scope and term index of each entry of the shard at `first_row`. Thread-safe."""
        parts = []
        for scope, sentence_mask in enumerate([1.0, sentences.text_kinds == TextKind.NAME]):
            counts = resize_columns(sentences.sum_by_image(sentences.counts, sentence_mask), self._counts.shape[1])
            rows = first_row + get_row_indexes(counts)
            parts.append(np.stack([self._row_weights[rows], 2 * self._site_indexes[rows] + scope, counts.indices]))
        entries = np.concatenate(parts, axis=1, dtype=np.int32)
        return entries[:, entries[0] > 0]

    def add_entries(self, entries: NDArray[np.int32]) -> None:
        self._pending_entries.append(entries)
        if sum(part.shape[1] for part in self._pending_entries) > max(_MERGE_THRESHOLD, self._counts.nnz // 4):
            self._merge_entries()

    def build_stop_words(self, is_concrete: NDArray[np.bool_]) -> SiteStopWords:
        """Convert the counts to scores. `is_concrete` [T] selects `_CONCRETE_RAMP` over `_DEFAULT_RAMP`."""
        self._merge_entries()
        scopes = get_row_indexes(self._counts)
        page_counts = np.maximum(self._page_counts[scopes // 2], 1)
        fractions = (self._counts.data / _FIXED_POINT_SCALE - _PAGE_COUNT_DISCOUNT) / page_counts
        frequent = np.flatnonzero(fractions > _NAME_RAMP[0])
        fractions, scopes, terms = fractions[frequent], scopes[frequent], self._counts.indices[frequent]
        name_scores, concrete_scores, default_scores = (
            np.interp(fractions, ramp, (0, 1)) for ramp in (_NAME_RAMP, _CONCRETE_RAMP, _DEFAULT_RAMP)
        )
        scores = np.select([scopes % 2 == 1, is_concrete[terms]], [name_scores, concrete_scores], default_scores)
        direct = csr_from_entries(scopes, terms, scores, self._counts.shape)
        # A stop word of a site's texts is also a stop word of its file names and page titles.
        inherited = csr_from_entries(scopes | 1, terms, scores * (scopes % 2 == 0), self._counts.shape)
        return SiteStopWords(self._site_hashes, direct.maximum(inherited))

    def _merge_entries(self) -> None:
        if self._pending_entries:
            weights, scopes, terms = np.concatenate(self._pending_entries, axis=1)
            self._counts += csr_array((weights.astype(np.int64), (scopes, terms)), shape=self._counts.shape)
            self._pending_entries = []


def _get_parent_indexes(lists: pa.ListArray) -> NDArray[np.int64]:
    """Return the index of the list that contains each flattened element."""
    return np.repeat(np.arange(len(lists)), lists.value_lengths().to_numpy())
