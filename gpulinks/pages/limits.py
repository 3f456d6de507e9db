"""Reject, before parsing, markup for which the HTML parser would need superlinear time or memory."""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from gpulinks.errors import Reason, UnusableError

_FORMATTING_ELEMENTS = frozenset(b"b big code em font i nobr s small strike strong tt u".split())
_VOID_ELEMENTS = frozenset(
    b"area base br col embed hr img input link meta param source track wbr html head body".split()
)
_TABLE_PARTS = frozenset(b"td th tr tbody thead tfoot caption colgroup".split())
_LIST_ITEMS = frozenset(b"li dd dt".split())
_IMPLICITLY_CLOSED = _TABLE_PARTS | _LIST_ITEMS | frozenset(b"p a option optgroup rt rp button form".split())
_CLOSED_WITHOUT_DESCENDANTS = _FORMATTING_ELEMENTS | {b"a", b"form"}
"""The end tag of one of these elements leaves its descendant blocks open."""
_SCOPES = frozenset(b"table td th caption object applet marquee template".split())
_LISTS = _SCOPES | frozenset(b"ul ol dl menu".split())
_BLOCKS = (_LISTS | _LIST_ITEMS | _TABLE_PARTS).union(
    b"address article aside blockquote button center details div fieldset figcaption figure footer h1 h2 h3 h4 h5 h6 "
    b"header main nav p pre section select summary".split()
)
_NEVER_SELF_CLOSING = _BLOCKS | _FORMATTING_ELEMENTS | {b"span"}
_TAG = re.compile(
    rb"<(?:!--.*?(?:-->|\Z)|(script|style|textarea|title)(?=[\s>]).*?(?:</\1|\Z)|(/?)([a-z][^\s/>]*+)([^>]*+))", re.S
)

# Name, attributes, and the stack levels of the innermost open block, list, scope and table.
_OpenElement = tuple[bytes, bytes, int, int, int, int]
_REMOVED = b""

MAX_PAGE_BYTES = 64 * 2**20
MAX_TAGS = 600_000
MAX_DEPTH = 2_000
MAX_ATTRIBUTES = 5_000
MAX_NAMES = 50_000
"""Distinct tag and attribute names. The parser's hash table of names has a fixed size."""
MAX_COPIES = 1_000_000
"""Copies of unclosed formatting elements (`<b>`, `<font>`), which the parser reopens in each later block."""
MAX_FRAME_DEPTH = 8
MAX_SHARED_URL_LENGTH = 2_048
"""Characters in a base URL or a CSS variable's URL, which is copied into the URL of each image that uses it."""

# Up to this many tags parse in a fraction of a second at any depth, and `build_outline` checks the exact depth.
_SAFE_TAG_COUNT = 10_000
_SAFE_TAG_BYTES = 2**20
"""Tags with a smaller total size cannot contain enough names to stall the parser."""
_APPROXIMATE_TAG = re.compile(rb"</?[a-zA-Z][^<>]*+")
_NAME_DELIMITERS = b"<\t\n\f\r /\"'"
_NAME = re.compile(rb"""([^\s/=]++)(?:\s*+=\s*+(?:"[^"]*+"?|'[^']*+'?|\S*+))?""")
_TOO_MANY_ATTRIBUTES = re.compile(
    rb"""<[a-z][^\s/>]*+(?:[\s/]*+[^\s/>=]++(?:\s*+=\s*+(?:"[^"]*+"|'[^']*+'|[^\s>]*+))?+){%d}"""
    % (MAX_ATTRIBUTES + 1),
    re.IGNORECASE,
)
_ROOT_TAG = re.compile(rb"""<....((?:=\s*+"[^"]*+"?|=\s*+'[^']*+'?|[^>])*+)""", re.DOTALL)
_FORMATTING_TAG = re.compile(rb"<(?:%s)[\s/][^>]*+" % b"|".join(sorted(_FORMATTING_ELEMENTS)), re.IGNORECASE)
_LOWERCASE_BITS = 0x2020
_STARTS_FORMATTING = np.zeros((256, 256), dtype=bool)
for _name in _FORMATTING_ELEMENTS:
    # Whitespace, with the lowercase bit set.
    _STARTS_FORMATTING[_name[0], list(_name[1:2] or b" )*,-/")] = True


