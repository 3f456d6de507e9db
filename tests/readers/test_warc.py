import base64
import errno
import gzip
import hashlib
import io
import random
import zlib
from pathlib import Path

import brotli
import pytest
from upath import UPath
from warcio.archiveiterator import ArchiveIterator
from warcio.warcwriter import WARCWriter

from gpulinks.errors import Reason
from gpulinks.planning.planner import create_plan
from gpulinks.readers.api import reread_image
from tests.support import inputs
from tests.support.inputs import (
    HERON,
    compute_payload_digest,
    make_html,
    make_jpeg,
    make_page_response,
    make_warc_gz,
    make_warc_response,
    write_files,
)

SITE = "https://a.example/"
PAGE, IMAGE = make_page_response(SITE, "x.jpg"), make_warc_response(SITE + "x.jpg", make_jpeg())
EXPECTED_SIZES = {SITE + "x.jpg": (120, 80)}
CORPUS = Path(__file__).parents[3] / "shared/corpora/warc"
ARCHIVE_BUILDERS = {
    "plain": lambda *records: b"".join(records),
    "by record": make_warc_gz,
    "whole": lambda *records: gzip.compress(b"".join(records)),
}


def encode_chunked(body):
    return b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in (body[:70], body[70:], b""))


@pytest.mark.parametrize("compression", ARCHIVE_BUILDERS)
def test_images_are_found_before_and_after_the_page_and_in_other_files(site, load_inputs, compression):
    build_archive, embedded = (
        ARCHIVE_BUILDERS[compression],
        "data:;base64," + base64.b64encode(make_jpeg(300, 300)).decode(),
    )
    page = make_page_response(SITE, "x.jpg", "y.jpg", "z.jpg", embedded)
    files = {
        "1.warc.gz": build_archive(IMAGE, page, make_warc_response(SITE + "y.jpg", make_jpeg(130))),
        "more/2.warc": build_archive(
            make_warc_response(SITE + "style.css", b"p{}", "text/css"),
            make_warc_response(SITE + "z.jpg", make_jpeg(140)),
        ),
    }
    loaded = load_inputs(write_files(site, files))
    assert [page.name for page in loaded.pages] == [SITE]
    assert [image.width for image in loaded.images] == [120, 130, 140, 300]
    assert reread_image(loaded.pages[0].source, loaded.images[2].locator) == (make_jpeg(140), None)
    assert not loaded.skips


@pytest.mark.parametrize(
    ("headers", "encode"),
    [
        (["Transfer-Encoding: chunked", "Content-Encoding: gzip"], lambda body: encode_chunked(gzip.compress(body))),
        (["content-encoding: X-GZIP"], gzip.compress),
        (["Content-Encoding: br"], brotli.compress),
        (["Content-Encoding: deflate"], zlib.compress),
        (["Content-Encoding: deflate"], lambda body: zlib.compress(body, wbits=-15)),
        (["Content-Encoding: gzip, br"], lambda body: brotli.compress(gzip.compress(body))),
        (["Transfer-Encoding: chunked", "Content-Encoding: gzip"], bytes),
        (["Content-Encoding: br"], bytes),
        (["Content-Encoding: UTF-8"], bytes),
    ],
)
def test_transfer_and_content_encodings_are_decoded(site, load_inputs, headers, encode):
    page = make_warc_response(SITE, encode(make_html("x.jpg")), "text/html", http_headers=headers)
    assert (
        load_inputs(
            write_files(
                site, {"a.warc": page + make_warc_response(SITE + "x.jpg", encode(make_jpeg()), http_headers=headers)}
            )
        ).sizes
        == EXPECTED_SIZES
    )


@pytest.mark.parametrize("compression", ARCHIVE_BUILDERS)
def test_bodies_larger_than_any_buffer(site, load_inputs, compression):
    data, build_archive = make_jpeg() + random.Random(0).randbytes(1_500_000), ARCHIVE_BUILDERS[compression]
    encoded_record = make_warc_response(
        SITE + "y.jpg", encode_chunked(gzip.compress(data)), http_headers=["Transfer-Encoding: gzip, chunked"]
    )
    content = build_archive(make_page_response(SITE, "x.jpg", "y.jpg")) + build_archive(
        make_warc_response(SITE + "x.jpg", data), encoded_record
    )
    loaded = load_inputs(write_files(site, {"a.warc": content}))
    assert [image.sha256 for image in loaded.images] == [hashlib.sha256(data).hexdigest()] * 2


