"""Each English word form's class and lemma, chosen by frequency in WordNet's tagged corpus."""

import re
from collections import defaultdict
from dataclasses import dataclass

from gpulinks.text.lexicon import WordClass
from lexicon.wordnet_files import CONCRETE_TOPICS, WordNet

_FUNCTION_WORDS = {
    WordClass.ARTICLE: "a an this another each every one",
    WordClass.DETERMINER: "the these those my your his her its our their whose some any no many several few both "
    "other such various two three four five six seven eight nine ten eleven twelve twenty hundred more most same own "
    "first last",
    WordClass.PREPOSITION: "about above across after against along amid among around at atop before behind below "
    "beneath beside between beyond by during for from in inside into like near on onto outside over per through toward "
    "towards under underneath upon via with within without",
    WordClass.OF: "of",
    WordClass.TO: "to",
    WordClass.SUBJECT: "i you he she it we they who which that could would should might must shall cannot do does did "
    "not never also please there let",
    WordClass.AUXILIARY: "am is are was were be been being has have had having",
    WordClass.CONJUNCTION: "and or but nor",
    WordClass.RARELY_NOUN: "can will may mine well",
}
# Corrections to WordNet, which treats "people" as a singular and lists "data" under "datum".
_PLURALS = {"people": "person", "data": "data", "media": "media", "glasses": "glasses", "shorts": "shorts"}
COLORS = {"black", "blue", "brown", "gray", "green", "grey", "orange", "pink", "purple", "red", "white", "yellow"}
_VERB_ONLY = "says said gets goes going makes takes sees uses using puts keeps gives looking lets"

# The approximate fraction of a lemma's occurrences that each form accounts for.
_SINGULAR_FRACTION, _PLURAL_FRACTION = 0.7, 0.3
_VERB_FORM_FRACTIONS = {"base": 0.35, "s": 0.1, "ing": 0.15, "ed": 0.4}
_COMPARATIVE_FRACTION = 0.05
_SMOOTHING_COUNT = 0.5
"""Added to every count, since most lemmas have a count of 0."""
_CONCRETE_NOUN_WEIGHT = 4
"""Concrete nouns are more frequent in text near images than in the tagged corpus."""


@dataclass(frozen=True, order=True)
class Reading:
    frequency: float
    lemma: str
    inflection: str = "base"
    is_concrete: bool = False


_NO_READING = Reading(0, "")


def build_english_forms(wordnet: WordNet, stop_words: set[str]) -> dict[str, str]:
    """Build the table for `look_up_word`. Unambiguous regular plurals are omitted, since that function derives them."""
    readings = _collect_readings(wordnet)
    forms = {}
    for form, form_readings in readings.items():
        noun, verb, adjective, adverb = (
            max(form_readings[part_of_speech], default=_NO_READING) for part_of_speech in ("noun", "verb", "adj", "adv")
        )
        if form in _VERB_ONLY.split():
            noun = _NO_READING
        word_class = _classify_form(noun, verb, adjective, adverb)
        base = max(noun, verb, adjective).lemma or form
        if word_class == WordClass.PLURAL and form == f"{noun.lemma}s" and noun.lemma in readings:
            continue
        lemma = noun.lemma if noun.lemma != form else ""
        # The stemmer removes regular endings, so only irregular forms need a base.
        forms[form] = (
            word_class + lemma + ("" if form.startswith(base[:-1]) and not _is_irregular(wordnet, form) else f"/{base}")
        )
    forms |= dict.fromkeys([*stop_words, *"abcdefghijklmnopqrstuvwxyz"], WordClass.OTHER)
    return forms | {word: word_class for word_class, words in _FUNCTION_WORDS.items() for word in words.split()}


def _is_irregular(wordnet: WordNet, form: str) -> bool:
    return form.endswith("men") or any(form in irregular for irregular in wordnet.irregular.values())


