"""The linker's inputs for a batch of pages. Workers build them, so this module imports no torch."""

import re
import string
import unicodedata
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import chain, groupby

import numpy as np
from numpy.typing import NDArray

from gpulinks.linking.relations import NEIGHBOR_COUNT, list_neighbors
from gpulinks.pages.hints import split_identifier
from gpulinks.pages.page import LoadedImage, LoadedPage, PageImage
from gpulinks.text.analyzer import Analyzer, Terms
from gpulinks.text.tokens import extract_file_name_words

DESCRIPTION_FIELDS = ("caption", "alt", "file_name")
"""The fields of an image's description. `alt` includes the title attribute."""
PARAGRAPH_FEATURES = ("ends_with_colon", "ends_with_question_mark", "capitals_per_word")
MAX_CITATIONS = 4
_CAPITALS = string.ascii_uppercase.encode()
_LOGO_WORDS = frozenset(["logo", "banner", "badge", "masthead", "avatar", "author", "sponsor", "donate"])
_MAX_LOGO_ALT_LENGTH = 40
_MAX_FILE_NAME_LENGTH = 255

# Figure references: a paragraph that says "see Figure 3" cites the image captioned "Figure 3".
_FIGURE_TYPES = {
    "figure": r"fig(?:ure[sn]?|uras?|uur|ur|s)?|abb(?:ildung(?:en)?)?|рис(?:ун(?:ок|к[еаиу]))?|rys(?:un(?:ek|ku))?",
    "image": r"images?|imagen|photos?|photograph|foto|pictures?|bild|afbeelding",
    "illustration": r"illustrations?",
    "plate": r"plates?",
    "map": r"maps?",
    "chart": r"charts?|graphs?",
    "diagram": r"diagrams?",
    "exhibit": r"exhibits?",
    "scheme": r"schemes?",
    "unspaced": r"图|圖|図|그림",
}
_NUMBER = r"(?:[a-z][.-]?)?\d{1,4}(?:[.-]\d{1,4}){0,3}(?!\d)"
_SEPARATOR = r"\s?(?:,\s?and|,|and|&|und|et|y|to|through|–)\s?"
_FIGURE_TYPE = "|".join(f"(?P<{name}>{pattern})" for name, pattern in _FIGURE_TYPES.items())
_PREFIX = rf"(?<![a-zа-я])(?:{_FIGURE_TYPE})(?:\.?\s|\.|(?=\d))"
_FIGURE_LABEL = re.compile(rf"\W{{0,3}}{_PREFIX}(?P<numbers>{_NUMBER})")
_FIGURE_REFERENCE = re.compile(rf"{_PREFIX}(?P<numbers>{_NUMBER}(?:[a-z]?{_SEPARATOR}{_NUMBER}){{0,8}})")
_NUMBER_LIST_ITEM = re.compile(rf"({_SEPARATOR})?((?<![a-z]){_NUMBER}|\d+)")
_MAX_RANGE_LENGTH = 12

FigureLabel = tuple[str, str]
"""A key of `_FIGURE_TYPES` and a figure number, such as ("figure", "2.1")."""


class MarkupColumn(IntEnum):
    """The columns of `LinkInputs.markup`, which `PageImage` documents."""

    POSITION = 0
    OUTSIDE_MAIN_TEXT = 1
    LINKS_ELSEWHERE = 2
    DECORATIVE = 3
    HAS_CAPTION = 4
    HAS_LOGO_NAME = 5
    """Whether the file name or a short alt text has a word such as "logo" or "banner"."""
    WIDTH = 6
    HEIGHT = 7


@dataclass(frozen=True, slots=True)
class PageKeys:
    """The strings by which label and ground-truth files identify a page, its images and its paragraphs."""

    page_name: str | None
    image_names: list[str]
    paragraphs: list[str]
    site: str
    language: str


