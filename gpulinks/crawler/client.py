"""An HTTP client with per-host rate limits, time and size limits, and retries after transient failures."""

import asyncio
import logging
import string
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import mktime_tz, parsedate_tz
from typing import Self
from urllib.parse import quote

import aiohttp
from aiohttp.http import HttpProcessingError
from multidict import CIMultiDictProxy
from yarl import URL

from gpulinks import __version__
from gpulinks.crawler.network_filter import FilteringResolver, PrivateNetworkFilter
from gpulinks.crawler.options import CrawlOptions
from gpulinks.crawler.urls import FailureReason, FetchError, Url
from gpulinks.errors import Reason, UnusableError
from gpulinks.io.http_body import decode_content
from gpulinks.io.read_errors import translate_read_errors

logger = logging.getLogger(__name__)

MAX_CONNECTIONS_PER_HOST = 4
MAX_WAIT_SECONDS = 60
"""The URLs of a host that requests a longer pause fail, and a later crawl retries them."""
ROBOT_NAME = "gpulinks"
BACKOFF_SECONDS = (1.0, 3.0)
"""The delays before the second and third attempts."""
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_RETRYABLE_STATUSES = (408, 429, 500, 502, 503, 504)
_KEEP_ALIVE_SECONDS = 2
"""With a longer keep-alive, a crawl of many hosts runs out of file descriptors."""


@dataclass(frozen=True, slots=True)
class Response:
    url: Url
    status: int
    headers: CIMultiDictProxy[str]
    body: bytes
    """Decompressed. Empty unless the status is 2xx."""
    started_at: datetime

    def get_redirect_target(self) -> Url | None:
        if self.status not in _REDIRECT_STATUSES or "Location" not in self.headers:
            return None
        location = quote(self.headers["Location"], safe=string.punctuation, errors="surrogateescape")
        return Url.from_string(location, self.url.href)


def build_user_agent(options: CrawlOptions) -> str:
    comment = "; ".join(filter(None, ["crawler for image and text data sets", options.contact]))
    return f"{ROBOT_NAME}/{__version__} ({comment})"


class HostRateLimiter:
    """Limits the concurrent requests to one host, and starts them at least `delay` seconds apart."""

    def __init__(self, delay: float) -> None:
        self.delay = delay
        self._last_start = self._paused_until = float("-inf")
        self._connections = asyncio.Semaphore(MAX_CONNECTIONS_PER_HOST)
        self._start_lock = asyncio.Lock()

    def pause_for(self, seconds: float) -> None:
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)

    @asynccontextmanager
    async def acquire_slot(self) -> AsyncIterator[datetime]:
        """Wait until a request may start, and yield the start time."""
        async with self._connections:
            async with self._start_lock:
                while (wait_seconds := max(self._last_start + self.delay, self._paused_until) - time.monotonic()) > 0:
                    if self._paused_until - time.monotonic() > MAX_WAIT_SECONDS:
                        detail = f"the host requested a pause; {wait_seconds:.0f} s of it remain"
                        raise FetchError(FailureReason.HTTP_ERROR, detail)
                    await asyncio.sleep(wait_seconds)
                self._last_start = time.monotonic()
            yield datetime.now(UTC)


