"""Directories of HTML files and image files."""

import base64
import gzip
import html
import os
import unicodedata
from urllib.parse import quote, quote_from_bytes

import pytest
from upath import UPath

from gpulinks.errors import Reason
from gpulinks.io.files import MAX_BYTES
from tests.support.inputs import HERON, make_html, make_jpeg, write_files


@pytest.mark.parametrize(
    ("page", "url", "file"),
    [
        ("a/b/page.html", "../x.jpg", "a/x.jpg"),
        ("a/b/page.html", "/x.jpg", "x.jpg"),
        ("page.html", "../site/x.jpg", "x.jpg"),
        ("page.html", "my%20photos/a+b%23.jpg", "my photos/a+b#.jpg"),
        ("50% off #1?/page.html", "x.jpg", "50% off #1?/x.jpg"),
        ("page.html", "a%20b.jpg", "a%20b.jpg"),
        ("page.html", "x.jpg?v=2#top", "x.jpg"),
        ("page.html", "pics\\x.jpg", "pics/x.jpg"),
        ("page.html", "PICS/X.JPG", "pics/x.jpg"),
        ("page.html", "café.jpg", unicodedata.normalize("NFD", "café.jpg")),
        ("Saved page.htm", "./Saved page_files/photo(1)", "Saved page_files/photo(1)"),
        ("index.php?id=3", "show.php?file=a/b.jpg", "show.php?file=a%2Fb.jpg"),
        ("about", "x.jpg?w=9", "x.jpg@w=9"),
        ("a.example/blog/index.html.1", "/img/x.jpg", "a.example/img/x.jpg"),
        ("m/a.example/index.html", "https://cdn.example/x.jpg", "m/cdn.example/x.jpg"),
        ("a.example/index.html", "//www.a.example/x.jpg", "a.example/x.jpg"),
        ("a.example:81/index.html", "http://a.example:81/x.jpg", "a.example:81/x.jpg"),
    ],
)
def test_url_resolves_to_file(site, load_inputs, page, url, file):
    loaded = load_inputs(write_files(site, {page: make_html(url), file: make_jpeg()}))
    assert [(item.name, item.page.paragraphs) for item in loaded.pages] == [(page, [HERON])]
    assert loaded.sizes == {file: (120, 80)}
    assert not loaded.skips


def test_input_directory_named_after_a_host_resolves_its_urls(tmp_path, load_inputs):
    files = {
        "page.html": make_html("https://a.example/x.jpg", "https://b.example/y.jpg"),
        "x.jpg": make_jpeg(),
        "y.jpg": make_jpeg(),
    }
    loaded = load_inputs(write_files(tmp_path / "a.example", files))
    assert list(loaded.sizes) == ["x.jpg"]
    assert loaded.reasons == {"https://b.example/y.jpg": Reason.MISSING}


def test_file_name_with_query_takes_precedence(site, load_inputs):
    files = {"page.html": make_html("x.jpg?w=200"), "x.jpg": make_jpeg(), "x.jpg?w=200": make_jpeg(200)}
    assert load_inputs(write_files(site, files)).sizes == {"x.jpg?w=200": (200, 80)}


def test_best_decodable_candidate_is_loaded_once(site, load_inputs):
    tag = '<img src="small.jpg" srcset="gone.jpg 900w, broken.jpg 600w, large.jpg 300w, small.jpg 120w">'
    files = {
        "page.html": make_html(tag, "large.jpg?again"),
        "broken.jpg": b"?",
        "large.jpg": make_jpeg(300),
        "small.jpg": make_jpeg(),
    }
    loaded = load_inputs(write_files(site, files))
    assert loaded.sizes == {"large.jpg": (300, 80)}
    assert not loaded.skips


def test_image_without_usable_candidate_is_skipped_once(site, load_inputs):
    files = {"page.html": make_html('<img src="mouse.jpg" srcset="gone.jpg 900w">'), "mouse.jpg": make_jpeg(20, 20)}
    assert [(skip.image, skip.reason) for skip in load_inputs(write_files(site, files)).skips] == [
        ("mouse.jpg", Reason.TOO_SMALL)
    ]


