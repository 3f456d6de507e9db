"""Passes over all shards for clustering: the per-row data kept in memory, and term weights per image and cluster."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy.sparse import csr_array, vstack

from gpulinks.errors import InputError
from gpulinks.schemas import PREVIEW_SIZE
from gpulinks.settings import Settings, TaggingSettings
from gpulinks.tagging.duplicates import find_near_duplicates
from gpulinks.tagging.graph import NeighborGraph
from gpulinks.tagging.inputs import Descriptors, Previews
from gpulinks.tagging.network_fit import TermCounter
from gpulinks.tagging.products import multiply_top_k, select_top_k
from gpulinks.tagging.ranking import average_corpus_neighbor_terms, compute_sentence_weights, compute_text_term_weights
from gpulinks.tagging.sentences import Sentences, SiteStopWords, SiteTermCounter
from gpulinks.tagging.sparse import build_membership_matrix, compute_column_means, resize_columns
from gpulinks.threads import Mapper

Result = TypeVar("Result")

MAX_TERMS = 200_000
"""The size limit of the term network. A less frequent term can still tag the images whose own text contains it."""
_MAX_TERMS_PER_IMAGE = 32
_MAX_TERMS_PER_CLUSTER = 64
# Each iteration weights the sentences by the neighbors' term weights from the previous, noisier iteration.
_REWEIGHTING_ITERATIONS = 2


@dataclass(frozen=True, slots=True)
class Corpus:
    """N rows of tag inputs, with P unique images."""

    tag_inputs: Sequence[pa.Table]
    """One table per shard. The sequence may read them lazily."""
    shard_offsets: NDArray[np.int64]
    """[shard count + 1]: the first row of each shard, then N."""
    site_hashes: NDArray[np.int64]
    """[N]."""
    page_hashes: NDArray[np.int64]
    """[N]."""
    unique_image_index: NDArray[np.int64]
    """[N]: each row's index among the unique images."""
    representative_rows: NDArray[np.int64]
    """[P]: one row of each unique image."""
    vectors: NDArray[np.float16]
    """[P, D]: the descriptors of those rows."""
    frequent_terms: list[str]
    """Up to `MAX_TERMS`, by descending frequency."""

    @classmethod
    def from_shards(cls, tag_inputs: Sequence[pa.Table], settings: Settings) -> Self:
        """Count terms and merge near-duplicates, in one pass over `tag_inputs`."""
        term_counter, tables = TermCounter(), []
        for table in tag_inputs:
            term_counter.add_table(table)
            tables.append(table.select(["file", "page", "site", "vector", "thumbnail"]))
        shard_offsets = np.cumsum([0, *map(len, tables)])
        if not shard_offsets[-1]:
            raise InputError("there is no image to cluster")
        combined = pa.concat_tables(tables)
        file_hashes, site_hashes, page_hashes = (combined[name].to_numpy() for name in ("file", "site", "page"))
        descriptors = Descriptors.from_table(combined)
        del combined, tables
        pa.default_memory_pool().release_unused()
        unique_image_index, rows = find_near_duplicates(
            file_hashes, descriptors.thumbnails, partial(_read_previews, tag_inputs, shard_offsets), settings.seed
        )
        terms = term_counter.get_most_frequent(MAX_TERMS)
        vectors = descriptors.vectors[rows]
        return cls(tag_inputs, shard_offsets, site_hashes, page_hashes, unique_image_index, rows, vectors, terms)

    def map_shards(self, function: Callable[[pa.Table, slice], Result], mapper: Mapper) -> Iterator[Result]:
        """Yield `function(table, row_slice)` for each shard, in order."""
        # `mapper` may copy the closure, so it does not refer to `self`.
        tag_inputs, offsets = self.tag_inputs, self.shard_offsets

        def process_shard(shard_index: int) -> Result:
            return function(tag_inputs[shard_index], slice(*offsets[shard_index : shard_index + 2]))

        return mapper(process_shard, range(len(tag_inputs)))


