"""Score the (image, paragraph) pairs of each page by content, and keep `SHORTLIST_SIZE` candidates per image."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from gpulinks.linking.assignment import SHORTLIST_SIZE, select_top_columns
from gpulinks.linking.batch import LinkBatch
from gpulinks.linking.content import PAIR_FEATURES, RELEVANCE_FEATURES, ContentFeatures, compute_relevance_features
from gpulinks.linking.matching import LONG_PAGE_THRESHOLD
from gpulinks_kernels.ragged import Tile, iter_tiles

MASKED_LOGIT = -1e4
"""A logit whose exponential is 0. Unlike -inf, it produces no NaN for a page without paragraphs."""
HUGE_PAGE_THRESHOLD = 2048
"""Above this paragraph count, sorting an image's term matches is cheaper than scanning all paragraphs of the page."""
_PRESELECTION_SIZE = 64
"""On a long page, the number of paragraphs per image that get all features. They are selected by term matches."""
_HUGE_PAGE_WINDOW_SIZE = _HUGE_PAGE_MATCH_COUNT = 64
_HUGE_PAGE_TILE_HEIGHT = 128


@dataclass(frozen=True)
class Shortlist:
    paragraphs: Tensor
    """int64 [N, K] indexes within the page, padded with -1."""
    pair_features: Tensor
    """float64 [N, K, len(PAIR_FEATURES)]"""
    relevance_features: Tensor
    """float64 [N, len(RELEVANCE_FEATURES)]"""
    visual_logits: Tensor
    """float64 [N, K] the visual term of each logit."""
    remainder_logits: Tensor
    """float64 [N] the logsumexp of the logits of all paragraphs outside the shortlist."""


