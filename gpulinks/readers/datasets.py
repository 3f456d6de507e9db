"""Tables of images and captions (image lists), and mmc4 and OBELICS documents."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import islice, zip_longest
from typing import IO, Any

from upath import UPath

from gpulinks.errors import Reason, UnusableError
from gpulinks.io.file_systems import compute_digest
from gpulinks.io.file_types import FileType
from gpulinks.io.files import File, check_expansion, normalize_text
from gpulinks.io.locator import Locator, LocatorType
from gpulinks.io.scan_cache import ScanCache
from gpulinks.io.url_index import EntryType, IndexEntry, compute_name_key, hash_text
from gpulinks.io.urls import canonicalize_url, convert_to_url, decode_data_url, get_base_name, is_data_url, is_web_url
from gpulinks.readers.base import Scan
from gpulinks.readers.documents import get_embedded_name
from gpulinks.readers.images import get_original_size, parse_caption, parse_json_metadata
from gpulinks.readers.record_files import RecordFileReader, RecordWriter
from gpulinks.readers.records import Record, Reference
from gpulinks.readers.table_columns import DEFAULT_COLUMNS, ColumnError, ListColumns, is_list_header, select_columns
from gpulinks.readers.tables import SCHEMA_SAMPLE_ROW_COUNT, InvalidRow, Row, iter_table_rows
from gpulinks.storage import open_atomic_writer

_IMG2DATASET_COLUMNS = ("width", "height", "original_width", "original_height", "exif", "error_message")
_MMC4_COLUMNS, _OBELICS_COLUMNS = {"text_list", "image_info"}, {"images", "texts"}
_OTHER_COLUMNS = {*_IMG2DATASET_COLUMNS, *_MMC4_COLUMNS, *_OBELICS_COLUMNS, "url", "metadata", "general_metadata"}
_SAMPLE_ROW_COUNT = 16
# OBELICS replaces a page's "read more" links with this token.
_PARAGRAPH_BREAK = re.compile(r"\n\s*\n|END_OF_DOCUMENT_TOKEN_TO_BE_REPLACED")


class DatasetReader(RecordFileReader):
    name = "datasets"
    file_type = FileType.TABLE
    extensions = ("csv", "tsv", "jsonl", "ndjson", "parquet")
    locator_type = LocatorType.ROWS

    def scan_file(self, file: File, cache: ScanCache) -> Scan:
        scan = Scan()
        try:
            columns = _select_columns(file, cache)
            names = {*columns.image, *columns.text, *_OTHER_COLUMNS}
            rows = iter_table_rows(file.path, lambda header: is_list_header(header, cache.columns), names)
            _write_records(rows, columns, file, cache, scan)
        except ColumnError as error:
            scan.rejection = str(error)
        except UnusableError as error:
            scan.add_error(error)
        return scan

    def get_data_path(self, locator: Locator, cache: ScanCache) -> str:
        return cache.get_copy_path(locator.path) if locator.in_copy else cache.get_records_path(locator.path)


def _select_columns(file: File, cache: ScanCache) -> ListColumns:
    """Raises `ColumnError` unless the table is an image list or has documents."""
    rows: list[Row] = []
    cause = ""
    with closing(iter_table_rows(file.path, lambda header: is_list_header(header, cache.columns), None)) as all_rows:
        try:
            for row in islice(all_rows, SCHEMA_SAMPLE_ROW_COUNT):
                if isinstance(row, InvalidRow):
                    cause = cause or f"line {row.line}: {row.cause}"
                    continue
                if row.keys() >= _MMC4_COLUMNS or row.keys() >= _OBELICS_COLUMNS:
                    return DEFAULT_COLUMNS
                rows.append(row)
                if len(rows) >= _SAMPLE_ROW_COUNT and is_list_header(set(row), cache.columns):
                    break
        except UnusableError:
            if not rows:  # Otherwise the second pass reports it, after the rows that precede it.
                raise
    if not rows:
        raise ColumnError(cause or "it has no rows")
    return select_columns(rows, cache.columns)


class _ImageWriter:
    """Appends the images that a table embeds to the cache, as bytes. The file is created for the first image."""

    def __init__(self, stack: ExitStack, path: str, columns: tuple[str, ...]) -> None:
        self._stack, self._path, self._columns = stack, path, columns
        self._stream: IO[bytes] | None = None
        self.size = 0

    def create_reference(self, cell: Any) -> Reference:
        """`cell` is a path, a URL, bytes, or the {"bytes", "path"} struct of Hugging Face datasets."""
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        if not isinstance(cell, bytes):
            url = convert_to_url(cell.strip())
            try:
                cell = decode_data_url(url) if is_data_url(url) else None
            except UnusableError:  # Reported when the image is read.
                cell = None
            if cell is None:
                return Reference([url])
        self._stream = self._stream or self._stack.enter_context(open_atomic_writer(UPath(self._path)))
        self._stream.write(cell)
        self.size += len(cell)
        name = get_embedded_name(cell, compute_digest(cell))
        return Reference([name], embedded=(self.size - len(cell), len(cell), self._columns))


def _write_records(
    rows: Iterator[Row | InvalidRow], columns: ListColumns, file: File, cache: ScanCache, scan: Scan
) -> None:
    name_references: set[IndexEntry] = set()
    file_name = file.name.rpartition("/")[2]
    with ExitStack() as stack:
        writer = RecordWriter(
            stack.enter_context(open_atomic_writer(UPath(cache.get_records_path(file.path)))), scan.spans
        )
        images = _ImageWriter(stack, cache.get_copy_path(file.path), cache.columns)
        try:
            for row in rows:
                record = _parse_row(row, columns, file_name, images)
                if isinstance(record, InvalidRow):
                    scan.errors.append((Reason.UNREADABLE, f"line {record.line}: {record.cause}"))
                    continue
                writer.write(record)
                scan.image_count += len(record.references)
                scan.has_documents |= record.page is not None
                name_references.update(_list_name_references(record))
                check_expansion(writer.size + images.size, file.size)
        except UnusableError as error:
            scan.add_error(error)
        writer.end_span()
    scan.index_entries = sorted(name_references)


def _list_name_references(record: Record) -> list[IndexEntry]:
    """Index each URL's file name: a URL resolves by file name only if no other URL ends with that name."""
    urls = (reference.urls[0] for reference in record.references if is_web_url(reference.urls[0]))
    return [
        IndexEntry(compute_name_key(name), hash_text(canonicalize_url(url)), EntryType.NAME_REFERENCE)
        for url in urls
        if (name := get_base_name(url))
    ]


