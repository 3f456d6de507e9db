"""The `blend` ranking: an image's terms are reweighted by its neighbors' terms and extended by its duplicates'."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from gpulinks.tagging.graph import NeighborGraph
from gpulinks.tagging.products import multiply_top_k
from gpulinks.tagging.sentences import Sentences
from gpulinks.tagging.sparse import (
    csr_from_rows,
    gather_values,
    get_row_indexes,
    normalize_rows,
    replace_values,
    resize_columns,
)
from gpulinks.tagging.terms import TextKind

_MAX_NEIGHBOR_TERMS = 64
_NEIGHBOR_INVERSE_TEMPERATURE = 4.0
_SAME_CLUSTER_FACTOR = 1.15
# Added to the numerator and denominator of a term's lift, so that one neighbor's incidental term cannot dominate.
_LIFT_SMOOTHING = 0.04
_SENTENCE_INVERSE_TEMPERATURE = 6.0
_SENTENCE_WEIGHT_RANGE = 0.05, 1.0
_DESCRIPTION_SENTENCE_WEIGHT_RANGE = 0.25, 0.55
_DUPLICATE_FACTOR = 0.7
_IMPLIED_FACTOR = 0.65
_MAX_IMPLIED_TERMS = 8
# Added to every neighbor weight, so that a term that no neighbor has keeps a positive score.
_NEIGHBOR_SMOOTHING = 0.05
_EXCESS_FACTOR = 0.2


class NeighborScores(NamedTuple):
    """The term weights that other images contribute to each of N images, each float32 [N, T]."""

    neighbor_weights: csr_array
    """The result of `average_neighbor_terms`."""
    excess_weights: csr_array
    """The result of `compute_excess_term_weights`."""
    duplicate_weights: csr_array
    """The mean over the image's group of near-duplicates; zero for an image that has none."""


def average_neighbor_terms(graph: NeighborGraph, term_weights: csr_array, is_same_cluster: np.ndarray) -> csr_array:
    """Return [N, T]: the weighted mean of the rows of `term_weights` [P, T] that `graph` [N, k] lists.

    `is_same_cluster` is bool [N, k].
    """
    is_valid = graph.neighbors >= 0
    edge_weights = _compute_edge_weights(graph) * np.where(is_same_cluster, _SAME_CLUSTER_FACTOR, 1)
    offsets = np.append(0, is_valid.sum(axis=1).cumsum())
    adjacency = csr_from_rows(offsets, graph.neighbors[is_valid], edge_weights[is_valid], term_weights.shape[0])
    return multiply_top_k(normalize_rows(adjacency), term_weights, _MAX_NEIGHBOR_TERMS)


def average_corpus_neighbor_terms(
    graph: NeighborGraph, labels: NDArray[np.int64], term_weights: csr_array, unique_image_index: NDArray[np.int64]
) -> csr_array:
    """Apply `average_neighbor_terms` to the rows `unique_image_index` [N] of a corpus graph with `labels` [P]."""
    subgraph = graph[unique_image_index]
    is_same_cluster = labels[subgraph.neighbors] == labels[unique_image_index, None]
    return average_neighbor_terms(subgraph, term_weights, is_same_cluster)


def compute_text_term_weights(sentences: Sentences, sentence_weights: np.ndarray | float = 1.0) -> csr_array:
    """Return [N, W]: each term's weight in the image's own text, in [0, 1]. `sentence_weights` is [S] or a scalar."""
    sums = sentences.sum_by_image(sentences.term_weights, sentence_weights)
    return replace_values(sums, np.tanh(sums.data))


