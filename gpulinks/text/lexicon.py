"""Word classes, and the lookup tables that scripts/build_lexicon.py generates. Each table is loaded on first use."""

import gzip
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cache, cached_property, lru_cache
from itertools import chain
from operator import attrgetter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

DATA_DIRECTORY = Path(__file__).with_name("data")
_PLURAL_ENDINGS = (("s", ""), ("es", ""), ("ies", "y"), ("men", "man"))
_MIN_COMPOUND_PART_LENGTH = 3
_NO_FOLLOWERS: frozenset[str] = frozenset()


class WordClass(StrEnum):
    """A word's possible parts of speech, as one character, so that regular expressions can match class sequences."""

    BREAK = "!"
    ARTICLE = "a"
    """A determiner that cannot precede a plural."""
    DETERMINER = "d"
    NUMBER = "9"
    PREPOSITION = "p"
    OF = "o"
    TO = "t"
    SUBJECT = "s"
    """A pronoun or modal that precedes a verb."""
    AUXILIARY = "x"
    CONJUNCTION = "c"
    OTHER = "_"
    """Any other stop word, or an adverb."""
    NOUN = "N"
    PLURAL = "P"
    POSSESSIVE = "O"
    MOSTLY_NOUN = "n"
    MOSTLY_PLURAL = "z"
    MOSTLY_VERB = "v"
    MOSTLY_VERB_S = "w"
    MOSTLY_PARTICIPLE = "g"
    RARELY_NOUN = "u"
    """A stop word such as "can" or "mine"."""
    NOUN_OR_ADJECTIVE = "m"
    MOSTLY_ADJECTIVE = "j"
    MAYBE_NAME = "C"
    """A capitalized word that is otherwise rarely a noun."""
    UNCERTAIN = "l"
    """A lowercase German word, or a Japanese word that ends in hiragana: a noun only if the text has no other."""
    CHARACTER = "k"
    """A single Han character: a noun, unless a Japanese verb ending follows it."""
    ENDING = "e"
    VERB = "V"
    PARTICIPLE = "G"
    ADJECTIVE = "J"
    DEBRIS = "#"
    """A unit, numeral or markup fragment. It may end a phrase, as in "world war ii", but is no tag by itself."""


STOP_CLASSES = "!ad9potsxce_"


@dataclass(slots=True)
class Word:
    word_class: str
    text: str
    """The lowercase form."""
    noun: str = ""
    """The word's tag if it is a noun in context; empty if it is never a noun."""
    term: bytes = b""
    """The 8-byte hash of the stem; empty unless the word is a noun, verb or adjective."""
    followers: frozenset[str] = frozenset()
    """The nouns that complete a phrase when they follow this word."""


@dataclass(frozen=True)
class WordSequence:
    """The words of T texts, dictionary-encoded: token i is `words[indexes[i]]`."""

    words: list[Word]
    indexes: NDArray[np.int64]
    """[tokens]"""
    offsets: NDArray[np.int64]
    """[T + 1]: the first token of each text, then the token count."""

    @classmethod
    def from_lists(cls, texts: Sequence[Sequence[Word]]) -> "WordSequence":
        words = list(chain.from_iterable(texts))
        return cls(words, np.arange(len(words)), np.cumsum([0, *map(len, texts)]))

    def gather_attribute(self, name: str) -> NDArray[np.object_]:
        """Return [tokens]: the attribute `name` of each token's word."""
        return np.fromiter(map(attrgetter(name), self.words), object, len(self.words))[self.indexes]

    @cached_property
    def classes(self) -> NDArray[np.uint8]:
        """[tokens]: the ASCII code of each token's `WordClass`."""
        return np.frombuffer("".join(map(attrgetter("word_class"), self.words)).encode(), np.uint8)[self.indexes]


@cache
def load_table(name: str) -> dict[str, str]:
    cells = iter(
        gzip.decompress((DATA_DIRECTORY / f"{name}.tsv.gz").read_bytes()).decode().replace("\n", "\t").split("\t")
    )
    return dict(zip(cells, cells, strict=True))


@cache
def get_stop_words(*languages: str) -> frozenset[str]:
    return frozenset(word for language in languages for word in load_table("stop_words").get(language, "").split())


@cache
def _get_sorted_phrases() -> list[str]:
    return list(load_table("english_phrases"))


@lru_cache(maxsize=1 << 14)
def get_phrase_followers(text: str) -> frozenset[str]:
    """Return the remainders of the phrases that start with the word `text`, by binary search in the sorted table."""
    phrases = _get_sorted_phrases()
    start = bisect_left(phrases, prefix := f"{text} ")
    if start == len(phrases) or not phrases[start].startswith(prefix):
        return _NO_FOLLOWERS
    matches = phrases[start : bisect_left(phrases, f"{text}!", start)]
    return frozenset([phrase[len(text) + 1 :] for phrase in matches])


def look_up_word(text: str, forms: dict[str, str]) -> tuple[str, str, str]:
    """Return an English word's class, noun lemma and stemmer input. Unknown words are nouns.

    A value of `forms` is a class character, followed by "NOUN/BASE" if these differ from the word itself.
    """
    if entry := forms.get(text):
        noun, _, base = entry[1:].partition("/")
        return entry[0], noun or text, base or text
    for ending, replacement in _PLURAL_ENDINGS:
        if text.endswith(ending) and forms.get(singular := text.removesuffix(ending) + replacement):
            return WordClass.PLURAL, singular, singular
    if text.endswith("s") and not text.endswith(("ss", "us", "is")) and _is_compound(text[:-1], forms):
        return WordClass.PLURAL, text[:-1], text[:-1]
    return WordClass.NOUN, text, text


def is_english(text: str) -> bool:
    forms = load_table("english_forms")
    return text in forms or look_up_word(text, forms)[0] == WordClass.PLURAL


def _is_compound(text: str, forms: dict[str, str]) -> bool:
    """Return whether `text` is a concatenation of two known words, such as "smartphone" or "dataset"."""
    split_indexes = range(_MIN_COMPOUND_PART_LENGTH, len(text) - _MIN_COMPOUND_PART_LENGTH + 1)
    return any(text[:index] in forms and text[index:] in forms for index in split_indexes)
