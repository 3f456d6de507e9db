"""Truncated and oversized WARC records are reported in `skipped`."""

import gzip
import random
import zlib

import pytest

from gpulinks.errors import Reason
from gpulinks.readers import warc
from tests.support.inputs import (
    TRAM,
    make_html,
    make_jpeg,
    make_page_response,
    make_warc_gz,
    make_warc_response,
    write_files,
)


@pytest.mark.parametrize(
    ("compress", "options"),
    [
        (gzip.compress, {"http_headers": ["Content-Encoding: gzip"]}),
        (zlib.compress, {"http_headers": ["Content-Encoding: deflate"]}),
        (bytes, {"warc_headers": {"WARC-Truncated": "length"}}),
        (bytes, {"warc_headers": {"WARC-Segment-Number": "1"}}),
    ],
)
def test_truncated_archived_page_is_loaded_and_reported(site, load_inputs, compress, options):
    body = compress(make_html("a.jpg", *(f"<p>{index} {TRAM}</p>" for index in range(500))))[:-200]
    records = make_warc_response("http://a.test/", body, "text/html", **options) + make_warc_response(
        "http://a.test/a.jpg", make_jpeg()
    )
    loaded = load_inputs(write_files(site, {"a.warc": records}))
    assert list(loaded.sizes) == ["http://a.test/a.jpg"]
    assert loaded.reasons == {"http://a.test/": Reason.TRUNCATED}


@pytest.fixture
def consumed_sizes(monkeypatch):
    """The sizes of the records that the scan reads in full, with `MAX_BYTES` set to 100,000."""
    sizes, consume = [], warc._consume_record
    monkeypatch.setattr(warc, "MAX_BYTES", 100_000)
    monkeypatch.setattr("gpulinks.io.files.MAX_BYTES", 100_000)
    monkeypatch.setattr(warc, "_consume_record", lambda record: sizes.append(record.content_length) or consume(record))
    return sizes


def make_records_with_oversized_one(index):
    # The body is a nested archive, which deflate stores verbatim, including its gzip signatures.
    noise = random.Random(0).randbytes(200_000)
    inner = make_warc_gz(
        make_warc_response("http://b.test/", noise),
        make_page_response("http://b.test/inner"),
        make_warc_response("x", noise),
    )
    records = [
        make_page_response("http://a.test/", "a.jpg", "huge.jpg"),
        make_warc_response("http://a.test/a.jpg", make_jpeg()),
    ]
    records.insert(index, make_warc_response("http://a.test/huge.jpg", inner))
    return records


@pytest.mark.parametrize("index", range(3))
@pytest.mark.parametrize("is_compressed_per_record", [True, False])
def test_oversized_record_is_skipped_and_adjacent_records_are_read(
    site, load_inputs, consumed_sizes, index, is_compressed_per_record
):
    records = make_records_with_oversized_one(index)
    loaded = load_inputs(
        write_files(
            site, {"a.warc.gz": make_warc_gz(*records) if is_compressed_per_record else make_warc_gz(b"".join(records))}
        )
    )
    assert [page.name for page in loaded.pages] == ["http://a.test/"]
    assert list(loaded.sizes) == ["http://a.test/a.jpg"]
    assert loaded.reasons == {"http://a.test/huge.jpg": Reason.TOO_LARGE}
    assert (max(consumed_sizes) < 100_000) == is_compressed_per_record


@pytest.mark.parametrize(
    ("index", "removed_byte_count"), [(2, 1000), (1, len(make_warc_gz(make_records_with_oversized_one(0)[2])) - 20)]
)
def test_truncation_in_or_after_an_oversized_record_is_reported(
    site, load_inputs, consumed_sizes, index, removed_byte_count
):
    loaded = load_inputs(
        write_files(site, {"a.warc.gz": make_warc_gz(*make_records_with_oversized_one(index))[:-removed_byte_count]})
    )
    assert loaded.reasons["a.warc.gz"] is Reason.TRUNCATED
