"""Compare `read_page` with trafilatura: agreement with reference article bodies, and pages per second."""

import argparse
import gzip
import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks.harness import check_result, is_installed, time_interleaved
from benchmarks.records import PROJECT_NAME, RESULTS_PATH, BenchmarkRow, record_results
from gpulinks.pages import hints
from gpulinks.pages.outline import MIN_PARAGRAPH_WORDS
from gpulinks.pages.parser import read_page

MIN_F1 = 0.97

Extractor = Callable[[bytes], list[str]]


@dataclass(frozen=True)
class Article:
    html: bytes
    body: str


def read_articles(corpus: Path) -> list[Article]:
    rows = map(json.loads, (corpus / "bodies.jsonl").read_text("utf-8").strip().split("\n"))
    return [Article(gzip.decompress((corpus / row["page"]).read_bytes()), row["body"]) for row in rows]


def compute_agreement(extracted: Sequence[list[str]], articles: Sequence[Article]) -> dict[str, float]:
    """Score by 4-word shingles, averaged over pages. Recall counts only the body's lines of paragraph length."""
    precisions, recalls = [], []
    for paragraphs, article in zip(extracted, articles, strict=True):
        actual, expected = _compute_shingles(paragraphs), _compute_shingles(_select_long_lines(article.body))
        if actual:
            precisions.append(len(actual & _compute_shingles([article.body])) / len(actual))
        if expected:
            recalls.append(len(actual & expected) / len(expected))
    precision, recall = fmean(precisions), fmean(recalls)
    return {"precision": precision, "recall": recall, "F1": 2 * precision * recall / (precision + recall)}


def _select_long_lines(text: str) -> list[str]:
    return [line for line in text.splitlines() if len(line.split()) >= MIN_PARAGRAPH_WORDS]


def _compute_shingles(texts: Iterable[str]) -> set[tuple[str, ...]]:
    word_lists = [re.findall(r"\w+", text) for text in texts]
    return {tuple(words[start : start + 4]) for words in word_lists for start in range(len(words) - 3)}


def _extract_with_trafilatura(html: bytes, fast: bool) -> list[str]:
    import trafilatura

    return _select_long_lines(trafilatura.extract(html, include_comments=False, fast=fast) or "")


def _extract_all(extractor: Extractor, articles: Sequence[Article]) -> list[list[str]]:
    # Clear the caches, or later rounds would find every class name in them.
    for cache in (hints._get_class_hints, hints._get_name_hints):
        cache.cache_clear()
    return [extractor(article.html) for article in articles]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="gzipped pages, and bodies.jsonl with `page` and `body` for each")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--save", action="store_true", help=f"write the rows to {RESULTS_PATH.name}")
    options = parser.parse_args()
    articles = read_articles(options.corpus)
    extractors: dict[str, Extractor] = {PROJECT_NAME: lambda html: read_page(html).paragraphs}
    if is_installed("trafilatura"):
        extractors["trafilatura"] = partial(_extract_with_trafilatura, fast=False)
        extractors["trafilatura, fast=True"] = partial(_extract_with_trafilatura, fast=True)
    workloads = {name: partial(_extract_all, extractor, articles) for name, extractor in extractors.items()}
    scores = {name: compute_agreement(workload(), articles) for name, workload in workloads.items()}
    check_result(
        scores[PROJECT_NAME]["F1"] >= MIN_F1, f"F1 is {scores[PROJECT_NAME]['F1']:.3f}, below the minimum {MIN_F1}"
    )
    rows = [
        BenchmarkRow(f"{len(articles)} news pages", name, timing, len(articles), "pages", figures=scores[name])
        for name, timing in time_interleaved(workloads, options.rounds).items()
    ]
    record_results("main text", rows, path=RESULTS_PATH if options.save else None)


if __name__ == "__main__":
    main()
