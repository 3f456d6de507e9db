"""Fitting of the term network: its vocabulary (frequent terms plus their WordNet hypernyms) and its edges."""

from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from gpulinks.tagging.network import TermNetwork
from gpulinks.tagging.products import multiply_top_k, select_top_k
from gpulinks.tagging.salience import compute_salience
from gpulinks.tagging.sparse import compute_column_means, csr_from_entries, get_row_indexes, replace_values
from gpulinks.text import wordnet

_MAX_EDGES_PER_TERM = 32
_CANDIDATE_EDGES_PER_TERM = 48
_WORDNET_WEIGHT = 0.3

_MIN_HYPERNYM_PROBABILITY = 0.1
# Less frequent terms are mostly proper names, and query expansion uses only a term's most frequent hyponyms.
_MAX_HYPERNYM_LOOKUPS = 30_000
_HYPERNYM_STEP_DECAY = 0.95
_MIN_HYPERNYM_CONCRETENESS = 0.5
# Hypernyms that apply to almost any image, and so carry no information.
_GENERIC_WORDS = """
    entity, physical entity, object, physical object, whole, unit, thing, matter, artifact, artefact, instrumentality,
    instrumentation, living thing, animate thing, organism, being, causal agent, causal agency, cause, article,
    natural object, solid, substance, location, region, area, part, structure, covering, surface, commodity, trade good,
    consumer goods, device, container, representation
"""
_GENERIC_TERMS = frozenset(word.strip() for word in _GENERIC_WORDS.split(","))


class TermCounter:
    """Term frequencies, kept in Arrow tables, where millions of terms take little memory."""

    def __init__(self) -> None:
        self._tables = [pa.table({"values": pa.array([], pa.string()), "counts": pa.array([], pa.int64())})]
        self._pending_row_count = 0

    def add_table(self, tag_inputs: pa.Table) -> None:
        terms = pc.list_flatten(tag_inputs["terms"], recursive=True).combine_chunks()
        counts = np.bincount(terms.indices.to_numpy(), minlength=len(terms.dictionary))
        self._tables.append(pa.table({"values": terms.dictionary, "counts": counts}).filter(counts > 0))
        self._pending_row_count += len(self._tables[-1])
        if self._pending_row_count > max(len(self._tables[0]), 1 << 20):
            self._merge_tables()

    def get_most_frequent(self, max_count: int) -> list[str]:
        """Return up to `max_count` terms by descending frequency, with ties in alphabetical order."""
        self._merge_tables()
        ranked = self._tables[0].sort_by([("counts", "descending"), ("values", "ascending")])
        return ranked["values"][:max_count].to_pylist()

    def _merge_tables(self) -> None:
        sums = pa.concat_tables(self._tables).group_by("values", use_threads=False).aggregate([("counts", "sum")])
        self._tables = [pa.table({"values": sums["values"], "counts": sums["counts_sum"]})]
        self._pending_row_count = 0


def build_vocabulary(terms: list[str], max_terms: int) -> tuple[list[str], csr_array]:
    """Extend `terms`, ordered by descending frequency, with their hypernyms.

    Returns T <= `max_terms` sorted terms and the float32 matrix [T, T] from each term to its hypernyms.
    """
    vocabulary: dict[str, dict[str, float]] = {}
    hypernyms = _look_up_hypernyms(terms[:_MAX_HYPERNYM_LOOKUPS])
    all_hypernyms = {hypernym for term_hypernyms in hypernyms.values() for hypernym in term_hypernyms}
    hypernyms |= _look_up_hypernyms([term for term in terms[_MAX_HYPERNYM_LOOKUPS:] if term in all_hypernyms])
    for term in terms:
        vocabulary[term] = hypernyms.get(term, {})
        for hypernym in vocabulary[term]:
            vocabulary.setdefault(hypernym, {})
        if len(vocabulary) >= max_terms:
            break
    term_ids = {term: term_id for term_id, term in enumerate(sorted(list(vocabulary)[:max_terms]))}
    edges = [
        (term_ids[term], term_ids[hypernym], weight)
        for term in term_ids
        for hypernym, weight in vocabulary[term].items()
        if hypernym in term_ids
    ]
    rows, columns, weights = np.array(edges).reshape(-1, 3).T
    return list(term_ids), csr_from_entries(rows, columns, weights, (len(term_ids), len(term_ids)))


def build_network(
    terms: list[str], concreteness: np.ndarray, hypernyms: csr_array, term_weights: csr_array
) -> TermNetwork:
    """Build the network from `term_weights`, float32 [P, T]: each term's weight in the text of each unique image."""
    term_array, mean_weights = pa.array(terms, pa.string()), compute_column_means(term_weights)
    salience = compute_salience(term_array, concreteness, mean_weights)
    return TermNetwork(term_array, mean_weights, salience, compute_term_similarity(terms, term_weights), hypernyms)


def compute_term_similarity(terms: list[str], term_weights: csr_array) -> csr_array:
    """Return phi(i, j), float32 [T, T], for each term's `_MAX_EDGES_PER_TERM` strongest edges.

    It is the cosine of two columns of `term_weights` [P, T], scaled down for terms that are dissimilar in WordNet.
    """
    # Each norm includes one pseudo-image, so that a single co-occurrence of two rare terms is not a strong edge.
    max_weight = term_weights.data.max(initial=1e-9)
    squared_norms = np.bincount(term_weights.indices, term_weights.data**2, len(terms))
    norms = np.sqrt(squared_norms + max_weight**2).astype(np.float32)
    normalized = replace_values(term_weights, term_weights.data / norms[term_weights.indices])
    cosine = multiply_top_k(normalized.T.tocsr(), normalized, _CANDIDATE_EDGES_PER_TERM)
    rows = get_row_indexes(cosine)
    factors = 1 - _WORDNET_WEIGHT + _WORDNET_WEIGHT * wordnet.compute_similarity(terms, rows, cosine.indices)
    return select_top_k(replace_values(cosine, cosine.data * factors * (rows != cosine.indices)), _MAX_EDGES_PER_TERM)


def _look_up_hypernyms(terms: list[str]) -> dict[str, dict[str, float]]:
    results = wordnet.get_hypernyms(terms, _HYPERNYM_STEP_DECAY, _MIN_HYPERNYM_PROBABILITY)
    return {
        term: {hypernym: weight for hypernym, weight in hypernyms.items() if _is_informative_hypernym(hypernym)}
        for term, hypernyms in zip(terms, results, strict=True)
    }


@cache
def _is_informative_hypernym(term: str) -> bool:
    return term not in _GENERIC_TERMS and (wordnet.get_concreteness(term) or 0) >= _MIN_HYPERNYM_CONCRETENESS
