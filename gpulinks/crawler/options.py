"""The options of a crawl. `--help` reads the defaults here, so this module must stay cheap to import."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gpulinks.errors import SettingsError


@dataclass(frozen=True)
class CrawlOptions:
    depth: int = 0
    """Maximum number of links to follow from each seed page, within its site."""
    results: int = 100
    """Maximum number of pages from a search."""
    delay: float = 0.2
    """Seconds between requests to one host; a larger Crawl-delay in its robots.txt overrides it."""
    timeout: float = 30
    """Seconds for one request, from the DNS lookup to the last byte."""
    max_bytes: int = 64 << 20
    """Maximum size of one response, after decompression."""
    concurrency: int = 64
    """Maximum number of concurrent requests, over all hosts."""
    allow_hosts: Sequence[str] = ()
    """Private or local hosts, as HOST or HOST:PORT, that pages and redirects may lead to."""
    contact: str | None = None
    """An e-mail or web address for the User-Agent header."""
    ignore_robots: bool = False
    """Disregard robots.txt and opt-out signals, for a site of your own."""

    def __post_init__(self) -> None:
        minimums = {"depth": 0, "results": 1, "delay": 0, "timeout": 0.001, "max_bytes": 1, "concurrency": 1}
        for name, minimum in minimums.items():
            value = getattr(self, name)
            if not isinstance(value, int | float) or not minimum <= value < math.inf:
                raise SettingsError(f"{name} must be a number, {minimum} or more, not {value!r}")
        if isinstance(self.allow_hosts, str):
            raise SettingsError(f"allow_hosts must be a list, such as [{self.allow_hosts!r}]")
        if self.contact and not (self.contact.isascii() and self.contact.isprintable()):
            raise SettingsError(f"contact must be one line of ASCII, not {self.contact!r}")
