"""A map-style torch `Dataset` of a run's rows and their pixels."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from torch.utils.data import Dataset

from gpulinks.results.filters import RowSelection
from gpulinks.results.items import ITEM_COLUMNS, DatasetItem, ItemBuilder
from gpulinks.results.tables import Table

_MAX_CACHE_BYTES = 128 << 20


class ResultsDataset(Dataset[DatasetItem]):
    """One item per selected row of `images`. `left_out` counts the rows that each filter removed."""

    def __init__(self, images: Table, selection: RowSelection, builder: ItemBuilder) -> None:
        self.images, self.left_out, self._builder = images, selection.left_out, builder
        self.row_indexes = np.flatnonzero(selection.mask) if selection.left_out else range(len(images))
        self._cached_parts: dict[int, pa.Table] = {}
        self._cache_bytes = 0

    def __len__(self) -> int:
        return len(self.row_indexes)

    def __getitem__(self, index: int) -> DatasetItem:
        return self.__getitems__([index])[0]

    def __getitems__(self, indexes: Sequence[int]) -> list[DatasetItem]:
        """Return a whole `DataLoader` batch, reading each uncached row group once."""
        row_indexes = [int(self.row_indexes[operator.index(index)]) for index in indexes]
        cached_rows = [(row_index, self._get_cached_row(row_index)) for row_index in row_indexes]
        cache_misses = [row_index for row_index, row in cached_rows if row is None]
        uncached_rows = iter(self.images.take(cache_misses, ITEM_COLUMNS).to_pylist() if cache_misses else ())
        return [self._build_item(row_index, row or next(uncached_rows)) for row_index, row in cached_rows]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_cached_parts": {}, "_cache_bytes": 0}

    def _get_cached_row(self, row_index: int) -> dict[str, Any] | None:
        """Return the row from the part cache, or None if its part is not cached and the cache is full.

        Reading a single Parquet row is slower than decoding its image, so parts are cached up to `_MAX_CACHE_BYTES`.
        """
        part_index = int(self.images.starts.searchsorted(row_index, side="right")) - 1
        if part_index not in self._cached_parts:
            if self._cache_bytes >= _MAX_CACHE_BYTES:
                return None
            self._cached_parts[part_index] = self.images.read_part(part_index, ITEM_COLUMNS)
            self._cache_bytes += self._cached_parts[part_index].nbytes
        (row,) = self._cached_parts[part_index].slice(row_index - self.images.starts[part_index], 1).to_pylist()
        return row

    def _build_item(self, row_index: int, row: dict[str, Any]) -> DatasetItem:
        return self._builder.build_item(row_index, row, self._builder.read_file(row))
