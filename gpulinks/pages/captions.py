"""Find each image's caption, and flag caption runs so that they are excluded from the paragraphs."""

import re
from itertools import groupby

from gpulinks.pages.hints import CAPTION, FIGURE, IMAGE_WRAPPER, get_element_hints
from gpulinks.pages.outline import MIN_PARAGRAPH_WORDS, PROSE, BlockElement, ImageNode, Outline, TextRun, clean_text
from gpulinks.pages.prose import is_sentence

# A block that exceeds these limits is not a caption or figure, regardless of its class.
_MAX_RUNS = 24
_MAX_LONG_RUNS = 2
_MAX_UNHINTED_RUNS = 5
_MAX_LEVELS = 8
_CAPTION_LABEL = re.compile(
    r"(?:fig(?:ure|ura|uur)?|abb(?:ildung)?|photo|foto|image|plate|рис(?:унок)?|図|图|圖|그림)"
    r"\.? ?\d+(?:[.\-–]\d+)*+[a-z]?(?: ?[.:：—–]| -)|(?:photo|foto|image|caption|credit)(?: credit)?:",
    re.IGNORECASE,
)


def find_captions(outline: Outline) -> list[list[TextRun]]:
    """Return each image node's caption. Set `is_caption` on those runs and on the captions of videos and tables."""
    for block in outline.blocks:
        if (
            block.hints & (CAPTION | (FIGURE if block.image_count else 0))
            and block.parent
            and _is_caption_sized(block, outline)
        ):
            for run in outline.get_runs(block):
                run.is_caption = True
    captions = [
        (_find_wrapper_caption(outline, image_index) or _find_adjacent_caption(outline, image_index))
        if _has_text_nearby(image_node, outline)
        else []
        for image_index, image_node in enumerate(outline.image_nodes)
    ]
    _assign_caption_lists(outline, captions)
    for image_node, caption in zip(outline.image_nodes, captions, strict=True):
        for run in caption:
            run.is_caption = run.is_caption or not _is_item_text(run, image_node)
    return captions


def _assign_caption_lists(outline: Outline, captions: list[list[TextRun]]) -> None:
    """Pair a list of captions, in order, with as many adjacent images directly above it, as in a carousel."""
    image_nodes = outline.image_nodes
    for run_index, group in groupby(range(len(image_nodes)), lambda index: image_nodes[index].runs_before):
        indexes = list(group)
        runs = outline.runs[run_index : run_index + len(indexes)]
        parent = _find_caption_list(runs, outline, run_index) if len(runs) == len(indexes) > 1 else None
        if parent and (parent.node.tag == "tr" or (parent.hints or get_element_hints(parent.node)) & CAPTION):
            for index, run in zip(indexes, runs, strict=True):
                captions[index] = [run]


def _find_caption_list(runs: list[TextRun], outline: Outline, first_run: int) -> BlockElement | None:
    """Return the block without images that contains exactly `runs`, each in its own child."""
    parent = _find_block_starting_before(runs[-1], first_run + 1)
    following = outline.runs[first_run + len(runs) : first_run + len(runs) + 1]
    if (
        parent.first_run != first_run
        or parent.image_count
        or parent is runs[0].block
        or any(_find_block_starting_before(run, first_run + 1) is not parent for run in runs[1:])
        or any(_find_block_starting_before(run, first_run + 1) is parent for run in following)
    ):
        return None
    return parent


def _find_block_starting_before(run: TextRun, run_index: int) -> BlockElement:
    block = run.block
    for _ in range(_MAX_LEVELS):
        if block.first_run < run_index or block.parent is None:
            break
        block = block.parent
    return block


def _is_item_text(run: TextRun, image_node: ImageNode) -> bool:
    """Return whether an unmarked caption is also the text of a step, row or card, and so may be the image's link."""
    block, wrapper = run.block, image_node.block
    for _ in range(_MAX_LEVELS):
        if wrapper.parent is None or wrapper.run_count:
            break
        wrapper = wrapper.parent
    if _has_caption_hint(run, None) or _CAPTION_LABEL.match(run.text) or _is_styled_as_caption(run):
        return False
    if wrapper.node.tag == "tr":
        return True
    if block is wrapper and wrapper.node.tag not in ("li", "dd"):
        return False
    return is_sentence(run.text) and not wrapper.hints & (IMAGE_WRAPPER | FIGURE)


def _has_text_nearby(image_node: ImageNode, outline: Outline) -> bool:
    """Fast check: most images are surrounded by links and headings, and need no caption search."""
    for run in outline.runs[max(0, image_node.runs_before - 1) : image_node.runs_before + 2]:
        if run.is_caption or (run.block.style == PROSE and (run.link_density < 0.5 or run.block.node.tag == "span")):
            return True
    return False


def _is_caption_sized(block: BlockElement, outline: Outline) -> bool:
    if block.run_count > _MAX_RUNS:
        return False
    long_runs = [run for run in outline.get_runs(block) if run.word_count >= MIN_PARAGRAPH_WORDS]
    if (
        block.node.tag == "figure"
        and len(long_runs) > 1
        and any(child.tag == "figcaption" for child in block.node.iter())
    ):
        # Several paragraphs beside a `<figcaption>` mean that the figure lacks its end tag.
        return sum(run.block.parent is block and run.block.node.tag == "p" for run in long_runs) < 2
    return len(long_runs) <= max(_MAX_LONG_RUNS, block.image_count) or block.node.tag in ("figcaption", "figure")


