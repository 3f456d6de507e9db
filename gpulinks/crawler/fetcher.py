"""Runs the jobs of a crawl: the fetcher, the scheduler and its event loop."""

import asyncio
import logging
import re
from collections import Counter, OrderedDict
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from selectolax.lexbor import LexborHTMLParser
from w3lib.encoding import html_to_unicode

from gpulinks.crawler.archive import ArchiveWriter, build_response_record
from gpulinks.crawler.client import MAX_CONNECTIONS_PER_HOST, Client, Response
from gpulinks.crawler.consent import parse_tdm_reservation
from gpulinks.crawler.frontier import IMAGE_DEPTH, Frontier, Job
from gpulinks.crawler.robots import NO_FOLLOW_DIRECTIVES, RobotsPolicy, get_opt_out_error, parse_directives
from gpulinks.crawler.urls import FailureReason, FetchError, Url
from gpulinks.errors import UnusableError
from gpulinks.io import file_types
from gpulinks.io.svg import is_svg
from gpulinks.io.urls import is_web_url
from gpulinks.log import ProgressBar
from gpulinks.pages.image_urls import BASE_SELECTOR, UrlResolver
from gpulinks.pages.parser import read_page

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

MAX_REDIRECTS = 10
_MAX_FALLBACKS = 8
_NON_PAGE_SUFFIX = re.compile(
    r"\.(?:jpe?g|png|gif|webp|avif|svg|pdf|zip|gz|xz|bz2|tar|exe|dmg|iso|mp[34]|webm|docx?|xlsx?|pptx?)$", re.IGNORECASE
)


@dataclass(slots=True)
class FetchResult:
    """The outcome of one job: the record kind, an error, and the jobs that it discovered."""

    kind: str
    error: FetchError | None = None
    jobs: list[Job] = field(default_factory=list)
    usable: bool = True
    """False for an image in an unsupported format, which is saved so that a run can report the reason."""


class Fetcher:
    """Runs jobs: follows redirects, applies robot exclusion, and saves pages and images."""

    def __init__(self, client: Client, frontier: Frontier, archive: ArchiveWriter, progress_bar: ProgressBar) -> None:
        self._client = client
        self._frontier = frontier
        self._archive = archive
        self._progress_bar = progress_bar
        self._robots = None if client.options.ignore_robots else RobotsPolicy(client)
        self._saved_count = self._skipped_count = 0
        self._update_progress()

    async def run_job(self, job: Job) -> set[str | None]:
        """Fetch and record `job`. Return the hosts that have new jobs."""
        try:
            redirects, response = await self._follow_redirects(job)
            result = await self._process_response(job, response) if response else FetchResult("known")
        except FetchError as error:
            redirects, response, result = [], None, FetchResult("none", error)
        # This block has no await, so jobs can't interleave between saving and committing.
        with self._frontier.begin_transaction():
            if not result.error:
                for redirect in redirects:
                    self._save_response(redirect, "redirect")
                if response:
                    self._save_response(response, result.kind)
            hosts = set(map(self._frontier.add_job, result.jobs))
            if not result.usable or (result.error and result.error.reason is not FailureReason.OPTED_OUT):
                hosts.add(self._frontier.add_fallback_job(job))
            self._frontier.finish_job(job, result.error)
        if result.error:
            self._skipped_count += 1
            logger.info("skipped %s: %s (%s)", job.url, result.error.detail, result.error.reason)
        self._update_progress()
        return hosts

    def _update_progress(self) -> None:
        self._progress_bar.update(0, f"{self._saved_count:,} saved, {self._skipped_count:,} skipped")

    async def _follow_redirects(self, job: Job) -> tuple[list[Response], Response | None]:
        """Return the redirect responses and the final response, which is None if it is already archived."""
        url = Url.from_string(job.url)
        redirects: list[Response] = []
        while len(redirects) <= MAX_REDIRECTS:
            saved_kind = self._frontier.get_record_kind(url.href)
            if saved_kind == "image" or (saved_kind == "page" and job.depth == 0):
                return redirects, None
            if self._robots:
                await self._robots.check_url(url)
                # A reserved page is fetched only for its links.
                if job.depth <= 0 and (error := await self._robots.get_reservation_error(url, use_tdm_file=False)):
                    raise error
            response = await self._client.fetch_url(url)
            if response.status == 200:
                return redirects, response
            if not (target := response.get_redirect_target()):
                raise FetchError(FailureReason.HTTP_ERROR, f"HTTP {response.status}")
            url = target
            redirects.append(response)
            if any(url == earlier.url for earlier in redirects):
                raise FetchError(FailureReason.REDIRECT_LOOP, f"the redirects lead back to {url.href}")
        raise FetchError(FailureReason.REDIRECT_LOOP, f"more than {MAX_REDIRECTS} redirects")

    def _save_response(self, response: Response, kind: str) -> None:
        if self._frontier.get_record_kind(response.url.href) != kind:
            record_location = self._archive.append_record(build_response_record(response, compress=kind != "image"))
            self._frontier.register_record(response.url.href, kind, record_location)
            self._saved_count += kind != "redirect"
            logger.debug("saved %s %s (%d bytes)", kind, response.url.href, len(response.body))

    async def _process_response(self, job: Job, response: Response) -> FetchResult:
        content_type = response.headers.get("Content-Type", "")
        header = response.body[: file_types.HEADER_SIZE]
        if job.depth != IMAGE_DEPTH and file_types.is_html_response(content_type, header):
            tree, image_jobs = await asyncio.to_thread(_parse_page, response, content_type)
            error = await self._get_opt_out_error(response, tree)
            links = await asyncio.to_thread(self._list_followed_links, response, tree) if job.depth else []
            link_jobs = [Job(link, job.depth - 1, response.url.href) for link in links]
            return FetchResult("page", error, link_jobs if error else link_jobs + image_jobs)
        expects_svg = job.depth == IMAGE_DEPTH or "svg" in content_type
        usable = bool(file_types.detect_image_format(response.body)) or (expects_svg and is_svg(response.body))
        if usable or (job.depth == IMAGE_DEPTH and file_types.detect_unsupported_format(response.body)):
            return FetchResult("image", await self._get_opt_out_error(response, None), usable=usable)
        description = f"{len(response.body):,} bytes of {content_type or 'no stated type'}"
        if job.depth == IMAGE_DEPTH:
            raise FetchError(FailureReason.NOT_AN_IMAGE, description)
        raise FetchError(FailureReason.UNSUPPORTED, f"neither a page nor an image: {description}")

    async def _get_opt_out_error(self, response: Response, tree: LexborHTMLParser | None) -> FetchError | None:
        if not self._robots:
            return None
        headers = list(response.headers.items())
        return get_opt_out_error(headers, tree) or await self._robots.get_reservation_error(
            response.url, use_tdm_file=parse_tdm_reservation(headers, tree) is None
        )

    def _list_followed_links(self, response: Response, tree: LexborHTMLParser) -> list[str]:
        is_nofollow = self._robots and parse_directives(response.headers.items(), tree) & NO_FOLLOW_DIRECTIVES
        return [] if is_nofollow else _extract_links(tree, response.url)


