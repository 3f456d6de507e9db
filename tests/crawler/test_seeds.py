import io
import json
from urllib.parse import parse_qs, urlsplit

import pytest
from warcio import StatusAndHeaders, WARCWriter

from gpulinks.crawler.api import crawl
from gpulinks.errors import InputError, OutputError, SettingsError
from gpulinks.pages.loading import find_missing_images
from tests.support.web import HTML_HEADERS, PARAGRAPH, make_image_bytes


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("urls.txt", "# To do\n\n{0}/a  # first\n  {0}/b,c#top", "utf-8"),
        ("urls", "{0}/a\r\n{0}/b,c\r\n", "utf-16"),
        ("urls.csv", 'URL,\r\n{0}/a,\r\n,\r\n"{0}/b,c",\r\n', "utf-8-sig"),
    ],
)
def test_url_list_formats_and_encodings(site, output, tmp_path, name, text, encoding):
    site.add_page("/a"), site.add_page("/b,c")
    (tmp_path / name).write_bytes(text.format(site.url).encode(encoding))
    output.crawl(tmp_path / name)
    assert (output.list_saved_paths(), output.get_skip_reasons()) == (["/a", "/b,c"], {})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{0}\nexample.test/page", r"urls\.txt, line 2, is 'example\.test/page'"),
        ("{0}/a {0}/b", "line 1, has several values"),
        ("{0}/a\tMy page", "line 1, has several values"),
        ("# nothing", "no URL"),
        ("http://me:secret@a.test/", r"//\.\.\.@a\.test.*password"),
    ],
)
def test_invalid_url_list_is_rejected_before_any_request(site, output, tmp_path, text, message):
    (tmp_path / "urls.txt").write_text(text.format(site.url))
    with pytest.raises(InputError, match=message):
        output.crawl(tmp_path / "urls.txt")
    assert (site.requests, output.path.exists()) == ([], False)


def test_invalid_arguments_are_rejected(site, output):
    with pytest.raises(InputError, match="nothing to crawl"):
        output.crawl()
    with pytest.raises(InputError, match="a URL starts with"):
        output.crawl("example.test")
    with pytest.raises(OutputError, match="not a local directory"):
        crawl(site.url, "memory://crawl")
    for invalid_options in (
        {"timeout": 0},
        {"delay": float("nan")},
        {"speed": 1},
        {"query": "cats"},
        {"contact": "a\nb"},
    ):
        with pytest.raises(SettingsError):
            output.crawl(site.url, **invalid_options)
    with pytest.raises(InputError, match=r"nothing could be saved.*HTTP 404"):
        output.crawl(site.url)


def write_warc(path, responses):
    with path.open("wb") as stream:
        writer = WARCWriter(stream)
        for url, headers, body in responses:
            http = StatusAndHeaders("200 OK", list(headers.items()), "HTTP/1.1")
            writer.write_record(
                writer.create_warc_record(url, "response", io.BytesIO(body), len(body), http_headers=http)
            )
    return path


def make_html(*images, head=""):
    return f"<html>{head}<p>{PARAGRAPH}</p>{''.join(f'<img src={image}>' for image in images)}".encode()


def test_only_missing_and_permitted_images_of_archive_are_fetched(site, output, tmp_path):
    for name in ("held", "lacking", "meta", "header"):
        site.add_image(f"/{name}.jpg")
    warc = write_warc(
        tmp_path / "pages.warc.gz",
        [
            (f"{site.url}/", HTML_HEADERS, make_html("held.jpg", "lacking.jpg")),
            (f"{site.url}/held.jpg", {"Content-Type": "image/jpeg"}, make_image_bytes()),
            (f"{site.url}/meta", HTML_HEADERS, make_html("meta.jpg", head="<meta name=robots content=noimageai>")),
            (f"{site.url}/header", HTML_HEADERS | {"X-Robots-Tag": "noai"}, make_html("header.jpg")),
        ],
    )
    with pytest.raises(InputError, match="nothing could be saved"):
        output.crawl(warc)
    assert (output.get_skip_reasons()["/lacking.jpg"], site.requests) == ("private-address", [])

    output.crawl(warc, allow_hosts=[site.url])
    assert site.pop_request_counts() == {"/robots.txt": 1, "/.well-known/tdmrep.json": 1, "/lacking.jpg": 1}
    assert output.get_skip_reasons() == {"/meta": "opted-out", "/header": "opted-out"}
    output.crawl(warc, allow_hosts=[site.url], ignore_robots=True)
    assert (output.list_saved_paths(), output.get_skip_reasons()) == (["/header.jpg", "/lacking.jpg", "/meta.jpg"], {})


