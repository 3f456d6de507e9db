"""The position of images relative to their paragraphs, as a mixture model with one latent layout type per page.

Shapes use H for `len(LAYOUT_TYPES)`. Arguments named `paragraphs` are int64 [N, K] indexes within the page, padded
with -1.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from gpulinks.linking.batch import LinkBatch
from gpulinks.linking.relations import ATTACHED, BLOCKED, RELATION_FEATURES, SEPARATED
from gpulinks.linking.weights import LinkWeights
from gpulinks.pages.page import Relation
from gpulinks_kernels.ragged import sum_by_group

LAYOUT_TYPES = ("follows", "beside", "precedes", "detached")
"""An image comes after its paragraph, on either side of it, before it, or at an unrelated position."""
_FOLLOWS, _, _PRECEDES, DETACHED = range(len(LAYOUT_TYPES))

_FLAGS = np.array(list(RELATION_FEATURES.values()), np.int32)
_INITIAL_FRACTIONS = (0.76, 0.04, 0.12, 0.08)
"""The fraction of pages with each layout type before a fit. It has a pseudocount of one page."""
_MIN_DISCOUNT, _DISCOUNT_SCALE = 1.5, 0.35
"""Each layout type's page count is reduced by max(minimum, scale * sqrt(pages)), which removes spurious types."""
_FIXED_RULE_STRICTNESS = 8.0
"""The strictness that is equivalent to the fixed rules "previous paragraph" and "next paragraph"."""
_FIXED_RULE_MARGIN = 4.0
"""The log-likelihood gain that a site must show for the fixed rule to be selected."""
_INLINE_IMAGE_LOG_ODDS = -1.5
"""The log-odds of `detached` for each image between two paragraphs."""
_OPPOSITE_SIDE_LOG_ODDS = -2.5
"""For `compute_side_penalty`. On a one-sided site, term matches on the opposite side are mostly coincidental."""
_MAX_SIDE_VOTES = 4
_EM_ITERATIONS = 100


@dataclass(frozen=True)
class LayoutPrior:
    """The layout statistics of n sites, or of the sites of n pages."""

    values: Tensor
    """float64 [n, H + 2]: the three properties, concatenated."""

    @property
    def fractions(self) -> Tensor:
        """[n, H] the fraction of pages with each layout type."""
        return self.values[:, :-2]

    @property
    def strictness(self) -> Tensor:
        """[n] extra log-odds for the paragraph directly before an image (`follows`) or after it (`precedes`)."""
        return self.values[:, -2]

    @property
    def side_uncertainty(self) -> Tensor:
        """[n] from 0, if all pages put images on the same side of their paragraphs, to 1, the value before a fit."""
        return self.values[:, -1]

    def take(self, indexes: Tensor) -> "LayoutPrior":
        return LayoutPrior(self.values[indexes])


