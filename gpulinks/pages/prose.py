"""Distinguish prose from text that is never a link: notices, credits, citations, formulas, menus and name lists."""

import re

from gpulinks.pages.outline import PROSE, TextRun

_MAX_LINK_DENSITY = 0.8
_MAX_NOTICE_WORDS = 80
_MAX_CREDIT_WORDS = 45
_NOTICE_START = re.compile(
    r"©|Copyright (?:©|\(c\)|\d{4})|Permission is (?:hereby )?granted"
    r"|(?:Except where|Unless) otherwise (?:noted|stated)"
    r"|(?:We|This (?:web ?)?site|Our (?:web ?)?site)(?: \w+){0,3} (?:uses?|stores?) cookies"
)
_CREDIT_START = re.compile(
    r"[(\[]?(?:(?:\w+ )?(?:photo(?:graph)?|image|picture|illustration|foto|bild)s?"
    r"(?: credits?| sources?| courtesy| (?:provided |taken )?by (?-i:[A-Z@])| via | ?©)"
    r"|(?:photo|image|foto|bild|credit|source|quelle|fuente|licen[cs]e)s? ?: ?\S"
    r"|(?:last (?:updated|modified|edited)|posted (?:on|by|in)|published (?:on|by)) )",
    re.IGNORECASE,
)
_LICENSE = re.compile(
    r"(?:^(?:\S+ ){0,4}(?:work|page|content|text|site|article|post|document|image|photo|material)\w* "
    r"(?:\S+ ){0,8}|[,.] )"
    r"(?:licen[cs]ed|available|released|distributed|used) under .{0,40}(?:licen[cs]e|creative commons|cc[ -]?(?:by|0))",
    re.IGNORECASE,
)
_CITATION_START = re.compile(
    r"[\^↑] |(?:\[\w{1,12}\] |\d{1,3}\. )?(?:[A-Z][\w'’-]+, (?:[A-Z]\.|[A-Z]\w+(?: [A-Z]\.|[.;]| \(\d{4}))"
    r"|(?:[A-Z]\.[ -]?){1,3}[A-Z][\w'’-]+(?:,| and| et al\.) (?:[A-Z]\.|[\"“]))"
)
_YEAR = re.compile(r"[ (](?:1[5-9]|20)\d\d[a-z]?[).,;]")
_DISPLAY_FORMULA_STARTS = ("$$", "\\[", "\\begin{", "{\\displaystyle")
_TEX_COMMAND = re.compile(r"\\[a-zA-Z]+")
_PLAIN_WORD = re.compile(r"(?<!\S)[^\W\d_]{2,}[,.:;]?(?!\S)")
_MENU_SEPARATOR = re.compile(r"[|·•»›]")
_MIN_MENU_LINK_DENSITY = 0.4
_MAX_MENU_ENTRY_WORDS = 4
"""The mean word count per entry, including its separator."""
_MIN_NAME_FRACTION = 0.7
_SENTENCE_ENDS = tuple(".!?:…。！？：؟।")
_CLOSING_MARKS = "\"'”’»)]」』 "


def is_prose(run: TextRun) -> bool:
    """Return whether `run`, of any length, is running text."""
    if run.block.style != PROSE or run.link_density >= _MAX_LINK_DENSITY or run.is_caption:
        return False
    text = run.text
    if "\\" in text and _is_formula(text):
        return False
    if not text.endswith(_SENTENCE_ENDS) and (_is_menu(run) or _is_name_list(run)):
        return False
    return run.word_count > _MAX_NOTICE_WORDS or not _is_metadata(text, run.word_count)


def is_sentence(text: str) -> bool:
    """Return whether `text` ends with sentence punctuation or a colon."""
    return text.rstrip(_CLOSING_MARKS).endswith(_SENTENCE_ENDS)


def _is_metadata(text: str, word_count: int) -> bool:
    """Detect notices, credits and citations by their text, since many pages do not mark them up."""
    if (
        _NOTICE_START.match(text)
        or "ll rights reserved" in text
        or (_CITATION_START.match(text) and _YEAR.search(text))
    ):
        return True
    return word_count <= _MAX_CREDIT_WORDS and bool(
        _CREDIT_START.match(text) or (" under " in text and _LICENSE.search(text))
    )


def _is_formula(text: str) -> bool:
    if text.startswith(_DISPLAY_FORMULA_STARTS) and text.rstrip(".,").endswith(("$$", "\\]", "}")):
        return True
    return len(_TEX_COMMAND.findall(text)) > len(_PLAIN_WORD.findall(text))


def _is_menu(run: TextRun) -> bool:
    link_count = len(run.links or ()) if run.link_density > _MIN_MENU_LINK_DENSITY else 0
    entry_count = max(len(_MENU_SEPARATOR.findall(run.text)) + 1, link_count)
    return entry_count > 2 and run.word_count <= _MAX_MENU_ENTRY_WORDS * entry_count


def _is_name_list(run: TextRun) -> bool:
    if run.word_count < 8 or ". " in run.text:
        return False
    return sum(word.istitle() for word in run.text.split()) > _MIN_NAME_FRACTION * run.word_count
