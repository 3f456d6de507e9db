"""Stream the rows of a CSV, JSON Lines or Parquet file. The content determines the format.

CSV may be as spreadsheets export it: with any delimiter, title lines before the header, and empty rows.
"""

import csv
import io
import json
import re
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from gpulinks.errors import InputError, Reason, UnusableError
from gpulinks.io.files import MAX_BYTES, check_size, detect_text_encoding, get_absolute_path, open_decompressed
from gpulinks.io.read_errors import translate_read_errors
from gpulinks.storage import Location

SCHEMA_SAMPLE_ROW_COUNT = 100
"""The number of rows from which a table's columns are inferred."""
_ENCODING_SAMPLE_BYTES = 1 << 20
_PARQUET_BATCH_BYTES = 32 << 20
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_IMAGE_PATH = re.compile(r"\.(?:jpe?g|jfif|png|gif|webp|avif|bmp|tiff?|svg|heic)\s*$", re.IGNORECASE)
_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 30
_MAX_CELL_LINES = 1000
"""A quotation mark that is not closed within this many lines is treated as a literal character."""


class Row(dict[str, Any]):
    """Cells by column name. An empty cell is None."""

    line: int = 0
    """The 1-based line number, or row number in a Parquet file."""


@dataclass(frozen=True, slots=True)
class InvalidRow:
    line: int
    cause: str


def read_rows(path: Location, columns: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Row]:
    """Yield the `columns` and `optional` columns of each nonempty row, ignoring header case. Raises `InputError`."""
    names = {normalize_column_name(name): name for name in (*columns, *optional)}
    required = {normalize_column_name(name) for name in columns}
    try:
        rows = iter_table_rows(get_absolute_path(path), required.issubset, set(names))
        head = list(islice(rows, SCHEMA_SAMPLE_ROW_COUNT))
        # JSON omits empty cells, so a single row may lack some columns.
        valid_rows = [row for row in head if isinstance(row, Row)]
        if valid_rows and (missing := required.difference(*valid_rows)):
            missing_names = ", ".join(sorted(missing))
            raise InputError(f"{path} has no column {missing_names}; it has {format_columns(valid_rows[0])}")
        for row in chain(head, rows):
            if isinstance(row, InvalidRow):
                raise InputError(f"{path}, line {row.line}: {row.cause}")
            yield _create_row({name: row.get(key) for key, name in names.items()}, row.line)
    except UnusableError as error:
        raise InputError(f"{path}: {error.detail}") from error


def format_columns(row: Row) -> str:
    return ", ".join(repr(name[:40]) for name in list(row)[:12]) or "none"


def iter_table_rows(
    path: str, is_header: Callable[[set[str]], bool], columns: set[str] | None
) -> Generator[Row | InvalidRow, None, None]:
    """Yield rows with normalized column names. Only cells in `columns`, by default all, are certain to be read.

    `is_header` identifies a CSV file's header by its column names. Raises `UnusableError` if reading cannot continue.
    """
    with translate_read_errors(), open_decompressed(path) as stream:
        magic = stream.read(4)
        stream.seek(0)
        if magic == b"PAR1":
            yield from _iter_parquet_rows(stream, columns)
            return
        lines = _iter_lines(stream)
        head = [next(lines, "")]
        while head[-1].isspace() and len(head) < SCHEMA_SAMPLE_ROW_COUNT:
            head.append(next(lines, ""))
        if re.match(r"\s*\[\s*(\{|$)", head[-1]):
            raise UnusableError(Reason.UNSUPPORTED, "it is a JSON array: write one object a line (JSON Lines)")
        if head[-1].lstrip().startswith("{") or path.lower().endswith((".jsonl", ".ndjson")):
            yield from _iter_json_rows(chain(head, lines))
            return
        rows = iter_csv_rows(chain(head, lines), lambda cells: is_header(set(map(normalize_column_name, cells))))
        first_row = next(rows, (0, []))
        header = [normalize_column_name(cell) for cell in first_row[1]]
        if not is_header(set(header)) and any(map(is_image_path, header)):  # The table has no header.
            header, rows = [f"column_{index}" for index in range(1, len(header) + 1)], chain([first_row], rows)
        if duplicates := sorted(name for name in columns or () if header.count(name) > 1):
            raise UnusableError(Reason.UNREADABLE, f"two columns are named {duplicates[0]}")
        for line_number, cells in rows:
            yield _create_csv_row(header, cells, line_number)


def is_image_path(cell: str) -> bool:
    return bool(_IMAGE_PATH.search(cell[-20:]))


def normalize_column_name(header: str) -> str:
    return header.strip().lower().replace(" ", "_")


def _create_row(cells: dict[str, Any], line_number: int) -> Row:
    row = Row(cells)
    row.line = line_number
    return row


def _create_csv_row(header: list[str], cells: list[str], line_number: int) -> Row | InvalidRow:
    cells = [cell.strip() for cell in cells]
    if any(cells[len(header) :]):
        return InvalidRow(
            line_number, f"{len(cells)} cells under {len(header)} headers: put text that holds a separator in quotes"
        )
    if any(map(_UNDECODED_BYTE.search, cells)):
        return InvalidRow(line_number, "it is not in the encoding of the lines before it: save the file as UTF-8")
    values = {name: cell or None for name, cell in zip(header, cells, strict=False)}
    return _create_row(dict.fromkeys(header) | values, line_number)


