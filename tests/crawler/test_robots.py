import pytest

from gpulinks.crawler.robots import parse_directives


def test_specific_group_and_longest_rule_take_precedence(site, output):
    site.set_robots_txt(
        "\ufeffUser-agent: GPUlinks\nDisallow: /private\nAllow: /private/open\nDisallow: /*.png$\n\n"
        "User-agent: *\nDisallow: /\n"
    )
    page = site.add_page("/", *map(site.add_image, ["/a.jpg", "/a.png", "/private/b.jpg", "/private/open.jpg"]))
    output.crawl(page, site.add_redirect("/side-door", "/private/page"))
    assert output.list_saved_paths() == ["/", "/a.jpg", "/private/open.jpg"]
    assert output.get_skip_reasons() == dict.fromkeys(["/a.png", "/private/b.jpg", "/side-door"], "robots")
    assert site.pop_request_counts() == dict.fromkeys(
        [*output.list_saved_paths(), "/robots.txt", "/.well-known/tdmrep.json", "/side-door"], 1
    )


def test_image_host_has_separate_robots_txt(network, site, output):
    image_site = network.start_site()
    image_site.set_robots_txt("User-agent: *\nDisallow: /")
    output.crawl(site.add_page("/", image_site.add_image("/a.jpg")), allow_hosts=[image_site.url])
    assert (output.get_skip_reasons(), image_site.pop_request_counts()) == ({"/a.jpg": "robots"}, {"/robots.txt": 1})


RULES = b"User-agent: *\nDisallow: /page\n"
ROBOTS_RESPONSES = {
    "absent": ((404, {}, RULES), None),
    "forbidden": ((403, {}, b""), None),
    "endless redirects": ((302, {"Location": "/robots.txt"}, b""), None),
    "five redirects": ((301, {"Location": "/4"}, b""), "robots"),
    "long": ((200, {}, b"# filler\n" * 55_000 + RULES + b"# filler\n" * 200_000), "robots"),
    "not UTF-8": ((200, {}, b"# caf\xe9\n" + RULES), "robots"),
    "a day's delay": ((200, {}, b"User-agent: *\nCrawl-delay: 86400"), "robots"),
    "failing": ((503, {}, b""), "robots-unreachable"),
    "not implemented": ((501, {}, b""), "robots-unreachable"),
    "busy": ((429, {}, b""), "robots-unreachable"),
    "dropped": (lambda _: None, "robots-unreachable"),
}


@pytest.mark.parametrize(("response", "reason"), ROBOTS_RESPONSES.values(), ids=ROBOTS_RESPONSES)
def test_robots_txt_response_determines_access(network, site, output, response, reason):
    site.routes["/robots.txt"], site.routes["/0"] = response, (200, {}, RULES)
    for index in range(1, 5):
        site.add_redirect(f"/{index}", f"/{index - 1}")
    output.crawl(site.add_page("/page"), network.start_site().add_page("/other"))
    assert output.get_skip_reasons().get("/page") == reason
    assert site.pop_request_counts()["/page"] == (reason is None)


@pytest.mark.parametrize("signal", ["noai", "noimageai", "noindex", "noimageindex", "none"])
def test_opt_outs_in_meta_tags_and_headers(site, output, signal):
    header = {"X-Robots-Tag": f"noarchive, {signal}"}
    pages = [
        site.add_page(
            "/meta", site.add_image("/1.jpg"), head=f'<META NAME="Robots" CONTENT="follow,{signal.upper()}">'
        ),
        site.add_page("/header", site.add_image("/2.jpg"), headers=header),
        site.add_page("/", site.add_image("/3.jpg", header), head=f'<meta name="googlebot" content="{signal}">'),
    ]
    output.crawl(*pages)
    assert (output.list_saved_paths(), output.get_skip_reasons()) == (
        ["/"],
        dict.fromkeys(["/meta", "/header", "/3.jpg"], "opted-out"),
    )
    assert not {"/1.jpg", "/2.jpg"} & set(site.pop_request_counts())


def test_opted_out_image_has_no_fallback(site, output):
    site.add_image("/large.jpg", {"X-Robots-Tag": "noai"}), site.add_image("/small.jpg")
    output.crawl(site.add_page("/", body='<img src="small.jpg" srcset="large.jpg 2x">'))
    assert output.list_saved_paths() == ["/"]


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        (["NoAI noimageai"], {"noai", "noimageai"}),
        (["googlebot: noindex, nofollow", "noai"], {"noai"}),
        (["otherbot: nofollow, gpulinks: noindex"], {"noindex"}),
        (["max-image-preview: none"], set()),
        (["max-snippet:-1, none"], {"none"}),
        (["unavailable_after: 2030-01-01T10:00:00Z, noai"], {"noai"}),
        (["unavailable_after: Friday, 25 Jun 2030 15:00:00 GMT, noai"], {"noai"}),
    ],
)
def test_parse_directives(headers, expected):
    directives = parse_directives([("X-Robots-Tag", value) for value in headers])
    assert directives & {"noai", "noimageai", "noindex", "nofollow", "none"} == expected


def test_ignore_robots_disables_robots_txt_and_opt_outs(site, output):
    site.set_robots_txt("User-agent: *\nDisallow: /a")
    pages = site.add_page("/a"), site.add_page("/b", headers={"X-Robots-Tag": "noindex"}), site.add_page("/c")
    assert output.crawl(*pages).pages == 1
    assert output.crawl(*pages, ignore_robots=True).pages == 3
    assert output.get_skip_reasons() == {}


@pytest.mark.parametrize(
    "rules",
    [
        "User-agent: gpu\nAllow: /\nUser-agent: *\nDisallow: /page",
        "User-agent: gpulinks/0.1\nDisallow: /page\nUser-agent: *\nAllow: /",
        "User-agent: gpulinks\nContent-Signal: search=yes\nUser-agent: otherbot\nDisallow: /page",
        "User-agent: gpulinks\rDisallow: /x\rUser-agent: gpulinks-two\rDisallow: /\rUser-agent: gpulinks\rDisallow: /p",
    ],
    ids=["a prefix is another robot", "a version is ignored", "other records end no group", "groups are merged"],
)
def test_user_agent_group_selection(site, output, rules):
    site.set_robots_txt(rules)
    output.crawl(site.add_page("/page"), site.add_page("/open"))
    assert (output.list_saved_paths(), output.get_skip_reasons()) == (["/open"], {"/page": "robots"})
