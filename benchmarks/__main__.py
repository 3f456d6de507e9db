"""python -m benchmarks: verify each kernel, then time it against every installed peer."""

import argparse
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks import clustering, features, neighbors, propagation, threads
from benchmarks.records import RESULTS_PATH, record_results
from benchmarks.setup import BenchmarkSetup

ROOT = Path(__file__).parents[1]
SUITE = {
    "features": features.benchmark_features,
    "kmeans": clustering.benchmark_fit,
    "kmeans-step": clustering.benchmark_step,
    "neighbors": neighbors.benchmark_graph,
    "affinity": propagation.benchmark_dense,
    "affinity-step": propagation.benchmark_step,
    "affinity-sparse": propagation.benchmark_sparse,
    "threads": threads.benchmark_scaling,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(SUITE)}; all by default")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--photos", type=Path, default=ROOT / "examples/site", help="a directory of .jpg photographs")
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, torch.get_num_threads()}))
    parser.add_argument("--test", action="store_true", help="run the kernels' tests first")
    parser.add_argument("--quick", action="store_true", help="use tiny sizes, as a smoke test")
    parser.add_argument("--save", nargs="?", type=Path, const=RESULTS_PATH, help="write to results.json or this path")
    arguments = parser.parse_args()
    setup = BenchmarkSetup(arguments.device, arguments.photos, arguments.quick)
    if unknown := set(arguments.names) - set(SUITE):
        parser.error(f"unknown benchmark: {', '.join(unknown)}")
    if not any(arguments.photos.rglob("*.jpg")):
        parser.error(f"--photos {arguments.photos} contains no .jpg file")
    if arguments.test:
        subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "not slow", "tests/kernels"], cwd=ROOT, check=True)
    torch.backends.cudnn.benchmark = True
    for name in arguments.names or SUITE:
        rows = []
        for thread_count in arguments.threads[-1:] if setup.is_cuda else arguments.threads:
            torch.set_num_threads(thread_count)
            rows += SUITE[name](setup)
        if rows:
            record_results(name, rows, setup.device, arguments.save)


main()
