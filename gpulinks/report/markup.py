"""Preparing untrusted page text for HTML: truncation, word highlighting and link validation."""

import html
import re
from collections.abc import Collection, Iterator
from urllib.parse import urlsplit

from markupsafe import Markup

from gpulinks.text.analyzer import Analyzer
from gpulinks.text.tokens import UNSPACED_SCRIPT, tokenize_text

# Control characters, bidirectional overrides (which change the display order) and surrogates.
_UNSAFE_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_WEB_URL = re.compile(r"https?://[^\s\\]{1,2000}", re.IGNORECASE)


def truncate_text(text: str | None, max_length: int) -> str:
    """Truncate to `max_length` characters plus an ellipsis, and remove unsafe characters.

    The cut is at a word boundary if there is one in the last fifth.
    """
    text = text or ""
    if len(text) > max_length:
        space_index = text.rfind(" ", max_length * 4 // 5, max_length + 1)
        text = f"{text[: space_index if space_index > 0 else max_length]}…"
    return _UNSAFE_CHARACTERS.sub("", text)


def get_safe_url(url: str | None) -> str | None:
    """Return `url` if it is a plain HTTP(S) URL, else None. A link to a local page would run its scripts from disk."""
    if not url or not _WEB_URL.fullmatch(url) or _UNSAFE_CHARACTERS.search(url):
        return None
    try:
        parts = urlsplit(url)
    except ValueError:
        return None
    # User information can spoof the host, as in "https://bank.example@other.example".
    return url if parts.hostname and "@" not in parts.netloc else None


def find_shared_words(first: str, second: str, analyzer: Analyzer, language: str) -> set[str]:
    """Return the surface forms, from either text, of the stems that occur in both."""
    stems = [_map_words_to_stems(text, analyzer, language) for text in (first, second)]
    shared_stems = set(stems[0].values()) & set(stems[1].values())
    return {word for words in stems for word, stem in words.items() if stem in shared_stems}


def highlight_words(text: str, words: Collection[str]) -> Markup:
    """Escape `text`, and wrap each occurrence of `words` in `<mark>`."""
    fragments, position = [], 0
    spans = (span for word in words for span in _find_word_spans(text.replace("’", "'"), word))
    for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
        if start >= position:
            fragments += [html.escape(text[position:start]), f"<mark>{html.escape(text[start:end])}</mark>"]
            position = end
    return Markup("".join([*fragments, html.escape(text[position:])]))


def _map_words_to_stems(text: str, analyzer: Analyzer, language: str) -> dict[str, int]:
    words = list(set(tokenize_text(text)))
    terms = analyzer.extract_link_terms(words, language)
    ids, offsets = terms.ids.tolist(), terms.offsets.tolist()
    return {word: ids[start] for word, start, end in zip(words, offsets, offsets[1:], strict=False) if start < end}


def _find_word_spans(text: str, word: str) -> Iterator[tuple[int, int]]:
    """Yield whole-word matches of `word`. Compiling a regex per card would take longer than its thumbnail."""
    start = -1
    while (start := text.find(word, start + 1)) >= 0:
        end = start + len(word)
        if UNSPACED_SCRIPT.match(word) or not (text[start - 1 : start].isalnum() or text[end : end + 1].isalnum()):
            yield start, end
