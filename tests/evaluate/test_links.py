import json

import numpy as np
import pytest
from PIL import Image

from gpulinks.cli.main import main
from gpulinks.evaluate.links import compute_calibration_error, compute_roc_auc
from scripts.make_texture_corpus import write_corpus


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("textures")
    write_corpus(directory, page_count=30)
    return directory


def run_evaluation(corpus, output_directory, gold_path, *options):
    arguments = [corpus / "pages", "--gold", gold_path, "-o", output_directory]
    arguments += ["--workers", "0", "--set", "vision.visterms=60", *options]
    return main(["evaluate", "links", "-q", *map(str, arguments)])


def test_visual_term_exceeds_random_baseline_on_texture_corpus(corpus, tmp_path, capsys):
    missing_image_row = json.dumps({"page": "0.html", "image": "absent.jpg", "paragraph": "Some text"})
    (tmp_path / "gold.jsonl").write_text((corpus / "gold.jsonl").read_text() + missing_image_row)
    assert run_evaluation(corpus, tmp_path, tmp_path / "gold.jsonl", "--labels", corpus / "labels.jsonl") == 0
    record = json.loads((tmp_path / "links.json").read_text())
    sweep, methods, _ = (table["rows"] for table in record["tables"])
    assert (record["gold_images"], record["images_not_found"]) == (61, 1)
    assert methods["chance"][0] == pytest.approx(60 / 61 / 6)
    assert methods["next paragraph"][1] == pytest.approx(60 / 61)
    assert min(sweep["all, single"][0], sweep["all, dual"][0], methods["default"][0]) > 0.85
    assert sweep["all, dual"][-1] < 0.35
    assert (len(sweep), len(sweep["1, dual"])) == (12, 11)
    assert "| previous paragraph" in capsys.readouterr().out
    assert Image.open(tmp_path / "links.png").format == "PNG"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("page,image\n0.html,0-0.jpg\n", "line 2: a row requires"),
        ("page,image,paragraph\n", "contains no ground truth"),
        ("page,image,paragraph\nelsewhere.html,0-0.jpg,Text\n", "on 0 pages of the input"),
    ],
)
def test_invalid_ground_truth_exits_with_error_message(corpus, tmp_path, capsys, content, message):
    (tmp_path / "gold.csv").write_text(content)
    assert run_evaluation(corpus, tmp_path / "out", tmp_path / "gold.csv") == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_calibration_error_and_auc_match_known_values():
    scores, is_correct = np.array([0.1, 0.1, 0.95, 0.95]), np.array([True, False, True, True])
    assert compute_calibration_error(scores, is_correct) == pytest.approx((0.4 + 0.05) / 2)
    assert compute_roc_auc(scores, is_correct) == pytest.approx((0.5 + 1 + 1) / 3)
