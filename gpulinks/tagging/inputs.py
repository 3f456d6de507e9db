"""Tag inputs: one Arrow row per image with everything that clustering and tagging read. Must not import torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpulinks.schemas import PREVIEW_SIZE
from gpulinks.settings import Settings
from gpulinks.tagging.terms import ImageTerms, TextTerms, analyze_texts, make_linked_text
from gpulinks.text.analyzer import Analyzer

DIMENSIONS = 128
GRAY_THUMBNAIL_LENGTH = 100
THUMBNAIL_LENGTH = GRAY_THUMBNAIL_LENGTH + 50

TAG_INPUT_SCHEMA = pa.schema(
    {
        "file": pa.int64(),
        "page": pa.int64(),
        "site": pa.int64(),
        "vector": pa.binary(DIMENSIONS * 2),
        "thumbnail": pa.binary(THUMBNAIL_LENGTH),
        "preview": pa.binary(PREVIEW_SIZE**2),
        "size": pa.binary(8),
        "kinds": pa.list_(pa.int8()),
        "weights": pa.list_(pa.float32()),
        "terms": pa.list_(pa.list_(pa.list_(pa.dictionary(pa.int32(), pa.string())))),
    }
)
"""The column names are stored keys. `file`, `page` and `site` are hashes. `kinds`, `weights` and `terms` have one entry
per text of the image, and a text's terms are grouped by sentence."""
_IMAGE_SCHEMA = pa.schema(
    dict.fromkeys(["file", "page", "site"], pa.int64()) | dict.fromkeys(["language", "second_language"], pa.string())
)
_TEXT_SCHEMA = pa.schema(
    {"image": pa.int64(), "kinds": pa.int8(), "weights": pa.float32(), "terms": pa.list_(pa.list_(pa.string()))}
)


@dataclass(frozen=True, slots=True)
class Previews:
    """The data by which candidate duplicates are verified."""

    pixels: NDArray[np.uint8]
    """[N, PREVIEW_SIZE**2]"""
    sizes: NDArray[np.int32]
    """[N, 2]: the width and height of the image."""

    @classmethod
    def from_table(cls, table: pa.Table) -> "Previews":
        return cls(_to_byte_matrix(table["preview"]), _to_byte_matrix(table["size"]).view(np.int32))

    def __getitem__(self, rows: NDArray[np.int64]) -> "Previews":
        return Previews(self.pixels[rows], self.sizes[rows])


@dataclass(frozen=True, slots=True)
class Descriptors:
    vectors: NDArray[np.float16]
    """[N, DIMENSIONS], L2-normalized."""
    thumbnails: NDArray[np.uint8]
    """[N, THUMBNAIL_LENGTH]: 10 x 10 gray levels, then 5 x 5 x 2 chroma values, to find candidate duplicates."""
    previews: Previews | None = None
    """Required by `to_columns`. `from_table` omits them, because they are large."""

    @classmethod
    def from_table(cls, table: pa.Table) -> "Descriptors":
        return cls(_to_byte_matrix(table["vector"]).view(np.float16), _to_byte_matrix(table["thumbnail"]))

    def __getitem__(self, rows: NDArray[np.int64]) -> "Descriptors":
        return Descriptors(
            self.vectors[rows], self.thumbnails[rows], None if self.previews is None else self.previews[rows]
        )

    def to_columns(self) -> dict[str, pa.Array]:
        assert self.previews is not None
        arrays: dict[str, np.ndarray] = {
            "vector": self.vectors,
            "thumbnail": self.thumbnails,
            "preview": self.previews.pixels,
            "size": self.previews.sizes,
        }
        return {name: _to_binary_column(array) for name, array in arrays.items()}


def find_textless_rows(table: pa.Table) -> NDArray[np.bool_]:
    """Return [N]: whether each row of the tag inputs `table` has no term in any of its texts."""
    lists, offsets = table["terms"].combine_chunks(), np.arange(len(table) + 1)
    while pa.types.is_list(lists.type):
        lists, offsets = lists.values, lists.offsets.to_numpy()[offsets]
    return np.diff(offsets) == 0


