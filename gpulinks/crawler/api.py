"""`gpulinks.crawl`."""

import json
import logging
import os
import sqlite3
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from upath import UPath

from gpulinks.crawler.archive import ArchiveWriter, build_info_record
from gpulinks.crawler.client import Client, build_user_agent
from gpulinks.crawler.fetcher import Fetcher, drain_frontier, run_in_thread
from gpulinks.crawler.frontier import DATABASE_NAME, Frontier, Job
from gpulinks.crawler.network_filter import PrivateNetworkFilter, parse_host
from gpulinks.crawler.options import CrawlOptions
from gpulinks.crawler.seeds import add_missing_images, classify_inputs, parse_url, search_pages
from gpulinks.errors import InputError, OutputError, SettingsError
from gpulinks.log import ProgressBar
from gpulinks.output_directory import reserve_output_directory
from gpulinks.storage import Location, is_local, open_atomic_writer, resolve_path

logger = logging.getLogger(__name__)

SKIP_LOG_NAME = "skipped.log"


@dataclass(frozen=True)
class CrawlSummary:
    """Totals for the output directory, including earlier crawls into it."""

    folder: Path
    """The output directory."""
    pages: int
    images: int
    skipped: dict[str, int]
    """Counts by reason. `skipped.log` has one line per skipped URL."""


def crawl(
    inputs: Location | Sequence[Location],
    out: Location,
    *,
    query: str | None = None,
    searxng: str | None = None,
    progress: bool = False,
    **options: Any,
) -> CrawlSummary:
    """Save pages and their images in `out` as WARC, for `run`. A repeated call resumes and retries failed URLs.

    Args:
        inputs: URLs, files of URLs, and archives or documents whose missing images are to be fetched.
        out: A local directory that is new, empty, or an earlier crawl's.
        query: Words for an image search, whose pages are crawled too.
        searxng: The URL of the SearXNG instance to query.
        progress: Show counts on standard error during the crawl.
        options: The fields of `gpulinks.crawler.options.CrawlOptions`.

    Raises:
        InputError: An input is invalid, or nothing could be saved.
        OutputError: `out` contains other files or is locked, or the disk is full.
        SettingsError: An option is invalid.
    """
    if unknown_names := options.keys() - CrawlOptions.__dataclass_fields__.keys():
        raise SettingsError(f"crawl has no option {min(unknown_names)!r}")
    crawl_options = CrawlOptions(**options)
    allowed_hosts = list(map(parse_host, crawl_options.allow_hosts))
    if bool(query) != bool(searxng):
        raise SettingsError("a search needs both --query and --searxng, the URL of a SearXNG instance")
    urls, documents = classify_inputs([inputs] if isinstance(inputs, str | os.PathLike | UPath) else inputs)
    directory = _check_output_directory(resolve_path(out), has_inputs=bool(urls or documents or query))
    search_urls = []
    if query and searxng:
        search_urls = run_in_thread(search_pages(parse_url(searxng, "--searxng"), query, crawl_options))
    logger.info("seeds: %d URLs, %d search results, %d documents", len(urls), len(search_urls), len(documents))
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with closing(Frontier(directory)) as frontier:
            with frontier.begin_transaction():
                frontier.resume_crawl(
                    f"{crawl_options.max_bytes} {crawl_options.ignore_robots} {crawl_options.delay:g}"
                )
                network_filter = PrivateNetworkFilter(
                    [*allowed_hosts, *frontier.register_seed_hosts((url.host, url.port) for url in urls)]
                )
                for url in [*(seed.href for seed in urls), *search_urls]:
                    frontier.add_job(Job(url, crawl_options.depth))
                if documents:
                    add_missing_images(documents, frontier, obey_robots=not crawl_options.ignore_robots)
            try:
                run_in_thread(
                    _fetch_all(directory, frontier, network_filter, crawl_options, progress),
                    thread_count=crawl_options.concurrency,
                )
            except KeyboardInterrupt as interrupt:
                interrupt.add_note("repeat the command to resume")
                _write_summary(directory, frontier)
                raise
            summary = _write_summary(directory, frontier)
            if not summary.pages and not summary.images and (first_failure := next(frontier.iter_failures(), None)):
                url, _, reason, detail = first_failure
                raise InputError(f"nothing could be saved. {url}: {detail} ({reason}); see {directory / SKIP_LOG_NAME}")
            return summary
    except sqlite3.Error as error:
        if error.sqlite_errorname == "SQLITE_BUSY":
            message = f"another crawl is writing to {directory}: wait for it, or choose another directory"
            raise OutputError(message) from None
        raise OutputError(f"{directory / DATABASE_NAME} can't be used: {error}") from error
    except OSError as error:
        raise OutputError(f"{directory} can't be written: {error}. Repeat the command to resume") from error


def _check_output_directory(out: UPath, *, has_inputs: bool) -> Path:
    if not is_local(out):
        raise OutputError(f"{out} is not a local directory: crawl into one, and copy its archives from there")
    if not (out / DATABASE_NAME).exists():
        if not has_inputs:
            raise InputError("nothing to crawl: give URLs, files or --query")
        # No marker is written: it would exclude the directory from a run's input.
        reserve_output_directory(out, "crawl", check_only=True)
    return Path(out.path)


async def _fetch_all(
    directory: Path,
    frontier: Frontier,
    network_filter: PrivateNetworkFilter,
    options: CrawlOptions,
    show_progress: bool,
) -> None:
    info_record = build_info_record(build_user_agent(options), obeys_robots=not options.ignore_robots)
    with closing(ArchiveWriter(directory, frontier.allocate_archive_id, info_record)) as archive:
        async with Client(options, network_filter) as client:
            with ProgressBar("crawling", enabled=show_progress) as progress_bar:
                fetcher = Fetcher(client, frontier, archive, progress_bar)
                await drain_frontier(frontier, fetcher, options.concurrency)


def _write_summary(directory: Path, frontier: Frontier) -> CrawlSummary:
    reasons: Counter[str] = Counter()
    with open_atomic_writer(UPath(directory / SKIP_LOG_NAME)) as stream:
        for url, page, reason, detail in frontier.iter_failures():
            reasons[reason] += 1
            stream.write(json.dumps({"url": url, "page": page, "reason": reason, "detail": detail}).encode() + b"\n")
    record_counts = frontier.count_records()
    return CrawlSummary(
        directory, record_counts.get("page", 0), record_counts.get("image", 0), dict(reasons.most_common())
    )
