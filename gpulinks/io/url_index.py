"""An on-disk index from URLs and file names to locators, for all archives and directories of a run.

The file contains a header, every `_BLOCK_SIZE`th key (the fence keys), the entries sorted by key, and the file paths. A
lookup reads one block, so workers on any machine share the file and keep almost none of it in memory.
"""

import json
from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from upath import UPath

from gpulinks.errors import Reason, UnusableError
from gpulinks.io.file_systems import compute_digest
from gpulinks.io.files import read_range
from gpulinks.io.locator import Locator, LocatorType, ResolvedImage
from gpulinks.io.urls import canonicalize_url
from gpulinks.storage import open_atomic_writer

_BLOCK_SIZE = 128
_MAX_ENTRIES_PER_KEY = 64
_MAX_VISITED_ENTRIES = 200
"""Bounds one lookup, including the redirects and revisits that it follows."""


class EntryType(IntEnum):
    """The values are stored. Among entries with the same key, the lowest value is tried first."""

    CONTENT = 0
    REVISIT = 1
    REDIRECT = 2
    FAILED = 3
    NAME_REFERENCE = 4
    """Records only that the URL with hash `url_hash` ends with this file name."""


class IndexEntry(NamedTuple):
    """Stored by position, as `ENTRY_DTYPE`: do not reorder the fields."""

    key: int
    url_hash: int = 0
    """The hash of the URL before canonicalization."""
    entry_type: int = EntryType.CONTENT
    target: int = 0
    """The key to follow for a redirect or revisit; the HTTP status for a failure."""
    locator_type: int = LocatorType.FILE
    offset: int = 0
    size: int = 0
    in_copy: bool = False
    original_width: int = 0
    original_height: int = 0
    fingerprint: int = 0
    path_offset: int = 0
    path_size: int = 0
    orientation: int = 0

    def add_original_size(self, original_size: tuple[int, ...] | None) -> "IndexEntry":
        if not original_size:
            return self
        width, height, orientation = (*original_size, 0)[:3]
        return self._replace(original_width=width, original_height=height, orientation=orientation)


# One field per field of `IndexEntry`. The names are stored in the scan cache's .npy files.
ENTRY_DTYPE = np.dtype(
    [
        ("key", "<u8"),
        ("exact", "<u8"),  # url_hash
        ("rank", "u1"),  # entry_type
        ("alias", "<u8"),  # target
        ("form", "u1"),  # locator_type
        ("offset", "<u8"),
        ("size", "<u8"),
        ("in_copy", "?"),
        ("width", "<u4"),
        ("height", "<u4"),
        ("stamp", "<u8"),  # fingerprint
        ("name_offset", "<u8"),  # path_offset
        ("name_size", "<u2"),  # path_size
        ("orientation", "u1"),
    ]
)
_STORED_LOCATOR_TYPE_NAMES = {0: "FILE", 1: "PAGE", 2: "RECORD", 3: "MEMBER", 4: "ROWS"}


def hash_text(text: str) -> int:
    return int(compute_digest(text), 16)


def compute_url_key(url: str) -> int:
    return hash_text("url " + canonicalize_url(url))


def compute_name_key(name: str) -> int:
    return hash_text("name " + name)


def write_index(
    path: UPath, signature: str, directories: list[str], file_paths: Sequence[str], entries: NDArray[np.void]
) -> None:
    """Write the index. On entry, `entries["name_offset"]` are indexes into `file_paths`; `entries` is modified."""
    encoded_paths = [file_path.encode("utf-8", "surrogateescape") for file_path in file_paths]
    sizes = np.array([len(encoded_path) for encoded_path in encoded_paths], np.int64)
    file_indexes = entries["name_offset"].astype(np.int64)
    entries["name_size"], entries["name_offset"] = sizes[file_indexes], (sizes.cumsum() - sizes)[file_indexes]
    order = np.lexsort((entries["rank"], entries["key"]))
    keys = entries["key"][order]
    order = order[np.arange(len(keys)) - np.searchsorted(keys, keys) < _MAX_ENTRIES_PER_KEY]
    header = json.dumps([signature, directories, len(order)]).encode()
    with open_atomic_writer(path) as stream:
        stream.write(len(header).to_bytes(8, "little") + header + entries["key"][order[::_BLOCK_SIZE]].tobytes())
        for start in range(0, len(order), 1 << 16):
            stream.write(entries[order[start : start + (1 << 16)]].tobytes())
        stream.write(b"".join(encoded_paths))