class Client:
    def __init__(
        self, options: CrawlOptions, network_filter: PrivateNetworkFilter, language: str | None = None
    ) -> None:
        self.options = options
        self.rate_limiters: defaultdict[str, HostRateLimiter] = defaultdict(lambda: HostRateLimiter(options.delay))
        self._network_filter = network_filter
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                resolver=FilteringResolver(network_filter), limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS
            ),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": build_user_agent(options), "Accept-Encoding": "gzip, deflate"}
            | ({"Accept-Language": language} if language else {}),
            auto_decompress=False,  # aiohttp does not detect a truncated gzip stream.
            timeout=aiohttp.ClientTimeout(total=None),
            max_field_size=1 << 16,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def fetch_url(self, url: Url, *, truncate_at: int | None = None) -> Response:
        """GET `url` with retries, without following redirects.

        A body larger than `options.max_bytes` is an error. If `truncate_at` is given, it replaces that limit, and a
        larger body is truncated instead.
        """
        self._network_filter.check_ip_literal(url)
        for seconds in BACKOFF_SECONDS:
            try:
                return await self._fetch_once(url, truncate_at)
            except FetchError as error:
                if not error.transient:
                    raise
                logger.debug("retrying %s in %g s: %s", url.href, seconds, error.detail)
            await asyncio.sleep(seconds)
        return await self._fetch_once(url, truncate_at)

    async def fetch_with_redirects(self, url: Url, *, truncate_at: int | None = None) -> Response:
        """Follow up to 5 redirects without checking robots.txt. A sixth redirect is returned as the response."""
        response = await self.fetch_url(url, truncate_at=truncate_at)
        for _ in range(5):
            if target := response.get_redirect_target():
                response = await self.fetch_url(target, truncate_at=truncate_at)
        return response

    async def _fetch_once(self, url: Url, truncate_at: int | None) -> Response:
        rate_limiter = self.rate_limiters[url.host]
        try:
            async with (
                rate_limiter.acquire_slot() as started_at,
                asyncio.timeout(self.options.timeout),
                self._session.get(URL(url.href, encoded=True), allow_redirects=False) as response,
            ):
                if response.status in _RETRYABLE_STATUSES:
                    rate_limiter.pause_for(_parse_retry_after(response))
                    raise FetchError(FailureReason.HTTP_ERROR, f"HTTP {response.status}", transient=True)
                body = await self._read_body(response, truncate_at) if response.status // 100 == 2 else b""
                return Response(url, response.status, response.headers, body, started_at)
        except TimeoutError:
            raise FetchError(FailureReason.TIMEOUT, f"no complete response within {self.options.timeout:g} s") from None
        except aiohttp.ClientConnectorCertificateError as error:
            cause_text = getattr(error.certificate_error, "verify_message", error.certificate_error)
            advice = "SSL_CERT_FILE may name a private authority's certificate"
            raise FetchError(
                FailureReason.CONNECTION, f"the certificate is not trusted ({cause_text}); {advice}"
            ) from None
        except (aiohttp.ClientError, HttpProcessingError, OSError, ValueError, OverflowError) as error:
            transient = not isinstance(error, aiohttp.ClientConnectorError | ValueError)
            raise FetchError(
                FailureReason.CONNECTION, str(error) or type(error).__name__, transient=transient
            ) from None

    async def _read_body(self, response: aiohttp.ClientResponse, truncate_at: int | None) -> bytes:
        too_large = FetchError(FailureReason.TOO_LARGE, f"more than {self.options.max_bytes:,} bytes")
        if not truncate_at and (response.content_length or 0) > self.options.max_bytes:
            raise too_large
        body = bytearray()
        async for chunk in response.content.iter_chunked(1 << 16):
            body += chunk
            if truncate_at and len(body) > truncate_at:
                break
            if not truncate_at and len(body) > self.options.max_bytes:
                raise too_large
        coding = response.headers.get("Content-Encoding", "").strip().lower()
        limit = truncate_at or self.options.max_bytes
        try:
            with translate_read_errors():
                content, is_complete = decode_content(bytes(body), coding, limit)
        except UnusableError as error:
            if error.reason is Reason.TOO_LARGE:
                raise too_large from None
            content, is_complete = b"", False
        if len(content) > limit and not truncate_at:
            raise too_large
        is_mislabeled = "gzip" in coding and content == body
        if body and max(len(body), len(content)) <= limit and (is_mislabeled or not is_complete):
            raise FetchError(FailureReason.CONNECTION, f"the {coding} body is truncated or corrupt", transient=True)
        return content


def _parse_retry_after(response: aiohttp.ClientResponse) -> float:
    """Return the seconds to wait according to Retry-After, which contains either seconds or a date."""
    value = response.headers.get("Retry-After", "")
    if value.isdecimal():
        return float(value)
    if date := parsedate_tz(value):
        return mktime_tz(date) - time.time()
    return BACKOFF_SECONDS[0] if response.status == 429 else 0
