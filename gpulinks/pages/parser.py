"""Parse the bytes of an HTML page into paragraphs and images."""

import gc
import re
from codecs import BOM_UTF8

from selectolax.lexbor import LexborDocumentOptions, LexborHTMLParser, LexborNode
from w3lib.encoding import html_encoding, html_to_unicode

from gpulinks.errors import InputError
from gpulinks.io.urls import is_web_url
from gpulinks.pages.captions import find_captions
from gpulinks.pages.composition import compose_tree
from gpulinks.pages.dom_walk import build_outline
from gpulinks.pages.image_elements import ImageElementParser
from gpulinks.pages.image_urls import BASE_SELECTOR, UrlResolver
from gpulinks.pages.image_variants import deduplicate_images, merge_image_variants
from gpulinks.pages.language import SAMPLE_LENGTH, detect_page_language, detect_second_language
from gpulinks.pages.limits import MAX_SHARED_URL_LENGTH, check_markup, check_size
from gpulinks.pages.long_paragraphs import split_long_paragraphs
from gpulinks.pages.main_text import find_main_text
from gpulinks.pages.outline import MIN_PARAGRAPH_WORDS, clean_text
from gpulinks.pages.page import Page
from gpulinks.pages.placement import MAX_SHARED_TEXT_LENGTH, ImageContextExtractor
from gpulinks.pages.styles import StyleSheets

_SAMPLED_TEXT_COUNT = 12
_XHTML_SNIFF_LENGTH = 2048
_CANONICAL_URL_SELECTOR = f'link[rel="canonical" i],meta[property="og:url"],{BASE_SELECTOR}'
_EMPTY_ELEMENT = re.compile(rb"<(script|title|style|textarea|iframe|noscript)(\s[^<>]*+(?<=/)|/)>")


def read_page(html_bytes: bytes | str, url: str | None = None, *, content_type: str | None = None) -> Page:
    """Parse a page as a browser would display it, without fetching anything.

    Args:
        html_bytes: The page as bytes in any encoding, or as a decoded string.
        url: The base URL against which image URLs are resolved. If None, they are returned as written.
        content_type: The HTTP Content-Type header, which may specify the encoding.

    Raises:
        UnusableError: With the reason `too-large`, if the page exceeds a limit in `gpulinks.pages.limits`.
    """
    if not isinstance(html_bytes, bytes | bytearray | memoryview | str):
        raise InputError(f"html_bytes must be bytes or str, not {type(html_bytes).__name__}")
    url = url and str(url)
    check_size(len(html_bytes))
    markup = _convert_to_utf8(html_bytes, content_type)
    if b"/1999/xhtml" in markup[:_XHTML_SNIFF_LENGTH]:
        # An HTML parser does not close XHTML's `<script/>`, and would treat the rest of the page as script.
        markup = _EMPTY_ELEMENT.sub(rb"<\1></\1>", markup)
    check_markup(markup)
    if not gc.isenabled():
        return _parse_markup(markup, url)
    # Parsing allocates thousands of short-lived objects and no cycles, so garbage collection would free nothing.
    gc.disable()
    try:
        return _parse_markup(markup, url)
    finally:
        gc.enable()


def _parse_markup(markup: bytes, url: str | None) -> Page:
    tree = LexborHTMLParser(markup, options=LexborDocumentOptions.WO_EVENTS)
    if tree.body is None:  # A frameset.
        return Page(title=_get_title(tree), url=url)

    compose_tree(tree)
    outline = build_outline(tree.body)
    captions = find_captions(outline)
    main_text = find_main_text(outline)
    canonical_nodes = tree.head.css(_CANONICAL_URL_SELECTOR) if tree.head else []
    images, paragraph_runs = [], main_text.paragraphs
    if outline.image_nodes:
        resolver = UrlResolver(url, next((node for node in canonical_nodes if node.tag == "base"), outline.base))
        styles = StyleSheets(tree)
        element_parser = ImageElementParser(resolver, styles)
        elements = merge_image_variants(
            [element_parser.parse_element(index, node) for index, node in enumerate(outline.image_nodes)], styles
        )
        context_extractor = ImageContextExtractor(outline, main_text, resolver, elements, captions)
        images = deduplicate_images([context_extractor.build_page_image(element) for element in elements])
        paragraph_runs = context_extractor.paragraphs
    paragraphs = [outline.runs[index].text for index in paragraph_runs]
    short_paragraphs = [
        i for i, index in enumerate(paragraph_runs) if outline.runs[index].word_count < MIN_PARAGRAPH_WORDS
    ]
    title, declared = _get_title(tree), _get_declared_language(tree)
    language = detect_page_language(declared, _sample_texts(paragraphs or [run.text for run in outline.runs]))
    labels = _sample_texts([title or "", *(image.caption for image in images if image.caption)]) if images else ""
    second_language = detect_second_language(declared, language, labels)
    canonical_url = _get_canonical_url(canonical_nodes)
    page = Page(paragraphs, images, title, language, url, canonical_url, second_language, short_paragraphs)
    return split_long_paragraphs(page)


def _convert_to_utf8(html: bytes | str, content_type: str | None) -> bytes:
    if isinstance(html, str):
        return html.removeprefix("\ufeff").encode(errors="replace")
    # Decoding and re-encoding a UTF-8 page would take a tenth of the parsing time.
    if html_encoding(content_type, html) == "utf-8":
        return bytes(html).removeprefix(BOM_UTF8)
    return html_to_unicode(content_type, html)[1].encode(errors="replace")


def _sample_texts(texts: list[str]) -> str:
    """Sample evenly across `texts`, since a page may be only partly translated."""
    selected = texts[:: len(texts) // _SAMPLED_TEXT_COUNT or 1]
    return " ".join(text[: SAMPLE_LENGTH // len(selected)] for text in selected)


def _get_title(tree: LexborHTMLParser) -> str | None:
    node = tree.css_first("title")
    # A <title> with another parent belongs to an SVG icon.
    if node is None or (node.parent is not None and node.parent.tag not in ("head", "body")):
        node = tree.css_first("h1")
    return (clean_text(node.text())[:MAX_SHARED_TEXT_LENGTH] or None) if node else None


def _get_canonical_url(nodes: list[LexborNode]) -> str | None:
    urls = ((node.attrs.get("href") or node.attrs.get("content") or "").strip() for node in nodes)
    return next((url for url in urls if len(url) <= MAX_SHARED_URL_LENGTH and is_web_url(url)), None)


def _get_declared_language(tree: LexborHTMLParser) -> str | None:
    for node in (tree.root, tree.body):
        if node is not None and (language := node.attrs.get("lang") or node.attrs.get("xml:lang")):
            return language
    meta = tree.head and tree.head.css_first('meta[http-equiv="content-language" i],meta[property="og:locale"]')
    return meta.attrs.get("content") if meta else None
