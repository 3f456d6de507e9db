"""The crawls here request only the test's own servers. Other IP addresses are classified without any connection."""

import asyncio
from ipaddress import ip_address

import pytest

from gpulinks.crawler.network_filter import FilteringResolver, PrivateNetworkFilter, is_public, parse_host
from gpulinks.crawler.urls import FetchError
from gpulinks.errors import SettingsError

PRIVATE = """0.0.0.0 127.8.9.1 10.1.2.3 172.16.0.1 192.168.1.1 169.254.7.7 100.64.0.1 192.0.0.100 198.18.0.1 224.0.0.9
255.255.255.255 :: ::1 fe80::1 fe80::1%eth0 fd00::1 fec0::1 ff0e::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1
64:ff9b:1::1 2002:a00:1::1 2001::1"""
PUBLIC = "93.184.216.34 172.32.0.1 2606:2800:220:1::1 ::ffff:93.184.216.34 64:ff9b::93.184.216.34"


def test_is_public_classifies_addresses():
    assert [text for text in f"{PRIVATE} {PUBLIC}".split() if is_public(ip_address(text))] == PUBLIC.split()


def resolve_host(host, port, allowed_hosts=()):
    async def resolve_addresses():
        return [
            result["host"]
            for result in await FilteringResolver(PrivateNetworkFilter(allowed_hosts)).resolve(host, port)
        ]

    return asyncio.run(resolve_addresses())


def test_resolver_returns_only_public_addresses(network):
    network.dns_records["mixed.test"] = ["10.0.0.1", "93.184.216.34", "::1"]
    assert resolve_host("mixed.test", 80) == ["93.184.216.34"]
    network.dns_records["mixed.test"] = ["10.0.0.1"]
    with pytest.raises(FetchError, match=r"--allow-host mixed\.test:80"):
        resolve_host("mixed.test", 80)


def test_allowed_port_80_allows_only_443(network):
    network.dns_records["wiki.test"] = ["10.0.0.1"]
    assert (
        resolve_host("wiki.test", 443, [("wiki.test", 80)])
        == resolve_host("wiki.test", 81, [("wiki.test", None)])
        != []
    )
    with pytest.raises(FetchError):
        resolve_host("wiki.test", 81, [("wiki.test", 80)])


@pytest.mark.parametrize("ignore_robots", [False, True])
@pytest.mark.parametrize(
    "host",
    ["127.0.0.1", "127.1", "2130706433", "0x7f.1", "0177.0.0.1", "127.0.0.1.", "①②⑦.0.0.1", "LocalHost", "a.test"],
)
def test_page_and_redirect_cannot_reach_private_host(network, site, output, host, ignore_robots):
    private_site = network.start_site()
    network.dns_records["a.test"] = ["127.0.0.1"]
    private_site.add_image("/secret.jpg")
    target = f"http://{host}:{private_site.port}/secret.jpg"
    site.add_redirect("/hop.jpg", target.encode().decode("latin-1"))
    output.crawl(site.add_page("/", target, site.add_redirect("/first.jpg", "/hop.jpg")), ignore_robots=ignore_robots)
    assert output.get_skip_reasons() == {"/secret.jpg": "private-address", "/first.jpg": "private-address"}
    assert private_site.requests == []


def test_ipv4_mapped_address_is_blocked(network, site, output):
    private_site = network.start_site()
    output.crawl(site.add_page("/", f"http://[::ffff:127.0.0.1]:{private_site.port}/secret.jpg"))
    assert (output.get_skip_reasons(), private_site.requests) == ({"/secret.jpg": "private-address"}, [])


def test_robots_txt_redirect_to_private_host_is_blocked(network, site, output):
    private_site, allowed_site = network.start_site(), network.start_site()
    site.add_redirect("/robots.txt", private_site.url + "/robots.txt")
    output.crawl(site.add_page("/page"), allowed_site.add_page("/"))
    assert (output.get_skip_reasons(), private_site.requests) == ({"/page": "private-address"}, [])


def test_resume_retries_newly_allowed_host(network, site, output):
    private_site = network.start_site()
    page = site.add_page("/", private_site.add_image("/a.jpg"))
    assert output.crawl(page).images == 0
    assert output.crawl(page, allow_hosts=["127.0.0.1"]).images == 1


def test_parse_host():
    texts = ["Wiki.test", "wiki.test:80", "[::1]", "[::1]:8000", "https://wiki.test/a"]
    expected = [("wiki.test", None), ("wiki.test", 80), ("::1", None), ("::1", 8000), ("wiki.test", 443)]
    assert list(map(parse_host, texts)) == expected
    with pytest.raises(SettingsError, match="is not a host"):
        parse_host("::1")
