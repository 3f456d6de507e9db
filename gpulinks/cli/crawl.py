"""`gpulinks crawl`: pages and their images, as WARC."""

import argparse
from dataclasses import fields

from gpulinks.cli.options import Subparsers, add_command, parse_count
from gpulinks.crawler.options import CrawlOptions
from gpulinks.log import escape_for_terminal

_NUMERIC_OPTIONS = (
    ("depth", parse_count, "N", "links to follow from each given page, staying on its site"),
    ("results", parse_count, "N", "pages to take from the search"),
    ("delay", float, "SECONDS", "time between requests to one host; more if its robots.txt asks"),
    ("timeout", float, "SECONDS", "deadline for each request"),
    ("max_bytes", parse_count, "N", "size cap for each response, after decompression"),
    ("concurrency", parse_count, "N", "concurrent requests, over all hosts"),
)


def register_commands(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "crawl",
        handle_crawl,
        help="save pages and their images as WARC",
        description="Save pages and their images as WARC, for `gpulinks run`. Given archives or documents that lack "
        "their images, fetch those. Repeating the command resumes the crawl and retries only what failed.",
    )
    parser.add_argument(
        "inputs", metavar="URL|FILE", nargs="*", help="a page, a file with one URL a line, or an input of `run`"
    )
    parser.add_argument("-o", "--out", metavar="DIR", required=True, help="a new directory, or an earlier crawl's")
    parser.add_argument("--query", metavar="WORDS", help="crawl the pages that an image search finds")
    parser.add_argument("--searxng", metavar="URL", help="the SearXNG instance to query")
    for name, value_type, metavar, help_text in _NUMERIC_OPTIONS:
        flag, default = f"--{name.replace('_', '-')}", getattr(CrawlOptions, name)
        help_text = f"{help_text} (default: {default})"
        parser.add_argument(flag, type=value_type, metavar=metavar, default=default, help=help_text)
    parser.add_argument(
        "--allow-host",
        dest="allow_hosts",
        metavar="HOST[:PORT]",
        action="append",
        default=[],
        help="let pages and redirects lead to this private or local host; may be repeated",
    )
    parser.add_argument("--contact", metavar="ADDRESS", help="your e-mail or web address, for the User-Agent header")
    parser.add_argument(
        "--ignore-robots", action="store_true", help="disregard robots.txt and opt-out signals, on a site of your own"
    )


def handle_crawl(options: argparse.Namespace) -> None:
    from gpulinks.crawler import api

    crawl_options = {field.name: getattr(options, field.name) for field in fields(CrawlOptions)}
    summary = api.crawl(
        options.inputs, options.out, query=options.query, searxng=options.searxng, progress=True, **crawl_options
    )
    pages, images = (
        f"{count:,} {noun}{'s' * (count != 1)}" for count, noun in ((summary.pages, "page"), (summary.images, "image"))
    )
    print(escape_for_terminal(f"{summary.folder} has {pages} and {images}"))
    if summary.skipped:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in summary.skipped.items())
        print(escape_for_terminal(f"skipped: {reasons} (see {summary.folder / api.SKIP_LOG_NAME})"))
