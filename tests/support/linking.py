"""Synthetic pages for the linker's tests, built without HTML or pixels."""

import hashlib
import itertools
import random

import torch

from gpulinks.linking.inputs import build_link_inputs, extract_paragraph_terms
from gpulinks.linking.linker import Linker
from gpulinks.pages.page import LoadedImage, LoadedPage, Page, PageImage
from gpulinks.settings import Settings
from gpulinks.text.analyzer import Analyzer

CPU = torch.device("cpu")
VISTERM_COUNT = 24
IMAGE_IDS = itertools.count()


def make_settings(**linking):
    return Settings(linking=linking)


def make_word(word_id):
    """Return a pseudoword that the lexicon classifies as a noun and whose stem is unique to `word_id`."""
    return "zo" + "".join("bcdfghjkmn"[int(digit)] + "a" for digit in str(word_id)) + "x"


def make_text(rng, word_count, low=0, high=3000):
    """Return `word_count` pseudowords with ids drawn from range(`low`, `high`)."""
    return " ".join(make_word(rng.randrange(low, high)) for _ in range(word_count))


def make_image(position=0, name="1.jpg", size=(640, 480), sha256=None, **markup):
    sha256 = sha256 or hashlib.sha256(str(next(IMAGE_IDS)).encode()).hexdigest()
    return LoadedImage(PageImage([name], position, **markup), name, name, sha256, *size, None)


def make_page(paragraphs, images, name="page.html", site=""):
    return LoadedPage("site", name, Page(paragraphs, [image.markup for image in images]), images, site)


def make_article(rng, layout, name="page.html", caption_probability=1.0):
    """Return a page of ten paragraphs and three images, and each image's paragraph index.

    A caption contains three words of its paragraph and two random words.
    """
    paragraphs = [make_text(rng, 30) for _ in range(10)]
    gold_indexes = sorted(rng.sample(range(1, 9), 3))
    images = []
    for index in gold_indexes:
        caption = " ".join([*rng.sample(paragraphs[index].split(), 3), make_text(rng, 2)])
        position = {"follows": index + 1, "precedes": index, "gallery": len(paragraphs)}[layout]
        has_caption = rng.random() < caption_probability
        images.append(make_image(position, f"{index}.jpg", caption=caption if has_caption else None))
    return make_page(paragraphs, images, name), gold_indexes


def make_site(layout, page_count=30, caption_probability=1.0, seed=0):
    """Return `page_count` pages from `make_article`, and each image's paragraph index."""
    rng = random.Random(seed)
    articles = [make_article(rng, layout, f"{index}.html", caption_probability) for index in range(page_count)]
    return [page for page, _ in articles], [index for _, gold_indexes in articles for index in gold_indexes]


def make_themed_site(page_count=60, layout="follows", seed=0):
    """Build pages with one paragraph on each of four themes, and two images without text whose visterms encode a theme.

    Returns the pages, the histograms, and each image's paragraph index and theme.
    """
    rng, pages, histograms, gold_indexes, themes = random.Random(seed), [], [], [], []
    for page_index in range(page_count):
        paragraph_themes = rng.sample(range(4), 4)
        paragraphs = [make_text(rng, 30, 20 * theme, 20 * theme + 20) for theme in paragraph_themes]
        indexes = sorted(rng.sample(range(4), 2))
        images = [make_image(index + 1 if layout == "follows" else 4, f"{index}.jpg") for index in indexes]
        pages.append(make_page(paragraphs, images, f"{page_index}.html"))
        image_themes = [paragraph_themes[index] for index in indexes]
        histograms += [
            [rng.randrange(9) * (visterm % 4 == theme) for visterm in range(VISTERM_COUNT)] for theme in image_themes
        ]
        gold_indexes += indexes
        themes += image_themes
    return pages, torch.tensor(histograms, dtype=torch.float32), gold_indexes, themes


def make_batch(pages, histograms=None):
    """Return the linker's inputs and `histograms`, which default to random values seeded by page and image name."""
    if histograms is None:
        rngs = [random.Random(f"{page.name}/{image.name}") for page in pages for image in page.images]
        rows = [[rng.choice([0, 0, 1, 9]) for _ in range(VISTERM_COUNT)] for rng in rngs]
        histograms = torch.tensor(rows, dtype=torch.float32).view(-1, VISTERM_COUNT)
    analyzer = Analyzer(Settings().text)
    return build_link_inputs(pages, extract_paragraph_terms(pages, analyzer), analyzer), histograms


def fit_linker(pages, histograms=None, labels=None, **linking):
    return Linker.fit([make_batch(pages, histograms)], make_settings(**linking), CPU, labels)


def fit_and_link(pages, **linking):
    return fit_linker(pages, **linking).link_images(*make_batch(pages))
