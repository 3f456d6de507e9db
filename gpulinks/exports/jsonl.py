"""The `jsonl` format, and the JSON Lines encoding that the other exporters share."""

import gzip
import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import IO, cast

from upath import UPath

from gpulinks.exports.base import Destination, Exporter, ExportSummary, Row, Selection
from gpulinks.storage import open_atomic_writer


class JsonlExporter(Exporter):
    """One line per row of `images/`, with all columns."""

    name = "jsonl"
    default_destination = "images.jsonl"

    def write_rows(self, selection: Selection, destination: Destination) -> ExportSummary:
        write_json_lines(_iter_counted_rows(selection), destination)
        return selection.summary


def _iter_counted_rows(selection: Selection) -> Iterator[Row]:
    for row in selection.iter_rows():
        selection.summary.images += 1
        yield selection.remove_paths(row)


def write_json_lines(values: Iterable[Row], destination: Destination) -> None:
    """Write one line per value. A path is written atomically, and gzip-compressed if its suffix is `.gz`."""
    with ExitStack() as stack:
        stream = stack.enter_context(open_atomic_writer(destination)) if isinstance(destination, UPath) else destination
        if isinstance(destination, UPath) and destination.suffix == ".gz":
            stream = cast(IO[bytes], stack.enter_context(gzip.GzipFile("", "wb", 6, stream, mtime=0)))
        for value in values:
            stream.write(encode_json_line(value))


def encode_json_line(value: Row) -> bytes:
    """Encode `value` as ASCII, so that page text cannot inject a line separator or a terminal control sequence."""
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"