def test_missing_images_of_documents_and_lists_are_fetched(site, output, tmp_path):
    site.add_image("/a%20%C3%A9.jpg"), site.add_image("/b.jpg"), site.add_image("/c.jpg")
    first, second, third = f"{site.url}/a é.jpg", site.add_redirect("/moved", "b.jpg"), f"{site.url}/x/../c.jpg"
    mmc4 = {
        "url": "http://a.test/",
        "text_list": [PARAGRAPH],
        "image_info": [{"image_name": "a.jpg", "raw_url": first}],
    }
    obelics = {"images": [None, second], "texts": [PARAGRAPH, None]}
    files = {
        "mmc4.jsonl": json.dumps(mmc4),
        "obelics.jsonl": json.dumps(obelics),
        "list.csv": f"image,text\n{third},cat",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text, "utf-8")
    inputs = [tmp_path / name for name in files]
    assert output.crawl(*inputs, allow_hosts=[site.url]).images == 3
    assert list(find_missing_images([*inputs, output.path])) == []


def serve_search_results(site, pages):
    def handle_search(handler):
        query = parse_qs(urlsplit(handler.path).query)
        assert (query["q"], query["format"], query["categories"]) == (["red & fox"], ["json"], ["images"])
        results = [{"url": url, "img_src": "thumbnail"} for url in pages.get(int(query["pageno"][0]), [])]
        return 200, {}, json.dumps({"results": results}).encode()

    site.routes["/search"] = handle_search
    return site.url


@pytest.mark.parametrize(("results", "expected"), [(100, ["/1", "/2", "/3"]), (2, ["/1", "/2"])])
def test_query_crawls_search_results(network, site, output, results, expected):
    endpoint = serve_search_results(
        network.start_site(),
        {1: [site.add_page("/1"), site.add_page("/1")], 2: [site.add_page("/2"), site.add_page("/3")]},
    )
    output.crawl(query="red & fox", searxng=endpoint + "/search", results=results, allow_hosts=[site.url])
    assert output.list_saved_paths() == expected


def test_search_passes_a_repeated_page_and_keeps_results_when_limited(network, site, output, caplog):
    search_site = network.start_site()
    serve_search_results(search_site, {1: [site.add_page("/1")], 2: [site.add_page("/1")], 3: [site.add_page("/2")]})
    handle_search = search_site.routes["/search"]
    search_site.routes["/search"] = lambda handler: (
        handle_search(handler)
        if handler.headers["Accept-Language"] and "pageno=4" not in handler.path
        else (429, {"Retry-After": "0"}, b"")
    )
    output.crawl(query="red & fox", searxng=search_site.url, allow_hosts=[site.url])
    assert output.list_saved_paths() == ["/1", "/2"]
    assert "result page 4: HTTP 429" in caplog.text


def test_search_results_are_subject_to_network_filter(network, site, output):
    search_site = network.start_site()
    endpoint = serve_search_results(
        search_site, {1: [site.add_page("/1"), search_site.add_page("/config"), "javascript:/x"]}
    )
    with pytest.raises(InputError, match="nothing could be saved"):
        output.crawl(query="red & fox", searxng=endpoint)
    assert output.get_skip_reasons() == {"/1": "private-address", "/config": "private-address", "/x": "bad-address"}
    assert site.requests == []


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ((403, {}, b""), r"search\.formats"),
        ((200, HTML_HEADERS, b"<html>"), "not SearXNG's JSON"),
        ((200, {}, b'{"results": []}'), "found nothing"),
        ((500, {}, b""), "HTTP 500"),
        ((429, {"Retry-After": "0"}, b""), "limiter"),
        ((200, {}, b'{"results": [], "unresponsive_engines": [["bing", "CAPTCHA"]]}'), "bing: CAPTCHA"),
    ],
)
def test_search_failure_reports_cause(site, output, response, message):
    site.routes["/search"] = response
    with pytest.raises(InputError, match=message):
        output.crawl(query="fox", searxng=site.url)
