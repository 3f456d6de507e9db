"""Cached record files: a scan converts a table or tar file to one `Record` per line, and units are ranges of lines."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from typing import IO

from gpulinks.io.files import escape_surrogates, read_range
from gpulinks.io.locator import Locator, LocatorType, ResolvedImage
from gpulinks.io.shards import Unit, UnitType
from gpulinks.readers.base import STREAM_COMPRESSIONS, Reader, Span
from gpulinks.readers.documents import Document
from gpulinks.readers.image_resolver import ImageResolver
from gpulinks.readers.records import Record

_SPAN_IMAGE_COUNT = 64
_SPAN_BYTES = 8 << 20


class RecordWriter:
    """Writes records to `stream`, and appends to `spans` after about `_SPAN_IMAGE_COUNT` images or `_SPAN_BYTES`."""

    def __init__(self, stream: IO[bytes], spans: list[Span], salt: str = "") -> None:
        """`salt` is hashed into each span's fingerprint, to cover content that the records only reference."""
        self._stream, self._spans, self._salt = stream, spans, salt.encode()
        self.size = self._start = self._image_count = 0
        self._hash = hashlib.sha256(self._salt)
        self._is_uncaptioned = False

    def write(self, record: Record, is_uncaptioned: bool = False) -> None:
        is_full = self._image_count >= _SPAN_IMAGE_COUNT or self.size - self._start > _SPAN_BYTES
        if is_full or is_uncaptioned != self._is_uncaptioned:
            self.end_span()
        line = record.to_line()
        self._stream.write(line)
        self._hash.update(line)
        self.size += len(line)
        self._image_count += max(1, len(record.references))
        self._is_uncaptioned = is_uncaptioned

    def end_span(self) -> None:
        if self._image_count:
            size, fingerprint = self.size - self._start, self._hash.hexdigest()[:16]
            self._spans.append(
                Span(self._start, size, self._image_count, fingerprint, is_uncaptioned=self._is_uncaptioned)
            )
        self._start, self._image_count, self._hash = self.size, 0, hashlib.sha256(self._salt)


class RecordFileReader(Reader):
    """Base class for readers whose `scan_file` writes `cache.get_records_path(file.path)` with a `RecordWriter`."""

    compressions = STREAM_COMPRESSIONS
    unit_type = UnitType.ROWS

    def read_documents(self, unit: Unit, resolver: ImageResolver) -> Iterator[Document]:
        path, offset = resolver.root + unit.name, unit.offset
        data = read_range(resolver.store.cache.get_records_path(path), unit.offset, unit.size)
        for line in data.splitlines(keepends=True):
            record, locator = Record.from_line(line), Locator(path, LocatorType.ROWS, offset, len(line))
            key = f"{path}|{offset}"
            offset += len(line)
            reference = None if record.page is not None else record.references[0]
            if reference and reference.member_range:
                start, size = reference.member_range
                locator = Locator(path, LocatorType.MEMBER, start, size, unit.in_copy, reference.original_size)
                image = ResolvedImage(f"{unit.name}/{reference.urls[0]}", locator, unit.fingerprint)
                # Hard links share their offset in the tar file, so the key is that of the record.
                yield replace(Document.from_image(resolver, unit.source, image, reference.caption), key=key)
            else:
                yield Document(key, escape_surrogates(unit.source), record.page, resolver, locator, record=record)
