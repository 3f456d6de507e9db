"""Compute each image's position and context in the page's text, and the paragraphs that link to its figure."""

import re
from bisect import bisect_left
from itertools import accumulate
from typing import NamedTuple
from urllib.parse import unquote

from selectolax.lexbor import LexborNode

from gpulinks.pages.hints import ASIDE, BOILERPLATE, BYLINE, COMMENT, DECORATIVE, HIDDEN, NOTE, NOTICE, THUMBNAIL
from gpulinks.pages.image_elements import ImageElement
from gpulinks.pages.image_urls import IMAGE_FILE, UrlResolver
from gpulinks.pages.main_text import MainText
from gpulinks.pages.neighbors import NeighborFinder
from gpulinks.pages.outline import HEADING, MIN_PARAGRAPH_WORDS, BlockElement, ImageNode, Outline, TextRun
from gpulinks.pages.page import PageImage
from gpulinks.pages.prose import is_prose, is_sentence

MAX_SHARED_TEXT_LENGTH = 4_000
"""Characters per caption or text block. Many images can share one text, which is later analyzed once per image."""
_MAX_FILE_NAME_LENGTH = 255
_MAX_NOTES = 3
_MAX_NOTE_LEVELS = 6
_MAX_NOTE_RUNS = 24

# Each pattern starts with one literal character, which `re` finds several times faster than an alternation.
_IMAGE_PAGE_URL = re.compile(r"/(?:\??attachment|wiki/[^/:]+:|(?:www\.)?flickr\.com/photos/|s\d{3,4}(?:-h)?/)")
_HOME_URL = re.compile(r"(?:https?://[^/]++/?|(?:\.{0,2}/)*+)(?:index\.\w+)?")
_DECORATIVE_URL = re.compile(r"/(?:avatars?|ads?|adverts?|emojis?|smilies|pixel)/")
_DECORATIVE_ALT = re.compile(r"advert(?:isement)?\b|sponsored\b|avatar\b|.{0,40}\b(?:avatar|profile picture)$", re.I)

_MAX_PANELS = 12
_MAX_FIGURE_LEVELS = 6
_MAX_CITATIONS_PER_ANCHOR = 32
"""Many images can share an anchor name, and each of them would list every link to it."""


class _ImageRole(NamedTuple):
    in_main_text: bool
    links_elsewhere: bool
    decorative: bool


