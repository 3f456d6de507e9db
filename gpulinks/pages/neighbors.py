"""Find the text blocks around an image, and describe how the DOM relates each of them to the image."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from functools import cached_property

from gpulinks.pages.hints import ASIDE, BOILERPLATE, CAPTION, COMMENT, NOTE, SECTION, get_element_hints
from gpulinks.pages.main_text import MainText
from gpulinks.pages.outline import CODE, HEADING, MIN_PARAGRAPH_WORDS, BlockElement, ImageNode, Outline, TextRun
from gpulinks.pages.page import NEIGHBORS_PER_SIDE, Relation
from gpulinks.pages.prose import is_prose, is_sentence

Neighbors = list[tuple[int, int]]
"""Pairs of a run index and its `Relation` flags."""

_MAX_LEVELS = 10
_MAX_SCANNED_RUNS = 48
_MAX_ITEM_RUNS = 24
_MAX_ITEM_IMAGES = 4
_MAX_PATTERN_RUNS = 1.5
"""The mean number of text runs per image in a section whose images and text alternate."""
_LARGE_GALLERY_SIZE = 12
_MAX_PARAGRAPHS_PER_SIDE = 3
_MAX_ADDED_PER_SIDE = 2
_MIN_SENTENCE_WORDS, _MIN_FRAGMENT_WORDS = 3, 6
_MAX_ICON_SIDE = 48
_ITEM_TAGS = ("li", "tr", "dd")
_NESTING_TAGS = ("ul", "ol", "dl", "table")
_FLOAT = re.compile(r"float|(?:\b|align|pull|fig|img|image|\bt|_)(?:left|right)\b")
_TEXT_ALIGNMENT = re.compile(r"(?:text|margin|padding|border)-(?:align(?:-|: ?))?(?:left|right)|float: ?none")


class NeighborFinder:
    """`image_indexes` are the indexes in `outline.image_nodes` of the page's content images, in order."""

    def __init__(self, outline: Outline, main_text: MainText, image_indexes: list[int]) -> None:
        self._outline, self._runs, self._main_text = outline, outline.runs, main_text
        self._paragraphs = set(main_text.paragraphs)
        self._text_runs = [index for index, run in enumerate(outline.runs) if not run.is_caption]
        image_nodes = (outline.image_nodes[index] for index in image_indexes)
        self._image_gaps = [
            bisect_left(self._text_runs, node.runs_before) for node in image_nodes if not _is_icon(node)
        ]
        """For each image, the number of `_text_runs` before it."""
        self._block_traits: dict[BlockElement, tuple[int, bool]] = {}
        """A cache of each block's hints and whether it is a list or table."""
        self._distinct_gaps = sorted(set(self._image_gaps))

    def find_neighbors(self, image_index: int) -> Neighbors:
        """Return up to `NEIGHBORS_PER_SIDE` runs on each side of the image. Some may not be main-text paragraphs."""
        image_node = self._outline.image_nodes[image_index]
        item, gap = self._find_item(image_node), bisect_left(self._text_runs, image_node.runs_before)
        # An icon's line of text is not about the icon, so it adds no paragraph.
        added_count = 0 if _is_icon(image_node) else _MAX_ADDED_PER_SIDE
        before, after = (self._scan_side(image_index, item, gap, step, added_count) for step in (-1, 1))
        if item and before and (column := _find_text_column(self._runs[before[0][0]], item, image_index)):
            column_start = bisect_left(self._text_runs, column.first_run)
            column_runs = self._scan_side(image_index, item, column_start, 1, added_count)
            before = [(index, flags) for index, flags in column_runs if index < column.end_run] or before
        container = _find_container(image_node, [index for index, _ in before[:1] + after[:1]])
        if after and not (before and container.first_run <= before[0][0]) and after[0][0] < container.end_run:
            after[0] = after[0][0], after[0][1] & ~(Relation.PAST_HEADING | Relation.PAST_LABEL) | Relation.OPENING
        is_open = [bool(side) and not side[0][1] & Relation.PAST_HEADING for side in (before, after)]
        side_flags = [Relation.ONLY_SIDE * (is_open[0] > is_open[1]), Relation.ONLY_SIDE * (is_open[1] > is_open[0])]
        if all(is_open) and (pattern := self._find_section_pattern(gap)):
            side_flags[pattern > 0] |= Relation.SECTION_PATTERN
        side_flags[1] |= Relation.AFTER | Relation.BESIDE_FLOAT * _is_floated(image_node)
        gallery_size = bisect_right(self._image_gaps, gap) - bisect_left(self._image_gaps, gap)
        neighbors = []
        for side, shared_flags in zip((before, after), side_flags, strict=True):
            for index, side_relation in side:
                flags = side_relation | shared_flags | Relation.LARGE_GALLERY * (gallery_size >= _LARGE_GALLERY_SIZE)
                if index == image_node.containing_run:
                    flags |= Relation.CONTAINS
                if not container.first_run <= index < container.end_run:
                    flags |= Relation.OUTSIDE_CONTAINER
                if item:
                    flags |= Relation.SAME_ITEM if item.first_run <= index < item.end_run else Relation.OUTSIDE_ITEM
                if gallery_size > 1 and flags & (Relation.SECOND | Relation.THIRD):
                    flags |= Relation.NEAR_GALLERY
                neighbors.append((index, flags))
        return neighbors

    def _scan_side(self, image_index: int, item: BlockElement | None, gap: int, step: int, max_added: int) -> Neighbors:
        """Scan `_text_runs` from `gap` in the direction `step`, and record what lies between each run and the image."""
        neighbors: Neighbors = []
        between = rank = added_count = 0
        has_nested = False
        start = gap - (step < 0)
        stop = max(-1, min(len(self._text_runs), start + step * _MAX_SCANNED_RUNS))
        for position in range(start, stop, step):
            index = self._text_runs[position]
            run = self._runs[index]
            if neighbors and self._has_image_at(position + (step < 0)):
                between |= Relation.PAST_IMAGE
            in_item = item is not None and item.first_run <= index < item.end_run
            is_paragraph = index in self._paragraphs
            if run.block.style == CODE:
                between |= Relation.PAST_CODE * (step > 0)
                continue
            if not is_paragraph and run.block.style != HEADING and (rank or between & Relation.PAST_HEADING):
                continue
            nesting, hints = _inspect_ancestors(run, image_index, self._block_traits)
            if run.block.style == HEADING or (not is_paragraph and not in_item and _is_bold_line(run)):
                between |= 0 if nesting or (in_item and step > 0 and not rank) else Relation.PAST_HEADING
                continue
            if not is_paragraph:
                if added_count >= max_added or not self._may_add(index, image_index, in_item, nesting, hints):
                    between |= 0 if nesting else Relation.PAST_LABEL
                    continue
                added_count += not (nesting and has_nested)
            if nesting and has_nested:
                continue
            neighbors.append((index, between | nesting))
            if nesting:
                has_nested = True
                between |= Relation.PAST_LIST * (nesting == Relation.IN_LIST)
            elif run.word_count < MIN_PARAGRAPH_WORDS:
                between |= Relation.PAST_SHORT
            else:
                rank += 1
                between = between & ~Relation.SECOND | (Relation.SECOND if rank == 1 else Relation.THIRD)
            if rank == _MAX_PARAGRAPHS_PER_SIDE or len(neighbors) == NEIGHBORS_PER_SIDE:
                break
        return neighbors or self._find_distant_paragraph(self._outline.image_nodes[image_index], step, between)

    def _find_distant_paragraph(self, image_node: ImageNode, step: int, between: int) -> Neighbors:
        """Return the paragraph beyond a long table or list, such as an infobox."""
        paragraphs = self._main_text.paragraphs
        rank = bisect_left(paragraphs, image_node.runs_before) - (step < 0)
        return [(paragraphs[rank], between | Relation.PAST_LABEL)] if 0 <= rank < len(paragraphs) else []

    def _may_add(self, index: int, image_index: int, in_item: bool, nesting: int, hints: int) -> bool:
        """Return whether run `index`, which is not a main-text paragraph, can explain the image."""
        run, root = self._runs[index], self._main_text.content_root
        image_node = self._outline.image_nodes[image_index]
        image_flags = self._main_text.boilerplate_flags[image_node.block]
        if hints & (BOILERPLATE | CAPTION) and not image_flags & hints & COMMENT:
            return False
        if image_flags and not image_flags & COMMENT and run.word_count < MIN_PARAGRAPH_WORDS:
            return False
        is_in_root = root.first_run <= index < root.end_run
        if not (in_item or is_in_root) and root.first_image <= image_index < root.end_image:
            return False
        if is_sentence(run.text):
            return run.word_count >= _MIN_SENTENCE_WORDS - in_item and nesting != Relation.IN_NOTE and is_prose(run)
        if in_item:
            return run.word_count > 1 and is_prose(run)
        # An unpunctuated line in the image's own element is its title.
        is_free_line = is_in_root and index != image_node.containing_run
        min_word_count = _MIN_FRAGMENT_WORDS if is_free_line else MIN_PARAGRAPH_WORDS
        return run.word_count >= min_word_count and not nesting and not _is_table_cell(run) and is_prose(run)

    def _has_image_at(self, gap: int) -> bool:
        return bisect_left(self._image_gaps, gap) < bisect_right(self._image_gaps, gap)

    def _find_item(self, image_node: ImageNode) -> BlockElement | None:
        """Return the list item, table row or card that contains the image and its nearest text."""
        block, text_run_count = image_node.block, 0
        for _ in range(_MAX_LEVELS):
            if block.parent is None or block.run_count > _MAX_ITEM_RUNS:
                break
            if text_run_count and block.run_count > text_run_count and block.image_count > _MAX_ITEM_IMAGES:
                break
            if block.run_count and not text_run_count and self._has_prose(block):
                text_run_count = block.run_count
            if text_run_count and (block.node.tag in _ITEM_TAGS or self._is_card(block)):
                return block
            block = block.parent
        return None

    def _has_prose(self, block: BlockElement) -> bool:
        return any(run.word_count > 1 and is_prose(run) for run in self._outline.get_runs(block))

    def _is_card(self, block: BlockElement) -> bool:
        """Return whether `block` is one of several similar siblings that each contain images and text."""
        return (
            block.image_count <= _MAX_ITEM_IMAGES
            and not block.hints & SECTION
            and block.node.tag not in ("p", "section")
            and self._sibling_counts[_get_sibling_key(block)] > 1
        )

    @cached_property
    def _sibling_counts(self) -> Counter[tuple[object, ...]]:
        return Counter(
            _get_sibling_key(block) for block in self._outline.blocks if block.image_count and block.run_count
        )

    @cached_property
    def _section_starts(self) -> list[int]:
        """The positions in `_text_runs` of the headings."""
        return [position for position, index in enumerate(self._text_runs) if self._runs[index].block.style == HEADING]

    def _find_section_pattern(self, gap: int) -> int:
        """Return 1 if the section at `gap` repeats an image and then its text, -1 for the reverse, else 0."""
        starts, root = self._section_starts, self._main_text.content_root
        section = bisect_left(starts, gap)
        start = max(starts[section - 1] + 1 if section else 0, bisect_left(self._text_runs, root.first_run))
        end = min([*starts[section : section + 1], bisect_left(self._text_runs, root.end_run)])
        repeat_count = bisect_right(self._distinct_gaps, end) - bisect_left(self._distinct_gaps, start)
        if repeat_count < 2 or end - start > _MAX_PATTERN_RUNS * repeat_count:
            return 0
        return self._has_image_at(start) - self._has_image_at(end)


