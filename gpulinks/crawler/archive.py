"""Writes responses as WARC 1.1 records, one gzip member per record."""

import base64
import gzip
import hashlib
import io
import uuid
from collections.abc import Callable
from datetime import UTC, datetime
from http.client import responses
from pathlib import Path
from typing import BinaryIO

from fastwarc.warc import WarcRecord, WarcRecordType

from gpulinks.crawler.client import Response

MAX_ARCHIVE_BYTES = 1 << 30
# The body is stored decoded, so the encoding and length headers would be wrong. A cookie may identify the user.
_OMITTED_HEADERS = frozenset({"content-encoding", "transfer-encoding", "content-length", "set-cookie"})


def get_archive_path(directory: Path, archive_id: int) -> Path:
    return directory / f"crawl-{archive_id:05}.warc.gz"


def build_response_record(response: Response, *, compress: bool) -> bytes:
    lines = [f"HTTP/1.1 {response.status} {responses[response.status]}"]
    lines += [f"{name}: {value}" for name, value in response.headers.items() if name.lower() not in _OMITTED_HEADERS]
    http_head = "\r\n".join([*lines, f"Content-Length: {len(response.body)}", "", ""]).encode(errors="surrogateescape")
    fields = {
        "WARC-Target-URI": response.url.href,
        "WARC-Payload-Digest": f"sha1:{base64.b32encode(hashlib.sha1(response.body).digest()).decode()}",
        "Content-Type": "application/http; msgtype=response",
    }
    return _build_record(
        WarcRecordType.response, response.started_at, fields, http_head + response.body, level=6 if compress else 0
    )


def build_info_record(user_agent: str, *, obeys_robots: bool) -> bytes:
    content = f"software: {user_agent}\r\nrobots: {'obey' if obeys_robots else 'ignore'}\r\n"
    fields = {"Content-Type": "application/warc-fields"}
    return _build_record(WarcRecordType.warcinfo, datetime.now(UTC), fields, content.encode(), level=6)


def _build_record(
    record_type: WarcRecordType, date: datetime, fields: dict[str, str], content: bytes, level: int
) -> bytes:
    record = WarcRecord()
    record.headers.status_line = "WARC/1.1"
    record.record_type = record_type
    record.record_id = f"<{uuid.uuid4().urn}>"
    record.record_date = date
    for name, value in fields.items():
        record.headers[name] = value
    record.set_bytes_content(content)
    stream = io.BytesIO()
    record.write(stream, checksum_data=True)
    return gzip.compress(stream.getvalue(), level)


class ArchiveWriter:
    """Each crawl starts a new file, so an archive that a run has already read is never modified."""

    def __init__(self, directory: Path, allocate_id: Callable[[], int], info_record: bytes) -> None:
        self._directory = directory
        self._allocate_id = allocate_id
        self._archive_id = 0
        self._info_record = info_record
        self._file: BinaryIO | None = None

    def append_record(self, record: bytes) -> tuple[int, int]:
        """Write `record` and return its archive ID and end offset."""
        if self._file and self._file.tell() >= MAX_ARCHIVE_BYTES:
            self.close()
        if not self._file:
            self._archive_id = self._allocate_id()
            self._file = get_archive_path(self._directory, self._archive_id).open("xb")
            record = self._info_record + record
        try:
            self._file.write(record)
            self._file.flush()
        except OSError:
            # A partial record must stay at the end of its file, where the next crawl truncates it.
            self.close()
            raise
        return self._archive_id, self._file.tell()

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()
