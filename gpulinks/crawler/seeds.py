"""The seeds of a crawl: URLs, URL lists, missing images of archives and documents, and search results."""

import logging
import re
from collections.abc import Iterator, Sequence
from itertools import count
from urllib.parse import urlencode

from pydantic import BaseModel, ValidationError
from selectolax.lexbor import LexborHTMLParser
from upath import UPath
from w3lib.encoding import html_to_unicode

from gpulinks.crawler.client import Client
from gpulinks.crawler.fetcher import create_image_job
from gpulinks.crawler.frontier import Frontier, Job
from gpulinks.crawler.network_filter import PrivateNetworkFilter
from gpulinks.crawler.options import CrawlOptions
from gpulinks.crawler.robots import get_opt_out_error
from gpulinks.crawler.urls import FailureReason, FetchError, Url
from gpulinks.errors import InputError
from gpulinks.io.file_types import HEADER_SIZE
from gpulinks.io.urls import is_web_url
from gpulinks.pages.loading import find_missing_images
from gpulinks.storage import Location, resolve_path

logger = logging.getLogger(__name__)

_MAX_REPEATED_PAGES = 3
"""A search ends after this many consecutive result pages without a new URL."""
_LIMITER_ADVICE = (
    "SearXNG's limiter allows 4 JSON requests an hour; add your address to botdetection.ip_lists.pass_ip in its "
    "limiter.toml, or turn server.limiter off"
)
_COMMENT = re.compile(r"(?:^|\s)#.*")
_COLUMN_HEADERS = ("url", "urls")


def classify_inputs(inputs: Sequence[Location]) -> tuple[list[Url], list[UPath]]:
    """Split `inputs` into URLs, including those in URL lists, and paths of archives and documents."""
    urls, documents = [], []
    for location in inputs:
        if isinstance(location, str) and is_web_url(location.strip()):
            urls.append(parse_url(location, "an input"))
        elif not (path := resolve_path(location)).exists():
            raise InputError(f"{location} is not a file or directory, and a URL starts with http:// or https://")
        elif path.is_file() and (listed_urls := _read_url_list(path)) is not None:
            urls += listed_urls
        else:
            documents.append(path)
    return urls, documents


def parse_url(text: str, error_prefix: str) -> Url:
    try:
        return Url.from_string(text)
    except FetchError as error:
        redacted_text = re.sub("//[^/]*@", "//...@", text)[:100]
        raise InputError(f"{error_prefix} is {redacted_text!r}: {error.detail}") from None


def _read_url_list(path: UPath) -> list[Url] | None:
    """Return the URLs in `path`, or None if it neither starts with a URL nor has the suffix .txt."""
    with path.open("rb") as stream:
        header = stream.read(32 * HEADER_SIZE)
        _, first_line = next(_iter_lines(header), (0, ""))
        if not is_web_url(first_line) and path.suffix.lower() != ".txt":
            return None
        urls = [
            _parse_line(line, f"{path}, line {line_number},")
            for line_number, line in _iter_lines(header + stream.read())
        ]
    if not urls:
        raise InputError(f"{path} has no URL in it")
    return urls


def _iter_lines(data: bytes) -> Iterator[tuple[int, str]]:
    for line_number, line in enumerate(html_to_unicode(None, data)[1].splitlines(), 1):
        # CSV exported from a spreadsheet has quotation marks and empty cells.
        cell = _COMMENT.sub("", line).strip().strip(",;\t").strip().strip('"').strip()
        if cell and cell.lower() not in _COLUMN_HEADERS:
            yield line_number, cell


def _parse_line(line: str, error_prefix: str) -> Url:
    if re.search(r"\t|[\s,;]\"?https?://|\"[,;]", line):
        raise InputError(f"{error_prefix} has several values: write one URL a line")
    return parse_url(line, error_prefix)


def add_missing_images(documents: Sequence[UPath], frontier: Frontier, *, obey_robots: bool) -> None:
    for missing in find_missing_images(documents):
        tree = LexborHTMLParser(html_to_unicode(None, missing.html)[1]) if obey_robots and missing.html else None
        if obey_robots and (opt_out_error := get_opt_out_error(missing.robots_headers, tree)):
            frontier.reject_job(Job(missing.page or "", 0), opt_out_error)
        else:
            for urls in missing.image_urls:
                frontier.add_job(create_image_job(urls, missing.page))


class _SearchResult(BaseModel):
    url: str | None = None
    """The URL of the page that contains the image."""


class _SearchResponse(BaseModel):
    results: list[_SearchResult]
    unresponsive_engines: list[list[str]] = []
    """The name and the error of each engine that failed."""


async def search_pages(endpoint: Url, query: str, options: CrawlOptions) -> list[str]:
    """Return page URLs from SearXNG's image search.

    `endpoint` is allowed only in this client's filter, so search results and their pages can't lead to it.
    """
    base_url = endpoint.href.partition("?")[0].rstrip("/").removesuffix("/search")
    urls: dict[str, None] = {}
    engine_errors: dict[str, None] = {}
    last_new_page = 0
    # Without Accept-Language, SearXNG assumes English, and its limiter refuses the request.
    async with Client(options, PrivateNetworkFilter([(endpoint.host, endpoint.port)]), language="en") as client:
        for page_number in count(1):
            parameters = urlencode({"q": query, "format": "json", "categories": "images", "pageno": page_number})
            try:
                response = await _fetch_search_page(client, Url.from_string(f"{base_url}/search?{parameters}"))
            except FetchError as error:
                advice = f"; {_LIMITER_ADVICE}" if error.detail == "HTTP 429" else ""
                message = f"the search at {base_url} failed on result page {page_number}: {error.detail}{advice}"
                if not urls:
                    raise InputError(message) from None
                logger.warning("%s. Crawling the %d pages that it found", message, len(urls))
                break
            engine_errors.update((": ".join(entry), None) for entry in response.unresponsive_engines)
            previous_count = len(urls)
            urls.update((result.url, None) for result in response.results if result.url)
            last_new_page = page_number if len(urls) > previous_count else last_new_page
            if (
                not response.results
                or page_number - last_new_page >= _MAX_REPEATED_PAGES
                or len(urls) >= options.results
            ):
                break
    engine_note = f"; these engines did not respond: {', '.join(engine_errors):.1000}" if engine_errors else ""
    if not urls:
        raise InputError(f"the search at {base_url} found nothing for {query!r}{engine_note}")
    if engine_errors:
        logger.warning("the search at %s found %d pages%s", base_url, len(urls), engine_note)
    return list(urls)[: options.results]


async def _fetch_search_page(client: Client, url: Url) -> _SearchResponse:
    response = await client.fetch_with_redirects(url)
    if response.status == 403:
        raise FetchError(FailureReason.HTTP_ERROR, "HTTP 403; add json to search.formats in its settings.yml")
    if response.status != 200:
        raise FetchError(FailureReason.HTTP_ERROR, f"HTTP {response.status}")
    try:
        return _SearchResponse.model_validate_json(response.body)
    except ValidationError:
        raise FetchError(FailureReason.UNSUPPORTED, "the response is not SearXNG's JSON") from None