def _classify_form(noun: Reading, verb: Reading, adjective: Reading, adverb: Reading) -> WordClass:
    noun_fraction = noun.frequency / (noun.frequency + verb.frequency + adjective.frequency + adverb.frequency)
    is_plural = noun.inflection == "s"
    if noun_fraction >= 0.98 and verb.frequency < 1:
        return WordClass.PLURAL if is_plural else WordClass.NOUN
    if adverb.frequency > noun.frequency + verb.frequency + adjective.frequency:
        return WordClass.OTHER
    if adjective.frequency + adverb.frequency > verb.frequency:
        if noun_fraction >= 0.7 and noun.lemma not in COLORS:
            return WordClass.PLURAL if is_plural else WordClass.NOUN
        if noun_fraction >= (0.05 if noun.is_concrete else 0.25):
            return WordClass.NOUN_OR_ADJECTIVE
        return WordClass.MOSTLY_ADJECTIVE if noun_fraction else WordClass.ADJECTIVE
    if noun_fraction >= 0.6:
        return WordClass.MOSTLY_PLURAL if is_plural else WordClass.MOSTLY_NOUN
    if verb.inflection == "ing":
        return WordClass.MOSTLY_PARTICIPLE if noun_fraction >= 0.1 else WordClass.PARTICIPLE
    if not noun_fraction or (verb.inflection == "ed" and noun_fraction < 0.1):
        return WordClass.VERB
    return WordClass.MOSTLY_VERB_S if is_plural else WordClass.MOSTLY_VERB


def _collect_readings(wordnet: WordNet) -> dict[str, dict[str, list[Reading]]]:
    readings: dict[str, dict[str, list[Reading]]] = defaultdict(lambda: defaultdict(list))
    for part_of_speech, lemmas in wordnet.senses.items():
        irregular = defaultdict(list)
        for form, bases in wordnet.irregular[part_of_speech].items():
            for base in bases:
                irregular[base].append(form)
        for lemma in filter(str.isalpha, lemmas):
            is_concrete = (
                part_of_speech == "noun"
                and wordnet.get_synsets(lemma)[0].topic in CONCRETE_TOPICS
                and not wordnet.is_proper_noun(lemma)
            )
            frequency = (wordnet.count_uses(part_of_speech, lemma) + _SMOOTHING_COUNT) * (
                _CONCRETE_NOUN_WEIGHT if is_concrete else 1
            )
            for form, inflection, fraction in _inflect_lemma(wordnet, part_of_speech, lemma, irregular[lemma]):
                if form.isalpha():
                    readings[form][part_of_speech].append(Reading(frequency * fraction, lemma, inflection, is_concrete))
    for form, lemma in _PLURALS.items():
        readings[form] = defaultdict(list, noun=[Reading(1, lemma, "s")])
    return readings


def _inflect_lemma(
    wordnet: WordNet, part_of_speech: str, lemma: str, irregular: list[str]
) -> list[tuple[str, str, float]]:
    """Return (form, inflection, fraction of the lemma's occurrences) for each form of `lemma`."""
    if part_of_speech == "noun":
        plurals = [] if wordnet.is_proper_noun(lemma) or len(lemma) < 3 else [add_s_suffix(lemma), *irregular]
        plurals += [lemma[:-3] + "men"] if lemma.endswith("man") else []
        return [
            (lemma, "base", _SINGULAR_FRACTION),
            *((form, "s", _PLURAL_FRACTION) for form in plurals if form != lemma),
        ]
    stem = re.sub("(?<=[^aeiou])y$", "i", lemma.removesuffix("e"))
    if part_of_speech == "verb":
        participle = (lemma if lemma.endswith(("ee", "ye", "oe")) else lemma.removesuffix("e")) + "ing"
        forms = {
            f"{lemma}es" if lemma.endswith(("go", "do")) else add_s_suffix(lemma): "s",
            participle: "ing",
            f"{stem}ed": "ed",
        }
        irregular_inflections = {
            form: "ing" if form.endswith("ing") else "s" if form.endswith("s") else "ed" for form in irregular
        }
        if irregular_inflections and re.fullmatch("[^aeiou]*[aeiou][^aeiouwxy]", lemma):
            forms = {add_s_suffix(lemma): "s"}  # "hoped" is not a form of "hop".
        elif "ed" in irregular_inflections.values() and len(lemma) <= 3:
            del forms[f"{stem}ed"]  # "seed" is not a form of "see".
        return [
            (form, inflection, _VERB_FORM_FRACTIONS[inflection])
            for form, inflection in (forms | irregular_inflections | {lemma: "base"}).items()
        ]
    comparatives = (
        [f"{stem}er", f"{stem}est"]
        if part_of_speech == "adj" and len(lemma) < 8 and wordnet.count_uses(part_of_speech, lemma)
        else []
    )
    comparatives = irregular or [form for form in comparatives if form not in wordnet.senses["noun"]]
    return [(lemma, "base", 1), *((form, "base", _COMPARATIVE_FRACTION) for form in comparatives)]


def add_s_suffix(lemma: str) -> str:
    if re.search("[^aeiou]y$", lemma):
        return f"{lemma[:-1]}ies"
    return lemma + ("es" if lemma.endswith(("s", "x", "z", "ch", "sh")) else "s")
