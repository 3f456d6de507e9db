"""Rule-based noun detection from the classes of adjacent words, and phrase matching."""

import re
from itertools import pairwise
from operator import contains

import numpy as np
from numpy.typing import NDArray

from gpulinks.text import lexicon
from gpulinks.text.lexicon import WordClass, WordSequence

# Each rule matches one word's `WordClass`, with lookarounds on the adjacent classes.
_OPENS_PHRASE = "ad9poOJjmC"
_SINGULAR = "Nn"
_NOUN_LIKE = "NPOnzvmjCJ"
_NOUN_RULES = (
    "k(?!e)",
    # "plants", but not "we plant", "to plant a tree" or "a man plants a tree"
    "n(?<!sn)(?:(?<![tc!NP_]n)|(?![ad]))",
    f"z(?<![sa]z)(?:(?<![{_SINGULAR}c_]z)|(?![ad]))",
    # "a sink", "bathroom sink", "toilet and sink", but not "boats sink" or "Click the button"
    f"v(?<=[{_OPENS_PHRASE}]v)",
    f"v(?<=[{_SINGULAR}vG!]v)(?![ad])",
    "v(?:(?<=[NPnz]cv)(?=[!cx])|(?=o))",
    # "two bears", "bathroom sinks.", but not "this shows" or "a man stands near"
    "w(?<=[d9poOJjmCG!]w)(?![ad])",
    "w(?<![sa]w)(?=[oxcG])",
    "w(?<=[cV]w)(?=!)",
    # "the crossing of", but not "a man crossing" or "the crossing guard"
    f"g(?<=[adO]g)(?![{_NOUN_LIKE}])",
    "g(?<=[Jj]g)(?=[!ox])",
    # "a can", "trash can."
    "u(?<=[adOJj]u)(?![_xVv])",
    "u(?<=[Nn]u)(?=[!op])",
    # "an orange on a plate", but not "an orange cat" or "is orange"
    f"m(?<![x_]m)(?![{_NOUN_LIKE}]|c[Jj])(?<![Jj]cm)",
    "j(?<=[ad]j)(?=[opx]|!+$)",
    # "Governor Brown" and "Drew was", but not "Brown dogs" or "How to Create a Site"
    f"C(?<![!s]C)(?![ad{_NOUN_LIKE}]|c[Jj])",
    "C(?=[xV])",
)
# Each rule starts with a literal, so `re` can scan directly for those. Unambiguous nouns need no rule.
_NOUN = re.compile("|".join(_NOUN_RULES).encode(), re.MULTILINE)
_IS_NOUN = np.array([chr(code) in (WordClass.NOUN, WordClass.PLURAL, WordClass.POSSESSIVE) for code in range(256)])
_IS_KEYWORD = np.array([chr(code) not in (WordClass.MOSTLY_PARTICIPLE, WordClass.DEBRIS) for code in range(256)])
_PADDING = 4
"""All texts are matched in one pass, each as a line "!!CLASSES!"."""
_MAX_KEYWORDS = 3
_MAX_PHRASE_WORDS = 4


def mark_nouns(sequence: WordSequence) -> NDArray[np.bool_]:
    """Return [tokens]: whether each token is a noun in its context."""
    offsets = sequence.offsets
    shifts = _PADDING * np.arange(len(offsets) - 1) + 2
    positions = np.arange(offsets[-1]) + shifts.repeat(np.diff(offsets))
    lines = np.full(offsets[-1] + _PADDING * len(shifts), ord(WordClass.BREAK), np.uint8)
    lines[positions] = sequence.classes
    lines[offsets[1:] + shifts + 1] = ord("\n")
    return _IS_NOUN[np.frombuffer(_NOUN.sub(WordClass.NOUN.encode(), lines.tobytes()), np.uint8)[positions]]


def extract_tags(sequence: WordSequence, is_noun: NDArray[np.bool_]) -> list[list[str]]:
    """Return each text's phrases and the lemmas of the tokens that `is_noun` [tokens] marks, in text order."""
    offsets, lengths = sequence.offsets, np.diff(sequence.offsets)
    text_indexes = np.arange(len(lengths)).repeat(lengths)
    # A query or label is too short to provide grammatical context.
    is_keywords = (lengths <= _MAX_KEYWORDS) & (np.bincount(text_indexes[is_noun], minlength=len(lengths)) == 0)
    is_noun = is_noun | is_keywords[text_indexes] & _IS_KEYWORD[sequence.classes]
    nouns = sequence.gather_attribute("noun")
    has_noun = nouns.astype(bool)
    candidates = np.flatnonzero(has_noun[1:] & (text_indexes[1:] == text_indexes[:-1])) + 1
    followers = sequence.gather_attribute("followers")[candidates - 1]
    last_indexes = candidates[np.fromiter(map(contains, followers.tolist(), nouns[candidates].tolist()), bool)]
    split_texts = _join_phrases(sequence, nouns, is_noun, last_indexes, text_indexes[last_indexes])
    selected = np.flatnonzero(is_noun & has_noun)
    flat_tags = nouns[selected].tolist()
    tags = [flat_tags[start:end] for start, end in pairwise(selected.searchsorted(offsets).tolist())]
    for index in split_texts:
        tags[index] = list(filter(None, "|".join(tags[index]).split("|")))
    return tags


def _join_phrases(
    sequence: WordSequence,
    nouns: NDArray[np.object_],
    is_noun: NDArray[np.bool_],
    last_indexes: NDArray[np.int64],
    text_indexes: NDArray[np.int64],
) -> set[int]:
    """For each longest phrase, store its tags in `nouns` at its last token, and clear `is_noun` for its other tokens.

    Return the indexes of the texts with an entry of several tags, which are separated by "|".
    """
    if not len(last_indexes):
        return set()
    phrases, words, split_texts = lexicon.load_table("english_phrases"), sequence.words, set()
    # The indexes in `words` of the tokens before each last token, nearest first; -1 before the start of the text.
    positions = last_indexes[:, None] - np.arange(1, _MAX_PHRASE_WORDS)
    contexts = np.where(positions >= sequence.offsets[text_indexes, None], sequence.indexes[positions.clip(0)], -1)
    first = len(nouns)
    interior: list[int] = []
    columns = (array[::-1].tolist() for array in (last_indexes, text_indexes, contexts))
    for last, text_index, context in zip(*columns, strict=True):
        if last >= first:
            continue
        suffix, phrase = nouns[last], None
        for distance, index in enumerate(context, start=1):
            if index < 0:
                break
            word = words[index]
            is_phrase, suffix = suffix in word.followers, f"{word.text} {suffix}"
            # An empty entry is only the last two words of a longer phrase.
            if is_phrase and phrases[suffix]:
                phrase, first = suffix, last - distance
        if phrase is None:
            continue
        entry = phrases[phrase]
        nouns[last], is_noun[last] = entry.replace("=", phrase), True
        interior += range(first, last)
        if "|" in entry:
            split_texts.add(text_index)
    is_noun[interior] = False
    return split_texts
