"""An iterable torch data set that reads a run's input sequentially."""

import base64
import zlib
from collections.abc import Iterator, Mapping
from itertools import groupby
from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import distributed
from torch.utils.data import IterableDataset, get_worker_info

from gpulinks.errors import SettingsError
from gpulinks.results.filters import RowSelection
from gpulinks.results.items import ITEM_COLUMNS, DatasetItem, ItemBuilder
from gpulinks.results.originals import StoredImage
from gpulinks.results.tables import Table

_MAX_WORKER_COUNT = 1024


class IterableResultsDataset(IterableDataset[DatasetItem]):
    """See `Results.iterable_dataset`. `left_out` counts the rows that each filter removed.

    An epoch orders the parts of `images`, and gives each rank, then each of its workers, one contiguous range of rows.
    Progress is a bitmap of the consumed rows, so a state can be resumed with any number of workers.
    """

    def __init__(
        self,
        images: Table,
        selection: RowSelection,
        builder: ItemBuilder,
        *,
        shuffle_buffer: int,
        seed: int,
        rank: int | None,
        world_size: int | None,
        drop_remainder: bool,
    ) -> None:
        if (rank is None) != (world_size is None):
            raise SettingsError("give both rank and world_size, or neither")
        for name, value in dict(shuffle_buffer=shuffle_buffer, seed=seed, rank=rank, world_size=world_size).items():  # noqa: C408
            if value is not None or name in ("shuffle_buffer", "seed"):
                _check_count(name, value)
        if rank is not None and world_size is not None and rank >= world_size:
            raise SettingsError(f"rank must be below world_size {world_size}, got {rank}")
        self.images, self.left_out, self._builder = images, selection.left_out, builder
        self.row_indexes = np.flatnonzero(selection.mask)
        self._shuffle_buffer, self._seed, self._drop_remainder = int(shuffle_buffer), int(seed), bool(drop_remainder)
        self._known_rank = None if rank is None or world_size is None else (int(rank), int(world_size))
        # Shared with the workers, so that `set_epoch` also reaches persistent ones.
        self._epoch = torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()
        self._has_worker_started = torch.zeros(_MAX_WORKER_COUNT, dtype=torch.bool, device="cpu").share_memory_()
        self._consumed = self._create_bitmap()
        self._resumed_epoch: int | None = None
        """The epoch of a loaded state, until an iteration continues from it."""
        self._has_marked_rows = False

    def __len__(self) -> int:
        """The number of items in a whole epoch of this rank."""
        return len(self._select_rank_rows(self.row_indexes))

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group.
        return self.__dict__ | {"_known_rank": self._find_rank()}

    def __iter__(self) -> Iterator[DatasetItem]:
        worker, epoch = get_worker_info(), int(self._epoch)
        worker_id, worker_count = (worker.id, worker.num_workers) if worker else (0, 1)
        if self._resumed_epoch != epoch or (worker and self._has_worker_started[worker_id]):
            self._consumed = self._create_bitmap()
        self._resumed_epoch = None
        self._has_worker_started[worker_id] = worker is not None
        rows = np.array_split(self._select_rank_rows(self._order_rows(epoch)), worker_count)[worker_id]
        # Delaying each row by less than `shuffle_buffer` positions bounds the number of rows that are held.
        generator = np.random.default_rng([self._seed, epoch, *rows[:1]])
        output_order = np.argsort(np.arange(len(rows)) + self._shuffle_buffer * generator.random(len(rows)))
        is_pending = np.unpackbits(self._consumed, bitorder="little")[rows] == 0
        return self._iter_items(rows[is_pending], rows[output_order[is_pending[output_order]]])

    def set_epoch(self, epoch: int) -> None:
        """Select the order of the next iteration. Use the same `epoch` on all ranks."""
        _check_count("epoch", epoch)
        if epoch != self._epoch:
            self._start_epoch(epoch, self._create_bitmap())

    def mark_consumed(self, rows: ArrayLike | torch.Tensor) -> None:
        """Record `batch["row"]` for `state_dict`. Needed only if `DataLoader` workers produce the items."""
        indexes = torch.as_tensor(rows).numpy(force=True).astype(np.int64).ravel()
        if len(indexes) and not 0 <= indexes.min() <= indexes.max() < len(self.images):
            raise SettingsError(f"rows must be from 0 to {len(self.images) - 1}: pass the `row` of the items")
        np.bitwise_or.at(self._consumed, indexes >> 3, (1 << (indexes & 7)).astype(np.uint8))
        self._has_marked_rows = True

    def state_dict(self) -> dict[str, Any]:
        """Return the epoch and the consumed rows of this rank, as JSON-compatible values."""
        if not get_worker_info() and self._has_worker_started.any() and not self._has_marked_rows:
            raise SettingsError(
                "DataLoader workers prefetch, so this process does not know which items were used: "
                'call mark_consumed(batch["row"]) after each batch'
            )
        consumed = base64.b64encode(zlib.compress(self._consumed.tobytes(), 1)).decode()
        return self._describe_order() | {"epoch": int(self._epoch), "consumed": consumed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration yield the rest of the epoch of `state`."""
        for key, expected in self._describe_order().items():
            if state.get(key) != expected:
                raise SettingsError(f"the state has {key} {state.get(key)!r}, but this data set has {expected!r}")
        consumed = zlib.decompress(base64.b64decode(state["consumed"]))
        self._start_epoch(state["epoch"], np.frombuffer(consumed, np.uint8).copy())
        self._resumed_epoch = state["epoch"]

    def _start_epoch(self, epoch: int, consumed: NDArray[np.uint8]) -> None:
        self._epoch.fill_(epoch)
        self._has_worker_started.zero_()
        self._consumed, self._resumed_epoch, self._has_marked_rows = consumed, None, False

    def _create_bitmap(self) -> NDArray[np.uint8]:
        return np.zeros((len(self.images) + 7) // 8, np.uint8)

    def _describe_order(self) -> dict[str, Any]:
        """Return the parameters that determine which rows this rank gets."""
        rank, world_size = self._find_rank() or (0, 1)
        counts = {"row_count": len(self.images), "selected_row_count": len(self.row_indexes)}
        options = {"seed": self._seed, "shuffle_buffer": self._shuffle_buffer, "drop_remainder": self._drop_remainder}
        return counts | options | {"rank": rank, "world_size": world_size}

    def _find_rank(self) -> tuple[int, int] | None:
        """Return (rank, world size); None outside a process group."""
        if self._known_rank is None and distributed.is_available() and distributed.is_initialized():
            return distributed.get_rank(), distributed.get_world_size()
        return self._known_rank

    def _order_rows(self, epoch: int) -> NDArray[np.intp]:
        if not self._shuffle_buffer:
            return self.row_indexes
        parts = np.split(self.row_indexes, self.row_indexes.searchsorted(self.images.starts[1:-1]))
        order = np.random.default_rng([self._seed, epoch]).permutation(len(parts))
        return np.concatenate([parts[part_index] for part_index in order])

    def _select_rank_rows(self, rows: NDArray[np.intp]) -> NDArray[np.intp]:
        rank, world_size = self._find_rank() or (0, 1)
        remainder = len(rows) % world_size if self._drop_remainder else 0
        return np.array_split(rows[: len(rows) - remainder], world_size)[rank]

    def _iter_items(self, input_rows: NDArray[np.intp], output_rows: NDArray[np.intp]) -> Iterator[DatasetItem]:
        """Read in the order of `input_rows`, and decode in the order of `output_rows`, which is a permutation of it."""
        reader, consumed = self._iter_rows(input_rows), self._consumed
        buffer: dict[int, tuple[dict[str, Any], StoredImage]] = {}
        for row_index in map(int, output_rows):
            while row_index not in buffer:
                next_index, row = next(reader)
                buffer[next_index] = row, self._builder.read_file(row)
            item = self._builder.build_item(row_index, *buffer.pop(row_index))
            consumed[row_index >> 3] |= 1 << (row_index & 7)
            yield item

    def _iter_rows(self, rows: NDArray[np.intp]) -> Iterator[tuple[int, dict[str, Any]]]:
        starts = self.images.starts
        part_indexes = starts.searchsorted(rows, side="right") - 1
        for part_index, pairs in groupby(zip(part_indexes, rows, strict=True), lambda pair: pair[0]):
            indexes = np.array([row_index for _, row_index in pairs])
            table = self.images.read_part(part_index, ITEM_COLUMNS).take(indexes - starts[part_index])
            yield from zip(indexes.tolist(), table.to_pylist(), strict=True)


def _check_count(name: str, value: object) -> None:
    if not isinstance(value, Integral) or value < 0:
        raise SettingsError(f"{name} must be an integer >= 0, got {value!r}")
