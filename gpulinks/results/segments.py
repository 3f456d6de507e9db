"""The index of all text segments (paragraphs): an inverted index of their terms, and their cross-media factors.

Extraction caches each part's terms in `index/terms`, so that indexing does not analyze the text again.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from upath import UPath

from gpulinks.results.media import FloatArray, MediaBlock, compute_media_products, create_media_writer
from gpulinks.results.postings import (
    BLOCK_ENTRIES,
    BlockWriter,
    KeyedRows,
    Postings,
    count_block_rows,
    invert_rows,
    map_blocks,
    map_flat_arrays,
    select_top_rows,
    write_flat_arrays,
)
from gpulinks.results.tables import split_by_range
from gpulinks.settings import TextSettings
from gpulinks.storage import list_directory, read_table, remove_file
from gpulinks.text.analyzer import Analyzer, Terms

if TYPE_CHECKING:  # Imports torch.
    from gpulinks.linking.retrieval import RetrievalModel, RetrievalVectors

MAX_EXACT_SEGMENTS = 20_000
"""An index with at most this many segments is scored exhaustively."""
# Per requested hit: posting entries to accumulate (per million segments), and segments to rescore exactly.
_ENTRIES_PER_HIT = 6400
_CANDIDATES_PER_HIT = 70
_MIN_HITS = 10
_TERMS_PATH = "index/terms"


def write_terms(output_directory: UPath, part_stem: str, batches: Sequence[Terms]) -> None:
    """Cache `batches`, which cover the paragraphs of `pages/{part_stem}.parquet` in order."""
    terms = Terms.from_parts(batches)
    path = output_directory / _TERMS_PATH / f"{part_stem}.arrow"
    write_flat_arrays(path, {"ids": terms.ids, "offsets": terms.offsets})


def read_terms(output_directory: UPath, pages_part: UPath, settings: TextSettings) -> Terms:
    """Return the cached terms of one part of `pages/`, or analyze its text and cache the result."""
    path = output_directory / _TERMS_PATH / f"{pages_part.stem}.arrow"
    if path.exists():
        arrays = map_flat_arrays(path)
        # Copied because torch does not accept read-only arrays.
        return Terms(arrays["ids"].copy(), arrays["offsets"].copy())
    analyzer, rows = Analyzer(settings), read_table(pages_part, ["paragraphs", "language"]).to_pylist()
    batches = [analyzer.extract_link_terms(row["paragraphs"], row["language"]) for row in rows]
    write_terms(output_directory, pages_part.stem, batches)
    return Terms.from_parts(batches)


def prune_terms(output_directory: UPath, part_stems: Sequence[str]) -> None:
    """Remove the cached terms of all parts not in `part_stems`: those of shards that a later run dropped."""
    directory = output_directory / _TERMS_PATH
    for name in set(list_directory(directory)) - {f"{stem}.arrow" for stem in part_stems}:
        if name.removesuffix(".arrow").isdecimal():
            remove_file(directory / name)


class SegmentIndex:
    def __init__(self, directory: UPath, segment_count: int) -> None:
        self.postings = Postings(map_blocks(directory / "text", segment_count, count_block_rows))
        media_arrays = map_blocks(directory / "media", segment_count, lambda block: block["shape"][0])
        self.blocks = [MediaBlock(arrays) for arrays in media_arrays]
        self.starts = np.cumsum([0, *(len(block.vectors) for block in self.blocks)])

    def search(
        self, query: "RetrievalVectors", retrieval: "RetrievalModel", top: int
    ) -> tuple[NDArray[np.intp], FloatArray]:
        """Return the `top` segments for a single `query`, by descending score, and their exact scores."""
        segment_count, media_factors = len(self.postings), query.media_factors[0]
        if segment_count <= MAX_EXACT_SEGMENTS or top * _CANDIDATES_PER_HIT >= segment_count:
            rows = np.arange(segment_count)
            text_scores = self.postings.compute_scores(query.ids, query.weights)
            scores = retrieval.compute_scores(text_scores, *self._compute_products(media_factors, rows).T)
        else:
            rows, scores = self._score_candidates(query, retrieval, max(top, _MIN_HITS))
        best = select_top_rows(scores, top)
        return rows[best], scores[best]

    def _score_candidates(
        self, query: "RetrievalVectors", retrieval: "RetrievalModel", top: int
    ) -> tuple[NDArray[np.intp], FloatArray]:
        """Score the text candidates, and the visual candidates whose visual term alone could reach the `top`."""
        # Imports Numba, which only large indexes need.
        from gpulinks.results.shortlist import compute_exact_scores, select_candidates

        media_factors = query.media_factors[0]

        def score_rows(rows: NDArray[np.intp]) -> FloatArray:
            text_scores = compute_exact_scores(self.postings, query.ids, query.weights, rows)
            return retrieval.compute_scores(text_scores, *self._compute_products(media_factors, rows).T)

        def score_visual(products: FloatArray) -> FloatArray:
            return retrieval.compute_scores(np.zeros(len(products), np.float32), *products.T)

        entry_budget = top * _ENTRIES_PER_HIT * max(len(self.postings) / 1e6, 1)
        rows = select_candidates(self.postings, query.ids, query.weights, entry_budget, top * _CANDIDATES_PER_HIT)
        scores = score_rows(rows)
        threshold = np.partition(scores, -top)[-top] if len(rows) >= top else 0
        visual_rows = np.concatenate(
            [
                start + block.find_candidates(media_factors, score_visual, top, threshold)
                for start, block in zip(self.starts, self.blocks, strict=False)
            ]
        )
        if not len(visual_rows):
            return rows, scores
        visual_rows.sort()
        rows, first_occurrences = np.unique(np.concatenate([rows, visual_rows]), return_index=True)
        return rows, np.concatenate([scores, score_rows(visual_rows)])[first_occurrences]

    def _compute_products(self, media_factors: FloatArray, rows: NDArray[np.intp]) -> FloatArray:
        block_products = (
            compute_media_products(self.blocks[block_index].vectors.take(local_rows, axis=0), media_factors)
            for block_index, local_rows in split_by_range(rows, self.starts)
        )
        return np.concatenate([np.empty((0, 2), np.float32), *block_products])


def write_segment_index(directory: UPath, batches: Iterable["RetrievalVectors"], seed: int) -> None:
    text_writer = BlockWriter(directory / "text", BLOCK_ENTRIES, partial(invert_rows, keep_rows=True))
    media_writer = create_media_writer(directory / "media", seed)
    for vectors in batches:
        text_writer.add_item(KeyedRows(vectors.ids, vectors.weights, vectors.offsets), len(vectors.ids))
        media_writer.add_item(vectors.media_factors, vectors.media_factors.nbytes)
    text_writer.flush()
    media_writer.flush()
