"""Compose the tree that a browser renders: attach shadow roots, inline `srcdoc` frames and insert streamed content."""

import re
from collections import defaultdict
from contextlib import suppress

from selectolax.lexbor import LexborHTMLParser, LexborNode, SelectolaxError

from gpulinks.pages.limits import MAX_FRAME_DEPTH, check_markup, make_limit_error

_FRAME_ATTRIBUTES = ("id", "class", "style", "hidden")
_HOST_TAG = re.compile(r"article|aside|blockquote|body|div|footer|h[1-6]|header|main|nav|p|section|span|[^-]++-.*")
_PLACEHOLDER_ID = re.compile(r"(.*)[BP]:([0-9a-f]+)")
# React's instructions: `$RC` and `$RR` take (placeholder, segment), and `$RS` takes (segment, placeholder).
_STREAM_INSTRUCTION = re.compile(r"""\$R([CRS])\(["']([^"']{1,100})["'], ?["']([^"']{1,100})["']""")


def compose_tree(tree: LexborHTMLParser) -> None:
    """Modify `tree` in place. Raise `UnusableError` if its frames exceed a limit."""
    for frame_depth in range(MAX_FRAME_DEPTH + 1):
        if templates := tree.tags("template"):
            _insert_streamed_segments(tree, templates)
            _attach_shadow_roots(templates)
        frames = [frame for frame in tree.tags("iframe") if "srcdoc" in frame.attrs]
        if not frames:
            return
        if frame_depth == MAX_FRAME_DEPTH:
            raise make_limit_error("levels of nested frames", MAX_FRAME_DEPTH)
        _inline_frames(tree, frames)


def _inline_frames(tree: LexborHTMLParser, frames: list[LexborNode]) -> None:
    documents = [frame.attrs.get("srcdoc") or "" for frame in frames]
    # Character references hide a frame's tags from the check of the page.
    check_markup("".join(documents).encode())
    for frame, document in zip(frames, documents, strict=True):
        if len(frames) > 1:
            check_markup(document.encode())
        container = tree.create_node("div")
        for name in _FRAME_ATTRIBUTES:
            if name in frame.attrs:
                container.attrs[name] = frame.attrs.get(name) or ""
        container.inner_html = document
        for base in container.css("base"):
            base.decompose()
        frame.insert_before(container, move=True)
        frame.decompose()


def _attach_shadow_roots(templates: list[LexborNode]) -> None:
    """Replace each host's children by its declarative shadow root, and move them into the root's slots."""
    pending, host_ids = templates[::-1], set()
    while pending:
        template = pending.pop()
        mode, host = template.attrs.get("shadowrootmode") or template.attrs.get("shadowroot") or "", template.parent
        if mode.lower() not in ("open", "closed") or host is None or host.mem_id in host_ids:
            continue
        # A `<template>` inside SVG or MathML has no fragment.
        roots = [] if template.first_child else template.template_fragments()
        if not roots or not _HOST_TAG.fullmatch(host.tag or ""):
            continue
        host_ids.add(host.mem_id)
        root = roots[0]
        pending += root.css("template")[::-1]
        children_by_slot: defaultdict[str, list[LexborNode]] = defaultdict(list)
        for child in _list_children(host):
            if child.mem_id != template.mem_id:
                children_by_slot[(child.is_element_node and child.attrs.get("slot")) or ""].append(child)
        for slot in root.css("slot"):
            if children := children_by_slot.pop(slot.attrs.get("name") or "", None):
                for fallback in _list_children(slot):
                    fallback.decompose(recursive=False)
                for child in children:
                    slot.insert_child(child, move=True)
        for children in children_by_slot.values():
            for child in children:
                child.decompose(recursive=False)
        for child in _list_children(root):
            template.insert_before(child, move=True)
        template.decompose(recursive=False)


def _insert_streamed_segments(tree: LexborHTMLParser, templates: list[LexborNode]) -> None:
    """Move each hidden segment of React's streamed HTML to its placeholder, as the page's inline scripts would."""
    placeholders = [(node, match) for node in templates if (match := _PLACEHOLDER_ID.fullmatch(node.id or ""))]
    if not placeholders:
        return
    segments = {node.id: node for node in tree.css('[id*="S:"]')}
    segment_ids = dict(
        (second, first) if instruction == "S" else (first, second)
        for script in tree.tags("script")
        for instruction, first, second in _STREAM_INSTRUCTION.findall(script.text())
    )
    for placeholder, match in placeholders:
        segment_id = segment_ids.get(match[0]) if segment_ids else f"{match[1]}S:{match[2]}"
        if placeholder.parent is not None and (segment := segments.pop(segment_id, None)):
            _remove_fallback(placeholder)
            with suppress(SelectolaxError):  # The segment contains its own placeholder.
                for child in _list_children(segment):
                    placeholder.insert_after(child, move=True)
                    placeholder = child


def _remove_fallback(placeholder: LexborNode) -> None:
    """Remove the loading indicator between `<!--$?-->`, which precedes `placeholder`, and the matching `<!--/$-->`."""
    if placeholder.prev is None or placeholder.prev.comment_content != "$?":
        return
    depth = 1
    while (node := placeholder.next) is not None:
        comment = node.comment_content or ""
        depth += comment.startswith("$") - (comment == "/$")
        node.decompose(recursive=False)
        if not depth:
            break


def _list_children(parent: LexborNode) -> list[LexborNode]:
    return list(parent.iter(include_text=True))
