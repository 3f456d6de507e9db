"""Whole default runs: beside other pipelines, beside decoding alone, and at two sizes.

A timed run is one call of `gpulinks.run` into a new directory, after a small run has loaded torch and the kernels.
It includes starting the workers, fitting, clustering, the indexes and the report. Every contender gets every core.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

import gpulinks
from benchmarks.clip_linking import ClipLinker
from benchmarks.corpora import Template, make_captioned, make_pages, read_templates
from benchmarks.harness import Timing, Workload, check_result, is_installed, time_interleaved
from benchmarks.peers import plain
from benchmarks.records import PROJECT_NAME, RESULTS_PATH, BenchmarkRow, record_results

CPU_COUNT = len(os.sched_getaffinity(0))
WARM_UP_IMAGES = 20
CLIP = "CLIP ViT-B/32, linking alone"
ON_DEVICE = {"vision.decoder": "device"}


@dataclass
class WholeRun:
    """A workload that keeps the manifest and links of its last run."""

    corpus: Path
    device: str
    settings: dict[str, str] = field(default_factory=dict)
    seconds: list[float] = field(default_factory=list)

    def __call__(self) -> None:
        with tempfile.TemporaryDirectory() as output_directory:
            start = time.perf_counter()
            results = gpulinks.run(self.corpus, output_directory, device=self.device, set=self.settings, progress=False)
            self.seconds.append(time.perf_counter() - start)
            self.manifest = results.manifest
            self.links = results.images.read(["paragraph_index"])["paragraph_index"].to_pylist()
        accounted_count = len(results) + sum(self.manifest.counts.skipped.values())
        check_result(accounted_count == len(list(self.corpus.rglob("*.jpg"))), f"the run lost images of {self.corpus}")

    def to_row(self, case: str, name: str = PROJECT_NAME) -> BenchmarkRow:
        stages = ", ".join(f"{stage} {seconds:.1f} s" for stage, seconds in self.manifest.seconds.items())
        print(f"{case}, {name}: {stages}; limited by {self.manifest.limited_by}", flush=True)
        return _make_row(case, name, Timing.from_samples(self.seconds), self.manifest.counts.images)


@dataclass
class ThroughputBenchmark:
    templates: list[Template]
    work_directory: Path
    options: argparse.Namespace

    def get_pages(self, image_count: int) -> Path:
        return make_pages(self.templates, self.work_directory / f"pages-{image_count}", image_count)

    def measure_pages(self) -> list[BenchmarkRow]:
        """The peers' time is linear in the pages, so they get fewer of the same."""
        peers: dict[str, Workload] = {}
        counts: dict[str, int] = {}
        if self.options.clip_images and is_installed("open_clip"):
            clip, clip_paths = ClipLinker(self.options.device), self._list_pages(self.options.clip_images)
            counts[CLIP] = sum(len(clip.link_page(path)) for path in clip_paths)
            check_result(counts[CLIP], "CLIP linked nothing")
            peers[CLIP] = lambda: [clip.link_page(path) for path in clip_paths]
        with _create_pool(CPU_COUNT) as pool:
            if self.options.plain_images and all(map(is_installed, ("cv2", "sklearn", "spacy", "en_core_web_sm"))):
                name, paths = "selectolax, spaCy, OpenCV, scikit-learn", self._list_pages(self.options.plain_images)
                counts[name] = len(annotations := plain.annotate(paths, pool))
                check_result(
                    any(image.paragraph and image.tags for image in annotations), "the plain pipeline linked nothing"
                )
                peers[name] = lambda: plain.annotate(paths, pool)
            return self._compare_with_peers("pages", self.get_pages(self.options.images), peers, counts)

    def measure_captioned(self, width: int, height: int) -> list[BenchmarkRow]:
        target, count = (
            self.work_directory / f"captioned-{width}x{height}-{self.options.captioned}",
            self.options.captioned,
        )
        files = list(make_captioned(self.templates, self.options.photos, target, count, (width, height)).rglob("*.jpg"))
        with _create_pool(CPU_COUNT) as pool:

            def decode_all() -> list[tuple[int, int]]:
                return list(pool.map(plain.decode_scaled, files, chunksize=64))

            check_result(max(decode_all()) < (width, height), "Pillow did not scale while decoding")
            name = "Pillow's scaled decoding alone"
            case = f"captioned {width} x {height}, {sum(file.stat().st_size for file in files) / count / 1e3:.0f} kB"
            return self._compare_with_peers(case, target, {name: decode_all}, {name: count})

    def measure_scaling(self) -> list[BenchmarkRow]:
        """Each size in a new process, whose memory is added to that of its workers."""
        rows = []
        for size in self.options.sizes:
            with _create_pool(1) as pool:
                job = pool.submit(
                    _measure_warm_run, size, self.get_pages(WARM_UP_IMAGES), self.get_pages(size), self.options.device
                )
                peak = 0.0
                while wait([job], timeout=0.2).not_done:
                    peak = max(peak, _read_descendant_megabytes())
            rows.append(row := job.result())
            row.peak_megabytes = peak
            row.figures["against the first size"] = row.figures["ms an image"] / rows[0].figures["ms an image"]
        return rows

    def _list_pages(self, images: int) -> list[Path]:
        return sorted(self.get_pages(images).rglob("*.html"))

    def _compare_with_peers(
        self, case: str, corpus: Path, peers: dict[str, Workload], counts: dict[str, int]
    ) -> list[BenchmarkRow]:
        device = self.options.device
        runs = {PROJECT_NAME: WholeRun(corpus, device)}
        if device != "cpu" and is_installed("torchcodec"):
            runs[f"{PROJECT_NAME}, decoding on the device"] = WholeRun(corpus, device, ON_DEVICE)
        for run in runs.values():
            WholeRun(self.get_pages(WARM_UP_IMAGES), device, run.settings)()
        timings = time_interleaved(runs | peers, self.options.rounds)
        rows = [run.to_row(case, name) for name, run in runs.items()]
        if case == "pages" and len(runs) > 1:
            pairs = list(zip(*(run.links for run in runs.values()), strict=True))
            rows[1].figures["same links"] = sum(first == second for first, second in pairs) / len(pairs)
        return rows + [_make_row(case, name, timings[name], counts[name]) for name in peers]


