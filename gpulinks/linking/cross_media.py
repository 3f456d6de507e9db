"""The cross-media measure of Jiang and Tan (2006): the `paper` method, and the default linker's visual term."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpulinks.linking.assignment import SHORTLIST_SIZE, ScoredCandidates, select_top_columns
from gpulinks.linking.batch import LinkBatch
from gpulinks.linking.matching import Matcher, build_inverted_index
from gpulinks.linking.posterior import LinkPosterior
from gpulinks.linking.shortlist import MASKED_LOGIT
from gpulinks.linking.vocabulary import Vocabulary, remap_columns
from gpulinks.settings import LinkingSettings
from gpulinks_kernels.bottleneck import Bottleneck, compute_cross_media_similarity, iter_page_products
from gpulinks_kernels.ragged import SparseRows, Tile, compute_offsets, sum_by_group

_FOLD_COUNT = 4
_WEIGHT_GRID = (0.125, 0.25, 0.5, 1, 2, 4, 8)
"""The candidate visual weights, in logits per within-page standard deviation of the visual term."""
_MIN_Z_SCORE = 3.0
"""The minimum log-likelihood gain, in standard errors over pages."""
_MIN_GAIN = 0.02
"""The minimum gain in nats per image. On a large corpus, gains too small to change a link are still significant."""
_EARLY_STOP_IMAGE_COUNT = 300
"""The remaining folds are skipped once this many images show a negligible gain."""


@dataclass(frozen=True)
class Categories:
    """The category ids of a batch, or -1 for an item without a category."""

    images: Tensor
    """int64 [N]"""
    paragraphs: Tensor
    """int64 [P]"""

    @property
    def count(self) -> int:
        return max([0, *self.images.unique().tolist(), *self.paragraphs.unique().tolist()]) + 1


@dataclass(frozen=True)
class CrossMediaBatch:
    """A batch with its paragraphs indexed by `vocabulary`, as `Bottleneck` requires."""

    batch: LinkBatch
    vocabulary: Vocabulary

    @cached_property
    def segments(self) -> SparseRows:
        """float64 [P, T + 1] the paragraphs' TF-ITSF vectors."""
        weights = self.batch.compute_tf_itsf(self.batch.paragraphs)
        return remap_columns(weights, self.vocabulary.find_slot_indexes(self.batch))

    def fit_bottleneck(self, categories: Categories) -> Bottleneck:
        """Estimate the matrices of equation 5."""
        sizes = categories.count, len(self.vocabulary)
        bottleneck = Bottleneck.fit(
            self.batch.histograms, categories.images, self.segments, categories.paragraphs, *sizes
        )
        # The last index represents all out-of-vocabulary terms, so it carries no information about the category.
        bottleneck.category_term[:, -1] = bottleneck.term_category[-1] = 0
        return bottleneck

    def iter_products(self, bottleneck: Bottleneck) -> Iterator[tuple[Tile, Tensor]]:
        """Yield each tile with its values of equations 6 and 7, float64 [n, w, 2]."""
        images, segments = (
            project_images(bottleneck, self.batch.histograms),
            project_segments(bottleneck, self.segments),
        )
        return iter_page_products(images, segments, self.batch.image_offsets, self.batch.paragraph_offsets)


def project_images(bottleneck: Bottleneck, histograms: Tensor) -> Tensor:
    """Multiply `histograms` through V-C-T on the device of `bottleneck`, and return the factors on the CPU."""
    return bottleneck.project_images(histograms.to(bottleneck.term_category.device)).cpu()


def project_segments(bottleneck: Bottleneck, segments: SparseRows) -> Tensor:
    """Multiply `segments` through T-C-V on the device of `bottleneck`, and return the factors on the CPU."""
    parts = (part.to(bottleneck.term_category.device) for part in (segments.offsets, segments.columns, segments.values))
    return bottleneck.project_segments(SparseRows(*parts)).cpu()


def mix_similarities(text_similarity: Tensor, products: Tensor, settings: LinkingSettings) -> Tensor:
    """Return equation 2 [...], from `text_similarity` [...] (equation 3) and `products` [..., 2] (equations 6 and 7).

    The inputs are float32 or float64, and the result has their promoted dtype.
    """
    visual_similarity = compute_cross_media_similarity(products, dual=settings.direction == "dual")
    return settings.text_weight * text_similarity + (1 - settings.text_weight) * visual_similarity


def score_by_mixture(media: CrossMediaBatch, bottleneck: Bottleneck, settings: LinkingSettings) -> ScoredCandidates:
    """Score all pairs by equation 2, as the `paper` method does. Positions are not used."""
    batch = media.batch
    paragraphs = batch.positions.new_full((len(batch.positions), SHORTLIST_SIZE), -1)
    scores = torch.zeros_like(paragraphs, dtype=torch.float64)
    descriptions = batch.compute_tf_itsf(batch.descriptions).normalize_rows()
    segments = batch.compute_tf_itsf(batch.paragraphs).normalize_rows()
    cosine_matcher = Matcher(descriptions, build_inverted_index(segments, batch.description_frequency > 0))
    for tile, products in media.iter_products(bottleneck):
        similarity = mix_similarities(cosine_matcher(tile), products, settings)
        top = select_top_columns(similarity.where(tile.columns >= 0, -1), SHORTLIST_SIZE)
        paragraphs[tile.rows, : top.shape[1]] = top.where(tile.columns.gather(1, top) >= 0, -1)
        scores[tile.rows, : top.shape[1]] = similarity.gather(1, top)
    return ScoredCandidates(paragraphs, scores, is_linked=batch.paragraph_counts > 0)


