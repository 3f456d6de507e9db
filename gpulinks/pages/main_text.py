"""Separate a page's main text from boilerplate.

Each block is scored by its paragraph words, discounted for its links and boilerplate. The best block is the content
root. A name such as "sidebar" discounts a block and stops its words from propagating to its ancestors, but does not
exclude it. An article is therefore found under any class name, and a page without boilerplate keeps all paragraphs.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate

from gpulinks.pages.hints import (
    ARTICLE,
    ASIDE,
    BOILERPLATE,
    BYLINE,
    HIDDEN,
    IMAGE_WRAPPER,
    LIKELY_BOILERPLATE,
    MAIN,
    NOTICE,
    SECTION,
    SITE_CHROME,
)
from gpulinks.pages.outline import HEADING, MIN_PARAGRAPH_WORDS, BlockElement, Outline
from gpulinks.pages.prose import is_prose

_BlockName = tuple[str | None, str | None]

_LIKELY_BOILERPLATE_DISCOUNT = 0.3
_SITE_CHROME_DISCOUNT = 0.05
_MAX_PARAGRAPH_WORDS = 200
_MIN_FLAGGED_PARAGRAPHS = 3
"""Paragraphs that a flagged block needs to be the content root. Otherwise an empty page would return its footer."""

_MAX_NOTE_LINK_RATIO = 0.3


class MainContentDetector:
    """Finds the content root. `candidates` are the indexes of the runs that may be paragraphs."""

    def __init__(self, outline: Outline, candidates: list[int]) -> None:
        self._all_blocks = outline.blocks
        self._candidates = candidates
        self.block_flags = {block: block.hints & BOILERPLATE for block in outline.blocks}
        """Each block's boilerplate hints, with false positives cleared."""
        self.paragraph_words: dict[BlockElement, float] = {}
        """Each block's paragraph word count, excluding flagged descendants."""
        self._inherited_flags: dict[BlockElement | None, int] = {None: 0}

        runs = outline.runs
        # Other blocks contain only images or links, and score 0.
        paragraph_blocks = _collect_with_ancestors(runs[index].block for index in candidates) | {outline.blocks[-1]}
        self._blocks = [block for block in outline.blocks if block in paragraph_blocks]
        link_words = [run.word_count * run.link_density for run in runs]
        self._own_paragraph_words = dict.fromkeys(outline.blocks, 0.0)
        for index in candidates:
            self._own_paragraph_words[runs[index].block] += runs[index].word_count - link_words[index]
            link_words[index] = 0
        self._link_word_offsets = [0.0, *accumulate(link_words)]
        headlines = [i for i, run in enumerate(runs) if run.block.style == HEADING and run.block.node.tag == "h1"]
        self._headline_index = headlines[0] if len(headlines) == 1 else -1

    def find_content_root(self) -> BlockElement:
        self._clear_flags([block for block in self._all_blocks if block.hints & MAIN or block.parent is None])
        root = self._select_best_block()
        if false_positives := self._find_false_positive_names(root):
            self.block_flags.update(
                [
                    (block, 0)
                    for block, flags in self.block_flags.items()
                    if flags and _get_block_name(block) in false_positives
                ]
            )
            self._clear_flags([root])
            root = self._select_best_block()
        self._clear_flags([root])
        # Next to a long list of links, a single paragraph outscores the parent that contains all the paragraphs.
        while root.parent is not None and root.run_count == 1 and self.paragraph_words[root] < _MAX_PARAGRAPH_WORDS:
            root = root.parent
        return self._expand_to_similar_siblings(root)

    def get_candidate_range(self, block: BlockElement) -> tuple[int, int]:
        return bisect_left(self._candidates, block.first_run), bisect_left(self._candidates, block.end_run)

    def count_link_words(self, block: BlockElement) -> float:
        """Count the link words in `block` that are outside paragraphs."""
        return self._link_word_offsets[block.end_run] - self._link_word_offsets[block.first_run]

    def _clear_flags(self, blocks: list[BlockElement]) -> None:
        self.block_flags.update(dict.fromkeys(_collect_with_ancestors(blocks), 0))

    def _select_best_block(self) -> BlockElement:
        blocks, block_flags, inherited_flags = self._blocks, self.block_flags, self._inherited_flags
        self.paragraph_words = paragraph_words = dict(self._own_paragraph_words)
        boilerplate_words = dict.fromkeys(blocks, 0.0)
        for block in blocks:
            if block.parent is not None:
                boilerplate_words[block.parent] += boilerplate_words[block]
                totals = boilerplate_words if block_flags[block] else paragraph_words
                totals[block.parent] += paragraph_words[block]

        root, best_score = blocks[-1], 0.0
        for block in reversed(blocks):
            flags = inherited_flags[block.parent] | block_flags[block]
            if block.hints & ARTICLE and not block_flags[block]:
                flags &= SITE_CHROME | NOTICE
            inherited_flags[block] = flags
            if paragraph_words[block] > best_score:
                score = (
                    paragraph_words[block] ** 2
                    / (paragraph_words[block] + boilerplate_words[block] + self.count_link_words(block))
                    * self._get_discount(block, flags)
                )
                if score > best_score:
                    root, best_score = block, score
        return root

    def _get_discount(self, block: BlockElement, flags: int) -> float:
        if not flags:
            return 1
        start, end = self.get_candidate_range(block)
        if block.first_run <= self._headline_index < block.end_run and (
            end - start >= _MIN_FLAGGED_PARAGRAPHS or block.image_count
        ):
            return _LIKELY_BOILERPLATE_DISCOUNT
        if flags & NOTICE:
            return 0
        if flags & SITE_CHROME:
            return _SITE_CHROME_DISCOUNT if end - start >= _MIN_FLAGGED_PARAGRAPHS else 0
        return (
            _LIKELY_BOILERPLATE_DISCOUNT if len(self._candidates) >= _MIN_FLAGGED_PARAGRAPHS or block.image_count else 0
        )

    def _find_false_positive_names(self, root: BlockElement) -> set[_BlockName]:
        """Return the flagged names of `root` and its ancestors, and repeated names that cover far more text."""
        word_counts_by_name: defaultdict[_BlockName, list[float]] = defaultdict(list)
        for block in self._blocks:
            flags = self.block_flags[block]
            if (
                flags
                and self.paragraph_words[block]
                and not flags & (SITE_CHROME | NOTICE | HIDDEN)
                and not self._inherited_flags[block.parent]
            ):
                word_counts_by_name[_get_block_name(block)].append(self.paragraph_words[block])
        names = {
            _get_block_name(block)
            for block in _iter_ancestors(root)
            if self.block_flags[block] and not self.block_flags[block] & SITE_CHROME
        }
        return names | {
            name
            for name, word_counts in word_counts_by_name.items()
            if len(word_counts) >= _MIN_FLAGGED_PARAGRAPHS
            and sum(word_counts) * _LIKELY_BOILERPLATE_DISCOUNT > self.paragraph_words[root]
        }

    def _expand_to_similar_siblings(self, root: BlockElement) -> BlockElement:
        """Expand `root` to the other sections of a manual or posts of a blog, regardless of links between them."""
        path_children = {block.parent: block for block in _iter_ancestors(root)}
        for block in self._blocks:
            path_child = path_children.get(block.parent)
            if (
                path_child
                and block.parent
                and block is not path_child
                and not self.block_flags[block]
                and self.paragraph_words[block] > self.count_link_words(block)
            ):
                tag, name = _get_block_name(block)
                if (
                    (name or tag in ("section", "article"))
                    and (tag, name) == _get_block_name(path_child)
                    and block.parent.contains_block(root)
                ):
                    root = block.parent
        while root.parent is not None and root.hints & root.parent.hints & SECTION:
            root = root.parent
        return root