def build_shortlist(
    batch: LinkBatch, content: ContentFeatures, content_weights: Tensor, tiles: Iterable[tuple[Tile, Tensor]]
) -> Shortlist:
    """Score the pairs in `tiles` with float64 `content_weights` [len(PAIR_FEATURES)] and keep the best per image.

    Each tile comes with its visual logits, float64 [n, w].
    """
    image_count = len(batch.positions)
    shortlist = Shortlist(
        batch.positions.new_full((image_count, SHORTLIST_SIZE), -1),
        content_weights.new_zeros(image_count, SHORTLIST_SIZE, len(PAIR_FEATURES)),
        content_weights.new_zeros(image_count, len(RELEVANCE_FEATURES)),
        content_weights.new_zeros(image_count, SHORTLIST_SIZE),
        content_weights.new_full((image_count,), MASKED_LOGIT),
    )
    for tile, visual_logits in tiles:
        term_matches, bigram_matches = content.compute_matches(tile)
        is_long = tile.columns.shape[1] > LONG_PAGE_THRESHOLD
        if is_long:
            preselected = _select_candidates(batch, tile, term_matches[..., 0] + visual_logits, _PRESELECTION_SIZE)
            rows = torch.arange(len(preselected))[:, None]
            tile, visual_logits = tile.select_columns(preselected), visual_logits[rows, preselected]
            term_matches, bigram_matches = term_matches[rows, preselected], bigram_matches[rows, preselected]
        features, is_valid = content.compute_pair_features(tile, term_matches, bigram_matches), tile.columns >= 0
        logits = (features @ content_weights + visual_logits).where(is_valid, MASKED_LOGIT)
        selected = _select_candidates(batch, tile, logits, SHORTLIST_SIZE)
        rows, count = torch.arange(len(selected))[:, None], selected.shape[1]
        paragraphs = tile.columns[rows, selected] - batch.paragraph_starts[tile.rows, None]
        shortlist.paragraphs[tile.rows, :count] = paragraphs.clamp_min(-1)
        shortlist.pair_features[tile.rows, :count] = features[rows, selected] * is_valid[rows, selected, None]
        shortlist.visual_logits[tile.rows, :count] = visual_logits[rows, selected]
        shortlist.remainder_logits[tile.rows] = logits.scatter(1, selected, MASKED_LOGIT).logsumexp(1)
        if is_long:
            # Each unscored paragraph is assumed to have the mean logit of the lower-ranked half of the preselection.
            unscored_counts = batch.paragraph_counts[tile.rows] - _PRESELECTION_SIZE
            unscored_logits = logits[:, _PRESELECTION_SIZE // 2 :].mean(1) + unscored_counts.log()
            shortlist.remainder_logits[tile.rows] = shortlist.remainder_logits[tile.rows].logaddexp(unscored_logits)
    shortlist.relevance_features[:] = compute_relevance_features(batch, content, shortlist.pair_features)
    return shortlist


def _select_candidates(batch: LinkBatch, tile: Tile, scores: Tensor, count: int) -> Tensor:
    """Return [n, count] column indexes of `tile`: neighbors and citing paragraphs first, then the best by `scores`."""
    columns = tile.columns.numpy()
    paragraphs = columns - batch.paragraph_starts.numpy()[tile.rows.numpy(), None]
    is_forced = compute_membership_mask(batch.required_candidates[tile.rows], torch.from_numpy(paragraphs)).numpy()
    priorities = np.where(columns < 0, MASKED_LOGIT, np.where(is_forced, -MASKED_LOGIT, scores.numpy()))
    return select_top_columns(torch.from_numpy(priorities), count)


def compute_membership_mask(members: Tensor, paragraphs: Tensor) -> Tensor:
    """Return bool [n, w]: whether each of the int64 `paragraphs` [n, w] is in its row of int64 `members` [n, c]."""
    array = paragraphs.numpy()
    return torch.from_numpy((members.numpy().T[:, :, None] == array).any(0) & (array >= 0))


def iter_text_tiles(batch: LinkBatch, content: ContentFeatures) -> Iterator[tuple[Tile, Tensor]]:
    """Yield the tiles to score when the visual weight is 0, each with all-zero visual logits, float64 [n, w].

    The tiles cover all pairs of a page, except on a huge page, where the pair count per image is bounded.
    """
    for tile in _iter_candidate_tiles(batch, content):
        yield tile, torch.zeros_like(tile.columns, dtype=torch.float64)


def _iter_candidate_tiles(batch: LinkBatch, content: ContentFeatures) -> Iterator[Tile]:
    huge_pages = (batch.paragraph_offsets.diff() > HUGE_PAGE_THRESHOLD).nonzero()[:, 0].tolist()
    for previous_page, next_page in pairwise([-1, *huge_pages, batch.page_count]):
        page_range = slice(previous_page + 1, next_page + 1)
        yield from iter_tiles(batch.image_offsets[page_range], batch.paragraph_offsets[page_range])
    for page in huge_pages:
        for rows in (batch.image_pages == page).nonzero()[:, 0].split(_HUGE_PAGE_TILE_HEIGHT):
            if len(rows):
                yield _build_huge_page_tile(batch, content, rows)


def _build_huge_page_tile(batch: LinkBatch, content: ContentFeatures, rows: Tensor) -> Tile:
    """Build a tile of the surrounding, the citing and the best-matching paragraphs of the images `rows` [n]."""
    starts, required = batch.paragraph_starts[rows, None], batch.required_candidates[rows]
    window_starts = (batch.positions[rows] - _HUGE_PAGE_WINDOW_SIZE // 2).clamp_min(0)
    window_starts = window_starts.minimum(batch.paragraph_counts[rows] - _HUGE_PAGE_WINDOW_SIZE)
    window = starts + window_starts[:, None] + torch.arange(_HUGE_PAGE_WINDOW_SIZE)
    required = (starts + required).where(required >= 0, -1)
    columns = torch.cat([window, required, content.find_top_paragraphs(rows, _HUGE_PAGE_MATCH_COUNT)], 1).sort(1).values
    sentinel = len(batch.paragraphs)
    columns = columns.where(columns > pad(columns[:, :-1], (1, 0), value=-1), sentinel).sort(1).values
    # A width above `LONG_PAGE_THRESHOLD` makes `build_shortlist` account for the paragraphs outside the tile.
    columns = pad(columns.where(columns < sentinel, -1), (0, LONG_PAGE_THRESHOLD + 1 - columns.shape[1]), value=-1)
    return Tile(torch.arange(len(rows))[:, None], columns, rows, columns)
