"""Tags by CLIP embeddings: an image's own terms are reranked, and an image without text gets terms of a vocabulary."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array, eye_array
from upath import UPath

from gpulinks.schemas import TAGS
from gpulinks.storage import read_arrays, write_arrays
from gpulinks.tagging.inputs import find_textless_rows
from gpulinks.tagging.products import select_top_k
from gpulinks.text.lexicon import DATA_DIRECTORY
from gpulinks.text.wordnet import get_hypernyms

Embeddings = NDArray[np.float16]
"""[N, E] with unit-norm rows."""
TextEncoder = Callable[[Sequence[str]], Embeddings]

LOGIT_SCALE = 100.0
"""The inverse temperature that CLIP models are trained with."""
PROMPTS = ("a photo containing a {}.", "there is a {} in the scene.", "a photo with a small {} in the background.")
"""A query is the mean over all of them. A tag uses the first, which ends with the term, and so is cheapest."""
_FILE_NAME = "clip.safetensors"
_BIAS_TERM_STRIDE = 16
_PIXEL_WEIGHT = 0.15
"""Of CLIP's logit, relative to the logarithm of a term's score by text."""
_HYPERNYM_DECAY = 0.6
_MIN_VOCABULARY_SCORE = 0.1


@dataclass(frozen=True)
class PixelTagger:
    terms: list[str]
    """The general vocabulary."""
    term_embeddings: Embeddings
    query_bias: NDArray[np.float32]
    """[E]: the mean of `encode_prompts` over the vocabulary. Subtracting it removes an image's bias toward all text."""

    @classmethod
    def fit(cls, encode_texts: TextEncoder) -> Self:
        terms = (DATA_DIRECTORY / "tag_vocabulary.txt").read_text().split()
        query_bias = encode_prompts(terms[::_BIAS_TERM_STRIDE], encode_texts).mean(0)
        return cls(terms, encode_texts([PROMPTS[0].format(term) for term in terms]), query_bias)

    def rerank_tags(
        self, tags: pa.Array, tag_inputs: pa.Table, images: Embeddings, encode_texts: TextEncoder, max_count: int
    ) -> pa.Array:
        """Return up to `max_count` tags for each of N images, given the `tags` that their `tag_inputs` gave."""
        flat_tags, lengths = tags.flatten(), tags.value_lengths().to_numpy()
        terms = pa.concat_arrays([pa.array(self.terms), flat_tags.field("term")]).dictionary_encode()
        rows, columns = np.arange(len(tags)).repeat(lengths), terms.indices.to_numpy()[len(self.terms) :]
        new_terms = terms.dictionary[len(self.terms) :].to_pylist()
        embeddings = np.concatenate([self._float_embeddings, encode_texts([*map(PROMPTS[0].format, new_terms)])])
        vectors = LOGIT_SCALE * images.astype(np.float32)
        logits = np.einsum("ij,ij->i", vectors[rows], embeddings[columns]) - (vectors @ self._term_bias)[rows]
        odds = flat_tags.field("score").to_numpy() * np.exp(_PIXEL_WEIGHT * logits)
        scores = csr_array((odds / (1 + odds), (rows, columns)), (len(tags), len(terms.dictionary)))
        textless_rows = np.flatnonzero(find_textless_rows(tag_inputs) | (lengths == 0))
        general = self.score_vocabulary(images[textless_rows])
        rows, columns = np.nonzero(general >= np.minimum(_MIN_VOCABULARY_SCORE, general.max(1, keepdims=True)))
        scores = scores.maximum(csr_array((general[rows, columns], (textless_rows[rows], columns)), scores.shape))
        return _select_tags(scores, terms.dictionary, max_count)

    def score_vocabulary(self, images: Embeddings) -> NDArray[np.float32]:
        """Return [N, terms] in [0, 1]: the square root of the probability of each term or one of its hyponyms."""
        if not len(images):
            return np.empty((0, len(self.terms)), np.float32)
        probabilities = torch.from_numpy(self.compute_term_logits(images)).softmax(1).numpy()
        return np.sqrt(probabilities @ self._implications).clip(max=1)

    def compute_term_logits(self, images: NDArray[np.floating]) -> NDArray[np.float32]:
        """Return [N, terms], with a mean of 0 in each row."""
        return LOGIT_SCALE * images.astype(np.float32) @ (self._float_embeddings - self._term_bias).T

    @cached_property
    def _float_embeddings(self) -> NDArray[np.float32]:
        return self.term_embeddings.astype(np.float32)

    @cached_property
    def _term_bias(self) -> NDArray[np.float32]:
        return self._float_embeddings.mean(0)

    @cached_property
    def _implications(self) -> csr_array:
        """[terms, terms]: each term's weight for itself and for its hypernyms."""
        indexes = {term: index for index, term in enumerate(self.terms)}
        entries = [
            (row, indexes[hypernym], weight)
            for row, hypernyms in enumerate(get_hypernyms(self.terms, _HYPERNYM_DECAY, min_probability=0.3))
            for hypernym, weight in hypernyms.items()
            if hypernym in indexes
        ]
        rows, columns, weights = zip(*entries, strict=True)
        identity = eye_array(len(indexes))
        return csr_array(csr_array((weights, (rows, columns)), identity.shape) + identity, dtype=np.float32)

    def save(self, directory: UPath) -> None:
        terms = np.frombuffer("\n".join(self.terms).encode(), np.uint8)
        arrays = {"terms": terms, "embeddings": self.term_embeddings, "query_bias": self.query_bias}
        write_arrays(directory / _FILE_NAME, arrays)

    @classmethod
    def load(cls, directory: UPath) -> Self:
        arrays = read_arrays(directory / _FILE_NAME)
        return cls(arrays["terms"].tobytes().decode().split("\n"), arrays["embeddings"], arrays["query_bias"])


def encode_prompts(terms: Sequence[str], encode_texts: TextEncoder) -> NDArray[np.float32]:
    """Return [terms, E]: each term's mean embedding over `PROMPTS`."""
    return np.mean([encode_texts([*map(prompt.format, terms)]) for prompt in PROMPTS], axis=0, dtype=np.float32)


def _select_tags(scores: csr_array, terms: pa.Array, max_count: int) -> pa.Array:
    top_scores = select_top_k(csr_array(scores, dtype=np.float32), max_count)
    tags = pa.StructArray.from_arrays(
        [terms.take(top_scores.indices), pa.array(top_scores.data)], fields=list(TAGS.value_type)
    )
    return pa.ListArray.from_arrays(top_scores.indptr, tags, TAGS)