def _iter_lines(stream: IO[bytes]) -> Iterator[str]:
    sample = b""
    with suppress(EOFError):  # A truncation raises again below, after the rows that precede it.
        while len(sample) < _ENCODING_SAMPLE_BYTES and (chunk := stream.read(1 << 12)):
            sample += chunk
    stream.seek(0)
    if len(sample) >= _ENCODING_SAMPLE_BYTES:
        sample = sample.rstrip(bytes(range(128, 256)))  # A partial multibyte character would fail UTF-8 detection.
    if sample.startswith((b"\xd0\xcf\x11\xe0", b"<?xml")):
        raise UnusableError(Reason.UNSUPPORTED, "it is a workbook or XML: save it as CSV")
    text = io.TextIOWrapper(stream, detect_text_encoding(sample), "surrogateescape", newline="")
    try:
        while line := text.readline(MAX_BYTES + 1):
            check_size(len(line))
            yield line.removeprefix("\ufeff")
    except UnicodeError as error:
        raise UnusableError(Reason.UNREADABLE, f"it is not text: {error}") from error


def _iter_json_rows(lines: Iterator[str]) -> Iterator[Row | InvalidRow]:
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            cells = json.loads(line)
        except (ValueError, RecursionError) as error:
            yield InvalidRow(line_number, f"not a JSON object on one line: {getattr(error, 'msg', error)}")
            continue
        if isinstance(cells, dict):
            values = {normalize_column_name(name): None if cell == "" else cell for name, cell in cells.items()}
            yield _create_row(values, line_number)
        else:
            yield InvalidRow(line_number, "not a JSON object")


def _iter_parquet_rows(stream: IO[bytes], columns: set[str] | None) -> Iterator[Row]:
    try:
        # Unlike `open_parquet_file`, this streams within a row group, which can take gigabytes with embedded images.
        file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        names = {name: normalize_column_name(name) for name in file.schema_arrow.names}
        empty = dict.fromkeys(names.values())
        selected = [name for name in names if columns is None or names[name] in columns]
        batches = (
            batch
            for index in range(file.num_row_groups)
            for batch in file.iter_batches(_get_batch_size(file, index), [index], selected, use_threads=False)
        )
        for row_number, cells in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
            yield _create_row(empty | {names[name]: cell for name, cell in cells.items() if cell != ""}, row_number)
    except pa.ArrowMemoryError:
        raise
    except (pa.ArrowException, UnicodeError, OverflowError) as error:
        raise UnusableError(Reason.UNREADABLE, f"a damaged or cut Parquet file: {error}") from error


def _get_batch_size(file: pq.ParquetFile, row_group_index: int) -> int:
    """Arrow cannot return a batch with more than 2 GiB in one column of structs."""
    row_group = file.metadata.row_group(row_group_index)
    row_count = _PARQUET_BATCH_BYTES * row_group.num_rows // max(row_group.total_byte_size, 1)
    # The mean size understates dictionary-encoded and uneven cells, so bytes get a limit that holds for any rows.
    columns = (file.schema.column(index) for index in range(len(file.schema)))
    has_bytes = any(column.physical_type == "BYTE_ARRAY" and column.logical_type.type == "NONE" for column in columns)
    return min(max(row_count, 1), (1 << 31) // MAX_BYTES - 1 if has_bytes else 256)


def iter_csv_rows(lines: Iterator[str], is_header: Callable[[list[str]], bool]) -> Iterator[tuple[int, list[str]]]:
    """Yield (line number, cells) for the header, then for each nonempty row. The header determines the delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    head = list(islice(lines, _MAX_TITLE_LINES))
    header_candidates = (
        (line_index, delimiter)
        for line_index, line in enumerate(head)
        for delimiter in _DELIMITERS
        if is_header(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
    )
    start, delimiter = next(header_candidates, (0, max(_DELIMITERS, key="".join(head[:1]).count)))
    header = None
    for line_number, cells in _parse_csv_lines(chain(head[start:], lines), delimiter, start + 1):
        if any(map(str.strip, cells)) and cells != header:
            header = header or cells
            yield line_number, cells


def _parse_csv_lines(lines: Iterator[str], delimiter: str, line_number: int) -> Iterator[tuple[int, list[str]]]:
    """A line with unbalanced quotation marks is kept verbatim, and does not consume the following rows."""
    pushed_back: deque[str] = deque()
    consumed: list[str] = []

    def read_line() -> str | None:
        line = None if len(consumed) >= _MAX_CELL_LINES else pushed_back.popleft() if pushed_back else next(lines, None)
        consumed.extend([line] if line else [])
        return line

    while True:
        try:
            cells = next(
                csv.reader(iter(read_line, None), delimiter=delimiter, skipinitialspace=True, strict=True), None
            )
        except csv.Error:
            pushed_back.extendleft(reversed(consumed[1:]))
            del consumed[1:]
            cells = _parse_malformed_line(consumed[0], delimiter)
        if cells is None:
            return
        yield line_number, cells
        line_number += len(consumed)
        consumed.clear()


def _parse_malformed_line(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    only_spaces_after_quotes = len(cells) > 1 and all(f'"{cell.strip()}"' in line or cell in line for cell in cells)
    return cells if only_spaces_after_quotes and line.count('"') % 2 == 0 else line.split(delimiter)
