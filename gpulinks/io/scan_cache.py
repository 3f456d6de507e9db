"""The cache directory (URL index, scan results, seekable copies), and a shard's view of the inputs."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property

from upath import UPath

from gpulinks.errors import UnusableError
from gpulinks.io.directories import InputDirectory
from gpulinks.io.file_systems import compute_digest
from gpulinks.io.files import check_expansion, decompress_stream, open_file
from gpulinks.io.http_body import Body
from gpulinks.io.locator import Locator
from gpulinks.io.read_errors import InaccessibleError, translate_read_errors
from gpulinks.io.shards import INACCESSIBLE_KEY, DependencyFingerprints
from gpulinks.io.url_index import UrlIndex
from gpulinks.storage import open_atomic_writer


@dataclass(frozen=True, slots=True)
class ScanCache:
    """Paths in the cache `directory`. Each `path` parameter is the absolute path of an input file."""

    directory: str
    columns: tuple[str, ...] = ()
    """The settings `inputs.image_column` and `inputs.text_column`, or nothing if neither is set."""

    @property
    def index_path(self) -> str:
        return f"{self.directory}/index.bin"

    def get_copy_path(self, path: str) -> str:
        """Return the path of the decompressed copy of an unseekable archive, or of a table's embedded images."""
        return self.get_path(path, "unpacked")

    def get_records_path(self, path: str) -> str:
        """Return the path of the file with one `Record` per line for each table row or tar sample."""
        return self.get_path(path, "rows")

    def get_path(self, path: str, extension: str) -> str:
        return f"{self.directory}/{compute_digest(path)}.{extension}"

    def write_copy(self, path: str) -> UnusableError | None:
        """Decompress the readable prefix of `path` to `get_copy_path(path)`. Return the error that ended it, if any."""
        with open_atomic_writer(UPath(self.get_copy_path(path))) as copy:
            try:
                for chunk in _iter_decompressed_chunks(path):
                    copy.write(chunk)
            except UnusableError as error:
                return error
        return None


def _iter_decompressed_chunks(path: str) -> Iterator[bytes]:
    size = 0
    with translate_read_errors(), open_file(path) as compressed, decompress_stream(compressed) as stream:
        # Unlike `read`, `read1` returns the last valid bytes before a truncation.
        while chunk := stream.read1(1 << 20):  # type: ignore[attr-defined]
            size += len(chunk)
            check_expansion(size, compressed.tell())
            yield chunk


class InputStore:
    """Read access to the inputs for one shard. Directory lookups and the index are cached for its lifetime."""

    def __init__(self, read_bytes: Callable[[Locator, ScanCache], Body], cache_directory: str | None = None) -> None:
        self._read_bytes = read_bytes
        self.cache = ScanCache(cache_directory or "")
        self.get_directory = cache(InputDirectory)
        self.dependencies: DependencyFingerprints = {}
        """Records the reads that a rerun must retry."""

    @cached_property
    def index(self) -> UrlIndex:
        return UrlIndex(self.cache.index_path if self.cache.directory else None)

    def read(self, locator: Locator) -> Body:
        """Raises `UnusableError`."""
        try:
            with translate_read_errors():
                return self._read_bytes(locator, self.cache)
        except InaccessibleError:
            self.dependencies.setdefault(INACCESSIBLE_KEY, {})[json.dumps(locator)] = ""
            raise
