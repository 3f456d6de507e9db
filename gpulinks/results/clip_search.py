"""Search with `vision.clip`: a sentence to images, by their pixels and tags together."""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit, logsumexp

from gpulinks.devices import use_cpu_as_default_device
from gpulinks.output_directory import Manifest, OutputLayout
from gpulinks.results.embeddings import EmbeddingIndex
from gpulinks.results.keyword_search import KeywordSearch
from gpulinks.results.postings import RankedRows, select_distinct_rows, select_top_rows
from gpulinks.results.tables import ImageHit, Table, read_image_hits
from gpulinks.tagging.pixel_tags import LOGIT_SCALE, PixelTagger, encode_prompts
from gpulinks.vision.clip import load_clip_encoder

_MAX_PROMPTED_WORDS = 3
"""A longer query is a sentence, which is encoded as it is."""
_WHITENING_SHRINKAGE = 2.0
_TAG_WEIGHT, _TAG_SMOOTHING = 1.5, 0.02
_PARTITION_WEIGHT = 0.4
_FEEDBACK_ROWS, _FEEDBACK_WEIGHT = 10, 7.0
_MIN_RERANKED_ROWS = 1024
_FAISS_OVERSAMPLING = 4
_SCORE_TEMPERATURE = 4.0
"""Maps logits to scores from 0 to 1 without saturating float32."""


class ClipSearch(KeywordSearch):
    def __init__(self, layout: OutputLayout, manifest: Manifest, images: Table) -> None:
        super().__init__(layout, manifest, images)
        self._embedding_index = EmbeddingIndex(layout.output_directory, len(images))
        self._tagger = PixelTagger.load(layout.model)
        self._encoder = load_clip_encoder(manifest.settings.vision.clip, torch.device("cpu"))
        variances, axes = np.linalg.eigh(np.cov(self._tagger.term_embeddings.T))
        self._whitening = axes / np.sqrt(variances + _WHITENING_SHRINKAGE * variances.mean()) @ axes.T
        """Shrinks the directions that many terms share."""

    def __call__(
        self, query: str, top: int, mask: NDArray[np.bool_] | None, groups: NDArray[np.int64] | None
    ) -> list[ImageHit]:
        if not query.strip():
            return []
        vector, index = self._encode_query(query), self._embedding_index
        tag_scores = self.index.compute_scores(self.network.expand_query(query, self.analyzer, self.languages))

        def find_best(count: int) -> RankedRows:
            reranked_count = max(_MIN_RERANKED_ROWS, count)
            if mask is None:
                rows = index.select_candidates(vector, _FAISS_OVERSAMPLING * reranked_count)
                rows = np.union1d(rows, select_top_rows(tag_scores, reranked_count))
            else:
                rows = np.flatnonzero(mask)
            logits = index.compute_products(vector, rows) + _TAG_WEIGHT * np.log(tag_scores[rows] + _TAG_SMOOTHING)
            best = np.argsort(-logits, kind="stable")[:reranked_count]
            scores = self._rerank_rows(rows[best], logits[best])
            order = select_top_rows(scores, count)
            return rows[best][order], scores[order]

        groups = self.index.image_keys if groups is None else groups
        return read_image_hits(self.images, *select_distinct_rows(find_best, groups, top))

    def _rerank_rows(self, rows: NDArray[np.intp], logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return scores. Images that match other terms better are lowered, and those like the best hits are raised."""
        if not len(rows):
            return logits
        images = self._embedding_index.embeddings[rows].astype(np.float32)
        term_logits = self._tagger.compute_term_logits(images)
        logits = logits - _PARTITION_WEIGHT * logsumexp(term_logits, axis=1, b=1 / term_logits.shape[1])
        images -= images.mean(0)
        feedback = images[np.argsort(-logits, kind="stable")[:_FEEDBACK_ROWS]].mean(0)
        return expit((logits + _FEEDBACK_WEIGHT * images @ feedback) / _SCORE_TEMPERATURE).astype(np.float32)

    @use_cpu_as_default_device()
    @torch.autocast("cpu", enabled=False)
    def _encode_query(self, query: str) -> NDArray[np.float32]:
        """Return [E], whose inner product with an image's embedding is a logit."""
        if len(query.split()) > _MAX_PROMPTED_WORDS:
            return LOGIT_SCALE * self._encoder.encode_texts([query])[0].astype(np.float32)
        vector = encode_prompts([query.strip()], self._encoder.encode_texts)[0] - self._tagger.query_bias
        whitened = vector @ self._whitening
        return (LOGIT_SCALE * np.linalg.norm(vector) / np.linalg.norm(whitened) * whitened).astype(np.float32)