def _find_wrapper_caption(outline: Outline, image_index: int) -> list[TextRun]:
    """Return the runs of the image's small ancestor blocks: its own caption, and that of an enclosing figure."""
    caption: list[TextRun] = []
    block, inner_block, has_wrapper_hint = outline.image_nodes[image_index].block, None, False
    for _ in range(_MAX_LEVELS):
        if block.parent is None or block.run_count > _MAX_RUNS:
            break
        has_wrapper_hint = has_wrapper_hint or bool(block.hints & IMAGE_WRAPPER)
        if block.run_count > (inner_block.run_count if inner_block else 0):
            if block.hints & (FIGURE | CAPTION) and _is_caption_sized(block, outline):
                added_runs = _get_added_runs(outline, block, inner_block, image_index)
                is_prefix = bool(added_runs) and added_runs[0] is outline.runs[block.first_run]
                added_runs = [run for run in added_runs if _has_caption_hint(run, block)] or added_runs
                caption = added_runs + caption if is_prefix else caption + added_runs
            elif not caption and block.run_count <= _MAX_UNHINTED_RUNS and _are_images_adjacent(block, outline):
                added_runs = _get_added_runs(outline, block, inner_block, image_index)
                if any(run.word_count >= MIN_PARAGRAPH_WORDS and not run.is_caption for run in added_runs):
                    break
                caption = [run for run in added_runs if _has_caption_hint(run, block)]
                is_text_below = (
                    block.image_count == 1 and outline.image_nodes[image_index].runs_before == block.first_run
                )
                if not caption and block.run_count <= (2 if has_wrapper_hint else 1 if is_text_below else 0):
                    caption = [run for run in added_runs if run.block.style == PROSE and run.link_density < 0.5]
        block, inner_block = block.parent, block
    return caption


def _get_added_runs(
    outline: Outline, block: BlockElement, inner_block: BlockElement | None, image_index: int
) -> list[TextRun]:
    """Return the runs of `block` that are outside `inner_block`, excluding the text of other images."""
    runs = outline.get_runs(block)
    if inner_block is not None:
        del runs[inner_block.first_run - block.first_run : inner_block.end_run - block.first_run]
    if block.image_count == 1 and block.hints & FIGURE:
        return runs
    return [run for run in runs if not _describes_other_image(run, block, image_index)]


def _are_images_adjacent(block: BlockElement, outline: Outline) -> bool:
    return outline.image_nodes[block.first_image].runs_before == outline.image_nodes[block.end_image - 1].runs_before


def _find_adjacent_caption(outline: Outline, image_index: int) -> list[TextRun]:
    """Return the run directly below the image if it has a caption hint, a label or caption styling."""
    image_nodes, runs = outline.image_nodes, outline.runs
    image_node = image_nodes[image_index]
    run_index = image_node.runs_before
    if run_index == len(runs) or image_node.containing_run not in (None, run_index):
        return []
    run = runs[run_index]
    if run.block.style != PROSE or _describes_other_image(run, None, image_index):
        return []
    if (
        image_index + 1 < len(image_nodes)
        and image_nodes[image_index + 1].runs_before == run_index
        and image_nodes[image_index + 1].block is not image_node.block
    ):
        return []
    if _has_caption_hint(run, None) or _CAPTION_LABEL.match(run.text):
        return [run]
    return (
        [run] if run.word_count < MIN_PARAGRAPH_WORDS and run.link_density < 0.5 and _is_styled_as_caption(run) else []
    )


def _has_caption_hint(run: TextRun, wrapper: BlockElement | None) -> bool:
    block = run.block
    for _ in range(_MAX_LEVELS):
        if block is wrapper or block.parent is None or block.run_count > _MAX_RUNS or block.image_count > 1:
            break
        if (block.hints if block.run_count else get_element_hints(block.node)) & CAPTION:
            return run.is_caption or run.word_count < MIN_PARAGRAPH_WORDS
        block = block.parent
    return False


def _describes_other_image(run: TextRun, wrapper: BlockElement | None, image_index: int) -> bool:
    """Return whether `run` is in a figure, or a block with an image, that does not contain image `image_index`."""
    block = run.block
    for _ in range(_MAX_LEVELS):
        if block is wrapper or block.parent is None or block.first_image <= image_index < block.end_image:
            break
        if block.image_count or block.node.tag == "figure" or (wrapper is None and block.node.tag == "table"):
            return block.node.tag != "figcaption"
        block = block.parent
    return False


def _is_styled_as_caption(run: TextRun) -> bool:
    """Detect a line in italics or small print, which is how Markdown authors write captions."""
    if run.block.run_count > 1 or run.block.image_count > _MAX_RUNS:
        return False
    return any(
        child.tag in ("em", "i", "small") and clean_text(child.text()) == run.text for child in run.block.node.iter()
    )
