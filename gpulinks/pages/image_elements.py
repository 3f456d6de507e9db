"""Parse the URLs, texts and hints of image elements."""

import re
from dataclasses import dataclass

from selectolax.lexbor import LexborNode

from gpulinks.pages.hints import DECORATIVE, PREVIEW, get_element_hints
from gpulinks.pages.image_urls import (
    AMP_TAGS,
    EMBEDDING_TAGS,
    SVG_IMAGE_TAGS,
    UrlCandidates,
    UrlResolver,
    get_background_candidates,
    get_embedded_image_url,
    get_image_candidates,
    get_svg_image_url,
    is_blank_data_url,
    is_placeholder,
)
from gpulinks.pages.outline import ImageNode, clean_text
from gpulinks.pages.styles import StyleSheets

_IMAGE_TAGS = ("img", *AMP_TAGS)
_FALLBACK_CONTAINERS = ("noscript", "object", *AMP_TAGS)
_MAX_WRAPPERS = 4
_MAX_WRAPPER_TEXT_LENGTH = 500
_INVISIBLE_SIZES = ("0", "1", "0px", "1px")
_MIN_THUMBNAIL_WIDTH = 33
"""In pixels. A narrower image that links to an image file is an icon."""
# A colon marks a wiki's description page, such as `File:Heron.jpg`.
_IMAGE_FILE_LINK = re.compile(r"(?:[^/?#]*+/)*+[^?#:]+\.(?:jpe?g|png|gif|webp|avif|bmp|tiff?)(?:[?#]|$)", re.IGNORECASE)


@dataclass(slots=True, eq=False)
class ImageElement:
    index: int
    """Index in `Outline.image_nodes`."""
    image_node: ImageNode
    urls: list[str]
    fallback_urls: list[str]
    alt: str | None
    title: str | None
    hints: int
    """The combined hints of the element and its inline ancestors."""
    is_lazy: bool
    is_fallback: bool
    """Whether the element is inside a `<noscript>`, an AMP image or an `<object>`."""
    is_background: bool
    classes: str
    """The classes of the element and its inline ancestors."""
    linked_image_url: str | None
    """The image file that the element links to."""
    has_fallback_variant: bool = False


class ImageElementParser:
    """Parses the image elements of one page. It reads each link and wrapper once, however many images it contains."""

    def __init__(self, resolver: UrlResolver, styles: StyleSheets) -> None:
        self._resolver = resolver
        self._styles = styles
        self._wrappers: dict[int, tuple[int, str, str | None]] = {}
        self._linked_image_urls: dict[int, str | None] = {}

    def parse_element(self, index: int, image_node: ImageNode) -> ImageElement:
        node = image_node.node
        tag, attributes = node.tag, node.attributes
        if tag == "amp-img" and "placeholder" in attributes:
            attributes = {}
        is_background = tag not in _IMAGE_TAGS and tag not in EMBEDDING_TAGS and tag not in SVG_IMAGE_TAGS
        candidates, classes = self._get_candidates(node, attributes), attributes.get("class") or ""
        # Like an AMP image, an `<object>` contains its fallback.
        is_lazy = candidates.is_lazy or tag in ("amp-img", "object") or "lazy" in classes
        alt, title = attributes.get("alt") or attributes.get("aria-label"), attributes.get("title")
        alt, title = alt and clean_text(alt), title and clean_text(title)
        hints, is_fallback = get_element_hints(node, attributes), False
        if not alt and attributes.get("aria-hidden") == "true":
            hints |= PREVIEW
        if not is_background and not is_lazy and attributes.get("height") in _INVISIBLE_SIZES:
            hints |= DECORATIVE

        wrapper, block_id = node.parent, image_node.block.node.mem_id
        for _ in range(0 if node.mem_id == block_id else _MAX_WRAPPERS):
            if wrapper is None or wrapper.mem_id == block_id:
                break
            if wrapper.tag in _FALLBACK_CONTAINERS:
                is_fallback = True
            else:
                wrapper_hints, wrapper_classes, svg_label = self._parse_wrapper(wrapper)
                hints, classes, alt = hints | wrapper_hints, f"{classes} {wrapper_classes}", alt or svg_label
            wrapper = wrapper.parent
        link, width = image_node.link, attributes.get("width") or ""
        is_icon = len(width) <= 2 and width.isdecimal() and int(width) < _MIN_THUMBNAIL_WIDTH
        return ImageElement(
            index,
            image_node,
            self._resolver.resolve_all(candidates.urls),
            candidates.fallback_urls and self._resolver.resolve_all(candidates.fallback_urls),
            alt or None,
            title or None,
            hints,
            is_lazy,
            is_fallback,
            is_background,
            classes,
            None if link is None or is_icon else self._get_linked_image_url(link),
        )

    def _get_candidates(self, node: LexborNode, attributes: dict[str, str | None]) -> UrlCandidates:
        tag = node.tag
        if tag in EMBEDDING_TAGS:
            return UrlCandidates([get_embedded_image_url(attributes) or ""])
        if tag in SVG_IMAGE_TAGS:
            return UrlCandidates([get_svg_image_url(node, attributes) or ""])
        if tag not in _IMAGE_TAGS:
            return get_background_candidates(attributes, self._styles)
        candidates = get_image_candidates(node, attributes)
        # The background of a blank image is what the reader sees. SingleFile stores repeated images in this way.
        if (style := attributes.get("style")) and (url := self._styles.get_background_url(style)):
            src = candidates.urls[0]
            if not is_blank_data_url(url) and (not src or is_blank_data_url(src)):
                candidates.urls = [url]
            elif not url.startswith("data:") and src.endswith(".gif") and is_placeholder(src):
                candidates.urls.append(url)
        return candidates

    def _parse_wrapper(self, wrapper: LexborNode) -> tuple[int, str, str | None]:
        """Return the hints, the classes and, for an `<svg>`, the accessible name."""
        if (parsed := self._wrappers.get(wrapper.mem_id)) is None:
            attributes, label = wrapper.attributes, None
            if wrapper.tag == "svg":
                titles = (child.text(deep=False) for child in wrapper.iter() if child.tag == "title")
                label = clean_text(attributes.get("aria-label") or next(titles, ""))[:_MAX_WRAPPER_TEXT_LENGTH]
            classes = (attributes.get("class") or "")[:_MAX_WRAPPER_TEXT_LENGTH]
            parsed = self._wrappers[wrapper.mem_id] = get_element_hints(wrapper, attributes) & ~PREVIEW, classes, label
        return parsed

    def _get_linked_image_url(self, link: LexborNode) -> str | None:
        if link.mem_id not in self._linked_image_urls:
            href = (link.attrs.get("href") or "").strip()
            urls = self._resolver.resolve(href) if _IMAGE_FILE_LINK.match(href) else []
            self._linked_image_urls[link.mem_id] = urls[-1] if urls else None
        return self._linked_image_urls[link.mem_id]
