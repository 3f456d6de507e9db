"""The term network, and query expansion over it. Must not import torch, so that keyword search starts quickly."""

import sys
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy.sparse import csr_array
from upath import UPath

from gpulinks.errors import InputError
from gpulinks.storage import read_arrays, read_table, write_arrays, write_table
from gpulinks.tagging.sparse import csr_from_rows, get_row_indexes, normalize_rows, replace_values
from gpulinks.text import wordnet
from gpulinks.text.analyzer import Analyzer

_TERMS_FILE = "tagger_terms.parquet"
_NETWORK_FILE = "tagger_network.safetensors"
# `TermNetwork` field -> key in `_NETWORK_FILE`. The values are part of the stored format.
_STORED_KEYS = {"mean_weights": "rates", "salience": "salience", "similarity": "similarity", "hypernyms": "broader"}

_MIN_SYNONYM_PROBABILITY = 0.1
# Weights of expansion terms, by their relation to a query term.
_INFLECTION_WEIGHT = 0.9
_PHRASE_WORD_WEIGHT = 0.2
_HYPONYM_WEIGHT = 0.8
_HYPERNYM_WEIGHT = 0.3
_SIBLING_WEIGHT = 0.1
_FIRST_HOP_WEIGHT = 0.2
_SECOND_HOP_WEIGHT = 0.1
# Added to a hypernym's hyponym count, which divides the weight of its siblings.
_SIBLING_COUNT_SMOOTHING = 10
# These bound the number of posting lists that a search reads.
_MAX_HYPONYMS = 256
_MAX_ASSOCIATED_TERMS = 64
_MAX_SUFFIX_LENGTH = _MIN_STEM_LENGTH = 3


