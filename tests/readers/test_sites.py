"""Inference of a saved page's site."""

import pytest

from gpulinks.errors import Reason
from gpulinks.pages.loading import load_page
from gpulinks.pages.parser import read_page
from gpulinks.planning.planner import create_plan
from gpulinks.readers.api import open_html_document, read_shard
from gpulinks.settings import Settings
from tests.support.inputs import make_html, make_jpeg, make_page_response, write_files

CANONICAL = '<link rel="canonical" href="https://its.test/{}">'
STYLESHEET = '<link rel="stylesheet" href="{}">'
IMAGE = "media/2024/x.jpg"
PAGE = "posts/one/index.html"


def list_site_keys(source, cache_directory):
    return [document.site for shard in create_plan([source], cache_directory).shards for document in read_shard(shard)]


@pytest.mark.parametrize(
    ("url", "head"),
    [
        (f"/{IMAGE}", ""),
        (f"/{IMAGE}?w=200", ""),
        (f"../../{IMAGE}", ""),
        (f"/one-site/{IMAGE}", ""),
        (f"/project/{IMAGE}", STYLESHEET.format("/project/style.css")),
        (f"https://www.its.test/{IMAGE}", CANONICAL.format("posts/one/")),
        (f"https://its.test/project/{IMAGE}", CANONICAL.format("project/posts/one/")),
        (f"//its.test/{IMAGE}", ""),
        (f'<img data-lazy-src="/{IMAGE}">', ""),
    ],
)
def test_site_has_the_same_images_and_key_alone_and_among_others(site, tmp_path, load_inputs, url, head):
    files = {PAGE: make_html(url, head=head), "style.css": ""}
    write_files(site / "all/one-site", files | {IMAGE: make_jpeg(130)})
    write_files(site / "all/other", {IMAGE: make_jpeg(140), "index.html": make_html(IMAGE)})
    alone, together = load_inputs(site / "all/one-site"), load_inputs(site)
    assert alone.sizes == {IMAGE: (130, 80)}
    assert together.sizes == {f"all/one-site/{IMAGE}": (130, 80), f"all/other/{IMAGE}": (140, 80)}
    (key,), keys = (list_site_keys(source, tmp_path / "cache") for source in (site / "all/one-site", site))
    assert key == keys[0] != keys[1]
    assert key.partition("|")[0] == str(site / "all/one-site")
    assert open_html_document(site / "all/one-site" / PAGE, site).site == key


def test_missing_image_is_not_taken_from_an_enclosing_site(site, load_inputs):
    files = {"a/p/page.html": make_html("/x.jpg", "/y.jpg", "/logo.jpg")}
    loaded = load_inputs(write_files(site, files | dict.fromkeys(["a/x.jpg", "a/y.jpg", "logo.jpg"], make_jpeg())))
    assert list(loaded.sizes) == ["a/x.jpg", "a/y.jpg"]
    assert loaded.reasons["a/logo.jpg"] is Reason.MISSING


@pytest.mark.parametrize(("index", "expected"), [("index.html", "x.jpg"), ("a/index.html", "a/x.jpg")])
def test_tie_between_roots_goes_to_the_directory_with_an_index_page(site, load_inputs, index, expected):
    files = {"a/page.html": make_html("/x.jpg"), index: make_html(), "x.jpg": make_jpeg(), "a/x.jpg": make_jpeg()}
    assert list(load_inputs(write_files(site, files)).sizes) == [expected]


@pytest.mark.parametrize("url", ["/thumbnails/x.jpg", "https://other.test/x.jpg"])
def test_file_with_only_the_same_base_name_is_not_taken(site, load_inputs, url):
    assert not load_inputs(write_files(site, {"a/page.html": make_html(url), "a/x.jpg": make_jpeg()})).images


def test_image_that_is_added_later_invalidates_the_shard(site, load_inputs):
    finished = load_inputs(write_files(site, {"a/p/page.html": make_html("/x.jpg")})).provenances
    assert list(load_inputs(write_files(site, {"a/x.jpg": make_jpeg()}), finished=finished).sizes) == ["a/x.jpg"]


def test_site_keys_of_mirrors_saved_pages_and_archives(site, tmp_path):
    files = {
        "m/a.example/v1.2/page.html": make_html("../../cdn.example/x.jpg"),
        "saved/a.html": make_html(head=CANONICAL.format("a")),
        "a.warc": make_page_response("https://WWW.B.example:443/a"),
    }
    keys = list_site_keys(write_files(site, files), tmp_path / "cache")
    assert keys == [f"{site}/m/a.example", f"{site}/saved|its.test", "b.example"]


def test_parsed_page_has_the_site_and_images_of_the_run(site, load_inputs):
    path = write_files(site / "a", {PAGE: make_html(f"/{IMAGE}"), IMAGE: make_jpeg()}) / PAGE
    (expected,) = load_inputs(site).pages
    page, _ = load_page(read_page(path.read_bytes(), path.as_uri()), Settings(), root=site)
    assert (page.site, page.name, page.images[0].name) == (expected.site, expected.name, f"a/{IMAGE}")
