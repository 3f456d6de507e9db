"""Language detection: the declared language, unless it is missing or the text clearly contradicts it."""

import re
from collections import defaultdict
from functools import cache

from gpulinks.pages.outline import HAN, KANA
from gpulinks.text import lexicon

SAMPLE_LENGTH = 800

_LANGUAGE_CODE = re.compile(r"\s*([a-z]{2})(?![a-z])")
_ALIASES = {"nb": "no", "nn": "no", "iw": "he", "in": "id", "jp": "ja", "cn": "zh"}

# Each script's pattern and the languages that use it, most common first.
_SCRIPTS = [
    (re.compile(f"[{letters}]+"), languages.split())
    for letters, languages in {
        HAN + KANA: "zh ja",
        "\uac00-\ud7af": "ko",
        "\u0400-\u04ff": "ru uk bg sr mk be kk ky mn tg tt uz",
        "\u0600-\u06ff": "ar fa ur ps ku sd ug",
        "\u0370-\u03ff": "el",
        "\u0590-\u05ff": "he yi",
        "\u0530-\u058f": "hy",
        "\u10a0-\u10ff": "ka",
        "\u0900-\u097f": "hi mr ne sa",
        "\u0980-\u09ff": "bn as",
        "\u0a00-\u0a7f": "pa",
        "\u0a80-\u0aff": "gu",
        "\u0b00-\u0b7f": "or",
        "\u0b80-\u0bff": "ta",
        "\u0c00-\u0c7f": "te",
        "\u0c80-\u0cff": "kn",
        "\u0d00-\u0d7f": "ml",
        "\u0d80-\u0dff": "si",
        "\u0e00-\u0e7f": "th",
        "\u0e80-\u0eff": "lo",
        "\u1000-\u109f": "my",
        "\u0f00-\u0fff": "bo",
        "\u1200-\u137f": "am ti",
        "\u1780-\u17ff": "km",
    }.items()
]
_NON_LATIN_LANGUAGES = frozenset(language for _, languages in _SCRIPTS for language in languages) - {"sr", "uz"}
"""Serbian and Uzbek are excluded because they also use the Latin script."""
_NON_LATIN = re.compile("[\u0370-\u17ff\u3040-\ud7af]+")
_KANA = re.compile(f"[{KANA}]")
# Variants whose stop lists nearly equal another language's. They are used only if declared.
_VARIANTS = {"bs": "hr", "ms": "id", "nb": "no", "nn": "no"}
_MIN_ENGLISH_FRACTION = 0.7
"""A text with this fraction of its words in the English lexicon needs no vote."""
# The non-ASCII letters of each language. They separate close languages, and those that use few stop words.
_LETTERS = {
    "az": "çəğıöşü",
    "be": "ёіўыэ",
    "bg": "иъщ",
    "ca": "àçèéíïòóúü",
    "cs": "áčďéěíňóřšťúůýž",
    "da": "åæøé",
    "de": "äöüß",
    "es": "áéíñóúü",
    "et": "äöõüšž",
    "fa": "پچژگکی",
    "ar": "ةكيىإأ",
    "fi": "äö",
    "fr": "àâçèéêëîïôœùû",
    "ga": "áéíóú",
    "gd": "àèìòù",
    "hr": "čćđšž",
    "hu": "áéíóöőúüű",
    "is": "áæðéíóöúýþ",
    "it": "àèéìòù",
    "kk": "әғқңөұүһіыэи",
    "lt": "ąčęėįšųūž",
    "lv": "āčēģīķļņšūž",
    "mk": "иѓѕјљњќџ",
    "no": "åæøé",
    "pl": "ąćęłńóśźż",
    "pt": "àáâãçéêíóôõú",
    "ro": "ăâîșşțţ",
    "ru": "иёщъыэ",
    "sk": "áäčďéíĺľňóôŕšťúýž",
    "sl": "čšž",
    "sq": "çë",
    "sr": "иђјљњћџ",
    "sv": "åäöé",
    "tr": "âçğıîöşü",
    "uk": "иґєіїщ",
    "ur": "پچژگکیٹڈڑںھہے",
    "vi": "àáâãăđèéêìíòóôõơùúưýạảấầậắếềệịọốộớờợủứự",
}
_PUNCTUATION = '.,;:!?()"“”„«»…।،'
_MIN_VOTES = 2.0
"""The votes that an undeclared language needs beyond those for English."""
_MIN_OVERRIDE_VOTES = 4.0
"""The votes that a language needs beyond twice those for the declared language."""
_ENGLISH_CONTENT_WORD_VOTES = 0.4