def test_content_type_charset_is_applied(site, load_inputs):
    page = make_warc_response(SITE, f"<p>Привет {HERON}</p>".encode("koi8-r"), "TEXT/HTML; charset=KOI8-R")
    assert load_inputs(write_files(site, {"a.warc": page})).pages[0].page.paragraphs == [f"Привет {HERON}"]


@pytest.mark.parametrize(
    ("image_url", "record_url"),
    [
        ("x.jpg", "<https://a.example/x.jpg>"),
        ("x.jpg", "https://a.example/b/.././x.jpg"),
        ("x.jpg", "http://WWW.A.example:80/x.jpg"),
        ("a b~é.jpg", "https://a.example/a%20b%7e%c3%a9.jpg"),
        ("a%20%C3%A9.jpg", "https://a.example/a é.jpg"),
        ("x?b=1,2&amp;a=c+d#top", "https://a.example/x?a=c%20d&b=1%2C2"),
        ("//bücher.example/x.jpg", "https://bücher.example/x.jpg"),
    ],
)
def test_equivalent_urls_resolve_to_the_same_record(site, load_inputs, image_url, record_url):
    assert (
        len(
            load_inputs(
                write_files(
                    site, {"a.warc": make_page_response(SITE, image_url) + make_warc_response(record_url, make_jpeg())}
                )
            ).images
        )
        == 1
    )


def test_exact_url_and_same_file_take_precedence(site, load_inputs):
    others = (
        make_warc_response("http://a.example/x.jpg", make_jpeg(130)),
        make_warc_response(SITE + "x.jpg?w=1", make_jpeg(140)),
    )
    files = {
        "0.warc": make_warc_response(SITE + "x.jpg", make_jpeg(150)),
        "1.warc.gz": make_warc_gz(*others, PAGE, IMAGE),
    }
    assert load_inputs(write_files(site, files)).sizes == EXPECTED_SIZES


def test_redirects_are_followed_and_error_responses_are_missing(site, load_inputs):
    def make_redirect(source, target):
        return make_warc_response(SITE + source, make_html(), "text/html", 301, [f"Location: {target}"])

    records = [
        make_page_response(SITE, "old.jpg", "loop.jpg", "gone.jpg", "retried.jpg", "part.jpg"),
        *(make_redirect("old.jpg", "/a/new.jpg"), make_redirect("a/new.jpg", "../x.jpg"), IMAGE),
        *(make_redirect("loop.jpg", "pool.jpg"), make_redirect("pool.jpg", "loop.jpg")),
        make_warc_response(SITE + "gone.jpg", make_jpeg(), status=404),
        make_warc_response(SITE + "part.jpg", make_jpeg()[:99], status=206),
        *(
            make_warc_response(SITE + "retried.jpg", status=503),
            make_warc_response(SITE + "retried.jpg", make_jpeg(130)),
        ),
    ]
    loaded = load_inputs(write_files(site, {"a.warc.gz": make_warc_gz(*records)}))
    assert len(loaded.pages) == 1
    assert loaded.sizes == {SITE + "old.jpg": (120, 80), SITE + "retried.jpg": (130, 80)}
    assert loaded.reasons == {SITE + name: Reason.MISSING for name in ("loop.jpg", "gone.jpg", "part.jpg")}
    assert "404" in loaded.skips[1].detail