def _make_row(case: str, name: str, timing: Timing, images: int) -> BenchmarkRow:
    speed = {"ms an image": 1e3 * timing.median / images, "images/s a core": images / timing.median / CPU_COUNT}
    return BenchmarkRow(case, name, timing, images, "images", figures=speed)


def _create_pool(processes: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))


def _measure_warm_run(size: int, warm_up: Path, corpus: Path, device: str) -> BenchmarkRow:
    WholeRun(warm_up, device)()
    (run := WholeRun(corpus, device))()
    return run.to_row(f"pages with {size:,} images")


def _read_descendant_megabytes() -> float:
    """Sum of resident memory: an upper bound, because shared pages count once per process."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total / 1e6


CASES: dict[str, Callable[[ThroughputBenchmark], list[BenchmarkRow]]] = {
    "pages": ThroughputBenchmark.measure_pages,
    "captioned": lambda benchmark: benchmark.measure_captioned(1024, 768) + benchmark.measure_captioned(640, 480),
    "scale": ThroughputBenchmark.measure_scaling,
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("pages", type=Path, help="directory of template pages and their images")
    parser.add_argument("--photos", type=Path, help="directory of .jpg files for the captioned images; default: PAGES")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), help="the cases to run")
    parser.add_argument("--images", type=int, default=10_000, help="images on the pages")
    parser.add_argument("--plain-images", type=int, default=1000, help="how many of them the plain pipeline gets, or 0")
    parser.add_argument("--clip-images", type=int, default=60, help="how many of them CLIP gets; 0 leaves it out")
    parser.add_argument("--captioned", type=int, default=10_000, help="captioned images of each size")
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000], help="images in the scale runs")
    parser.add_argument("--rounds", type=int, default=3, help="timed calls of each contender")
    parser.add_argument("--device", default="cpu", help="where gpulinks and CLIP run")
    parser.add_argument("--work", type=Path, help="cache the generated inputs in this directory")
    parser.add_argument("--save", nargs="?", type=Path, const=RESULTS_PATH, help="write to results.json or this path")
    options = parser.parse_args(arguments)
    options.photos = options.photos or options.pages
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark = ThroughputBenchmark(
            read_templates(options.pages), options.work or Path(temporary_directory), options
        )
        for case in options.only:
            record_results(f"throughput: {case}", CASES[case](benchmark), options.device, options.save)


if __name__ == "__main__":
    main()
