"""On a CUDA machine: run the CUDA tests, compare a whole run with the CPU's, and save the GPU benchmarks."""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import gpulinks
from benchmarks.harness import Timing, check_result, is_installed, measure_seconds
from benchmarks.records import PROJECT_NAME, RESULTS_PATH, BenchmarkRow, record_results

ROOT = Path(__file__).parents[1]
STEPS = ("tests", "comparison", "kernels", "throughput")
_CUDA_TEST_PATTERN = re.compile(r"needs_cuda|HAS_CUDA|(all|fast)_backends|cuda\.is_available")
_TIMEOUT_SECONDS = 600


def list_cuda_test_files() -> list[Path]:
    return [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if _CUDA_TEST_PATTERN.search(path.read_text())]


def compare_devices(pages: Path, results_path: Path) -> None:
    """Run `pages` on both devices, and require the same paragraph for every image."""
    columns, rows = {}, []
    for device in ("cpu", "cuda"):
        with tempfile.TemporaryDirectory() as directory:
            seconds = measure_seconds(lambda: gpulinks.run(pages, directory, device=device, progress=False))  # noqa: B023
            columns[device] = gpulinks.load(directory).images.read(["paragraph"])["paragraph"].to_pylist()
        image_count = len(columns[device])
        equal_count = sum(a == b for a, b in zip(columns["cpu"], columns[device], strict=True))
        case, figures = f"first run in a process, --device {device}", {"same paragraph": equal_count / image_count}
        rows.append(
            BenchmarkRow(case, PROJECT_NAME, Timing.from_samples([seconds]), image_count, "images", None, figures)
        )
    record_results("device comparison", rows, "cuda", results_path)
    check_result(equal_count == image_count, f"{image_count - equal_count} of {image_count} paragraphs differ on CUDA")


def build_commands(options: argparse.Namespace) -> dict[str, list[object]]:
    save, photos = ["--save", options.save], ["--photos", options.photos]
    parallel = ["-n", 8] if is_installed("xdist") else []
    sizes = ["--only", "pages", "captioned", "--plain-images", 0, "--clip-images", 0, "--rounds", 1]
    return {
        "tests": ["pytest", "-q", "--tb=short", *parallel, *list_cuda_test_files()],
        "comparison": ["benchmarks.cuda_check", "--in-process", "--pages", options.pages, *save],
        "kernels": ["benchmarks", "--device", "cuda", *photos, *save],
        "throughput": ["benchmarks.throughput", options.pages, "--device", "cuda", *sizes, *photos, *save],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--pages", type=Path, default=ROOT / "examples/site", help="directory of pages with images")
    parser.add_argument("--photos", type=Path, default=ROOT / "examples/site", help="directory of .jpg photographs")
    parser.add_argument("--only", nargs="+", choices=STEPS, default=STEPS, help="the steps to run")
    parser.add_argument("--save", type=Path, default=RESULTS_PATH, help="the results file to update")
    parser.add_argument("--in-process", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    if options.in_process:
        compare_devices(options.pages, options.save)
        return 0
    commands, deadline, statuses = build_commands(options), time.monotonic() + _TIMEOUT_SECONDS, {}
    # One process per step, so that a CUDA error in one step does not fail the others.
    for step in options.only:
        start, command = time.monotonic(), [sys.executable, "-m", *map(str, commands[step])]
        try:
            statuses[step] = "failed" if subprocess.call(command, timeout=max(deadline - start, 0)) else "passed"
        except subprocess.TimeoutExpired:
            statuses[step] = "timed out"
        print(f"{step}: {statuses[step]} after {time.monotonic() - start:.0f} s", flush=True)
    return int(set(statuses.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