def compute_sentence_weights(
    sentences: Sentences, neighbor_weights: csr_array, mean_weights: np.ndarray, corpus_size: int
) -> np.ndarray:
    """Return float64 [S]: a softmax over each text's sentences, mapped linearly to a weight range.

    A sentence's logit is the log lift of its terms in `neighbor_weights` [N, T] over the corpus's `mean_weights` [T].
    """
    rows, columns = get_row_indexes(sentences.counts), sentences.counts.indices
    # Subtract the image's own contribution to `mean_weights`, which would penalize long sentences in a small corpus.
    baseline = (np.append(mean_weights, 0).take(columns, mode="clip") - 1 / corpus_size).clip(0)
    observed = gather_values(sentences.pad_columns(neighbor_weights), sentences.image_indexes[rows], columns)
    log_lift = np.log((observed + baseline + _LIFT_SMOOTHING) / (2 * baseline + _LIFT_SMOOTHING))
    logits = np.bincount(rows, log_lift) / np.sqrt(np.bincount(rows))
    odds = np.exp((_SENTENCE_INVERSE_TEMPERATURE * logits).clip(-500, 500))
    probabilities = odds / np.bincount(sentences.text_indexes, odds)[sentences.text_indexes]
    # Every sentence of a description concerns the image, and the first is the most important.
    description_weights = np.where(
        sentences.is_first_in_text, 1, np.interp(probabilities, (0, 1), _DESCRIPTION_SENTENCE_WEIGHT_RANGE)
    )
    default_weights = np.interp(probabilities, (0, 1), _SENTENCE_WEIGHT_RANGE)
    return np.where(sentences.text_kinds == TextKind.DESCRIPTION, description_weights, default_weights)


def compute_excess_term_weights(
    graph: NeighborGraph, target_count: int, neighbor_weights: csr_array, mean_weights: np.ndarray
) -> csr_array:
    """Return [N, T]: the positive part of `neighbor_weights` [N, T] minus the corpus's `mean_weights` [T].

    If `graph` has fewer than `target_count` neighbors per image, the rest count as neighbors with similarity 0 and no
    terms. In a small corpus, this keeps a coincidentally similar image from contributing its terms.
    """
    total_weights = _compute_edge_weights(graph).sum(axis=1)
    coverage = total_weights / (total_weights + target_count - graph.neighbors.shape[1] + 1e-9)
    scaled = neighbor_weights.data * coverage[get_row_indexes(neighbor_weights)]
    return replace_values(neighbor_weights, (scaled - mean_weights[neighbor_weights.indices]).clip(0))


def blend_scores(text_weights: csr_array, neighbor_scores: NeighborScores) -> csr_array:
    """Return [N, W]: `text_weights * sqrt(neighbor_weights + _NEIGHBOR_SMOOTHING) + _EXCESS_FACTOR * excess_weights`.

    `text_weights` [N, W] is first raised to at least `_DUPLICATE_FACTOR * duplicate_weights`. Terms that the neighbors
    also have rank highest, and terms that only the neighbors have rank lowest.
    """
    neighbor_weights, excess_weights, duplicate_weights = (
        resize_columns(weights, text_weights.shape[1]) for weights in neighbor_scores
    )
    text_weights = text_weights.maximum(_DUPLICATE_FACTOR * duplicate_weights)
    base_factor = _NEIGHBOR_SMOOTHING**0.5
    gain = replace_values(neighbor_weights, np.sqrt(neighbor_weights.data + _NEIGHBOR_SMOOTHING) - base_factor)
    return base_factor * text_weights + text_weights.multiply(gain) + _EXCESS_FACTOR * excess_weights


def add_implied_terms(scores: csr_array, implications: csr_array) -> csr_array:
    """Add hypernyms to `scores` [N, W], each below the strongest term that implies it. `implications` is [T, T]."""
    # The 4-norm approximates the maximum, and its fourth power is a matrix product.
    fourth_powers = multiply_top_k(scores.power(4), implications, _MAX_IMPLIED_TERMS)
    implied = replace_values(fourth_powers, _IMPLIED_FACTOR * fourth_powers.data**0.25)
    return scores.maximum(resize_columns(implied, scores.shape[1]))


def _compute_edge_weights(graph: NeighborGraph) -> np.ndarray:
    return np.exp(_NEIGHBOR_INVERSE_TEMPERATURE * graph.similarities.astype(np.float32))
