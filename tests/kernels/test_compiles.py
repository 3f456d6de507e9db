"""Compile each kernel for the target GPUs, because Triton's interpreter accepts kernels that do not compile."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.backends import needs_triton

ROOT = Path(__file__).parents[2]
# The per-block limit in bytes on the smallest Ampere or later GPUs.
MAX_SHARED_MEMORY = 99 * 1024
TENSOR_CORE_KERNELS = {"_filter_tiles", "_label_points", "_label_half_points", "_maximize_bins"}
OTHER_KERNELS = {
    "_prepare_planes",
    "_verify_labels",
    "_pack_centroids",
    "_sum_segments",
    "_merge_segments",
    "_update_messages",
}


def run_python(*arguments, **variables):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "kernels")} | variables
    process = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("capability", ["80", "90"])
def test_kernels_compile_without_spills_and_use_tensor_cores(capability):
    output = run_python("tests/support/compile_kernels.py", capability, TRITON_INTERPRET="0")
    launches = [json.loads(line) for line in output.splitlines()]
    assert {launch["kernel"] for launch in launches} == TENSOR_CORE_KERNELS | OTHER_KERNELS
    for launch in launches:
        assert launch["spilled"] == 0, launch
        # The autotuner skips a tile that the device cannot hold.
        assert launch["shared"] <= MAX_SHARED_MEMORY or not launch["is_default"], launch
        assert launch["tensor_cores"] == (launch["kernel"] in TENSOR_CORE_KERNELS), launch


@pytest.mark.slow
def test_cpu_kernels_pass_with_vector_width_8(tmp_path):
    generic_cpu = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert (
        run_python("-c", "from gpulinks_kernels.simd import VECTOR_WIDTH; print(VECTOR_WIDTH)", **generic_cpu) == "8\n"
    )
    files = [f"tests/kernels/test_{op}.py" for op in ("gabor", "kmeans", "affinity")]
    assert "passed" in run_python("-m", "pytest", "-q", "-k", "numba", *files, **generic_cpu)


@pytest.mark.slow
def test_kernel_tests_and_benchmarks_run_without_pipeline_dependencies():
    blocked_modules = [
        "selectolax",
        "spacy",
        "faiss",
        "pydantic",
        "upath",
        "w3lib",
        "Stemmer",
        "fastwarc",
        "sklearn",
        "cv2",
    ]
    program = f"import sys, runpy; sys.modules.update(dict.fromkeys({blocked_modules})); "
    program += "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
    assert "tests collected" in run_python("-c", program, "pytest", "--collect-only", "-q", "tests/kernels")
    assert "affinity-sparse" in run_python("-c", program, "benchmarks", "--quick", "--threads", "1", "--device", "cpu")
