"""A zip archive as a read-only directory: the path of a member is `archive.zip/member`. Nothing is unpacked to disk."""

import re
import struct
import time
import zipfile
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from typing import IO

from gpulinks.io.file_systems import (
    Status,
    get_plain_status,
    is_remote,
    open_plain_file,
    open_range_stream,
    read_plain_range,
)

_EXTENSION = r"\.(?i:zip|cbz|epub|wacz)"
_ARCHIVE_NAME, _ARCHIVE_IN_PATH = re.compile(_EXTENSION + r"\Z"), re.compile(_EXTENSION + "(?=/)")
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED_FLAG, _UTF8_FLAG = 0x1, 0x800
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
"""`zipfile` does not bound the output of its other decompressors."""
_MAX_NAME_DEPTH = 64
_REMOTE_STATUS_SECONDS = 10


class ZipArchive:
    """The central directory of an archive. It holds no open file, so threads and forked processes may share it."""

    def __init__(self, path: str, size: int) -> None:
        """Raises `OSError` or `zipfile.BadZipFile`."""
        self.path, self.size = path, size
        try:
            with open_plain_file(path, 1 << 16) as stream, zipfile.ZipFile(stream) as archive:
                members = [member for member in archive.infolist() if not member.filename.endswith(("/", "\\"))]
        except (ValueError, NotImplementedError) as error:
            raise zipfile.BadZipFile(f"the zip file can't be opened: {error}") from error
        self.expanded_size = sum(member.file_size for member in members)
        self.members: dict[str, zipfile.ZipInfo] = {}
        self.rejected_names: list[str] = []
        """Names that contain `..` or are too deep, and those of members that a later member replaces."""
        self.children: dict[str, set[str]] = defaultdict(set, {"": set()})
        """Maps each directory, empty or with a trailing slash, to its entries. Subdirectories have a trailing slash."""
        for member in members:
            parts = [part for part in _decode_name(member).replace("\\", "/").split("/") if part not in ("", ".")]
            name = "/".join(parts)
            is_valid = 0 < len(parts) <= _MAX_NAME_DEPTH and ".." not in parts
            if not is_valid or name in self.members:
                self.rejected_names.append(name)
            if is_valid:
                self.members[name] = member
                self._add_child(name)

    def _add_child(self, name: str) -> None:
        while name:
            directory = name[: name.rfind("/", 0, -1) + 1]
            is_known = directory in self.children
            self.children[directory].add(name[len(directory) :])
            name = "" if is_known else directory

    def get_status(self, name: str) -> Status:
        member = self._get_member(name)
        return f"{member.file_size}-{member.CRC:x}", member.file_size

    def is_compressed(self, name: str) -> bool:
        return self._get_member(name).compress_type != zipfile.ZIP_STORED

    def open_member(self, name: str, read_ahead: int) -> IO[bytes]:
        """The stream ends at the member's declared size. Seeking in a compressed member decompresses it again."""
        member = self._get_member(name)
        if member.flag_bits & _ENCRYPTED_FLAG:
            raise OSError("the zip member is encrypted")
        if member.compress_type not in _METHODS:
            raise OSError(f"the zip compression method {member.compress_type} is not supported: unpack the archive")
        header = read_plain_range(self.path, max(member.header_offset, 0), _LOCAL_HEADER.size)
        magic, name_size, extra_size = _LOCAL_HEADER.unpack(header.ljust(_LOCAL_HEADER.size))
        if magic != b"PK\x03\x04":
            raise OSError("the header of the zip member is damaged")
        start = member.header_offset + _LOCAL_HEADER.size + name_size + extra_size
        stream = open_range_stream(
            lambda offset, size: read_plain_range(self.path, start + offset, size), member.compress_size, read_ahead
        )
        if member.compress_type == zipfile.ZIP_STORED and member.file_size == member.compress_size:
            return stream
        return zipfile.ZipExtFile(stream, "r", member, None, True)  # type: ignore[return-value]

    def _get_member(self, name: str) -> zipfile.ZipInfo:
        try:
            return self.members[name]
        except KeyError:
            raise FileNotFoundError(f"{self.path}/{name}") from None


def _decode_name(member: zipfile.ZipInfo) -> str:
    """`zipfile` assumes code page 437 without the UTF-8 flag, which macOS and Info-ZIP omit."""
    if not member.filename.isascii() and not member.flag_bits & _UTF8_FLAG:
        with suppress(UnicodeError):
            return member.filename.encode("cp437").decode()
    return member.filename


def has_archive_name(name: str) -> bool:
    return bool(_ARCHIVE_NAME.search(name))


def split_member_path(path: str) -> tuple[str, str] | None:
    """Return the path of the archive that contains `path`, and the rest of `path`; None if it is in no archive."""
    for match in _ARCHIVE_IN_PATH.finditer(path):
        if _get_archive_status(path[: match.end()]):
            return path[: match.end()], path[match.end() + 1 :]
    return None


def load_archive(path: str) -> ZipArchive:
    """Return the archive at `path`, from a cache while its fingerprint is unchanged."""
    return _load_archive(path, _get_archive_status(path) or ("", 0))


@lru_cache(maxsize=16)
def _load_archive(path: str, status: Status) -> ZipArchive:
    return ZipArchive(path, status[1])


def _get_archive_status(path: str) -> Status | None:
    try:
        if is_remote(path):
            return _get_remote_status(path, int(time.monotonic() / _REMOTE_STATUS_SECONDS))
        return get_plain_status(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


@lru_cache(maxsize=64)
def _get_remote_status(path: str, _time_interval: int) -> Status | None:
    return get_plain_status(path)
