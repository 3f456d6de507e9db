"""Zip archives (also EPUB and WACZ) and MHTML files."""

import base64
import io
import quopri
import random
import zipfile

import pytest
from upath import UPath

from gpulinks.errors import InputError, Reason
from tests.support.inputs import (
    HERON,
    make_html,
    make_jpeg,
    make_json_lines,
    make_page_response,
    make_tar,
    make_warc_gz,
    make_warc_response,
    write_files,
)

URL = "https://a.example/"
METHODS = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]


def make_zip(files, method=zipfile.ZIP_DEFLATED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return stream.getvalue()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["a.zip", "book.EPUB", "page.html.zip"])
def test_pages_and_captioned_images_are_read_without_unpacking(site, tmp_path, load_inputs, name, method):
    files = {
        "text/1.xhtml": make_html("../IMG/h%C3%A9ron.jpg", "/img/b.jpg", "gone.jpg"),
        "img/héron.jpg": make_jpeg(),
        "img/b.jpg": make_jpeg(130),
        "pairs\\c.jpg": make_jpeg(140),
        "pairs/c.txt": "A tram",
        "mimetype": "application/epub+zip",
    }
    write_files(site, {name: make_zip(files, method)})
    for source in (site, site / name):
        loaded = load_inputs(source)
        assert [page.name for page in loaded.pages] == [f"{name}/text/1.xhtml", None]
        expected = {"img/héron.jpg": None, "img/b.jpg": None, "pairs/c.jpg": "A tram"}
        assert loaded.captions == {f"{name}/{member}": caption for member, caption in expected.items()}
        assert loaded.reasons == {f"{name}/text/gone.jpg": Reason.MISSING}
        assert list(loaded.unused_details) == [f"{name}/mimetype"]
    assert not (tmp_path / "work").exists()


@pytest.mark.parametrize(
    ("member", "cell"),
    [("a.jpg", "a.jpg"), ("a.jpg", "images/a.jpg"), ("b/a.jpg", "b/a.jpg"), ("a.jpg", "images.zip/a.jpg")],
)
@pytest.mark.parametrize(("name", "make_archive"), [("images.zip", make_zip), ("images.tar", make_tar)])
def test_list_finds_its_images_in_an_archive_beside_it(site, load_inputs, name, make_archive, member, cell):
    row = {"file_name": cell if name.endswith("zip") else cell.replace(".zip", ""), "text": "A heron"}
    loaded = load_inputs(
        write_files(site, {name: make_archive({member: make_jpeg()}), "a.jsonl": make_json_lines(row)})
    )
    assert (list(loaded.captions.values()), loaded.skips, loaded.unused) == (["A heron"], [], [])


@pytest.mark.parametrize("method", METHODS)
def test_archives_and_tables_in_a_zip_are_read(tmp_path, load_inputs, method):
    files = {
        "archive/data.warc.gz": make_warc_gz(
            make_page_response(URL, "x.jpg"), make_warc_response(URL + "x.jpg", make_jpeg())
        ),
        "a.tar": make_tar({"a.jpg": make_jpeg(), "a.txt": "Heron"}),
        "list.csv": "image,text\nb.jpg,Tram\n",
        "b.jpg": make_jpeg(),
    }
    for root in (tmp_path / "local", UPath(f"memory://{tmp_path.name}")):
        loaded = load_inputs(write_files(root, {"a.wacz": make_zip(files, method)}) / "a.wacz")
        assert loaded.captions == {URL + "x.jpg": None, "a.wacz/a.tar/a.jpg": "Heron", "a.wacz/b.jpg": "Tram"}
        assert not loaded.skips


def test_changed_member_invalidates_its_shard(site, load_inputs):
    files = {"a.html": make_html("x.jpg"), "x.jpg": make_jpeg()}
    finished = load_inputs(write_files(site, {"a.zip": make_zip(files)})).provenances
    assert not load_inputs(site, finished=finished).pages
    write_files(site, {"a.zip": make_zip(files | {"x.jpg": make_jpeg(130)})})
    assert load_inputs(site, finished=finished).sizes == {"a.zip/x.jpg": (130, 80)}


