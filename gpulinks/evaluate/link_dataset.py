"""Pages with link ground truth, stored per page so that they can be split into folds and their images moved."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpulinks.evaluate.ground_truth import LinkGroundTruth
from gpulinks.linking.inputs import DESCRIPTION_FIELDS, LinkInputs, MarkupColumn, PageKeys
from gpulinks.linking.labels import list_image_name_variants, make_paragraph_key
from gpulinks.linking.relations import list_neighbors
from gpulinks.pages.page import PageImage
from gpulinks.pipeline.arguments import RunArguments
from gpulinks.pipeline.fit import extract_input_features
from gpulinks.text.analyzer import Terms
from gpulinks.vision.features import ImageFeatures
from gpulinks.vision.visterms import VistermEncoder


@dataclass(frozen=True)
class LabeledImage:
    name: str
    terms: list[NDArray[np.int64]]
    """The term ids of each of `DESCRIPTION_FIELDS`."""
    markup: NDArray[np.int32]
    citations: NDArray[np.int32]
    neighbors: NDArray[np.int32]
    key: int
    histogram: Tensor
    """float32 [V]"""
    gold_indexes: list[int] | None
    """The correct paragraphs. Empty if none of them is on the page; None if the ground truth omits the image."""


@dataclass(frozen=True)
class LabeledPage:
    name: str | None
    paragraphs: list[str]
    terms: list[NDArray[np.int64]]
    """The term ids of each paragraph."""
    paragraph_features: NDArray[np.float32]
    images: list[LabeledImage]
    site: str
    language: str


LabeledPages = Sequence[LabeledPage]


def load_labeled_pages(
    arguments: RunArguments, ground_truth: LinkGroundTruth, show_progress: bool = True
) -> list[LabeledPage]:
    """Load the input's pages that have images. Visterms are fitted on all of them, without `ground_truth`."""
    context, batches = extract_input_features(arguments, show_progress)
    with context.acquire_device():
        features = ImageFeatures.concatenate_batches(
            [batch_features[torch.from_numpy(batch.unique_image_index)] for batch, batch_features in batches]
        )
        visterms = VistermEncoder.fit(features.regions, arguments.settings.vision, arguments.settings.seed)
        histograms = visterms.compute_histograms(features.regions, features.faces)
    return label_pages(LinkInputs.from_parts([batch.link_inputs for batch, _ in batches]), histograms, ground_truth)


def label_pages(inputs: LinkInputs, histograms: Tensor, ground_truth: LinkGroundTruth) -> list[LabeledPage]:
    """Split `inputs` and their `histograms` [N, V] into pages, and attach `ground_truth` to the images."""
    gold_texts_by_image = {
        (page, name): texts
        for (page, image), texts in ground_truth.items()
        for name in list_image_name_variants(page, image)
    }
    description_terms, paragraph_terms = _split_terms(inputs.description_terms), _split_terms(inputs.paragraph_terms)
    image_rows = zip(inputs.markup, inputs.citations, inputs.neighbors, inputs.image_keys, histograms, strict=True)
    pages, start = [], 0
    for page in inputs.pages:
        indexes_by_key: dict[str, list[int]] = {}
        for index, text in enumerate(page.paragraphs):
            indexes_by_key.setdefault(make_paragraph_key(text), []).append(index)
        images = []
        for name in page.image_names:
            gold_indexes = None
            if (texts := gold_texts_by_image.get((page.page_name, name))) is not None:
                gold_indexes = [index for text in texts for index in indexes_by_key.get(make_paragraph_key(text), [])]
            terms = list(islice(description_terms, len(DESCRIPTION_FIELDS)))
            images.append(LabeledImage(name, terms, *next(image_rows), gold_indexes))
        count = len(page.paragraphs)
        terms, features = list(islice(paragraph_terms, count)), inputs.paragraph_features[start : start + count]
        pages.append(LabeledPage(page.page_name, page.paragraphs, terms, features, images, page.site, page.language))
        start += count
    return pages