def _simulate_nesting(markup: bytes) -> Iterator[tuple[int, int]]:
    """Yield (depth, copies of unclosed formatting elements so far) at each start tag.

    Approximates the HTML parser's stack of open elements, in constant time per tag.
    """
    stack: list[_OpenElement] = [(b"html", b"", 0, 0, 0, 0)]
    levels: defaultdict[bytes, list[int]] = defaultdict(list)
    unclosed: set[tuple[bytes, bytes]] = set()
    copy_count = removed_count = 0
    for match in _TAG.finditer(markup.lower()):
        _, is_end_tag, name, attributes = match.groups()
        if name is None or name in _VOID_ELEMENTS:
            continue
        name_levels = levels[name]
        if name_levels and (is_end_tag or name in _IMPLICITLY_CLOSED):
            if name_levels[-1] >= _get_scope_boundary(name, stack[-1]):
                for _ in range(len(stack) - name_levels[-1]):
                    inner_name, inner_attributes = stack.pop()[:2]
                    if inner_name == _REMOVED:
                        removed_count -= 1
                        continue
                    levels[inner_name].pop()
                    if (
                        inner_name != name
                        and inner_name in _FORMATTING_ELEMENTS
                        and name not in _SCOPES
                        and name not in _TABLE_PARTS
                    ):
                        unclosed.add((inner_name, inner_attributes))
            elif name in _CLOSED_WITHOUT_DESCENDANTS and name_levels[-1] > stack[-1][4]:
                level = name_levels.pop()
                stack[level] = (_REMOVED, *stack[level][1:])
                removed_count += 1
        if is_end_tag:
            continue
        if attributes.endswith(b"/") and name not in _NEVER_SELF_CLOSING and (levels[b"svg"] or levels[b"math"]):
            continue
        level = len(stack)
        _, _, block_level, list_level, scope_level, table_level = stack[-1]
        if name in _BLOCKS:
            block_level = level
            list_level = level if name in _LISTS else list_level
            scope_level = level if name in _SCOPES else scope_level
            table_level = level if name == b"table" else table_level
            copy_count += len(unclosed)
        stack.append((name, attributes, block_level, list_level, scope_level, table_level))
        name_levels.append(level)
        yield level - removed_count, copy_count


def _get_scope_boundary(name: bytes, top: _OpenElement) -> int:
    """Return the stack level of the innermost open element that the end tag `name` cannot close."""
    _, _, block_level, list_level, scope_level, table_level = top
    if name in _TABLE_PARTS or name == b"table":
        return table_level
    if name in _LIST_ITEMS:
        return list_level
    return scope_level if name in _BLOCKS else block_level


def make_depth_error() -> UnusableError:
    return make_limit_error("levels of nested elements", MAX_DEPTH)


def check_size(size: int) -> None:
    if size > MAX_PAGE_BYTES:
        raise make_limit_error("bytes", MAX_PAGE_BYTES)


def check_url_length(url: str) -> None:
    if len(url) > MAX_SHARED_URL_LENGTH:
        raise make_limit_error("characters in its base URL or in the URL of a CSS variable", MAX_SHARED_URL_LENGTH)


