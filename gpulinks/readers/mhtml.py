"""MHTML files: one page and its images as the parts of a MIME message."""

import email
import email.errors
import re
from collections.abc import Iterator
from email.message import Message
from functools import lru_cache
from urllib.parse import urljoin

from gpulinks.errors import Reason, UnusableError
from gpulinks.io.file_types import FileType
from gpulinks.io.files import escape_surrogates, get_status, open_decompressed, read_bounded
from gpulinks.io.http_body import Body
from gpulinks.io.locator import Locator, LocatorType, ResolvedImage
from gpulinks.io.read_errors import translate_read_errors
from gpulinks.io.scan_cache import ScanCache
from gpulinks.io.shards import Unit, UnitType
from gpulinks.io.urls import canonicalize_url, get_host, is_data_url, is_web_url
from gpulinks.readers.documents import Document
from gpulinks.readers.html import HtmlReader
from gpulinks.readers.image_resolver import ImageResolver

_SIGNATURE = re.compile(rb"(?:[\w-]+:.*\n(?:[ \t].*\n)*+)*?Content-Type:\s*multipart/related", re.IGNORECASE)
_DEFAULT_URL = "https://mhtml.invalid/"
_MAX_NESTED_MESSAGES = 64
"""Python's parser compares every line with the boundary of each enclosing message."""
_NESTED_TYPE = re.compile(rb"^content-type:\s*(?:multipart|message)/", re.IGNORECASE | re.MULTILINE)


class MhtmlReader(HtmlReader):
    name = "mhtml"
    extensions = ("mht", "mhtml")
    file_type = FileType.PAGE
    unit_type = UnitType.MHTML
    locator_type = LocatorType.MIME_PART

    def match_file(self, name: str, header: bytes) -> bool:
        return bool(_SIGNATURE.match(header)) and not name.lower().endswith(".eml")

    def read_documents(self, unit: Unit, resolver: ImageResolver) -> Iterator[Document]:
        source, name = escape_surrogates(unit.source), escape_surrogates(unit.name)
        yield _MhtmlDocument(resolver.root + unit.name, source, name, resolver)

    def read_bytes(self, locator: Locator, cache: ScanCache) -> Body:
        bodies = _load_parts(locator.path).bodies
        if locator.offset >= len(bodies):
            raise UnusableError(Reason.MISSING, f"the MHTML file has no part {locator.offset}")
        return bodies[locator.offset]


class _Parts:
    def __init__(self, message: Message) -> None:
        parts = [part for part in message.walk() if not part.is_multipart()]
        is_truncated = any(type(defect) is email.errors.CloseBoundaryNotFoundDefect for defect in message.defects)
        page_indexes = [index for index, part in enumerate(parts) if "html" in part.get_content_subtype()]
        if not page_indexes:
            raise UnusableError(Reason.UNREADABLE, "the MHTML file has no HTML part")
        start = message.get_param("start")
        self.page_index = next(
            (index for index in page_indexes if start and parts[index]["Content-ID"] == start), page_indexes[0]
        )
        self.bodies = [
            Body(_decode_payload(part), _get_header(part, "Content-Type"), (), is_truncated) for part in parts
        ]
        self.url = _resolve_location(_DEFAULT_URL, parts[self.page_index])
        self.indexes: dict[str, int] = {}
        """By `canonicalize_url` of a part's location or `cid:` URL."""
        for index, part in enumerate(parts):
            for url in (_resolve_location(self.url, part), "cid:" + _get_header(part, "Content-ID").strip("<>")):
                self.indexes.setdefault(canonicalize_url(url), index)


def _decode_payload(part: Message) -> bytes:
    payload = part.get_payload(decode=True)
    return payload if isinstance(payload, bytes) else b""


def _get_header(part: Message, name: str) -> str:
    value = next((value for key, value in part.raw_items() if key.lower() == name.lower()), "")
    return re.sub(r"\r?\n[ \t]*", "", value).encode("ascii", "surrogateescape").decode(errors="replace").strip()


def _resolve_location(base_url: str, part: Message) -> str:
    try:
        return urljoin(base_url, _get_header(part, "Content-Location"))
    except ValueError:
        return base_url


def _load_parts(path: str) -> _Parts:
    return _parse_file(path, get_status(path))


@lru_cache(maxsize=2)
def _parse_file(path: str, _status: object) -> _Parts:
    with open_decompressed(path) as stream:
        data = read_bounded(stream)
    if len(_NESTED_TYPE.findall(data)) > _MAX_NESTED_MESSAGES:
        raise UnusableError(Reason.TOO_LARGE, f"more than {_MAX_NESTED_MESSAGES} nested MIME messages")
    return _Parts(email.message_from_bytes(data))


class _MhtmlDocument(Document):
    """`key` is the file's path. Its URLs resolve only to its own parts."""

    @property
    def site(self) -> str:
        has_host = is_web_url(self.url or "") and not (self.url or "").startswith(_DEFAULT_URL)
        return get_host(self.url or "") if has_host else self.resolver.directory_path

    def read_html(self) -> Body:
        parts = self._load_parts()
        self.locator, self.url = Locator(self.key, LocatorType.MIME_PART, parts.page_index), parts.url
        return parts.bodies[parts.page_index]

    def resolve_url(self, url: str) -> ResolvedImage:
        if (index := self._load_parts().indexes.get(canonicalize_url(url))) is None:
            raise UnusableError(Reason.MISSING, "not a part of the MHTML file")
        return ResolvedImage(self.get_image_name(url), Locator(self.key, LocatorType.MIME_PART, index), "")

    def get_image_name(self, url: str) -> str:
        return super().get_image_name(url) if is_data_url(url) else url.removeprefix(_DEFAULT_URL)

    def _load_parts(self) -> _Parts:
        try:
            with translate_read_errors():
                return _load_parts(self.key)
        except UnusableError:
            self.resolver.store.read(Locator(self.key, LocatorType.MIME_PART))  # Records an inaccessible file.
            raise
