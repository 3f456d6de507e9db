"""Timeouts, invalid responses, retries and rate limits."""

import gzip
import itertools
import threading
import time
from email.utils import formatdate

import pytest

from gpulinks.crawler.client import MAX_CONNECTIONS_PER_HOST
from tests.support.web import HTML_HEADERS, make_image_bytes

RESPONSE_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: image/jpeg\r\n"


def make_raw_route(*chunks, delay=0):
    def send_chunks(handler):
        for chunk in itertools.chain(*chunks):
            handler.wfile.write(chunk)
            if handler.server.site.closing.wait(delay):
                return

    return send_chunks


def block_until_closed(handler):
    handler.server.site.closing.wait()


INVALID_RESPONSES = {
    "no response": (block_until_closed, "timeout", 1),
    "slow body": (make_raw_route([RESPONSE_HEAD + b"\r\n"], itertools.repeat(b"x"), delay=0.05), "timeout", 1),
    "slow header": (make_raw_route([RESPONSE_HEAD + b"X: "], itertools.repeat(b"x"), delay=0.05), "timeout", 1),
    "infinite body": (make_raw_route([RESPONSE_HEAD + b"\r\n"], itertools.repeat(b"x" * 65536)), "too-large", 1),
    "huge Content-Length": (
        make_raw_route([RESPONSE_HEAD + b"Content-Length: 999999999999\r\n\r\n"], [b""], delay=60),
        "too-large",
        1,
    ),
    "gzip bomb": ((200, {"Content-Encoding": "gzip"}, gzip.compress(bytes(20 << 20))), "too-large", 1),
    "truncated body": (
        make_raw_route([RESPONSE_HEAD + b"Content-Length: 90000\r\n\r\n", make_image_bytes()]),
        "connection",
        3,
    ),
    "truncated chunks": (
        make_raw_route([RESPONSE_HEAD + b"Transfer-Encoding: chunked\r\n\r\nffff\r\n", make_image_bytes()]),
        "connection",
        3,
    ),
    "bad gzip": ((200, {"Content-Encoding": "gzip"}, make_image_bytes()), "connection", 3),
    "truncated gzip": ((200, {"Content-Encoding": "gzip"}, gzip.compress(make_image_bytes())[:-200]), "connection", 3),
    "corrupt gzip": ((200, {"Content-Encoding": "gzip"}, b"\x1f\x8b" + make_image_bytes()), "connection", 3),
    "not HTTP": (make_raw_route([b"hello\r\n\r\n"]), "connection", 3),
    "server error": ((500, {}, b""), "http-error", 3),
    "forbidden": ((403, {}, b""), "http-error", 1),
    "partial": ((206, {}, make_image_bytes()[:500]), "http-error", 1),
    "empty": ((200, {}, b""), "not-an-image", 1),
}


@pytest.mark.parametrize(("route", "reason", "attempt_count"), INVALID_RESPONSES.values(), ids=INVALID_RESPONSES)
def test_invalid_response_is_recorded_and_crawl_continues(site, output, route, reason, attempt_count):
    site.routes["/bad.jpg"] = route
    page = site.add_page("/", "bad.jpg", site.add_image("/good.jpg"))
    output.crawl(page, timeout=1 if reason == "timeout" else 30, max_bytes=1 << 20)
    assert (output.list_saved_paths(), output.get_skip_reasons()) == (["/", "/good.jpg"], {"/bad.jpg": reason})
    assert site.pop_request_counts()["/bad.jpg"] == attempt_count


def test_dropped_connection_and_dns_failure_are_recorded(site, output):
    site.routes["/dropped.jpg"] = make_raw_route()
    output.crawl(site.add_page("/", "dropped.jpg", "http://nowhere.test/a.jpg"))
    assert output.get_skip_reasons() == {"/dropped.jpg": "connection", "/a.jpg": "robots-unreachable"}


def test_retry_after_delays_retry(site, output):
    responses = iter([(429, {"Retry-After": "1"}, b""), (200, HTML_HEADERS, b"<p>Hello")])
    site.routes["/"] = lambda _: next(responses)
    assert output.crawl(site.url).pages == 1
    first, second = (request.time for request in site.requests if request.path == "/")
    assert second - first >= 1


@pytest.mark.parametrize("value", ["3600", formatdate(time.time() + 86400, usegmt=True)], ids=["seconds", "date"])
def test_long_retry_after_skips_host(site, output, value):
    site.routes["/0.jpg"] = 503, {"Retry-After": value}, b""
    output.crawl(site.add_page("/", "0.jpg", site.add_image("/1.jpg")), concurrency=1)
    assert output.get_skip_reasons() == {"/0.jpg": "http-error", "/1.jpg": "http-error"}
    assert site.pop_request_counts() == {"/robots.txt": 1, "/.well-known/tdmrep.json": 1, "/": 1, "/0.jpg": 1}


@pytest.mark.parametrize(("options", "robots"), [({"delay": 0.1}, ""), ({}, "User-agent: *\nCrawl-delay: 0.1")])
def test_requests_to_one_host_are_rate_limited(site, output, options, robots):
    site.set_robots_txt(robots)
    page = site.add_page("/", *(site.add_image(f"/{index}.jpg") for index in range(4)))
    start = time.monotonic()
    output.crawl(page, **options)
    assert len(site.requests) == 7
    assert all(request.time - start >= 0.1 * index for index, request in enumerate(site.requests))


def test_host_connection_limit_does_not_block_other_hosts(network, site, output):
    other_site, released, blocked_paths = network.start_site(), threading.Event(), []

    def block_until_released(handler):
        blocked_paths.append(handler.path)
        return (200, HTML_HEADERS, b"<p>Late") if released.wait(20) else None

    def release_requests(_):
        while len(blocked_paths) < MAX_CONNECTIONS_PER_HOST:
            time.sleep(0.01)
        time.sleep(0.1)
        concurrent_counts.append(len(blocked_paths))
        released.set()
        return 200, HTML_HEADERS, b"<p>Prompt"

    concurrent_counts = []
    site.routes["/slow"], other_site.routes["/"] = block_until_released, release_requests
    slow_urls = [f"{site.url}/slow?{index}" for index in range(20)]
    summary = output.crawl(*slow_urls, f"http://localhost:{other_site.port}/", concurrency=MAX_CONNECTIONS_PER_HOST + 1)
    assert (summary.pages, concurrent_counts) == (21, [MAX_CONNECTIONS_PER_HOST])
