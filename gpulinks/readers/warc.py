"""WARC files. One pass finds the pages, and indexes the response for each URL."""

import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import IO
from urllib.parse import urljoin

from fastwarc.warc import WarcRecord, WarcRecordType

from gpulinks.errors import Reason, UnusableError
from gpulinks.io.file_systems import compute_digest
from gpulinks.io.file_types import HEADER_SIZE, FileType, detect_image_format, is_html_response
from gpulinks.io.files import (
    MAX_BYTES,
    File,
    check_size,
    escape_surrogates,
    is_compressed_member,
    open_file,
    read_range,
    stat_file,
)
from gpulinks.io.http_body import Body, get_http_header, iter_warc_records, parse_http, read_body
from gpulinks.io.locator import Locator, LocatorType
from gpulinks.io.read_errors import translate_read_errors
from gpulinks.io.scan_cache import ScanCache
from gpulinks.io.shards import Unit, UnitType, estimate_page_cost
from gpulinks.io.url_index import EntryType, IndexEntry, compute_url_key, hash_text
from gpulinks.readers.base import Reader, Scan, Span
from gpulinks.readers.documents import Document
from gpulinks.readers.image_resolver import ImageResolver

_RESPONSE_RECORD_TYPES = (WarcRecordType.response, WarcRecordType.resource, WarcRecordType.revisit)
_GZIP_MAGIC = b"\x1f\x8b\x08"
_CONTENT_RANGE = re.compile(r"bytes[ =]+0-(\d{1,20})/(\d{1,20})", re.IGNORECASE)
_MAX_RESYNC_ATTEMPTS = 1000
_VERIFIED_OFFSET_COUNT = 8
_SEARCH_BLOCK_BYTES = 1 << 18
_MEMBER_SIZE_TOLERANCE = 64
"""In bytes. Writers differ in whitespace and line endings, and no record is this short."""


class _SharedMemberError(Exception):
    """Several records share one gzip member, so their offsets are not seekable."""


class WarcReader(Reader):
    name = "warc"
    file_type = FileType.PAGE_ARCHIVE
    extensions = ("warc",)
    compressions = ("gz",)
    unit_type = UnitType.WARC
    locator_type = LocatorType.RECORD

    def match_file(self, name: str, header: bytes) -> bool:
        return header.startswith(b"WARC/")

    def scan_file(self, file: File, cache: ScanCache) -> Scan:
        if not is_compressed_member(file.path):
            with suppress(_SharedMemberError):
                return _scan_records(file.path, Scan())
        scan = Scan(in_copy=True)
        if error := cache.write_copy(file.path):
            scan.add_error(error)
        return _scan_records(cache.get_copy_path(file.path), scan)

    def read_documents(self, unit: Unit, resolver: ImageResolver) -> Iterator[Document]:
        (url,) = unit.extra
        path = resolver.root + unit.name
        # A revisit record has size 0; its content is resolved through the index.
        locator = Locator(path, self.locator_type, unit.offset, unit.size, unit.in_copy) if unit.size else None
        yield Document(unit.key, escape_surrogates(unit.source), escape_surrogates(url), resolver, locator, url)

    def read_bytes(self, locator: Locator, cache: ScanCache) -> Body:
        check_size(locator.size)
        with open_file(self.get_data_path(locator, cache), read_ahead=locator.size + 4096) as stream:
            stream.seek(locator.offset)
            return read_body(stream)


def _scan_records(path: str, scan: Scan) -> Scan:
    """Add the records of `path` to `scan`. After corrupt data, resynchronize at the next possible record start."""
    is_compressed, is_error_reported = read_range(path, 0, 3) == _GZIP_MAGIC, bool(scan.errors)
    start: int | None = 0
    failure_count, is_resyncing = 0, False
    while start is not None and failure_count < _MAX_RESYNC_ATTEMPTS:
        offsets: list[int] = []
        try:
            with translate_read_errors(), open_file(path) as stream:
                stream.seek(start)
                for record in _iter_checked_records(stream, path if is_compressed else None, offsets):
                    is_skippable = is_compressed and record.content_length > MAX_BYTES
                    end = _find_member_end(path, record) if is_skippable else None
                    scan.index_entries += _scan_record(record, scan, read_to_end=end is None)
                    if end is not None:
                        start, is_resyncing = end, False
                        break
                else:
                    stream.seek(offsets[-1] if offsets else start)
                    _check_end(stream, is_compressed)
                    return scan
        except UnusableError as error:
            last_offset = offsets[-1] if offsets else start
            if (offsets or not is_resyncing) and not is_error_reported:
                reason = Reason.TRUNCATED if last_offset or offsets else error.reason
                scan.add_error(error, f"cut or damaged after byte {last_offset:,}: {error.detail}", reason)
            start = next(_iter_match_offsets(_GZIP_MAGIC if is_compressed else b"WARC/1.", path, last_offset + 1), None)
            failure_count, is_resyncing = failure_count + 1, True
    if start is not None:
        scan.errors.append((Reason.UNREADABLE, "too many damaged records: the rest of the file is not read"))
    return scan


def _iter_checked_records(stream: IO[bytes], compressed_path: str | None, offsets: list[int]) -> Iterator[WarcRecord]:
    """Append each record's offset to `offsets`. With `compressed_path`, each record must start a gzip member."""
    for record in iter_warc_records(stream):
        offset = record.stream_pos
        if compressed_path and offsets:
            is_verified = len(offsets) < _VERIFIED_OFFSET_COUNT
            if offset <= offsets[-1] or (is_verified and read_range(compressed_path, offset, 3) != _GZIP_MAGIC):
                raise _SharedMemberError
        offsets.append(offset)
        yield record


