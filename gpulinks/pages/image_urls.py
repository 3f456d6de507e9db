"""Extract an element's candidate image URLs in order of preference, and resolve URLs as a browser does."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from operator import itemgetter
from urllib.parse import urljoin

from ada_url import join_url
from selectolax.lexbor import LexborNode

from gpulinks.pages.hints import split_identifier
from gpulinks.pages.limits import check_url_length
from gpulinks.pages.styles import CSS_URL, StyleSheets, get_matched_url

SizedUrls = list[tuple[float, str]]
"""(width, URL) pairs."""

AMP_TAGS = ("amp-img", "amp-anim")
EMBEDDING_TAGS = ("object", "embed")
SVG_IMAGE_TAGS = ("image", "svg:image")
_MAX_SOURCES = 32
_MAX_IMAGES_PER_SOURCE_LIST = 2
"""A placeholder and the image. Each parses all `<source>` elements."""
_MAX_INLINE_PREVIEW_LENGTH = 2_000
"""In characters. A shorter data URL next to another URL is a blurred or blank placeholder."""
_FULL_SIZE = 1e9
_OTHER, _LAZY, _LAZY_SRCSET, _FULL = range(4)

# As in the HTML standard, only whitespace ends a URL, so a URL may contain commas.
_SRCSET = re.compile(r"[\s,]*+([^\0- ]++)(?:(?<=,)|\s*+(?:(\d+(?:\.\d+)?)([wx]))?[^,]*+)")
_IGNORED_ATTRIBUTE = re.compile(
    r"thumb|small|tiny|low|medium|preview|placeholder|lqip|blur|hover|error|fallback|default|pin-|share|link|href"
    r"|title|caption|description|name|alt$|meta"
)
_FULL_SIZE_ATTRIBUTE = re.compile(r"orig-file|full|zoom|large|hi-?res|retina|2x")
_LAZY_ATTRIBUTE = re.compile(r"src|original|lazy|echo|url|im(?:g|age)|file|bg")
_QUOTED_URL = re.compile(r'"((?:https?:)?/[^"]+)"')
IMAGE_FILE = re.compile(r"\.(?:jpe?g|png|gif|webp|avif|bmp|tiff?|svg)(?:$|[?#&/])", re.IGNORECASE)
_PLACEHOLDER_WORDS = frozenset(
    {"spacer", "blank", "placeholder", "transparent", "pixel", "empty", "dummy"}
    | {"lazy", "lazyload", "loading", "loader", "spinner", "lqip", "blur", "blurred", "preview", "lowres", "tiny"}
)
_PLACEHOLDER_FILES = ("1x1.", "1px.", "gray.gif", "grey.gif", "clear.gif", "clear.png", "trans.gif", "trans.png")
_TINY_WIDTH = re.compile(r"&w(?:idth)?=\d\d?(?!\d)")
COMMON_BACKGROUND_ATTRIBUTES = ("data-bg", "data-background", "data-background-image")
RARE_BACKGROUND_ATTRIBUTES = (
    *("data-bg-image", "data-bg-src", "data-bgset", "data-lazy-bg"),
    *("data-image-src", "data-original", "data-src"),
)

BASE_SELECTOR = "base[href]"
"""CSS selector of the element that sets the base URL."""

# Matches URLs that parsing would leave unchanged, which is most of them.
_NORMALIZED_URL = re.compile(r"https?://(?:[a-z0-9-]++\.)++[a-z]++/[a-zA-Z0-9_.,%~+=:@&/?()*;!$-]*+")
_UNFETCHABLE_PREFIXES = ("javascript:", "about:", "blob:", "mailto:", "tel:", "#")
_CONTROL_OR_SPACE = "".join(map(chr, range(33)))


@dataclass(slots=True)
class UrlCandidates:
    urls: list[str]
    fallback_urls: list[str] = field(default_factory=list)
    """The `src` of an element that has better URLs: a placeholder, or the real image in a browser-saved page."""
    is_lazy: bool = False


def get_image_candidates(node: LexborNode, attributes: dict[str, str | None]) -> UrlCandidates:
    declared_width = attributes.get("width") or ""
    width = float(declared_width) if declared_width.isdecimal() else 1.0
    sized_urls, secondary = _parse_source_elements(node, width)
    is_lazy = False
    for name, value in attributes.items():
        if (
            value
            and (attribute_type := _classify_attribute(name))
            and (attribute_urls := _parse_attribute(name, value, attribute_type, width))
        ):
            sized_urls += attribute_urls
            is_lazy = is_lazy or attribute_type != _FULL
    src = attributes.get("src") or ""
    srcset = _parse_srcset(attributes.get("srcset"), width)
    if not (sized_urls or srcset or secondary):
        return UrlCandidates([src])

    fallback_urls = []
    if is_lazy and len(srcset) == 1:
        fallback_urls.append(srcset.pop()[1])
    sized_urls += srcset
    if is_lazy or any(size >= width for size, _ in sized_urls):
        fallback_urls.append(src)
    else:
        sized_urls.append((width, src))
    sized_urls.sort(key=itemgetter(0), reverse=True)
    unique_urls = dict.fromkeys(url for _, url in sized_urls + secondary)
    urls = [url for url in unique_urls if url and not is_blank_data_url(url)]
    if not urls:
        return UrlCandidates([src])
    fallback_urls = [
        url
        for url in fallback_urls
        if url and url not in unique_urls and (not is_placeholder(url) or is_placeholder(urls[0]))
    ]
    return UrlCandidates(urls, fallback_urls, is_lazy)


def get_background_candidates(attributes: dict[str, str | None], styles: StyleSheets) -> UrlCandidates:
    """Return a video's poster, or a background image that is set on the element itself."""
    style = attributes.get("style")
    urls = [attributes.get("poster"), *get_lazy_background_urls(attributes), style and styles.get_background_url(style)]
    # A background that is an inline SVG file is a pattern, a gradient or a preview.
    return UrlCandidates([url for url in urls if url and not (url.startswith("data:") and is_placeholder(url))][:1])


