"""The default linker's link probability: P(image is relevant) x P(paragraph | content, layout)."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpulinks.linking.assignment import ScoredCandidates
from gpulinks.linking.batch import LinkBatch
from gpulinks.linking.content import PAIR_FEATURES
from gpulinks.linking.layout import DETACHED, LayoutFeatures, LayoutPrior
from gpulinks.linking.shortlist import MASKED_LOGIT, Shortlist, compute_membership_mask
from gpulinks.linking.sites import TemplateMasks
from gpulinks.linking.weights import LinkWeights
from gpulinks_kernels.ragged import sum_by_group

_CITATION_LOGIT = 100.0
"""Large enough that no other evidence outweighs a citation."""
_MIN_RELEVANCE, _MIN_CAPTIONED_RELEVANCE = 0.4, 0.1
"""For a link. An image with a full-length caption is not boilerplate, so it keeps a link with a low score."""
_FULL_CAPTION_LENGTH = 16
_NO_CAPTION_TEMPERING = 0.5
"""The multiplier of text logits in layout inference. It rises linearly to 1 at `_FULL_CAPTION_LENGTH` tokens."""
_MIN_COVERAGE_MARGIN, _MAX_COVERAGE_MARGIN = 0.15, 0.35
"""A nearby paragraph's `coverage_margin` goes from 0 to 1 as its lead in `term_coverage` spans this range."""
_PROPAGATION_ITERATIONS = 3


class _LayoutTerms(NamedTuple):
    position_probabilities: Tensor
    """[N, K, H] P(paragraph | layout type)."""
    shortlist_agreement: Tensor
    """[N, H] the inner product of position and tempered content probabilities over the shortlist."""
    total_agreement: Tensor
    """[N, H] the same inner product over all paragraphs."""


class LinkPosterior:
    """Inference over the `shortlist` of `batch`, for H layout types. Differentiable with respect to `weights`."""

    def __init__(
        self,
        batch: LinkBatch,
        shortlist: Shortlist,
        layout: LayoutFeatures,
        templates: TemplateMasks,
        weights: LinkWeights,
    ) -> None:
        self._batch, self.layout, self._weights = batch, layout, weights
        self.paragraphs = shortlist.paragraphs
        """int64 [N, K] indexes within the page, padded with -1."""
        if templates.paragraphs.any():
            batch_indexes = (batch.paragraph_starts[:, None] + self.paragraphs).clamp(0, len(templates.paragraphs) - 1)
            self.paragraphs = self.paragraphs.masked_fill(templates.paragraphs[batch_indexes], -1)
        self._is_valid = self.paragraphs >= 0
        citation_logits = _CITATION_LOGIT * compute_membership_mask(batch.citations, self.paragraphs)
        relevance_logits = shortlist.relevance_features @ weights.relevance + citation_logits.amax(1)
        self.relevance = relevance_logits.sigmoid() * ~templates.images
        """float64 [N] the probability that the image belongs with any paragraph."""
        text_logits = shortlist.pair_features @ weights.content
        other_logits = (shortlist.visual_logits + citation_logits).where(self._is_valid, MASKED_LOGIT)
        self.content_logits = text_logits + other_logits
        """float64 [N, K], independent of position."""
        logits = torch.cat([self.content_logits, shortlist.remainder_logits[:, None]], 1)
        sharing_factor = weights.sharing_logit.sigmoid()
        penalty = compute_exclusivity_penalty(batch, self.paragraphs, logits, self.relevance, sharing_factor)
        self._content_probabilities = (logits + penalty).softmax(1)

        # Alt text and short captions identify a topic that consecutive paragraphs share, not a single paragraph.
        caption_fraction = (batch.caption_lengths[:, None] / _FULL_CAPTION_LENGTH).clamp_max(1)
        self._min_relevance = _MIN_RELEVANCE + (_MIN_CAPTIONED_RELEVANCE - _MIN_RELEVANCE) * caption_fraction[:, 0] ** 2
        tempering = _NO_CAPTION_TEMPERING + (1 - _NO_CAPTION_TEMPERING) * caption_fraction
        log_remainder_counts = (batch.paragraph_counts[:, None] - self.paragraphs.shape[1]).clamp_min(1).double().log()
        remainder_logits = log_remainder_counts.lerp(shortlist.remainder_logits[:, None], tempering)
        tempered_logits = torch.cat([tempering * text_logits + other_logits, remainder_logits], 1)
        self._tempered_content_probabilities = (tempered_logits + tempering * penalty).softmax(1)
        """[N, K + 1], used to infer the layout type."""
        # For the same reason, text discriminates even less between nearby paragraphs than across a page.
        self._local_logits = weights.local[0] * tempering.square() * text_logits + other_logits
        self._margin_logits = weights.local[1] * _compute_coverage_margins(shortlist) * layout.is_near
        self._neighbor_odds = layout.compute_neighbor_odds(weights)
        self._non_strict_terms = self._compute_layout_terms(None)

    def compute_layout_log_likelihoods(self, strictness: float) -> Tensor:
        """Return float64 [pages, H]: the log-likelihood ratio of each layout type to `detached`."""
        batch, relevance = self._batch, self.relevance[:, None]
        agreement = self._select_layout_terms(torch.full_like(self.relevance, strictness)).total_agreement
        # At `relevance` 0, the likelihood ratio is 1 for every layout type.
        likelihoods = relevance * agreement * batch.paragraph_counts.clamp_min(1)[:, None] + (1 - relevance)
        log_likelihoods = sum_by_group(batch.image_pages, likelihoods.log(), batch.page_count)
        return log_likelihoods + self.layout.compute_arrangement_log_likelihoods(self.relevance, self._weights)

    def compute_layout_probabilities(self, prior: LayoutPrior) -> Tensor:
        """Return float64 [N, H]: the probability of each layout type for each image's page. `prior` is per page."""
        # Strictness is 0, because at `prior.strictness` one image's coincidental match could flip its page's layout.
        return (self.compute_layout_log_likelihoods(0) + prior.fractions.log()).softmax(1)[self._batch.image_pages]

    def compute_paragraph_probabilities(self, prior: LayoutPrior) -> Tensor:
        """Return float64 [N, K]: the probability of each of `paragraphs`, given that the image is relevant."""
        image_prior = prior.take(self._batch.image_pages)
        position_probabilities, shortlist_agreement, total_agreement = self._select_layout_terms(image_prior.strictness)
        local_logits = self._local_logits + image_prior.side_uncertainty[:, None] * self._margin_logits
        side_penalty = self.layout.compute_side_penalty(image_prior.side_uncertainty)
        conditional = position_probabilities * local_logits.softmax(1)[..., None] * side_penalty
        displacement = (self._weights.displacement_logit.sigmoid() * image_prior.side_uncertainty)[:, None]
        likelihoods = total_agreement * self._batch.paragraph_counts[:, None].clamp_min(1)
        in_position = self.compute_layout_probabilities(prior) * likelihoods / (likelihoods + displacement)
        scales = in_position * shortlist_agreement / total_agreement / conditional.sum(1)
        attached = (conditional[..., :DETACHED] @ scales[:, :DETACHED, None])[..., 0]
        detached = self._content_probabilities[:, :-1] * (1 - in_position[:, :DETACHED].sum(1, keepdim=True))
        return (attached + detached) * self._is_valid

    def score_candidates(self, prior: LayoutPrior) -> ScoredCandidates:
        scores = self.compute_paragraph_probabilities(prior) * self.relevance[:, None]
        is_linked = self._is_valid.any(1) & (self.relevance >= self._min_relevance)
        return ScoredCandidates(self.paragraphs, scores, is_linked)

    def _select_layout_terms(self, strictness: Tensor) -> _LayoutTerms:
        return self._compute_layout_terms(strictness) if strictness.any() else self._non_strict_terms

    def _compute_layout_terms(self, strictness: Tensor | None) -> _LayoutTerms:
        content = self._tempered_content_probabilities
        position, background = self.layout.compute_position_probabilities(self._neighbor_odds, strictness)
        agreement = (content[:, None, :-1] @ position)[:, 0]
        return _LayoutTerms(position, agreement, agreement + background * content[:, -1:])


