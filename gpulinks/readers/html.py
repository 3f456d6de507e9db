"""HTML files, optionally compressed."""

from collections.abc import Iterator

from gpulinks.io.file_types import FileType, is_html
from gpulinks.io.files import File, check_size, escape_surrogates, open_decompressed, read_bounded
from gpulinks.io.http_body import Body
from gpulinks.io.locator import Locator, LocatorType
from gpulinks.io.scan_cache import ScanCache
from gpulinks.io.shards import Unit, UnitType, estimate_page_cost
from gpulinks.io.urls import make_page_url
from gpulinks.readers.base import STREAM_COMPRESSIONS, Reader, Scan, Span
from gpulinks.readers.documents import Document
from gpulinks.readers.image_resolver import ImageResolver


class HtmlReader(Reader):
    name = "html"
    file_type = FileType.PAGE
    extensions: tuple[str, ...] = ("html", "htm", "xhtml", "shtml")
    compressions = STREAM_COMPRESSIONS
    unit_type = UnitType.PAGE
    locator_type = LocatorType.PAGE

    def match_file(self, name: str, header: bytes) -> bool:
        return is_html(header)

    def scan_file(self, file: File, cache: ScanCache) -> Scan:
        return Scan([Span(0, 0, estimate_page_cost(file.size), file.fingerprint)])

    def read_documents(self, unit: Unit, resolver: ImageResolver) -> Iterator[Document]:
        path = resolver.root + unit.name
        source, name = escape_surrogates(unit.source), escape_surrogates(unit.name)
        yield Document(path, source, name, resolver, Locator(path, self.locator_type), make_page_url(path))

    def read_bytes(self, locator: Locator, cache: ScanCache) -> Body:
        check_size(locator.size)
        with open_decompressed(locator.path) as stream:
            return Body(read_bounded(stream))
