"""The rows that a report is built from: all rows of a small run, or evenly spaced ranges of a large one."""

from dataclasses import dataclass, fields

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from gpulinks.results import Results
from gpulinks.results.tables import split_by_range

# Contiguous rows are cheap to read, and keep the images of most pages together.
RANGE_COUNT = 10
ROWS_PER_RANGE = 80
_MAX_EXCERPT_LENGTH = 1600


@dataclass(frozen=True, slots=True)
class Row:
    """A row of `images/`. The fields after `index` are named after the columns that the sections need."""

    index: int
    source: str
    page: str | None
    image: str
    sha256: str
    width: int
    height: int
    alt: str | None
    caption: str | None
    paragraph: str | None
    link_score: float | None
    cluster: int
    locator: str
    duplicate_group: int | None = None

    @property
    def document_key(self) -> tuple[str, str]:
        """Equal for the rows of one page. An image without a page is its own document."""
        return self.source, self.page or self.image


@dataclass(frozen=True, slots=True)
class PageText:
    title: str | None = None
    language: str = "en"
    excerpt: str = ""
    """A prefix of the page's joined paragraphs."""


@dataclass(frozen=True, slots=True)
class Sample:
    table: pa.Table
    rows: list[Row]
    """One per row of `table`."""
    pages: dict[tuple[str, str], PageText]

    def get_page(self, row: Row) -> PageText:
        return self.pages.get(row.document_key) or PageText()


def read_sample(results: Results) -> Sample:
    row_indexes = np.arange(min(len(results), RANGE_COUNT * ROWS_PER_RANGE))
    range_offsets = np.linspace(0, len(results) - len(row_indexes), RANGE_COUNT, dtype=np.int64)
    row_indexes += range_offsets[row_indexes // ROWS_PER_RANGE]
    return read_rows(results, row_indexes, with_excerpts=True)


def read_rows(results: Results, row_indexes: NDArray[np.int64], with_excerpts: bool = False) -> Sample:
    """Read the rows at `row_indexes`, in that order, and their pages."""
    table = results.images.take(row_indexes)
    columns = ["source", "page", "title", "language", *["paragraphs"] * with_excerpts]
    pages = {}
    for part_index, _ in split_by_range(np.sort(row_indexes), results.images.starts):
        part = results.pages.read_part(part_index, columns)
        for page in part.filter(pc.is_in(part["page"], table["page"].drop_null().unique())).to_pylist():
            excerpt = "\n".join(page.get("paragraphs", ()))[:_MAX_EXCERPT_LENGTH]
            pages[page["source"], page["page"]] = PageText(page["title"], page["language"], excerpt)
    return Sample(table, build_rows(row_indexes, table), pages)


def build_rows(row_indexes: ArrayLike, table: pa.Table) -> list[Row]:
    """Convert `table`, which has the rows of `images/` at `row_indexes`."""
    columns = [table[field.name].to_pylist() for field in fields(Row)[1:]]
    return [Row(*values) for values in zip(np.asarray(row_indexes).tolist(), *columns, strict=True)]
