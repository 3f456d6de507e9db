import json

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from gpulinks.cli.main import main
from gpulinks.errors import InputError
from gpulinks.evaluate.ground_truth import TagGroundTruth, read_tag_ground_truth
from gpulinks.evaluate.tags import compute_search_metrics
from gpulinks.schemas import TAGS


def test_search_metrics_match_known_values():
    # Ranking: a row without ground truth, image 0 twice, 29 (not relevant), then 1. Twenty images are relevant.
    tags = pa.array([[{"term": "dog", "score": score}] for score in (0.9, 0.8, 0.7, 0.6, 0.5)], TAGS)
    scores = compute_search_metrics(
        tags, np.array([-1, 0, 0, 29, 1]), {"dog": np.arange(30) < 20}, lambda label: {label: 1}
    )
    assert scores == [2 / 20, None, None, pytest.approx((1 + 2 / 3) / 20)]


@pytest.mark.parametrize(
    "content",
    [
        '{"image": "a.jpg", "labels": ["dog", "Traffic light"]}\n{"image": "b.jpg", "labels": []}',
        'image,labels\na.jpg,"dog, traffic light"\nb.jpg,',
        "image,labels\n./a.jpg,\"['dog', 'traffic light']\"\nb.jpg,[]",
        "Image;Label\r\na.jpg;dog\r\na.jpg;traffic light\r\nb.jpg;\r\n",
    ],
)
def test_ground_truth_accepts_common_list_formats(tmp_path, content):
    (tmp_path / "gold").write_text(content)
    assert read_tag_ground_truth(tmp_path / "gold").labels == {"a.jpg": {"dog", "traffic light"}, "b.jpg": set()}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("image,tags\na.jpg,dog", "contains no labels"),
        ("image,labels\n,dog", "line 2: a row requires `image`"),
        ('{"image": "a.jpg", "labels": [17]}', "must be strings"),
    ],
)
def test_invalid_ground_truth_raises_input_error(tmp_path, content, message):
    (tmp_path / "gold").write_text(content)
    with pytest.raises(InputError, match=message):
        read_tag_ground_truth(tmp_path / "gold")


def test_images_match_by_path_suffix_unless_ambiguous():
    ground_truth = TagGroundTruth("gold", {"images/a.jpg": {"dog"}, "b.jpg": set()})
    assert ground_truth.match_images(["x/b.jpg", "a.jpg", "c.jpg", "a.jpg"]).tolist() == [1, 0, -1, 0]
    for images, message in [(["x/b.jpg", "y/b.jpg"], "ambiguous"), (["c.jpg"], "no image")]:
        with pytest.raises(InputError, match=message):
            ground_truth.match_images(images)
    with pytest.raises(InputError, match="--min-images"):
        ground_truth.build_queries(2)


@pytest.mark.slow
def test_clustering_improves_search_when_half_of_captions_are_uninformative(tmp_path, capsys):
    (input_directory := tmp_path / "input").mkdir()
    generator, rows = np.random.default_rng(0), ["image,labels"]
    for index in range(60):
        label, channel = ["zebra", "train", "pizza"][index % 3], index % 3
        pixels = generator.integers(0, 90, (4 << channel, 4 << channel, 3), np.uint8)
        pixels[..., channel] += 150
        Image.fromarray(pixels).resize((96, 96)).save(input_directory / f"{index}.png")
        (input_directory / f"{index}.txt").write_text(f"A {label}." if index < 30 else "A day.")
        rows.append(f"{index}.png,{label}")
    (tmp_path / "gold.csv").write_text("\n".join(rows))
    arguments = [input_directory, "--gold", tmp_path / "gold.csv", "-o", tmp_path / "out", "--workers", "0"]
    assert not main(["evaluate", "tags", *map(str, arguments)])
    scores = json.loads((tmp_path / "out/tags.json").read_text())["tables"][0]["rows"]
    assert scores["paper, without clustering"] == [0.5, None, None, 0.5]
    assert min(scores["paper, with both"][-1], scores["default"][-1]) > 0.9
    assert (tmp_path / "out/tags.png").read_bytes().startswith(b"\x89PNG")
    assert "P@60" in capsys.readouterr().out
