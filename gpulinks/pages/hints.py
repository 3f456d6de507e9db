"""Bit flags that classify an element's content by its tag, role, class and id."""

import re
from functools import lru_cache

from selectolax.lexbor import LexborNode

# Plain integers, because flags are combined for every element and `enum.Flag` is many times slower.
SITE_CHROME = 1
"""Menus, footers and comments: almost never main content."""
LIKELY_BOILERPLATE = 2
"""Usually boilerplate, but such names also occur on elements that wrap the article."""
ASIDE = 4
"""A sidebar, or a note within the text."""
HIDDEN = 8
BYLINE = 16
"""Metadata of the article. Images in it still count as main content."""
CAPTION = 32
FIGURE = 64
"""All text in the element describes its image."""
IMAGE_WRAPPER = 128
"""Wraps an image and, optionally, a short caption."""
DECORATIVE = 256
PREVIEW = 512
ARTICLE = 1024
SECTION = 2048
OFFSCREEN = 4096
"""Rendered only by screen readers or in print."""
NOTICE = 8192
"""Dialogs and consent notices."""
MAIN = 16384
"""Declared as the main content, which overrides the boilerplate hints of its ancestors."""
THUMBNAIL = 32768
"""Represents another article if it is a link. Themes also give this name to an article's own images."""
NOTE = 65536
"""An admonition block, such as a tip or a warning."""
COMMENT = 1 << 17
"""A reader's comment or a post in a thread. Its text is kept only for its own images."""
BOILERPLATE = SITE_CHROME | NOTICE | LIKELY_BOILERPLATE | ASIDE | HIDDEN | OFFSCREEN | BYLINE | COMMENT


def _build_hint_table(*rows: tuple[int, str]) -> dict[str, int]:
    table: dict[str, int] = {}
    for hint, words in rows:
        for word in words.split():
            table[word] = table.get(word, 0) | hint
    return table


_ADVERTISEMENT_WORDS = (
    "ad ads adv advert adverts advertisement advertising adsbygoogle dfp sponsor sponsored taboola outbrain"
)
_TAG_HINTS = _build_hint_table(
    (SITE_CHROME, "nav footer menu amp-sidebar"),
    (NOTICE, "dialog amp-consent amp-user-notification"),
    (LIKELY_BOILERPLATE, "form address"),
    (ASIDE, "aside"),
    (HIDDEN, "noscript"),
    (BYLINE, "header"),
    (CAPTION, "figcaption caption"),
    (FIGURE, "figure"),
    (ARTICLE, "article"),
    (MAIN, "main"),
)
_ROLE_HINTS = _build_hint_table(
    (SITE_CHROME, "navigation contentinfo menu menubar search"),
    (NOTICE, "dialog alertdialog"),
    (LIKELY_BOILERPLATE, "banner alert tooltip"),
    (ASIDE, "complementary"),
    (BYLINE, "doc-bibliography doc-endnotes doc-footnote doc-credits"),
    (NOTE, "note doc-tip doc-notice"),
    (FIGURE, "figure"),
    (ARTICLE, "article"),
    (MAIN, "main articlebody"),
)
_WORD_HINTS = _build_hint_table(
    (SITE_CHROME, "footer comment comments commentlist disqus consent gdpr"),
    (COMMENT, "comment comments commentlist reply replies"),
    (NOTICE, "cookiebanner cookienotice cookieconsent cookiebar onetrust cookiebot didomi usercentrics"),
    (NOTICE, "cmplz cky iubenda klaro osano truste borlabs cmpbox"),
    (
        LIKELY_BOILERPLATE,
        "nav navbar navigation navbox navheader navfooter docnav menu breadcrumb breadcrumbs pagination pager",
    ),
    (LIKELY_BOILERPLATE, "cookie cookies modal popup popover tooltip dropdown login signup register paywall toc"),
    (
        LIKELY_BOILERPLATE,
        "related relatedposts recommended recommendations recirc popular trending teaser teasers excerpt",
    ),
    (
        LIKELY_BOILERPLATE,
        "share sharing sharedaddy social newsletter subscribe subscription promo promotion cta donate",
    ),
    (LIKELY_BOILERPLATE, "copyright disclaimer disclosure legal colophon bio respond reply replies references reflist"),
    (LIKELY_BOILERPLATE | DECORATIVE, _ADVERTISEMENT_WORDS),
    (ASIDE, "sidebar aside rail widget"),
    (NOTE, "note tip warning caution important admonition admonitionblock callout sidebarblock"),
    (BYLINE, "masthead byline author meta metadata dateline timestamp tags hatnote"),
    (BYLINE, "bibliography biblioentry bibliomixed footnote footnotes legalnotice license licence signature"),
    (CAPTION, "caption captions figcaption cutline credit credits legende bildunterschrift didascalia"),
    (CAPTION, "thumbcaption gallerytext imagecaption imgcaption photocaption"),
    (FIGURE, "figure imageblock thumbinner gallerybox informalfigure"),
    (IMAGE_WRAPPER, "image img photo picture pic media mediaobject screenshot illustration"),
    (DECORATIVE, "avatar gravatar logo icon icons emoji smiley badge headshot"),
    (THUMBNAIL | IMAGE_WRAPPER, "thumb thumbnail"),
    (PREVIEW, "placeholder lqip blur blurred preview lowres sizer"),
    (SECTION, "section sect chapter"),
)
_CLASS_HINTS = _build_hint_table(
    (OFFSCREEN, "sr-only usa-sr-only visually-hidden visuallyhidden screen-reader-text screen-reader-only show-for-sr"),
    (
        OFFSCREEN,
        "element-invisible offscreen print-only katex-mathml mw-editsection headerlink d-print-block visible-print",
    ),
    (NOTICE, "cc-window cc-banner qc-cmp2-container fc-consent-root"),
    (BYLINE, "infobox portable-infobox equation katex-display citation"),
    (HIDDEN, "hidden hide is-hidden d-none"),
    (ARTICLE, "entry-content post-content post-body article-body article-content article__body story-body"),
)
# Names that encode a topic, a state or a page builder's grid, and so do not describe the element.
_UNINFORMATIVE_NAME = re.compile(
    r"(?:tag|category|topic|format|type|author(?=-(?!bio|box|info|desc|avatar|photo|image))|elementor|siteorigin|so)-"
    r"|(?:.*[-_])?(?:has|with|without|no|not|non|is|show)[-_]|hs_cos_wrapper|.*[:\[]"
    r"|comments?[-_](?:open|enabled|disabled|allowed|on|off)$"
)
_CONSENT = re.compile(r"(?:cookies?|consent|gdpr)[-_]*(?:ba[nr]|noti|law|consent|dialog|modal|popup|message)", re.I)
_LETTERS_ONLY = bytes(byte if byte > 127 or chr(byte).isalpha() else ord(" ") for byte in range(256))
_INNER_CAPITAL = re.compile(r"[A-Z](?<=[a-z].)")
_NOT_DISPLAYED = re.compile(r"display\s*:\s*none|visibility\s*:\s*hidden", re.IGNORECASE)
_PRESERVED_WHITESPACE = re.compile(
    r"white-?space(?:\s*:\s*|-)(?:pre|break-spaces)|\bpre-(?:wrap|line)\b", re.IGNORECASE
)
_MAX_INHERITANCE_DEPTH = 4
_COLLAPSED_WORDS = frozenset(
    {"accordion", "collapse", "collapsed", "collapsible", "expandable", "spoiler"}
    | {"tab", "tabcontent", "tabpanel", "slide", "slides", "carousel"}
)


