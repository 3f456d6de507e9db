"""Tokenization in any script, word extraction from file names, and sentence splitting."""

import re
import unicodedata
from functools import lru_cache
from itertools import pairwise
from urllib.parse import unquote

from gpulinks.text import lexicon

MAX_WORD_LENGTH = 48
"""Longer tokens are hashes, URLs or noise."""

# `\w` excludes combining marks, which many scripts use inside words.
_COMBINING_MARKS = (
    "\u0300-\u036f\u05b0-\u05bd\u064b-\u065f\u0900-\u0963\u0966-\u0ece\u102b-\u103e\u17b6-\u17d3\u200c\u200d"
)
_WORD = rf"[^\W_][\w{_COMBINING_MARKS}]*"
_TOKEN = re.compile(rf"(?:[A-Za-z]\.){{2,}}|{_WORD}(?:'{_WORD})*|[^\s'\"“”-]")
_URL_OR_EMAIL = re.compile(r"(?:https?://|www\.)[!-~]+|(?<![\w.+-])[\w.+-]+@[\w-]+\.[\w.-]+", re.ASCII)
_CHARACTER_REPLACEMENTS = str.maketrans(
    {"’": "'", "‘": "'", "‐": "-", "_": " ", "\u00ad": None, "\u2060": None, "\ufeff": None}
)

# Thai, Lao, Burmese, Khmer, kana and Han.
UNSPACED_SCRIPT = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30ff\u3400-\u9fff\uff66-\uff9f]")
_KATAKANA = "[\u30a1-\u30fa\u30fc]"
# ICU splits an unknown loanword into single letters and any dictionary words that it contains: ダイ ア ログ.
_SPLIT_LOANWORD = re.compile(
    rf"(?<={_KATAKANA}) (?=[ンーッァィゥェォャュョ])"  # No word starts with these characters.
    rf"|(?<= {_KATAKANA})(?<!ン) (?={_KATAKANA})"
    rf"|(?<= {_KATAKANA}{{2}}) (?={_KATAKANA} )"
    rf"|(?<={_KATAKANA}) (?={_KATAKANA} (?!{_KATAKANA}))"
)
# Suffixes that derive a new noun from the preceding word: 服务 器 is "server", not "service" and "vessel".
_NOUN_SUFFIXES = "器机機员員者师師馆館区區包夹线線站场場室厂廠店院园園库庫率性化型式"
_SPLIT_NOUN = re.compile(f"(?<= )([\u3400-\u9fff]+) (?=[{_NOUN_SUFFIXES}] )")

_EXTENSIONS = re.compile(r"(?:\.(?:jpe?g|jfif|png|gif|webp|avif|bmp|tiff?|svg|heic|php|aspx?))+$", re.IGNORECASE)
_UUID = re.compile(r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}", re.IGNORECASE)
# Part of a hash, but not "1969" or "cafe2"; or a token that alternates between letters and digits three times.
_SERIAL_NUMBER = re.compile(r"(?!\d{4}$|[a-f]{3,}\d\d?$)(?=[a-f]*\d)[\da-f]+|(?:\D*+\d++(?=\D)){3}.*", re.IGNORECASE)
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_ALPHANUMERIC_RUN = re.compile(r"[^\W_]+")
_WORD_OR_YEAR = re.compile(r"[^\W\d_]{2,}|[^\x00-\x7f]|(?<![\dx])(?:1[4-9]|20)\d\d(?![\dx])")
_CAMERA_WORDS = frozenset({"img", "dsc", "dscn", "dscf", "pxl", "scaled", "px", "jpg", "jpeg", "png"})
_MAX_NAME_LENGTH = 255
_MAX_ABBREVIATION_LENGTH = 2

