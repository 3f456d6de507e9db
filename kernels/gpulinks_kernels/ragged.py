"""Ragged data as flat tensors with offsets, and its partition into tiles for batched matrix products."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from gpulinks_kernels.errors import TensorError

_STRIP_ROWS = 8
_MIN_WIDTH_CLASS = 16


def compute_offsets(lengths: Tensor) -> Tensor:
    """Convert int64 `lengths` [n] to int64 offsets [n + 1] that start at 0."""
    return pad(lengths.cumsum(0), (1, 0))


def compute_group_ids(offsets: Tensor) -> Tensor:
    """Convert integer `offsets` [n + 1] to the group index of each element, [offsets[-1]] of the same dtype."""
    return torch.repeat_interleave(offsets.diff())


def expand_ranges(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Concatenate the ranges `starts[i] : starts[i] + lengths[i]`, given as two int64 tensors [n].

    Returns each element's range index `i` and its value, both int64 [lengths.sum()].
    """
    range_ids = torch.repeat_interleave(lengths)
    shift = starts - lengths.cumsum(0) + lengths
    return range_ids, torch.arange(len(range_ids), device=starts.device) + shift[range_ids]


def sum_by_group(group_ids: Tensor, values: Tensor, group_count: int) -> Tensor:
    """Sum `values` [n, ...] by int64 `group_ids` [n], deterministically.

    Returns [group_count, ...] in the dtype of `values`.
    """
    sums = values.new_zeros((group_count, *values.shape[1:]))
    # On CUDA, index_add_ uses atomics in a nondeterministic order; index_put_ sorts the indexes.
    return (
        sums.index_put_((group_ids,), values, accumulate=True)
        if values.is_cuda
        else sums.index_add(0, group_ids, values)
    )


def check_offsets(name: str, offsets: Tensor, element_count: int) -> None:
    """Raise `TensorError` unless `offsets` is int64 [groups + 1] and non-decreasing from 0 to `element_count`."""
    if offsets.ndim != 1 or offsets.dtype != torch.int64 or len(offsets) == 0:
        raise TensorError(f"{name} must be int64 of shape [groups + 1], got {offsets.dtype} {list(offsets.shape)}")
    if offsets[0] != 0 or offsets[-1] != element_count or (offsets.diff() < 0).any():
        raise TensorError(f"{name} must be non-decreasing from 0 to {element_count}")


@dataclass(frozen=True)
class SparseRows:
    """A sparse matrix in CSR format, without a column count."""

    offsets: Tensor
    """Integer [rows + 1]: the first entry of each row."""
    columns: Tensor
    """Integer [entries]."""
    values: Tensor
    """[entries], any numeric dtype."""

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __matmul__(self, dense: Tensor) -> Tensor:
        """Multiply by float `dense` [columns, d], giving [rows, d] in its dtype, with no [entries, d] intermediate."""
        weights = self.values.to(dense.dtype)
        return embedding_bag(
            self.columns, dense, self.offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
        )

    def with_values(self, values: Tensor) -> Self:
        """Return the same sparsity pattern with `values` [entries]."""
        return replace(self, values=values)

    def normalize_rows(self) -> "SparseRows":
        """Scale each row to L2 norm 1. Zero rows stay zero."""
        rows = compute_group_ids(self.offsets)
        lengths = sum_by_group(rows, self.values.square(), len(self)).sqrt()
        return self.with_values(self.values / lengths.clamp_min(1e-30)[rows])

    def take(self, rows: Tensor) -> "SparseRows":
        """Gather the rows with the int64 indexes `rows` [n]."""
        lengths = self.offsets.diff()[rows]
        _, entries = expand_ranges(self.offsets[rows], lengths)
        return SparseRows(compute_offsets(lengths), self.columns[entries], self.values[entries])

    def split_rows(self, row_count: int) -> tuple["SparseRows", "SparseRows"]:
        """Return the first `row_count` rows and the remaining rows."""
        split_offset = int(self.offsets[row_count])
        first = SparseRows(self.offsets[: row_count + 1], self.columns[:split_offset], self.values[:split_offset])
        return first, SparseRows(
            self.offsets[row_count:] - split_offset, self.columns[split_offset:], self.values[split_offset:]
        )

    def transpose_matrix(self, width: int) -> "SparseRows":
        """Return the transpose of this matrix, which has `width` columns."""
        order = self.columns.argsort(stable=True)
        offsets = compute_offsets(self.columns.bincount(minlength=width))
        return SparseRows(offsets, compute_group_ids(self.offsets)[order], self.values[order])


@dataclass(frozen=True)
class Tile:
    """A set of n rows, each paired with all columns of its page, padded to a common width w."""

    strips: Tensor
    """int64 [b, r]: indexes into `rows`, padded with -1. Each strip belongs to one page."""
    strip_columns: Tensor
    """int64 [b, w]: the columns of each strip's page, padded with -1."""
    rows: Tensor
    """int64 [n]."""
    columns: Tensor
    """int64 [n, w]: the columns of each row's page, padded with -1."""

    def compute_products(self, left: Tensor, right: Tensor) -> Tensor:
        """Compute the inner products of `left` [n, k, d] and `right` [all columns, k, d] in one batched matmul.

        Returns [n, w, k] in their float dtype, with 0 at padded columns.
        """
        strips = left[self.strips].transpose(1, 2) @ right[self.strip_columns].permute(0, 2, 3, 1)
        return strips.permute(0, 2, 3, 1)[self.strips >= 0] * (self.columns >= 0)[..., None]

    def select_columns(self, indexes: Tensor) -> "Tile":
        """Return a tile with only the columns at the per-row int64 `indexes` [n, k]."""
        columns = self.columns.gather(1, indexes)
        return Tile(torch.arange(len(indexes), device=indexes.device)[:, None], columns, self.rows, columns)


def iter_tiles(row_offsets: Tensor, column_offsets: Tensor, max_pairs: int = 1 << 16) -> Iterator[Tile]:
    """Cover each page's rows x columns with tiles of about `max_pairs` pairs. Both offsets are int64 [pages + 1].

    Pages without columns are skipped. Only pages of similar width share a tile, so a very wide page adds no padding to
    others; it is split by rows.
    """
    device = row_offsets.device
    widths = column_offsets.diff()
    strip_counts = (row_offsets.diff() + _STRIP_ROWS - 1) // _STRIP_ROWS * (widths > 0)
    page_ids, strip_index = expand_ranges(torch.zeros_like(strip_counts), strip_counts)
    strips = (row_offsets[page_ids] + strip_index * _STRIP_ROWS)[:, None] + torch.arange(_STRIP_ROWS, device=device)
    strips = strips.where(strips < row_offsets[page_ids + 1, None], -1)
    width_classes = widths[page_ids].clamp_min(_MIN_WIDTH_CLASS).double().log2().ceil()
    for width_class in width_classes.unique().tolist():
        members = (width_classes == width_class).nonzero()[:, 0]
        width = int(widths[page_ids[members]].max())
        for tile_strips in members.split(max(1, max_pairs // (_STRIP_ROWS * width))):
            columns = column_offsets[page_ids[tile_strips], None] + torch.arange(width, device=device)
            columns = columns.where(columns < column_offsets[page_ids[tile_strips] + 1, None], -1)
            rows = strips[tile_strips]
            strip, position = (rows >= 0).nonzero(as_tuple=True)
            row_indexes = (rows >= 0).flatten().cumsum(0).view_as(rows).where(rows >= 0, 0) - 1
            yield Tile(row_indexes, columns, rows[strip, position], columns[strip])
