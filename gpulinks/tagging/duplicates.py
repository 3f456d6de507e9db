"""Duplicate detection: identical files, and resized, re-encoded or slightly cropped copies of one image.

Thumbnails propose candidate pairs, and `alignment` verifies them on previews.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.csgraph import connected_components

from gpulinks.tagging.alignment import compute_mismatches
from gpulinks.tagging.inputs import GRAY_THUMBNAIL_LENGTH, Previews
from gpulinks.tagging.sparse import csr_from_entries

Indexes = NDArray[np.int64]
Floats = NDArray[np.float32]

_HASH_COUNT = 12
_HASH_BITS = 32
_BLOCK_SIZE = 1 << 12
_MAX_WINDOW = 8
# The gray thumbnails of a candidate pair differ by at most this fraction of their contrast, plus these gray levels.
_MAX_RELATIVE_DIFFERENCE, _MAX_NOISE = 0.45, 2.0
# Blank images, such as white logos on transparency, have no content by which to match them.
_MIN_CONTRAST = 0.4
# The tolerance of each chroma value, relative to the range of all. Previews are gray, so this separates color variants.
_MAX_RELATIVE_CHROMA_DIFFERENCE, _MAX_CHROMA_NOISE = 0.2, 5.0
# A group stops proposing pairs after this many rejections, which bounds the work on images that all look alike.
_MAX_REJECTIONS = 3
_MAX_REPRESENTATIVE_MISMATCH = 1.25
_MAX_SPLIT_ROUNDS = 3


def find_near_duplicates(
    file_hashes: Indexes, thumbnails: NDArray[np.uint8], read_previews: Callable[[Indexes], Previews], seed: int
) -> tuple[Indexes, Indexes]:
    """Return each row's unique image index, int64 [N], and the row of each unique image's largest file, int64 [P].

    `read_previews(rows)` is called once, and only for rows with a candidate duplicate. The time does not depend on the
    size of a duplicate group. Indexes follow `file_hashes`, not the row order.
    """
    _, rows, file_indexes = np.unique(file_hashes, return_index=True, return_inverse=True)
    representatives, pairs = np.arange(len(rows)), _find_candidate_pairs(thumbnails[rows], seed)
    if pairs.size:
        files, inverse = np.unique(pairs.ravel(), return_inverse=True)
        previews = read_previews(rows[files])
        representatives[files] = files[
            _select_representatives(previews, _verify_pairs(previews, inverse.reshape(2, -1)))
        ]
    unique_files, unique_image_index = np.unique(representatives, return_inverse=True)
    return unique_image_index[file_indexes], rows[unique_files]


def _find_candidate_pairs(thumbnails: NDArray[np.uint8], seed: int) -> Indexes:
    """Return [2, pair count], nearest first: similar files that are close when sorted by one of several hashes."""
    file_count, keys, distances = len(thumbnails), [np.empty(0, np.int64)], [np.empty(0, np.float32)]
    # A small run can afford to compare each file with several successors.
    window = min(max(_BLOCK_SIZE // file_count, 1), _MAX_WINDOW, file_count - 1)
    for hashes in _hash_thumbnails(thumbnails, seed).T:
        order = hashes.argsort(kind="stable")
        for start in range(0, file_count - 1, _BLOCK_SIZE):
            files = order[start : start + _BLOCK_SIZE + 1]
            gray, chroma = np.split(thumbnails[files].astype(np.float32), [GRAY_THUMBNAIL_LENGTH], axis=1)
            contrasts = _compute_rms(gray - gray.mean(1, keepdims=True))
            for offset in range(1, window + 1):
                indexes, block_distances = _compare_at_offset(gray, chroma, contrasts, offset)
                first, second = np.sort([files[indexes], files[indexes + offset]], axis=0)
                keys.append(first * file_count + second)
                distances.append(block_distances)
    unique_keys, indexes = np.unique(np.concatenate(keys), return_index=True)
    return np.stack(np.divmod(unique_keys[np.concatenate(distances)[indexes].argsort(kind="stable")], file_count))


def _hash_thumbnails(thumbnails: NDArray[np.uint8], seed: int) -> NDArray[np.uint32]:
    """Return [N, _HASH_COUNT]: the sign bits of random projections that ignore brightness."""
    planes = np.random.default_rng(seed).standard_normal((thumbnails.shape[1], _HASH_COUNT * _HASH_BITS), np.float32)
    planes[:GRAY_THUMBNAIL_LENGTH] -= planes[:GRAY_THUMBNAIL_LENGTH].mean(axis=0)
    blocks = np.split(thumbnails, range(_BLOCK_SIZE, len(thumbnails), _BLOCK_SIZE))
    signs = [np.packbits((block - np.float32(128)) @ planes > 0, axis=1) for block in blocks]
    return np.concatenate(signs).view(">u4").astype(np.uint32)


def _compare_at_offset(gray: Floats, chroma: Floats, contrasts: Floats, offset: int) -> tuple[Indexes, Floats]:
    """Return each i for which thumbnails i and i + `offset` are a candidate pair, and their distance."""
    distances = _compute_rms(gray[offset:] - gray[:-offset])
    contrasts = np.minimum(contrasts[offset:], contrasts[:-offset])
    indexes = np.flatnonzero(
        (distances <= _MAX_RELATIVE_DIFFERENCE * contrasts + _MAX_NOISE) & (contrasts >= _MIN_CONTRAST)
    )
    first, second = chroma[indexes], chroma[indexes + offset]
    tolerance = _MAX_RELATIVE_CHROMA_DIFFERENCE * np.minimum(np.ptp(first, 1), np.ptp(second, 1)) + _MAX_CHROMA_NOISE
    indexes = indexes[np.abs(first - second).max(1) <= tolerance]
    return indexes, distances[indexes]


def _compute_rms(values: Floats) -> Floats:
    """Return the root mean square of each row."""
    return np.sqrt(np.einsum("ij,ij->i", values, values) / values.shape[1])


def _verify_pairs(previews: Previews, candidates: Indexes) -> Indexes:
    """Return verified pairs that connect the groups. As in Boruvka's algorithm, each group tests its nearest pair."""
    file_count = len(previews.sizes)
    verified, labels, rejections = candidates[:, :0], np.arange(file_count), np.zeros(file_count)
    while True:
        candidates = candidates[:, labels[candidates[0]] != labels[candidates[1]]]
        groups, occurrences = np.unique(labels[candidates].T, return_index=True)
        is_active = np.bincount(labels, rejections)[groups] < _MAX_REJECTIONS * np.bincount(labels)[groups]
        indexes = np.unique(occurrences[is_active] // 2)
        if not len(indexes):
            return verified
        pairs, candidates = candidates[:, indexes], np.delete(candidates, indexes, axis=1)
        is_match = compute_mismatches(previews, pairs) <= 1
        # A rejection counts for every member, so a group's mean is its number of rejections.
        rejections += np.bincount(labels[pairs[:, ~is_match]].ravel(), minlength=file_count)[labels]
        verified = np.concatenate([verified, pairs[:, is_match]], axis=1)
        labels = _label_components(verified, file_count)


def _select_representatives(previews: Previews, pairs: Indexes) -> Indexes:
    """Return the largest file of each file's group, given the verified `pairs`.

    A file must match that file too: a chain of small differences, as in video frames, must not merge its ends.
    """
    file_count = len(previews.sizes)
    representatives, order = np.arange(file_count), np.argsort(-previews.sizes.prod(1, dtype=np.int64), kind="stable")
    for _ in range(_MAX_SPLIT_ROUNDS):
        labels = _label_components(pairs, file_count)
        largest = order[np.unique(labels[order], return_index=True)[1]][labels]
        files = np.flatnonzero(largest != np.arange(file_count))
        is_distant = np.zeros(file_count, bool)
        indirect = files[np.bincount(labels)[labels[files]] > 2]
        mismatches = compute_mismatches(previews, np.stack([indirect, largest[indirect]]))
        is_distant[indirect] = mismatches > _MAX_REPRESENTATIVE_MISMATCH
        representatives[files] = np.where(is_distant[files], files, largest[files])
        pairs = pairs[:, is_distant[pairs].all(0)]
        if not pairs.size:
            break
    return representatives


def _label_components(pairs: Indexes, file_count: int) -> Indexes:
    graph = csr_from_entries(pairs[0], pairs[1], np.ones(pairs.shape[1]), (file_count, file_count))
    return connected_components(graph, directed=False)[1]
