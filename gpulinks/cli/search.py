"""`gpulinks search`: images for words or for an image, or paragraphs for an image."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from gpulinks.cli.options import (
    Subparsers,
    add_command,
    add_device_option,
    add_filter_options,
    format_left_out,
    get_filter_options,
    parse_count,
)
from gpulinks.errors import SettingsError
from gpulinks.log import escape_for_terminal

if TYPE_CHECKING:
    from gpulinks.results import ImageHit, ParagraphHit

_MAX_PRINTED_TAGS = 8
_MAX_PRINTED_CHARACTERS = 240


def register_commands(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "search",
        handle_search,
        help="find images for words or an image, or paragraphs for an image",
        description="Find the images of a finished run whose tags match some words. "
        "With --similar, find those that look like an image. "
        "With --image, find the paragraphs that go with an image, across all pages.",
    )
    parser.add_argument("out", metavar="OUT", help="the output directory of a run")
    query = parser.add_argument(
        "query",
        metavar="QUERY",
        nargs="+",
        default=[],
        help="words to look for; with --image, the image's text, if any",
    )
    # With nargs="*", argparse would reject words that follow an option.
    query.required = False
    query_image = parser.add_mutually_exclusive_group()
    query_image.add_argument("--image", metavar="FILE", help="find paragraphs for this image")
    query_image.add_argument("--similar", metavar="FILE", help="find images that look like this image")
    parser.add_argument(
        "--top", metavar="N", type=parse_count, help="number of hits (default: 20 images, 10 paragraphs)"
    )
    parser.add_argument("--json", action="store_true", help="print each hit in full, as one line of JSON")
    add_device_option(parser)
    add_filter_options(parser)


def handle_search(options: argparse.Namespace) -> None:
    query, filters = " ".join(options.query).strip(), get_filter_options(options)
    if not query and options.image is None and options.similar is None:
        raise SettingsError("give some words to search for, or --image FILE, or --similar FILE")
    if query and options.similar is not None:
        raise SettingsError("--similar compares pixels, so it takes no words; to require a tag, use --tag")
    if filters and options.image is not None:
        raise SettingsError("the filters select images, but --image finds paragraphs")

    from gpulinks.results import load

    results = load(options.out)
    arguments = filters | ({} if options.top is None else {"top": options.top})
    if options.image is None and options.similar is None:
        _print_hits(results.search(query, **arguments), _format_image_hit, options.json)
    else:
        from gpulinks.model import Model

        arguments["model"] = Model.load(results.output_directory, options.device)
        if options.similar is not None:
            _print_hits(results.search_similar(options.similar, **arguments), _format_image_hit, options.json)
        else:
            _print_hits(results.search_image(options.image, query, **arguments), _format_paragraph_hit, options.json)
    if left_out := results.select_rows(**filters).left_out:
        print(f"The filters left out {format_left_out(left_out)} of {len(results):,} images", file=sys.stderr)


def _print_hits(hits: Sequence[Any], format_hit: Callable[[Any], list[str]], as_json: bool) -> None:
    for hit in hits:
        # With the default `ensure_ascii`, json.dumps escapes every control character.
        print(json.dumps(asdict(hit)) if as_json else "\n".join(map(escape_for_terminal, format_hit(hit))))
    if not hits:
        print("Nothing found.", file=sys.stderr)


def _format_paragraph_hit(hit: "ParagraphHit") -> list[str]:
    return _format_hit(hit.score, f"{hit.page or hit.source}, paragraph {hit.paragraph_index}", text=hit.paragraph)


def _format_image_hit(hit: "ImageHit") -> list[str]:
    tags = ", ".join(term for term, _ in hit.tags[:_MAX_PRINTED_TAGS])
    return _format_hit(hit.score, hit.image, page=hit.page, tags=tags, text=hit.caption or hit.alt or hit.paragraph)


def _format_hit(score: float, heading: str, **details: str | None) -> list[str]:
    lines = [f"{score:.3f}  {heading}"]
    for label, text in details.items():
        if text:
            ellipsis = "..." if len(text) > _MAX_PRINTED_CHARACTERS else ""
            lines.append(f"       {label}: {text[:_MAX_PRINTED_CHARACTERS]}{ellipsis}")
    return lines