def split_identifier(names: str) -> list[str]:
    """Split a class or id into lowercase words: `newsBox_top-2` gives news, box and top."""
    if not names.islower():
        names = _INNER_CAPITAL.sub(lambda capital: " " + capital[0], names).lower()
    # `bytes.translate` is several times faster than `str.translate`.
    return names.encode().translate(_LETTERS_ONLY).decode().split()


_HINT_KEYWORDS = {*_WORD_HINTS, *(max(split_identifier(name), key=len) for name in _CLASS_HINTS)}


def get_element_hints(node: LexborNode, attributes: dict[str, str | None] | None = None) -> int:
    hints = _TAG_HINTS.get(node.tag or "", 0)
    attributes = attributes or node.attributes
    if not attributes:
        return hints
    if classes := attributes.get("class"):
        hints |= _get_class_hints(classes)
        if len(attributes) == 1:
            return hints
    # Manuals derive section ids from headings ("related-work", "the-file-menu"), so those ids are ignored.
    if (name := attributes.get("id")) and not hints & SECTION and (classes or node.tag != "section"):
        hints |= _get_name_hints(name)
    if role := attributes.get("role") or attributes.get("itemprop"):
        hints |= _ROLE_HINTS.get(role.lower(), 0) | (CAPTION if role == "caption" else 0)
    if "hidden" in attributes or ((style := attributes.get("style")) and _NOT_DISPLAYED.search(style)):
        hints |= HIDDEN
    return hints & ~HIDDEN if hints & HIDDEN and _is_collapsed(attributes) else hints


def _is_collapsed(attributes: dict[str, str | None]) -> bool:
    """Return whether a hidden element is a section, tab or slide that the reader can open."""
    return (
        (attributes.get("hidden") or "").lower() == "until-found"
        or attributes.get("role") in ("tabpanel", "region")
        or attributes.get("aria-roledescription") == "slide"
        or not _COLLAPSED_WORDS.isdisjoint(split_identifier(f"{attributes.get('class')} {attributes.get('id')}"))
    )


def preserves_line_breaks(text_node: LexborNode) -> bool:
    """Return whether an ancestor's `style` or class preserves the line breaks in `text_node`, as in posts and chats."""
    node = text_node.parent
    for _ in range(_MAX_INHERITANCE_DEPTH):
        if node is None or not node.is_element_node:
            break
        if _PRESERVED_WHITESPACE.search(f"{node.attrs.get('style')} {node.attrs.get('class')}"):
            return True
        node = node.parent
    return False


@lru_cache(maxsize=8192)
def _get_class_hints(classes: str) -> int:
    names, hints = classes.split(), 0
    if len(names) == 1 or not _HINT_KEYWORDS.isdisjoint(split_identifier(classes)):
        for name in names:
            hints |= _get_name_hints(name)
    if hints & HIDDEN and not _COLLAPSED_WORDS.isdisjoint(split_identifier(classes)):
        return hints & ~HIDDEN
    # "hidden md:block" and "d-none d-md-block" are visible on a wide viewport.
    return hints & ~HIDDEN if ":" in classes or "-block" in classes or "-flex" in classes else hints


@lru_cache(maxsize=8192)
def _get_name_hints(name: str) -> int:
    if name in _CLASS_HINTS:
        return _CLASS_HINTS[name]
    hints = 0
    for word in split_identifier(name):
        if word in _WORD_HINTS:
            hints |= _WORD_HINTS[word]
    if hints & (LIKELY_BOILERPLATE | SITE_CHROME) and _CONSENT.search(name):
        hints |= NOTICE
    return 0 if hints and _UNINFORMATIVE_NAME.match(name) else hints
