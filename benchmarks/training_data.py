"""The rate of the WebDataset export, and of `iterable_dataset` against `webdataset` on the same images."""

import argparse
import io
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import webdataset
from torch.utils.data import DataLoader
from warcio import StatusAndHeaders, WARCWriter

import gpulinks
from benchmarks.corpora import make_pages, read_templates
from benchmarks.harness import check_result, time_interleaved
from benchmarks.records import PROJECT_NAME, RESULTS_PATH, BenchmarkRow, record_results
from gpulinks.results import Results

_SHUFFLE_BUFFER = 1000
_ROUNDS = 3


def measure_exports(results: Results, directory: Path) -> Iterator[BenchmarkRow]:
    new_paths = (directory / f"export-{index}" for index in count())

    def export(**options: Any) -> None:
        summary = gpulinks.export(results, "webdataset", next(new_paths), progress=False, **options)
        check_result(summary.images == len(results), f"the export left out {summary.left_out}")

    workloads = {
        "export webdataset": export,
        "export webdataset, shuffled": partial(export, shuffle=True),
        "export webdataset, resized to 128": partial(export, resize=128),
    }
    export()
    for case, timing in time_interleaved(workloads, _ROUNDS).items():
        yield BenchmarkRow(case, PROJECT_NAME, timing, len(results), "images")


def measure_streams(results: Results, shards: list[str], input_name: str) -> Iterator[BenchmarkRow]:
    """Both contenders shuffle, and yield a uint8 [3, H, W] tensor with its text and metadata."""

    def create_peer() -> Iterable[Any]:
        samples = webdataset.WebDataset(shards, shardshuffle=len(shards)).shuffle(_SHUFFLE_BUFFER)
        return samples.decode("torchrgb8").to_tuple("jpg", "txt", "json")

    def read_epoch(create_dataset: Callable[[], Any]) -> None:
        item_count = sum(1 for _ in DataLoader(create_dataset(), batch_size=None, collate_fn=id))
        check_result(item_count == len(results), f"expected {len(results)} items, got {item_count}")

    create_dataset = partial(results.iterable_dataset, shuffle_buffer=_SHUFFLE_BUFFER)
    workloads = {PROJECT_NAME: partial(read_epoch, create_dataset), "webdataset": partial(read_epoch, create_peer)}
    for contender, timing in time_interleaved(workloads, _ROUNDS).items():
        yield BenchmarkRow(f"iterable data set, {input_name}", contender, timing, len(results), "images")


def write_warc(site: Path, path: Path) -> Path:
    """Archive the pages and images of `site` with one gzip member per record, as crawlers do."""
    with path.open("wb") as stream:
        writer = WARCWriter(stream, gzip=True)
        for file in sorted([*site.rglob("*.html"), *site.rglob("*.jpg")]):
            content_type = "text/html; charset=utf-8" if file.suffix == ".html" else "image/jpeg"
            headers = StatusAndHeaders("200 OK", [("Content-Type", content_type)], "HTTP/1.1")
            url, payload = f"https://example.org/{file.relative_to(site)}", io.BytesIO(file.read_bytes())
            writer.write_record(writer.create_warc_record(url, "response", payload, http_headers=headers))
    return path


def measure_all(corpus: Path, directory: Path) -> Iterator[BenchmarkRow]:
    results = gpulinks.run(corpus, directory / "pages-out", progress=False)
    yield from measure_exports(results, directory)
    gpulinks.export(results, "webdataset", directory / "shards", shard_size=1000, progress=False)
    shards = sorted(map(str, (directory / "shards").glob("*.tar")))
    for name, inputs in {"tar": shards, "WARC": write_warc(corpus, directory / "site.warc.gz")}.items():
        archived = gpulinks.run(inputs, directory / f"{name}-out", model=results.layout.model, progress=False)
        yield from measure_streams(archived, shards, name)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("pages", type=Path, help="directory of template pages and their images")
    parser.add_argument("--images", type=int, default=3000, help="image count of the generated site")
    parser.add_argument("--save", action="store_true", help=f"write the rows to {RESULTS_PATH.name}")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as directory:
        corpus = make_pages(read_templates(options.pages), Path(directory, "site"), options.images)
        rows = list(measure_all(corpus, Path(directory)))
    record_results("training-data", rows, path=RESULTS_PATH if options.save else None)


if __name__ == "__main__":
    main()