def test_data_urls_are_decoded_and_get_short_names(site, load_inputs):
    wrapped = "data:image/jpeg;base64," + base64.encodebytes(make_jpeg(400, 400)).decode().replace("+", "&#43;")
    escaped = "data:image/jpeg," + quote_from_bytes(make_jpeg(410, 400))
    loaded = load_inputs(
        write_files(site, {"page.html": make_html(wrapped, escaped, "data:image/png;base64," + "A" * 4001)})
    )
    assert list(loaded.sizes.values()) == [(400, 400), (410, 400)]
    assert list(loaded.reasons.values()) == [Reason.UNDECODABLE]
    assert max(map(len, [*loaded.sizes, *loaded.reasons, *(image.locator for image in loaded.images)])) < 100


@pytest.mark.parametrize(
    "url",
    [
        "../secret.jpg",
        "../../../../../../../../../..{parent}/secret.jpg",
        "a/..%2f..%2fsecret.jpg",
        "%2e%2e/secret.jpg",
        "/..%2fsecret.jpg",
        "..\\secret.jpg",
        "../site-two/secret.jpg",
        "file://{parent}/secret.jpg",
        "link.jpg",
        "LINK.jpg",
        "linked/secret.jpg",
    ],
)
def test_paths_outside_the_input_directory_are_not_read(site, load_inputs, url):
    write_files(
        site.parent,
        {"secret.jpg": make_jpeg(), "site-two/secret.jpg": make_jpeg(), "site-two/page.html": make_html("secret.jpg")},
    )
    (site / "link.jpg").symlink_to("../secret.jpg")
    (site / "linked").symlink_to("../site-two")
    loaded = load_inputs(write_files(site, {"page.html": make_html(url.format(parent=site.parent))}))
    assert not loaded.images
    assert [skip.reason for skip in loaded.skips if skip.page == "page.html"] == [Reason.OUTSIDE_ROOT]


def test_symlinks_inside_the_input_are_followed(site, load_inputs):
    write_files(
        site,
        {"page.html": make_html("link.jpg", "loop/real/y.jpg"), "real/x.jpg": make_jpeg(), "real/y.jpg": make_jpeg()},
    )
    (site / "link.jpg").symlink_to("real/x.jpg")
    (site / "loop").symlink_to(".")
    (site.parent / "alias").symlink_to(site)
    assert list(load_inputs(site.parent / "alias").sizes) == ["link.jpg", "loop/real/y.jpg"]


def test_external_image_and_sidecar_symlinks_are_skipped(site, load_inputs):
    write_files(site.parent, {"secret.jpg": make_jpeg(), "secret.txt": "A secret", "site/a.jpg": make_jpeg()})
    (site / "b.jpg").symlink_to("../secret.jpg")
    (site / "a.txt").symlink_to("../secret.txt")
    loaded = load_inputs(site)
    assert loaded.captions == {"a.jpg": None}
    assert loaded.reasons == {"a.txt": Reason.OUTSIDE_ROOT, "b.jpg": Reason.OUTSIDE_ROOT}
    assert load_inputs(site / "a.jpg").captions == {"a.jpg": None}


def test_non_regular_files_are_reported_as_missing(site, load_inputs):
    os.mkfifo(site / "pipe.jpg")
    loaded = load_inputs(
        write_files(site, {"page.html": make_html("pipe.jpg", "folder", "a%00.jpg", "n" * 5000), "folder/x": ""})
    )
    assert [skip.reason for skip in loaded.skips] == [Reason.UNSUPPORTED] + [Reason.MISSING] * 4


def test_non_utf8_file_names_are_escaped(site, load_inputs):
    loaded = load_inputs(
        write_files(
            site, {os.fsdecode(b"caf\xe9.html"): make_html("caf%E9.jpg"), os.fsdecode(b"caf\xe9.jpg"): make_jpeg()}
        )
    )
    assert (loaded.pages[0].name + loaded.images[0].name + loaded.images[0].locator).encode().isascii()


