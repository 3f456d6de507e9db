"""WordNet relations between English nouns. Terms are in the form that `Analyzer.extract_tag_terms` returns."""

import itertools
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from gpulinks.text.lexicon import DATA_DIRECTORY


class _SenseTable:
    """A sense is a (term, synset) pair with its relative frequency. Each term's most frequent sense is first."""

    def __init__(self) -> None:
        with np.load(DATA_DIRECTORY / "english_senses.npz") as arrays:
            self.terms = arrays["terms"].tobytes().decode().split("\n")
            self.sense_offsets = _compute_offsets(arrays["sense_counts"])
            self.synsets = arrays["synsets"]
            self.frequencies = arrays["shares"] / 255
            self.parent_offsets = _compute_offsets(arrays["parent_counts"])
            self.parents = arrays["parents"]
            self.is_physical = arrays["physical"]
        self.rows = dict(zip(self.terms, range(len(self.terms)), strict=True))
        self.term_rows = np.repeat(np.arange(len(self.terms)), np.diff(self.sense_offsets))
        self.synset_order = self.synsets.argsort(kind="stable")
        self.member_offsets = _compute_offsets(np.bincount(self.synsets, minlength=len(self.is_physical)))
        physical_frequencies = np.bincount(self.term_rows, self.frequencies * self.is_physical[self.synsets])
        self.concreteness: list[float] = (physical_frequencies / np.bincount(self.term_rows, self.frequencies)).tolist()

    def get_senses(self, term: str) -> list[tuple[int, float]]:
        row = self.rows.get(term)
        senses = slice(0) if row is None else slice(*self.sense_offsets[row : row + 2])
        return list(zip(self.synsets[senses].tolist(), self.frequencies[senses].tolist(), strict=True))

    @cache  # noqa: B019 (the one instance lives as long as the process)
    def get_members(self, synset: int) -> list[tuple[str, float]]:
        senses = self.synset_order[slice(*self.member_offsets[synset : synset + 2])]
        return [(self.terms[self.term_rows[sense]], float(self.frequencies[sense])) for sense in senses]

    def build_frequency_matrix(self) -> csr_array:
        """Return the sense frequencies as a sparse float64 [terms, synsets] matrix."""
        return csr_array((self.frequencies, self.synsets, self.sense_offsets), (len(self.terms), len(self.is_physical)))

    def compute_ancestor_distances(self, synsets: NDArray[np.integer]) -> csr_array:
        """Return the shortest distance from each of `synsets` [n] to each ancestor, as a sparse [n, synsets] matrix."""
        synset_count = len(self.is_physical)
        parents = csr_array(
            (np.ones(len(self.parents), bool), self.parents, self.parent_offsets), (synset_count, synset_count)
        )
        steps, frontier = csr_array((len(synsets), synset_count), dtype=np.int32), parents[synsets]
        for step in itertools.count(1):
            if not (unvisited := frontier > steps).nnz:
                break
            steps, frontier = steps + step * unvisited, unvisited @ parents
        return steps

    def compute_root_paths(self, synsets: NDArray[np.integer]) -> NDArray[np.int32]:
        """Return int32 [n, depth]: the path from each of `synsets` to the root by first parents, padded with -1."""
        levels = [synsets]
        while (levels[-1] >= 0).any():
            start, end = self.parent_offsets[levels[-1]], self.parent_offsets[levels[-1] + 1]
            levels.append(np.where((levels[-1] >= 0) & (start < end), self.parents.take(start, mode="clip"), -1))
        return np.stack(levels, 1).astype(np.int32)


_load_senses = cache(_SenseTable)


def _compute_offsets(counts: NDArray[np.integer]) -> NDArray[np.int64]:
    return np.concatenate([[0], counts.cumsum(dtype=np.int64)])


def get_synonyms(term: str) -> dict[str, float]:
    """Return the synonyms of `term`, each with the probability that both terms are used in a shared sense."""
    weights: dict[str, float] = {}
    for synset, frequency in _load_senses().get_senses(term):
        for other, other_frequency in _load_senses().get_members(synset):
            weights[other] = weights.get(other, 0) + frequency * other_frequency
    weights.pop(term, None)
    return weights


def get_hypernyms(terms: Sequence[str], step_decay: float = 1, min_probability: float = 0) -> list[dict[str, float]]:
    """Return each term's transitive hypernyms (of kinds and instances) with weights: "person" for "man".

    A weight is the probability that both terms are used in senses with this relation, multiplied by `step_decay` for
    each edge between the senses. Hypernyms with a probability below `min_probability` are omitted.
    """
    senses = _load_senses()
    rows = np.array([senses.rows.get(term, -1) for term in terms], np.int64)
    frequencies = senses.build_frequency_matrix()
    term_frequencies = frequencies[rows[rows >= 0]]
    synsets = np.unique(term_frequencies.indices)
    distances = senses.compute_ancestor_distances(synsets)
    # The real part sums the probabilities; the imaginary part sums them with `step_decay` applied.
    ancestor_weights = term_frequencies[:, synsets] @ csr_array(
        (1 + 1j * step_decay**distances.data, distances.indices, distances.indptr), distances.shape
    )
    pairs = (ancestor_weights @ frequencies.T).tocoo()
    term_indexes, probabilities = np.flatnonzero(rows >= 0)[pairs.row], pairs.data.real
    mask = (probabilities >= min_probability) & (pairs.col != rows[term_indexes])
    weights = pairs.data.imag / probabilities.clip(min=1)
    hypernyms: list[dict[str, float]] = [{} for _ in terms]
    for term_index, row, weight in zip(
        term_indexes[mask].tolist(), pairs.col[mask].tolist(), weights[mask].tolist(), strict=True
    ):
        hypernyms[term_index][senses.terms[row]] = weight
    return hypernyms


def get_concreteness(term: str) -> float | None:
    """Return the fraction of the uses of `term` that denote a physical entity, or None if it is not in WordNet."""
    row = _load_senses().rows.get(term)
    return None if row is None else _load_senses().concreteness[row]


def compute_similarity(
    terms: Sequence[str], first: NDArray[np.integer], second: NDArray[np.integer]
) -> NDArray[np.float32]:
    """Return float32 [P]: the Wu-Palmer similarity of the most frequent senses of `terms[first]` and `terms[second]`.

    `first` and `second` are integer [P] indexes. The similarity is 0 if either term is not in WordNet.
    """
    senses = _load_senses()
    rows = np.array([senses.rows.get(term, -1) for term in terms], np.int64)
    root_paths = senses.compute_root_paths(np.where(rows >= 0, senses.synsets[senses.sense_offsets[rows.clip(0)]], -1))
    depths = (root_paths >= 0).sum(1)
    common_depths = np.zeros(len(first), np.float32)
    for level in range(root_paths.shape[1] - 1):
        synsets = np.where(level < depths, root_paths[np.arange(len(terms)), depths - 1 - level], -1)
        common_depths += (synsets[first] == synsets[second]) & (synsets[first] >= 0)
    return (2 * common_depths / np.maximum(depths[first] + depths[second], 1)).astype(np.float32)
