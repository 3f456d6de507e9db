"""The row filters that the exports, the data sets and the searches share."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import NamedTuple, Self, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpulinks.errors import SettingsError
from gpulinks.results.tables import Table

Mask = NDArray[np.bool_]


class FilterOptions(TypedDict, total=False):
    """The keyword arguments that select rows. `min_score` is a parameter of its own, because it may be positional."""

    min_side: int
    max_aspect: float | None
    language: str | Iterable[str] | None
    tag: str | Iterable[str] | None
    min_clip_score: float | None
    deduplicate: bool


class RowFilter(NamedTuple):
    reason: str
    """The key under which the removed rows are counted."""
    columns: tuple[str, ...]
    keep_rows: Callable[[pa.Table], Mask]


@dataclass(frozen=True)
class RowSelection:
    mask: Mask
    """[rows of `images/`]: whether the row passes all filters."""
    left_out: Counter[str]
    """The count of removed rows, by the first filter that each fails."""


@dataclass(frozen=True)
class Filters:
    """Validated filter options. To add a filter, add a field, a `FilterOptions` key and a `RowFilter`."""

    min_score: float = 0.0
    min_side: int = 0
    max_aspect: float | None = None
    language: tuple[str, ...] = ()
    tag: tuple[str, ...] = ()
    min_clip_score: float | None = None
    deduplicate: bool = False

    @classmethod
    def from_options(cls, min_score: float, options: FilterOptions) -> Self:
        """Raises `SettingsError` for an invalid option."""
        names = [field.name for field in fields(cls)]
        if unknown := options.keys() - names:
            raise SettingsError(f"{min(unknown)} is not an option or a filter; the filters are {', '.join(names)}")
        lists = {name: _normalize_strings(name, options.get(name)) for name in ("language", "tag")}
        return cls(min_score, **{**options, **lists})  # type: ignore[arg-type]

    def __post_init__(self) -> None:
        if not isinstance(self.min_score, Real) or not 0 <= self.min_score <= 1:
            raise SettingsError(f"min_score must be a number from 0 to 1, got {self.min_score!r}")
        if not isinstance(self.min_side, Integral) or self.min_side < 0:
            raise SettingsError(f"min_side must be an integer >= 0, got {self.min_side!r}")
        if self.max_aspect is not None and not (isinstance(self.max_aspect, Real) and self.max_aspect >= 1):
            raise SettingsError(f"max_aspect must be a number >= 1, got {self.max_aspect!r}")
        if invalid := [code for code in self.language if not (code.isascii() and code.isalpha() and len(code) <= 3)]:
            raise SettingsError(f"language must be an ISO 639 code such as en, got {invalid[0]!r}")
        if (cosine := self.min_clip_score) is not None and not (isinstance(cosine, Real) and -1 <= cosine <= 1):
            raise SettingsError(f"min_clip_score must be a number from -1 to 1, got {cosine!r}")
        if not isinstance(self.deduplicate, bool | np.bool_):
            raise SettingsError(f"deduplicate must be True or False, got {self.deduplicate!r}")

    def select_rows(self, images: Table) -> RowSelection:
        """Apply the filters in field order, so that deduplication chooses among the rows that pass the others."""
        selection = RowSelection(np.ones(len(images), bool), Counter())
        if self.min_clip_score is not None and images.read(["clip_score"])["clip_score"].null_count == len(images):
            raise SettingsError("min_clip_score needs a run with --config clip: no row has a clip_score")
        if row_filters := list(self._iter_row_filters()):
            columns = sorted({column for row_filter in row_filters for column in row_filter.columns})
            for start, table in zip(images.starts, images.batches(columns), strict=False):
                images.require_columns(table, {"language"} & {*columns}, "the language filter")
                for reason, _, keep_rows in row_filters:
                    _remove_rows(selection.mask[start : start + len(table)], keep_rows(table), reason, selection)
        if self.deduplicate:
            _remove_rows(selection.mask, _find_best_rows(images, selection.mask), "duplicate", selection)
        return selection

    def _iter_row_filters(self) -> Iterator[RowFilter]:
        size, max_aspect = ("width", "height"), self.max_aspect
        if self.min_score:
            yield RowFilter("below-min-score", ("link_score",), lambda table: _get_scores(table) >= self.min_score)
        if self.min_side:
            yield RowFilter("below-min-side", size, lambda table: _get_sizes(table).min(0) >= self.min_side)
        if max_aspect is not None:
            yield RowFilter("above-max-aspect", size, lambda table: _compute_aspects(table) <= max_aspect)
        if self.language:
            yield RowFilter("other-language", ("language",), lambda table: _is_in(table["language"], self.language))
        if self.tag:
            yield RowFilter("without-tag", ("tags",), lambda table: _has_any_tag(table, self.tag))
        if (cosine := self.min_clip_score) is not None:
            yield RowFilter(
                "below-min-clip-score",
                ("clip_score",),
                lambda table: table["clip_score"].fill_null(-2).to_numpy() >= cosine,
            )


def read_duplicate_groups(images: Table) -> NDArray[np.int64]:
    table = images.read(["duplicate_group"])
    images.require_columns(table, ["duplicate_group"], "deduplication")
    return table["duplicate_group"].to_numpy()


def _find_best_rows(images: Table, is_candidate: Mask) -> Mask:
    """Mark the candidate of each duplicate group with the highest `link_score`, then area, then the lowest index."""
    rows, table = np.flatnonzero(is_candidate), images.read(["link_score", "width", "height"])
    groups, areas = read_duplicate_groups(images), _get_sizes(table).prod(0)
    rows = rows[np.lexsort((-areas[rows], -_get_scores(table)[rows]))]
    is_best = np.zeros_like(is_candidate)
    is_best[rows[np.unique(groups[rows], return_index=True)[1]]] = True
    return is_best


def _remove_rows(mask: Mask, is_kept: Mask, reason: str, selection: RowSelection) -> None:
    """`mask` is a view of `selection.mask`."""
    if removed_count := int(np.count_nonzero(mask & ~is_kept)):
        selection.left_out[reason] += removed_count
        mask &= is_kept


def _normalize_strings(name: str, value: object) -> tuple[str, ...]:
    values = () if value is None else [value] if isinstance(value, str) or not isinstance(value, Iterable) else [*value]
    if not all(isinstance(text, str) and text.strip() and text.isprintable() for text in values):
        raise SettingsError(f"{name} must be a nonempty string or a list of them, got {value!r}")
    return tuple(" ".join(str(text).lower().split()) for text in values)


def _get_scores(table: pa.Table) -> NDArray[np.float64]:
    return table["link_score"].fill_null(0).to_numpy().astype(np.float64)


def _get_sizes(table: pa.Table) -> NDArray[np.int64]:
    """Return [2, rows]."""
    return np.array([table["width"].to_numpy(), table["height"].to_numpy()], np.int64)


def _compute_aspects(table: pa.Table) -> NDArray[np.float64]:
    sizes = _get_sizes(table)
    return sizes.max(0) / sizes.min(0)


def _is_in(strings: pa.Array | pa.ChunkedArray, values: tuple[str, ...]) -> Mask:
    return np.asarray(pc.is_in(pc.utf8_lower(strings), pa.array(values, pa.string())), bool)


def _has_any_tag(table: pa.Table, terms: tuple[str, ...]) -> Mask:
    tags = table["tags"].combine_chunks()
    rows = np.asarray(pc.list_parent_indices(tags))[_is_in(tags.flatten().field("term"), terms)]
    return np.bincount(rows, minlength=len(table)) > 0
