"""Split very long paragraphs on pages with many images. Each row stores its paragraph, so output would be quadratic."""

import re
from dataclasses import replace
from itertools import accumulate, chain

from gpulinks.pages.page import Page, PageImage, Relation

MAX_PARAGRAPH_LENGTH = 4_000
MAX_IMAGES_WITHOUT_SPLITTING = 16
_MIN_PIECE_LENGTH = 1_000
_UP_TO_SENTENCE_END = re.compile(r".*(?:[.!?…।؟][\"'”’)]? |[。！？])", re.DOTALL)


def split_long_paragraphs(page: Page) -> Page:
    """Return `page` with no paragraph above `MAX_PARAGRAPH_LENGTH`, if it exceeds `MAX_IMAGES_WITHOUT_SPLITTING`."""
    longest = max(map(len, page.paragraphs), default=0)
    if len(page.images) <= MAX_IMAGES_WITHOUT_SPLITTING or longest <= MAX_PARAGRAPH_LENGTH:
        return page
    pieces = list(map(_split_text, page.paragraphs))
    offsets = list(accumulate(map(len, pieces), initial=0))
    return replace(
        page,
        paragraphs=list(chain.from_iterable(pieces)),
        images=[_reindex_image(image, offsets) for image in page.images],
        short_paragraphs=[offsets[index] for index in page.short_paragraphs],
    )


def _split_text(text: str) -> list[str]:
    """Split at the last sentence end that fits, else at a space, else between characters."""
    pieces, start = [], 0
    while len(text) - start > MAX_PARAGRAPH_LENGTH:
        first, last = start + _MIN_PIECE_LENGTH, min(start + MAX_PARAGRAPH_LENGTH, len(text) - _MIN_PIECE_LENGTH)
        match = _UP_TO_SENTENCE_END.match(text, first, last)
        end = match.end() if match else text.rfind(" ", first, last) + 1 or last
        pieces.append(text[start:end].strip())
        start = end
    return [*pieces, text[start:].strip()]


def _reindex_image(image: PageImage, offsets: list[int]) -> PageImage:
    """Replace each paragraph index by that of its piece nearest to `image`. `offsets` are the first pieces' indexes."""
    inside = image.inside
    if inside is not None:
        inside = offsets[inside] if image.position == inside else offsets[inside + 1] - 1
    neighbors = image.neighbors and [
        (offsets[index] if flags & Relation.AFTER else offsets[index + 1] - 1, flags)
        for index, flags in image.neighbors
    ]
    cited_by = [offsets[index] for index in image.cited_by]
    return replace(image, position=offsets[image.position], inside=inside, cited_by=cited_by, neighbors=neighbors)