def collate_pages(pages: LabeledPages) -> tuple[LinkInputs, Tensor]:
    """Return the linker's inputs and float32 histograms [N, V] for `pages`, which must contain at least one image."""
    images = list_images(pages)
    inputs = LinkInputs(
        [
            PageKeys(page.name, [image.name for image in page.images], page.paragraphs, page.site, page.language)
            for page in pages
        ],
        _concatenate_terms([ids for page in pages for ids in page.terms]),
        _concatenate_terms([ids for image in images for ids in image.terms]),
        np.stack([image.markup for image in images]),
        np.stack([image.citations for image in images]),
        np.concatenate([page.paragraph_features for page in pages]),
        np.stack([image.neighbors for image in images]),
        np.array([image.key for image in images], np.int64),
    )
    return inputs, torch.stack([image.histogram for image in images])


def list_images(pages: LabeledPages) -> list[LabeledImage]:
    return [image for page in pages for image in page.images]


def check_predictions(pages: LabeledPages, predicted_indexes: Sequence[int]) -> NDArray[np.bool_]:
    """Return, for each image that has ground truth, whether its entry of `predicted_indexes` [N] is correct."""
    pairs = zip(list_images(pages), predicted_indexes, strict=True)
    return np.array([index in image.gold_indexes for image, index in pairs if image.gold_indexes is not None], np.bool_)


def evaluate_fixed_rules(pages: LabeledPages) -> dict[str, NDArray[np.bool_]]:
    """Return the result of `check_predictions` for each of the two position-only baselines."""
    pairs = [
        (int(image.markup[MarkupColumn.POSITION]), len(page.paragraphs)) for page in pages for image in page.images
    ]
    return {
        "previous paragraph": check_predictions(pages, [max(position - 1, 0) for position, _ in pairs]),
        "next paragraph": check_predictions(pages, [min(position, count - 1) for position, count in pairs]),
    }


def _split_terms(terms: Terms) -> Iterator[NDArray[np.int64]]:
    return (terms.ids[start:stop] for start, stop in pairwise(terms.offsets))


def _concatenate_terms(texts: list[NDArray[np.int64]]) -> Terms:
    return Terms(np.concatenate([np.empty(0, np.int64), *texts]), np.cumsum([0, *map(len, texts)]))


def move_images_before_paragraphs(pages: LabeledPages) -> LabeledPages:
    """Move each image directly before its first correct paragraph. Images without one are dropped."""
    moved_pages = (
        replace(
            page,
            images=[_move_image(image, page, image.gold_indexes[0]) for image in page.images if image.gold_indexes],
        )
        for page in pages
    )
    return [page for page in moved_pages if page.images]


def move_images_to_gallery(pages: LabeledPages) -> LabeledPages:
    """Move all images after the last paragraph."""
    return [
        replace(page, images=[_move_image(image, page, len(page.paragraphs)) for image in page.images])
        for page in pages
    ]


def mix_layouts(pages: LabeledPages) -> LabeledPages:
    """Apply each of the other three `LAYOUT_TRANSFORMS` to a third of `pages`."""
    return [*pages[0::3], *move_images_before_paragraphs(pages[1::3]), *move_images_to_gallery(pages[2::3])]


def add_distractors(pages: LabeledPages, count: int, seed: int) -> LabeledPages:
    """Append `count` images of other pages to each page's images, each positioned after a random paragraph."""
    rng, images = random.Random(seed), list_images(pages)
    extended_pages, start = [], 0
    for page in pages:
        other_count, paragraph_count = len(images) - len(page.images), len(page.paragraphs)
        distractors = []
        for index in rng.sample(range(other_count), min(count, other_count)):
            image = images[index + len(page.images) * (index >= start)]
            image = replace(image, gold_indexes=None, citations=np.full_like(image.citations, -1))
            distractors.append(_move_image(image, page, rng.randint(min(1, paragraph_count), paragraph_count)))
        extended_pages.append(replace(page, images=page.images + distractors))
        start += len(page.images)
    return extended_pages


def _move_image(image: LabeledImage, page: LabeledPage, position: int) -> LabeledImage:
    markup = image.markup.copy()
    markup[MarkupColumn.POSITION] = position
    neighbors = np.array(list_neighbors(page.paragraphs, PageImage([], position)), np.int32)
    return replace(image, markup=markup, neighbors=neighbors)


LAYOUT_TRANSFORMS: dict[str, Callable[[LabeledPages], LabeledPages]] = {
    "as published": list,
    "before": move_images_before_paragraphs,
    "gallery": move_images_to_gallery,
    "mixed": mix_layouts,
}
"""Variants of a corpus that evaluate a linker independently of the corpus's own layout. The keys are in links.json."""
