"""File access by absolute path or fsspec URL, also inside zip archives; size limits; decompression."""

import bz2
import gzip
import json
import lzma
import os
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from upath import UPath
from w3lib.encoding import html_encoding

from gpulinks.errors import InputError, Reason, UnusableError
from gpulinks.io.file_systems import Status, get_plain_status, is_remote, open_plain_file, read_plain_range
from gpulinks.io.zip_archives import ZipArchive, load_archive, split_member_path
from gpulinks.storage import Location, is_local

MAX_BYTES = 128 << 20
"""Maximum decompressed size of one page, image file, archive record or table row."""
MAX_EXPANSION = 200
"""Maximum decompressed size of an archive or table beyond `MAX_BYTES`, as a multiple of its compressed size."""

_PREFETCH_BYTES = 4 << 20


class File(NamedTuple):
    """An input file."""

    root: str
    """The input's directory, with a trailing slash."""
    name: str
    """The path relative to `root`."""
    fingerprint: str
    """Changes when the file changes."""
    size: int
    reader_name: str = ""
    """The `Reader.name` of its format; empty before detection."""

    @property
    def path(self) -> str:
        return self.root + self.name


def stat_file(path: str, reader_name: str = "") -> File:
    """Describe a file that the user specified, so a symbolic link may point anywhere. Raises `InputError`."""
    directory, slash, name = path.rpartition("/")
    try:
        status = get_status(path)
    except (FileNotFoundError, NotADirectoryError) as error:
        raise InputError(f"{path} does not exist") from error
    if status is None:
        raise InputError(f"{path} is not a regular file")
    return File(directory + slash, name, *status, reader_name)


def get_status(path: str) -> Status | None:
    """Return None if `path` is not a regular file. Raises `FileNotFoundError`."""
    member = find_archive_member(path)
    return member[0].get_status(member[1]) if member else get_plain_status(path)


def find_archive_member(path: str) -> tuple[ZipArchive, str] | None:
    """Return the zip archive that contains `path` and the member's name; None if `path` is in no archive."""
    if not (parts := split_member_path(path)):
        return None
    archive = load_archive(parts[0])
    check_expansion(archive.expanded_size, archive.size)
    return archive, parts[1]


def is_compressed_member(path: str) -> bool:
    """Return whether seeking in `path` takes time proportional to the offset."""
    member = find_archive_member(path)
    return member is not None and member[0].is_compressed(member[1])


def get_absolute_path(location: Location) -> str:
    """Return the canonical path of `location`. A symbolic link to a file keeps its own name and directory."""
    path = UPath(location)
    if not is_local(path):
        return str(path).rstrip("/")
    local_path = Path(path.path).expanduser()
    return (local_path.resolve() if local_path.is_dir() else local_path.parent.resolve() / local_path.name).as_posix()


def open_file(path: str, read_ahead: int = 4 << 20) -> IO[bytes]:
    """Open `path` for reading. `read_ahead` is the size in bytes of one request to a remote store."""
    if member := find_archive_member(path):
        return member[0].open_member(member[1], read_ahead if is_remote(path) else min(read_ahead, 1 << 16))
    return open_plain_file(path, read_ahead)


def read_range(path: str, start: int, size: int) -> bytes:
    """Read `size` bytes at offset `start`, or fewer at the end of the file."""
    if not (member := find_archive_member(path)):
        return read_plain_range(path, start, size)
    with member[0].open_member(member[1], size) as stream:
        stream.seek(start)
        return stream.read(size)


def read_bounded(stream: IO[bytes]) -> bytes:
    """Read a stream of unknown length, such as a decompressor. Raises `UnusableError` beyond `MAX_BYTES`."""
    chunks, size = [], 0
    while chunk := stream.read(1 << 20):
        size += len(chunk)
        check_size(size)
        chunks.append(chunk)
    return b"".join(chunks)


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise UnusableError(Reason.TOO_LARGE, f"more than {MAX_BYTES >> 20} MiB")


def check_expansion(size: int, compressed_size: int) -> None:
    if size > MAX_BYTES + MAX_EXPANSION * compressed_size:
        raise UnusableError(Reason.TOO_LARGE, f"it unpacks to more than {MAX_EXPANSION} times its size")


def prefetch_file(path: str) -> None:
    """Start the kernel's read-ahead of a local file, so that disk I/O overlaps the decoding of earlier files."""
    if hasattr(os, "posix_fadvise") and not is_remote(path):
        # Errors are reported when the file is read.
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                os.posix_fadvise(descriptor, 0, _PREFETCH_BYTES, os.POSIX_FADV_WILLNEED)
            finally:
                os.close(descriptor)


@contextmanager
def open_decompressed(path: str, read_ahead: int = 4 << 20) -> Iterator[IO[bytes]]:
    """Open a file that may be compressed with gzip, bzip2 or xz, or be the only member of a zip file."""
    with open_file(path, read_ahead) as stream, decompress_stream(stream) as decompressed:
        yield decompressed


def decompress_stream(stream: IO[bytes]) -> AbstractContextManager[IO[bytes]]:
    header = stream.read(10)
    stream.seek(0)
    return next((decompressor for magic, decompressor in _DECOMPRESSORS if magic.match(header)), nullcontext)(stream)


def _open_zip_member(stream: IO[bytes]) -> IO[bytes]:
    try:
        archive = zipfile.ZipFile(stream)
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        if len(names) != 1:
            raise OSError(
                "a workbook, or a zip of several files without the extension .zip: save it as CSV, or rename it"
            )
        return archive.open(names[0])
    except (RuntimeError, ValueError) as error:
        raise OSError(f"the zip file can't be opened: {error}") from error


_DECOMPRESSORS: list[tuple[re.Pattern[bytes], Callable[..., Any]]] = [
    (re.compile(rb"\x1f\x8b"), gzip.open),
    (re.compile(rb"BZh\d1AY&SY"), bz2.open),
    (re.compile(rb"\xfd7zXZ"), lzma.open),
    (re.compile(rb"PK\x03\x04"), _open_zip_member),
]


def detect_text_encoding(header: bytes) -> str:
    """Return the codec of a text file. NUL bytes indicate UTF-16 or UTF-32, for which browsers require a BOM."""
    return json.detect_encoding(header) if b"\0" in header[:4] else html_encoding(None, header)


def normalize_text(text: str) -> str:
    """Collapse whitespace, and replace lone surrogates, which JSON allows and Parquet does not."""
    return " ".join(text.encode("utf-8", "replace").decode().split())


def escape_surrogates(name: str) -> str:
    """Backslash-escape the non-UTF-8 bytes of a file name, so that Parquet can store it."""
    return name if name.isascii() else name.encode("utf-8", "backslashreplace").decode()


def unescape_surrogates(name: str) -> str:
    """Invert `escape_surrogates`."""
    return re.sub(r"\\u(dc[89a-f][0-9a-f])", lambda match: chr(int(match[1], 16)), name) if "\\" in name else name
