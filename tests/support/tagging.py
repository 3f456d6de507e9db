"""Synthetic tag inputs: descriptors scattered around a few centroids, with the texts that a test specifies."""

import hashlib
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from benchmarks.synthetic_tag_inputs import enlarge_thumbnails
from gpulinks.pages.page import LoadedImage, LoadedPage, Page, PageImage
from gpulinks.settings import Settings, TaggingSettings
from gpulinks.tagging.clustering import cluster_corpus
from gpulinks.tagging.inputs import DIMENSIONS, THUMBNAIL_LENGTH, Descriptors, PackedImageTerms, build_tag_inputs
from gpulinks.tagging.terms import extract_image_terms
from gpulinks.text.analyzer import Analyzer

ANALYZER = Analyzer(Settings().text)
CENTROIDS = np.random.default_rng(0).standard_normal((20, DIMENSIONS))
BACKGROUND_NOUNS = ["zebra", "train", "pizza", "piano", "tulip"]


@dataclass
class ImageSpec:
    caption: str | None = None
    centroid_index: int = 0
    image_seed: int | None = None
    """Images with the same seed and centroid are near-duplicates: different files with equal descriptors."""
    page: str | None = None
    name: str = "1.jpg"
    title: str | None = None
    paragraph: str | None = None
    markup: dict = field(default_factory=dict)


def make_settings(**tagging):
    return Settings(tagging=TaggingSettings(**tagging))


def make_tag_inputs(specs, settings=None, first_index=0):
    settings, pages, vectors, thumbnails = settings or Settings(), [], [], []
    for index, spec in enumerate(specs, first_index):
        generator = np.random.default_rng(index + 1000 if spec.image_seed is None else spec.image_seed)
        vector = CENTROIDS[spec.centroid_index] + 0.5 * generator.standard_normal(DIMENSIONS)
        vectors.append(vector / np.linalg.norm(vector))
        thumbnails.append(generator.integers(0, 256, THUMBNAIL_LENGTH))
        sha256 = hashlib.sha256(str(index).encode()).hexdigest()
        markup = PageImage([], caption=spec.caption, **spec.markup)
        name = spec.name if spec.page else f"{index}/{spec.name}"
        page = Page([spec.paragraph] if spec.paragraph else [], title=spec.title)
        pages.append(LoadedPage("input", spec.page, page, [LoadedImage(markup, name, "", sha256, 99, 99, None)]))
    thumbnails = np.array(thumbnails, np.uint8)
    descriptors = Descriptors(np.array(vectors, np.float16), thumbnails, enlarge_thumbnails(thumbnails))
    links = pa.table({"paragraph": [spec.paragraph for spec in specs], "link_score": np.ones(len(specs))})
    image_terms = PackedImageTerms.from_terms(extract_image_terms(pages, ANALYZER, settings))
    return build_tag_inputs(image_terms, links, descriptors, ANALYZER, settings)


def to_dicts(tags):
    return [{tag["term"]: tag["score"] for tag in row} for row in tags.to_pylist()]


def tag_images(specs, **tagging):
    """Return each image's tags as a dict ordered by descending score, and the `Clustering`."""
    settings = make_settings(**tagging)
    table = make_tag_inputs(specs, settings)
    clustering = cluster_corpus([table], settings)
    return to_dicts(clustering.tag_shard(0, table)[1]), clustering


def make_background(images_per_centroid=25):
    """Return images around centroids 0 to 4, captioned with the corresponding entry of `BACKGROUND_NOUNS`."""
    return [
        ImageSpec(f"A {noun}.", centroid_index)
        for centroid_index, noun in enumerate(BACKGROUND_NOUNS)
        for _ in range(images_per_centroid)
    ]
