"""What bounds a large machine: serial time, the cost of a worker and of a device server, and the gain from workers.

Each run is a new process, of this checkout or of `--baseline`. It is timed around one call of `gpulinks.run`, after a
small run has loaded torch and the kernels, so it includes starting the workers, the fit, clustering and the report.
"""

import argparse
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from benchmarks.corpora import make_captioned, make_pages, read_templates
from benchmarks.executor_probes import measure_server, measure_worker
from benchmarks.harness import Timing, check_result, measure_seconds
from benchmarks.peers.plain import decode_scaled
from benchmarks.records import PROJECT_NAME, RESULTS_PATH, BenchmarkRow, record_results
from gpulinks.executors.pool import get_cpu_count

ROOT = Path(__file__).parents[1]
PILLOW = "Pillow's scaled decoding alone"
_SAMPLES_PER_SECOND = 100
_RUN_PROGRAM = """
import json, logging, os, sys, time, gpulinks
def run_timed(corpus, output_directory, options):
    start, cpu_start = time.perf_counter(), sum(os.times()[:4])
    gpulinks.run(corpus, output_directory, progress=False, **options)
    print(json.dumps([time.perf_counter() - start, sum(os.times()[:4]) - cpu_start]))
logging.basicConfig(format="%(message)s")
logging.getLogger("gpulinks").setLevel(logging.INFO)
logging.getLogger("gpulinks.pipeline").setLevel(logging.WARNING)
warm_up, corpus, directory, options = json.loads(sys.argv[1])
gpulinks.run(warm_up, directory + "-warm-up", progress=False, overwrite=True, **options)
run_timed(corpus, directory, options)
"""


@dataclass(frozen=True)
class Run:
    directory: Path
    seconds: float
    cpu_seconds: float
    """Of all processes."""
    gil_seconds: Counter[str]
    """Of the main process outside imports, by innermost gpulinks file; empty unless the run was sampled."""

    @cached_property
    def manifest(self) -> dict[str, Any]:
        return dict(json.loads((self.directory / "run.json").read_text()))

    @property
    def image_count(self) -> int:
        return int(self.manifest["counts"]["images"])

    def compute_steady_rate(self) -> float:
        """Return the images per second between the extraction of the first quarter and of nine tenths of them."""
        records = [
            (self.directory / "work/done" / f"{Path(part['name']).stem}.json", part) for part in self.manifest["parts"]
        ]
        count, points = 0, []
        for end_time, image_count in sorted((path.stat().st_mtime, part["images"]) for path, part in records):
            points.append((end_time, count := count + image_count))
        first, last = (next(point for point in points if point[1] >= fraction * count) for fraction in (0.25, 0.9))
        return (last[1] - first[1]) / max(last[0] - first[0], 1e-9)

    def to_row(self, case: str, name: str) -> BenchmarkRow:
        print(f"{case}, {name}: {self.manifest['seconds']}; limited by {self.manifest['limited_by']}", flush=True)
        return _make_row(case, name, self.seconds, self.image_count)