def _parse_row(
    row: Row | InvalidRow, columns: ListColumns, file_name: str, images: _ImageWriter
) -> Record | InvalidRow:
    if isinstance(row, InvalidRow):
        return row
    try:
        if row.keys() >= _MMC4_COLUMNS:
            return _parse_mmc4_row(row, f"{file_name}#{row.line}", images)
        if row.keys() >= _OBELICS_COLUMNS:
            return _parse_obelics_row(row, f"{file_name}#{row.line}", images)
        image, text = (next((row[name] for name in names if row.get(name) is not None), None) for names in columns)
        if image is None:
            failure = _parse_text_cell(row.get("error_message"))
            return InvalidRow(row.line, f"its image was not downloaded: {failure}" if failure else "it names no image")
        reference = images.create_reference(image)
        return Record([reference._replace(caption=_parse_text_cell(text), resized_from=get_original_size(row))])
    except (TypeError, AttributeError, ValueError):
        return InvalidRow(row.line, "a cell holds another type of value than its format asks for")


def _parse_mmc4_row(row: Row, default_page: str, images: _ImageWriter) -> Record:
    """mmc4 does not record image positions. `matched_text_index` is a model's prediction, so it is ignored."""
    parts: list[str | Reference] = [normalize_text(text) for text in _parse_list_cell(row["text_list"])]
    for info in _parse_list_cell(row["image_info"]):
        references = [images.create_reference(info[key]) for key in ("image_name", "raw_url") if info.get(key)]
        if not references:
            raise ValueError
        embedded = next((reference for reference in references if reference.embedded), None)
        parts.append(embedded or Reference([reference.urls[0] for reference in references]))
    return Record(parts, _parse_text_cell(row.get("url")) or default_page, is_segmented=True)


def _parse_obelics_row(row: Row, default_page: str, images: _ImageWriter) -> Record:
    parts: list[str | Reference] = []
    metadata = parse_json_metadata(row.get("metadata"))
    general_metadata = parse_json_metadata(row.get("general_metadata"))
    for image, text, image_metadata in zip_longest(*map(_parse_list_cell, (row["images"], row["texts"], metadata))):
        if image:
            alt = _parse_text_cell((image_metadata or {}).get("alt_text"))
            parts.append(images.create_reference(image)._replace(alt=alt))
        if text:
            parts += filter(None, map(normalize_text, _PARAGRAPH_BREAK.split(text)))
    return Record(parts, _parse_text_cell((general_metadata or {}).get("url") or row.get("url")) or default_page)


def _parse_list_cell(cell: Any) -> list[Any]:
    if not isinstance(cell, list | None):
        raise TypeError
    return cell or []


def _parse_text_cell(cell: Any) -> str | None:
    if isinstance(cell, bytes):
        cell = cell.decode(errors="replace")
    if isinstance(cell, dict) and any(cell.values()) and not parse_caption(cell):
        raise TypeError
    return parse_caption(cell if isinstance(cell, list | dict | None) else str(cell)) or None
