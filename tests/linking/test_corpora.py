"""The linker's metrics on real pages, from an external scorer. They require the corpora next to the repository."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SHARED_DIRECTORY = Path(__file__).resolve().parents[3] / "shared"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not SHARED_DIRECTORY.is_dir(), reason="the corpora are absent")]


def run_scorer(metric, corpus, *options):
    command = [
        sys.executable,
        SHARED_DIRECTORY / "tools/score.py",
        metric,
        SHARED_DIRECTORY / ("" if metric == "cases" else "corpora") / corpus,
        *options,
    ]
    return json.loads(subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()[-1])


@pytest.mark.parametrize(
    ("corpus", "layout", "min_precision"),
    [
        ("textbooks", "published", 0.94),
        ("textbooks", "before", 0.95),
        ("textbooks", "blind", 0.68),
        ("blog", "published", 0.84),
        ("blog", "before", 0.98),
        ("blog", "blind", 0.41),
    ],
)
def test_precision_reaches_minimum(corpus, layout, min_precision):
    result = run_scorer("links", corpus, "--layout", layout)
    assert result["no_row"] == 0
    assert result["precision"] >= min_precision


def test_real_sites_reach_targets():
    result = run_scorer("sites", "sites", "--together")
    assert result["accuracy"] >= 0.88
    assert result["confident_precision"] >= 0.96
    assert result["confident_share"] >= 0.6


def test_distractors_score_lower_than_original_images():
    assert run_scorer("strays", "textbooks")["AUC"] >= 0.97


def test_all_small_cases_pass():
    assert run_scorer("cases", "cases")["failed"] == []
