"""The `Exporter` protocol, and the `Selection` of rows that an exporter writes."""

import marshal
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain
from typing import IO, Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from upath import UPath

from gpulinks.errors import InputError, Skip, UnusableError
from gpulinks.exports.jpeg import convert_to_jpeg
from gpulinks.io.locator import Locator
from gpulinks.log import ProgressBar
from gpulinks.results import Results
from gpulinks.results.filters import Filters
from gpulinks.storage import get_base_name
from gpulinks.threads import map_in_order

Result = TypeVar("Result")
Row = dict[str, Any]
Destination = UPath | IO[bytes]

# This many read failures without one success mean that the input is gone, so the export stops early.
_MAX_INITIAL_READ_FAILURES = 100
_MAX_CHUNK_ROWS = 64
_MAX_CHUNK_PIXELS = 16_000_000


@dataclass(frozen=True)
class ExportOptions:
    """The validated options of `export`."""

    filters: Filters
    shard_size: int
    """Images per file, for an exporter that writes shards."""
    image_directory: UPath | None
    """Always None for an exporter without `supports_image_directory`."""
    resize: int | None
    """The maximum length of an exported image's shorter side."""
    shuffle_seed: int | None
    """None keeps the row order, as always for an exporter without `supports_shuffle`."""


@dataclass
class ExportSummary:
    path: UPath | None
    """The file or directory written; None for a stream."""
    images: int = 0
    """Count of exported rows."""
    left_out: Counter[str] = field(default_factory=Counter)
    """Count of omitted rows by reason: that of a filter, `no-paragraph`, or the `Reason` of a read failure."""
    unreadable: list[Skip] = field(default_factory=list)


