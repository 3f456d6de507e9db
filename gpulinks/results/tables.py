"""Lazy access to the Parquet tables of an output directory, and the records that searches return from them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import ArrayLike, NDArray
from upath import UPath

from gpulinks.errors import InputError
from gpulinks.schemas import add_missing_columns
from gpulinks.storage import list_directory, open_parquet_file


@dataclass(frozen=True, slots=True)
class ImageHit:
    """A result of keyword or similar-image search. All fields except `score` and `row` are columns of `images/`."""

    image: str
    score: float
    """The match between the tags and the query, or the cosine of the descriptors. Comparable only within one query."""
    page: str | None
    source: str
    width: int
    height: int
    alt: str | None
    caption: str | None
    paragraph: str | None
    link_score: float | None
    cluster: int
    tags: list[tuple[str, float]]
    """(term, score) pairs by descending score."""
    row: int
    """Row index in `images/`."""
    duplicate_group: int | None = None


@dataclass(frozen=True, slots=True)
class ParagraphHit:
    """A result of paragraph search."""

    paragraph: str
    score: float
    """The linking measure, in [0, 1]. Unlike `link_score`, it is a similarity, not a probability."""
    page: str | None
    title: str | None
    source: str
    paragraph_index: int
    """Zero-based index of the paragraph on its page."""


class Table:
    """A directory of Parquet parts. Row indexes start at 0 and run through the parts in file name order."""

    def __init__(self, directory: UPath, schema: pa.Schema, row_counts: Mapping[str, int] | None = None) -> None:
        """`row_counts` maps each part's file name to its row count. If None, the parts are listed and counted."""
        self.directory = directory
        self.schema = schema
        self._row_counts = row_counts

    @cached_property
    def parts(self) -> list[UPath]:
        if self._row_counts is None:
            names = list_directory(self.directory)
            return [self.directory / name for name in names if name.endswith(".parquet") and name[0] != "."]
        return [self.directory / name for name in self._row_counts]

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        """[parts + 1]: the first row index of each part, followed by the total row count."""
        if self._row_counts is not None:
            return np.cumsum([0, *self._row_counts.values()])
        return np.cumsum([0, *(len(batch) for batch in self.batches(self.schema.names[:1]))])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __repr__(self) -> str:
        return f"<Table in {self.directory}: {len(self):,} rows of {', '.join(self.schema.names)}>"

    def read_part(self, part_index: int, columns: Sequence[str] | None = None) -> pa.Table:
        schema = self._make_empty_table(columns).schema
        with self._open_part(part_index) as file:
            return add_missing_columns(file.read(schema.names, use_threads=False), schema)

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Yield one Arrow table per part."""
        return (self.read_part(part_index, columns) for part_index in range(len(self.parts)))

    def rows(self, columns: Sequence[str] | None = None) -> Iterator[dict[str, Any]]:
        """Yield one dict per row."""
        for batch in self.batches(columns):
            yield from batch.to_pylist()

    def read(self, columns: Sequence[str] | None = None) -> pa.Table:
        """Read the whole table into memory."""
        return pa.concat_tables(list(self.batches(columns)) or [self._make_empty_table(columns)])

    def take(self, rows: ArrayLike, columns: Sequence[str] | None = None) -> pa.Table:
        """Return `rows`, given as indexes in any order or as a boolean mask. Reads only their row groups."""
        empty = self._make_empty_table(columns)
        unique_rows, inverse = np.unique(self._to_row_indexes(rows), return_inverse=True)
        if not len(unique_rows):
            return empty
        if unique_rows[0] < 0 or unique_rows[-1] >= len(self):
            invalid_row = unique_rows[0 if unique_rows[0] < 0 else -1]
            raise InputError(f"row {invalid_row} is out of range: {self.directory} has {len(self)} rows")
        parts = split_by_range(unique_rows, self.starts)
        return pa.concat_tables(self._take_from_part(*part, empty.schema) for part in parts).take(inverse)

    def require_columns(self, table: pa.Table, names: Iterable[str], operation: str) -> None:
        """Raise `InputError` if one of the columns `names` is null in `table`, as in format 1 rows of this table."""
        for name in names:
            if table[name].null_count:
                raise InputError(
                    f"{operation} needs the column {name}, which format 1 results lack. "
                    f"Add it with: gpulinks run INPUT... -o {self.directory.parent} --overwrite"
                )

    def _to_row_indexes(self, rows: ArrayLike) -> NDArray[np.int64]:
        array = np.atleast_1d(rows)
        if array.dtype == bool and array.shape == (len(self),):
            return np.flatnonzero(array)
        if array.ndim > 1 or (array.size and array.dtype.kind not in "iu"):
            raise InputError(
                f"rows must be integers or a boolean mask of length {len(self)}, got {array.dtype} {[*array.shape]}"
            )
        return array.astype(np.int64)

    def _take_from_part(self, part_index: int, rows: NDArray[np.int64], schema: pa.Schema) -> pa.Table:
        with self._open_part(part_index) as file:
            sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
            groups = split_by_range(rows, np.cumsum([0, *sizes]))
            return pa.concat_tables(
                add_missing_columns(file.read_row_group(group, schema.names, use_threads=False), schema).take(indexes)
                for group, indexes in groups
            )

    def _make_empty_table(self, columns: Sequence[str] | None) -> pa.Table:
        """Validate `columns` and return a table with those columns and no rows."""
        columns = [columns] if isinstance(columns, str) else columns
        if unknown := [name for name in columns or () if name not in self.schema.names]:
            raise InputError(f"{self.directory} has no column {unknown[0]!r}; it has {', '.join(self.schema.names)}")
        return pa.Table.from_batches([], self.schema).select(self.schema.names if columns is None else list(columns))

    @contextmanager
    def _open_part(self, part_index: int) -> Iterator[pq.ParquetFile]:
        part = self.parts[part_index]
        try:
            with part.open("rb") as stream:
                file = open_parquet_file(stream)
                if self._row_counts is not None and file.metadata.num_rows != self._row_counts[part.name]:
                    raise InputError(f"{part} has changed since the results were written or loaded")
                yield file
        except (OSError, pa.ArrowInvalid) as error:
            raise InputError(f"{part} is missing or damaged: {error}") from error


def read_image_hits(images: Table, rows: NDArray[np.intp], scores: NDArray[np.float32]) -> list[ImageHit]:
    columns = [field.name for field in fields(ImageHit) if field.name in images.schema.names]
    hits = []
    for row, score, values in zip(rows, scores, images.take(rows, columns).to_pylist(), strict=True):
        values["tags"] = [(tag["term"], tag["score"]) for tag in values["tags"]]
        hits.append(ImageHit(score=float(score), row=int(row), **values))
    return hits


def split_by_range(rows: NDArray[np.int64], starts: NDArray[np.int64]) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """Yield (i, rows relative to `starts[i]`) for each range `starts[i]:starts[i + 1]` with any of sorted `rows`."""
    boundaries = np.searchsorted(rows, starts)
    for index in np.flatnonzero(boundaries[1:] > boundaries[:-1]).tolist():
        yield index, rows[boundaries[index] : boundaries[index + 1]] - starts[index]