def get_lazy_background_urls(attributes: dict[str, str | None]) -> list[str]:
    """Return the URLs in the attributes of lazy-loading libraries. Some of these also hold colors or videos."""
    urls = []
    for name in COMMON_BACKGROUND_ATTRIBUTES + RARE_BACKGROUND_ATTRIBUTES:
        if not (value := attributes.get(name)):
            continue
        if match := CSS_URL.search(value):
            urls.append(get_matched_url(match))
        elif name.endswith("set"):
            urls += [url for _, url in sorted(_parse_srcset(value, 1), reverse=True) if IMAGE_FILE.search(url)]
        elif value.startswith(("{", "[")):
            continue
        elif IMAGE_FILE.search(value) or ("/" in value and name.endswith(("-bg", "-background", "-image"))):
            urls.append(value)
    return urls


def get_svg_image_url(node: LexborNode, attributes: dict[str, str | None]) -> str | None:
    """Return the URL of an SVG `<image>`, unless it only masks or filters other content."""
    is_rendered = node.parent is None or node.parent.tag not in ("mask", "filter")
    return attributes.get("href") or attributes.get("xlink:href") if is_rendered else None


def get_embedded_image_url(attributes: dict[str, str | None]) -> str | None:
    """Return the URL of an `<object>` or `<embed>` if it is an image, and not a video or a document."""
    url, mime_type = attributes.get("data") or attributes.get("src") or "", (attributes.get("type") or "").lower()
    is_image = mime_type.startswith("image/") if mime_type else IMAGE_FILE.search(url.partition("?")[0])
    return url if is_image else None


def is_blank_data_url(url: str) -> bool:
    return url.startswith("data:") and len(url) < _MAX_INLINE_PREVIEW_LENGTH


def is_placeholder(url: str) -> bool:
    """Classify `url` by its name. Use only if there is an alternative URL: a real image may be `preview.png`."""
    if url.startswith("data:"):
        return is_blank_data_url(url) or url.startswith("data:image/svg")  # A traced preview may be long.
    name, _, query = url.rpartition("/")[2].partition("?")
    return (
        name.startswith(_PLACEHOLDER_FILES)
        or not _PLACEHOLDER_WORDS.isdisjoint(split_identifier(name))
        or bool(query and _TINY_WIDTH.search("&" + query))
    )