@dataclass(frozen=True, slots=True)
class LinkInputs:
    """The N images and P paragraphs of a sequence of pages, in page order."""

    pages: list[PageKeys]
    paragraph_terms: Terms
    """P texts."""
    description_terms: Terms
    """N x len(DESCRIPTION_FIELDS) texts."""
    markup: NDArray[np.int32]
    """[N, len(MarkupColumn)]"""
    citations: NDArray[np.int32]
    """[N, MAX_CITATIONS] indexes within the page of the paragraphs that cite the image, padded with -1."""
    paragraph_features: NDArray[np.float32]
    """[P, len(PARAGRAPH_FEATURES)]"""
    neighbors: NDArray[np.int32]
    """[N, NEIGHBOR_COUNT, 2] the results of `list_neighbors`."""
    image_keys: NDArray[np.int64]
    """[N] a hash of each image's content and file name."""

    @classmethod
    def from_parts(cls, parts: Sequence["LinkInputs"]) -> "LinkInputs":
        """Concatenate `parts`."""
        return cls(
            [page for part in parts for page in part.pages],
            Terms.from_parts([part.paragraph_terms for part in parts]),
            Terms.from_parts([part.description_terms for part in parts]),
            np.concatenate([part.markup for part in parts]),
            np.concatenate([part.citations for part in parts]),
            np.concatenate([part.paragraph_features for part in parts]),
            np.concatenate([part.neighbors for part in parts]),
            np.concatenate([part.image_keys for part in parts]),
        )

    @property
    def image_count(self) -> int:
        return len(self.markup)

    @property
    def paragraph_count(self) -> int:
        return len(self.paragraph_features)


def extract_paragraph_terms(pages: Sequence[LoadedPage], analyzer: Analyzer) -> Terms:
    """Return the link terms of all paragraphs of `pages`, one text per paragraph."""
    return Terms.from_parts(
        [
            analyzer.extract_link_terms([text for page in group for text in page.page.paragraphs], language)
            for language, group in groupby(pages, lambda page: page.page.language)
        ]
    )


def build_link_inputs(pages: Sequence[LoadedPage], paragraph_terms: Terms, analyzer: Analyzer) -> LinkInputs:
    """Build the inputs for `pages`, given their `paragraph_terms` from `extract_paragraph_terms`.

    Pages without images are dropped, and descriptions on pages without paragraphs are not analyzed.
    """
    has_images = np.array([bool(page.images) for page in pages], bool)
    paragraph_terms = paragraph_terms.select_texts(has_images.repeat([len(page.page.paragraphs) for page in pages]))
    pages = [page for page in pages if page.images]
    descriptions = []
    for (language, has_text), group in groupby(pages, lambda page: (page.page.language, bool(page.page.paragraphs))):
        images = [image for page in group for image in page.images]
        if has_text:
            texts = [text for image in images for text in _get_description_fields(image)]
            descriptions.append(analyzer.extract_link_terms(texts, language))
        else:
            offsets = np.zeros(len(images) * len(DESCRIPTION_FIELDS) + 1, np.int64)
            descriptions.append(Terms(np.empty(0, np.int64), offsets))
    markup = [_build_markup_row(image) for page in pages for image in page.images]
    paragraph_features = [_compute_paragraph_features(text) for page in pages for text in page.page.paragraphs]
    citations = [
        row + [-1] * (MAX_CITATIONS - len(row))
        for page in pages
        for row in find_citing_paragraphs(page.page.paragraphs, [image.markup for image in page.images], MAX_CITATIONS)
    ]
    neighbors = [list_neighbors(page.page.paragraphs, image.markup) for page in pages for image in page.images]
    return LinkInputs(
        [
            PageKeys(
                page.name, [image.name for image in page.images], page.page.paragraphs, page.site, page.page.language
            )
            for page in pages
        ],
        paragraph_terms,
        Terms.from_parts(descriptions),
        np.array(markup, np.int32).reshape(-1, len(MarkupColumn)),
        np.array(citations, np.int32).reshape(-1, MAX_CITATIONS),
        np.array(paragraph_features, np.float32).reshape(-1, len(PARAGRAPH_FEATURES)),
        np.fromiter(chain.from_iterable(chain.from_iterable(neighbors)), np.int32).reshape(-1, NEIGHBOR_COUNT, 2),
        np.array([_compute_image_key(image) for page in pages for image in page.images], np.int64),
    )