def test_compressed_pages_are_read_and_size_limited(site, load_inputs, monkeypatch):
    monkeypatch.setattr("gpulinks.io.files.MAX_BYTES", 1 << 20)
    page = gzip.compress(make_html("x.jpg"))
    files = {"a.html.gz": page, "cut.html.gz": page[:-20], "bomb.html.gz": gzip.compress(bytes(3 << 20))}
    loaded = load_inputs(write_files(site, files | {"x.jpg": make_jpeg()}))
    assert list(loaded.sizes) == ["x.jpg"]
    assert loaded.reasons == {"cut.html.gz": Reason.TRUNCATED, "bomb.html.gz": Reason.TOO_LARGE}


def test_oversized_image_file_is_skipped(site, load_inputs):
    write_files(site, {"page.html": make_html("huge.jpg"), "huge.jpg": make_jpeg()})
    os.truncate(site / "huge.jpg", MAX_BYTES + 1)
    assert load_inputs(site).reasons == {"huge.jpg": Reason.TOO_LARGE}


def test_network_error_propagates_instead_of_skipping_the_image(site, load_inputs, monkeypatch):
    def raise_connection_reset(*_):
        raise ConnectionResetError

    monkeypatch.setattr("gpulinks.readers.base.read_range", raise_connection_reset)
    with pytest.raises(ConnectionResetError):
        load_inputs(write_files(site, {"x.jpg": make_jpeg()}))


def test_single_page_input_resolves_images_and_ignores_sibling_pages(site, load_inputs):
    write_files(site, {"a.html": make_html("img/x.jpg"), "b.html": make_html("img/x.jpg"), "img/x.jpg": make_jpeg()})
    assert [(page.name, page.images[0].name) for page in load_inputs(site / "a.html").pages] == [
        ("a.html", "img/x.jpg")
    ]


def test_text_sidecars_become_captions(site, load_inputs):
    texts = {"a.txt": "\ufeffA heron\r\n", "b.TXT": "Un héron".encode("utf-16"), "c.png.txt": "Tram", "e.txt": ""}
    texts |= {"g.caption": "Kite", "h.jpg.json": '{"caption": ["A", "clock"]}'}
    images = dict.fromkeys(["a.jpg", "b.JPG", "c.png", "d.jpg", "e.jpg", "g.jpg", "h.jpg", "._a.jpg"], make_jpeg()) | {
        "f.jpg": make_jpeg(9, 9)
    }
    loaded = load_inputs(write_files(site, texts | images))
    assert loaded.captions == {
        "a.jpg": "A heron",
        "b.JPG": "Un héron",
        "c.png": "Tram",
        "d.jpg": None,
        "e.jpg": None,
        "g.jpg": "Kite",
        "h.jpg": "A clock",
    }
    assert [(page.name, page.page.paragraphs) for page in loaded.pages] == [(None, [])] * 7
    assert loaded.reasons == {"f.jpg": Reason.TOO_SMALL}


def test_only_captioned_images_are_standalone_in_an_input_with_pages(site, load_inputs):
    files = {"page.html": make_html(), "unused.jpg": make_jpeg(), "pair.jpg": make_jpeg(), "pair.txt": "A heron"}
    assert load_inputs(write_files(site, files)).captions == {"pair.jpg": "A heron"}


def test_image_referenced_by_a_page_is_not_standalone(site, load_inputs):
    files = dict.fromkeys(["x y.jpg", "a/x y.jpg"], make_jpeg()) | dict.fromkeys(["x y.txt", "a/x y.txt"], "A heron")
    loaded = load_inputs(write_files(site, files | {"a/page.html": make_html("../x%20y.jpg?v=1")}))
    assert [(page.name, page.images[0].name) for page in loaded.pages] == [
        ("a/page.html", "x y.jpg"),
        (None, "a/x y.jpg"),
    ]


def test_unsupported_archives_are_reported(site, load_inputs):
    loaded = load_inputs(
        write_files(site, {"page.html": make_html(), "a.webarchive": "", "a.warc.zst": "", "style.css": ""})
    )
    assert loaded.reasons == {"a.webarchive": Reason.UNSUPPORTED, "a.warc.zst": Reason.UNSUPPORTED}


