"""Duplicate groups, from image files through the feature extractor."""

import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from benchmarks.synthetic_tag_inputs import enlarge_thumbnails
from gpulinks import read_image
from gpulinks.settings import Settings
from gpulinks.tagging import duplicates
from gpulinks.tagging.descriptor import Descriptor
from gpulinks.tagging.duplicates import find_near_duplicates
from gpulinks.tagging.inputs import THUMBNAIL_LENGTH, Previews
from gpulinks.vision.features import FeatureExtractor
from gpulinks.vision.previews import PreviewRenderer
from tests.support.library import ROOT

PHOTOS = [
    Image.open(ROOT / f"examples/site/images/{name}.jpg").convert("RGB")
    for name in ("camera-tripod", "deep-field", "eileen-collins", "espresso", "falcon-9", "grass", "tabby-cat")
]


def encode_image(image, format="PNG", scale=1, margins=(0, 0, 0, 0), quality=60):
    left, top, right, bottom = np.multiply(margins, image.size * 2)
    size, stream = (round(image.width * scale), round(image.height * scale)), io.BytesIO()
    box = left, top, image.width - right, image.height - bottom
    image.resize(size, Image.Resampling.BICUBIC, box).save(stream, format, quality=quality)
    return stream.getvalue()


def find_groups(files):
    features = FeatureExtractor(Settings().vision, "cpu")(torch.stack([read_image(file, 160) for file in files]))
    histograms = torch.ones(len(files), 1)
    thumbnails = Descriptor.fit(features, histograms, Settings())(features, histograms).thumbnails
    previews = Previews(features.previews.numpy(), np.array([Image.open(io.BytesIO(file)).size for file in files]))
    return find_near_duplicates(np.arange(len(files)), thumbnails, previews.__getitem__, 0)[0]


def draw_figure(kind, seed):
    image, generator = Image.new("RGB", (640, 480), "white"), np.random.default_rng(seed)
    draw = ImageDraw.Draw(image)
    draw.rectangle((70, 50, 590, 430), outline="black")
    if kind == "line":
        draw.line([(70 + 20 * x, y) for x, y in enumerate(240 + generator.normal(0, 8, 27).cumsum())], "navy", 2)
    for index in range(6 * (kind == "bars")):
        draw.rectangle((90 + 82 * index, generator.normal(200, 15), 150 + 82 * index, 430), "steelblue")
    for index in range(14 * (kind == "text")):
        words = generator.choice(["a", "import", "window", "the", "error", "module", "I"], 20)
        draw.text((80, 60 + 20 * index), " ".join(words)[:70], "black")
    return image


@pytest.mark.parametrize(
    "options",
    [
        {"format": "JPEG", "quality": 40},
        {"format": "WEBP", "scale": 0.5},
        {"format": "JPEG", "scale": 1.4, "margins": (0.02,) * 4},
        {"margins": (0.03, 0, 0, 0.02)},
    ],
    ids=str,
)
def test_copies_join_their_originals(options):
    groups = find_groups([*map(encode_image, PHOTOS), *(encode_image(photo, **options) for photo in PHOTOS)])
    assert groups[: len(PHOTOS)].tolist() == groups[len(PHOTOS) :].tolist()
    assert len(set(groups)) == len(PHOTOS)


@pytest.mark.parametrize("kind", ["line", "bars", "text"])
def test_figures_that_share_a_frame_stay_apart_but_join_their_copies(kind):
    figures = [draw_figure(kind, seed) for seed in range(8)]
    groups = find_groups([*map(encode_image, figures), *(encode_image(x, "JPEG", 0.8, quality=85) for x in figures)])
    assert groups[:8].tolist() == groups[8:].tolist()
    assert len(set(groups)) == 8


def test_colors_of_equal_brightness_stay_apart():
    images = [Image.new("RGB", (200, 200), color) for color in [(200, 60, 60), (60, 131, 60), (102, 102, 102)]]
    for image in images:
        image.paste("white", (0, 0, 80, 80))
    assert len(set(find_groups([*map(encode_image, images), *(encode_image(x, scale=2) for x in images)]))) == 3


def test_blank_images_stay_apart():
    assert len(set(find_groups([encode_image(Image.new("RGB", (side, 90), "white")) for side in (90, 120)]))) == 2


def find_synthetic_groups(thumbnails):
    thumbnails = thumbnails.astype(np.uint8)
    return find_near_duplicates(np.arange(len(thumbnails)), thumbnails, enlarge_thumbnails(thumbnails).__getitem__, 0)[
        0
    ]


def test_chain_of_small_changes_does_not_merge_its_ends():
    start, end = np.random.default_rng(0).integers(0, 256, (2, THUMBNAIL_LENGTH))
    groups = find_synthetic_groups(np.linspace(start, end, 300))
    assert groups[0] == groups[1] != groups[-1]


def test_large_group_is_complete_after_a_linear_number_of_comparisons(monkeypatch):
    pair_counts, compute_mismatches = [], duplicates.compute_mismatches

    def count_pairs(previews, pairs):
        pair_counts.append(pairs.shape[1])
        return compute_mismatches(previews, pairs)

    monkeypatch.setattr(duplicates, "compute_mismatches", count_pairs)
    generator = np.random.default_rng(0)
    thumbnails = generator.integers(0, 250, THUMBNAIL_LENGTH) + generator.integers(0, 3, (300, THUMBNAIL_LENGTH))
    assert not find_synthetic_groups(thumbnails).any()
    assert sum(pair_counts) <= 2 * 300


def test_cpu_previews_match_the_torch_definition():
    pixels = torch.randint(0, 256, (5, 3, 160, 160), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    renderer = PreviewRenderer()
    assert (renderer(pixels).int() - renderer.render_with_torch(pixels)).abs().max() <= 1
