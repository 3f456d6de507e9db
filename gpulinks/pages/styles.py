"""The parts of CSS that determine a page's images: backgrounds, custom properties and responsive visibility."""

import re
from functools import cached_property

from selectolax.lexbor import LexborHTMLParser

from gpulinks.pages.hints import split_identifier
from gpulinks.pages.limits import check_url_length

VIEWPORT_WIDTH = 1280
"""In CSS pixels. Pages are read as on a screen of this width with a light color scheme."""
_PIXELS_PER_EM = 16

_URL = r"""url\(\s*+(?:"([^"]*+)"|'([^']*+)'|([^"'()]*+)\))"""
CSS_URL = re.compile(_URL, re.IGNORECASE)
# A data URL contains semicolons, so a value ends only at a semicolon outside quotes and `url()`.
_DECLARATION = re.compile(r"""(?<![\w-])([\w-]++)\s*+:((?:"[^"]*+"|'[^']*+'|url\([^"'()]*+\)|[^;])*+)""", re.IGNORECASE)
_VARIABLE_USE = re.compile(r"var\(\s*+(--[\w-]++)")
_VARIABLE_DEFINITION = re.compile(rf"--(?<![\w-]--)([\w-]++)\s*+:\s*+{_URL}")
_NON_IMAGE_VARIABLE = re.compile(r"mask|icon|cursor|placeholder|lqip|blur")
_COMMENT = re.compile(r"/\*.*?(?:\*/|\Z)", re.DOTALL)
_RULE_TOKEN = re.compile(r"([^{}]*+)([{}]|\Z)")
_DISPLAY = re.compile(r"display\s*+:\s*+(\w+)")
_DISPLAY_NONE = re.compile(r"display\s*+:\s*+none")
_CLASS_NAME = re.compile(r"\.([\w-]++)(?=\s*+(?:,|$))")
_CLASS_SELECTOR = re.compile(r"(?:[.#]?[\w-]++[\s>]++)?\w*+\.([\w-]++)")
_WIDTH_CONDITION = re.compile(r"(?:(min|max)-width\s*+:|width\s*+([<>])=?)\s*+(\d{1,6}(?:\.\d{1,6})?)(r?em)?")

# Utility classes that hide an element on a wide or light screen: Tailwind, Bootstrap, Foundation, Bulma and others.
_HIDDEN_WHEN_WIDE = re.compile(
    r"(?:^|\s)(?:(?:sm|md|lg|xl):hidden|dark:(?:block|inline|inline-block|flex)|d-(?:sm|md|lg|xl)-none"
    r"|visible-(?:xs|sm|phone)[\w-]{0,14}|hidden-(?:md|lg)(?:-up)?|show-for-small-only|hide-for-(?:medium|large)"
    r"|[\w-]{0,30}(?:hid(?:e|den)[-_](?:on[-_])?(?:desktop|pc)|(?:desktop|pc)[-_]hid(?:e|den)"
    r"|(?:only|show|visible)[-_](?:on[-_])?(?:mobile|sp|dark)|(?:mobile|sp|dark)[-_]only))(?!\S)"
)
_NEGATIONS = frozenset({"hide", "hidden", "no", "not", "none"})
_ALTERNATE_WORDS = frozenset({"mobile", "mob", "phone", "smartphone", "sp", "tablet", "dark"})


class StyleSheets:
    """The `<style>` elements of a page. They are parsed on first use, which most pages never reach."""

    def __init__(self, tree: LexborHTMLParser) -> None:
        self._tree = tree

    def get_background_url(self, style: str) -> str | None:
        """Return the topmost background image in a `style` attribute, else the image of a custom property in it."""
        background, own_variables = "", {}
        for name, value in _DECLARATION.findall(style):
            if name.startswith("--"):
                if match := CSS_URL.search(value):
                    own_variables[name] = get_matched_url(match)
            elif name.lower() in ("background", "background-image"):
                background = value
        if match := CSS_URL.search(background):
            return get_matched_url(match)
        for name in _VARIABLE_USE.findall(background):
            if url := own_variables.get(name) or self._variables.get(name):
                if not url.startswith("data:"):
                    check_url_length(url)
                return url
        return next((url for name, url in own_variables.items() if not _NON_IMAGE_VARIABLE.search(name)), None)

    def hides_classes(self, classes: str) -> bool:
        """Return whether a rule sets `display: none` on one of `classes` at `VIEWPORT_WIDTH`."""
        names = self._possibly_hidden_classes.intersection(classes.split())
        return bool(names) and not self._hidden_classes.isdisjoint(names)

    @cached_property
    def _text(self) -> str:
        return "\n".join(node.text() for node in self._tree.tags("style"))

    @cached_property
    def _variables(self) -> dict[str, str]:
        return {"--" + name: "".join(urls).strip() for name, *urls in _VARIABLE_DEFINITION.findall(self._text)}

    @cached_property
    def _possibly_hidden_classes(self) -> set[str]:
        """The classes in the selectors of all `display: none` rules, which are found without parsing the others."""
        chunks = _DISPLAY_NONE.split(self._text)[:-1]
        selectors = (chunk.rpartition("{")[0].rpartition("}")[2] for chunk in chunks)
        return {name for selector in selectors for name in _CLASS_NAME.findall(selector)}

    @cached_property
    def _hidden_classes(self) -> set[str]:
        is_hidden: dict[str, bool] = {}
        open_rules: list[tuple[str, bool]] = [("", True)]
        for text, brace in _RULE_TOKEN.findall(_COMMENT.sub("", self._text)):
            if brace == "{":
                prelude = text.rpartition(";")[2].strip()
                applies = not prelude.startswith("@media") or _matches_media_query(prelude)
                open_rules.append((prelude, applies and open_rules[-1][1]))
            elif len(open_rules) > 1:
                prelude, applies = open_rules.pop()
                if applies and (display := _DISPLAY.search(text)):
                    matches = (_CLASS_SELECTOR.fullmatch(selector.strip()) for selector in prelude.split(","))
                    is_hidden.update((match[1], display[1] == "none") for match in matches if match)
        return {name for name, value in is_hidden.items() if value}


def get_matched_url(match: re.Match[str]) -> str:
    """Return the URL of a `CSS_URL` match."""
    return "".join(match.groups("")).strip()


def _matches_media_query(queries: str) -> bool:
    """Evaluate a media query list at `VIEWPORT_WIDTH`. Conditions other than width, print and dark are true."""
    return any(
        "print" not in query
        and "dark" not in query
        and all(
            (float(size) * (_PIXELS_PER_EM if unit else 1) <= VIEWPORT_WIDTH) == (bound == "min" or operator == ">")
            for bound, operator, size, unit in _WIDTH_CONDITION.findall(query)
        )
        for query in queries.split(",")
    )


def has_hiding_utility_class(classes: str) -> bool:
    return bool(_HIDDEN_WHEN_WIDE.search(classes))


def has_alternate_class_name(classes: str) -> bool:
    """Return whether a class, such as `hero-mobile`, names a small screen or a dark theme."""
    names = (split_identifier(name) for name in classes.split() if ":" not in name)
    return any(not _ALTERNATE_WORDS.isdisjoint(words) and _NEGATIONS.isdisjoint(words) for words in names)
