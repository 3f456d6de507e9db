"""The `obelics` format: Parquet files of documents whose texts and images alternate in page order."""

import json
from collections.abc import Iterator
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from upath import UPath

from gpulinks.exports.base import Destination, Exporter, ExportSummary, Row, Selection
from gpulinks.exports.shard_directory import get_shard_name, stage_shards
from gpulinks.storage import open_atomic_writer, write_bytes

# Parquet readers ignore a file whose name starts with an underscore.
_MARKER_NAME = "_SUCCESS"
_SCHEMA = pa.schema(
    {
        "images": pa.list_(pa.string()),
        "metadata": pa.string(),
        "general_metadata": pa.string(),
        "texts": pa.list_(pa.string()),
    }
)
_ROW_GROUP_SIZE = 256
_COPIED_COLUMNS = ("caption", "paragraph", "paragraph_index", "link_score", "tags", "duplicate_group", "sha256")
Document = tuple[Row, int]
"""A row of `_SCHEMA`, and its image count."""


class ObelicsExporter(Exporter):
    """One document per page with a selected image, and one per image without a page."""

    name = "obelics"
    default_destination = "obelics"
    writes_directory = True

    def write_rows(self, selection: Selection, destination: Destination) -> ExportSummary:
        assert isinstance(destination, UPath)
        documents = (document for index in selection.part_indexes for document in _iter_documents(selection, index))
        with stage_shards(destination, "parquet", _MARKER_NAME) as directory:
            shard_index, document = 0, next(documents, None)
            # An export without documents still has one file, which holds the schema.
            while document or not shard_index:
                document = _write_shard(
                    directory / get_shard_name(shard_index, "parquet"), document, documents, selection
                )
                shard_index += 1
            write_bytes(directory / _MARKER_NAME, b"")
        return selection.summary


def _write_shard(
    path: UPath, document: Document | None, remaining: Iterator[Document], selection: Selection
) -> Document | None:
    """Write `document` and the following ones, until the file has `shard_size` images. Return the next document."""
    summary, end = selection.summary, selection.summary.images + selection.options.shard_size
    with open_atomic_writer(path) as stream, pq.ParquetWriter(stream, _SCHEMA, compression="zstd") as writer:
        while document and summary.images < end:
            rows: list[Row] = []
            while document and summary.images < end and len(rows) < _ROW_GROUP_SIZE:
                rows.append(document[0])
                summary.images += document[1]
                document = next(remaining, None)
            writer.write_table(pa.Table.from_pylist(rows, _SCHEMA))
    return document


def _iter_documents(selection: Selection, part_index: int) -> Iterator[Document]:
    if not (rows := selection.read_rows(part_index)):
        return
    results = selection.results
    pages = results.pages.read_part(part_index)
    results.pages.require_columns(pages, ["image_count"], "the obelics format")
    image_columns = results.images.read_part(part_index, ["position", "language"])
    results.images.require_columns(image_columns, ["language"], "the obelics format")
    # Names do not identify a page: an archive can contain several captures of one URL.
    page_indexes = -1 - np.arange(len(image_columns))
    has_page = np.asarray(image_columns["position"].is_valid())
    page_indexes[has_page] = np.repeat(np.arange(len(pages)), pages["image_count"].to_numpy())
    pairs = zip(page_indexes[selection.get_part_mask(part_index)].tolist(), rows, strict=True)
    for page_index, page_pairs in groupby(pairs, lambda pair: pair[0]):
        page_rows = [selection.remove_paths(row) for _, row in page_pairs]
        if page_index >= 0:
            title, paragraphs = (pages[name][page_index].as_py() for name in ("title", "paragraphs"))
        else:
            title, paragraphs = None, [text] if (text := page_rows[0]["caption"] or page_rows[0]["alt"]) else []
        yield _build_document(title, paragraphs, page_rows), len(page_rows)


def _build_document(title: str | None, paragraphs: list[str], rows: list[Row]) -> Row:
    """At each index, either the text or the image and its metadata are null. Adjacent paragraphs form one text."""
    url = rows[0]["page"] or rows[0]["image"]
    elements: list[tuple[str | None, str | None, Row | None]] = []
    start = 0
    for row in [*sorted(rows, key=lambda row: row["position"] or 0), None]:
        end = len(paragraphs) if row is None else row["position"] or 0
        if text := "\n\n".join(paragraphs[start:end]):
            elements.append((text, None, None))
        if row is not None:
            elements.append((None, row["image"], _build_metadata(row, url)))
        start = end
    texts, images, metadata = zip(*elements, strict=True)
    general_metadata = json.dumps({"url": url, "title": title, "language": rows[0]["language"]})
    return {"images": images, "metadata": json.dumps(metadata), "general_metadata": general_metadata, "texts": texts}


def _build_metadata(row: Row, url: str) -> Row:
    return {
        "document_url": url,
        "src": row["image"],
        "alt_text": row["alt"],
        "original_width": row["width"],
        "original_height": row["height"],
        **{column: row[column] for column in _COPIED_COLUMNS},
    }
