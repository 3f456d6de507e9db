"""Synthetic images and a small site for the tests of the library, the dataset and the exporters."""

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

ROOT = Path(__file__).parents[2]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

TOPICS = {
    "volcano": "The volcano threw lava and ash over the valley, and its crater glowed for a week after the eruption.",
    "harbour": "Fishing boats crowd the harbour at dawn, when the sailors unload their nets and crates onto the quay.",
    "orchard": "Apple trees fill the orchard behind the farm, where bees visit the blossom through most of the spring.",
    "library": "Readers find old books and maps on the shelves of the library, whose reading room opens every weekday.",
    "glacier": "Ice from the glacier slides down the mountain, and melt water cuts deep blue channels under the snow.",
    "railway": "A steam engine pulls six carriages along the railway, stopping at each station to take on passengers.",
}


def make_image(seed, size=(96, 72)):
    """Return a smooth color field that depends on `seed` and is robust to JPEG compression."""
    corners = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(corners).resize(size, Image.Resampling.BICUBIC)


def encode_image(image, image_format="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def make_image_batch(count, side=160):
    images = [np.asarray(make_image(seed, (side, side))) for seed in range(count)]
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).contiguous()


def write_site(directory):
    """Write 8 images: 6 linked ones on two pages, 1 on a page without text, and 1 with a caption and no page."""
    (directory / "img").mkdir(parents=True)
    figures = []
    for seed, (topic, text) in enumerate(TOPICS.items()):
        name = f"img/{topic}.{'png' if topic == 'orchard' else 'jpg'}"
        make_image(seed, (96 + 8 * seed, 72)).save(directory / name)
        figures.append(f'<p>{text}</p><figure><img src="{name}"><figcaption>The {topic} “über”</figcaption></figure>')
    for name, body in (("one", figures[:4]), ("two", figures[4:]), ("wordless", ['<img src="img/plain.jpg">'])):
        html = f'<html lang="en"><meta charset="utf-8"><title>{name}</title><article>{"".join(body)}</article>'
        (directory / f"{name}.html").write_text(html, "utf-8")
    make_image(10).save(directory / "img/plain.jpg")
    make_image(11).save(directory / "dog.jpg")
    (directory / "dog.txt").write_text("A dog chases a ball on the beach.")
    return directory


def run_python(*arguments, executable=sys.executable, **options):
    """Run a new interpreter, assert exit status 0, and return the `CompletedProcess`."""
    process = subprocess.run([executable, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process
