"""Index primitives: memory-mapped block files, top-k selection, and an inverted index of sparse rows.

Each block of the inverted index is sorted by key on its own, so the index is built in bounded memory.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from upath import UPath

from gpulinks.errors import InputError
from gpulinks.storage import is_local, is_partial_file, list_directory, open_atomic_writer, remove_file

Item = TypeVar("Item")
RankedRows = tuple[NDArray[np.intp], NDArray[np.float32]]
"""Row indexes and their scores, best first."""
Block = dict[str, NDArray]
"""The named arrays of one block file."""

BLOCK_ENTRIES = 1 << 23
"""Entries per block of an inverted index. `invert_rows` needs about 60 bytes per entry."""

_BLOCK_FILE_NAME = re.compile(r"\d{6,}\.arrow")


def write_flat_arrays(path: UPath, arrays: Mapping[str, NDArray]) -> None:
    """Write `arrays` to one Arrow file. Multidimensional arrays are flattened."""
    row = pa.record_batch(
        {name: pa.LargeListArray.from_arrays([0, array.size], np.ravel(array)) for name, array in arrays.items()}
    )
    with open_atomic_writer(path) as stream, pa.ipc.new_file(stream, row.schema) as writer:
        writer.write_batch(row)


def map_flat_arrays(path: UPath) -> dict[str, NDArray]:
    """Return read-only views of the arrays in `path`. A local file is memory-mapped; a remote one is read whole."""
    try:
        source = pa.memory_map(os.fsencode(path.path)) if is_local(path) else pa.BufferReader(path.read_bytes())
        with source:
            row = pa.ipc.open_file(source).get_batch(0)
    except (OSError, pa.ArrowInvalid) as error:
        raise InputError(f"{path} is missing or damaged: {error}") from error
    return {name: row[name].values.to_numpy() for name in row.schema.names}


class BlockWriter(Generic[Item]):
    """Writes numbered block files to `directory`, replacing existing ones.

    Items are buffered until their sizes sum to `block_size`; `build_block` then converts them to arrays.
    """

    def __init__(
        self, directory: UPath, block_size: int, build_block: Callable[[list[Item]], Mapping[str, NDArray]]
    ) -> None:
        self._directory, self._block_size, self._build_block = directory, block_size, build_block
        self._pending: list[Item] = []
        self._pending_size = self._block_count = 0
        for name in list_directory(directory):
            if _BLOCK_FILE_NAME.fullmatch(name) or is_partial_file(name):
                remove_file(directory / name)

    def add_item(self, item: Item, size: int) -> None:
        self._pending.append(item)
        self._pending_size += size
        if self._pending_size >= self._block_size:
            self.flush()

    def flush(self) -> None:
        if self._pending:
            write_flat_arrays(self._directory / f"{self._block_count:06d}.arrow", self._build_block(self._pending))
            self._pending, self._pending_size, self._block_count = [], 0, self._block_count + 1


def map_blocks(directory: UPath, expected_row_count: int, count_rows: Callable[[Block], int]) -> list[Block]:
    """Map the files of a `BlockWriter`. A wrong total row count raises `InputError`: hits would get wrong rows."""
    names = filter(_BLOCK_FILE_NAME.fullmatch, list_directory(directory))
    blocks = [map_flat_arrays(directory / name) for name in names]
    if (row_count := sum(map(count_rows, blocks))) != expected_row_count:
        raise InputError(
            f"the index in {directory} is incomplete or stale: it has {row_count} of {expected_row_count} rows"
        )
    return blocks


def select_distinct_rows(find_best: Callable[[int], RankedRows], keys: NDArray[np.int64], top: int) -> RankedRows:
    """Return the best row of each of the `top` best `keys`. `find_best(count)` returns up to `count` rows."""
    candidate_count = 2 * top
    while True:
        rows, scores = find_best(candidate_count)
        first_occurrences = np.sort(np.unique(keys[rows], return_index=True)[1])[:top]
        if len(first_occurrences) == top or len(rows) < candidate_count:
            return rows[first_occurrences], scores[first_occurrences]
        candidate_count *= 16


def select_top_rows(scores: NDArray[np.float32], top: int) -> NDArray[np.intp]:
    """Return the `top` rows with the highest positive scores, by descending score, then by ascending index."""
    if not top:
        return np.empty(0, dtype=np.intp)
    rows = select_top_rows_with_ties(scores, top)
    return rows[np.argsort(-scores[rows], kind="stable")[:top]]


def select_top_rows_with_ties(scores: NDArray[np.float32], top: int) -> NDArray[np.intp]:
    """Return the `top` rows with the highest positive scores and all that tie with the last, by ascending index."""
    # The `top`-th score of a strided subsample is a lower bound that excludes most rows from the partition.
    subsample = scores[:: max(1, int((len(scores) / top) ** 0.5))]
    lower_bound = np.partition(subsample, -top)[-top] if len(subsample) >= top else 0
    rows = np.flatnonzero(scores >= lower_bound if lower_bound > 0 else scores > 0)
    if len(rows) > top:
        rows = rows[scores[rows] >= np.partition(scores[rows], -top)[-top]]
    return rows


@dataclass(frozen=True, slots=True)
class KeyedRows:
    """Sparse rows: row r has the slice `offsets[r] : offsets[r + 1]` of `keys` and of the non-negative `weights`."""

    keys: NDArray[np.int64]
    weights: NDArray[np.float32]
    offsets: NDArray[np.int64]


def invert_rows(batches: Sequence[KeyedRows], keep_rows: bool = False) -> Block:
    """Build one block of an inverted index.

    `keys` is sorted. The posting list of `keys[k]` is the slice `offsets[k] : offsets[k + 1]` of `rows` and `weights`,
    by descending weight. `row_offsets` is `KeyedRows.offsets`. With `keep_rows`, `row_entries` holds the forward
    index as interleaved (k, weight bits) pairs, so that reading a row causes one cache miss instead of two.
    """
    lengths = np.concatenate([np.diff(batch.offsets) for batch in batches])
    weights = np.concatenate([batch.weights for batch in batches], dtype=np.float32)
    encoded = pa.chunked_array([batch.keys for batch in batches]).combine_chunks().dictionary_encode()
    keys, ranks = np.unique(encoded.dictionary.to_numpy(), return_inverse=True)
    key_indexes = ranks.astype(np.int32)[encoded.indices.to_numpy()]
    # Non-negative floats sort like their bit patterns, so one int64 holds both sort keys.
    order = np.argsort((key_indexes.astype(np.int64) << 32) - weights.view(np.int32))
    block = {
        "keys": keys,
        "offsets": np.append(0, np.cumsum(np.bincount(key_indexes, minlength=len(keys)))),
        "rows": np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)[order],
        "weights": weights[order],
        "row_offsets": np.append(0, np.cumsum(lengths)),
    }
    if keep_rows:
        block["row_entries"] = np.stack([key_indexes, weights.view(np.int32)], axis=1).ravel()
    return block


def count_block_rows(block: Block) -> int:
    return len(block["row_offsets"]) - 1


def find_keys(block: Block, keys: NDArray[np.int64]) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
    """Return each key's index in `block["keys"]` and the length of its posting list, which is 0 for an absent key."""
    key_indexes, next_indexes = (block["keys"].searchsorted(keys, side) for side in ("left", "right"))
    return key_indexes, block["offsets"][next_indexes] - block["offsets"][key_indexes]


class Postings:
    """An inverted index. `blocks` come from `invert_rows` and cover consecutive row ranges."""

    def __init__(self, blocks: list[Block]) -> None:
        self.blocks = blocks
        self.starts = np.cumsum([0, *map(count_block_rows, blocks)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def compute_scores(self, keys: NDArray[np.int64], weights: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return float32 [rows]: the inner product of each row with the sparse query (`keys`, `weights`)."""
        scores = np.zeros(len(self), dtype=np.float32)
        for block, block_start in zip(self.blocks, self.starts, strict=False):
            key_indexes, lengths = find_keys(block, keys)
            # One posting list per iteration: gathering all entries first is slower than this loop.
            for list_start, length, weight in zip(
                block["offsets"][key_indexes], lengths, weights.astype(np.float32), strict=True
            ):
                entries = slice(list_start, list_start + length)
                np.add.at(scores[block_start:], block["rows"][entries], weight * block["weights"][entries])
        return scores
