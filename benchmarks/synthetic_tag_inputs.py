"""Synthetic tag inputs with the statistics of a crawl. Each row has a known subject term."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpulinks.schemas import PREVIEW_SIZE
from gpulinks.tagging.inputs import (
    DIMENSIONS,
    GRAY_THUMBNAIL_LENGTH,
    TAG_INPUT_SCHEMA,
    THUMBNAIL_LENGTH,
    Descriptors,
    Previews,
)
from gpulinks.tagging.terms import TextKind
from gpulinks.text.lexicon import DATA_DIRECTORY

_TERM_COUNT = 1_000_000
_SUBJECT_COUNT = 2000
_IMAGES_PER_PAGE = 4
_PAGES_PER_SITE = 50
_NEAR_DUPLICATE_FRACTION = 0.05
# The kind, weight and sentence lengths of an image's alt text, file name, page title and linked paragraph.
_TEXTS = [
    (TextKind.DESCRIPTION, 1.0, [4]),
    (TextKind.NAME, 0.5, [2]),
    (TextKind.NAME, 0.25, [4]),
    (TextKind.SURROUNDING, 0.4, [7, 7, 7, 7]),
]


class SyntheticCrawl:
    """Term frequencies follow Zipf's law, and the most frequent terms are WordNet's nouns.

    A descriptor is its subject's centroid plus noise of a larger norm. Every third page has the same logo, and
    `_NEAR_DUPLICATE_FRACTION` of the other images are near-duplicates.
    """

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed
        generator = np.random.default_rng(seed)
        with np.load(DATA_DIRECTORY / "english_senses.npz") as arrays:
            nouns = generator.permutation(arrays["terms"].tobytes().decode().split("\n")).tolist()
        self.terms = pa.array(nouns + [f"name{index}" for index in range(_TERM_COUNT - len(nouns))])
        self._spectrum = np.arange(1, DIMENSIONS + 1, dtype=np.float32) ** -0.55
        self._centroids = generator.standard_normal((_SUBJECT_COUNT, DIMENSIONS), np.float32)

    def generate_shard(self, start: int, row_count: int) -> tuple[pa.Table, NDArray[np.int64]]:
        """Return `row_count` rows from index `start`, and the index in `terms` of each row's subject."""
        generator = np.random.default_rng([self.seed, start])
        rows = np.arange(start, start + row_count)
        pages = rows // _IMAGES_PER_PAGE
        sites = pages // _PAGES_PER_SITE
        subjects = generator.integers(_SUBJECT_COUNT, size=row_count)
        vectors = 0.7 * self._centroids[subjects] + generator.standard_normal((row_count, DIMENSIONS), np.float32)
        thumbnails = generator.integers(20, 230, (row_count, THUMBNAIL_LENGTH), np.uint8)
        duplicates = np.flatnonzero(generator.random(row_count) < _NEAR_DUPLICATE_FRACTION)
        originals = generator.integers(row_count, size=len(duplicates))
        subjects[duplicates], vectors[duplicates] = subjects[originals], vectors[originals]
        noise = generator.integers(3, size=(len(duplicates), THUMBNAIL_LENGTH), dtype=np.uint8)
        thumbnails[duplicates] = thumbnails[originals] + noise
        is_logo = rows % (3 * _IMAGES_PER_PAGE) == 0
        subjects[is_logo], vectors[is_logo], thumbnails[is_logo] = 0, self._centroids[0], np.arange(THUMBNAIL_LENGTH)
        vectors *= self._spectrum
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)

        # Subjects are medium-frequency terms. They occur in 40% of the alt texts and, once, in 60% of the paragraphs.
        subjects += 500
        lengths = [length for _, _, sentences in _TEXTS for length in sentences]
        term_ids = (_TERM_COUNT ** generator.random((row_count, sum(lengths))) ** 0.8).astype(np.int64) - 1
        for column, probability in ((2, 0.4), (20, 0.6)):
            term_ids[:, column] = np.where(generator.random(row_count) < probability, subjects, term_ids[:, column])
        term_ids[:, 9] = _TERM_COUNT - 1 - sites % 100_000
        texts = _build_lists(
            _build_lists(self.terms.take(term_ids.ravel()).dictionary_encode(), lengths, row_count),
            [len(sentences) for *_, sentences in _TEXTS],
            row_count,
        )
        columns = {
            "file": np.where(is_logo, 0, generator.integers(1, 2**63, row_count)),
            "page": pages,
            "site": sites,
            "kinds": [[int(kind) for kind, _, _ in _TEXTS]] * row_count,
            "weights": [[weight for _, weight, _ in _TEXTS]] * row_count,
            "terms": _build_lists(texts, [len(_TEXTS)], row_count),
        }
        descriptors = Descriptors(vectors.astype(np.float16), thumbnails, enlarge_thumbnails(thumbnails))
        return pa.table(columns | descriptors.to_columns(), TAG_INPUT_SCHEMA), subjects


def enlarge_thumbnails(thumbnails: NDArray[np.uint8]) -> Previews:
    """Return the previews of images that are uniform in each region."""
    scale = PREVIEW_SIZE // 10
    pixels = thumbnails[:, :GRAY_THUMBNAIL_LENGTH].reshape(-1, 10, 10).repeat(scale, 1).repeat(scale, 2)
    return Previews(pixels.reshape(-1, PREVIEW_SIZE**2), np.full((len(pixels), 2), 320, np.int32))


def _build_lists(values: pa.Array, lengths: list[int], repeat_count: int) -> pa.ListArray:
    return pa.ListArray.from_arrays(np.append(0, np.tile(lengths, repeat_count).cumsum()).astype(np.int32), values)