class ImageContextExtractor:
    """`captions` has an entry for each of `outline.image_nodes`."""

    def __init__(
        self,
        outline: Outline,
        main_text: MainText,
        resolver: UrlResolver,
        elements: list[ImageElement],
        captions: list[list[TextRun]],
    ) -> None:
        self._runs = runs = outline.runs
        self._main_text, self._resolver, self._captions = main_text, resolver, captions
        self._link_targets: dict[int, str | None] = {}
        """The other page that each link leads to, by node id. Many images can share one link."""
        self._home_links: set[int] = set()
        self._roles = {element.index: self._classify_image(element) for element in elements}
        content_images = [index for index, role in self._roles.items() if role.in_main_text and not role.decorative]
        finder = NeighborFinder(outline, main_text, content_images) if content_images else None
        self._neighbors = {index: finder.find_neighbors(index) for index in content_images} if finder else {}
        neighbor_runs = (index for neighbors in self._neighbors.values() for index, _ in neighbors)
        self.paragraphs = sorted({*main_text.paragraphs, *neighbor_runs})
        """The run indexes of the main text, and of the other blocks that may explain an image."""
        self._citations = CitationIndex(outline, self.paragraphs, resolver)
        self._word_offsets = [0, *accumulate([0 if run.is_caption else run.word_count for run in runs])]
        self._headings = [index for index, run in enumerate(runs) if run.block.style == HEADING and not run.is_caption]
        self._has_notes = any(
            block.hints & (NOTE | ASIDE) and block.run_count <= _MAX_NOTE_RUNS for block in outline.blocks
        )

    def build_page_image(self, element: ImageElement) -> PageImage:
        image_node, paragraphs, caption = element.image_node, self.paragraphs, self._captions[element.index]
        run_index = image_node.runs_before
        index_above_notes = (
            self._skip_preceding_notes(element) if self._has_notes and image_node.containing_run is None else run_index
        )
        position, next_paragraph = bisect_left(paragraphs, index_above_notes), bisect_left(paragraphs, run_index)
        start = paragraphs[position - 1] + 1 if position else min(run_index, self._main_text.content_root.first_run)
        end = (
            paragraphs[next_paragraph]
            if next_paragraph < len(paragraphs)
            else max(run_index, self._main_text.content_root.end_run)
        )
        role, neighbors = self._roles[element.index], self._neighbors.get(element.index)
        blocks = [run.text[:MAX_SHARED_TEXT_LENGTH] for run in caption or self._grow_region(image_node)]
        return PageImage(
            addresses=element.urls,
            position=position,
            alt=element.alt,
            title=element.title,
            caption=" ".join(blocks)[:MAX_SHARED_TEXT_LENGTH] if caption else None,
            blocks=blocks,
            words_before=self._word_offsets[index_above_notes] - self._word_offsets[start],
            words_after=self._word_offsets[end] - self._word_offsets[run_index],
            heading_before=self._has_heading(start, index_above_notes),
            heading_after=self._has_heading(run_index, end),
            inside=self._find_containing_paragraph(image_node),
            in_main_text=role.in_main_text,
            links_elsewhere=role.links_elsewhere,
            decorative=role.decorative,
            cited_by=self._citations.find_citing_paragraphs(image_node),
            neighbors=neighbors and [(bisect_left(paragraphs, index), flags) for index, flags in neighbors],
        )

    def _classify_image(self, element: ImageElement) -> _ImageRole:
        links_elsewhere = self._links_to_other_page(element, self._captions[element.index])
        in_main_text = self._is_in_main_text(element, links_elsewhere)
        decorative = _is_decorative(element, links_elsewhere) or (links_elsewhere and self._is_site_banner(element))
        return _ImageRole(in_main_text, links_elsewhere, decorative)

    def _is_site_banner(self, element: ImageElement) -> bool:
        """Return whether the image is above the text and links to a home page."""
        link, paragraphs = element.image_node.link, self._main_text.paragraphs
        if link is None or not paragraphs or element.image_node.runs_before > paragraphs[0]:
            return False
        return link.mem_id in self._home_links

    def _has_heading(self, start: int, end: int) -> bool:
        return bisect_left(self._headings, start) < bisect_left(self._headings, end)

    def _skip_preceding_notes(self, element: ImageElement) -> int:
        """Count the runs before the image, excluding side notes directly above it, which interrupt the related text."""
        run_index, paragraphs = element.image_node.runs_before, self.paragraphs
        for _ in range(_MAX_NOTES):
            if not paragraphs or run_index <= paragraphs[0]:
                break
            note = None
            for previous_index in range(run_index - 1, max(0, run_index - _MAX_NOTE_RUNS) - 1, -1):
                if not self._runs[previous_index].is_caption:
                    note = _find_enclosing_note(self._runs[previous_index], element.index)
                    break
            if note is None or note.first_run <= paragraphs[0]:
                break
            run_index = note.first_run
        return run_index

    def _grow_region(self, image_node: ImageNode) -> list[TextRun]:
        """Ascend from the image's node to the first block with text, and return the nearest run in each direction."""
        if image_node.containing_run is not None:
            return [self._runs[image_node.containing_run]]
        block, run_index = image_node.block, image_node.runs_before
        while not block.run_count and block.parent is not None:
            block = block.parent
        adjacent_runs = self._runs[max(run_index - 1, block.first_run) : min(run_index + 1, block.end_run)]
        return [run for run in adjacent_runs if not run.is_caption]

    def _find_containing_paragraph(self, image_node: ImageNode) -> int | None:
        if image_node.containing_run is None:
            return None
        paragraphs = self.paragraphs
        index = bisect_left(paragraphs, image_node.containing_run)
        return index if index < len(paragraphs) and paragraphs[index] == image_node.containing_run else None

    def _is_in_main_text(self, element: ImageElement, links_elsewhere: bool) -> bool:
        flags, content_root = self._main_text.boilerplate_flags[element.image_node.block], self._main_text.content_root
        if flags & ~BYLINE:
            is_in_post = flags & COMMENT and not flags & (HIDDEN | NOTICE | BYLINE) and not links_elsewhere
            return bool(is_in_post) and self._follows_own_text(element.image_node)
        # A lead image or a gallery may be outside the content root, under any name. A linked image there is a teaser.
        is_ambiguous = (
            flags
            or element.hints & BOILERPLATE
            or not content_root.first_image <= element.index < content_root.end_image
        )
        return not (is_ambiguous and links_elsewhere)

    def _follows_own_text(self, image_node: ImageNode) -> bool:
        """Return whether the image's nearest text is a sentence above it. An avatar comes before a post's text."""
        runs = self._grow_region(image_node)[:1]
        return (
            image_node.runs_before > 0
            and runs == [self._runs[image_node.runs_before - 1]]
            and (runs[0].word_count >= MIN_PARAGRAPH_WORDS or is_sentence(runs[0].text.removesuffix(":")))
            and is_prose(runs[0])
        )

    def _links_to_other_page(self, element: ImageElement, caption: list[TextRun]) -> bool:
        link = element.image_node.link
        if (
            link is None
            and caption
            and caption[0].links
            and caption[0].link_density > 0.9
            and _is_thumbnail_file(element)
        ):
            link = caption[0].links[0]
        if link is None:
            return False
        if link.mem_id not in self._link_targets:
            href = link.attrs.get("href")
            is_page_link = href and not IMAGE_FILE.search(href) and not _IMAGE_PAGE_URL.search(href)
            targets = self._resolver.resolve(href) if href and is_page_link else []
            if href and _HOME_URL.fullmatch(href):
                self._home_links.add(link.mem_id)
            self._link_targets[link.mem_id] = targets[0] if targets and targets[0] != self._resolver.url else None
        target = self._link_targets[link.mem_id]
        return target is not None and target not in element.urls


