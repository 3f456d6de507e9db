"""A site of real photographs, and a run on it with the preset's real weights."""

import pytest
from PIL import Image
from skimage import data

from tests.support.clip import PARAGRAPHS, run_clip


@pytest.fixture(scope="session")
def photographs():
    arrays = {"cat": data.chelsea(), "coffee": data.coffee(), "rocket": data.rocket(), "astronaut": data.astronaut()}
    return {name: Image.fromarray(array) for name, array in arrays.items()}


@pytest.fixture(scope="session")
def site(tmp_path_factory, photographs):
    """`N.png` is photograph N. No image has a description, except `9.png`, a cat with a noisy caption."""
    directory = tmp_path_factory.mktemp("clip") / "site"
    (directory / "pairs").mkdir(parents=True)
    for index, image in enumerate(photographs.values()):
        image.save(directory / f"{index}.png")
    images = [f'<img src="{index}.png">' for index in range(4)]
    paragraphs = [f"<p>{text}</p>" for text in PARAGRAPHS.values()]
    bodies = {
        "gallery": [*paragraphs[::-1], *images],
        # Each image follows another image's paragraph.
        "inline": [markup for pair in zip(paragraphs[1:5], images, strict=True) for markup in pair] + paragraphs[5:],
    }
    for name, body in bodies.items():
        (directory / f"{name}.html").write_text(f'<html lang="en"><body><article>{"".join(body)}</article>')
    photographs["coffee"].rotate(3).crop((100, 30, 500, 370)).save(directory / "pairs/8.png")
    (directory / "pairs/8.txt").write_text("It is.")
    photographs["cat"].crop((60, 0, 360, 280)).save(directory / "pairs/9.png")
    (directory / "pairs/9.txt").write_text("A truck, a pizza, a bridge and a cat.")
    return directory


@pytest.fixture(scope="session")
def results(site):
    return run_clip(site, site.parent / "out")