_ABBREVIATIONS = "Mr Mrs Ms Dr Prof St Mt Gen Gov Sen Rev Jr Sr Fig No vs ca"
_NOT_AFTER_ABBREVIATION = "".join(
    rf"(?<!\b{abbreviation}\.)" for abbreviation in [*_ABBREVIATIONS.split(), "[A-Z]", r"e\.g", r"i\.e"]
)
# The pattern starts with one character class, so `re` can scan directly for those characters.
_SENTENCE_END = re.compile(
    rf"""[.!?…।؟。！？\n](?:(?<=[。！？])[。！？]*[」』”）]?|(?<=\n)|(?=["'”’)\]]?\s){_NOT_AFTER_ABBREVIATION}\S?)"""
)


def normalize_text(text: str) -> str:
    """Normalize ligatures, full-width forms and apostrophes."""
    # NFKC decomposes the Thai vowel AM, so recompose it.
    return unicodedata.normalize("NFKC", text).replace("\u0e4d\u0e32", "\u0e33").translate(_CHARACTER_REPLACEMENTS)


def lowercase_token(token: str) -> str:
    return token.replace("İ", "i").lower()


def tokenize_text(text: str) -> list[str]:
    """Return words and punctuation. Hyphens and quotation marks are only separators; a URL or email becomes "."."""
    if text.isascii():
        if text.isalnum():
            return [text]
        if text[:-1].isalnum() and text[-1] in ",.;:)!?":
            return [text[:-1], text[-1]]
    text = _URL_OR_EMAIL.sub(".", normalize_text(text))
    return _TOKEN.findall(insert_word_breaks(text) if UNSPACED_SCRIPT.search(text) else text)


def insert_word_breaks(text: str) -> str:
    """Insert spaces between words with ICU's dictionaries, then rejoin the words that ICU oversegments."""
    from icu4py.breakers import WordBreaker

    spaced = " ".join(["", *WordBreaker(text.encode(errors="replace").decode(), ""), ""])
    return _SPLIT_NOUN.sub(_join_unless_stop_word, _SPLIT_LOANWORD.sub("", spaced))


def _join_unless_stop_word(match: re.Match[str]) -> str:
    return match[0] if match[1] in lexicon.get_stop_words("zh") else match[1]


@lru_cache(maxsize=1024)  # Linking and tagging each need the words of a batch's images.
def extract_file_name_words(image_reference: str) -> str:
    """Return the words and years in the file name of a path or URL, without extension, sizes and serial numbers."""
    if image_reference.startswith("data:"):
        return ""
    path = image_reference.partition("?")[0].partition("#")[0]
    name = _EXTENSIONS.sub("", unquote(path).rpartition("/")[2][:_MAX_NAME_LENGTH])
    parts = " ".join(
        part for part in _ALPHANUMERIC_RUN.findall(_UUID.sub(" ", name)) if not _SERIAL_NUMBER.fullmatch(part)
    )
    words = _WORD_OR_YEAR.findall(_CAMEL_CASE_BOUNDARY.sub(" ", parts))
    return " ".join(word for word in words if word.lower() not in _CAMERA_WORDS)


def partition_file_name_words(name: str, language: str) -> tuple[str, str, str]:
    """Partition the words of `name` into English words, names and foreign words, and others (mostly abbreviations)."""
    english: list[str] = []
    names: list[str] = []
    others: list[str] = []
    for word in name.split():
        text = word.lower()
        if not word.isascii() or (language != "en" and text in lexicon.get_stop_words(language)):
            names.append(word)
        elif text in lexicon.get_stop_words("en") or (
            len(word) > _MAX_ABBREVIATION_LENGTH and lexicon.is_english(text)
        ):
            english.append(word)
        else:
            (others if word.islower() else names).append(word)
    return " ".join(english), " ".join(names), " ".join(others)


def split_sentences(text: str) -> list[str]:
    """Split `text` after sentence punctuation and at line breaks, but not after initials or common abbreviations."""
    boundaries = [0, *map(re.Match.end, _SENTENCE_END.finditer(text)), len(text)]
    return [sentence for start, end in pairwise(boundaries) if (sentence := text[start:end].strip())]
