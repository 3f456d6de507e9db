"""Find the elements that may display an image, before the DOM traversal."""

import re

from selectolax.lexbor import LexborHTMLParser, LexborNode

from gpulinks.pages.image_urls import (
    AMP_TAGS,
    BASE_SELECTOR,
    COMMON_BACKGROUND_ATTRIBUTES,
    EMBEDDING_TAGS,
    RARE_BACKGROUND_ATTRIBUTES,
    get_embedded_image_url,
    get_lazy_background_urls,
)

# One query for all selectors, since each query reads the whole tree from memory.
_SELECTOR = ",".join(
    [
        f'img,image,video[poster],object[data],embed[src],[style*="url(" i],[style*="var(--"],{BASE_SELECTOR}',
        *map("[{}]".format, COMMON_BACKGROUND_ATTRIBUTES),
        # An attribute test costs several times as much as a tag test.
        *(f"{tag}:is({','.join(map('[{}]'.format, RARE_BACKGROUND_ATTRIBUTES))})" for tag in ("div", "figure")),
    ]
)
_BACKGROUND_STYLE = re.compile(r"url\(|background(?:-image)?\s*+:[^;]{0,200}var\(", re.IGNORECASE)
_BASE_TAG, _IMG_TAG = (LexborHTMLParser("").create_node(name).tag_id for name in ("base", "img"))


def find_image_nodes(body: LexborNode) -> tuple[dict[int, bool], LexborNode | None]:
    """Return a map from node ids to True for image elements and False for their ancestors, and the first `<base>`."""
    matches = body.css(_SELECTOR)
    images = [node for node in matches if node.tag_id == _IMG_TAG or _displays_image(node)]
    # A tag name that is not in the page would slow the CSS query, but adds no cost to `tags`.
    images += [node for name in (*AMP_TAGS, "svg:image") for node in body.parser.tags(name)]
    is_image_by_id: dict[int, bool] = {}
    for image in images:
        is_image_by_id[image.mem_id] = True
        node = image.parent
        while node is not None and (key := node.mem_id) not in is_image_by_id:
            is_image_by_id[key] = False
            node = node.parent
    return is_image_by_id, next((node for node in matches if node.tag_id == _BASE_TAG), None)


def _displays_image(node: LexborNode) -> bool:
    tag, attributes = node.tag, node.attributes
    if tag in EMBEDDING_TAGS:
        return bool(get_embedded_image_url(attributes))
    return bool(
        tag == "image"
        or "poster" in attributes
        or _BACKGROUND_STYLE.search(attributes.get("style") or "")
        or get_lazy_background_urls(attributes)
    )