def _get_description_fields(image: LoadedImage) -> tuple[str, str, str]:
    markup = image.markup
    alt_texts = dict.fromkeys(text for text in (markup.alt, markup.title) if text and text != markup.caption)
    return markup.caption or "", "\n".join(alt_texts), extract_file_name_words(image.name)


def _compute_paragraph_features(text: str) -> tuple[float, float, float]:
    ascii_text = text.encode("ascii", "ignore")
    capital_count = len(ascii_text) - len(ascii_text.translate(None, _CAPITALS))
    return text.endswith((":", "：")), text.endswith(("?", "？")), min(capital_count / (text.count(" ") + 1), 1)


def _build_markup_row(image: LoadedImage) -> tuple[int, ...]:
    markup = image.markup
    alt = markup.alt if markup.alt and len(markup.alt) <= _MAX_LOGO_ALT_LENGTH else ""
    return (
        markup.position,
        not markup.in_main_text,
        markup.links_elsewhere,
        markup.decorative,
        markup.caption is not None,
        not _LOGO_WORDS.isdisjoint(split_identifier(f"{_get_file_name(image)} {alt}")),
        image.width,
        image.height,
    )


def _get_file_name(image: LoadedImage) -> str:
    return image.name[-_MAX_FILE_NAME_LENGTH:].rpartition("/")[2]


def _compute_image_key(image: LoadedImage) -> int:
    return int(image.sha256[:15], 16) ^ zlib.crc32(_get_file_name(image).encode(errors="replace"))


def find_citing_paragraphs(paragraphs: list[str], images: list[PageImage], limit: int) -> list[list[int]]:
    """Return, per image, the indexes of up to `limit` paragraphs that hyperlink to it or mention its figure label."""
    labels = [_parse_figure_label(image) if paragraphs else None for image in images]
    paragraphs_by_label: dict[FigureLabel | None, list[int]] = defaultdict(list)
    if any(labels):
        for index, paragraph in enumerate(paragraphs):
            for label in _parse_figure_references(paragraph):
                paragraphs_by_label[label].append(index)
    return [
        list(dict.fromkeys(image.cited_by[:limit] + paragraphs_by_label[label][:limit]))[:limit]
        for image, label in zip(images, labels, strict=True)
    ]


def _parse_figure_label(image: PageImage) -> FigureLabel | None:
    for text in (image.caption, image.title, image.alt):
        if text and (match := _FIGURE_LABEL.match(_normalize_text(text[:40]))):
            return _get_figure_type(match), match["numbers"].replace("-", ".")
    return None


def _parse_figure_references(paragraph: str) -> set[FigureLabel]:
    labels = set()
    for match in _FIGURE_REFERENCE.finditer(_normalize_text(paragraph)):
        numbers: list[str] = []
        # After a singular, as in "Figure 1, 3 cats", only the first number is a figure number.
        is_plural = match[_get_figure_type(match)].endswith(("s", "en"))
        for separator, raw_number in _NUMBER_LIST_ITEM.findall(match["numbers"])[: None if is_plural else 1]:
            number = raw_number.replace("-", ".")
            if numbers and separator.strip() in ("to", "through", "–"):
                numbers += _expand_number_range(numbers[-1], number)
            numbers.append(number)
        labels |= {(_get_figure_type(match), number) for number in numbers}
    return labels


def _expand_number_range(first: str, last: str) -> list[str]:
    """Return the figure numbers strictly between `first` and `last`: ("2.1", "2.4") gives ["2.2", "2.3"]."""
    (chapter, dot, low), (last_chapter, _, high) = first.rpartition("."), last.rpartition(".")
    if chapter != last_chapter or not (low + high).isdecimal() or int(high) - int(low) > _MAX_RANGE_LENGTH:
        return []
    return [f"{chapter}{dot}{number}" for number in range(int(low) + 1, int(high))]


def _get_figure_type(match: re.Match[str]) -> str:
    return next(name for name in _FIGURE_TYPES if match[name])


def _normalize_text(text: str) -> str:
    return unicodedata.normalize("NFKC", text).lower()
