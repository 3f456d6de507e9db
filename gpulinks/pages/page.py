"""The parsed content of a page (`Page`), and the page with its images decoded (`LoadedPage`)."""

from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

NEIGHBORS_PER_SIDE = 4


class Relation:
    """Bit flags that relate a paragraph to a nearby image. Plain integers, because `enum.Flag` is many times slower."""

    AFTER = 1 << 0
    """The paragraph comes after the image."""
    SECOND = 1 << 1
    """One paragraph lies between them, not counting short blocks, lists and notes."""
    THIRD = 1 << 2
    PAST_SHORT = 1 << 3
    """A short block that may be the link lies between them."""
    PAST_LABEL = 1 << 4
    """Text that cannot be the link lies between them."""
    PAST_HEADING = 1 << 5
    PAST_CODE = 1 << 6
    """A code block lies between the image and a later paragraph. Code above an image does not separate it."""
    PAST_IMAGE = 1 << 7
    IN_LIST = 1 << 8
    """The paragraph is in a list or table that does not contain the image."""
    IN_NOTE = 1 << 9
    CONTAINS = 1 << 10
    """The paragraph's own element contains the image."""
    OUTSIDE_CONTAINER = 1 << 11
    """Another paragraph shares a deeper ancestor with the image."""
    SAME_ITEM = 1 << 12
    """They share a list item, a table row or a card."""
    OUTSIDE_ITEM = 1 << 13
    OPENING = 1 << 14
    """The image leads its container, and this is the container's first paragraph."""
    ONLY_SIDE = 1 << 15
    """A heading or the end of the text is on the image's other side."""
    SECTION_PATTERN = 1 << 16
    """Images and text alternate in the section, and the paragraph is on the side that pairs all of them."""
    BESIDE_FLOAT = 1 << 17
    NEAR_GALLERY = 1 << 18
    """`SECOND` or `THIRD`, for one of several adjacent images."""
    PAST_LIST = 1 << 19
    """A list or table of sentences lies between them."""
    LARGE_GALLERY = 1 << 20
    """The image is one of many adjacent images."""


@dataclass(slots=True)
class PageImage:
    """One image, which several elements and URLs may represent."""

    addresses: list[str]
    """Candidate URLs, resolved against the page's URL, in order of preference, without placeholders."""
    position: int = 0
    """The number of paragraphs before the image, excluding those of side notes directly above it."""
    alt: str | None = None
    title: str | None = None
    caption: str | None = None
    blocks: list[str] = field(default_factory=list)
    """The text blocks that region growing reaches from the image's DOM node."""
    words_before: int = 0
    """Word count of the short text (captions excluded) between the previous paragraph and the image."""
    words_after: int = 0
    heading_before: bool = False
    """Whether there is a heading between the previous paragraph and the image."""
    heading_after: bool = False
    inside: int | None = None
    """Index of the paragraph whose own element contains the image."""
    in_main_text: bool = True
    """False in menus, footers, sidebars, comments and lists of related articles."""
    links_elsewhere: bool = False
    """Whether the image links to another page, as opposed to a larger version of itself."""
    decorative: bool = False
    """Whether the markup labels the image as an advertisement, avatar, logo, icon or thumbnail."""
    cited_by: list[int] = field(default_factory=list)
    """Indexes of the paragraphs that contain a link to the image's figure."""
    neighbors: list[tuple[int, int]] | None = None
    """The indexes and `Relation` flags of nearby paragraphs. If None, the linker derives them from `position`."""


@dataclass(slots=True)
class Page:
    paragraphs: list[str] = field(default_factory=list)
    images: list[PageImage] = field(default_factory=list)
    title: str | None = None
    language: str = "en"
    """A lowercase ISO 639-1 code."""
    url: str | None = None
    canonical_url: str | None = None
    """The http(s) URL that the page declares for itself: its canonical link, `og:url` or `<base>`."""
    second_language: str | None = None
    """The other language that texts of a partly translated page may be in."""
    short_paragraphs: list[int] = field(default_factory=list)
    """Indexes of the paragraphs of 15 words or fewer, which are listed because they may explain an image."""

    def drop_short_paragraphs(self) -> "Page":
        """Return the page without `short_paragraphs`, with the paragraph indexes of its images adjusted."""
        dropped = set(self.short_paragraphs)
        if not dropped:
            return self
        new_indexes = list(accumulate((index not in dropped for index in range(len(self.paragraphs))), initial=0))
        images = [
            replace(
                image,
                position=new_indexes[image.position],
                inside=None if image.inside is None or image.inside in dropped else new_indexes[image.inside],
                cited_by=[new_indexes[index] for index in image.cited_by if index not in dropped],
                neighbors=image.neighbors
                and [(new_indexes[index], flags) for index, flags in image.neighbors if index not in dropped],
            )
            for image in self.images
        ]
        paragraphs = [text for index, text in enumerate(self.paragraphs) if index not in dropped]
        return replace(self, paragraphs=paragraphs, images=images, short_paragraphs=[])


@dataclass(slots=True)
class LoadedImage:
    markup: PageImage
    name: str
    """The `image` column: a path relative to the input, or a URL."""
    locator: str
    """The serialized locator, from which the same image file can be read again."""
    sha256: str
    width: int
    height: int
    pixels: NDArray[np.uint8] | None
    """uint8 [3, 160, 160]. None after the pixels move to a batch, or if the device decodes `encoded`."""
    encoded: bytes | None = None
    """The file's bytes, kept only if a later stage decodes them."""
    crop: NDArray[np.uint8] | None = None
    """uint8 [3, S, S]: the input of `vision.clip`, if that is set."""


@dataclass(slots=True)
class LoadedPage:
    source: str
    name: str | None
    """The `page` column; None for an image-text pair, which has no page."""
    page: Page
    images: list[LoadedImage]
    site: str = ""
    """Equal for the pages of one site. It may contain a local path, so a model stores only its hash."""
