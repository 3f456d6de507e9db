"""Access to local files and to objects on fsspec file systems. `files` adds the members of zip archives.

Paths are plain strings, and local paths go directly to system calls, because a run may list millions of files.
"""

# ruff: noqa: PTH116, PTH123
import hashlib
import io
import os
import stat
from collections.abc import Callable
from functools import partial
from typing import IO, Any

import fsspec

from gpulinks.io.read_errors import translate_remote_errors

Status = tuple[str, int]
"""A file's fingerprint and size."""


def is_remote(path: str) -> bool:
    return not path.startswith("/") and "://" in path


def get_file_system(path: str) -> fsspec.AbstractFileSystem:
    return fsspec.filesystem(path.partition("://")[0])


def get_remote_info(path: str) -> dict[str, Any]:
    """Return an empty dict if `path` does not exist. Unlike `isdir`, this does not list a directory."""
    try:
        with translate_remote_errors(path):
            return get_file_system(path).info(path)
    except (FileNotFoundError, NotADirectoryError):
        return {}


def get_plain_status(path: str) -> Status | None:
    """Return None if `path` is not a regular file. Raises `FileNotFoundError`."""
    if not is_remote(path):
        status = os.stat(path)
        return (compute_local_fingerprint(status), status.st_size) if stat.S_ISREG(status.st_mode) else None
    if not (info := get_remote_info(path)):
        raise FileNotFoundError(path)
    return (compute_remote_fingerprint(info), info["size"]) if info["type"] == "file" else None


def open_plain_file(path: str, read_ahead: int) -> IO[bytes]:
    if not is_remote(path):
        return open(path, "rb")
    _, size = get_plain_status(path) or ("", 0)
    return open_range_stream(partial(read_plain_range, path), size, read_ahead)


def read_plain_range(path: str, start: int, size: int) -> bytes:
    if not is_remote(path):
        with open(path, "rb") as stream:
            stream.seek(start)
            return stream.read(size)
    with translate_remote_errors(path):
        try:
            return get_file_system(path).cat_file(path, start=start, end=start + size) if size else b""
        except PermissionError:
            raise
        except OSError:
            if start >= get_file_system(path).size(path):  # Object stores reject a range that starts at the end.
                return b""
            raise


def open_range_stream(read_range: Callable[[int, int], bytes], size: int, read_ahead: int) -> IO[bytes]:
    """Return a seekable stream of `size` bytes that calls `read_range(start, size)`."""
    return io.BufferedReader(_RangeStream(read_range, size), max(min(read_ahead, size), 1))


class _RangeStream(io.RawIOBase):
    def __init__(self, read_range: Callable[[int, int], bytes], size: int) -> None:
        self._read_range, self._size, self._position = read_range, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readall(self) -> bytes:
        return self._read_next(self._size)

    def readinto(self, buffer: Any) -> int:
        data = self._read_next(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _read_next(self, size: int) -> bytes:
        size = min(size, self._size - self._position)
        data = self._read_range(self._position, size) if size > 0 else b""
        self._position += len(data)
        return data


def compute_local_fingerprint(status: os.stat_result) -> str:
    """Return a string that changes when the file's size or modification time changes."""
    return f"{status.st_size}-{status.st_mtime_ns:x}"


def compute_remote_fingerprint(info: dict[str, Any]) -> str:
    versions = (info.get(key) for key in ("ETag", "etag", "md5Hash", "mtime", "last_modified", "created"))
    return f"{info['size']}-{compute_digest(str(next(filter(None, versions), '')))}"


def compute_digest(content: str | bytes) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of `content`."""
    data = content.encode("utf-8", "surrogatepass") if isinstance(content, str) else content
    return hashlib.sha256(data).hexdigest()[:16]