class ScalingBenchmark:
    def __init__(self, options: argparse.Namespace, temporary_directory: Path) -> None:
        self.options, self.templates = options, read_templates(options.pages)
        self.input_directory, self.run_directory = options.work or temporary_directory, temporary_directory
        self.checkouts = {PROJECT_NAME: ROOT} | ({options.baseline_name: options.baseline} if options.baseline else {})

    def get_pages(self, image_count: int) -> Path:
        return make_pages(self.templates, self.input_directory / f"pages-{image_count}", image_count)

    def get_captioned(self, count: int, size: Sequence[int] = (640, 480)) -> Path:
        target = self.input_directory / f"captioned-{size[0]}x{size[1]}-{count}"
        return make_captioned(self.templates, self.options.photos or self.options.pages, target, count, size)

    def run_checkout(self, checkout: Path, corpus: Path, sample_gil: bool = False, **options: object) -> Run:
        directory = Path(tempfile.mkdtemp(dir=self.run_directory), "out")
        arguments = [str(self.get_pages(20)), str(corpus), str(directory), {"device": self.options.device} | options]
        environment = os.environ | {"PYTHONPATH": f"{checkout.resolve()}:{checkout.resolve() / 'kernels'}"}
        command = [sys.executable, "-P", "-c", _RUN_PROGRAM, json.dumps(arguments)]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
            gil_seconds = _sample_gil(process.pid, directory.with_name("stacks")) if sample_gil else Counter[str]()
            output = process.communicate()[0]
        check_result(not process.returncode, f"the run of {checkout} on {corpus} failed")
        run = Run(directory, *json.loads(output), gil_seconds)
        accounted_count = run.image_count + sum(run.manifest["counts"]["skipped"].values())
        check_result(accounted_count == sum(1 for _ in corpus.rglob("*.jpg")), f"the run lost images of {corpus}")
        return run

    @cached_property
    def model_directory(self) -> Path:
        return self.run_checkout(ROOT, self.get_pages(min(self.options.images, 1000))).directory / "model"

    def measure_pages(self) -> list[BenchmarkRow]:
        corpus = self.get_pages(self.options.images)
        return [self.run_checkout(checkout, corpus).to_row("pages", name) for name, checkout in self.checkouts.items()]

    def measure_serial_time(self) -> list[BenchmarkRow]:
        """The difference between two sizes cancels start-up and the fit."""
        rows, corpora = [], [self.get_pages(size) for size in self.options.serial_images]
        for name, checkout in self.checkouts.items():
            small, large = (self.run_checkout(checkout, corpus, sample_gil=True, workers=2) for corpus in corpora)
            scale = 1e6 / (large.image_count - small.image_count)
            gil_time = (sum(large.gil_seconds.values()) - sum(small.gil_seconds.values())) * scale
            cpu_time = (large.cpu_seconds - small.cpu_seconds) * scale
            largest = (large.gil_seconds - small.gil_seconds).most_common(12)
            print(", ".join(f"{file} {seconds * scale:.1f} us" for file, seconds in largest))
            rows.append(row := large.to_row("each further image of pages", name))
            row.figures = {"GIL us": gil_time, "CPU us": cpu_time, "serial share": gil_time / cpu_time}
        return rows

    def measure_captioned(self) -> list[BenchmarkRow]:
        rows = []
        for size in ((640, 480), (1024, 768)):
            case, corpus = f"captioned {size[0]} x {size[1]}", self.get_captioned(self.options.captioned, size)
            files = list(corpus.rglob("*.jpg"))
            with ProcessPoolExecutor(get_cpu_count(), get_context("spawn")) as pool:
                list(pool.map(decode_scaled, files[:1000]))
                seconds = measure_seconds(lambda: list(pool.map(decode_scaled, files, chunksize=64)))  # noqa: B023
            for name, checkout in self.checkouts.items():
                rows.append(row := self.run_checkout(checkout, corpus).to_row(case, name))
                row.figures["against Pillow"] = seconds / row.timing.median
            rows.append(_make_row(case, PILLOW, seconds, len(files)))
        return rows

    def measure_processes(self) -> list[BenchmarkRow]:
        """Times are CPU seconds of one process."""
        options, corpus = self.options, self.get_captioned(self.options.captioned)
        rows = [self._measure_served_worker(corpus, self.model_directory), self._measure_server(self.model_directory)]
        cost = measure_worker(
            self.get_pages(options.images), self.model_directory, options.device, False, options.shards
        )
        rows.append(_make_cpu_row("a worker, pages", cost.cpu_seconds, cost.image_count, cost.private_megabytes))
        return rows

    def measure_workers(self) -> list[BenchmarkRow]:
        """All cores, then one worker with the same model on fewer of the same images."""
        case, corpus = "captioned 640 x 480", self.get_captioned(self.options.worker_images[0])
        runs = {PROJECT_NAME: self.run_checkout(ROOT, corpus)}
        model_directory = runs[PROJECT_NAME].directory / "model"
        subset = self.get_captioned(self.options.worker_images[1])
        # Without a fit sample all shards have the full size, as almost all of the first run's do.
        runs["one worker"] = self.run_checkout(
            ROOT, subset, workers=1, model=str(model_directory), set=["run.fit_images=1"]
        )
        rows = [run.to_row(case, name) for name, run in runs.items()]
        for row, run in zip(rows, runs.values(), strict=True):
            rate = run.compute_steady_rate()
            row.figures = {
                "extraction, images/s": rate,
                "against one worker": rate / runs["one worker"].compute_steady_rate(),
            }
        return [*rows, self._measure_server(model_directory)]

    def _measure_served_worker(self, corpus: Path, model_directory: Path) -> BenchmarkRow:
        cost = measure_worker(corpus, model_directory, self.options.device, True, self.options.shards)
        files, start = sorted(corpus.rglob("*.jpg"))[: cost.image_count], time.thread_time()
        list(map(decode_scaled, files))
        pillow_seconds = time.thread_time() - start
        print({name: round(1e6 * seconds / cost.image_count) for name, seconds in cost.timer_seconds.items()})
        case = "a worker with a server, captioned 640 x 480"
        row = _make_cpu_row(case, cost.cpu_seconds, cost.image_count, cost.private_megabytes)
        row.figures["against Pillow"] = cost.cpu_seconds / pillow_seconds
        return row

    def _measure_server(self, model_directory: Path) -> BenchmarkRow:
        image_count, cpu_seconds, seconds = measure_server(
            model_directory, self.options.device, 10 * self.options.shards
        )
        row = _make_cpu_row("a device server, without its kernels", cpu_seconds, image_count)
        row.figures["with one client, images/s"] = image_count / seconds
        return row


