import json

import pytest
import torch

from benchmarks import cuda_check
from tests.support.simulate_cuda import run_simulated


def test_cuda_tests_are_discovered():
    names = {path.relative_to(cuda_check.ROOT).as_posix() for path in cuda_check.list_cuda_test_files()}
    assert names >= {"tests/kernels/test_gabor.py", "tests/cuda/test_pipeline.py", "tests/vision/test_modules.py"}
    assert "tests/test_storage.py" not in names


@pytest.mark.slow
@pytest.mark.skipif(not torch.version.cuda or torch.cuda.device_count() > 0, reason="needs the simulated device")
def test_comparison_step_saves_figures(tmp_path):
    arguments = ["-m", "benchmarks.cuda_check", "--only", "comparison", "--save", tmp_path / "results.json"]
    process = run_simulated(arguments, cwd=cuda_check.ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    rows = json.loads((tmp_path / "results.json").read_text())["cuda"]["device comparison"]["rows"]
    assert [(row["items"], row["figures"]) for row in rows] == [(13, {"same paragraph": 1})] * 2