class LayoutFeatures:
    """The structure around the N images of `batch`, aligned with their candidate `paragraphs`. It has no weights."""

    def __init__(self, batch: LinkBatch, paragraphs: Tensor) -> None:
        self._batch = batch
        indexes, flags = batch.neighbors.numpy(), batch.relations.numpy()
        is_valid, is_after = indexes >= 0, flags & Relation.AFTER > 0
        columns = (indexes[:, :, None] == paragraphs.numpy()[:, None]).argmax(2)
        self._columns = torch.from_numpy(np.where(is_valid, columns, paragraphs.shape[1]))
        self._width = paragraphs.shape[1]
        self._features = torch.from_numpy((flags[..., None] & _FLAGS > 0).astype(np.float64))
        self._sides = torch.from_numpy(is_after.astype(np.int64))

        is_contiguous = is_valid & (flags & SEPARATED == 0)
        matches_rule = np.zeros((*flags.shape, len(LAYOUT_TYPES)))
        matches_rule[..., _FOLLOWS], matches_rule[..., _PRECEDES] = is_contiguous & ~is_after, is_contiguous & is_after
        self._matches_rule = torch.from_numpy(matches_rule)
        is_opposite = np.zeros((len(flags), 2, len(LAYOUT_TYPES)))
        is_opposite[:, 1, _FOLLOWS] = matches_rule[..., _FOLLOWS].any(1)
        is_opposite[:, 0, _PRECEDES] = matches_rule[..., _PRECEDES].any(1)
        self._is_opposite = torch.from_numpy(is_opposite)
        self._candidate_sides = (paragraphs >= batch.positions[:, None]).long()

        is_adjacent = is_valid & (flags & BLOCKED == 0)
        self.is_adjacent = self.spread_to_candidates(torch.from_numpy(is_adjacent))
        """bool [N, K]: whether no paragraph, heading or other image lies between the candidate and the image."""
        self.is_near = self.spread_to_candidates(torch.from_numpy(is_adjacent | (flags & Relation.NEAR_GALLERY > 0)))
        """bool [N, K]: adjacent, or near a gallery that contains the image."""
        is_one_sided = is_adjacent & (flags & (Relation.ONLY_SIDE | Relation.SECTION_PATTERN) > 0)
        is_one_sided &= flags & (Relation.OPENING | Relation.SAME_ITEM) == 0
        side_votes = (is_one_sided & is_after).any(1) * 1.0 - (is_one_sided & ~is_after).any(1)
        positions, counts = batch.positions.numpy(), batch.paragraph_counts.numpy()
        is_trailing = (positions >= counts) & ~(flags & ATTACHED).any(1)
        self._arrangement = torch.from_numpy(np.stack([is_trailing, ~is_trailing & (positions > 0), side_votes], 1))

    def spread_to_candidates(self, values: Tensor) -> Tensor:
        """Map `values` [N, NEIGHBOR_COUNT, ...] to [N, K, ...], with zeros for candidates that are not neighbors."""
        spread = values.new_zeros(len(values), self._width + 1, *values.shape[2:])
        spread[torch.arange(len(values))[:, None], self._columns] = values
        return spread[:, :-1]

    def compute_neighbor_odds(self, weights: LinkWeights) -> Tensor:
        """Return float64 [N, NEIGHBOR_COUNT, H]: each neighbor's odds against an unrelated position."""
        usual, either, unusual = weights.side_log_odds.exp().unbind()
        zero = usual * 0
        side_odds = torch.stack([usual, either, unusual, zero, unusual, either, usual, zero]).view(2, -1)
        odds = (self._features @ weights.relations).exp() * (self._batch.neighbors >= 0)
        return odds[..., None] * side_odds[self._sides]

    def compute_position_probabilities(self, odds: Tensor, strictness: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return P(paragraph | layout type), given `odds` from `compute_neighbor_odds` and `strictness` [N].

        The results are float64 [N, K, H] for the candidates, and float64 [N, H] for any one other paragraph.
        """
        if strictness is not None:
            odds = odds * (1 + strictness.expm1()[:, None, None] * self._matches_rule)
        normalizer = 1 + odds.sum(1)
        background = 1 / (self._batch.paragraph_counts.clamp_min(1)[:, None] * normalizer)
        return self.spread_to_candidates(odds / normalizer[:, None]) + background[:, None], background

    def compute_side_penalty(self, side_uncertainty: Tensor) -> Tensor:
        """Return float64 [N, K, H] factors, at most 1, for candidates on the side that a layout type does not use."""
        factors = (_OPPOSITE_SIDE_LOG_ODDS * (1 - side_uncertainty)[:, None, None] * self._is_opposite).exp()
        return factors[torch.arange(len(factors))[:, None], self._candidate_sides]

    def compute_arrangement_log_likelihoods(self, relevance: Tensor, weights: LinkWeights) -> Tensor:
        """Return float64 [pages, H] log-likelihoods from image positions, weighted by float64 `relevance` [N]."""
        batch = self._batch
        totals = sum_by_group(batch.image_pages, relevance[:, None] * self._arrangement, batch.page_count)
        trailing_counts, inline_counts, side_votes = totals.unbind(1)
        # Under `follows`, an image is trailing with probability 1 / paragraph count. Two such images are conclusive.
        gallery_log_odds = trailing_counts.clamp_max(2) * batch.paragraph_offsets.diff().clamp_min(1).double().log()
        detached = weights.arrangement[0] * gallery_log_odds * (1 - inline_counts.clamp_max(1))
        detached = detached + _INLINE_IMAGE_LOG_ODDS * inline_counts
        precedes = weights.arrangement[1] * side_votes.clamp(-_MAX_SIDE_VOTES, _MAX_SIDE_VOTES)
        return pad(torch.stack([precedes, detached], 1), (_PRECEDES, 0))


def fit_layout_priors(compute_log_likelihoods: Callable[[float], Tensor], page_sites: Tensor) -> LayoutPrior:
    """Fit the priors of S sites, given int64 `page_sites` [pages]. An extra last row is for unknown sites.

    `compute_log_likelihoods` maps a strictness to float64 [pages, H]. Sites of one page are pooled, and their prior
    is also that of unknown sites, unless the fit has only one site.
    """
    page_counts = page_sites.bincount()
    site_count = len(page_counts)
    groups = torch.arange(site_count).where(page_counts > 1, site_count)
    groups = pad(groups, (0, 1), value=int(groups[0]) if site_count == 1 else site_count)
    (fractions, base_log_likelihoods), (_, strict_log_likelihoods) = (
        _fit_fractions(compute_log_likelihoods(strictness), groups[page_sites], site_count + 1)
        for strictness in (0, _FIXED_RULE_STRICTNESS)
    )
    strictness = _FIXED_RULE_STRICTNESS * (strict_log_likelihoods > base_log_likelihoods + _FIXED_RULE_MARGIN)
    other_fractions = 1 - fractions[:, [_FOLLOWS, _PRECEDES]].amax(1)
    side_uncertainty = (other_fractions.sqrt() / math.sqrt(1 - _INITIAL_FRACTIONS[_FOLLOWS])).clamp_max(1)
    return LayoutPrior(torch.column_stack([fractions, strictness.double(), side_uncertainty])).take(groups)


def _fit_fractions(log_likelihoods: Tensor, groups: Tensor, group_count: int) -> tuple[Tensor, Tensor]:
    """Return each group's mixture weights [groups, H], by expectation-maximization, and its log-likelihood [groups]."""
    # Pages without an image, or with at most one paragraph, can have all-zero rows, which carry no information.
    is_informative = log_likelihoods.abs().amax(1) > 1e-9
    log_likelihoods, groups = log_likelihoods[is_informative], groups[is_informative]
    likelihoods = log_likelihoods.softmax(1)
    fractions = pseudocounts = log_likelihoods.new_tensor(_INITIAL_FRACTIONS).expand(group_count, -1)
    discounts = (_DISCOUNT_SCALE * groups.bincount(minlength=group_count).sqrt()).clamp_min(_MIN_DISCOUNT)[:, None]
    for _ in range(_EM_ITERATIONS):
        joint = likelihoods * fractions[groups]
        expected_counts = sum_by_group(groups, joint / joint.sum(1, keepdim=True), group_count)
        page_counts = (expected_counts - discounts).clamp_min(0) + pseudocounts
        fractions = page_counts / page_counts.sum(1, keepdim=True)
    return fractions, sum_by_group(groups, (log_likelihoods + fractions[groups].log()).logsumexp(1), group_count)