def _parse_source_elements(node: LexborNode, width: float) -> tuple[SizedUrls, SizedUrls]:
    """Return the primary and the secondary URLs from the `<source>` elements of a parent `<picture>`."""
    primary: SizedUrls = []
    secondary: SizedUrls = []
    parent = node.parent
    siblings = list(islice(parent.iter(), _MAX_SOURCES)) if parent is not None and parent.tag == "picture" else []
    image_ids = [sibling.mem_id for sibling in siblings if sibling.tag == "img"][:_MAX_IMAGES_PER_SOURCE_LIST]
    for source in siblings if node.mem_id in image_ids else ():
        if source.tag == "source":
            attributes = source.attributes
            # Secondary: crops for phones, which a wide viewport never displays, and JPEG XL, which is not decoded.
            media, mime_type = attributes.get("media") or "", attributes.get("type") or ""
            is_alternate_media = (
                ("max-width" in media and "min-width" not in media) or "dark" in media or "print" in media
            )
            srcset = attributes.get("data-srcset") or attributes.get("data-lazy-srcset") or attributes.get("srcset")
            (secondary if is_alternate_media or "jxl" in mime_type else primary).extend(_parse_srcset(srcset, width))
    return primary, secondary


def _parse_attribute(name: str, value: str, attribute_type: int, width: float) -> SizedUrls:
    if attribute_type == _LAZY_SRCSET:
        return _parse_srcset(value, width)
    if value.startswith(("{", "[")):
        urls = _QUOTED_URL.findall(value.replace("\\/", "/")) if name == "data-src" else []
        return [(width, url) for url in urls]
    is_url = (
        name in ("data-src", "data-lazy-src", "data-original")
        or IMAGE_FILE.search(value)
        or (value.startswith(("http://", "https://", "/", "data:image/")) and name.endswith(("src", "lazy")))
    )
    return [(_FULL_SIZE if attribute_type == _FULL else width, value)] if is_url else []


def _parse_srcset(srcset: str | None, width: float) -> SizedUrls:
    if not srcset:
        return []
    return [
        (float(size) if unit == "w" else float(size or 1) * width, url.rstrip(","))
        for url, size, unit in _SRCSET.findall(srcset.rstrip(", \t\r\n"))
    ]


@lru_cache(maxsize=1024)
def _classify_attribute(name: str) -> int:
    """Classify an attribute by substrings of `name`, since each lazy-loading library has its own attribute."""
    if name in ("src", "srcset") or _IGNORED_ATTRIBUTE.search(name):
        return _OTHER
    if "srcset" in name:
        return _LAZY_SRCSET
    if _FULL_SIZE_ATTRIBUTE.search(name):
        return _FULL
    return _LAZY if _LAZY_ATTRIBUTE.search(name) else _OTHER


class UrlResolver:
    def __init__(self, url: str | None, base_element: LexborNode | None) -> None:
        self.url = url
        base = base_element.attrs.get("href") if base_element else None
        self._base = (_join_url(url, base.strip(_CONTROL_OR_SPACE)) if base else None) or url
        # A saved page often keeps the site's <base>, although its images were saved next to the file.
        self._is_local_with_remote_base = bool(
            url and self._base and url.startswith("file:") and not self._base.startswith("file:")
        )

    def resolve_all(self, references: list[str]) -> list[str]:
        if len(references) == 1:
            return self.resolve(references[0])
        return [url for reference in references for url in self.resolve(reference)]

    def resolve(self, reference: str) -> list[str]:
        """Return the URLs that `reference` may resolve to: none if it is invalid, and usually exactly one."""
        if self._base is None and reference.startswith(("http", "/")) and "#" not in reference:
            return [reference.rstrip(_CONTROL_OR_SPACE)]
        if (
            _NORMALIZED_URL.fullmatch(reference)
            and "/." not in reference
            and "/%2" not in reference
            and "xn--" not in reference
        ):
            return [reference]
        reference = reference.strip(_CONTROL_OR_SPACE)
        prefix = reference[:11].lower()
        if prefix.startswith("data:"):
            return [reference if reference.startswith("data:") else "data:" + reference[5:]]
        if not reference or prefix.startswith(_UNFETCHABLE_PREFIXES):
            return []
        if self._base is not self.url:
            check_url_length(self._base or "")
        bases = [self._base, self.url] if self._is_local_with_remote_base else [self._base]
        return [url.partition("#")[0] for base in bases if (url := _join_url(base, reference))]


def _join_url(base: str | None, reference: str) -> str | None:
    try:
        if not base:
            return reference
        if "://" not in base:
            return urljoin(base, reference)
        # A protocol-relative URL in a saved page refers to the web.
        if reference.startswith("//") and base.startswith("file:"):
            reference = "https:" + reference
        return join_url(base, reference)
    except ValueError:
        return None
