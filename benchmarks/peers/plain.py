"""The job as one would write it with selectolax, spaCy, OpenCV and scikit-learn, and decoding alone with Pillow.

The pipeline gets its libraries' fast settings: every core, no parser in spaCy, mini-batch k-means, and affinity
propagation in blocks, so that its time is linear in the images. It leaves out the visual term, WordNet and the report.
"""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from selectolax.lexbor import LexborHTMLParser

_BLOCK_SIZE = 1000


@dataclass
class ParsedPage:
    paragraphs: list[str]
    paragraph_terms: list[list[str]]
    images: list[Path]
    image_terms: list[list[str]]
    regions: np.ndarray


@dataclass
class Annotation:
    image: Path
    paragraph: str | None
    tags: list[str]


@cache
def _load_tagger() -> Any:
    import spacy
    import threadpoolctl
    import torch

    # There is a process for each core.
    torch.set_num_threads(1)
    threadpoolctl.threadpool_limits(1)
    return spacy.load("en_core_web_sm", exclude=["parser", "ner"])


def parse_page(path: Path) -> ParsedPage:
    import cv2
    import torch

    from benchmarks.peers.gabor import compute_opencv_features

    tree = LexborHTMLParser(path.read_bytes())
    paragraphs = [" ".join(words) for node in tree.css("p") if len(words := node.text().split()) > 15]
    files, pixels, texts = [], [], []
    for node in tree.css("img"):
        image = cv2.imread(str(file := path.parent / (node.attributes.get("src") or "")), cv2.IMREAD_COLOR_RGB)
        if image is not None and min(image.shape[:2]) >= 60 and 0.2 <= image.shape[0] / image.shape[1] <= 5:
            caption = node.parent.text() if node.parent and node.parent.tag == "figure" else ""
            files.append(file)
            pixels.append(cv2.resize(image, (160, 160), interpolation=cv2.INTER_AREA).transpose(2, 0, 1))
            texts.append(f"{node.attributes.get('alt') or ''} {caption}")
    if not files:
        return ParsedPage([], [], [], [], np.empty((0, 100, 66), np.float32))
    terms = [
        [word.lemma_.lower() for word in text if word.pos_ in ("NOUN", "PROPN", "VERB", "ADJ") and not word.is_stop]
        for text in _load_tagger().pipe(paragraphs + texts)
    ]
    regions = compute_opencv_features(torch.from_numpy(np.stack(pixels))).numpy()
    return ParsedPage(paragraphs, terms[: len(paragraphs)], files, terms[len(paragraphs) :], regions)


def annotate(paths: Sequence[Path], pool: Executor) -> list[Annotation]:
    from sklearn.feature_extraction.text import TfidfVectorizer

    pages = [page for page in pool.map(parse_page, paths) if page.images]
    words = TfidfVectorizer(analyzer=list)
    paragraphs = words.fit_transform(terms for page in pages for terms in page.paragraph_terms)
    images = words.transform(terms for page in pages for terms in page.image_terms)
    linked: list[str | None] = []
    paragraph_offset = 0
    for page in pages:
        queries = images[len(linked) : len(linked) + len(page.images)]
        cosines = queries @ paragraphs[paragraph_offset : paragraph_offset + len(page.paragraphs)].T
        linked += [page.paragraphs[row.argmax()] if row.size else None for row in cosines.toarray()]
        paragraph_offset += len(page.paragraphs)
    tags = _compute_tags(np.concatenate([page.regions for page in pages]), images, words.get_feature_names_out())
    return list(map(Annotation, (file for page in pages for file in page.images), linked, tags))


def _compute_tags(regions: np.ndarray, words: Any, names: np.ndarray) -> list[list[str]]:
    """Rank each image's TF-IDF terms plus the mean of its cluster's."""
    from sklearn.cluster import AffinityPropagation, MiniBatchKMeans
    from sklearn.preprocessing import StandardScaler, normalize

    points = StandardScaler().fit_transform(regions.reshape(-1, 66))
    visterms = MiniBatchKMeans(500, random_state=0).fit_predict(points).reshape(-1, 100)
    histograms = normalize(np.stack([np.bincount(row, minlength=500) for row in visterms]))
    tags = []
    for start in range(0, len(histograms), _BLOCK_SIZE):
        clusters = AffinityPropagation(damping=0.7, random_state=0).fit_predict(histograms[start : start + _BLOCK_SIZE])
        block_terms = words[start : start + _BLOCK_SIZE]
        scores = block_terms.toarray() + normalize(clusters[:, None] == clusters, "l1") @ block_terms
        tags += names[np.argsort(-scores)[:, :20]].tolist()
    return tags


def decode_scaled(path: Path) -> tuple[int, int]:
    """Pillow's decoding at the smallest JPEG scale that leaves 160 pixels a side, with no resizing."""
    with Image.open(path) as image:
        image.draft("RGB", (160, 160))
        image.load()
        return image.size