def _check_end(stream: IO[bytes], is_compressed: bool) -> None:
    """Raise on truncation, which FastWARC treats as the end of the file. `stream` must be at the last record."""
    if is_compressed:
        with gzip.GzipFile(fileobj=stream) as remainder:
            while remainder.read(1 << 20):
                pass
    else:
        stream.seek(max(stream.seek(0, 2) - 1, 0))
        if stream.read(1) != b"\n":
            raise EOFError


def _scan_record(record: WarcRecord, scan: Scan, read_to_end: bool) -> list[IndexEntry]:
    """Return the index entries of `record`, and add a span to `scan` if it is a page."""
    if "Content-Length" not in record.headers:
        raise EOFError
    url = _get_url_header(record, "WARC-Target-URI")
    is_response = record.record_type in _RESPONSE_RECORD_TYPES and url.lower().startswith(("http:", "https:"))
    if is_response:
        parse_http(record)
    header, checksum = _consume_record(record) if read_to_end else (record.reader.read(HEADER_SIZE), 0)
    if not is_response:
        return []
    entry = IndexEntry(compute_url_key(url), hash_text(url))
    status = record.http_headers.status_code if record.is_http else None
    if status and 300 <= status < 400 and (location := get_http_header(record, "Location")):
        with suppress(ValueError):
            target = compute_url_key(urljoin(url, location.strip()))
            return [entry._replace(entry_type=EntryType.REDIRECT, target=target)]
    is_revisit = record.record_type == WarcRecordType.revisit
    is_complete = status in (None, 200, 203) or (status == 206 and _has_whole_range(record))
    # A response to a HEAD request has no body. Another capture of its URL may have one.
    if not (is_complete or (is_revisit and status == 304)) or not (is_revisit or header):
        return [entry._replace(entry_type=EntryType.FAILED, target=status or 200)]
    payload_digest = record.headers.get("WARC-Payload-Digest")
    size = 0 if is_revisit else record.content_length
    content_type = get_http_header(record, "Content-Type")
    scan.image_count += content_type.startswith("image/")
    if (is_revisit or size) and status != 304 and is_html_response(content_type, header):
        capture_id = compute_digest(f"{url} {payload_digest or checksum}")
        cost = estimate_page_cost(min(size, MAX_BYTES))
        scan.spans.append(Span(record.stream_pos, size, cost, f"{capture_id}{checksum:x}", url, capture_id))
    if is_revisit:
        referred_url = _get_url_header(record, "WARC-Refers-To-Target-URI")
        targets = [payload_digest and hash_text(payload_digest), referred_url and compute_url_key(referred_url)]
        return [entry._replace(entry_type=EntryType.REVISIT, target=target) for target in targets if target]
    if content_type.startswith("image/") or detect_image_format(header):
        scan.optional_images.append((record.stream_pos, hash_text(f"{size} {checksum}")))
    entry = entry._replace(
        locator_type=LocatorType.RECORD, offset=record.stream_pos, size=size, in_copy=scan.in_copy, fingerprint=checksum
    )
    return [entry, entry._replace(key=hash_text(payload_digest))] if payload_digest else [entry]


def _has_whole_range(record: WarcRecord) -> bool:
    match = _CONTENT_RANGE.fullmatch(get_http_header(record, "Content-Range").strip())
    return match is not None and int(match[1]) + 1 == int(match[2])


def _consume_record(record: WarcRecord) -> tuple[bytes, int]:
    """Return the first `HEADER_SIZE` bytes of the body, and the CRC-32 of the whole body."""
    header = chunk = record.reader.read(HEADER_SIZE)
    size = checksum = 0
    while chunk:
        size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
        chunk = record.reader.read(1 << 20)
    if size < record.content_length:
        raise EOFError
    return header, checksum


def _get_url_header(record: WarcRecord, name: str) -> str:
    # wget encloses these URLs in angle brackets, as the WARC 1.0 grammar specified.
    return (record.headers.get(name) or "").strip("<> ")


def _iter_match_offsets(pattern: bytes, path: str, start: int) -> Iterator[int]:
    while len(block := read_range(path, start, _SEARCH_BLOCK_BYTES)) >= len(pattern):
        position = -1
        while (position := block.find(pattern, position + 1)) >= 0:
            yield start + position
        start += len(block) - len(pattern) + 1


def _find_member_end(path: str, record: WarcRecord) -> int | None:
    """Find, without decompressing, the end offset of a gzip member that contains only `record`.

    A member ends with its decompressed size modulo 2^32, followed by the next member or the end of the file. The HTTP
    headers of `record` must be unparsed.
    """
    header_size = sum(len(name) + len(value) + 4 for name, value in record.headers.items_bytes())
    for end in chain(_iter_match_offsets(_GZIP_MAGIC, path, record.stream_pos + 4), [stat_file(path).size]):
        size = int.from_bytes(read_range(path, end - 4, 4), "little")
        if (size - record.content_length - header_size + _MEMBER_SIZE_TOLERANCE) % 2**32 <= 2 * _MEMBER_SIZE_TOLERANCE:
            return end
    return None