def _compute_coverage_margins(shortlist: Shortlist) -> Tensor:
    """Return [N, K]: each paragraph's lead in `term_coverage` over the second best, rescaled and clamped to [0, 1]."""
    coverage = shortlist.pair_features[..., PAIR_FEATURES.index("term_coverage")]
    margins = coverage - coverage.topk(2).values[:, 1:]
    return ((margins - _MIN_COVERAGE_MARGIN) / (_MAX_COVERAGE_MARGIN - _MIN_COVERAGE_MARGIN)).clamp(0, 1)


def compute_exclusivity_penalty(
    batch: LinkBatch, paragraphs: Tensor, logits: Tensor, relevance: Tensor, sharing_factor: Tensor
) -> Tensor:
    """Penalize paragraphs that are likely linked to another image, by belief propagation; images rarely share one.

    Args:
        paragraphs: int64 [N, K] indexes within the page, padded with -1.
        logits: float64 [N, K + 1] for `paragraphs` and, in the last column, for all other paragraphs.
        relevance: float64 [N], the weight of each image's messages.
        sharing_factor: float64 [1], the multiplier of the probability of a paragraph that is linked to another image.

    Returns:
        float64 [N, K + 1], to be added to `logits`.
    """
    batch_indexes = batch.paragraph_starts[:, None] + paragraphs.clamp_min(0)
    weights = relevance[:, None] * (paragraphs >= 0)
    penalty, availability = torch.zeros_like(logits), torch.ones_like(weights)
    for _ in range(_PROPAGATION_ITERATIONS):
        probabilities = (logits + penalty).softmax(1)[:, :-1] * weights
        odds = probabilities / (1.0001 - probabilities) / availability
        total_odds = sum_by_group(batch_indexes.flatten(), odds.flatten(), len(batch.paragraphs) + 1)
        competing_odds = total_odds[batch_indexes] - odds
        availability = (1 + sharing_factor * competing_odds) / (1 + competing_odds)
        penalty = pad(availability.log(), (0, 1))
    return penalty
