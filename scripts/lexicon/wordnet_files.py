"""Parse WordNet's database files, as specified by the manual pages wndb(5) and senseidx(5)."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

# Numbers of lexicographer files, from lexnames(5).
TOPS, ANIMAL, ARTIFACT, BODY, FOOD, LOCATION, OBJECT, PERSON, PLANT, SUBSTANCE = 3, 5, 6, 8, 13, 15, 17, 18, 20, 27
CONCRETE_TOPICS = frozenset({ANIMAL, ARTIFACT, FOOD, PLANT})
PHYSICAL_TOPICS = CONCRETE_TOPICS | {BODY, LOCATION, OBJECT, PERSON, SUBSTANCE}
_PARTS_OF_SPEECH = {"1": "noun", "2": "verb", "3": "adj", "4": "adv", "5": "adj"}


@dataclass(frozen=True)
class Synset:
    topic: int
    """The number of the synset's lexicographer file."""
    spellings: list[str]
    parents: list[int]
    gloss: str


@dataclass(frozen=True, order=True)
class Sense:
    rank: int
    synset: int
    count: int
    """The number of occurrences in WordNet's sense-tagged corpus."""


@dataclass
class WordNet:
    senses: dict[str, dict[str, list[Sense]]]
    """By part of speech and lemma, most frequent first."""
    irregular: dict[str, dict[str, list[str]]]
    """By part of speech, the lemmas of each irregular form."""
    synsets: dict[int, Synset]
    """Nouns only."""

    def count_uses(self, part_of_speech: str, lemma: str) -> int:
        return sum(sense.count for sense in self.senses[part_of_speech].get(lemma, []))

    def get_synsets(self, noun: str) -> list[Synset]:
        return [self.synsets[sense.synset] for sense in self.senses["noun"].get(noun, [])]

    def is_proper_noun(self, noun: str) -> bool:
        return bool(self.get_synsets(noun)) and not any(noun in synset.spellings for synset in self.get_synsets(noun))

    def get_ancestors(self, synset: int) -> set[int]:
        return {synset}.union(*map(self.get_ancestors, self.synsets[synset].parents))


def read_wordnet(directory: Path) -> WordNet:
    senses: dict[str, dict[str, list[Sense]]] = {
        part_of_speech: defaultdict(list) for part_of_speech in _PARTS_OF_SPEECH.values()
    }
    for line in (directory / "index.sense").read_text("utf-8").splitlines():
        key, synset, rank, count = line.split()
        lemma, _, lexical_sense = key.partition("%")
        senses[_PARTS_OF_SPEECH[lexical_sense[0]]][lemma.replace("_", " ")].append(
            Sense(int(rank), int(synset), int(count))
        )
    lines = (directory / "data.noun").read_text("utf-8").splitlines()
    return WordNet(
        {
            part_of_speech: {lemma: sorted(lemma_senses) for lemma, lemma_senses in lemmas.items()}
            for part_of_speech, lemmas in senses.items()
        },
        {part_of_speech: _read_irregular(directory / f"{part_of_speech}.exc") for part_of_speech in senses},
        {int(line[:8]): _read_synset(line) for line in lines if not line.startswith(" ")},
    )


def _read_irregular(path: Path) -> dict[str, list[str]]:
    return {form: lemmas for form, *lemmas in map(str.split, path.read_text("utf-8").splitlines())}


def _read_synset(line: str) -> Synset:
    head, _, gloss = line.partition(" | ")
    fields = head.split()
    end = 4 + 2 * int(fields[3], 16)
    pointers = zip(fields[end + 1 :: 4], fields[end + 2 :: 4], strict=True)
    parents = [int(target) for symbol, target in pointers if symbol in ("@", "@i")]
    return Synset(int(fields[1]), [word.replace("_", " ") for word in fields[4:end:2]], parents, gloss.split('"')[0])
