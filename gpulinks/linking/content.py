"""Content features: how well an image's description matches a paragraph, and whether it is relevant to its page."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from gpulinks.linking.batch import LinkBatch
from gpulinks.linking.inputs import DESCRIPTION_FIELDS, PARAGRAPH_FEATURES, MarkupColumn
from gpulinks.linking.matching import Matcher, build_bigram_matcher, build_inverted_index, select_discriminative_terms
from gpulinks.linking.relations import ATTACHED
from gpulinks.linking.vocabulary import Vocabulary, remap_columns
from gpulinks.pages.page import Relation
from gpulinks_kernels.ragged import Tile, compute_group_ids, compute_offsets, sum_by_group

_TERM_FEATURES = ("term_match", "exclusive_term_match", "mention_count", "file_name_match")
"""`exclusive_term_match` discounts terms that also occur in the descriptions of the page's other images."""
_MATCH_FEATURES = (*_TERM_FEATURES, "relative_term_match", "term_coverage", "bigram_match", "topic_similarity")
_BASE_FEATURES = (*_MATCH_FEATURES, "log_length", "log_length_squared", "repetition", *PARAGRAPH_FEATURES)
_NO_CAPTION_FEATURES = ("term_match", "file_name_match", "topic_similarity", "ends_with_colon")
"""These have a second weight for uncaptioned images, which have less text and are more often introduced by a colon."""
PAIR_FEATURES = _BASE_FEATURES + tuple(f"{name}_no_caption" for name in _NO_CAPTION_FEATURES)
"""The features of an (image, paragraph) pair."""

_POOLED_FEATURES = ("term_match", "bigram_match", "topic_similarity")
_MARKUP_COLUMNS = ("decorative", "outside_main_text", "links_elsewhere", "has_logo_name")
_MARKUP_FEATURES = (*_MARKUP_COLUMNS, "ad_size", "icon_size", "isolated", "attached", "large_gallery", "banner_shape")
"""An image is `isolated` if headings separate it from all paragraphs; see `ATTACHED` for `attached`."""
RELEVANCE_FEATURES = (
    "bias",
    "has_description",
    "matched_weight",
    "unmatched_weight",
    "matched_fraction",
    "unmatched_caption",
    *(f"max_{name}" for name in _POOLED_FEATURES),
    *_MARKUP_FEATURES,
)
"""The features of an (image, page) pair."""

_FIELD_WEIGHTS = (3.0, 1.0, 2.0)
_HALF_WEIGHT_TOKEN_INDEX = 6
"""A term's weight is halved at this token index: descriptions start with the subject and end with credits."""
_REFERENCE_LENGTH = 32
_COVERAGE_SMOOTHING = 0.2
"""Added to a description's total term weight, so that a single term never gives full `term_coverage`."""
_MISMATCH_SMOOTHING = 4
"""Added to the matched weight, so that a caption of a few unmatched terms is weak evidence."""
_FULL_PAGE_TERM_COUNT = 150
"""`unmatched_weight` is scaled down on pages with fewer unique terms, where a missing term is weak evidence."""
_MIN_BANNER_ASPECT = 2.4
_MAX_ICON_SIDE = 100
_AD_SIZES = ((300, 250), (336, 280), (300, 600), (160, 600), (120, 600), (970, 250), (320, 100))


class ContentFeatures:
    """Computes the text features of `batch`, one tile at a time."""

    def __init__(self, batch: LinkBatch, vocabulary: Vocabulary) -> None:
        descriptions, paragraphs = batch.descriptions, batch.paragraphs
        slot_indexes = vocabulary.find_slot_indexes(batch)
        slot_idf = vocabulary.idf[slot_indexes]
        weighted_counts = batch.field_counts @ batch.field_counts.new_tensor(_FIELD_WEIGHTS)
        decayed_counts = weighted_counts / (1 + batch.first_token_indexes.double() / _HALF_WEIGHT_TOKEN_INDEX)
        self.term_weights = decayed_counts.sqrt() * slot_idf[descriptions.columns]
        """float64 [entries of `batch.descriptions`], independent of the page's other texts."""

        lengths = compute_offsets(paragraphs.values)[paragraphs.offsets].diff() + 1
        self._term_matcher = _build_term_matcher(batch, self.term_weights, slot_idf, lengths)
        query_weights = self._term_matcher.descriptions.values[:, 0]
        entry_images = compute_group_ids(descriptions.offsets)
        self._total_weights = sum_by_group(entry_images, query_weights, len(descriptions)) + _COVERAGE_SMOOTHING
        self._bigram_matcher = build_bigram_matcher(batch, slot_idf)
        description_counts = remap_columns(descriptions.with_values(decayed_counts), slot_indexes)
        self._image_topics = vocabulary.embed_counts(description_counts)
        self.paragraph_topics = vocabulary.embed_counts(remap_columns(paragraphs, slot_indexes))
        """float64 [P, d]"""

        log_length, repetition = (lengths / _REFERENCE_LENGTH).log(), (lengths / (paragraphs.offsets.diff() + 1)).log()
        length_features = torch.stack([log_length, log_length.square(), repetition], 1)
        self._paragraph_features = torch.cat([length_features, batch.paragraph_features], 1)
        self._has_no_caption = batch.caption_lengths == 0

    def compute_matches(self, tile: Tile) -> tuple[Tensor, Tensor]:
        """Return the features that are cheap to compute: float64 term matches [n, w, 4] and bigram matches [n, w]."""
        return self._term_matcher(tile), self._bigram_matcher(tile)

    def find_top_paragraphs(self, image_indexes: Tensor, count: int) -> Tensor:
        """Return int64 [n, count]: the best paragraphs by `term_match` for int64 `image_indexes` [n], or -1."""
        return self._primary_term_matcher.find_top_paragraphs(image_indexes, count)

    @cached_property
    def _primary_term_matcher(self) -> Matcher:
        matrices = self._term_matcher.descriptions, self._term_matcher.postings
        return Matcher(*(matrix.with_values(matrix.values[:, 0].contiguous()) for matrix in matrices))

    def compute_pair_features(self, tile: Tile, term_matches: Tensor, bigram_matches: Tensor) -> Tensor:
        """Return float64 [n, w, len(PAIR_FEATURES)], given the result of `compute_matches` for `tile`."""
        topics = tile.compute_products(self._image_topics[tile.rows, None], self.paragraph_topics[:, None])[..., 0]
        log_matches = term_matches.log1p()
        relative_match = log_matches[..., 0] / (log_matches[..., 0].amax(1, keepdim=True) + 0.3)
        coverage = (term_matches[..., 0] / self._total_weights[tile.rows, None]).clamp_max(1)
        derived = torch.stack([relative_match, coverage, bigram_matches.log1p(), topics], 2)
        base = torch.cat([log_matches, derived, self._paragraph_features[tile.columns]], 2)
        repeated = base[..., [_BASE_FEATURES.index(name) for name in _NO_CAPTION_FEATURES]]
        return torch.cat([base, repeated * self._has_no_caption[tile.rows, None, None]], 2)


