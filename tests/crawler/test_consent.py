import json

import pytest

from tests.support.inputs import make_warc_response

TDM_PATH = "/.well-known/tdmrep.json"
ALL = ["/", "/a.jpg", "/open/b.jpg"]


def add_content(site, **page_options):
    site.add_image("/a.jpg")
    site.add_image("/open/b.jpg")
    return site.add_page("/", "a.jpg", "open/b.jpg", **page_options)


def crawl_content(site, output, **page_options):
    """Return the saved paths of `site`. Every other path must be recorded as opted out."""
    url = add_content(site, **page_options)
    site.routes["/control.jpg"] = site.routes["/a.jpg"][0], {"tdm-reservation": "0"}, site.routes["/a.jpg"][2]
    output.crawl(url, site.url + "/control.jpg")
    assert set(output.get_skip_reasons().values()) <= {"opted-out"}
    return [path for path in output.list_saved_paths() if path != "/control.jpg"]


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ("User-agent: *\nContent-Signal: search=yes, ai-train=no\nAllow: /", []),
        ("User-agent: *\nContent-Signal: search=no, ai-input=no, ai-train=yes # ai-train=no", ALL),
        ("Content-Signal: ai-train=no\nUser-agent: *\nAllow: /", []),
        ("User-agent: *\ncontent-usage : train-ai=n", []),
        ("User-agent: *\nContent-Usage: bots=n", []),
        ("User-agent: *\nContent-Usage: bots=n, train-ai=y", ALL),
        ("User-agent: *\nContent-Usage: /*.jpg$ train-ai=n", ["/"]),
        ("User-agent: *\nContent-Usage: /%6Fpen/ train-ai=y\nContent-Usage: /*.jpg train-ai=n", ["/", "/open/b.jpg"]),
        ("User-agent: *\nContent-Usage: /a train-ai=y\nContent-Usage: /a train-ai=n", ["/", "/open/b.jpg"]),
        ("User-agent: *\nContent-Usage: /a train-ai=y\nContent-Signal: / ai-train=no", []),
        ("User-agent: otherbot\nContent-Usage: train-ai=n\nUser-agent: *\nAllow: /", ALL),
        ("User-agent: *\nContent-Usage: train-ai=n\nUser-agent: gpulinks\nAllow: /", ALL),
        ("User-agent: gpulinks\nContent-Usage: train-ai=y\nUser-agent: *\nDisallow: /", ALL),
    ],
)
def test_preferences_in_robots_txt(network, site, output, rules, expected):
    site.set_robots_txt(rules)
    output.crawl(add_content(site), network.start_site().add_page("/control"))
    assert [path for path in output.list_saved_paths() if path != "/control"] == expected
    assert set(output.get_skip_reasons().values()) == (set() if expected == ALL else {"opted-out"})
    assert site.pop_request_counts().keys() == {"/robots.txt", *expected, *([TDM_PATH] if expected else [])}


@pytest.mark.parametrize(
    ("headers", "meta", "rules", "expected"),
    [
        ({"Content-Usage": "search=y, train-ai=n"}, None, [], []),
        ({"Content-Signal": "ai-train=no"}, None, [], []),
        ({"Content-Usage": "search=n"}, None, [], ALL),
        ({"TDM-Reservation": "1"}, None, [], []),
        ({"TDM-Reservation": "1"}, "0", [], ALL),
        ({"TDM-Reservation": "0"}, "1", [], []),
        ({}, "2", [("/", 1)], []),
        ({}, None, [("/$", 0), ("/open/", 0), ("/", 1)], ["/", "/open/b.jpg"]),
        ({}, None, [("/*.jpg", 1), ("/open/b.jpg", 0)], ["/"]),
        ({"TDM-Reservation": "0"}, None, [("/", 1)], ["/"]),
    ],
)
def test_headers_and_tdmrep(site, output, headers, meta, rules, expected):
    entries = [{"location": location, "tdm-reservation": value} for location, value in rules]
    site.routes[TDM_PATH] = 200, {}, json.dumps(entries).encode()
    head = f'<meta name="tdm-reservation" content="{meta}">' if meta else ""
    assert crawl_content(site, output, headers=headers, head=head) == expected
    assert sum(request.path == TDM_PATH for request in site.requests) <= 1


@pytest.mark.parametrize(
    "body", [b"<html>Not found", b"\xff\xfe\xfd", b"[" * 100_000, b'[1, {"location": 1}]'], ids=range(4)
)
def test_invalid_tdm_file_reserves_nothing(site, output, body):
    site.routes[TDM_PATH] = 200, {}, body
    assert crawl_content(site, output) == ALL


def test_unreachable_tdm_file_postpones_the_host(network, site, output):
    site.routes[TDM_PATH] = 503, {}, b""
    output.crawl(add_content(site), network.start_site().add_page("/control"))
    assert output.get_skip_reasons() == {"/": "robots-unreachable"}


def test_links_of_a_reserved_page_are_followed(site, output):
    site.set_robots_txt("User-agent: *\nContent-Usage: train-ai=n\nContent-Usage: /open/ train-ai=y")
    site.add_page("/open/")
    output.crawl(add_content(site, body='<a href="/open/">Open</a>'), depth=1)
    assert output.list_saved_paths() == ["/open/"]


def test_ignore_robots_disables_reservations(site, output):
    site.set_robots_txt("User-agent: *\nContent-Usage: train-ai=n")
    output.crawl(add_content(site, headers={"tdm-reservation": "1"}), ignore_robots=True)
    assert output.list_saved_paths() == ALL


@pytest.mark.parametrize("header", ["tdm-reservation: 1", "Content-Usage: train-ai=n"])
def test_images_of_a_reserved_archived_page_are_not_fetched(site, output, tmp_path, header):
    html = f'<img src="{site.add_image("/a.jpg")}">'.encode()
    (tmp_path / "a.warc").write_bytes(make_warc_response(site.url + "/page", html, "text/html", http_headers=[header]))
    output.crawl(tmp_path / "a.warc", site.add_page("/control"))
    assert (output.list_saved_paths(), output.get_skip_reasons()) == (["/control"], {"/page": "opted-out"})


@pytest.mark.parametrize("status", [203, 206])
def test_robots_txt_with_any_success_status_is_obeyed(site, output, status):
    site.routes["/robots.txt"] = status, {}, b"User-agent: *\nDisallow: /a.jpg"
    output.crawl(add_content(site))
    assert output.get_skip_reasons() == {"/a.jpg": "robots"}


def test_svg_image_is_usable(site, output):
    site.routes["/a.svg"] = 200, {"Content-Type": "image/svg+xml"}, b"<svg></svg>"
    assert output.crawl(site.url + "/a.svg").images == 1