def _read_previews(
    tag_inputs: Sequence[pa.Table], shard_offsets: NDArray[np.int64], rows: NDArray[np.int64]
) -> Previews:
    """Return the previews of `rows`, reading only their shards."""
    result = Previews(np.empty((len(rows), PREVIEW_SIZE**2), np.uint8), np.empty((len(rows), 2), np.int32))
    order = rows.argsort()
    for shard_index, indexes in enumerate(np.split(order, rows[order].searchsorted(shard_offsets[1:-1]))):
        if len(indexes):
            previews = Previews.from_table(tag_inputs[shard_index])[rows[indexes] - shard_offsets[shard_index]]
            result.pixels[indexes], result.sizes[indexes] = previews.pixels, previews.sizes
    return result


@dataclass(frozen=True, slots=True)
class PooledTermWeights:
    by_unique_image: csr_array
    """[P, T]."""
    by_cluster: csr_array
    """[C, T]."""
    site_stop_words: SiteStopWords


def pool_term_weights(
    corpus: Corpus,
    graph: NeighborGraph,
    labels: NDArray[np.int64],
    terms: list[str],
    is_concrete: NDArray[np.bool_],
    settings: TaggingSettings,
    mapper: Mapper,
) -> PooledTermWeights:
    """Average the rows' weights of the T `terms` by unique image and by cluster. `labels` is [P], `is_concrete` [T]."""
    term_array = pa.array(terms, pa.string())
    is_blend = settings.ranking == "blend"
    unique_image_index = corpus.unique_image_index
    site_counter = SiteTermCounter(corpus.site_hashes, corpus.page_hashes, len(terms))

    def select_top_terms(weights: csr_array) -> csr_array:
        return select_top_k(resize_columns(weights, len(term_array)), _MAX_TERMS_PER_IMAGE)

    def compute_initial_weights(table: pa.Table, rows: slice) -> tuple[csr_array, np.ndarray]:
        sentences = Sentences.from_table(table, term_array)
        weights = compute_text_term_weights(sentences) if is_blend else sentences.compute_term_probabilities()
        return select_top_terms(weights), site_counter.compute_entries(rows.start, sentences)

    def reweight_shard(previous: csr_array, mean_weights: np.ndarray, table: pa.Table, rows: slice) -> csr_array:
        sentences = site_stop_words.downweight_terms(Sentences.from_table(table, term_array))
        if not sentences.has_multi_sentence_text:
            return select_top_terms(compute_text_term_weights(sentences))
        neighbor_weights = average_corpus_neighbor_terms(graph, labels, previous, unique_image_index[rows])
        sentence_weights = compute_sentence_weights(sentences, neighbor_weights, mean_weights, len(unique_image_index))
        return select_top_terms(compute_text_term_weights(sentences, sentence_weights))

    by_shard = []
    for initial_weights, site_entries in corpus.map_shards(compute_initial_weights, mapper):
        by_shard.append(initial_weights)
        site_counter.add_entries(site_entries)
    site_stop_words = site_counter.build_stop_words(is_concrete)
    for _ in range(_REWEIGHTING_ITERATIONS if is_blend else 0):
        previous = average_rows_by_label(vstack(by_shard, "csr"), unique_image_index, _MAX_TERMS_PER_IMAGE, is_blend)
        by_shard.clear()
        by_shard += corpus.map_shards(partial(reweight_shard, previous, compute_column_means(previous)), mapper)
        del previous
    by_row = vstack(by_shard, "csr")
    by_shard.clear()
    return PooledTermWeights(
        by_unique_image=average_rows_by_label(by_row, unique_image_index, _MAX_TERMS_PER_IMAGE, is_blend),
        by_cluster=average_rows_by_label(by_row, labels[unique_image_index], _MAX_TERMS_PER_CLUSTER),
        site_stop_words=site_stop_words,
    )


def average_rows_by_label(
    matrix: csr_array, labels: NDArray[np.int64], top_k: int, weight_by_maximum: bool = False
) -> csr_array:
    """Return the `top_k` largest entries of the mean of each label's nonempty rows. `matrix` is [N, T], `labels` [N].

    For term probabilities and cluster labels, this is equation 1. `weight_by_maximum` weights each row by the square of
    its maximum, so that duplicates without a description barely dilute the mean.
    """
    weights = matrix.max(axis=1).toarray() ** 2 if weight_by_maximum and matrix.nnz else np.diff(matrix.indptr) > 0
    totals = np.bincount(labels, weights)
    membership = build_membership_matrix(labels, len(totals), weights / totals[labels].clip(1e-30))
    return multiply_top_k(membership, matrix, top_k)
