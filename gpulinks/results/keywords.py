"""The keyword index: an inverted index from tags to rows of `images/`."""

import hashlib
from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from upath import UPath

from gpulinks.results.postings import (
    BLOCK_ENTRIES,
    BlockWriter,
    KeyedRows,
    Postings,
    RankedRows,
    count_block_rows,
    invert_rows,
    map_blocks,
    map_flat_arrays,
    select_distinct_rows,
    select_top_rows,
    write_flat_arrays,
)
from gpulinks.results.tables import Table

# Format 1 names of the file and the array that store `KeywordIndex.image_keys`.
_IMAGE_KEYS_FILE = "pictures.arrow"
_IMAGE_KEYS_ARRAY = "pictures"


class KeywordIndex:
    def __init__(self, postings: Postings, image_keys: NDArray[np.int64]) -> None:
        """`image_keys` is int64 [rows], equal for the rows of one image file on several pages."""
        self.postings = postings
        self.image_keys = image_keys

    @classmethod
    def from_tags(cls, tags: pa.Array | pa.ChunkedArray) -> "KeywordIndex":
        """Build an in-memory index from a column of type `schemas.TAGS`."""
        return cls(Postings([invert_rows([_encode_tags(tags)])]), np.arange(len(tags)))

    @classmethod
    def load(cls, directory: UPath, row_count: int) -> "KeywordIndex":
        postings = Postings(map_blocks(directory, row_count, count_block_rows))
        return cls(postings, read_image_keys(directory))

    def compute_scores(self, term_weights: Mapping[str, float]) -> NDArray[np.float32]:
        return self.postings.compute_scores(_hash_texts(term_weights), np.fromiter(term_weights.values(), np.float32))

    def rank_rows(
        self,
        term_weights: Mapping[str, float],
        top: int,
        mask: NDArray[np.bool_] | None = None,
        groups: NDArray[np.int64] | None = None,
    ) -> RankedRows:
        """Return the best row in `mask` of each of the `top` best `groups`, and its sum of term weight x tag score.

        The default `groups` are the image files.
        """
        scores = self.compute_scores(term_weights)
        if mask is not None:
            scores *= mask

        def find_best(count: int) -> RankedRows:
            rows = select_top_rows(scores, count)
            return rows, scores[rows]

        return select_distinct_rows(find_best, self.image_keys if groups is None else groups, top)


def read_image_keys(directory: UPath) -> NDArray[np.int64]:
    """Return `KeywordIndex.image_keys`."""
    return map_flat_arrays(directory / _IMAGE_KEYS_FILE)[_IMAGE_KEYS_ARRAY]


def write_keyword_index(directory: UPath, images: Table) -> None:
    image_keys = np.empty(len(images), dtype=np.int64)
    writer = BlockWriter(directory, BLOCK_ENTRIES, invert_rows)
    for start, batch in zip(images.starts, images.batches(["image", "sha256", "tags"]), strict=False):
        identities = zip(batch["sha256"].to_pylist(), batch["image"].to_pylist(), strict=True)
        image_keys[start : start + len(batch)] = _hash_texts(f"{sha256}{name}" for sha256, name in identities)
        tags = _encode_tags(batch["tags"])
        writer.add_item(tags, len(tags.keys))
    writer.flush()
    write_flat_arrays(directory / _IMAGE_KEYS_FILE, {_IMAGE_KEYS_ARRAY: image_keys})


def _encode_tags(tags: pa.Array | pa.ChunkedArray) -> KeyedRows:
    lists = tags.combine_chunks() if isinstance(tags, pa.ChunkedArray) else tags
    flat = lists.flatten()
    terms = flat.field("term").dictionary_encode()
    return KeyedRows(
        _hash_texts(terms.dictionary.to_pylist())[terms.indices.to_numpy()],
        flat.field("score").to_numpy(),
        np.append(0, np.cumsum(lists.value_lengths().fill_null(0).to_numpy(), dtype=np.int64)),
    )


def _hash_texts(texts: Iterable[str]) -> NDArray[np.int64]:
    digests = (hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest() for text in texts)
    return np.frombuffer(b"".join(digests), dtype="<i8")