def test_revisit_records_resolve_by_digest_or_url(site, load_inputs):
    def make_revisit(name, body, content_type="image/jpeg", **warc_headers):
        return make_warc_response(
            SITE + name,
            b"",
            content_type,
            record_type="revisit",
            warc_headers={"WARC-Payload-Digest": body} | warc_headers,
        )

    page = make_html("by-digest.jpg", "by-url.jpg", "lost.jpg")
    later = [
        make_revisit("by-digest.jpg", compute_payload_digest(make_jpeg())),
        make_revisit("by-url.jpg", None, **{"WARC-Refers-To-Target-URI": SITE + "y.jpg"}),
        make_revisit("lost.jpg", "sha1:0"),
        make_revisit("", compute_payload_digest(page), "text/html"),
        make_revisit("copy", compute_payload_digest(page), "text/html"),
    ]
    first = make_warc_gz(
        make_warc_response(SITE, page, "text/html"), IMAGE, make_warc_response(SITE + "y.jpg", make_jpeg(130))
    )
    loaded = load_inputs(write_files(site, {"1.warc.gz": first, "2.warc.gz": make_warc_gz(*later)}))
    assert [(item.name, [image.width for image in item.images]) for item in loaded.pages] == [
        (SITE, [120, 130]),
        (SITE + "copy", [120, 130]),
    ]
    assert loaded.reasons == {SITE + "lost.jpg": Reason.MISSING}


def test_warcio_resource_records_are_read(site, load_inputs):
    with (site / "a.warc.gz").open("wb") as stream:
        writer = WARCWriter(stream)
        writer.write_record(writer.create_warcinfo_record("a.warc.gz", {"software": "test"}))
        for url, body, media_type in [
            (SITE, make_html("x.jpg"), "text/html"),
            (SITE + "x.jpg", make_jpeg(), "image/jpeg"),
        ]:
            writer.write_record(
                writer.create_warc_record(url, "resource", io.BytesIO(body), warc_content_type=media_type)
            )
    assert load_inputs(site / "a.warc.gz").sizes == EXPECTED_SIZES


def test_archived_page_reads_no_local_file(site, load_inputs):
    files = {"x.jpg": make_jpeg(), "a.warc": make_page_response(SITE, "x.jpg", (site / "x.jpg").as_uri())}
    assert not load_inputs(write_files(site, files) / "a.warc").images


@pytest.mark.parametrize("compression", ARCHIVE_BUILDERS)
def test_truncation_at_any_offset_is_reported_and_preserves_complete_records(site, tmp_path, compression):
    last = make_warc_response(SITE + "y.jpg", make_jpeg(300, 300))
    archive, start = ARCHIVE_BUILDERS[compression](PAGE, IMAGE, last), len(ARCHIVE_BUILDERS[compression](PAGE, IMAGE))
    start += 300 if compression == "whole" else 0
    for end in [*range(start + 1, start + 330, 7), *range(start + 330, len(archive) - 5, 401), len(archive) - 5]:
        loaded = inputs.load_inputs(tmp_path / str(end), write_files(site, {"a.warc.gz": archive[:end]}))
        assert (loaded.sizes, loaded.reasons) == (EXPECTED_SIZES, {"a.warc.gz": Reason.TRUNCATED}), end - start


@pytest.mark.parametrize("compression", ["plain", "by record"])
@pytest.mark.parametrize(
    "corrupt_record", [lambda record: record[:400], lambda record: record[:9] + bytes(50) + record[59:]]
)
def test_scan_resynchronizes_after_a_corrupt_record(site, load_inputs, compression, corrupt_record):
    build_archive = ARCHIVE_BUILDERS[compression]
    corrupt_data = corrupt_record(build_archive(make_warc_response(SITE + "y.jpg", make_jpeg(130))))
    loaded = load_inputs(
        write_files(
            site,
            {"a.warc.gz": build_archive(PAGE) + corrupt_data + build_archive(IMAGE, make_page_response(SITE + "2"))},
        )
    )
    assert (loaded.sizes, len(loaded.pages), list(loaded.reasons)) == (EXPECTED_SIZES, 2, ["a.warc.gz"])


def test_decompressed_body_size_is_limited(site, load_inputs, monkeypatch):
    monkeypatch.setattr("gpulinks.io.files.MAX_BYTES", 1 << 20)
    bomb = make_warc_response(
        SITE + "bomb", gzip.compress(bytes(3 << 20)), "text/html", http_headers=["Content-Encoding: gzip"]
    )
    loaded = load_inputs(write_files(site, {"a.warc.gz": make_warc_gz(bomb, PAGE, IMAGE)}))
    assert (loaded.sizes, loaded.reasons) == (EXPECTED_SIZES, {SITE + "bomb": Reason.TOO_LARGE})


