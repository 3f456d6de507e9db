"""The registry of readers. Format detection, scanning, reading and rereading all dispatch through `REGISTRY`."""

from typing import NamedTuple

from gpulinks.errors import InputError, UnusableError
from gpulinks.io.file_types import FileType
from gpulinks.io.files import open_decompressed
from gpulinks.io.http_body import Body
from gpulinks.io.locator import Locator
from gpulinks.io.read_errors import InaccessibleError, translate_read_errors
from gpulinks.io.scan_cache import ScanCache
from gpulinks.readers.base import STREAM_COMPRESSIONS, Reader
from gpulinks.readers.datasets import DatasetReader
from gpulinks.readers.html import HtmlReader
from gpulinks.readers.images import ImageFileReader
from gpulinks.readers.mhtml import MhtmlReader
from gpulinks.readers.warc import WarcReader
from gpulinks.readers.webdataset import WebDatasetReader


class FileFormat(NamedTuple):
    """The result of format detection."""

    file_type: FileType
    reader_name: str = ""
    """Empty for the types `SIDECAR`, `UNSUPPORTED`, `ZIP` and `UNKNOWN`."""


_UNSUPPORTED, _UNKNOWN = FileFormat(FileType.UNSUPPORTED), FileFormat(FileType.UNKNOWN)
_ZIP = FileFormat(FileType.ZIP)
# A reader that registers one of these extensions overrides it.
_FORMATS_WITHOUT_READER = {
    **dict.fromkeys(("txt", "text", "caption", "json"), FileFormat(FileType.SIDECAR)),
    **dict.fromkeys(("cbz", "epub", "wacz"), _ZIP),
    **dict.fromkeys(("webarchive", "arc", "tfrecord", "7z", "rar"), _UNSUPPORTED),
}
_COMPRESSIONS = (*STREAM_COMPRESSIONS, "zst", "lz4")
_FILE_HEADER_SIZE = 1 << 14
"""In bytes. A long comment may precede the first tag of a page."""


class ReaderRegistry:
    def __init__(self) -> None:
        self._by_name: dict[str, Reader] = {}
        self._by_unit_type: dict[int, Reader] = {}
        self._by_locator_type: dict[int, Reader] = {}
        self._formats_by_extension = dict(_FORMATS_WITHOUT_READER)

    def register_reader(self, reader: Reader) -> None:
        """Raises `ValueError` if another reader has the same name, extension, `unit_type` or `locator_type`."""
        other = self._by_unit_type.get(reader.unit_type, reader)
        conflicts = {
            f"name {reader.name!r}": reader.name in self._by_name,
            # Readers that inherit one `read_documents` may share a unit type.
            f"unit_type {reader.unit_type}": type(other).read_documents is not type(reader).read_documents,
            f"locator_type {reader.locator_type}": reader.locator_type in self._by_locator_type,
            **{
                f"extension {extension!r}": bool(self._formats_by_extension.get(extension, _UNKNOWN).reader_name)
                for extension in reader.extensions
            },
        }
        if conflict := next(filter(conflicts.get, conflicts), None):
            raise ValueError(f"cannot register reader {reader.name!r}: {conflict} is already registered")
        if not 0 <= reader.locator_type < 256:
            raise ValueError(f"locator_type of reader {reader.name!r} must be in [0, 255], got {reader.locator_type}")
        self._by_name[reader.name] = self._by_locator_type[reader.locator_type] = reader
        self._by_unit_type.setdefault(reader.unit_type, reader)
        self._formats_by_extension |= dict.fromkeys(reader.extensions, FileFormat(reader.file_type, reader.name))

    def get_reader(self, name: str) -> Reader:
        return self._by_name[name]

    def get_unit_reader(self, unit_type: int) -> Reader:
        try:
            return self._by_unit_type[unit_type]
        except KeyError:
            raise InputError(f"no reader is registered for unit_type {unit_type}") from None

    def get_locator_reader(self, locator_type: int) -> Reader:
        try:
            return self._by_locator_type[locator_type]
        except KeyError:
            raise InputError(f"no reader is registered for locator_type {locator_type}") from None

    def read_bytes(self, locator: Locator, cache: ScanCache) -> Body:
        return self.get_locator_reader(locator.locator_type).read_bytes(locator, cache)

    def get_file_type(self, name: str) -> FileType:
        return self.detect_by_name(name).file_type

    def detect_by_name(self, name: str) -> FileFormat:
        """Detect the format from the extension of `name`."""
        stem, dot, extension = name.rpartition("/")[2].lower().rpartition(".")
        if dot and (file_format := self._formats_by_extension.get(extension)):
            return file_format
        if not dot or extension not in _COMPRESSIONS:
            return _UNKNOWN
        file_format = self._formats_by_extension.get(stem.rpartition(".")[2], _UNKNOWN)
        compressions = self._by_name[file_format.reader_name].compressions if file_format.reader_name else ()
        if extension in compressions:
            return file_format
        if extension == "zip":
            return _ZIP
        return _UNSUPPORTED if compressions or file_format is _UNSUPPORTED else _UNKNOWN

    def detect_by_content(self, path: str) -> FileFormat | None:
        """Return the format of the first registered reader whose `match_file` accepts the header of `path`.

        Raises `InaccessibleError`.
        """
        try:
            with translate_read_errors(), open_decompressed(path, _FILE_HEADER_SIZE) as stream:
                header = stream.read(_FILE_HEADER_SIZE)
        except InaccessibleError:
            raise
        except UnusableError:
            return None
        name = path.rpartition("/")[2]
        reader = next((reader for reader in self._by_name.values() if reader.match_file(name, header)), None)
        return FileFormat(reader.file_type, reader.name) if reader else None


REGISTRY = ReaderRegistry()
# Register readers here, at import time, so that every worker process has them. `match_file` is tried in this order.
REGISTRY.register_reader(ImageFileReader())
REGISTRY.register_reader(WarcReader())
REGISTRY.register_reader(WebDatasetReader(REGISTRY.get_file_type))
REGISTRY.register_reader(HtmlReader())
REGISTRY.register_reader(MhtmlReader())
REGISTRY.register_reader(DatasetReader())

FALLBACK_FORMAT = FileFormat(DatasetReader.file_type, DatasetReader.name)
"""For a file that is given as an input and that no reader matches. CSV has no signature."""
