import asyncio
import gzip

from gpulinks.crawler import archive
from gpulinks.crawler.api import CrawlSummary
from tests.support.web import HTML_HEADERS, make_image_bytes


def test_pages_and_images_are_saved_once(site, output):
    for path in ("/a.jpg", "/img/b%20%C3%A9.jpg?v=1"):
        site.add_image(path)
    first = site.add_page("/one", "a.jpg", "img/b é.jpg?v=1#top", "data:image/gif;base64,AAAA")
    second = site.add_page("/two", "/a.jpg", "gone.jpg", body='<a href="/three">next</a>')

    assert output.crawl(first, second, first + "#again") == CrawlSummary(output.path, 2, 2, {"http-error": 1})
    assert output.list_saved_paths() == ["/a.jpg", "/img/b%20%C3%A9.jpg?v=1", "/one", "/two"]
    assert all(body == site.routes[url.removeprefix(site.url)][2] for url, _, body in output.read_records())
    assert output.read_skip_log() == [
        {"url": f"{site.url}/gone.jpg", "page": second, "reason": "http-error", "detail": "HTTP 404"}
    ]
    assert site.pop_request_counts() == dict.fromkeys(
        [*output.list_saved_paths(), "/gone.jpg", "/robots.txt", "/.well-known/tdmrep.json"], 1
    )


def test_requests_have_user_agent_and_no_cookies(site, output):
    site.add_image("/a.jpg")
    output.crawl(site.add_page("/", "a.jpg", headers={"Set-Cookie": "visitor=7"}), contact="ops@example.org")
    for request in site.requests:
        assert request.headers["User-Agent"].startswith("gpulinks/")
        assert "ops@example.org" in request.headers["User-Agent"]
        assert "Cookie" not in request.headers
    assert not any(headers.get_header("Set-Cookie") for _, headers, _ in output.read_records())


def test_compressed_page_is_decoded_with_header_charset(site, output):
    html = '<img src="кот.jpg">'.encode("koi8-r")
    site.routes["/"] = (
        200,
        {"Content-Type": "text/html; charset=koi8-r", "Content-Encoding": "gzip"},
        gzip.compress(html),
    )
    site.add_image("/%D0%BA%D0%BE%D1%82.jpg")
    assert output.crawl(site.url).images == 1
    assert output.read_records()[0][2] == html


def test_best_working_image_url_is_saved(site, output):
    site.add_image("/medium.jpg"), site.add_image("/small.jpg"), site.add_image("/flat.jpg")
    site.routes["/large.jpg"] = 200, HTML_HEADERS, b"<html>Sorry, no such file</html>"
    site.routes["/a.pic"] = 200, {"Content-Type": "image/jxl"}, b"\xff\x0a"
    srcset = "small.jpg 100w, medium.jpg 400w, large.jpg 800w, huge.jpg 1600w"
    output.crawl(site.add_page("/", body=f'<img srcset="{srcset}"><img srcset="a.pic 2x" src="flat.jpg">'))
    assert output.list_saved_paths() == ["/", "/a.pic", "/flat.jpg", "/medium.jpg"]
    assert output.get_skip_reasons() == {"/huge.jpg": "http-error", "/large.jpg": "not-an-image"}


def test_record_kind_is_detected_from_content(site, output):
    site.routes["/photo"] = 200, {}, make_image_bytes(image_format="PNG")
    site.routes["/untyped"] = 200, {}, b"<!DOCTYPE html><p>Hello"
    site.routes["/paper"] = 200, {"Content-Type": "application/pdf"}, b"%PDF-1.7"
    site.routes["/deep"] = 200, HTML_HEADERS, b"<div>" * 100_000
    summary = output.crawl(*(site.url + path for path in site.routes))
    assert (summary.pages, summary.images) == (1, 1)
    assert output.get_skip_reasons() == {"/paper": "unsupported", "/deep": "too-large"}


def test_redirects_are_saved_and_target_is_deduplicated(site, output):
    site.add_page("/new/", "moved.jpg")
    site.add_redirect("/new/moved.jpg", "../a.jpg#x", 301), site.add_image("/a.jpg")
    output.crawl(site.add_redirect("/old", "/new/", 308), site.add_redirect("/older", "old"))
    assert output.list_saved_paths() == ["/a.jpg", "/new/", "/new/moved.jpg", "/old", "/older"]


def test_invalid_redirects_are_recorded(site, output):
    site.add_redirect("/b", "/a")
    site.routes["/more"] = lambda handler: (302, {"Location": handler.path + "?"}, b"")
    site.routes["/blank"] = 302, {}, b""
    seed_urls = [
        site.add_redirect("/a", "/b"),
        site.add_redirect("/file", "file:///page.html"),
        site.add_redirect("/odd", "//["),
    ]
    output.crawl(site.add_page("/"), *seed_urls, site.url + "/more", site.url + "/blank")
    assert output.list_saved_paths() == ["/"]
    assert output.get_skip_reasons() == {
        "/a": "redirect-loop",
        "/more": "redirect-loop",
        "/file": "bad-address",
        "/odd": "bad-address",
        "/blank": "http-error",
    }


def test_depth_follows_links_within_site(site, output):
    links = (
        '<a href="1#top">1</a><a href="http://other.test/">2</a><a href="no" rel="nofollow">3</a><a href="a.pdf">4</a>'
    )
    seed_url = site.add_page("/", body=links)
    site.add_page("/1", body='<a href="/">home</a><a href="2">next</a>')
    site.add_page("/2", head='<meta name="robots" content="nofollow">', body='<a href="3">next</a>')
    output.crawl(seed_url, depth=1)
    assert output.list_saved_paths() == ["/", "/1"]
    output.crawl(seed_url, depth=5)
    assert (output.list_saved_paths(), output.get_skip_reasons()) == (["/", "/1", "/2"], {})


def test_archive_rotates_at_size_limit(site, output, monkeypatch):
    monkeypatch.setattr(archive, "MAX_ARCHIVE_BYTES", 1)
    output.crawl(site.add_page("/", site.add_image("/a.jpg"), site.add_image("/b.jpg")))
    assert len(list(output.path.glob("*.warc.gz"))) == len(output.list_saved_paths()) == 3


def test_crawl_works_inside_running_event_loop(site, output):
    async def crawl_in_loop():
        return output.crawl(site.add_page("/"))

    assert asyncio.run(crawl_in_loop()).pages == 1


def test_parser_exception_is_recorded(site, output, monkeypatch):
    monkeypatch.setattr("gpulinks.crawler.fetcher.read_page", lambda *_: 1 / 0)
    output.crawl(site.add_page("/"), site.add_image("/a.jpg"))
    assert (output.list_saved_paths(), output.get_skip_reasons()) == (["/a.jpg"], {"/": "unreadable"})
