"""Blocks requests to private and local hosts that the user has not allowed (server-side request forgery)."""

import re
import socket
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from aiohttp import ThreadedResolver
from aiohttp.abc import ResolveResult

from gpulinks.crawler.urls import FailureReason, FetchError, Url
from gpulinks.errors import SettingsError

_WEB_PORTS = (80, 443)
_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# `is_global` is true for these in some Python versions. The second is the host agent of an Azure virtual machine.
_NON_PUBLIC_NETWORKS = (ip_network("192.0.0.0/24"), ip_network("168.63.129.16/32"))


def is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv4Address):
        is_listed = any(address in network for network in _NON_PUBLIC_NETWORKS)
        return address.is_global and not address.is_multicast and not is_listed
    embedded = IPv4Address(address.packed[-4:]) if address in _NAT64 else address.ipv4_mapped or address.sixtofour
    return is_public(embedded) if embedded else address.is_global and address in _UNICAST


class PrivateNetworkFilter:
    """Blocks non-public IP addresses, except for the (host, port) pairs in `allowed_hosts`.

    A port of None allows all ports, and ports 80 and 443 allow each other. Other ports of an allowed host stay blocked,
    because the host may run other services.
    """

    def __init__(self, allowed_hosts: Iterable[tuple[str, int | None]]) -> None:
        self._allowed_hosts = set(allowed_hosts)
        self._allowed_hosts |= {
            (host, web_port) for host, port in self._allowed_hosts if port in _WEB_PORTS for web_port in _WEB_PORTS
        }

    def is_allowed(self, host: str, port: int, address: str) -> bool:
        return (
            (host, port) in self._allowed_hosts or (host, None) in self._allowed_hosts or is_public(ip_address(address))
        )

    def check_ip_literal(self, url: Url) -> None:
        """Raise if the host of `url` is a blocked IP literal. aiohttp connects to those without the resolver."""
        try:
            ip_address(url.host)
        except ValueError:
            return
        if not self.is_allowed(url.host, url.port, url.host):
            raise _build_blocked_error(url.host, url.port)


class FilteringResolver(ThreadedResolver):
    """Filters the DNS results that aiohttp then connects to, which prevents DNS rebinding."""

    def __init__(self, network_filter: PrivateNetworkFilter) -> None:
        super().__init__()
        self._network_filter = network_filter

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        results = await super().resolve(host, port, family)
        if allowed := [result for result in results if self._network_filter.is_allowed(host, port, result["host"])]:
            return allowed
        raise _build_blocked_error(host, port)


def parse_host(text: str) -> tuple[str, int | None]:
    """Parse HOST, HOST:PORT or a URL into (host, port). HOST alone gives the port None, meaning all ports."""
    try:
        url = Url.from_string(text if "://" in text else f"http://{text}")
    except FetchError:
        raise SettingsError(f"{text!r} is not a host: write HOST or HOST:PORT, and IPv6 as [::1]") from None
    return url.host, url.port if re.search(r"://|:\d+/?$", text) else None


def _build_blocked_error(host: str, port: int) -> FetchError:
    name = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return FetchError(
        FailureReason.PRIVATE_ADDRESS, f"{name} is private or local; if it is yours, pass --allow-host {name}"
    )
