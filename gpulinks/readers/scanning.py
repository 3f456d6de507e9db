"""Scan each archive and table once, and cache the result for later runs."""

import io
import json
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from upath import UPath

from gpulinks.errors import Reason, UnusableError
from gpulinks.io.files import File, read_range
from gpulinks.io.read_errors import translate_read_errors
from gpulinks.io.scan_cache import ScanCache
from gpulinks.io.url_index import ENTRY_DTYPE
from gpulinks.readers.base import Scan, Span
from gpulinks.readers.registry import REGISTRY
from gpulinks.storage import remove_file, write_bytes

SCAN_VERSION = 2
"""Increase it when a scan's result changes for the same file."""


class ScanTask(NamedTuple):
    file: File
    cache: ScanCache


def scan_with_cache(task: ScanTask) -> Scan:
    """Return the cached scan if the file's fingerprint is unchanged; otherwise scan the file and cache the result.

    `index_entries` and `optional_images` are empty in the result, so that a worker does not send them back: use
    `load_index_entries` and `load_optional_images`.
    """
    file, cache = task
    scan_path, signature = UPath(cache.get_path(file.path, "scan")), [SCAN_VERSION, file.fingerprint, *cache.columns]
    with suppress(FileNotFoundError, ValueError):
        stored_signature, spans, errors, *other_fields = json.loads(scan_path.read_bytes())
        if stored_signature == signature:
            errors = [(Reason(reason), detail) for reason, detail in errors]
            return Scan([Span(*span) for span in spans], errors, *other_fields)
    try:
        with translate_read_errors():
            read_range(file.path, 0, 1)
    except UnusableError as error:
        return Scan(errors=[(error.reason, error.detail)], is_cacheable=False)
    remove_file(scan_path)  # The scan replaces the files that it describes.
    scan = REGISTRY.get_reader(file.reader_name).scan_file(file, cache)
    if not scan.rejection:
        _write_array(cache.get_path(file.path, "npy"), np.array(scan.index_entries, ENTRY_DTYPE))
        _write_array(cache.get_path(file.path, "optional"), np.array(scan.optional_images, np.uint64))
    if scan.is_cacheable and not scan.rejection:
        # Stored by position, in the order of the fields of `Scan`.
        fields = [scan.spans, scan.errors, scan.image_count, scan.in_copy, scan.has_documents, scan.rejection]
        write_bytes(scan_path, json.dumps([signature, *fields]).encode())
    scan.index_entries, scan.optional_images = [], []
    return scan


def load_index_entries(file: File, cache: ScanCache) -> NDArray[np.void]:
    """Return the index entries that `scan_with_cache` cached for `file`, as `ENTRY_DTYPE` [entry_count]."""
    return _read_array(cache.get_path(file.path, "npy"), ENTRY_DTYPE)


def load_optional_images(file: File, cache: ScanCache) -> list[list[int]]:
    """Return the `Scan.optional_images` that `scan_with_cache` cached for `file`."""
    return _read_array(cache.get_path(file.path, "optional"), np.dtype(np.uint64)).tolist()


def _write_array(path: str, array: NDArray[Any]) -> None:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    write_bytes(UPath(path), buffer.getvalue())


def _read_array(path: str, dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.load(io.BytesIO(UPath(path).read_bytes())) if UPath(path).exists() else np.empty(0, dtype)
