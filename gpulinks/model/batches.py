"""Batches of loaded pages as flat arrays, and the result tables built from them. Workers use it, so no torch."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpulinks.errors import Skip
from gpulinks.io.files import escape_surrogates
from gpulinks.io.image_decode import IMAGE_SIZE
from gpulinks.linking.inputs import LinkInputs, build_link_inputs, extract_paragraph_terms
from gpulinks.pages.page import LoadedPage
from gpulinks.schemas import CANDIDATES, IMAGES, PAGES, SKIPPED, add_missing_columns
from gpulinks.settings import Settings
from gpulinks.tagging.inputs import PackedImageTerms, TagInputTask
from gpulinks.tagging.terms import extract_image_terms
from gpulinks.text.analyzer import Analyzer, Terms

if TYPE_CHECKING:
    from gpulinks.linking.assignment import Links

Pixels = NDArray[np.uint8]
IMAGE_SHAPE = (3, IMAGE_SIZE, IMAGE_SIZE)
# Bounds the memory of a batch whose pages have few images but long texts or large files.
_MAX_BATCH_BYTES = 64 << 20
_MODEL_INDEPENDENT_COLUMNS = ("source", "page", "image", "sha256", "width", "height", "alt", "caption", "locator")


@dataclass(slots=True)
class Batch:
    """Complete pages with N images, of which U are unique. A repeated image, such as a logo, is processed once."""

    images: pa.Table
    """N rows with the columns of `images/` that do not depend on the model."""
    pages: pa.Table
    paragraph_offsets: NDArray[np.int64]
    """[N]: the index of the first paragraph of each image's page, among all the paragraphs of `pages`."""
    terms: Terms
    """The terms of all those paragraphs, for the search index."""
    link_inputs: LinkInputs
    image_terms: PackedImageTerms
    unique_rows: NDArray[np.int64]
    """[U]: the first row of each unique image."""
    unique_image_index: NDArray[np.int64]
    """[N]: each row's index in `unique_rows`."""
    encoded: list[bytes | None]
    """[U]: the encoded file, where a later step decodes it."""
    needs_decoding: NDArray[np.bool_]
    """[U]: whether the image is still to be decoded on the device."""
    pixels: Pixels | None
    """uint8 [U, 3, 160, 160]. None after `release_pixels`."""
    crops: Pixels | None = None
    """uint8 [U, 3, S, S]: the input of `vision.clip`."""

    def __len__(self) -> int:
        return len(self.images)

    def release_pixels(self) -> None:
        self.pixels, self.crops, self.encoded = None, None, []


@dataclass(frozen=True, slots=True)
class ExtractedBatch:
    linked_rows: pa.Table
    """Rows of `images/`, without the columns `cluster` and `tags`."""
    tag_input_task: TagInputTask


def estimate_page_bytes(page: LoadedPage) -> int:
    """Return the total length of the paragraphs and the encoded images of `page`."""
    return sum(map(len, page.page.paragraphs)) + sum(len(image.encoded or b"") for image in page.images)


def group_pages(pages: Iterable[LoadedPage], max_images: int) -> Iterator[list[LoadedPage]]:
    """Yield groups of consecutive pages with at most `max_images` images. A page with more is a group by itself."""
    group: list[LoadedPage] = []
    image_count = byte_count = 0
    for page in pages:
        if group and (image_count + len(page.images) > max_images or byte_count > _MAX_BATCH_BYTES):
            yield group
            group, image_count, byte_count = [], 0, 0
        group.append(page)
        image_count += len(page.images)
        byte_count += estimate_page_bytes(page)
    if group:
        yield group


def prepare_batch(pages: Sequence[LoadedPage], analyzer: Analyzer, settings: Settings) -> Batch:
    """Analyze the texts of `pages` and copy their unique images into one array."""
    images = [image for page in pages for image in page.images]
    indexes: dict[tuple[str, int, int], int] = {}
    unique_image_index = np.array(
        [indexes.setdefault((image.sha256, image.width, image.height), len(indexes)) for image in images], np.int64
    )
    unique_rows = np.unique(unique_image_index, return_index=True)[1]
    unique_images = [images[row] for row in unique_rows]
    pixels = np.empty((len(unique_images), *IMAGE_SHAPE), np.uint8)
    for index, image in enumerate(unique_images):
        if image.pixels is not None:
            pixels[index] = image.pixels
    crops = [image.crop for image in unique_images if image.crop is not None]
    page_offsets = np.cumsum([0, *(len(page.page.paragraphs) for page in pages[:-1])])
    terms = extract_paragraph_terms(pages, analyzer)
    return Batch(
        images=build_image_table(pages),
        pages=build_page_table(pages),
        paragraph_offsets=np.repeat(page_offsets, [len(page.images) for page in pages]),
        terms=terms,
        link_inputs=build_link_inputs(pages, terms, analyzer),
        image_terms=PackedImageTerms.from_terms(extract_image_terms(pages, analyzer, settings)),
        unique_rows=unique_rows,
        unique_image_index=unique_image_index,
        encoded=[image.encoded for image in unique_images],
        needs_decoding=np.array([image.pixels is None for image in unique_images], bool),
        pixels=pixels,
        crops=np.stack(crops) if crops else None,
    )