def _iter_ancestors(block: BlockElement | None) -> Iterator[BlockElement]:
    """Yield `block`, then its ancestors."""
    while block is not None:
        yield block
        block = block.parent


def _collect_with_ancestors(blocks: Iterable[BlockElement]) -> set[BlockElement]:
    collected: set[BlockElement] = set()
    block: BlockElement | None
    for block in blocks:
        while block is not None and block not in collected:
            collected.add(block)
            block = block.parent
    return collected


def _get_block_name(block: BlockElement) -> _BlockName:
    return block.node.tag, block.node.attrs.get("class") or block.node.id


@dataclass(slots=True)
class MainText:
    paragraphs: list[int]
    """Indexes in `Outline.runs`."""
    content_root: BlockElement
    boilerplate_flags: dict[BlockElement | None, int]
    """Each block's effective boilerplate hints, including those of its ancestors."""


def find_main_text(outline: Outline) -> MainText:
    runs = outline.runs
    candidates = [i for i, run in enumerate(runs) if run.word_count >= MIN_PARAGRAPH_WORDS and is_prose(run)]
    detector = MainContentDetector(outline, candidates)
    content_root = detector.find_content_root()
    inherited_flags: dict[BlockElement | None, int] = {None: 0}
    for block in reversed(outline.blocks):
        flags = detector.block_flags[block]
        if flags in (ASIDE, LIKELY_BOILERPLATE):
            flags = _revise_flags(block, content_root, detector)
        inherited_flags[block] = inherited_flags[block.parent] | flags
    start, end = detector.get_candidate_range(content_root)
    paragraphs = [index for index in candidates[start:end] if not inherited_flags[runs[index].block]]
    return MainText(paragraphs, content_root, inherited_flags)


def _revise_flags(block: BlockElement, content_root: BlockElement, detector: MainContentDetector) -> int:
    """Return the revised boilerplate flags of a block that is inside `content_root` and has few links.

    An aside in a manual's section is a note, and is main text. Between other paragraphs, only the images are main
    content.
    """
    flags = detector.block_flags[block]
    if (
        block.parent is None
        or not content_root.contains_block(block)
        or detector.count_link_words(block) > _MAX_NOTE_LINK_RATIO * detector.paragraph_words[block]
    ):
        return flags
    if flags == ASIDE and (block.parent.hints | content_root.hints) & SECTION:
        return 0
    start, end = detector.get_candidate_range(content_root)
    block_start, block_end = detector.get_candidate_range(block)
    is_between_paragraphs = start < block_start and block_end < end
    return BYLINE if is_between_paragraphs or (flags == LIKELY_BOILERPLATE and block.hints & IMAGE_WRAPPER) else flags
