"""User-supplied category labels for pages, images and paragraphs."""

import json
import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from unicodedata import normalize

from gpulinks.errors import InputError
from gpulinks.linking.inputs import PageKeys
from gpulinks.readers.tables import Row, read_rows
from gpulinks.storage import Location

MAX_CATEGORIES = 256
_NON_WORD_CHARACTERS = re.compile(r"\W+")

LabelKey = tuple[str | None, str]
"""A page name, or None to match any page, and an image name or a paragraph key."""


@dataclass
class Labels:
    """Category names, read from the file `source`."""

    source: str
    pages: dict[str, str] = field(default_factory=dict)
    images: dict[LabelKey, str] = field(default_factory=dict)
    paragraphs: dict[LabelKey, str] = field(default_factory=dict)

    def add_label(self, category: str, page: str | None, image: str | None, paragraphs: Sequence[str]) -> None:
        """Assign `category` to `image` and `paragraphs`. If both are empty, it is the default category of `page`."""
        if image:
            self.images.update({(page, name): category for name in list_image_name_variants(page, image)})
        self.paragraphs.update({(page, make_paragraph_key(text)): category for text in paragraphs})
        if page and not image and not paragraphs:
            self.pages[page] = category

    def find_category_ids(self, pages: Sequence[PageKeys]) -> tuple[list[int], list[int]]:
        """Return the category id of each image and of each paragraph of `pages`, or -1 where it has no label."""
        image_categories = [
            self._find_category(self.images, page.page_name, name) for page in pages for name in page.image_names
        ]
        paragraph_categories = [
            self._find_category(self.paragraphs, page.page_name, make_paragraph_key(text))
            for page in pages
            for text in page.paragraphs
        ]
        names = sorted({name for name in image_categories + paragraph_categories if name})
        if not names:
            raise InputError(f"no label in {self.source} matches a page, an image or a paragraph of the fitted input")
        if len(names) > MAX_CATEGORIES:
            raise InputError(f"{self.source} has {len(names)} categories; the limit is {MAX_CATEGORIES}")
        ids = {None: -1} | {name: category_id for category_id, name in enumerate(names)}
        return [ids[name] for name in image_categories], [ids[name] for name in paragraph_categories]

    def _find_category(self, table: dict[LabelKey, str], page: str | None, key: str) -> str | None:
        return table.get((page, key)) or table.get((None, key)) or self.pages.get(page or "")


def read_labels(path: Location) -> Labels:
    """Read a table with `category` and any of `page`, `image` and `paragraph` (or `gold`, a list of paragraphs)."""
    labels = Labels(str(path))
    for row in read_rows(path, ["category"], optional=["page", "image", "paragraph", "gold"]):
        category, page, image = (get_cell_text(row, column) for column in ("category", "page", "image"))
        paragraphs = parse_paragraph_cells(row, path)
        if category and not (page or image or paragraphs):
            raise InputError(f"{path}, line {row.line}: `category` requires `page`, `image` or `paragraph`")
        if category:
            labels.add_label(normalize("NFKC", category).casefold().removesuffix("."), page, image, paragraphs)
    if not (labels.pages or labels.images or labels.paragraphs):
        raise InputError(f"{path} contains no labels")
    return labels


def get_cell_text(row: Row, column: str) -> str | None:
    """Return `row[column]` as a stripped string, or None if it is null or blank."""
    return None if row[column] is None else str(row[column]).strip() or None


def parse_paragraph_cells(row: Row, path: Location) -> list[str]:
    """Return the texts in the `paragraph` and `gold` cells of `row`. Each cell is a string or a list of strings."""
    texts = []
    for cell in (row["paragraph"], row["gold"]):
        if isinstance(cell, str) and cell.startswith(('["', "[]")):
            with suppress(ValueError):
                cell = json.loads(cell)
        texts += cell if isinstance(cell, list) else [] if cell is None else [cell]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"{path}, line {row.line}: `paragraph` and `gold` must contain the paragraph's text")
    return texts


def make_paragraph_key(text: str) -> str:
    """Return `text` in NFKC without whitespace and punctuation, which are often changed when text is copied."""
    return _NON_WORD_CHARACTERS.sub("", normalize("NFKC", text))


def list_image_name_variants(page: str | None, image: str) -> list[str]:
    """Return the possible `image` column values, since `image` may be relative to `page` or to the input directory."""
    resolved_against_page = posixpath.normpath(posixpath.join(posixpath.dirname(page or ""), image))
    return [resolved_against_page, image]