def _find_enclosing_note(run: TextRun, image_index: int) -> BlockElement | None:
    """Return the outermost note block that contains `run` but not image `image_index`."""
    note, block = None, run.block
    for _ in range(_MAX_NOTE_LEVELS):
        if (
            block.parent is None
            or block.first_image <= image_index < block.end_image
            or block.run_count > _MAX_NOTE_RUNS
        ):
            break
        if block.hints & (NOTE | ASIDE):
            note = block
        block = block.parent
    return note


def _is_thumbnail_file(element: ImageElement) -> bool:
    return "thumb" in element.urls[0][-_MAX_FILE_NAME_LENGTH:].rpartition("/")[2]


def _is_decorative(element: ImageElement, links_elsewhere: bool) -> bool:
    hints, block = element.hints, element.image_node.block
    if element.is_background and element.image_node.node.mem_id == block.node.mem_id and block.run_count > 2:
        return True
    for _ in range(3):
        if block.parent is None or block.run_count > 3:
            break
        hints |= block.hints
        block = block.parent
    return bool(
        hints & DECORATIVE
        or (links_elsewhere and (hints & THUMBNAIL or _is_thumbnail_file(element)))
        or _DECORATIVE_URL.search(element.urls[0], 0, 300)
        or "doubleclick.net/" in element.urls[0][:50]
        or (element.alt and _DECORATIVE_ALT.match(element.alt))
    )


class CitationIndex:
    def __init__(self, outline: Outline, paragraphs: list[int], resolver: UrlResolver) -> None:
        self._paragraphs = paragraphs
        self._paragraphs_by_anchor: dict[str, list[int]] = {}
        for paragraph_index, run_index in enumerate(paragraphs):
            for link in outline.runs[run_index].links or ():
                page_url, _, name = (link.attrs.get("href") or "").partition("#")
                if name and (not page_url or resolver.url in resolver.resolve(page_url)):
                    self._paragraphs_by_anchor.setdefault(unquote(name), []).append(paragraph_index)

    def find_citing_paragraphs(self, image_node: ImageNode) -> list[int]:
        """Return the paragraphs that link to the image, to part of its figure, or to an empty anchor before it."""
        if not self._paragraphs_by_anchor:
            return []
        figure, block = image_node.node, image_node.block
        for _ in range(_MAX_FIGURE_LEVELS):
            if block.parent is None or block.image_count > _MAX_PANELS or self._contains_paragraph(block):
                break
            figure, block = block.node, block.parent
        targets = [figure, *figure.css("[id],a[name]"), *_find_preceding_anchor(figure)]
        names = {target.attrs.get(key) for target in targets for key in ("id", "name")}
        return sorted(
            {
                paragraph_index
                for name in names
                if name
                for paragraph_index in self._paragraphs_by_anchor.get(name, [])[:_MAX_CITATIONS_PER_ANCHOR]
            }
        )

    def _contains_paragraph(self, block: BlockElement) -> bool:
        return bisect_left(self._paragraphs, block.first_run) < bisect_left(self._paragraphs, block.end_run)


def _find_preceding_anchor(figure: LexborNode) -> list[LexborNode]:
    node = figure.prev
    if node is not None and node.is_empty_text_node:
        node = node.prev
    return [node] if node is not None and node.tag in ("a", "span") and node.first_child is None else []
