"""The single DOM traversal. It is a major cost of a run, so it is one flat loop over local variables."""

from selectolax.lexbor import LexborHTMLParser, LexborNode

from gpulinks.pages.hints import (
    CAPTION,
    HIDDEN,
    NOTICE,
    OFFSCREEN,
    SITE_CHROME,
    get_element_hints,
    preserves_line_breaks,
)
from gpulinks.pages.image_search import find_image_nodes
from gpulinks.pages.limits import MAX_DEPTH, make_depth_error
from gpulinks.pages.outline import (
    CODE,
    HEADING,
    MIN_PARAGRAPH_WORDS,
    PROSE,
    BlockElement,
    ImageNode,
    Outline,
    TextRun,
    clean_text,
    count_words,
)

_BLOCK, _LINK, _INLINE, _SPAN, _BREAK, _NO_TEXT, _NOSCRIPT, _LIST, _PRE = range(9)
_MAX_LOOKAHEAD_DEPTH = 40
"""The cost of looking ahead through subtrees is quadratic in the depth, so lookahead stops at this depth."""
_MAX_NOSCRIPT_NOTICE_LENGTH = 300
_MAX_LINE_NODES = 12
_SENTENCE_ENDS = tuple('.!?…。！？"”»')
_MAX_MENU_ENTRY_LENGTH = 60
_MAX_MENU_WORDS = 3
"""The mean word count per entry."""
_NON_TOKEN_SELECTOR = ":not(pre,code,span,a,b,i,em,strong),[hidden]"
_PERMALINK_SIGNS = frozenset("¶#🔗")


def _index_by_tag_id(names: dict[int, str]) -> dict[int, int]:
    parser = LexborHTMLParser("")
    return {parser.create_node(name).tag_id: value for value, tags in names.items() for name in tags.split()}


_NODE_TYPES = _index_by_tag_id(
    {
        _BLOCK: "address article aside blockquote caption center dd details dialog dir div dl dt fieldset figcaption "
        "figure form h1 h2 h3 h4 h5 h6 header hgroup hr legend li main menu ol p section summary table "
        "tbody td tfoot th thead tr",
        _LIST: "footer nav ul",
        _PRE: "pre",
        _LINK: "a",
        _INLINE: "abbr b code em font i img mark picture s strong sub sup time tt u wbr",
        _BREAK: "br",
        _NO_TEXT: "annotation-xml audio button canvas datalist iframe input link meta noembed noframes object rp rt "
        "script select source style svg template textarea title video",
        _NOSCRIPT: "noscript",
    }
)
_STYLES = _index_by_tag_id({HEADING: "h1 h2 h3 h4 h5 h6 dt", CODE: "pre"})
_TEXT, _COMMENT = (node.tag_id for node in LexborHTMLParser("<p>a<!---->").css("p")[0].iter(include_text=True))
_NODE_TYPES[_COMMENT] = _NO_TEXT