def detect_page_language(declaration: str | None, sample: str) -> str:
    """Return an ISO 639-1 code. `declaration` is checked against `sample`, as templates often hard-code `lang="en"`."""
    declared = _parse_language_code(declaration)
    letters = "" if sample.isascii() else "".join(_NON_LATIN.findall(sample))
    script_languages = _get_script_languages(letters)
    # Non-Latin text contains many Latin names, so a small fraction of non-Latin letters is sufficient.
    if declared and declared in script_languages and len(letters) * 50 > len(sample):
        return declared
    words = sample.lower().split()
    if script_languages and len(letters) * 5 > len(sample):
        return max(script_languages, key=_count_votes(words).__getitem__)
    if declared in (None, "en") and _is_mostly_english(words):
        return "en"
    votes = _count_votes(words)
    best_language = max(sorted(votes.keys() - _NON_LATIN_LANGUAGES), key=votes.__getitem__, default="en")
    if declared is None:
        return best_language if votes[best_language] >= _MIN_VOTES + votes["en"] else "en"
    declared_votes = votes[_VARIANTS.get(declared, declared)]
    # Serbian and Uzbek are declared for text in the Latin script too, but only Cyrillic words would vote for them.
    is_detectable = declared in _NON_LATIN_LANGUAGES or (declared != "sr" and lexicon.get_stop_words(declared))
    is_contradicted = is_detectable and votes[best_language] >= _MIN_OVERRIDE_VOTES + 2 * declared_votes
    return best_language if is_contradicted else declared


def _is_mostly_english(words: list[str]) -> bool:
    """Fast check, which decides most English pages and captions."""
    return sum(map(lexicon.load_table("english_forms").__contains__, words)) >= _MIN_ENGLISH_FRACTION * len(words)


def _count_votes(words: list[str]) -> defaultdict[str, float]:
    """Return each language's votes from the distinct stop words and letters in the lowercase `words`."""
    votes: defaultdict[str, float] = defaultdict(float)
    votes_by_word, votes_by_letter = _get_vote_tables()
    distinct_words = sorted({word.strip(_PUNCTUATION) for word in words})
    english_words = lexicon.load_table("english_forms")
    entries = [votes_by_word[word] for word in distinct_words if word in votes_by_word]
    if not (text := "".join(distinct_words)).isascii():
        entries += [votes_by_letter[letter] for letter in sorted(votes_by_letter.keys() & set(text))]
    for weight, languages in entries:
        for language in languages:
            votes[language] += weight
    english_count = sum(len(word) > 3 and word in english_words for word in distinct_words if word not in votes_by_word)
    votes["en"] += _ENGLISH_CONTENT_WORD_VOTES * english_count
    return votes


_VoteTable = dict[str, tuple[float, list[str]]]


@cache
def _get_vote_tables() -> tuple[_VoteTable, _VoteTable]:
    """Map stop words, and letters, to their weight and their languages. The more languages, the lower the weight."""
    by_word: defaultdict[str, list[str]] = defaultdict(list)
    by_letter: defaultdict[str, list[str]] = defaultdict(list)
    for language, words in lexicon.load_table("stop_words").items():
        if len(language) == 2 and language not in _VARIANTS:
            for word in words.split():
                by_word[word].append(language)
    for language, letters in _LETTERS.items():
        for letter in letters:
            by_letter[letter].append(language)
    return (
        {word: (len(codes) ** -0.3 * (0.5 if len(word) == 1 else 1), codes) for word, codes in by_word.items()},
        {letter: (len(codes) ** -0.3, codes) for letter, codes in by_letter.items()},
    )


def detect_second_language(declaration: str | None, language: str, labels: str) -> str | None:
    """Return the possible other language of a partly translated page, or None.

    `labels` is a sample of the title and captions, which are often translated first.
    """
    if (declared := _parse_language_code(declaration)) and declared != language:
        return declared
    if language != "en":
        return "en"
    if declared or not labels or labels.count(" the ") > 2:  # Fast path for most pages.
        return None
    label_language = detect_page_language(None, labels)
    return label_language if label_language != language else None


def detect_text_language(text: str, first: str, second: str | None) -> str:
    """Return `first`, unless the script or the stop words of `text` indicate `second`."""
    if second is None:
        return first
    sample = text[:SAMPLE_LENGTH]
    if not sample.isascii() and _NON_LATIN.search(sample):
        return second if second in _NON_LATIN_LANGUAGES and first not in _NON_LATIN_LANGUAGES else first
    if first in _NON_LATIN_LANGUAGES and second == "en":
        return second
    words = set(sample.lower().split())
    first_words, second_words = lexicon.get_stop_words(first), lexicon.get_stop_words(second)
    return second if len(words & second_words - first_words) > 2 * len(words & first_words - second_words) else first


def _parse_language_code(declaration: str | None) -> str | None:
    code = _LANGUAGE_CODE.match((declaration or "").lower())
    return _ALIASES.get(code[1], code[1]) if code else None


def _get_script_languages(letters: str) -> list[str]:
    if not letters:
        return []
    if len(_KANA.findall(letters)) * 10 > len(letters):
        return ["ja"]
    return next((names for script, names in _SCRIPTS if len(script.sub("", letters)) * 2 < len(letters)), [])