class UrlIndex:
    def __init__(self, path: str | None) -> None:
        """The index is empty if `path` is None or does not exist."""
        self._path = path or ""
        self.signature, self._entry_count, start = "", 0, 0
        self.directories: list[str] = []
        """The inputs that are directories."""
        self._file_paths: dict[int, str] = {}
        self._fence_keys = np.empty(0, "<u8")
        if path and UPath(path).exists():
            start = 8 + int.from_bytes(read_range(path, 0, 8), "little")
            self.signature, self.directories, self._entry_count = json.loads(read_range(path, 8, start - 8))
            self._fence_keys = np.frombuffer(read_range(path, start, 8 * -(-self._entry_count // _BLOCK_SIZE)), "<u8")
        self._entries_offset = start + self._fence_keys.nbytes

    def find_by_url(self, url: str, preferred_path: str = "") -> ResolvedImage | None:
        """Follow redirects and revisits. Raises `UnusableError` if only a failed response is archived."""
        failure = None
        entries = self._iter_reachable_entries(compute_url_key(url), hash_text(url), preferred_path, set())
        for entry in islice(entries, _MAX_VISITED_ENTRIES):
            if entry.entry_type == EntryType.CONTENT:
                return self._resolve_entry(entry, url)
            if entry.entry_type == EntryType.FAILED:
                cause = "without a body" if entry.target in (200, 203) else f"with HTTP status {entry.target}"
                failure = failure or UnusableError(Reason.MISSING, f"archived {cause}")
        if failure:
            raise failure
        return None

    def find_by_name(self, name: str) -> ResolvedImage | None:
        """Return the file with the base name `name`. Raises `UnusableError` if the name is ambiguous."""
        entries = self._read_entries(compute_name_key(name))
        files = [entry for entry in entries if entry.entry_type == EntryType.CONTENT]
        if not files:
            return None
        if len({entry.size for entry in files}) > 1:
            raise UnusableError(Reason.MISSING, f"several different files are named {name}")
        if len({entry.url_hash for entry in entries if entry.entry_type == EntryType.NAME_REFERENCE}) > 1:
            raise UnusableError(Reason.MISSING, f"several URLs end with {name}, and the file could be any one's")
        return self._resolve_entry(files[0], name)

    def _iter_reachable_entries(
        self, key: int, url_hash: int, preferred_path: str, visited_keys: set[int]
    ) -> Iterator[IndexEntry]:
        visited_keys.add(key)
        entries = self._read_entries(key)
        if len(entries) > 1:
            entries.sort(
                key=lambda entry: (
                    entry.url_hash != url_hash,
                    entry.entry_type > EntryType.CONTENT or self._read_file_path(entry) != preferred_path,
                )
            )
        for entry in entries:
            yield entry
            if entry.entry_type in (EntryType.REVISIT, EntryType.REDIRECT) and entry.target not in visited_keys:
                yield from self._iter_reachable_entries(entry.target, 0, preferred_path, visited_keys)

    def _read_entries(self, key: int) -> list[IndexEntry]:
        search_key = np.uint64(key)
        first = max(int(self._fence_keys.searchsorted(search_key)) - 1, 0) * _BLOCK_SIZE
        count = min(int(self._fence_keys.searchsorted(search_key, "right")) * _BLOCK_SIZE, self._entry_count) - first
        if count <= 0:
            return []
        data = read_range(self._path, self._entries_offset + first * ENTRY_DTYPE.itemsize, count * ENTRY_DTYPE.itemsize)
        block = np.frombuffer(data, ENTRY_DTYPE)
        return [IndexEntry(*fields) for fields in block[block["key"] == search_key].tolist()]

    def _read_file_path(self, entry: IndexEntry) -> str:
        start = self._entries_offset + self._entry_count * ENTRY_DTYPE.itemsize + entry.path_offset
        if start not in self._file_paths:
            self._file_paths[start] = read_range(self._path, start, entry.path_size).decode("utf-8", "surrogateescape")
        return self._file_paths[start]

    def _resolve_entry(self, entry: IndexEntry, name: str) -> ResolvedImage:
        original_size = tuple(filter(None, (entry.original_width, entry.original_height, entry.orientation))) or None
        path = self._read_file_path(entry)
        locator = Locator(path, entry.locator_type, entry.offset, entry.size, entry.in_copy, original_size)
        # Completion records store the digest of this text. Any change to it invalidates every finished shard.
        type_name = _STORED_LOCATOR_TYPE_NAMES.get(entry.locator_type, "")
        text = (
            f"{entry.fingerprint}Place(file={path!r}, form=<Form.{type_name}: {entry.locator_type}>, "
            f"offset={entry.offset}, size={entry.size}, in_copy={entry.in_copy}, "
            f"original={original_size}, embedded=None)"
        )
        return ResolvedImage(name, locator, compute_digest(text))
