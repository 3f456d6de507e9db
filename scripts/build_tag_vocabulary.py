"""Generate the general vocabulary that `--config clip` tags an image without text from.

    python scripts/build_tag_vocabulary.py [WORDNET_DIRECTORY]

It has the common nouns whose main sense in WordNet 3.0 is a visible thing. They are ordered by their rank in CLIP's
byte-pair encoding, which is their frequency in web captions.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

from open_clip import SimpleTokenizer

from gpulinks.settings import TextSettings
from gpulinks.text.analyzer import Analyzer
from gpulinks.text.lexicon import DATA_DIRECTORY
from gpulinks.text.wordnet import get_concreteness

# The lexicographer files noun.animal, noun.artifact, noun.food, noun.object and noun.plant.
VISIBLE_CATEGORIES = {"05", "06", "13", "17", "20"}
# Other nouns for people are left out, because pixels do not show a person's origin, beliefs or character.
PEOPLE = "person man woman child boy girl baby crowd player skier surfer skateboarder cyclist musician soldier chef"
# Words that would insult a pictured person, and words that captions use as names or in other senses.
EXCLUDED = """rape nude dope meth heroin cocaine cannabis marijuana douche condom lingerie thong underwear fetus butt
rump fake idol virus asylum parasite swine ape chick obstruction addition total original classic annual release trump
murphy young ling mike dale stein maria billy jimmy lotte chuck brad kirk kris molly erica urus inga kylie toby timothy
benny gemma veronica sherry ridley tammy liza cassie daphne mollie dobson clegg coulter bennet merle newmarket margate
ligan ament lisle cation tion ness ware vibes eats stays doggy doggie pooch closeup mugshot headshot snapshot photo
photograph picture footage world piece system male female human mankind thing fore glad lower giant central royal"""
USAGE_POINTER = ";u"
"""Marks slang, slurs and trade names."""


def iter_visible_nouns(directory: Path) -> Iterator[str]:
    data = (directory / "data.noun").read_bytes()

    def read_fields(offset: int) -> list[str]:
        return data[offset : data.index(b"|", offset)].decode().split()

    for line in (directory / "index.noun").read_text().splitlines():
        lemma = line.partition(" ")[0]
        if len(lemma) < 3 or not lemma.isalpha():
            continue
        sense_count, *fields = line.split()[2:]
        senses = [read_fields(int(offset)) for offset in fields[-int(sense_count) :]]
        is_common = lemma in senses[0] and not any(USAGE_POINTER in sense and lemma == sense[4] for sense in senses)
        # A word that WordNet's corpus lacks is often a name or a fragment in captions, unless it heads its synset.
        is_attested = fields[-int(sense_count) - 1] != "0"
        is_head = len(lemma) > 3 and senses[0][4] == lemma and not any(lemma.title() in sense for sense in senses[1:])
        if is_common and (is_attested or is_head) and senses[0][1] in VISIBLE_CATEGORIES:
            yield lemma


def main() -> None:
    directory = Path(sys.argv[1] if len(sys.argv) > 1 else "/usr/share/wordnet")
    ranks, analyzer = SimpleTokenizer().encoder, Analyzer(TextSettings())
    nouns = [noun for noun in iter_visible_nouns(directory) if f"{noun}</w>" in ranks and noun not in EXCLUDED.split()]
    tags = analyzer.extract_tag_terms([f"There is a {noun} here." for noun in nouns])
    terms = [
        noun for noun, tag in zip(nouns, tags, strict=True) if tag == [noun] and (get_concreteness(noun) or 0) > 0.5
    ]
    terms = [*PEOPLE.split(), *sorted(terms, key=lambda term: ranks[f"{term}</w>"])]
    (DATA_DIRECTORY / "tag_vocabulary.txt").write_text("\n".join(dict.fromkeys(terms)) + "\n")


if __name__ == "__main__":
    main()