def _get_sibling_key(block: BlockElement) -> tuple[object, ...]:
    return block.parent, block.node.tag, (block.node.attrs.get("class") or "").strip().partition(" ")[0]


def _find_container(image_node: ImageNode, run_indexes: list[int]) -> BlockElement:
    """Return the innermost ancestor of the image that contains one of `run_indexes`, or the highest one searched."""
    block = image_node.block
    for _ in range(2 * _MAX_LEVELS):
        if block.parent is None or any(block.first_run <= index < block.end_run for index in run_indexes):
            break
        block = block.parent
    return block


def _find_text_column(run: TextRun, item: BlockElement, image_index: int) -> BlockElement | None:
    """Return the cell or column of `item` that contains `run` and more text. A reader starts it from the top."""
    block = run.block
    for _ in range(_MAX_LEVELS):
        if block.parent is None or block.parent.first_image <= image_index < block.parent.end_image:
            break
        block = block.parent
    is_column = block.parent is item and item.node.tag not in ("li", "dd") and block.node.tag in ("td", "div")
    return block if is_column and block.run_count > 1 and not block.image_count else None


def _inspect_ancestors(run: TextRun, image_index: int, cache: dict[BlockElement, tuple[int, bool]]) -> tuple[int, int]:
    """Return `IN_LIST`, `IN_NOTE` or 0, and the combined hints, for the ancestors of `run` without the image."""
    block, nesting, hints = run.block, 0, 0
    for _ in range(_MAX_LEVELS):
        if block.parent is None or block.first_image <= image_index < block.end_image:
            break
        if block not in cache:
            own_hints = block.hints if block.run_count else get_element_hints(block.node)
            cache[block] = own_hints, block.node.tag in _NESTING_TAGS
        own_hints, is_list = cache[block]
        hints |= own_hints
        if is_list:
            nesting = Relation.IN_LIST
        block = block.parent
    return Relation.IN_NOTE if hints & (NOTE | ASIDE) else nesting, hints


