"""The fitted tagger, a component of the model: the clusters, the site stop words and the term network."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from upath import UPath

from gpulinks.schemas import TAGS
from gpulinks.settings import Settings, TaggingSettings
from gpulinks.tagging.clusters import Clusters
from gpulinks.tagging.graph import build_exact_graph
from gpulinks.tagging.inputs import Descriptors
from gpulinks.tagging.network import TermNetwork
from gpulinks.tagging.products import run_random_walk, select_top_k
from gpulinks.tagging.ranking import (
    NeighborScores,
    add_implied_terms,
    average_neighbor_terms,
    blend_scores,
    compute_excess_term_weights,
    compute_sentence_weights,
    compute_text_term_weights,
)
from gpulinks.tagging.salience import compute_salience
from gpulinks.tagging.sentences import Sentences, SiteStopWords
from gpulinks.tagging.sparse import csr_from_rows, replace_values
from gpulinks.text.analyzer import Analyzer

_NEAREST_EXEMPLAR_COUNT = 16
_MIN_WALK_TERMS = 48
# Scales blended scores before tanh, so that they cover [0, 1].
_SCORE_SCALE = 2.5
MIN_TAG_SCORE = 0.03
"""A blended score below this is noise from the neighbors' texts."""

TagResult = tuple[NDArray[np.int64], pa.Array]
"""Each row's cluster label, and its tags as `schemas.TAGS`."""


@dataclass(frozen=True)
class Tagger:
    network: TermNetwork
    site_stop_words: SiteStopWords
    clusters: Clusters
    settings: TaggingSettings
    device: torch.device | str

    def tag_rows(self, table: pa.Table) -> TagResult:
        """Tag a `table` of tag inputs that was not clustered, using the nearest exemplars as the neighbors."""
        vectors = Descriptors.from_table(table).vectors
        graph = build_exact_graph(self.clusters.exemplar_vectors, _NEAREST_EXEMPLAR_COUNT, self.device, vectors)
        labels = graph.neighbors[:, 0].astype(np.int64)
        neighbor_weights = average_neighbor_terms(graph, self.clusters.term_weights, graph.neighbors == labels[:, None])
        neighbor_scores = NeighborScores(
            neighbor_weights,
            compute_excess_term_weights(graph, _NEAREST_EXEMPLAR_COUNT, neighbor_weights, self.network.mean_weights),
            duplicate_weights=csr_array(neighbor_weights.shape, dtype=np.float32),
        )
        return labels, self.rank_tags(table, labels, neighbor_scores)

    def rank_tags(self, table: pa.Table, labels: NDArray[np.int64], neighbor_scores: NeighborScores) -> pa.Array:
        """Return the tags of the N rows of `table`, given their cluster `labels` [N] and `neighbor_scores`."""
        sentences = Sentences.from_table(table, self.network.terms)
        if self.settings.ranking == "blend":
            scores = self._compute_blend_scores(self.site_stop_words.downweight_terms(sentences), neighbor_scores)
        elif self.settings.ranking == "cluster":
            scores = self._propagate_scores(self.clusters.term_weights[labels])
        else:
            scores = self._propagate_scores(sentences.compute_term_probabilities())
        top_scores = select_top_k(scores, self.settings.tags)
        if self.settings.ranking == "blend":
            top_scores = _drop_weak_tags(top_scores)
        terms = pa.concat_arrays([self.network.terms, sentences.unknown_terms]).take(top_scores.indices)
        tags = pa.StructArray.from_arrays([terms, pa.array(top_scores.data)], fields=list(TAGS.value_type))
        return pa.ListArray.from_arrays(top_scores.indptr, tags, TAGS)

    def _compute_blend_scores(self, sentences: Sentences, neighbor_scores: NeighborScores) -> csr_array:
        network, corpus_size = self.network, int(self.clusters.sizes.sum())
        sentence_weights = compute_sentence_weights(
            sentences, neighbor_scores.neighbor_weights, network.mean_weights, corpus_size
        )
        text_weights = compute_text_term_weights(sentences, sentence_weights)
        scores = self._propagate_scores(blend_scores(text_weights, neighbor_scores))
        salience = np.append(network.salience, compute_salience(sentences.unknown_terms))[scores.indices]
        scores = add_implied_terms(replace_values(scores, scores.data * salience), network.implications)
        return replace_values(scores, np.tanh(_SCORE_SCALE * scores.data))

    def _propagate_scores(self, scores: csr_array) -> csr_array:
        settings, top_k = self.settings, max(2 * self.settings.tags, _MIN_WALK_TERMS)
        initial_scores = select_top_k(scores, top_k)
        return run_random_walk(initial_scores, self.network.transition, settings.restart, settings.walk_steps, top_k)

    def expand_query(self, text: str, analyzer: Analyzer) -> dict[str, float]:
        return self.network.expand_query(text, analyzer)

    def save(self, directory: UPath) -> None:
        for component in (self.network, self.site_stop_words, self.clusters):
            component.save(directory)

    @classmethod
    def load(cls, directory: UPath, settings: Settings, device: torch.device | str = "cpu") -> Self:
        components = TermNetwork.load(directory), SiteStopWords.load(directory), Clusters.load(directory)
        return cls(*components, settings.tagging, device)


def _drop_weak_tags(scores: csr_array) -> csr_array:
    """Drop the entries below `MIN_TAG_SCORE`, except each row's first. Rows are in descending order."""
    is_kept = scores.data >= MIN_TAG_SCORE
    is_kept[scores.indptr[:-1][np.diff(scores.indptr) > 0]] = True
    offsets = np.append(0, is_kept.cumsum())[scores.indptr]
    return csr_from_rows(offsets, scores.indices[is_kept], scores.data[is_kept], scores.shape[1])
