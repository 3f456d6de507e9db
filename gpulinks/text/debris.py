"""Markup, citation and measurement fragments, which are never tags."""

import re

_DEBRIS_WORDS = frozenset(
    word
    for words in (
        "et al ibid idem cf viz eg ie etc pp vol vols eds pl doi isbn issn pmid arxiv",
        "mm cm km kg mg ml oz lb lbs tsp tbsp ft px pt kb mb gb",
        "nbsp quot lt gt href src http https www org html htm php",
        "mathbf mathrm mathbb mathcal mathit mathsf boldsymbol displaystyle textbf textit frac sqrt cdot ldots infty",
    )
    for word in words.split()
)
# These are also names: Al Gore, Xi Jinping.
_NAMES = frozenset({"Al", "Xi", "ET", "ML", "GB", "GT"})
_ROMAN_NUMERAL_OR_QUANTITY = re.compile(
    r"(?=..)x{0,3}(?:ix|iv|v?i{0,3})|\d+(?:[kcmnµμ]?(?:m|g|l|v|a|w|hz)|[kmg]b|px|pt|ft|in|oz|lbs?|h\d*|min|ms|[ap]m)"
)

# Each alternative has a bounded length.
_MARKUP = re.compile(
    r"\\(?:\(.{0,400}?\\\)|\[.{0,400}?\\\]|begin\{.{0,800}?\\end\{[\w*]+\})"  # TeX math
    r"|\\(?<![\w:]\\)[A-Za-z]+(?:\{[^{}]{0,80}\})?"  # A TeX command, but not part of a Windows path.
    r"|\$(?=\$?[^$]{0,400}?[\\^_])(?!\d+[\s,.])\$?[^$]{1,400}\$\$?"
    r"|\{\\displaystyle(?:[^{}]|\{(?:[^{}]|\{[^{}]{0,80}\}){0,200}+\}){0,400}+\}"
    r"|</?(?:a|b|br|div|em|i|img|p|span|strong|sub|sup)(?:\s[^<>]{0,400})?/?>|&#?\w{2,8};"
    r"|\[(?:edit|[a-z ]{0,30} needed|(?:note |nb )?\d{1,3}|[a-z]{1,12}\?)\]"
)
_AUTHORS = re.compile(r"\b[^\W\d]{2,30}+,? et\.? al\b\.?")
_MIN_CODE_SIGNS = 3
_MAX_CHARACTERS_PER_CODE_SIGN = 50


def is_debris(token: str, lowercase: str) -> bool:
    return token not in _NAMES and (lowercase in _DEBRIS_WORDS or bool(_ROMAN_NUMERAL_OR_QUANTITY.fullmatch(lowercase)))


def remove_markup(text: str) -> str:
    """Remove TeX, HTML source, editorial marks such as "[citation needed]", and "NAME et al." from `text`."""
    if " et al" in text or " et. al" in text:
        text = _AUTHORS.sub(" ", text)
    # Substring searches are many times faster than a regular expression.
    may_have_markup = "\\" in text or "$" in text or "<" in text or "&" in text or "[" in text
    return _MARKUP.sub(" ", text) if may_have_markup else text


def is_source_code(text: str) -> bool:
    """Return whether `text` is dense with assignments, calls and identifiers, as a listing or a formula is."""
    if "=" not in text:
        return False
    sign_count = sum(map(text.count, ("=", "_", "()", "{")))
    return sign_count >= max(_MIN_CODE_SIGNS, len(text) / _MAX_CHARACTERS_PER_CODE_SIGN)
