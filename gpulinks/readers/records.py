"""The common representation of image list rows, mmc4 and OBELICS documents, and WebDataset samples."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Reference(NamedTuple):
    """An image that a record references. Stored by position: do not reorder the fields."""

    urls: list[str]
    """Alternative URLs of the image, preferred first."""
    alt: str | None = None
    caption: str | None = None
    member_range: Sequence[int] | None = None
    """The offset and size of an image in the same tar file."""
    resized_from: Sequence[int] | None = None
    embedded: Sequence[Any] | None = None
    """The offset, size and `Locator.columns` of an image that a table embeds. `urls[0]` is then only its name."""

    @property
    def original_size(self) -> tuple[int, ...] | None:
        """`resized_from`, the size before img2dataset resized the image, as a tuple. JSON loads it as a list."""
        return tuple(self.resized_from) if self.resized_from else None


@dataclass(slots=True)
class Record:
    parts: list[str | Reference] = field(default_factory=list)
    """Texts and images in reading order."""
    page: str | None = None
    """The `page` column; None for a standalone image."""
    is_segmented: bool = False
    """Whether the dataset defines the texts as segments, so that short texts are also paragraphs."""

    @property
    def references(self) -> list[Reference]:
        return [part for part in self.parts if isinstance(part, Reference)]

    def to_line(self) -> bytes:
        # Without `embedded`, a line and so its span's fingerprint are those of format 1.
        parts = [part if isinstance(part, str) or part.embedded else part[:-1] for part in self.parts]
        return json.dumps([parts, self.page, self.is_segmented], separators=(",", ":")).encode() + b"\n"

    @classmethod
    def from_line(cls, line: bytes) -> "Record":
        parts, page, is_segmented = json.loads(line)
        return cls([part if isinstance(part, str) else Reference(*part) for part in parts], page, is_segmented)
