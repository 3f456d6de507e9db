"""What a fit learns from each site's pages: its layout prior, and the images and blocks of its template."""

import hashlib
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpulinks.linking.inputs import LinkInputs, MarkupColumn, PageKeys
from gpulinks.pages.outline import MIN_PARAGRAPH_WORDS, count_words

_MIN_TEMPLATE_PAGES = 3
_TEMPLATE_FRACTION, _CERTAIN_TEMPLATE_PAGES = 0.2, 8
"""An image or paragraph is template if it is on this fraction of a site's pages, or on this many of them."""
_REUSABLE_TEMPLATE_FRACTION = 0.5
"""The fraction for captioned images and short blocks, which authors also reuse as content."""
_MIN_UNIQUE_FRACTION = 0.25
"""A page with a lower fraction of unique paragraphs is a copy or an index of other pages, and is not counted."""


@dataclass(frozen=True)
class TemplateMasks:
    images: Tensor
    """bool [N]"""
    paragraphs: Tensor
    """bool [P]"""


@dataclass(frozen=True)
class Sites:
    """The S sites of a fit, and their T template items. Sites and items are stored as hashes."""

    keys: Tensor
    """int64 [S], sorted."""
    template_keys: Tensor
    """int64 [T]"""
    template_sites: Tensor
    """int64 [T] indexes into `keys`."""

    @classmethod
    def fit(cls, inputs: LinkInputs) -> "Sites":
        keys = np.unique(_hash_sites(inputs.pages))
        groups: defaultdict[tuple[int, str], list[_PageItems]] = defaultdict(list)
        site_indexes = keys.searchsorted(_hash_sites(inputs.pages)).tolist()
        # Translations share their figures, so each language is counted separately.
        for site, page, items in zip(site_indexes, inputs.pages, _iter_page_items(inputs), strict=True):
            groups[site, page.language].append(items)
        pairs = sorted({(key, site) for (site, _), pages in groups.items() for key in _find_template_keys(pages)})
        return cls(torch.from_numpy(keys), *torch.tensor(pairs, dtype=torch.int64).view(-1, 2).T.contiguous().unbind())

    def find_site_indexes(self, pages: Sequence[PageKeys]) -> Tensor:
        """Return int64 [pages] indexes into `keys`, with S for a site that the fit did not see."""
        indexes = [self._indexes_by_key.get(key, len(self.keys)) for key in _hash_sites(pages).tolist()]
        return torch.tensor(indexes, dtype=torch.int64)

    def find_templates(self, inputs: LinkInputs, site_indexes: Tensor) -> TemplateMasks:
        """Match each page against its site's template. An unknown site may be a moved one, and matches any template."""
        image_mask, paragraph_mask = np.zeros(inputs.image_count, bool), np.zeros(inputs.paragraph_count, bool)
        image_start = paragraph_start = 0
        for page, site in zip(inputs.pages, site_indexes.tolist(), strict=True):
            images = slice(image_start, image_start := image_start + len(page.image_names))
            paragraphs = slice(paragraph_start, paragraph_start := paragraph_start + len(page.paragraphs))
            if template := self._templates_by_site.get(site):
                image_mask[images] = [key in template for key in inputs.image_keys[images].tolist()]
                paragraph_mask[paragraphs] = [_hash_text(text) in template for text in page.paragraphs]
        return TemplateMasks(torch.from_numpy(image_mask), torch.from_numpy(paragraph_mask))

    @cached_property
    def _indexes_by_key(self) -> dict[int, int]:
        return {key: index for index, key in enumerate(self.keys.tolist())}

    @cached_property
    def _templates_by_site(self) -> dict[int, set[int]]:
        templates = {len(self.keys): set(self.template_keys.tolist())}
        for key, site in zip(self.template_keys.tolist(), self.template_sites.tolist(), strict=True):
            templates.setdefault(site, set()).add(key)
        return templates


@dataclass(frozen=True)
class _PageItems:
    paragraphs: dict[int, str]
    """By hash."""
    images: dict[int, bool]
    """Whether the image has a caption, by key."""


def _iter_page_items(inputs: LinkInputs) -> Iterator[_PageItems]:
    images = zip(inputs.image_keys.tolist(), (inputs.markup[:, MarkupColumn.HAS_CAPTION] > 0).tolist(), strict=True)
    for page in inputs.pages:
        paragraphs = {_hash_text(text): text for text in page.paragraphs}
        yield _PageItems(paragraphs, dict(islice(images, len(page.image_names))))


def _find_template_keys(pages: list[_PageItems]) -> Iterator[int]:
    """Yield the keys of the images and paragraphs that recur on otherwise different `pages`."""
    distinct_pages = {frozenset(page.paragraphs): page for page in sorted(pages, key=lambda page: sorted(page.images))}
    page_counts = Counter(key for keys in distinct_pages for key in keys)
    originals = [
        page
        for keys, page in distinct_pages.items()
        if sum(page_counts[key] == 1 for key in keys) >= _MIN_UNIQUE_FRACTION * len(keys) > 0
    ]
    counts = Counter(key for page in originals for key in (*page.paragraphs, *page.images))
    recurring = {key for key, count in counts.items() if count >= _MIN_TEMPLATE_PAGES}
    reusable = {key for page in originals for key in recurring.intersection(page.images) if page.images[key]}
    reusable |= {
        key
        for page in originals
        for key in recurring.intersection(page.paragraphs)
        if count_words(page.paragraphs[key]) < MIN_PARAGRAPH_WORDS
    }
    min_count = min(_TEMPLATE_FRACTION * len(originals), _CERTAIN_TEMPLATE_PAGES)
    min_reusable_count = _REUSABLE_TEMPLATE_FRACTION * len(originals)
    return (key for key in recurring if counts[key] >= (min_reusable_count if key in reusable else min_count))


def _hash_sites(pages: Sequence[PageKeys]) -> NDArray[np.int64]:
    digests = (hashlib.blake2b(page.site.encode(errors="replace"), digest_size=8).digest() for page in pages)
    return np.frombuffer(b"".join(digests), "<i8")


def _hash_text(text: str) -> int:
    data = text.encode(errors="replace")
    return (zlib.adler32(data) >> 1) << 32 | zlib.crc32(data)