def check_markup(markup: bytes) -> None:
    """Raise `UnusableError` if `markup` exceeds a limit. Typical pages pass on counts alone, without tokenizing."""
    is_tag_start = np.frombuffer(markup, dtype=np.uint8)[:-2] == ord("<")
    tag_count = np.count_nonzero(is_tag_start)
    if tag_count > MAX_TAGS:
        raise make_limit_error("tags", MAX_TAGS)
    starts = is_tag_start.nonzero()[0]
    if any(
        _TOO_MANY_ATTRIBUTES.match(markup, start) for start in _find_isolated_tag_starts(markup, 2 * MAX_ATTRIBUTES)
    ):
        raise make_limit_error("attributes in one tag", MAX_ATTRIBUTES)
    if len(markup) > 4 * MAX_ATTRIBUTES:
        _check_root_attributes(markup, starts)
    # The copy count is highest, tag_count**2 / 4, if half of the tags are formatting elements and half are blocks.
    if tag_count > _SAFE_TAG_COUNT or (tag_count**2 > 4 * MAX_COPIES and _may_exceed_copy_limit(markup, starts)):
        for depth, copy_count in _simulate_nesting(markup):
            if depth > MAX_DEPTH:
                raise make_depth_error()
            if copy_count > MAX_COPIES:
                raise make_limit_error("copies of formatting tags that were never closed", MAX_COPIES)
    if len(markup) > _SAFE_TAG_BYTES and _count_tag_bytes(markup, starts) > _SAFE_TAG_BYTES:
        _check_names(markup)


def _find_isolated_tag_starts(markup: bytes, distance: int) -> Iterator[int]:
    """Yield the offset of each `<` that has no other `<` in the next `distance` bytes."""
    start = markup.find(b"<")
    while start >= 0:
        if (next_start := markup.rfind(b"<", start + 1, start + 1 + distance)) < 0:
            yield start
            next_start = markup.find(b"<", start + 1 + distance)
        start = next_start


def _check_root_attributes(markup: bytes, starts: NDArray[np.intp]) -> None:
    """The parser merges the attributes of all `<body>` tags into one element, and likewise those of `<html>`."""
    prefixes = np.ndarray(len(markup) - 4, ">u4", markup, offset=1, strides=1)
    starts = starts[: starts.searchsorted(len(prefixes))]
    names = prefixes[starts] | 0x20202020
    root_starts = starts[(names == int.from_bytes(b"body")) | (names == int.from_bytes(b"html"))]
    attribute_names: set[bytes] = set()
    attribute_count = end = 0
    for start in root_starts.tolist():
        if start >= end and (tag := _ROOT_TAG.match(markup, start)):
            end, tag_names = tag.end(), _NAME.findall(tag[1])
            attribute_names.update(tag_names)
            attribute_count += len(tag_names)
            # Each attribute is compared with all earlier distinct ones.
            if attribute_count * len(attribute_names) > MAX_ATTRIBUTES**2:
                raise make_limit_error("attributes in its <html> and <body> tags", MAX_ATTRIBUTES)


def _count_tag_bytes(markup: bytes, starts: NDArray[np.intp]) -> int:
    """Count the bytes inside tags. A large page is mostly scripts or embedded images, which need no name check."""
    ends = np.append(np.flatnonzero(np.frombuffer(markup, dtype=np.uint8) == ord(">")), len(markup))
    return int((ends[ends.searchsorted(starts)] - starts).sum())


def _check_names(markup: bytes) -> None:
    tags = b"".join(set(_APPROXIMATE_TAG.findall(markup)))
    if len(tags) - len(tags.translate(None, _NAME_DELIMITERS)) <= MAX_NAMES:
        return
    names: set[bytes] = set()
    for _, _, name, attributes in set(_TAG.findall(markup.lower())):
        names.update([name, *_NAME.findall(attributes)])
        if len(names) > MAX_NAMES:
            raise make_limit_error("different names of tags and attributes", MAX_NAMES)


def _may_exceed_copy_limit(markup: bytes, starts: NDArray[np.intp]) -> bool:
    """Test successively tighter upper bounds on the distinct formatting tags; return False at the first safe one."""
    safe_count = MAX_COPIES // len(starts)
    # For each offset, the next two bytes as one integer.
    pairs = np.ndarray(len(markup) - 2, ">u2", markup, offset=1, strides=1)
    if np.count_nonzero(_STARTS_FORMATTING.take(pairs[starts] | _LOWERCASE_BITS)) <= safe_count:
        return False
    return len(set(_FORMATTING_TAG.findall(markup))) > safe_count


def make_limit_error(quantity: str, limit: int) -> UnusableError:
    return UnusableError(Reason.TOO_LARGE, f"the page has more than {limit:,} {quantity}")
