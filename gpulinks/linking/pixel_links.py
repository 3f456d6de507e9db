"""Links by CLIP embeddings, for the images that neither a description nor a position links. Runs after the linker."""

from collections.abc import Callable, Sequence
from copy import deepcopy

import numpy as np
import torch
from numpy.typing import NDArray

from gpulinks.linking.assignment import Links
from gpulinks.linking.inputs import DESCRIPTION_FIELDS, LinkInputs
from gpulinks.settings import LinkingSettings

# Below CLIP's own 100, so that the scores are calibrated for paragraphs on one topic.
_INVERSE_TEMPERATURE = 50.0
_MIN_DETACHED_PROBABILITY = 0.75


def link_by_pixels(
    links: Links,
    inputs: LinkInputs,
    images: NDArray[np.float16],
    encode_texts: Callable[[Sequence[str]], NDArray[np.float16]],
    settings: LinkingSettings,
) -> Links:
    """Return `links` with those images relinked, by their embeddings `images` [N, E]. Other pages are not encoded."""
    if links.detached_probability is None:
        return links
    is_undescribed = np.diff(inputs.description_terms.offsets[:: len(DESCRIPTION_FIELDS)]) == 0
    is_undecided = is_undescribed & (links.detached_probability >= _MIN_DETACHED_PROBABILITY)
    is_undecided &= (links.paragraph_index >= 0) & (inputs.citations < 0).all(1)
    offsets = np.cumsum([0, *(len(page.image_names) for page in inputs.pages)])
    page_indexes = np.unique(offsets.searchsorted(np.flatnonzero(is_undecided), "right") - 1)
    paragraphs = encode_texts([text for index in page_indexes for text in inputs.pages[index].paragraphs])
    links, start = deepcopy(links), 0
    for index in page_indexes:
        page_rows, stop = np.arange(*offsets[index : index + 2]), start + len(inputs.pages[index].paragraphs)
        rows, other_rows = page_rows[is_undecided[page_rows]], page_rows[~is_undecided[page_rows]]
        logits = _INVERSE_TEMPERATURE * images[rows].astype(np.float32) @ paragraphs[start:stop].astype(np.float32).T
        free_columns = np.arange(stop - start)
        if settings.one_to_one:
            free_columns = np.setdiff1d(free_columns, links.paragraph_index[other_rows])
        _relink_rows(links, rows, logits, free_columns)
        start = stop
    return links


def _relink_rows(
    links: Links, rows: NDArray[np.int64], logits: NDArray[np.float32], free_columns: NDArray[np.int64]
) -> None:
    """Assign `free_columns` one-to-one. Where there are more images than those, the rest share their best paragraph."""
    # Imported on first use, since it is slow to import and the default settings do not need it.
    from scipy.optimize import linear_sum_assignment

    columns = logits.argmax(1)
    assigned_rows, assigned = linear_sum_assignment(logits[:, free_columns], maximize=True)
    columns[assigned_rows] = free_columns[assigned]
    probabilities, indexes = torch.from_numpy(logits).softmax(1).numpy(), np.arange(len(rows))
    links.paragraph_index[rows], links.score[rows] = columns, probabilities[indexes, columns]
    probabilities[indexes, columns] = -1
    count = min(links.candidate_indexes.shape[1], logits.shape[1] - 1)
    candidates = np.argsort(-probabilities, axis=1, kind="stable")[:, :count]
    links.candidate_indexes[rows, :count] = candidates
    links.candidate_scores[rows, :count] = np.take_along_axis(probabilities, candidates, 1)