@dataclass(frozen=True)
class TermNetwork:
    terms: pa.StringArray
    """[T], sorted."""
    mean_weights: NDArray[np.float32]
    """[T]: each term's mean weight over the unique images; 0 for a term that only WordNet supplied."""
    salience: NDArray[np.float32]
    """[T]: each term's prior quality as a tag."""
    similarity: csr_array
    """[T, T]: phi(i, j), for each term's strongest edges."""
    hypernyms: csr_array
    """[T, T]: the confidence that an image of term i is also an image of its hypernym j."""

    @cached_property
    def transition(self) -> csr_array:
        """[T, T]: the random walk's transition matrix (equation 2)."""
        return normalize_rows(self.similarity)

    @cached_property
    def implications(self) -> csr_array:
        """[T, T]: `hypernyms` scaled by corpus usage, so "man" implies "person" but "tree" not "tracheophyte".

        The entries are raised to the fourth power, as `ranking.add_implied_terms` expects.
        """
        hypernyms, mean_weights = self.hypernyms, self.mean_weights
        usage_ratios = mean_weights[hypernyms.indices] / mean_weights[get_row_indexes(hypernyms)].clip(1e-12)
        return replace_values(hypernyms, (hypernyms.data * usage_ratios.clip(max=1) ** 0.5) ** 4)

    @cached_property
    def hyponyms(self) -> csr_array:
        return self.hypernyms.T.tocsr()

    def expand_query(self, text: str, analyzer: Analyzer, languages: Sequence[str] = ("en",)) -> dict[str, float]:
        """Return the weight of each tag in a search for `text`. An image's score is the sum of weight * tag score.

        `text` is analyzed in each of `languages`, because a tag's form depends on the analysis of its own language.
        """
        weights = _add_synonyms(extract_query_terms(text, analyzer, languages))
        for language in set(languages) - {"en"}:
            for form in self._find_inflections(text, analyzer, language):
                # In an English corpus "plan" is a separate word, although a French stemmer conflates it with "plane".
                if languages[0] == "en" and wordnet.get_concreteness(form) is not None:
                    continue
                weights[form] = max(weights.get(form, 0), _INFLECTION_WEIGHT)
        by_index = {index: weight for term, weight in weights.items() if (index := self.find_term(term)) is not None}
        query = _make_row(np.array([*by_index]), np.array([*by_index.values()]), len(self.terms))
        hyponyms = (query @ self.hyponyms).minimum(1)
        hyponyms = _select_top_entries(hyponyms, hyponyms.data * self.mean_weights[hyponyms.indices], _MAX_HYPONYMS)
        expanded = self._find_associated_terms(query).maximum(_HYPONYM_WEIGHT * hyponyms).maximum(query)
        return weights | dict(zip(self.terms.take(expanded.indices).to_pylist(), expanded.data.tolist(), strict=True))

    def find_term(self, term: str) -> int | None:
        """Return the index of `term` in `terms`, or None."""
        index = self._bisect_terms(term)
        return index if index < len(self.terms) and self.terms[index].as_py() == term else None

    def _find_by_prefix(self, prefix: str) -> list[str]:
        return self.terms[self._bisect_terms(prefix) : self._bisect_terms(prefix + chr(sys.maxunicode))].to_pylist()

    def _bisect_terms(self, term: str) -> int:
        return bisect_left(self.terms, term, key=lambda scalar: scalar.as_py())

    def _find_inflections(self, text: str, analyzer: Analyzer, language: str) -> list[str]:
        """Return the terms that share a stem in `language` with a word of `text`. Only English tags are lemmatized."""
        words = analyzer.extract_tag_terms([text], language)[0]
        prefixes = {word[: max(len(word) - _MAX_SUFFIX_LENGTH, _MIN_STEM_LENGTH)] for word in words}
        forms = sorted(
            {form for prefix in prefixes if len(prefix) >= _MIN_STEM_LENGTH for form in self._find_by_prefix(prefix)}
        )
        stems = analyzer.extract_link_terms([text, *forms], language)
        query_stems, *form_stems = np.split(stems.ids, stems.offsets[1:-1])
        return [form for form, ids in zip(forms, form_stems, strict=True) if len(ids) == 1 and ids[0] in query_stems]

    def _find_associated_terms(self, query: csr_array) -> csr_array:
        """Return [1, T]: the terms of images that may contain the object without naming it ("kitchen" for "oven")."""
        hypernyms = (query @ self.hypernyms).minimum(1)
        hyponym_counts = np.diff(self.hyponyms.indptr)[hypernyms.indices] + _SIBLING_COUNT_SMOOTHING
        siblings = (replace_values(hypernyms, hypernyms.data / hyponym_counts) @ self.hyponyms).minimum(1)
        first_hop = query.maximum(_select_top_entries(siblings, siblings.data, _MAX_ASSOCIATED_TERMS)) @ self.similarity
        second_hop = csr_array(first_hop.data[None]) @ normalize_rows(self.similarity[first_hop.indices])
        reached = (_FIRST_HOP_WEIGHT * first_hop + _SECOND_HOP_WEIGHT * second_hop).minimum(_HYPERNYM_WEIGHT)
        associated = reached.maximum(_HYPERNYM_WEIGHT * hypernyms).maximum(_SIBLING_WEIGHT * siblings)
        is_in_corpus = self.mean_weights[associated.indices] > 0
        return _select_top_entries(associated, associated.data * is_in_corpus, _MAX_ASSOCIATED_TERMS)

    def save(self, directory: UPath) -> None:
        write_table(directory / _TERMS_FILE, pa.table({"term": self.terms}))
        write_arrays(directory / _NETWORK_FILE, {key: getattr(self, name) for name, key in _STORED_KEYS.items()})

    @classmethod
    def load(cls, directory: UPath) -> Self:
        arrays = read_arrays(directory / _NETWORK_FILE)
        try:
            terms = read_table(directory / _TERMS_FILE)["term"].combine_chunks()
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"{directory / _TERMS_FILE} is missing or damaged: {error}") from error
        return cls(terms, **{name: arrays[key] for name, key in _STORED_KEYS.items()})


def extract_query_terms(text: str, analyzer: Analyzer, languages: Sequence[str]) -> dict[str, float]:
    """Return the weighted terms of `text` itself, without expansion."""
    terms = [term for language in languages for term in analyzer.extract_tag_terms([text], language)[0]]
    phrase_words = {word for term in terms if " " in term for word in term.split()}
    weights = {term: _PHRASE_WORD_WEIGHT if term in phrase_words else 1.0 for term in terms}
    # The literal query matches a stored tag even if the analyzer does not classify it as a noun in isolation.
    if literal := " ".join(text.lower().split()):
        weights[literal] = 1.0
    return weights


def _add_synonyms(terms: dict[str, float]) -> dict[str, float]:
    weights = dict(terms)
    for term, weight in terms.items():
        for synonym, probability in wordnet.get_synonyms(term).items():
            if probability >= _MIN_SYNONYM_PROBABILITY:
                weights[synonym] = max(weights.get(synonym, 0), weight * min(probability, 1) ** 0.5)
    return weights


def _select_top_entries(row: csr_array, priorities: np.ndarray, max_count: int) -> csr_array:
    """Keep the `max_count` entries of `row` [1, T] with the highest nonzero `priorities` [nnz]."""
    selected = np.argsort(-priorities, kind="stable")[: min(max_count, np.count_nonzero(priorities))]
    return _make_row(row.indices[selected], row.data[selected], row.shape[1])


def _make_row(columns: np.ndarray, values: np.ndarray, width: int) -> csr_array:
    return csr_from_rows(np.array([0, len(columns)]), columns, values, width)
