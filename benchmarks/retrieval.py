"""Benchmark keyword and paragraph search: `python -m benchmarks.retrieval PAGES --size 1000000`.

A run on PAGES provides the model, the queries and the source data. Each synthetic paragraph is a random half of the
terms of two adjacent real paragraphs, and each synthetic image is a real row with perturbed tag scores.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from scipy.sparse import csr_array
from upath import UPath

import gpulinks
from benchmarks.harness import Timing, check_result, measure_peak_megabytes, measure_seconds, time_interleaved
from benchmarks.records import PROJECT_NAME, RESULTS_PATH, BenchmarkRow, record_results
from gpulinks.io.image_decode import IMAGE_SIZE
from gpulinks.linking.retrieval import RetrievalModel, RetrievalVectors
from gpulinks.output_directory import Part, get_part_name
from gpulinks.results import Results
from gpulinks.results.indexes import KEYWORD_INDEX_PATH
from gpulinks.results.keywords import write_keyword_index
from gpulinks.results.media import compute_media_products
from gpulinks.results.postings import select_top_rows
from gpulinks.results.segments import SegmentIndex, read_terms, write_segment_index
from gpulinks.storage import write_table
from gpulinks.text.analyzer import Terms

QUERY_COUNT = 50
TOP_PARAGRAPHS, TOP_IMAGES = 10, 20
IMAGES_PER_PART, SEGMENTS_PER_PART = 500, 3000


class ExhaustiveScorer:
    """Scores every segment exactly from in-memory vectors, with one sparse and one dense product."""

    def __init__(self, batches: list[RetrievalVectors], retrieval: RetrievalModel) -> None:
        self.retrieval = retrieval
        self.ids = np.unique(np.concatenate([np.unique(batch.ids) for batch in batches]))
        columns = np.concatenate([np.searchsorted(self.ids, batch.ids).astype(np.int32) for batch in batches])
        offsets = np.cumsum(np.concatenate([[0], *(np.diff(batch.offsets) for batch in batches)]), dtype=np.int32)
        self.text = csr_array((np.concatenate([batch.weights for batch in batches]), columns, offsets))
        self.media_factors = np.concatenate([batch.media_factors for batch in batches])

    def compute_scores(self, query: RetrievalVectors) -> np.ndarray:
        dense, is_known = np.zeros(len(self.ids), np.float32), np.isin(query.ids, self.ids)
        dense[np.searchsorted(self.ids, query.ids[is_known])] = query.weights[is_known]
        return self.retrieval.compute_scores(
            self.text @ dense, *compute_media_products(self.media_factors, query.media_factors[0]).T
        )


def benchmark_paragraph_search(results: Results, size: int, directory: UPath) -> list[BenchmarkRow]:
    retrieval = RetrievalModel(results.model.linker)
    batches = [retrieval.encode_segments(terms) for terms in _generate_segments(results, size)]
    build_seconds = measure_seconds(lambda: write_segment_index(directory, batches, seed=0))
    index, exhaustive = SegmentIndex(directory, size), ExhaustiveScorer(batches, retrieval)
    batches.clear()

    rows = []
    for query_type, queries in _build_image_queries(results, retrieval).items():
        correct_count = 0
        for query in queries:
            scores, (segments, reported_scores) = (
                exhaustive.compute_scores(query),
                index.search(query, retrieval, TOP_PARAGRAPHS),
            )
            check_result(
                np.allclose(reported_scores, scores[segments], atol=1e-5),
                "a hit's score differs from its exhaustive score",
            )
            # A segment that ties with the 10th best counts as correct.
            correct_count += (scores[segments] >= np.partition(scores, -TOP_PARAGRAPHS)[-TOP_PARAGRAPHS]).sum()
        searches: dict[str, Callable[[RetrievalVectors], object]] = {
            PROJECT_NAME: partial(index.search, retrieval=retrieval, top=TOP_PARAGRAPHS),
            "exhaustive scoring": lambda query: select_top_rows(exhaustive.compute_scores(query), TOP_PARAGRAPHS),
        }
        timings = time_interleaved({name: partial(_run_queries, search, queries) for name, search in searches.items()})
        figures = {
            "recall@10": float(correct_count / (TOP_PARAGRAPHS * len(queries))),
            "index built in s": build_seconds,
        }
        for name, timing in timings.items():
            case = f"{query_type}, {size:,} paragraphs"
            rows.append(
                BenchmarkRow(
                    case, name, timing, len(queries), "queries", figures=figures if name == PROJECT_NAME else {}
                )
            )
    return rows


def benchmark_keyword_search(results: Results, size: int) -> list[BenchmarkRow]:
    """Time keyword search. Overwrites `results.images` with `size` synthetic rows."""
    source, generator = results.images.read(), np.random.default_rng(0)
    counts = (
        source["tags"].combine_chunks().flatten().field("term").value_counts().sort(by="counts", order="descending")
    )
    # Tags from the most frequent (the longest posting list) to rare ones, as one-word and three-word queries.
    words = counts.field("values").take(np.geomspace(1, len(counts), QUERY_COUNT).astype(int) - 1).to_pylist()
    queries = list(dict.fromkeys([*words, *(" ".join(words[start::17]) for start in range(10))]))
    parts = []
    for part_index, start in enumerate(range(0, size, IMAGES_PER_PART)):
        parts.append(Part(name=get_part_name(part_index), images=min(IMAGES_PER_PART, size - start), pages=0))
        write_table(
            results.images.directory / parts[-1].name, _generate_images(source, start, parts[-1].images, generator)
        )
    large_results = Results(results.output_directory, results.manifest.model_copy(update={"parts": parts}))
    megabytes = measure_peak_megabytes(
        lambda: write_keyword_index(large_results.output_directory / KEYWORD_INDEX_PATH, large_results.images)
    )

    for query in queries:
        scores = [hit.score for hit in large_results.search(query, TOP_IMAGES)]
        check_result(scores and scores == sorted(scores, reverse=True), f"no ranked hits for {query!r}")
    timing = Timing.from_samples(
        [measure_seconds(partial(large_results.search, query, TOP_IMAGES)) for query in queries]
    )
    return [
        BenchmarkRow(
            f"words, {size:,} images", PROJECT_NAME, timing, 1, "queries", figures={"index built in MB": megabytes}
        )
    ]


def _run_queries(search: Callable[[RetrievalVectors], object], queries: list[RetrievalVectors]) -> None:
    for query in queries:
        search(query)


def _generate_segments(results: Results, size: int) -> Iterator[Terms]:
    source = Terms.from_parts(
        [read_terms(results.output_directory, part, results.manifest.settings.text) for part in results.pages.parts]
    )
    generator, count = np.random.default_rng(0), len(source.offsets) - 1
    for start in range(0, size, SEGMENTS_PER_PART):
        first_paragraphs = generator.integers(count - 1, size=min(SEGMENTS_PER_PART, size - start))
        lengths = source.offsets[first_paragraphs + 2] - source.offsets[first_paragraphs]
        ends = np.cumsum(lengths)
        term_indexes = np.arange(ends[-1]) + np.repeat(source.offsets[first_paragraphs + 2] - ends, lengths)
        keep_mask = generator.random(len(term_indexes)) < 0.5
        yield Terms(source.ids[term_indexes[keep_mask]], np.append(0, np.cumsum(keep_mask))[np.append(0, ends)])


def _build_image_queries(results: Results, retrieval: RetrievalModel) -> dict[str, list[RetrievalVectors]]:
    model = results.model
    queries: dict[str, list[RetrievalVectors]] = {
        "image and caption": [],
        "image and paragraph": [],
        "pixels alone": [],
    }
    for row in results.images.take(np.random.default_rng(0).permutation(len(results))[:QUERY_COUNT]).to_pylist():
        with results.create_original_reader().open_image(row) as file, torch.no_grad():
            histograms = model.visterms(gpulinks.read_image(file, IMAGE_SIZE)[None].to(model.device))
        # The text that a query without text takes from its nearest neighbor, here its own row.
        neighbor_text = "\n".join(filter(None, [row["caption"], row["alt"], row["paragraph"]]))
        for query_type, text in zip(queries, [row["caption"] or row["alt"] or "", neighbor_text, ""], strict=True):
            queries[query_type].append(retrieval.encode_queries(model.analyzer.extract_link_terms([text]), histograms))
    return queries


def _generate_images(source: pa.Table, start: int, count: int, generator: np.random.Generator) -> pa.Table:
    table = source.take(generator.integers(len(source), size=count))
    tags = table["tags"].combine_chunks()
    terms, scores = tags.flatten().flatten()
    perturbed_scores = pa.array(scores.to_numpy() * generator.uniform(0.5, 1, len(scores)), pa.float32())
    columns = {
        "image": pa.array([f"{row}.jpg" for row in range(start, start + count)]),
        "tags": pa.ListArray.from_arrays(
            tags.offsets, pa.StructArray.from_arrays([terms, perturbed_scores], ["term", "score"])
        ),
        # Search never reads `candidates`, which is most of a row's bytes.
        "candidates": pa.nulls(count, source.schema.field("candidates").type),
    }
    return pa.table({name: columns.get(name, table[name]) for name in source.column_names}, source.schema)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", type=Path, help="a directory of pages with their images")
    parser.add_argument("--size", type=int, default=1_000_000, help="paragraphs, and images")
    parser.add_argument("--save", action="store_true", help=f"write the rows to {RESULTS_PATH.name}")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        results = gpulinks.run(options.pages, Path(scratch, "out"), device="cpu", progress=False)
        rows = benchmark_paragraph_search(results, options.size, UPath(scratch, "segments")) + benchmark_keyword_search(
            results, options.size
        )
    record_results("retrieval", rows, path=RESULTS_PATH if options.save else None)


if __name__ == "__main__":
    main()