def test_input_on_fsspec_file_system_is_read(tmp_path, load_inputs):
    files = {"a/page.html": make_html("../img/x y.jpg", "gone.jpg", "../../out.jpg"), "img/x y.jpg": make_jpeg()}
    root = write_files(
        UPath(f"memory://{tmp_path.name}/site"),
        files | {"b.jpg": make_jpeg(), "b.txt": "Tram", "../out.jpg": make_jpeg()},
    )
    loaded = load_inputs(root)
    assert loaded.captions == {"img/x y.jpg": None, "b.jpg": "Tram"}
    assert loaded.reasons == {"a/gone.jpg": Reason.MISSING, "../out.jpg": Reason.OUTSIDE_ROOT}


@pytest.mark.parametrize(
    ("head", "url", "file"),
    [
        ('<link rel="canonical" href="https://its.test/p/">', "http://www.its.test/img/a%20b.jpg?v=1", "img/a b.jpg"),
        ('<meta property="og:url" content="https://its.test/x/y/">', "//its.test/x/y/img/a.jpg", "p/img/a.jpg"),
        ('<base href="https://its.test/img/">', "a.jpg", "img/a.jpg"),
    ],
)
def test_saved_site_resolves_absolute_urls_of_its_own_host(site, load_inputs, head, url, file):
    foreign, absent = f"https://other.test/{file}".replace(" ", "%20"), "https://its.test/absent.jpg"
    loaded = load_inputs(
        write_files(site, {"p/page.html": make_html(url, foreign, absent, head=head), file: make_jpeg()})
    )
    assert list(loaded.sizes) == [file]
    assert loaded.reasons == {foreign: Reason.MISSING, absent: Reason.MISSING}


SVG = "<svg xmlns='http://www.w3.org/2000/svg' width='200' height='200'>\r\n<circle r='90' fill='rgb(9, 0, 0)'/></svg>"


@pytest.mark.parametrize(
    "markup",
    [
        f'<img src="data:image/svg+xml;utf8,{SVG}">',
        f"<img src='data:image/svg+xml,{SVG.replace(chr(39), chr(34))}'>",
        f"""<img src="data:image/svg+xml,{quote(SVG, safe="'/= ()")}">""",
        f'<img src="data:image/svg+xml,{html.escape(SVG)}">',
        '<iframe srcdoc="{}"></iframe>'.format(html.escape(f'<img src="data:image/svg+xml,{SVG}">')),
    ],
    ids=range(5),
)
def test_svg_data_url_can_be_reread(site, load_inputs, markup):
    (image,) = load_inputs(write_files(site, {"page.html": f"<p>{HERON}</p>{markup}"})).images
    assert image.name.startswith("data:image/svg+xml,")


@pytest.mark.parametrize(
    "content",
    [
        b"<!-- " + b"licence " * 1000 + b"-->" + make_html("a.jpg"),
        b"\n" * 3000 + make_html("a.jpg"),
        make_html("a.jpg").decode().encode("utf-16"),
    ],
    ids=["comment", "whitespace", "utf-16"],
)
def test_page_is_detected_by_content(site, load_inputs, content):
    loaded = load_inputs(write_files(site, {"index.html.en": content, "a.jpg": make_jpeg()}))
    assert (len(loaded.pages), list(loaded.sizes), loaded.unused) == (1, ["a.jpg"], [])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.CAPTION", "A heron fishes"),
        ("a.text", "A heron fishes"),
        ("a.JSON", '{"Caption": "A heron fishes"}'),
        ("a.json", '["A heron", "fishes"]'),
        ("a.json", '"A heron fishes"'),
        ("a.json", '{"captions": [{"id": 1, "caption": "A heron"}, null, {"text": "fishes"}]}'),
        ("a.json", '{"sentences": [{"raw": "A heron fishes", "tokens": ["a"]}]}'),
        ("a.jpg.json", '{"alt": "A bird", "description": "A heron fishes"}'),
    ],
)
def test_sidecar_form_gives_the_caption(site, load_inputs, name, content):
    loaded = load_inputs(write_files(site, {"a.jpg": make_jpeg(), name: content}))
    assert (loaded.captions, loaded.unused) == ({"a.jpg": "A heron fishes"}, [])
