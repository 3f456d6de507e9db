"""Whole runs on two inputs prone to quadratic cost, each at two sizes: one large page, and one logo on every page."""

import argparse
import random
import tempfile
from collections.abc import Callable
from pathlib import Path

from PIL import Image

import gpulinks
from benchmarks.harness import Timing, check_result, measure_peak_megabytes, measure_seconds
from benchmarks.records import PROJECT_NAME, RESULTS_PATH, BenchmarkRow, record_results
from gpulinks.text.lexicon import load_table

_WORDS = sorted(load_table("english_forms"))[::10]


def write_large_page(directory: Path, count: int) -> None:
    rng, blocks = random.Random(0), []
    for index in range(count):
        _make_image(rng).save(directory / f"{index}.jpg")
        words = rng.choices(_WORDS, k=40)
        blocks.append(f'<p>{" ".join(words)}.</p><img src="{index}.jpg" alt="{" ".join(words[::8])}">')
    (directory / "page.html").write_text(f"<!doctype html><title>Catalogue</title>{''.join(blocks)}")


def write_logo_pages(directory: Path, count: int) -> None:
    rng = random.Random(0)
    _make_image(rng).save(directory / "logo.jpg")
    for index in range(count):
        page = directory / f"{index // 1000}/{index}.html"
        page.parent.mkdir(exist_ok=True)
        page.write_text(f'<!doctype html><img src="/logo.jpg" alt="Logo"><p>{" ".join(rng.choices(_WORDS, k=40))}.')


def _make_image(rng: random.Random) -> Image.Image:
    return Image.frombytes("RGB", (8, 6), rng.randbytes(8 * 6 * 3)).resize((200, 150))


SHAPES: dict[str, tuple[Callable[[Path, int], None], int]] = {
    "one page of {:,} images and paragraphs": (write_large_page, 5000),
    "one logo on {:,} pages": (write_logo_pages, 100_000),
}


def measure_run(case: str, write_input: Callable[[Path, int], None], count: int) -> BenchmarkRow:
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryDirectory() as output_directory:
        write_input(Path(directory), count)
        seconds: list[float] = []
        peak = measure_peak_megabytes(
            lambda: seconds.append(measure_seconds(lambda: gpulinks.run(directory, output_directory, progress=False)))
        )
        manifest = gpulinks.load(output_directory).manifest
    check_result(manifest.counts.images == count, f"{case.format(count)}: the run has {manifest.counts.images} rows")
    print(case.format(count), manifest.seconds, flush=True)
    figures = {"ms an image": 1e3 * seconds[0] / count}
    return BenchmarkRow(case.format(count), PROJECT_NAME, Timing.from_samples(seconds), count, "images", peak, figures)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=1, help="make the inputs this fraction of their full size")
    parser.add_argument("--save", action="store_true", help=f"write the rows to {RESULTS_PATH.name}")
    options = parser.parse_args(arguments)
    measure_run("warming up on {} images", write_large_page, 20)
    rows = [
        measure_run(case, write_input, round(count * options.share / divisor))
        for case, (write_input, count) in SHAPES.items()
        for divisor in (5, 1)
    ]
    record_results("shapes", rows, path=RESULTS_PATH if options.save else None)


if __name__ == "__main__":
    main()
