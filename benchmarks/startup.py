"""Start-up time compared with importing torch: --help, a one-page run, and a run with an empty Numba cache."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Timing, measure_seconds, time_interleaved
from benchmarks.records import PROJECT_NAME, RESULTS_PATH, BenchmarkRow, record_results

SITE = Path(__file__).parents[1] / "examples/site"


def run_python(*arguments: object, **environment: str) -> None:
    command = [sys.executable, *map(str, arguments)]
    subprocess.run(command, env=os.environ | environment, check=True, capture_output=True)


def run_command(source: Path, **environment: str) -> None:
    with tempfile.TemporaryDirectory() as output_directory:
        run_python("-m", "gpulinks", "run", source, "-o", output_directory, **environment)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", action="store_true", help=f"write the rows to {RESULTS_PATH.name}")
    save = parser.parse_args().save
    with tempfile.TemporaryDirectory() as temporary_directory:
        page = shutil.copytree(SITE, Path(temporary_directory, "page"))
        for other in sorted(page.glob("*.html"))[1:]:
            other.unlink()
        commands = {
            "import torch": lambda: run_python("-c", "import torch"),
            "gpulinks --help": lambda: run_python("-m", "gpulinks", "--help"),
            "gpulinks run, one page": lambda: run_command(page),
        }
        run_command(page)
        timings = time_interleaved(commands)
        cold_seconds = measure_seconds(
            lambda: run_command(SITE, NUMBA_CACHE_DIR=str(Path(temporary_directory, "cache")))
        )
    timings["gpulinks run, the example site, nothing compiled yet"] = Timing.from_samples([cold_seconds])
    torch_import = timings["import torch"].median
    rows = [
        BenchmarkRow(name, "" if name == "import torch" else PROJECT_NAME, timing, 1, "calls", None, figures)
        for name, timing in timings.items()
        for figures in [{"seconds more than importing torch": timing.median - torch_import}]
    ]
    record_results("start-up", rows, path=RESULTS_PATH if save else None)


if __name__ == "__main__":
    main()
