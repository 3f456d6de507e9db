"""WordNet's multiword nouns, each with its tags."""

import re

from gpulinks.text.lexicon import STOP_CLASSES, look_up_word
from lexicon.forms import COLORS, add_s_suffix
from lexicon.senses import is_hyponym
from lexicon.wordnet_files import ANIMAL, CONCRETE_TOPICS, PERSON, PLANT, WordNet

_MAX_WORDS = 4
_NOUN_CLASSES = "NPnzvwm"
# After these adjectives a noun is almost always literal: a "white horse" is rarely a wave.
_SIZE_ADJECTIVES = {"big", "great", "large", "little", "long", "short", "small", "tall"}
_DESCRIPTIVE_ADJECTIVES = (
    COLORS | _SIZE_ADJECTIVES | {"bright", "dark", "good", "new", "old", "open", "wooden", "young"}
)
# Common compounds that are not in WordNet 3.0: hyponyms of their last word, and open spellings of closed compounds.
_ADDITIONAL_PHRASES = (
    "bike lane,charging station,data center,food truck,game controller,kitchen counter,mobile app,potted plant,"
    "road sign,social media,sticky note,stop sign,text message,train track,user experience"
)
_ADDITIONAL_CLOSED_COMPOUNDS = "screen shot,smart phone,touch screen,data set,web site"
_IDIOMS = "on top,in front,a lot,a couple,a bunch,a bit,in order,in fact,of course,for example,for instance,in addition"


def add_open_spellings(wordnet: WordNet, forms: dict[str, str]) -> None:
    """Give open spellings ("cell phone", "wine glass") the senses of the closed ones ("cellphone", "wineglass")."""
    nouns = wordnet.senses["noun"]
    for closed in list(filter(str.isalpha, nouns)):
        for split_index in range(3, len(closed) - 2):
            first, head = closed[:split_index], closed[split_index:]
            if (
                all(part in nouns and forms.get(part, "_")[0] in _NOUN_CLASSES for part in (first, head))
                and wordnet.get_synsets(closed)[0].topic in CONCRETE_TOPICS
                and is_hyponym(wordnet, closed, head)
            ):
                nouns.setdefault(f"{first} {head}", nouns[closed])


def build_english_phrases(wordnet: WordNet, forms: dict[str, str]) -> dict[str, str]:
    """Map each phrase, with its last word lemmatized, to its tags, separated by "|". The tag "=" means the key.

    A key with an empty value is only the last two words of a longer phrase.
    """
    phrases = {}
    # Unhyphenated, shorter spellings sort last, so that they overwrite hyphenated and plural ones.
    for phrase in sorted(wordnet.senses["noun"], key=lambda phrase: ("-" not in phrase, -len(phrase))):
        words = re.split("[ -]", phrase)
        if 2 <= len(words) <= _MAX_WORDS and all(map(str.isalpha, words)) and _is_useful(wordnet, forms, phrase, words):
            key = " ".join([*words[:-1], look_up_word(words[-1], forms)[1]])
            phrases[key] = "|".join(
                ["=" if key == phrase else phrase, *_select_constituents(wordnet, forms, phrase, words)]
            )
    for key, entry in list(phrases.items()):
        # "glasses" alone is not lemmatized to "glass", but "wine glasses" is the plural of "wine glass".
        start, _, last = key.rpartition(" ")
        if (plural := add_s_suffix(last)) in forms:
            phrases.setdefault(f"{start} {look_up_word(plural, forms)[1]}", entry.replace("=", key))
    for phrase in _ADDITIONAL_PHRASES.split(","):
        phrases.setdefault(phrase, f"=|{phrase.split()[-1]}")
    phrases |= {phrase: phrase.replace(" ", "") for phrase in _ADDITIONAL_CLOSED_COMPOUNDS.split(",")}
    for key in list(phrases):
        phrases.setdefault(" ".join(key.split()[-2:]), "")
    return phrases | dict.fromkeys(_IDIOMS.split(","), "|")


def _is_useful(wordnet: WordNet, forms: dict[str, str], phrase: str, words: list[str]) -> bool:
    first, last = look_up_word(words[0], forms)[0], look_up_word(words[-1], forms)[0]
    if last in STOP_CLASSES + "VGJ" or (first in STOP_CLASSES and (len(words[0]) > 1 or words[0] in "ai")):
        return False
    if words[0] in _DESCRIPTIVE_ADJECTIVES and not wordnet.is_proper_noun(phrase):
        if wordnet.get_synsets(phrase)[0].topic == PERSON or words[-1] in COLORS:
            return False
        if any(head.topic == ANIMAL for head in wordnet.get_synsets(words[-1])[:1]):
            return is_hyponym(wordnet, phrase, words[-1], frequent_only=True)
    # Exclude Latin species names, which would inflate the table.
    synsets = wordnet.get_synsets(phrase)
    return not (
        wordnet.is_proper_noun(phrase)
        and (words[0] in ("genus", "family", "order") or synsets[0].topic in (ANIMAL, PLANT))
    )


def _select_constituents(wordnet: WordNet, forms: dict[str, str], phrase: str, words: list[str]) -> list[str]:
    """Return the words of `phrase` that keep their meaning: both in "clock tower", but not "dog" in "hot dog"."""
    head = words.index("of") - 1 if "of" in words else len(words) - 1
    synsets = wordnet.get_synsets(phrase)
    gloss_lemmas = {look_up_word(word, forms)[1] for meaning in synsets for word in re.findall("[a-z]+", meaning.gloss)}
    is_proper_noun = wordnet.is_proper_noun(phrase)
    parts = []
    for index, word in enumerate(words):
        word_class, noun, _ = look_up_word(word, forms)
        if index == head:
            is_literal = words[0] in _DESCRIPTIVE_ADJECTIVES and not is_proper_noun
            # A rare sense of the head is sufficient after a noun ("computer mouse"), but not after an adjective.
            keep = is_literal or is_hyponym(
                wordnet, phrase, noun, frequent_only=look_up_word(words[0], forms)[0] not in _NOUN_CLASSES
            )
        else:
            keep = word_class in _NOUN_CLASSES and word not in _DESCRIPTIVE_ADJECTIVES
            keep &= (
                noun in gloss_lemmas
                or is_hyponym(wordnet, phrase, noun, frequent_only=True)
                or (index > head and not is_proper_noun)
            )
        if keep and word_class not in STOP_CLASSES:
            parts.append(noun)
    return parts