def iter_visual_tiles(
    media: CrossMediaBatch, bottleneck: Bottleneck, weight: float, dual: bool
) -> Iterator[tuple[Tile, Tensor]]:
    """Yield each tile with its visual logits, float64 [n, w]: `weight` times the visual term."""
    return ((tile, weight * _compute_visual_term(products, dual)) for tile, products in media.iter_products(bottleneck))


def cross_validate_visual_weight(
    media: CrossMediaBatch, categories: Categories, posterior: LinkPosterior, targets: Tensor, dual: bool
) -> float:
    """Return the visual weight that maximizes the held-out likelihood of the bool `targets` [N, K].

    The result is 0 unless the gain over text alone reaches `_MIN_GAIN` and exceeds `_MIN_Z_SCORE`.
    """
    batch = media.batch
    is_evaluated = targets.any(1) & (batch.paragraph_counts > 1)
    if is_evaluated.sum() < _FOLD_COUNT:
        return 0.0
    # A page's fold is a hash of its terms, so it is independent of page order and duplicate pages share a fold.
    slot_hashes = (batch.term_ids % _FOLD_COUNT).take(batch.slot_terms)
    page_folds = sum_by_group(batch.slot_pages, slot_hashes, batch.page_count) % _FOLD_COUNT
    visual_terms = torch.zeros_like(posterior.content_logits)
    for fold in range(_FOLD_COUNT):
        is_test_page = page_folds == fold
        visual_terms[is_test_page[batch.image_pages]] = _compute_test_fold_terms(
            media, categories, is_test_page, posterior.paragraphs, dual
        )
        rows = is_evaluated & (page_folds[batch.image_pages] <= fold)
        if rows.sum() >= _EARLY_STOP_IMAGE_COUNT or fold == _FOLD_COUNT - 1:
            weight, gains = _search_weight_grid(
                posterior.content_logits[rows], visual_terms[rows], targets[rows], posterior.paragraphs[rows] >= 0
            )
            if gains.mean() < _MIN_GAIN * (fold + 1) / _FOLD_COUNT:
                return 0.0
    page_gains = sum_by_group(batch.image_pages[is_evaluated], gains, batch.page_count)
    return weight if gains.sum() > _MIN_Z_SCORE * page_gains.norm() else 0.0


def _search_weight_grid(
    logits: Tensor, visual_terms: Tensor, targets: Tensor, is_valid: Tensor
) -> tuple[float, Tensor]:
    """Return the best weight and each image's log-likelihood gain [n] over weight 0. All arguments are [n, K]."""
    means = (visual_terms * is_valid).sum(1, keepdim=True) / is_valid.sum(1, keepdim=True)
    centered = (visual_terms - means) * is_valid
    weights = centered.new_tensor([0, *_WEIGHT_GRID]) / centered[is_valid].std().clamp_min(1e-3)
    log_probabilities = (logits + weights[:, None, None] * centered).log_softmax(2)
    log_likelihoods = log_probabilities.where(targets, MASKED_LOGIT).logsumexp(2)
    best = log_likelihoods.sum(1).argmax()
    return float(weights[best]), log_likelihoods[best] - log_likelihoods[0]


def _compute_test_fold_terms(
    media: CrossMediaBatch, categories: Categories, is_test_page: Tensor, paragraphs: Tensor, dual: bool
) -> Tensor:
    """Return visual terms [n, K] for the images on pages in `is_test_page` [pages], fitting on the other pages."""
    batch = media.batch
    is_test_image, is_test_paragraph = is_test_page[batch.image_pages], is_test_page[batch.paragraph_pages]
    bottleneck = media.fit_bottleneck(
        Categories(categories.images.where(~is_test_image, -1), categories.paragraphs.where(~is_test_paragraph, -1))
    )
    segment_factors = bottleneck.project_segments(media.segments.take(is_test_paragraph.nonzero()[:, 0]))
    segment_factors = pad(segment_factors, (0, 0, 0, 0, 0, 1))
    starts = compute_offsets(is_test_paragraph)[batch.paragraph_starts[is_test_image], None]
    candidate_factors = segment_factors[starts + paragraphs[is_test_image].clamp_min(0)]
    image_factors = bottleneck.project_images(batch.histograms[is_test_image])
    return _compute_visual_term(torch.einsum("ndl,nkdl->nkd", image_factors, candidate_factors), dual)


def _compute_visual_term(products: Tensor, dual: bool) -> Tensor:
    # In log space, a factor that is constant across an image's paragraphs cancels in the softmax.
    return (compute_cross_media_similarity(products, dual) + 1e-3).log()
