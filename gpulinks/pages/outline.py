"""The output of the DOM traversal: text runs and image nodes in document order, in a tree of block elements."""

import re
from dataclasses import dataclass, field

from selectolax.lexbor import LexborNode

from gpulinks.pages.hints import get_element_hints

PROSE, HEADING, CODE = range(3)

MIN_PARAGRAPH_WORDS = 16

HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
KANA = "\u3040-\u30ff\uff66-\uff9f"
_OTHER_UNSPACED = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Tibetan, Burmese, Khmer
_UNSPACED = re.compile(f"[{HAN}{KANA}{_OTHER_UNSPACED}]+")
_LETTERS_PER_WORD = [
    (re.compile(f"[{script}]+"), length) for script, length in [(HAN, 1.6), (KANA, 2.2), (_OTHER_UNSPACED, 4.5)]
]
_WORD = re.compile(r"\w+")
# Control characters, soft hyphens, zero-width spaces and direction marks. Joiners are kept, because Persian and Indic
# spelling needs them.
_INVISIBLE = re.compile("[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\xad\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff]")


@dataclass(slots=True, eq=False)
class BlockElement:
    """A block-level element, which contains `runs[first_run:end_run]` and `image_nodes[first_image:end_image]`."""

    node: LexborNode
    parent: "BlockElement | None"
    style: int
    first_run: int
    first_image: int
    end_run: int = 0
    end_image: int = 0
    run_count: int = 0
    image_count: int = 0
    hints: int = 0
    """`close` sets the last five fields, only for `Outline.blocks`: other blocks have no paragraph and no image."""

    def close(self, end_run: int, end_image: int) -> None:
        self.end_run, self.end_image = end_run, end_image
        self.run_count, self.image_count = end_run - self.first_run, end_image - self.first_image
        self.hints = get_element_hints(self.node)

    def contains_block(self, other: "BlockElement") -> bool:
        return (
            self.first_run <= other.first_run <= other.end_run <= self.end_run
            and self.first_image <= other.first_image <= other.end_image <= self.end_image
        )


@dataclass(slots=True, eq=False)
class TextRun:
    """A span of text with no block boundary or blank line in it."""

    text: str
    word_count: int
    link_density: float
    """The fraction of the characters that are inside links."""
    links: list[LexborNode] | None
    block: BlockElement
    is_caption: bool = False


@dataclass(slots=True, eq=False)
class ImageNode:
    """An element that displays an image."""

    node: LexborNode
    block: BlockElement
    link: LexborNode | None
    runs_before: int
    """The number of preceding runs, including the containing run if part of its text precedes the image."""
    containing_run: int | None = None
    """Index of the run that contains the image."""


@dataclass(slots=True)
class Outline:
    runs: list[TextRun] = field(default_factory=list)
    image_nodes: list[ImageNode] = field(default_factory=list)
    blocks: list[BlockElement] = field(default_factory=list)
    """The blocks that contain an image or a run of paragraph length, children before parents."""
    base: LexborNode | None = None
    """A `<base>` element inside the body."""

    def get_runs(self, block: BlockElement) -> list[TextRun]:
        return self.runs[block.first_run : block.end_run]


def clean_text(raw: str) -> str:
    """Return `raw` with whitespace collapsed and invisible characters removed."""
    text = raw.strip().replace("\n", " ")
    if "  " not in text and text.isprintable():
        return text
    text = " ".join(text.split())
    return text if text.isprintable() else " ".join(_INVISIBLE.sub("", text).split())


def count_words(text: str) -> int:
    """Count the words in the output of `clean_text`; for unspaced scripts, estimate from the mean word length."""
    spaced_count = text.count(" ") + 1 if text else 0
    is_space_delimited = text.isascii() or (spaced_count >= MIN_PARAGRAPH_WORDS and len(text) < 9 * spaced_count)
    if is_space_delimited or not _UNSPACED.search(text):
        return spaced_count
    unspaced_count = sum(sum(map(len, script.findall(text))) / length for script, length in _LETTERS_PER_WORD)
    return max(1, round(unspaced_count)) + len(_WORD.findall(_UNSPACED.sub(" ", text)))
