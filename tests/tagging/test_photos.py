import json
import subprocess
import sys
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[3] / "shared"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not SHARED.is_dir(), reason="needs the corpora")]


@pytest.mark.parametrize(
    ("text", "encoder", "min_map", "min_top3"),
    [("clean", "gabor", 0.58, 0.58), ("noisy", "gabor", 0.33, 0.26), ("noisy", "resnet18", 0.42, 0.26)],
)
def test_tag_quality_meets_minimum_scores(text, encoder, min_map, min_top3):
    command = [SHARED / "tools/score.py", "tags", SHARED / "corpora/photos", "--text", text]
    options = ["--", "--set", f"vision.encoder={encoder}"]
    stdout = subprocess.run([sys.executable, *command, *options], check=True, stdout=subprocess.PIPE, text=True).stdout
    scores = json.loads(stdout.splitlines()[-1])
    assert scores["mAP"] >= min_map
    assert scores["top3"] >= min_top3