def test_decompressed_file_size_is_limited(site, load_inputs, monkeypatch):
    monkeypatch.setattr("gpulinks.io.files.MAX_BYTES", 1 << 20)
    loaded = load_inputs(
        write_files(site, {"a.warc.gz": gzip.compress(PAGE + IMAGE + make_warc_response(SITE + "0", bytes(9 << 20)))})
    )
    assert (loaded.sizes, loaded.reasons) == (EXPECTED_SIZES, {"a.warc.gz": Reason.TOO_LARGE})


@pytest.mark.parametrize(
    "error", [ConnectionResetError(), OSError(errno.EBUSY, "Slow down"), OSError(errno.ENOTCONN, "")]
)
def test_network_error_propagates_instead_of_being_reported_as_corruption(site, load_inputs, monkeypatch, error):
    class FailingStream(io.BytesIO):
        def read(self, size=-1):
            if self.tell() > 3:
                raise error
            return super().read(size)

    write_files(site, {"a.warc": PAGE + IMAGE * 99})
    monkeypatch.setattr("gpulinks.readers.warc.open_file", lambda path: FailingStream(Path(path).read_bytes()))
    with pytest.raises(OSError):  # noqa: PT011
        load_inputs(site)


def test_serialized_shard_stays_small_with_many_records(site, tmp_path, load_inputs):
    images = [make_warc_response(f"{SITE}{index}.jpg", make_jpeg()) for index in range(700)]
    write_files(
        site, {"a.warc": make_page_response(SITE, *(f"{index}.jpg" for index in range(0, 700, 3))) + b"".join(images)}
    )
    assert not load_inputs(site).skips
    assert len(create_plan([site], tmp_path / "work").shards[0].to_json()) < 1000


def test_input_on_fsspec_file_system_is_read(tmp_path):
    root = UPath(f"memory://{tmp_path.name}")
    write_files(
        root / "in",
        {"1.warc.gz": make_warc_gz(PAGE), "2.warc.gz": gzip.compress(make_warc_response(SITE + "0") + IMAGE)},
    )
    assert inputs.load_inputs(root / "work", root / "in").sizes == EXPECTED_SIZES


@pytest.mark.skipif(not CORPUS.exists(), reason="needs the shared corpora")
@pytest.mark.parametrize("name", ["example.warc.gz", "iana.warc.gz", "whirlwind.warc.gz"])
def test_real_archives_are_read_to_their_end(load_inputs, name):
    with (CORPUS / name).open("rb") as stream:
        expected = {
            record.rec_headers["WARC-Target-URI"]
            for record in ArchiveIterator(stream)
            if record.rec_type == "response" and record.http_headers.get_statuscode() == "200"
            if "text/html" in record.http_headers.get_header("Content-Type", "")
        }
    loaded = load_inputs(CORPUS / name)
    assert {page.name for page in loaded.pages} == expected
    assert len(loaded.images) + len(loaded.skips) == sum(len(page.page.images) for page in loaded.pages)


def test_partial_and_empty_captures_do_not_hide_a_complete_one(site, load_inputs):
    url, data = "https://a.example/", make_jpeg()
    ranges = {"whole": f"0-{len(data) - 1}/{len(data)}", "part": f"0-{len(data) - 1}/{len(data) + 9}"}
    records = [
        make_page_response(url, *ranges, "head", "empty"),
        *(
            make_warc_response(url + name, data, status=206, http_headers=[f"Content-Range: bytes {ranges[name]}"])
            for name in ranges
        ),
        *(make_warc_response(url + name, body) for name, body in [("head", b""), ("head", data), ("empty", b"")]),
    ]
    loaded = load_inputs(write_files(site, {"a.warc": b"".join(records)}))
    assert list(loaded.sizes) == [url + "whole", url + "head"]
    assert [skip.detail for skip in loaded.skips] == ["archived with HTTP status 206", "archived without a body"]