class Selection:
    """The rows of `results` that pass `options.filters`. Omitted rows are counted in `summary`."""

    def __init__(self, results: Results, options: ExportOptions, summary: ExportSummary, progress: ProgressBar) -> None:
        self.results, self.options, self.summary, self._progress = results, options, summary, progress
        self._originals, self._has_read_image = results.create_original_reader(), False
        selection = options.filters.select_rows(results.images)
        self._mask = selection.mask
        summary.left_out += selection.left_out
        progress.reset("exporting", int(self._mask.sum()))

    @property
    def part_indexes(self) -> range:
        return range(len(self.results.images.parts))

    def get_part_mask(self, part_index: int) -> NDArray[np.bool_]:
        """Return whether each row of one part of `images/` is selected."""
        return self._mask[slice(*self.results.images.starts[part_index : part_index + 2])]

    def read_rows(self, part_index: int) -> list[Row]:
        """Return the selected rows of one part of `images/`, and advance the progress bar."""
        mask = self.get_part_mask(part_index)
        if not mask.any():
            return []
        table = self.results.images.read_part(part_index)
        self._progress.update(int(mask.sum()))
        return (table if mask.all() else table.filter(mask)).to_pylist()

    def iter_rows(self) -> Iterator[Row]:
        """Yield all selected rows, in row order or shuffled by `options.shuffle_seed`. One part is held in memory."""
        rows = (row for part_index in self.part_indexes for row in self.read_rows(part_index))
        return rows if self.options.shuffle_seed is None else self._shuffle_rows(rows, self.options.shuffle_seed)

    def _shuffle_rows(self, rows: Iterator[Row], seed: int) -> Iterator[Row]:
        """Permute all `rows` through a temporary file, with 16 bytes of memory per row."""
        with tempfile.TemporaryFile() as file:
            offsets = np.cumsum(np.fromiter(chain([0], (file.write(marshal.dumps(row)) for row in rows)), np.int64))
            self._progress.reset("writing shuffled rows", len(offsets) - 1)
            for index in np.random.default_rng(seed).permutation(len(offsets) - 1):
                file.seek(offsets[index])
                self._progress.update()
                yield marshal.loads(file.read(offsets[index + 1] - offsets[index]))

    def remove_paths(self, row: Row) -> Row:
        """Return `row` without this machine's absolute paths, which must not reach the readers of an export."""
        locator = row["locator"] and Locator.from_string(row["locator"])
        if locator and (path := self._make_relative(locator.path)) != locator.path:
            row = row | {"locator": locator._replace(path=path).to_string("")}
        names = {column: row[column] and self._make_relative(row[column]) for column in ("page", "image")}
        return row | names | {"source": get_base_name(row["source"])}

    def _make_relative(self, name: str) -> str:
        """Make a local absolute path relative to the input that contains it, or else reduce it to its base name."""
        if not name.startswith(("/", "file:")):
            return name
        path = name.removeprefix("file://")
        roots = (f"{root}/" for root in self.results.manifest.inputs)
        return next((path.removeprefix(root) for root in roots if path.startswith(root)), get_base_name(path))

    def read_jpeg(self, row: Row) -> bytes:
        """Return the image of `row` as a JPEG, scaled by `options.resize`. Thread-safe. Raises `UnusableError`."""
        with self._originals.open_image(row) as original:
            return convert_to_jpeg(original, self.options.resize)

    def map_images(self, function: Callable[[Row], Result], rows: Iterable[Row]) -> Iterator[tuple[Row, Result]]:
        """Yield (row, `function(row)`) in order, computed with one thread per core.

        A row for which `function` raises `UnusableError`, as `read_jpeg` may, is omitted and recorded in `summary`.
        """
        from joblib import cpu_count

        def process_chunk(chunk: list[Row]) -> list[tuple[Row, Result | UnusableError]]:
            results: list[tuple[Row, Result | UnusableError]] = []
            for row in chunk:
                try:
                    results.append((row, function(row)))
                except UnusableError as error:
                    results.append((row, error))
            return results

        executor = ThreadPoolExecutor(thread_count := cpu_count(), "gpulinks-export")
        try:
            for chunk in map_in_order(executor, process_chunk, _iter_chunks(rows), 2 * thread_count):
                for row, result in chunk:
                    if isinstance(result, UnusableError):
                        self._record_failure(row, result)
                    else:
                        self._has_read_image = True
                        yield row, result
        finally:
            executor.shutdown(cancel_futures=True)

    def check_input_available(self) -> None:
        """Raise `InputError` if an image was unreadable and none was read. Call it before committing the output."""
        if self.summary.unreadable and not self._has_read_image:
            raise InputError(
                f"the run's input has moved or changed: {self.summary.unreadable[0].detail}. "
                "If it has moved, give its new path with --input"
            )

    def _record_failure(self, row: Row, error: UnusableError) -> None:
        self.summary.left_out[error.reason.value] += 1
        self.summary.unreadable.append(Skip(row["source"], row["page"], row["image"], error.reason, error.detail))
        if len(self.summary.unreadable) >= _MAX_INITIAL_READ_FAILURES:
            self.check_input_available()


def _iter_chunks(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Group `rows` into tasks. Large images get smaller groups, which bounds the memory of the pending results."""
    chunk, pixel_count = [], 0
    for row in rows:
        chunk.append(row)
        pixel_count += row["width"] * row["height"]
        if len(chunk) == _MAX_CHUNK_ROWS or pixel_count >= _MAX_CHUNK_PIXELS:
            yield chunk
            chunk, pixel_count = [], 0
    yield chunk


class Exporter(Protocol):
    """One export format, listed in `registry.EXPORTERS` and instantiated without arguments.

    Subclass the protocol to inherit the defaults of the flags.
    """

    name: str
    """The key in `registry.EXPORTERS`."""
    default_destination: str
    """The file or directory name in `OUT/export/` that is used if no destination is given."""
    writes_directory: bool = False
    """Whether the destination is a directory. If True, `write_rows` never receives a stream."""
    supports_image_directory: bool = False
    """Whether the format accepts the `images` option, which it reads from `selection.options.image_directory`."""
    embeds_images: bool = False
    """Whether the output contains pixels, so that the format accepts the `resize` option without `images`."""
    supports_shuffle: bool = False
    """Whether the format accepts the `shuffle` option, which `selection.iter_rows` applies."""

    def write_rows(self, selection: Selection, destination: Destination) -> ExportSummary:
        """Write `selection` to `destination`, count the rows in `selection.summary.images`, and return that summary.

        A path may hold an earlier export, which must stay whole until its replacement is complete.
        A stream is binary and must stay open.
        """
        ...
