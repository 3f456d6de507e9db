"""Each noun's frequent senses and their hypernym hierarchy, as the arrays that `gpulinks.text.wordnet` loads."""

from typing import Any

import numpy as np

from lexicon.wordnet_files import BODY, CONCRETE_TOPICS, OBJECT, PERSON, PHYSICAL_TOPICS, TOPS, WordNet

_MIN_FREQUENCY = 0.08
# Near an image, "table" is furniture and "kite" is a toy, regardless of the corpus frequencies.
_TOPIC_WEIGHTS = dict.fromkeys(CONCRETE_TOPICS, 4) | dict.fromkeys([TOPS, BODY, OBJECT, PERSON], 2)
_PROPER_NOUN_WEIGHT = 0.3


def build_sense_arrays(wordnet: WordNet) -> dict[str, Any]:
    synset_indexes = {offset: index for index, offset in enumerate(wordnet.synsets)}
    terms = sorted(wordnet.senses["noun"])
    senses = [get_frequent_senses(wordnet, term) for term in terms]
    physical_object = wordnet.senses["noun"]["physical object"][0].synset
    return {
        "terms": np.frombuffer("\n".join(terms).encode(), np.uint8),
        "sense_counts": np.array(list(map(len, senses)), np.uint8),
        "synsets": np.array([synset_indexes[synset] for term_senses in senses for _, synset in term_senses], np.int32),
        "shares": np.array(
            [round(255 * frequency) for term_senses in senses for frequency, _ in term_senses], np.uint8
        ),
        "parent_counts": np.array([len(synset.parents) for synset in wordnet.synsets.values()], np.uint8),
        "parents": np.array(
            [synset_indexes[parent] for synset in wordnet.synsets.values() for parent in synset.parents], np.int32
        ),
        "physical": np.array(
            [
                synset.topic in PHYSICAL_TOPICS or physical_object in wordnet.get_ancestors(offset)
                for offset, synset in wordnet.synsets.items()
            ]
        ),
    }


def get_frequent_senses(wordnet: WordNet, term: str) -> list[tuple[float, int]]:
    weights = {}
    for sense, synset in zip(wordnet.senses["noun"][term], wordnet.get_synsets(term), strict=True):
        weight = (sense.count + 2 / sense.rank) * _TOPIC_WEIGHTS.get(synset.topic, 1)
        weights[sense.synset] = weight * (1 if term in synset.spellings else _PROPER_NOUN_WEIGHT)
    total = sum(weights.values())
    ranked = sorted(((weight / total, synset) for synset, weight in weights.items()), reverse=True)
    return ranked[:1] + [sense for sense in ranked[1:] if sense[0] >= _MIN_FREQUENCY]


def is_hyponym(wordnet: WordNet, noun: str, other: str, *, frequent_only: bool = False) -> bool:
    """Return whether `noun` is a synonym or hyponym of `other`. `frequent_only` ignores the rare senses of `other`."""
    if other not in wordnet.senses["noun"]:
        return False
    ancestors = set().union(*(wordnet.get_ancestors(sense.synset) for sense in wordnet.senses["noun"][noun]))
    if frequent_only:
        return any(synset in ancestors for _, synset in get_frequent_senses(wordnet, other))
    return any(sense.synset in ancestors for sense in wordnet.senses["noun"][other])