@dataclass(frozen=True, slots=True)
class PackedImageTerms:
    """`ImageTerms` as Arrow tables, which are cheap to send between processes."""

    images: pa.Table
    texts: pa.Table

    @classmethod
    def from_terms(cls, terms: ImageTerms) -> "PackedImageTerms":
        columns = [terms.file_hashes, terms.page_hashes, terms.site_hashes, terms.languages, terms.second_languages]
        return cls(pa.table(columns, schema=_IMAGE_SCHEMA), _build_text_table(terms.texts))


def build_tag_inputs(
    image_terms: PackedImageTerms, links: pa.Table, descriptors: Descriptors, analyzer: Analyzer, settings: Settings
) -> pa.Table:
    """Return a batch's rows in `TAG_INPUT_SCHEMA`. `links` has the columns `paragraph` (nullable) and `link_score`."""
    images, texts = image_terms.images, image_terms.texts
    if settings.tagging.text == "linked":
        columns = links["paragraph"], links["link_score"], images["language"], images["second_language"]
        linked_texts = [
            [] if paragraph is None else [make_linked_text(paragraph, score, (language, second_language))]
            for paragraph, score, language, second_language in zip(
                *(column.to_pylist() for column in columns), strict=True
            )
        ]
        texts = pa.concat_tables([texts, _build_text_table(analyze_texts(linked_texts, analyzer))]).sort_by("image")
    offsets = np.searchsorted(texts["image"].to_numpy(), np.arange(len(images) + 1)).astype(np.int32)
    text_columns = {
        name: pa.ListArray.from_arrays(offsets, texts[name].combine_chunks()) for name in _TEXT_SCHEMA.names[1:]
    }
    hash_columns = {name: images[name] for name in ("file", "page", "site")}
    return pa.table(hash_columns | descriptors.to_columns() | text_columns).cast(TAG_INPUT_SCHEMA)


@dataclass(frozen=True, slots=True)
class TagInputTask:
    """A deferred, picklable call of `build_tag_inputs`. It analyzes text and needs no torch, so a worker can run it."""

    image_terms: PackedImageTerms
    links: pa.Table
    descriptors: Descriptors
    analyzer: Analyzer
    settings: Settings

    def __call__(self) -> pa.Table:
        return build_tag_inputs(self.image_terms, self.links, self.descriptors, self.analyzer, self.settings)

    def replace_paragraphs(self, replacements: Mapping[str, str]) -> "TagInputTask":
        """Return a copy with each linked paragraph replaced. A paragraph that is not in `replacements` becomes null."""
        paragraphs = [replacements.get(text) for text in self.links["paragraph"].to_pylist()]
        return replace(self, links=pa.table({"paragraph": paragraphs, "link_score": self.links["link_score"]}))


def _build_text_table(texts_by_image: Sequence[Sequence[TextTerms]]) -> pa.Table:
    texts = [text for image_texts in texts_by_image for text in image_texts]
    columns = [
        np.repeat(np.arange(len(texts_by_image)), [len(image_texts) for image_texts in texts_by_image]),
        [int(text.kind) for text in texts],
        [text.weight for text in texts],
        [text.sentences for text in texts],
    ]
    return pa.table(columns, schema=_TEXT_SCHEMA)


def _to_binary_column(matrix: np.ndarray) -> pa.Array:
    data_type = pa.binary(matrix.shape[1] * matrix.itemsize)
    return pa.Array.from_buffers(data_type, len(matrix), [None, pa.py_buffer(matrix.tobytes())])


def _to_byte_matrix(column: pa.ChunkedArray) -> NDArray[np.uint8]:
    width = column.type.byte_width
    chunks = [
        np.frombuffer(chunk.buffers()[1], np.uint8, len(chunk) * width, chunk.offset * width)
        for chunk in column.chunks
        if len(chunk)
    ]
    return np.concatenate([np.empty(0, np.uint8), *chunks]).reshape(-1, width)