def build_outline(body: LexborNode) -> Outline:
    outline = Outline()
    runs, image_nodes, blocks = outline.runs, outline.image_nodes, outline.blocks
    is_image_by_id, outline.base = find_image_nodes(body)
    block = root = BlockElement(body, None, PROSE, 0, 0)
    stack: list[tuple[LexborNode, int, LexborNode | None, bool]] = []
    parts: list[str] = []
    links: list[LexborNode] = []
    link: LexborNode | None = None
    link_length = break_count = no_text_depth = assigned_image_count = 0
    last_long_run, parent_has_images, has_pending_image = -1, bool(is_image_by_id), False

    def end_run() -> None:
        nonlocal link_length, links, assigned_image_count, has_pending_image, last_long_run
        if parts:
            raw = "".join(parts)
            parts.clear()
            text = clean_text(raw)
            if has_pending_image:
                for image_node in image_nodes[assigned_image_count:]:
                    if text:
                        image_node.containing_run = len(runs)
                    else:
                        image_node.runs_before = len(runs)
            if text:
                word_count = count_words(text)
                if word_count >= MIN_PARAGRAPH_WORDS:
                    last_long_run = len(runs)
                if links:
                    link_density = link_length / len(text) if link_length < len(text) else 1.0
                    runs.append(TextRun(text, word_count, link_density, links, block))
                else:
                    runs.append(TextRun(text, word_count, 0.0, None, block))
            if links:
                link_length, links = 0, []
        if has_pending_image:
            assigned_image_count, has_pending_image = len(image_nodes), False

    node = body.first_child
    while True:
        if node is None:
            if not stack:
                break
            node, node_type, link, parent_has_images = stack.pop()
            if node_type == _BLOCK:
                if parts or has_pending_image:
                    end_run()
                if last_long_run >= block.first_run or assigned_image_count > block.first_image:
                    block.close(len(runs), assigned_image_count)
                    blocks.append(block)
                block = block.parent or root
            elif node_type == _NO_TEXT:
                no_text_depth -= 1
            node = node.next
            continue

        tag = node.tag_id
        if tag == _TEXT:
            if no_text_depth:
                pass
            elif not (text := node.text_content or " ").isspace():
                break_count = 0
                if link is None:
                    if "\n\n" in text and preserves_line_breaks(node):
                        *complete_parts, text = text.split("\n\n")
                        for part in complete_parts:
                            parts.append(part)
                            end_run()
                    parts.append(text)
                elif text not in _PERMALINK_SIGNS:
                    parts.append(text)
                    link_length += len(text.strip())
                    links.append(link)
            elif parts:
                parts.append(" ")
            node = node.next
            continue

        node_type = _NODE_TYPES.get(tag, _SPAN)
        is_image = is_image_by_id.get(node.mem_id) if parent_has_images else None
        if node_type == _NO_TEXT and is_image is None:
            node = node.next
            continue
        child = node.first_child
        if node_type > _INLINE:
            if node_type == _BREAK:
                break_count += 1
                if break_count > 1 or (parts and _is_paragraph_break(node, parts, block)):
                    end_run()
                elif parts:
                    parts.append(" ")
            elif node_type == _NOSCRIPT:
                is_page_content = (
                    not parts
                    and len(stack) < _MAX_LOOKAHEAD_DEPTH
                    and len(node.text_lexbor()) > _MAX_NOSCRIPT_NOTICE_LENGTH
                )
                node_type = _BLOCK if is_page_content else _NO_TEXT
            elif node_type == _SPAN and child is not None and (link is None or parts or has_pending_image):
                node_type = _classify_span(node, bool(parts))
            elif node_type == _LIST:
                node_type = _BLOCK
                if (
                    is_image is None
                    and len(stack) < _MAX_LOOKAHEAD_DEPTH
                    and not no_text_depth
                    and (menu := _collapse_menu(node, block))
                ):
                    end_run()
                    runs.append(menu)
                    child = None
            elif node_type == _PRE:
                node_type = _BLOCK
                if is_image is None and link is None and len(stack) < _MAX_LOOKAHEAD_DEPTH:
                    child = _flatten_code(node)
            if node_type == _NO_TEXT and is_image is None:
                child = None
        if node_type == _BLOCK:
            if no_text_depth:
                node_type = _INLINE
            elif parts or has_pending_image:
                end_run()
        if is_image:
            image_nodes.append(ImageNode(node, block, link, len(runs) + bool(parts)))
            has_pending_image = True
        if child is None:
            node = node.next
            continue

        stack.append((node, node_type, link, parent_has_images))
        parent_has_images = is_image is not None
        if node_type == _BLOCK:
            block = BlockElement(node, block, _STYLES.get(tag, block.style), len(runs), assigned_image_count)
            if is_image:
                image_nodes[-1].block = block
        elif node_type == _LINK:
            if "href" in node.attrs:
                link = node
        elif node_type == _NO_TEXT:
            no_text_depth += 1
        if len(stack) > MAX_DEPTH:
            raise make_depth_error()
        node = child

    end_run()
    root.close(len(runs), len(image_nodes))
    blocks.append(root)
    return outline


def _is_paragraph_break(line_break: LexborNode, preceding_parts: list[str], block: BlockElement) -> bool:
    """Return whether a single `<br>` ends a paragraph.

    It does if the block is not a paragraph element, a sentence ends there, and both sides have paragraph length.
    """
    text = "".join(preceding_parts[-_MAX_LINE_NODES:]).rstrip()
    if not text.endswith(_SENTENCE_ENDS) or block.node.tag in ("p", "li", "figcaption"):
        return False
    following_text, node = "", line_break.next
    for _ in range(_MAX_LINE_NODES):
        if node is None or (node_type := _NODE_TYPES.get(node.tag_id, _SPAN)) in (_BREAK, _BLOCK, _LIST, _PRE):
            break
        if node_type not in (_NO_TEXT, _NOSCRIPT):
            following_text += _get_leading_text(node)
        node = node.next
    return min(count_words(clean_text(text)), count_words(clean_text(following_text))) >= MIN_PARAGRAPH_WORDS


def _get_leading_text(node: LexborNode) -> str:
    """Return the text of a text node or of an element's first child. The full text would be quadratic in the depth."""
    return (node.first_child or node).text_content or ""


def _collapse_menu(node: LexborNode, parent: BlockElement) -> TextRun | None:
    """Collapse a menu's short entries into one run of links, or return None. This skips most of a page's nodes."""
    if node.tag == "ul":
        item = next(node.iter(), None)
        first_child = item and next(item.iter(include_text=True, skip_empty=True), None)
        if first_child is None or first_child.tag != "a":
            return None
    entries = node.text(separator="\0", strip=True, skip_empty=True).split("\0")
    if max(map(len, entries)) > _MAX_MENU_ENTRY_LENGTH:
        return None
    text = clean_text(" ".join(entries))
    word_count = count_words(text)
    return TextRun(text, word_count, 1.0, None, parent) if 0 < word_count <= _MAX_MENU_WORDS * len(entries) else None


def _flatten_code(node: LexborNode) -> LexborNode | None:
    """Replace the children of `node` by one text node, which is returned. Highlighting puts each token in a span."""
    if node.css_first(_NON_TOKEN_SELECTOR) is not None:
        return node.first_child
    text = node.text()
    node.inner_html = ""
    node.insert_child(text)
    return node.first_child


def _classify_span(node: LexborNode, is_inside_run: bool) -> int:
    """Classify a span or custom element, which is inline unless its hints indicate otherwise."""
    hints = get_element_hints(node)
    if hints & (HIDDEN | OFFSCREEN) or node.tag == "annotation":
        return _NO_TEXT
    if (hints & CAPTION and not is_inside_run) or (hints & (SITE_CHROME | NOTICE) and "-" in (node.tag or "")):
        return _BLOCK
    return _INLINE