def _is_table_cell(run: TextRun) -> bool:
    return run.block.node.tag == "th" or (run.block.node.tag == "td" and run.block.run_count <= 1)


def _is_bold_line(run: TextRun) -> bool:
    """Detect a short line in bold, which many authors use as a heading."""
    child = run.block.node.first_child
    return (
        child is not None
        and child.tag in ("b", "strong")
        and run.block.run_count <= 1
        and not is_sentence(run.text)
        and child.text().strip() == run.text
    )


def _is_icon(image_node: ImageNode) -> bool:
    height = (image_node.node.attrs.get("height") or "")[:8].removesuffix("px")
    return height.isdecimal() and int(height) <= _MAX_ICON_SIDE


def _is_floated(image_node: ImageNode) -> bool:
    """Return whether the image or a wrapper is floated, in which case a reader sees it beside the following text."""
    node, block = image_node.node, image_node.block
    for _ in range(_MAX_LEVELS // 2):
        attributes = node.attributes
        names = f"{attributes.get('class')} {attributes.get('style')}".lower()
        if node.tag in ("img", "table"):
            names += f" {attributes.get('align')}".lower()
        if ("left" in names or "right" in names or "float" in names) and _FLOAT.search(_TEXT_ALIGNMENT.sub("", names)):
            return True
        if block.parent is None or block.run_count > 2 * block.image_count:
            break
        node, block = block.node, block.parent
    return False