def _build_term_matcher(batch: LinkBatch, term_weights: Tensor, slot_idf: Tensor, lengths: Tensor) -> Matcher:
    """Build a matcher with one value per `_TERM_FEATURES`, given `slot_idf` [slots] and paragraph `lengths` [P]."""
    slots, paragraph_counts = batch.descriptions.columns, batch.paragraph_offsets.diff()
    page_idf = ((paragraph_counts[batch.slot_pages[slots]] + 1) / (batch.paragraph_frequency[slots] + 0.5)).log()
    weights = term_weights * page_idf
    exclusive_weights = weights * batch.description_frequency[slots].rsqrt()
    file_name_weights = slot_idf[slots] * page_idf * (batch.field_counts[:, DESCRIPTION_FIELDS.index("file_name")] > 0)
    # Each divisor is about the value of one good match, which puts that value where log1p stops being linear.
    query_weights = torch.stack([weights / 6, exclusive_weights / 6, term_weights / 4, file_name_weights / 2], 1)

    mean_lengths = sum_by_group(batch.paragraph_pages, lengths, batch.page_count) / paragraph_counts
    length_factors = (lengths / mean_lengths[batch.paragraph_pages]).rsqrt()
    column_mask = select_discriminative_terms(batch.description_frequency, batch.paragraph_frequency)
    postings = build_inverted_index(batch.paragraphs, column_mask)
    root_counts = postings.values.sqrt()
    normalized_counts = root_counts * length_factors.take(postings.columns)
    posting_weights = torch.stack([normalized_counts, root_counts, postings.values, root_counts], 1)
    return Matcher(batch.descriptions.with_values(query_weights), postings.with_values(posting_weights))


def compute_relevance_features(batch: LinkBatch, content: ContentFeatures, pair_features: Tensor) -> Tensor:
    """Return float64 [N, len(RELEVANCE_FEATURES)], given float64 `pair_features` [N, K, len(PAIR_FEATURES)]."""
    entry_images, slots = compute_group_ids(batch.descriptions.offsets), batch.descriptions.columns
    is_on_page = batch.paragraph_frequency[slots] > 0
    matched = sum_by_group(entry_images, content.term_weights * is_on_page, len(pair_features))
    unmatched = sum_by_group(entry_images, content.term_weights * ~is_on_page, len(pair_features))
    page_term_counts = batch.slot_pages[batch.paragraph_frequency > 0].bincount(minlength=batch.page_count)
    scaled_unmatched = unmatched * (page_term_counts[batch.image_pages].double() / _FULL_PAGE_TERM_COUNT).clamp_max(1)
    maxima = pair_features[..., [PAIR_FEATURES.index(name) for name in _POOLED_FEATURES]].amax(1)
    page_features = [
        torch.ones_like(matched),
        (matched + unmatched).sign(),
        matched.log1p(),
        scaled_unmatched.log1p(),
        matched / (matched + unmatched + 1),
        (scaled_unmatched / (matched + _MISMATCH_SMOOTHING)).log1p() * (batch.caption_lengths > 0),
    ]
    return torch.cat([torch.stack(page_features, 1), maxima, _compute_markup_features(batch)], 1)


def _compute_markup_features(batch: LinkBatch) -> Tensor:
    """Return float64 [N, len(_MARKUP_FEATURES)]."""
    markup, flags = batch.markup.numpy(), batch.relations.numpy()
    width, height = markup[:, MarkupColumn.WIDTH], markup[:, MarkupColumn.HEIGHT]
    is_adjacent = (batch.neighbors.numpy() >= 0) & (flags & (Relation.PAST_HEADING | Relation.OUTSIDE_ITEM) == 0)
    features = [
        *markup[:, [MarkupColumn[name.upper()] for name in _MARKUP_COLUMNS]].T,
        np.isin(width << 32 | height, [ad_width << 32 | ad_height for ad_width, ad_height in _AD_SIZES]),
        np.maximum(width, height) <= _MAX_ICON_SIDE,
        ~is_adjacent.any(1),
        (flags & ATTACHED).any(1),
        (flags & Relation.LARGE_GALLERY).any(1),
        (markup[:, MarkupColumn.POSITION] == 0) & (width >= _MIN_BANNER_ASPECT * height),
    ]
    return torch.from_numpy(np.stack(features, 1, dtype=np.float64))