def _parse_page(response: Response, content_type: str) -> tuple[LexborHTMLParser, list[Job]]:
    """Return the DOM of the page and the jobs for its images."""
    url, html = response.url.href, html_to_unicode(content_type, response.body)[1]
    try:
        page = read_page(html, url)
    except UnusableError as error:
        raise FetchError(FailureReason.TOO_LARGE, error.detail) from None
    except Exception as error:  # A parser bug on one page must not abort the crawl and every resumed crawl.
        raise FetchError(FailureReason.UNREADABLE, repr(error)) from None
    tree = LexborHTMLParser(html.encode(errors="replace"))
    image_urls = (list(filter(is_web_url, image.addresses)) for image in page.images)
    return tree, [create_image_job(urls, url) for urls in image_urls if urls]


def create_image_job(urls: list[str], page: str | None) -> Job:
    return Job(urls[0], IMAGE_DEPTH, page, urls[1 : 1 + _MAX_FALLBACKS])


def _extract_links(tree: LexborHTMLParser, page_url: Url) -> list[str]:
    """Return the distinct URLs of linked pages on the site of `page_url`, except nofollow links."""
    resolver = UrlResolver(page_url.href, tree.css_first(BASE_SELECTOR))
    links = []
    for anchor in tree.css('a[href]:not([rel~="nofollow" i])'):
        for link in resolver.resolve(anchor.attrs.get("href") or ""):
            with suppress(FetchError):
                url = Url.from_string(link)
                if url.site == page_url.site and not _NON_PAGE_SUFFIX.search(url.href.partition("?")[0]):
                    links.append(url.href)
    return list(dict.fromkeys(links))


async def drain_frontier(frontier: Frontier, fetcher: Fetcher, concurrency: int) -> None:
    """Run all jobs, at most `concurrency` at a time. Hosts are served round-robin, so none can starve the others."""
    ready_hosts = OrderedDict.fromkeys(frontier.get_waiting_hosts())
    running: dict[asyncio.Task[set[str | None]], str] = {}
    active_counts: Counter[str] = Counter()
    try:
        while ready_hosts or running:
            while ready_hosts and len(running) < concurrency:
                host, _ = ready_hosts.popitem(last=False)
                # A host that is not requeued here is requeued when one of its jobs finishes.
                if active_counts[host] < MAX_CONNECTIONS_PER_HOST and (job := frontier.claim_job(host)):
                    running[asyncio.create_task(fetcher.run_job(job))] = host
                    active_counts[host] += 1
                    ready_hosts[host] = None
            finished = (await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED))[0] if running else ()
            for task in finished:
                host = running.pop(task)
                active_counts -= Counter([host])
                ready_hosts.update((name, None) for name in (host, *task.result()) if name is not None)
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)


def run_in_thread(coroutine: Coroutine[Any, Any, Result], thread_count: int = 1) -> Result:
    """Run `coroutine` in an event loop on a new thread, because a notebook's thread already runs a loop.

    `KeyboardInterrupt` cancels the coroutine and propagates once it has ended. `thread_count` is the size of the loop's
    default executor, which resolves host names and parses pages.
    """
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(thread_count))
    task = loop.create_task(coroutine)

    async def await_task() -> Result:
        return await task

    def run_loop() -> Result:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(await_task())

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(run_loop)
        try:
            return future.result()
        finally:
            if not future.done():
                with suppress(RuntimeError):  # The loop has just closed.
                    loop.call_soon_threadsafe(task.cancel)
