"""Read the body of a WARC record, and undo its transfer and content encodings as a browser does."""

import io
import re
import zlib
from typing import IO, Any, NamedTuple

from fastwarc.stream_io import BrotliReader, ChunkedReader, GzipReader, ZstdReader
from fastwarc.warc import ArchiveIterator, WarcRecord

from gpulinks.io.file_types import detect_image_format, is_html, is_svg_markup
from gpulinks.io.files import MAX_BYTES, check_size, read_bounded

_CHUNK_HEADER = re.compile(rb"[0-9a-fA-F]{1,16}[ \t]*(?:;[^\r\n]*)?\r?\n")
_OPT_OUT_HEADERS = ("x-robots-tag", "content-signal", "content-usage", "tdm-reservation")
_GZIP_MAGIC = b"\x1f\x8b"
_MAX_HEADER_BYTES = 1 << 20


class Body(NamedTuple):
    """The bytes of a page or image, with HTTP metadata if they come from an archived response."""

    data: bytes
    content_type: str | None = None
    robots: tuple[tuple[str, str], ...] = ()
    """The names and values of the headers by which a publisher may opt out."""
    is_truncated: bool = False


def iter_warc_records(stream: IO[bytes]) -> ArchiveIterator:
    # With `auto_decode`, FastWARC aborts the whole file if one body does not match its Content-Encoding.
    return ArchiveIterator(stream, parse_http=False, auto_decode="none", max_header_len=_MAX_HEADER_BYTES)


def get_http_header(record: WarcRecord, name: str) -> str:
    """Return the response's header `name`, or the record's own header if the record has no HTTP message."""
    return (record.http_headers if record.is_http else record.headers).get(name) or ""


def parse_http(record: WarcRecord) -> None:
    record.parse_http(auto_decode="none", max_header_len=_MAX_HEADER_BYTES, quirks_mode=True)


def read_body(stream: IO[bytes]) -> Body:
    """Read the decoded body of the WARC record at the current position of `stream`."""
    record = next(iter_warc_records(stream), None)
    if record is None:
        raise EOFError
    parse_http(record)
    check_size(record.content_length)
    data = record.reader.read(record.content_length)
    if "chunked" in get_http_header(record, "Transfer-Encoding").lower() and _CHUNK_HEADER.match(data):
        data = _decode_with(ChunkedReader, data)
    codings = f"{get_http_header(record, 'Content-Encoding')},{get_http_header(record, 'Transfer-Encoding')}"
    # The remainder of a segmented record is in `continuation` records, which are not concatenated.
    is_truncated = "WARC-Truncated" in record.headers or "WARC-Segment-Number" in record.headers
    for coding in reversed(codings.lower().split(",")):
        data, is_complete = decode_content(data, coding.strip())
        check_size(len(data))
        is_truncated = is_truncated or not is_complete
    robots = tuple(
        (name, value) for name in _OPT_OUT_HEADERS if record.is_http for value in record.http_headers.get_multiple(name)
    )
    return Body(data, get_http_header(record, "Content-Type") or None, robots, is_truncated)


def decode_content(data: bytes, coding: str, limit: int = MAX_BYTES) -> tuple[bytes, bool]:
    """Return the decoded content, which may stop just beyond `limit` bytes, and whether its stream is complete.

    Some crawlers store the decoded body with the server's headers, so `coding` is checked against `data`.
    """
    if coding in ("gzip", "x-gzip") and data.startswith(_GZIP_MAGIC):
        return _inflate_data(data, 31, limit)
    if coding == "zstd" and data.startswith(b"\x28\xb5\x2f\xfd"):
        return _decode_with(ZstdReader, data), True
    if coding not in ("br", "deflate") or detect_image_format(data) or is_html(data) or is_svg_markup(data):
        return data, True
    if coding == "br":
        return _decode_with(BrotliReader, data), True
    has_zlib_header = data[:1] == b"\x78" and int.from_bytes(data[:2]) % 31 == 0
    return _inflate_data(data, 15 if has_zlib_header else -15, limit)


def _inflate_data(data: bytes, window_bits: int, limit: int) -> tuple[bytes, bool]:
    decompressor = zlib.decompressobj(window_bits)
    content = decompressor.decompress(data, limit + 1)
    if decompressor.unused_data.startswith(_GZIP_MAGIC):  # More gzip members follow.
        return _decode_with(GzipReader, data), True
    return content, decompressor.eof


def _decode_with(reader_class: Any, data: bytes) -> bytes:
    return read_bounded(reader_class(io.BytesIO(data)))
