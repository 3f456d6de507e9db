"""Select each image's link and alternative candidates from its scored paragraphs."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpulinks.linking.batch import LinkBatch
from gpulinks.settings import LinkingSettings

SHORTLIST_SIZE = 32
"""K, the number of candidate paragraphs kept per image after scoring."""
_COST_SCALE = 1 << 20
"""Costs are rounded to integers at this scale, because the matching solver can cycle on fractional costs."""


@dataclass(frozen=True, slots=True)
class Links:
    """The links of N images. Paragraph indexes are relative to the image's page."""

    paragraph_index: NDArray[np.int32]
    """[N]; -1 for an unlinked image."""
    score: NDArray[np.float32]
    """[N] from 0 to 1. For an unlinked image, the score of its best rejected paragraph, or 0."""
    candidate_indexes: NDArray[np.int32]
    """[N, c] the next best paragraphs, padded with -1."""
    candidate_scores: NDArray[np.float32]
    """[N, c]"""
    detached_probability: NDArray[np.float64] | None = None
    """[N] the probability that the image's position is unrelated to its paragraph. Only for `link_by_pixels`."""

    @classmethod
    def create_unlinked(cls, image_count: int, candidate_count: int) -> "Links":
        """Return the result for `image_count` images whose pages have no paragraphs."""
        shape = image_count, candidate_count
        return cls(
            np.full(image_count, -1, np.int32),
            np.zeros(image_count, np.float32),
            np.full(shape, -1, np.int32),
            np.zeros(shape, np.float32),
        )


@dataclass(frozen=True)
class ScoredCandidates:
    paragraphs: Tensor
    """int64 [N, K] indexes within the page, in any order, padded with -1."""
    scores: Tensor
    """float64 [N, K]"""
    is_linked: Tensor
    """bool [N] whether the image gets a link."""
    detached_probability: Tensor | None = None
    """float64 [N], as in `Links`."""


def select_top_columns(scores: Tensor, count: int) -> Tensor:
    """Return int64 [n, min(count, w)]: the columns of the largest floating-point `scores` [n, w], best first.

    Scores are compared as float32, and a tie goes to the lower column.
    """
    bits = (scores.detach().numpy().astype(np.float32) + np.float32(0)).view(np.int32).astype(np.int64)
    # A vectorized sort of integer keys (-score, column) is faster than topk, whose ties also depend on the shape.
    keys = ~np.where(bits >= 0, bits, bits ^ 0x7FFFFFFF) << 32 | np.arange(scores.shape[1])
    keys.sort()
    return torch.from_numpy(keys[:, :count] & 0xFFFFFFFF)


def select_links(candidates: ScoredCandidates, batch: LinkBatch, settings: LinkingSettings) -> Links:
    """Link each image to its best candidate or, with `settings.one_to_one`, by an optimal assignment per page."""
    order = select_top_columns(candidates.scores.where(candidates.paragraphs >= 0, -1), SHORTLIST_SIZE)
    paragraphs = candidates.paragraphs.gather(1, order).int().numpy()
    scores = candidates.scores.gather(1, order).clamp(0, 1).float().numpy() * (paragraphs >= 0)
    is_linked = candidates.is_linked.numpy()
    columns = np.where(is_linked, 0, -1)
    if settings.one_to_one:
        columns = _assign_one_to_one(np.where(is_linked[:, None], paragraphs, -1), scores, batch.image_offsets.tolist())
    rows = np.arange(len(columns))
    other_columns = np.arange(settings.candidates)
    other_columns = other_columns + ((other_columns >= columns[:, None]) & (columns[:, None] >= 0))
    return Links(
        np.where(columns >= 0, paragraphs[rows, columns], np.int32(-1)),
        np.where(is_linked & (columns < 0), np.float32(0), scores[rows, columns.clip(0)]),
        paragraphs[rows[:, None], other_columns],
        scores[rows[:, None], other_columns],
        None if candidates.detached_probability is None else candidates.detached_probability.numpy(force=True),
    )


def _assign_one_to_one(
    paragraphs: NDArray[np.int32], scores: NDArray[np.float32], image_offsets: list[int]
) -> NDArray[np.int64]:
    """Return each image's column of `paragraphs` [N, K], or -1, maximizing the sum of `scores` on each page."""
    columns = np.full(len(paragraphs), -1)
    for start, stop in pairwise(image_offsets):
        if stop > start:
            columns[start:stop] = _assign_page(paragraphs[start:stop], scores[start:stop])
    return columns


def _assign_page(paragraphs: NDArray[np.int32], scores: NDArray[np.float32]) -> NDArray[np.int64]:
    # Imported on first use, since only `one_to_one` needs SciPy.
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching

    image_count, paragraph_count = len(paragraphs), paragraphs.max() + 1
    # Each image has a dummy paragraph that means "unlinked" and costs more than any real one.
    targets = np.column_stack([paragraphs, paragraph_count + np.arange(image_count)])
    costs = np.column_stack([np.rint((1 - scores) * _COST_SCALE) + 1, np.full(image_count, _COST_SCALE + 2)])
    rows, columns = np.nonzero(targets >= 0)
    graph = csr_array((costs[rows, columns], (rows.astype(np.int32), targets[rows, columns].astype(np.int32))))
    assigned = min_weight_full_bipartite_matching(graph)[1]
    return np.where(assigned < paragraph_count, (paragraphs == assigned[:, None]).argmax(1), -1)