def test_unusable_archives_and_members_are_reported(site, load_inputs, monkeypatch):
    monkeypatch.setattr("gpulinks.io.files.MAX_BYTES", 1 << 20)
    valid = make_zip({"a.jpg": make_jpeg(), "../b.jpg": make_jpeg(), "inner.zip": make_zip({"c.jpg": make_jpeg()})})
    files = {
        "a.zip": valid,
        "cut.zip": make_zip({"a.jpg": make_jpeg()})[:-30],
        "large.zip": make_zip({"a.jpg": bytes(8 << 20)}),
    }
    loaded = load_inputs(write_files(site, files))
    assert list(loaded.sizes) == ["a.zip/a.jpg"]
    assert loaded.reasons == {
        "cut.zip": Reason.UNREADABLE,
        "large.zip": Reason.TOO_LARGE,
        "a.zip/../b.jpg": Reason.UNREADABLE,
        "a.zip/inner.zip": Reason.UNSUPPORTED,
    }
    with pytest.raises(InputError, match="unpacks to more than 200 times"):
        load_inputs(site / "large.zip")


def test_link_to_a_zip_outside_the_input_is_not_followed(site, load_inputs):
    write_files(site.parent, {"secret.zip": make_zip({"x.jpg": make_jpeg()}), "site/a.html": make_html("a.zip/x.jpg")})
    (site / "a.zip").symlink_to("../secret.zip")
    assert set(load_inputs(site).reasons.values()) == {Reason.OUTSIDE_ROOT}


def make_mhtml(page_url, *images):
    markup = make_html("img/a%20b.jpg", "cid:two@mhtml", "gone.jpg")
    parts = [
        (f"Content-Type: text/html\r\nContent-Location: {page_url}", "quoted-printable", quopri.encodestring(markup))
    ]
    parts += [(header, "base64", base64.encodebytes(make_jpeg(width))) for header, width in images]
    head = (
        'From: <Saved by Blink>\r\nMIME-Version: 1.0\r\nContent-Type: multipart/related;\r\n\tboundary="--B--"\r\n\r\n'
    )
    body = (
        f"----B--\r\n{header}\r\nContent-Transfer-Encoding: {coding}\r\n\r\n".encode() + data + b"\r\n"
        for header, coding, data in parts
    )
    return head.encode() + b"".join(body) + b"----B----\r\n"


MHTML = make_mhtml(URL, (f"Content-Location: {URL}img/a b.jpg", 130), ("Content-ID: <two@mhtml>", 140))


@pytest.mark.parametrize("name", ["a.mhtml", "saved"])
def test_mhtml_images_resolve_to_its_own_parts(site, load_inputs, name):
    loaded = load_inputs(write_files(site, {name: MHTML, "gone.jpg": make_jpeg()}))
    assert [(page.name, page.site, page.page.paragraphs) for page in loaded.pages] == [(name, "a.example", [HERON])]
    assert loaded.sizes == {URL + "img/a%20b.jpg": (130, 80), "cid:two@mhtml": (140, 80)}
    assert loaded.reasons == {URL + "gone.jpg": Reason.MISSING}


def test_truncated_mhtml_keeps_its_complete_parts(site, load_inputs):
    loaded = load_inputs(write_files(site, {"a.mht": MHTML[:-1500]}))
    assert (list(loaded.sizes.values()), loaded.reasons["a.mht"]) == ([(130, 80)], Reason.TRUNCATED)


@pytest.mark.parametrize("name", ["a.zip", "a.mht"])
def test_corrupt_bytes_give_rows_or_skips(site, load_inputs, name):
    rng = random.Random(0)
    valid = MHTML if name == "a.mht" else make_zip({"a.html": make_html("x.jpg"), "x.jpg": make_jpeg(64, 64)})
    for index in range(60):
        data = bytearray(valid)
        for _ in range(3):
            data[rng.choice([rng.randrange(400), -rng.randrange(1, 140)])] = rng.randrange(256)
        loaded = load_inputs(write_files(site / str(index), {name: bytes(data), "b.html": make_html()}))
        assert len(loaded.pages) > 1 or loaded.skips or loaded.unused


def test_deep_paths_and_unbounded_compression_methods_are_skipped(site, load_inputs):
    deep_name = "a/" * 20_000 + "x.jpg"
    files = {
        "a.zip": make_zip({deep_name: make_jpeg(), "x.jpg": make_jpeg()}),
        "b.zip": make_zip({"x.jpg": make_jpeg()}, zipfile.ZIP_BZIP2),
    }
    loaded = load_inputs(write_files(site, files))
    assert list(loaded.sizes) == ["a.zip/x.jpg"]
    assert loaded.reasons == {f"a.zip/{deep_name}": Reason.UNREADABLE, "b.zip/x.jpg": Reason.UNREADABLE}
