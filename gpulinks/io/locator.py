"""The location of an item's bytes, and its serialization in the `locator` column."""

import json
from enum import IntEnum
from typing import NamedTuple

from gpulinks.errors import Reason, UnusableError


class LocatorType(IntEnum):
    """The `Reader.locator_type` of the built-in readers. The values are stored."""

    FILE = 0
    """A whole file."""
    PAGE = 1
    """A whole file that may be compressed."""
    RECORD = 2
    """The body of the WARC record at an offset."""
    MEMBER = 3
    """A byte range of a tar file."""
    ROWS = 4
    """A byte range of a table's cached records or, with `in_copy`, of its cached images."""
    MIME_PART = 5
    """The part of an MHTML file whose index is the offset."""


class Locator(NamedTuple):
    """Stored by position: do not reorder the fields."""

    path: str
    """An absolute path or fsspec URL."""
    locator_type: int = LocatorType.FILE
    """Selects the reader whose `read_bytes` interprets the other fields."""
    offset: int = 0
    size: int = 0
    in_copy: bool = False
    """Whether `offset` refers to the decompressed copy of the file."""
    original_size: tuple[int, ...] | None = None
    """The image's (width, height) before img2dataset resized it, and the EXIF orientation if it removed one."""
    embedded_digest: str | None = None
    """The digest of an image that is embedded in these bytes as a `data:` URL."""
    columns: tuple[str, ...] = ()
    """`ScanCache.columns`, if the offset depends on them. Not serialized if empty."""

    def to_string(self, root: str) -> str:
        """Return the path relative to `root` for a plain file, and JSON otherwise."""
        name = self.path.removeprefix(root)
        is_plain_file = self.locator_type == LocatorType.FILE and not self.original_size
        if is_plain_file and name.isprintable() and not name.startswith("["):
            return name
        return json.dumps([name, *(self[1:] if self.columns else self[1:-1])], separators=(",", ":"))

    @classmethod
    def from_string(cls, text: str) -> "Locator":
        """Parse `to_string`'s result. `path` is relative to the input's directory, unless it is in another input."""
        if not text:
            raise UnusableError(Reason.MISSING, "the image was given in memory")
        if not text.startswith("["):
            return cls(text)
        locator = cls(*json.loads(text))
        size = locator.original_size
        return locator._replace(original_size=size and tuple(size), columns=tuple(locator.columns))


class ResolvedImage(NamedTuple):
    name: str
    """The value of the `image` column."""
    locator: Locator
    fingerprint: str
    """Changes when the bytes change."""
