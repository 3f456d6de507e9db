"""The `Reader` protocol, and the result of scanning a file."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from gpulinks.errors import Reason, Skip, UnusableError
from gpulinks.io.file_types import FileType
from gpulinks.io.files import File, check_size, read_range
from gpulinks.io.http_body import Body
from gpulinks.io.locator import Locator
from gpulinks.io.read_errors import InaccessibleError
from gpulinks.io.scan_cache import ScanCache
from gpulinks.io.shards import Unit
from gpulinks.io.url_index import IndexEntry
from gpulinks.readers.documents import Document
from gpulinks.readers.image_resolver import ImageResolver

STREAM_COMPRESSIONS = ("gz", "bz2", "xz", "zip")
"""The extensions of the compression formats that `open_decompressed` reads."""


class Span(NamedTuple):
    """The byte range of one `Unit`. Stored by position: do not reorder the fields."""

    offset: int
    size: int
    image_count: int
    """The estimated cost, in images."""
    fingerprint: str
    """Changes when the span's content changes."""
    url: str = ""
    """The URL of an archived page."""
    capture_id: str = ""
    """Equal for identical captures of a page. Only the first span with a given nonempty ID becomes a unit."""
    is_uncaptioned: bool = False
    """Whether the span contains only images without captions."""


@dataclass(slots=True)
class Scan:
    """The result of one pass over a file."""

    spans: list[Span] = field(default_factory=list)
    errors: list[tuple[Reason, str]] = field(default_factory=list)
    """The reason and detail of each `skipped` row for the file itself."""
    image_count: int = 0
    """An estimate of the number of image rows that the file can produce."""
    in_copy: bool = False
    """Whether the offsets refer to the decompressed copy of the file."""
    has_documents: bool = False
    """Whether a table contains interleaved documents, such as mmc4 or OBELICS."""
    rejection: str = ""
    """If nonempty, why the file is not an input of this format. Such a scan is not cached."""
    index_entries: list[IndexEntry] = field(default_factory=list)
    """The images that other files may reference by URL or file name. `scan_with_cache` moves them to the cache."""
    optional_images: list[tuple[int, int]] = field(default_factory=list)
    """The offset of each image that may get no row unless a document references it, and an ID that its copies share.
    `scan_with_cache` moves them to the cache."""
    is_cacheable: bool = True

    def add_error(self, error: UnusableError, detail: str = "", reason: Reason | None = None) -> None:
        """Record `error`, optionally with another `detail` or `reason`."""
        self.errors.append((reason or error.reason, detail or error.detail))
        self.is_cacheable &= not isinstance(error, InaccessibleError)


class Reader(Protocol):
    """An input format. Subclass it to inherit the defaults, and add an instance to `registry.REGISTRY`.

    One instance serves all files and threads of a process, so it must keep no per-file state.
    """

    name: str
    file_type: FileType
    extensions: tuple[str, ...]
    """Lowercase, without the dot."""
    compressions: tuple[str, ...] = ()
    """The supported compression extensions, as in `a.html.gz`. A file with another one is skipped as `unsupported`;
    if the tuple is empty, a compressed file is detected by its content."""
    unit_type: int
    """Stored in each `Unit`, to select `read_documents`. It must be unique and never change."""
    locator_type: int
    """Stored in each `Locator`, to select `read_bytes`. It must be unique, below 256, and never change."""

    def match_file(self, name: str, header: bytes) -> bool:
        """Return whether a file has this format. Called only if the extension of `name` identifies no format.

        `header` is the first 16 KiB of the file, after decompression.
        """
        return False

    def scan_file(self, file: File, cache: ScanCache) -> Scan:
        """Divide `file` into spans. Report corrupt content in `Scan.errors`; do not raise.

        For `SCANNED_FILE_TYPES` this may run in a worker, and is cached until `file.fingerprint` changes. For pages and
        images it runs on every file in every plan, so it must do no I/O, and only `Scan.spans` is used.
        """
        ...

    def read_documents(self, unit: Unit, resolver: ImageResolver) -> Iterator[Document | Skip]:
        """Yield the documents of `unit`, which was made from one span. Its file is `resolver.root + unit.name`."""
        ...

    def read_bytes(self, locator: Locator, cache: ScanCache) -> Body:
        """Read a page or image, during a run or afterwards. The caller converts I/O errors to `UnusableError`."""
        check_size(locator.size)
        return Body(read_range(self.get_data_path(locator, cache), locator.offset, locator.size))

    def get_data_path(self, locator: Locator, cache: ScanCache) -> str:
        """Return the file that `locator.offset` refers to. If it is a missing cache file, the input is rescanned."""
        return cache.get_copy_path(locator.path) if locator.in_copy else locator.path

    def prefetch_unit(self, unit: Unit, root: str) -> None:
        """Optionally start asynchronous reads for `unit`, which will be read soon. `root` is its input's directory."""
        return
