"""Every feature, through Python and through the command, on a page, a thousand pages and ten thousand."""

import argparse
import io
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from itertools import count
from pathlib import Path

import gpulinks
from benchmarks.corpora import make_pages, read_templates
from benchmarks.harness import Timing, check_result, measure_seconds
from benchmarks.records import PROJECT_NAME, RESULTS_PATH, BenchmarkRow, record_results
from benchmarks.site_server import serve_directory
from benchmarks.startup import run_python
from gpulinks.cli.main import main as run_cli
from gpulinks.evaluate.links import FOLD_COUNT
from gpulinks.results import Results

QUERY = "president"
# `annotate` and `dataset` run in one process at a constant rate, so larger inputs add no information.
MAX_ANNOTATED_PAGES, MAX_READ_IMAGES = 1000, 4000


def measure_operations(corpus: Path, temporary_directory: Path) -> Iterator[BenchmarkRow]:
    pages, image_path = sorted(corpus.rglob("*.html")), min(corpus.rglob("*.jpg"))
    new_paths = (temporary_directory / str(index) for index in count())
    output_directory, size = next(new_paths), f"{len(pages):,} page{'s' * (len(pages) > 1)}"

    def measure_operation(
        feature: str, call: Callable[[], object], *command: object, items: int = 1, unit: str = "calls"
    ) -> BenchmarkRow:
        timing = Timing.from_samples([measure_seconds(call)])
        figures = {"command, s": measure_seconds(lambda: run_python("-m", "gpulinks", *command))} if command else {}
        return BenchmarkRow(f"{feature}, {size}", PROJECT_NAME, timing, items, unit, figures=figures)

    def run() -> Results:
        return gpulinks.run(corpus, output_directory, progress=False)

    images = len(list(corpus.rglob("*.jpg")))
    yield measure_operation("run", run, "run", corpus, "-o", next(new_paths), items=images, unit="images")
    yield measure_operation("run again, with nothing to do", run, "run", corpus, "-o", output_directory)
    yield measure_operation(
        "fit", lambda: gpulinks.fit(corpus, next(new_paths), progress=False), "fit", corpus, "-o", next(new_paths)
    )
    yield measure_operation(
        "search for a word", lambda: gpulinks.load(output_directory).search(QUERY), "search", output_directory, QUERY
    )
    yield measure_operation(
        "search for an image",
        lambda: gpulinks.load(output_directory).search_image(image_path),
        "search",
        output_directory,
        "--image",
        image_path,
    )
    results = gpulinks.load(output_directory)
    check_result(len(results), f"the run on {corpus} has no rows")
    for format_name in ("jsonl", "mmc4", "webdataset"):
        yield measure_operation(
            f"export {format_name}",
            lambda format_name=format_name: gpulinks.export(output_directory, format_name, next(new_paths)),
            *("export", output_directory, "--format", format_name, "-o", next(new_paths)),
            items=len(results),
            unit="images",
        )
    annotated_pages, dataset = pages[:MAX_ANNOTATED_PAGES], results.dataset()
    read_count = min(len(dataset), MAX_READ_IMAGES)
    yield measure_operation(
        "annotate", lambda: results.model.annotate(annotated_pages), items=len(annotated_pages), unit="pages"
    )
    yield measure_operation(
        "data set", lambda: [dataset[index] is None for index in range(read_count)], items=read_count, unit="images"
    )

    with serve_directory(corpus) as site:
        (urls := next(new_paths)).write_text("".join(f"{site}/{page.relative_to(corpus)}\n" for page in pages))

        def crawl() -> None:
            summary = gpulinks.crawl(urls, next(new_paths), delay=0)
            check_result(
                (summary.pages, summary.images) == (len(pages), images), f"the crawl of {corpus} is incomplete"
            )

        yield measure_operation(
            "crawl", crawl, "crawl", urls, "--delay", 0, "-o", next(new_paths), items=images, unit="images"
        )
    if len(pages) >= FOLD_COUNT:
        write_pseudo_ground_truth(results, gold := next(new_paths).with_suffix(".jsonl"))
        for experiment in ("links", "tags"):
            command = ["evaluate", experiment, corpus, "--gold", gold, "--quiet", "-o"]
            call = partial(call_cli, *command, next(new_paths))
            yield measure_operation(
                f"evaluate {experiment}", call, *command, next(new_paths), items=images, unit="images"
            )


def write_pseudo_ground_truth(results: Results, path: Path) -> None:
    """Write a run's links and top tags in the ground truth format, for timing only."""
    rows = results.images.read(["page", "image", "paragraph", "tags"]).to_pylist()
    gold = (row | {"labels": [tag["term"] for tag in row["tags"][:1]]} for row in rows if row["paragraph"])
    path.write_text("".join(f"{json.dumps(row)}\n" for row in gold))


def call_cli(*command: object) -> None:
    with redirect_stdout(io.StringIO()):
        check_result(run_cli(list(map(str, command))) == 0, f"{command} failed")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("pages", type=Path, help="directory of template pages and their images")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 1000, 10_000], help="approximate page counts")
    parser.add_argument("--work", type=Path, help="cache the generated inputs in this directory")
    parser.add_argument("--save", action="store_true", help=f"write the rows to {RESULTS_PATH.name}")
    options = parser.parse_args(arguments)
    templates, rows = read_templates(options.pages), []
    images_per_page = sum(len(template.images) for template in templates) / len(templates)
    with tempfile.TemporaryDirectory() as inputs:
        for size_index, size in enumerate([1, *options.sizes]):
            images = 1 if size == 1 else round(size * images_per_page)
            corpus = make_pages(templates, (options.work or Path(inputs)) / f"pages-{images}", images)
            with tempfile.TemporaryDirectory() as temporary_directory:
                size_rows = list(measure_operations(corpus, Path(temporary_directory)))
            # The first iteration only loads the libraries.
            rows += size_rows if size_index else []
    record_results("everyday", rows, path=RESULTS_PATH if options.save else None)


if __name__ == "__main__":
    main()
