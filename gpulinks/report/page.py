"""Renders the report's sections into one HTML file."""

import base64
import hashlib
from importlib.resources import files
from pathlib import PureWindowsPath

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from upath import UPath

from gpulinks.report.digest import MAX_PAGES, build_digest
from gpulinks.report.duplicates import build_duplicate_section
from gpulinks.report.link_sample import sample_links
from gpulinks.report.markup import get_safe_url, truncate_text
from gpulinks.report.sample import read_sample
from gpulinks.report.sections import (
    MAX_LINK_CARDS,
    build_cluster_cards,
    build_link_cards,
    build_skip_groups,
    build_visterm_cards,
)
from gpulinks.report.thumbnails import ThumbnailCache
from gpulinks.results import Results
from gpulinks.settings import TextSettings
from gpulinks.storage import write_bytes
from gpulinks.text.analyzer import Analyzer


def write_report(results: Results) -> UPath:
    """Write `report.html` into the output directory of `results`, and return its path."""
    manifest = results.manifest
    sample, thumbnails = read_sample(results), ThumbnailCache(results.create_original_reader())
    link_sample = sample_links(results, MAX_LINK_CARDS)
    # Always the lexicon analyzer: a statistical tagger would take longer than the rest of the report.
    analyzer = Analyzer(TextSettings())
    style, script = (
        files(__package__).joinpath("assets", name).read_text("utf-8") for name in ("report.css", "report.js")
    )
    html = (
        _create_environment()
        .get_template("report.html")
        .render(
            manifest=manifest,
            inputs=list(map(_get_file_name, manifest.inputs)),
            max_digest_pages=MAX_PAGES,
            cards=build_link_cards(results, link_sample, thumbnails, analyzer),
            bands=link_sample.bands,
            clusters=build_cluster_cards(results, sample, thumbnails),
            topics=build_digest(sample, thumbnails, analyzer),
            duplicates=build_duplicate_section(results, thumbnails),
            visterms=build_visterm_cards(results, thumbnails),
            skips=build_skip_groups(results),
            style=Markup(style),
            script=Markup(script),
            policy=_build_security_policy(style, script),
        )
    )
    write_bytes(results.layout.report, html.encode(errors="replace"))
    return results.layout.report


def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__, "assets"),
        autoescape=True,
        # Each template is rendered once, so constant folding costs more than it saves.
        optimized=False,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        truncate_text=truncate_text, safe_url=get_safe_url, format_count=_format_count, file_name=_get_file_name
    )
    return environment


def _get_file_name(location: str) -> str:
    """Return the last component of `location`. Reports get shared, so they must not disclose input paths."""
    return PureWindowsPath(location).name or location  # `PureWindowsPath` splits at both "/" and "\".


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _build_security_policy(style: str, script: str) -> str:
    """Return a Content-Security-Policy that allows only `style`, `script` and data images, in case escaping fails."""
    style_hash, script_hash = (
        base64.b64encode(hashlib.sha256(text.encode()).digest()).decode() for text in (style, script)
    )
    return (
        f"default-src 'none'; img-src data:; style-src 'sha256-{style_hash}'; script-src 'sha256-{script_hash}'; "
        "base-uri 'none'; form-action 'none'"
    )