def _make_row(case: str, name: str, seconds: float, image_count: int) -> BenchmarkRow:
    figures = {"images/s a core": image_count / seconds / get_cpu_count()}
    return BenchmarkRow(case, name, Timing.from_samples([seconds]), image_count, "images", figures=figures)


def _make_cpu_row(case: str, seconds: float, image_count: int, megabytes: float | None = None) -> BenchmarkRow:
    figures = {"CPU us an image": 1e6 * seconds / image_count} | ({"private MB": megabytes} if megabytes else {})
    return BenchmarkRow(
        case, PROJECT_NAME, Timing.from_samples([max(seconds, 1e-9)]), image_count, "images", figures=figures
    )


def _sample_gil(process_id: int, stacks_path: Path) -> Counter[str]:
    """Sample the stack of the thread that holds the GIL, until the process exits."""
    profiler = shutil.which("py-spy", path=Path(sys.executable).parent) or sys.exit("this case needs py-spy")
    options = [
        "--gil",
        "--nonblocking",
        "--full-filenames",
        "--nolineno",
        "--format=raw",
        f"--rate={_SAMPLES_PER_SECOND}",
    ]
    subprocess.run(
        [profiler, "record", *options, f"--output={stacks_path}", f"--pid={process_id}"], stdout=subprocess.DEVNULL
    )
    seconds: Any = Counter()
    for line in stacks_path.read_text().splitlines():
        stack, _, sample_count = line.rpartition(" ")
        if "_find_and_load" not in stack:
            file = stack.rpartition("/gpulinks/")[2].partition(".py")[0] if "/gpulinks/" in stack else "other"
            seconds[file] += int(sample_count) / _SAMPLES_PER_SECOND
    return Counter(seconds)


CASES: dict[str, Callable[[ScalingBenchmark], list[BenchmarkRow]]] = {
    "serial": ScalingBenchmark.measure_serial_time,
    "pages": ScalingBenchmark.measure_pages,
    "captioned": ScalingBenchmark.measure_captioned,
    "processes": ScalingBenchmark.measure_processes,
    "workers": ScalingBenchmark.measure_workers,
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("pages", type=Path, nargs="?", default=ROOT / "examples/site", help="template pages and images")
    parser.add_argument("--photos", type=Path, help="directory of .jpg files for the captioned images; default: PAGES")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES)[:-1], help="the cases to run")
    parser.add_argument("--baseline", type=Path, help="another checkout, to run on the same inputs")
    parser.add_argument("--baseline-name", default="cf02b9c", help="its name in the results")
    parser.add_argument("--images", type=int, default=10_000, help="images on the pages")
    parser.add_argument(
        "--serial-images", type=int, nargs=2, default=[10_000, 20_000], help="both above the fit sample"
    )
    parser.add_argument("--captioned", type=int, default=10_000, help="captioned images of each size")
    parser.add_argument("--shards", type=int, default=8, help="shards that a measured worker extracts")
    parser.add_argument("--worker-images", type=int, nargs=2, default=[100_000, 5000], help="for all workers, for one")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--work", type=Path, help="cache the generated inputs in this directory")
    parser.add_argument("--save", nargs="?", type=Path, const=RESULTS_PATH, help="write to results.json or this path")
    options = parser.parse_args(arguments)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("gpulinks.model").setLevel(logging.DEBUG)
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark = ScalingBenchmark(options, Path(temporary_directory))
        for case in options.only:
            record_results(f"scaling: {case}", CASES[case](benchmark), options.device, options.save)


if __name__ == "__main__":
    main()
