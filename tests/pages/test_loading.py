import hashlib

import numpy as np
import pytest

from gpulinks.errors import InputError, Reason
from gpulinks.io.image_decode import EncodedImage, decode_image
from gpulinks.pages import loading
from gpulinks.pages.loading import load_page
from gpulinks.pages.parser import read_page
from gpulinks.readers.api import open_html_document, open_image_document
from gpulinks.settings import Settings
from tests.support.inputs import encode_image, make_html, make_image, make_jpeg, write_files

DEFAULT_SETTINGS = Settings()


def write_document(directory, images):
    return open_html_document(write_files(directory, images | {"page.html": make_html(*images)}) / "page.html")


def test_min_side_and_max_aspect_boundaries(tmp_path):
    sizes = [(60, 60), (300, 60), (60, 300), (59, 100), (100, 59), (301, 60), (60, 301)]
    document = write_document(tmp_path, {f"{width}-{height}.jpg": make_jpeg(width, height) for width, height in sizes})
    page, skips = load_page(document, DEFAULT_SETTINGS)
    assert [(image.width, image.height) for image in page.images] == sizes[:3]
    assert [skip.reason for skip in skips] == [Reason.TOO_SMALL] * 2 + [Reason.ASPECT] * 2
    assert (skips[0].source, skips[0].page, skips[0].image) == (page.source, "page.html", "59-100.jpg")
    assert len(load_page(document, Settings(pages={"min_side": 59, "max_aspect": 6}))[0].images) == 7


def test_identical_files_get_separate_rows_and_are_decoded_once(tmp_path, monkeypatch):
    data, decoder_calls, on_image_calls = make_jpeg(171, 93), [], []
    monkeypatch.setattr(
        loading, "EncodedImage", lambda *arguments: decoder_calls.append(arguments) or EncodedImage(*arguments)
    )
    page, _ = load_page(
        write_document(tmp_path, {"a.jpg": data, "b.jpg": data}),
        DEFAULT_SETTINGS,
        on_image=lambda: on_image_calls.append(1),
    )
    assert (len(page.images), len(decoder_calls), len(on_image_calls)) == (2, 1, 2)
    for image in page.images:
        assert (image.sha256, image.encoded) == (hashlib.sha256(data).hexdigest(), None)
        assert np.array_equal(image.pixels, decode_image(data, 160).pixels)


def test_defer_jpeg_and_keep_encoded_retain_file_bytes(tmp_path):
    files = {"a.jpg": make_jpeg(), "b.jpg": encode_image(make_image(), progressive=True), "c.jpg": make_jpeg(9, 9)}
    document = write_document(tmp_path, files)
    deferred = load_page(document, DEFAULT_SETTINGS, defer_jpeg=True)[0].images
    assert [(image.pixels is None, image.encoded) for image in deferred] == [(True, files["a.jpg"]), (False, None)]
    retained = load_page(document, DEFAULT_SETTINGS, keep_encoded=True)[0].images
    assert [(image.pixels is None, image.encoded) for image in retained] == [
        (False, files[n]) for n in ("a.jpg", "b.jpg")
    ]


@pytest.mark.parametrize("url_form", ["none", "relative", "absolute", "file URL"])
def test_parsed_page_resolves_images_only_inside_its_directory(tmp_path, monkeypatch, url_form):
    directory = write_files(tmp_path / "my site", {"img/x y.jpg": make_jpeg(), "../secret.jpg": make_jpeg()})
    monkeypatch.chdir(directory if url_form == "none" else tmp_path)
    urls = {
        "relative": "my site/a.html",
        "absolute": str(directory / "a.html"),
        "file URL": (directory / "a.html").as_uri(),
    }
    page, skips = load_page(
        read_page(make_html("img/x%20y.jpg", "../secret.jpg"), urls.get(url_form)), DEFAULT_SETTINGS
    )
    assert [image.name for image in page.images] == ["img/x y.jpg"]
    assert [skip.reason for skip in skips] == [Reason.OUTSIDE_ROOT]


def test_html_file_resolves_images_in_explicit_root(tmp_path):
    write_files(tmp_path, {"a/page.html": make_html("../x.jpg"), "x.jpg": make_jpeg()})
    page, _ = load_page(open_html_document(tmp_path / "a/page.html", tmp_path), DEFAULT_SETTINGS)
    assert (page.name, page.images[0].name) == ("a/page.html", "x.jpg")
    with pytest.raises(InputError, match="does not exist"):
        open_html_document(tmp_path / "absent.html")


def test_image_text_pair_is_loaded(tmp_path):
    for image in (make_jpeg(), write_files(tmp_path, {"x.jpg": make_jpeg()}) / "x.jpg"):
        page, _ = load_page(open_image_document(image, " Der Reiher steht in dem Teich und wartet\n"), DEFAULT_SETTINGS)
        assert (page.name, page.page.paragraphs, page.page.language) == (None, [], "de")
        assert page.images[0].markup.caption == "Der Reiher steht in dem Teich und wartet"
    page, skips = load_page(open_image_document(b"?", None), DEFAULT_SETTINGS)
    assert (page, [skip.reason for skip in skips]) == (None, [Reason.UNDECODABLE])
