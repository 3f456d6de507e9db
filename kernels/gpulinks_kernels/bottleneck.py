"""The cross-media similarity of Jiang and Tan (2006), equations 4 to 8, with V visterms, l categories and T terms.

Both products factor through the categories: an image and a segment each map to two vectors of length l, whose inner
products are equations 6 and 7. The norms come from l x l Gram matrices, so no V x T matrix is materialized.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from gpulinks_kernels.errors import TensorError
from gpulinks_kernels.ragged import SparseRows, Tile, check_offsets, compute_group_ids, iter_tiles, sum_by_group


@dataclass(frozen=True)
class Bottleneck:
    """The four float32 transformation matrices. The field names are stored keys of saved models."""

    visterm_category: Tensor
    """[V, l] P(category | visterm)"""
    category_term: Tensor
    """[l, T] P(term | category)"""
    term_category: Tensor
    """[T, l] P(category | term)"""
    category_visterm: Tensor
    """[l, V] P(visterm | category)"""

    @classmethod
    def fit(
        cls,
        histograms: Tensor,
        image_categories: Tensor,
        segments: SparseRows,
        segment_categories: Tensor,
        category_count: int,
        term_count: int,
    ) -> "Bottleneck":
        """Estimate equation 5 and its reverse from `histograms` [N, V] and `segments` [S, T] with unique terms per row.

        `image_categories` is int64 [N] and `segment_categories` int64 [S]. Items of category -1 are ignored.
        """
        has_category = image_categories >= 0
        visterm_counts = sum_by_group(
            image_categories[has_category], (histograms[has_category] > 0).float(), category_count
        )
        image_counts = image_categories[has_category].bincount(minlength=category_count)
        entry_categories = segment_categories[compute_group_ids(segments.offsets)]
        flat_indexes = (entry_categories * term_count + segments.columns)[entry_categories >= 0]
        term_counts = (
            flat_indexes.bincount(minlength=category_count * term_count).view(category_count, term_count).float()
        )
        segment_counts = segment_categories[segment_categories >= 0].bincount(minlength=category_count)
        return cls(
            visterm_category=(visterm_counts / visterm_counts.sum(0).clamp_min(1)).T.contiguous(),
            category_term=term_counts / segment_counts.clamp_min(1)[:, None],
            term_category=(term_counts / term_counts.sum(0).clamp_min(1)).T.contiguous(),
            category_visterm=visterm_counts / image_counts.clamp_min(1)[:, None],
        )

    def project_images(self, histograms: Tensor) -> Tensor:
        """Map non-negative `histograms` [N, V] to the image factors of equations 6 and 7, float64 [N, 2, l]."""
        visterm_count = len(self.visterm_category)
        if histograms.ndim != 2 or histograms.shape[1] != visterm_count:
            raise TensorError(f"histograms must have shape [images, {visterm_count}], got {list(histograms.shape)}")
        _check_nonnegative("histograms", histograms)
        # The batch size determines the matmul's summation order; in float64 that cannot change a ranking.
        histograms = histograms.double()
        forward = _normalize_by_gram(histograms @ self.visterm_category.double(), self._term_gram)
        backward = histograms @ self.category_visterm.double().T / histograms.norm(dim=1, keepdim=True).clamp_min(1e-30)
        return torch.stack([forward, backward], 1)

    def project_segments(self, segments: SparseRows) -> Tensor:
        """Map sparse term weights [S, T] to the segment factors of equations 6 and 7, float64 [S, 2, l]."""
        check_offsets("segments.offsets", segments.offsets, len(segments.columns))
        _check_nonnegative("term weights", segments.values)
        term_count, category_count = self.term_category.shape
        if ((segments.columns < 0) | (segments.columns >= term_count)).any():
            raise TensorError(f"term ids in segments.columns must be from 0 to {term_count - 1}")
        forward, backward = (segments.normalize_rows() @ self._term_factors).double().split(category_count, 1)
        return torch.stack([forward, _normalize_by_gram(backward, self._visterm_gram)], 1)

    @cached_property
    def _term_factors(self) -> Tensor:
        return torch.cat([self.category_term.T, self.term_category], 1)

    @cached_property
    def _term_gram(self) -> Tensor:
        return self.category_term.double() @ self.category_term.double().T

    @cached_property
    def _visterm_gram(self) -> Tensor:
        return self.category_visterm.double() @ self.category_visterm.double().T


def iter_page_products(
    images: Tensor, segments: Tensor, image_offsets: Tensor, segment_offsets: Tensor
) -> Iterator[tuple[Tile, Tensor]]:
    """Yield tiles of bounded size with equations 6 and 7, float64 [n, w, 2], for all image-segment pairs of a page.

    `images` [N, 2, l] and `segments` [S, 2, l] are the float64 projections of a `Bottleneck`. The offsets, int64
    [pages + 1], partition them into pages.
    """
    check_offsets("image_offsets", image_offsets, len(images))
    check_offsets("segment_offsets", segment_offsets, len(segments))
    if len(image_offsets) != len(segment_offsets):
        raise TensorError(
            "image_offsets and segment_offsets must describe the same number of pages, "
            f"got {len(image_offsets) - 1} and {len(segment_offsets) - 1}"
        )
    return (
        (tile, tile.compute_products(images[tile.rows], segments))
        for tile in iter_tiles(image_offsets, segment_offsets)
    )


def compute_cross_media_similarity(products: Tensor, dual: bool = True) -> Tensor:
    """Reduce float `products` [..., 2] to [...]: equation 8 if `dual`, otherwise equation 6."""
    return (products[..., 0] * products[..., 1]).sqrt() if dual else products[..., 0]


def _normalize_by_gram(vectors: Tensor, gram: Tensor) -> Tensor:
    """Divide each row x of `vectors` by the L2 norm of x M, where `gram` is M M^T."""
    return vectors / (vectors @ gram * vectors).sum(1, keepdim=True).sqrt().clamp_min(1e-30)


def _check_nonnegative(name: str, values: Tensor) -> None:
    if not (values.isfinite() & (values >= 0)).all():
        raise TensorError(f"{name} must be finite and non-negative")