def build_image_table(pages: Sequence[LoadedPage]) -> pa.Table:
    """Return the columns of `images/` that do not depend on the model."""
    rows = (
        (
            *(page.source, page.name, i.name, i.sha256, i.width, i.height, i.markup.alt, i.markup.caption, i.locator),
            i.markup.position if _has_page_row(page) else None,
            page.page.language,
        )
        for page in pages
        for i in page.images
    )
    return _build_table(rows, pa.schema(map(IMAGES.field, (*_MODEL_INDEPENDENT_COLUMNS, "position", "language"))))


def build_page_table(pages: Sequence[LoadedPage]) -> pa.Table:
    """Return the rows of `pages/`."""
    rows = (
        (page.source, page.name, page.page.title, page.page.language, page.page.paragraphs, len(page.images))
        for page in filter(_has_page_row, pages)
    )
    return _build_table(rows, PAGES)


def _has_page_row(page: LoadedPage) -> bool:
    """False for the placeholder page of a standalone (image, text) pair."""
    return page.name is not None or bool(page.page.paragraphs)


def build_skip_table(skips: Iterable[Skip]) -> pa.Table:
    """Return the rows of `skipped/`. File names that are not valid UTF-8 are escaped."""
    rows = ((skip.source, skip.page, skip.image, skip.reason.value, skip.detail) for skip in skips)
    return _build_table((tuple(text and escape_surrogates(text) for text in row) for row in rows), SKIPPED)


def append_link_columns(
    images: pa.Table, pages: pa.Table, paragraph_offsets: NDArray[np.int64], links: "Links"
) -> pa.Table:
    """Append `paragraph`, `paragraph_index`, `link_score` and `candidates` to `images`. See `Batch` for the inputs."""
    paragraphs = pages["paragraphs"].combine_chunks().flatten()
    is_unlinked = links.paragraph_index < 0
    is_candidate = links.candidate_indexes >= 0
    candidates = pa.StructArray.from_arrays(
        [
            pa.array(links.candidate_indexes[is_candidate], pa.int32()),
            paragraphs.take((paragraph_offsets[:, None] + links.candidate_indexes)[is_candidate]),
            pa.array(links.candidate_scores[is_candidate].astype(np.float32)),
        ],
        fields=list(CANDIDATES.value_type),
    )
    columns = {
        "paragraph": paragraphs.take(pa.array(paragraph_offsets + links.paragraph_index, mask=is_unlinked)),
        "paragraph_index": pa.array(links.paragraph_index, pa.int32(), mask=is_unlinked),
        "link_score": pa.array(links.score.astype(np.float32)),
        "candidates": pa.ListArray.from_arrays(np.append(0, is_candidate.sum(1).cumsum()), candidates, CANDIDATES),
    }
    return pa.table(dict(zip(images.column_names, images.columns, strict=True)) | columns)


def append_tag_columns(
    linked_rows: pa.Table, clusters: NDArray[np.int64], tags: pa.Array, groups: NDArray[np.int64] | None = None
) -> pa.Table:
    """Append `cluster`, `tags` and `duplicate_group` (null without `groups`), which completes the rows of `images/`."""
    table = linked_rows.append_column("cluster", pa.array(clusters, pa.int64())).append_column("tags", tags)
    table = table.append_column("duplicate_group", pa.nulls(len(table)) if groups is None else pa.array(groups))
    return add_missing_columns(table, IMAGES).cast(IMAGES)


def _build_table(rows: Iterable[tuple[object, ...]], schema: pa.Schema) -> pa.Table:
    columns = list(zip(*rows, strict=True))
    return pa.table(dict(zip(schema.names, columns, strict=True)), schema) if columns else schema.empty_table()
