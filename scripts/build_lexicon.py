"""Generate the tables in gpulinks/text/data from WordNet 3.0 and spaCy's stop lists.

Requires spaCy and Debian's `wordnet-base` and `wordnet-sense-index`. The output is deterministic.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np

from gpulinks.text.lexicon import DATA_DIRECTORY
from lexicon.forms import build_english_forms
from lexicon.phrases import add_open_spellings, build_english_phrases
from lexicon.senses import build_sense_arrays
from lexicon.stop_words import build_stop_lists
from lexicon.wordnet_files import read_wordnet


def write_table(path: Path, table: dict[str, str]) -> None:
    text = "\n".join(f"{key}\t{value}" for key, value in sorted(table.items()))
    path.write_bytes(gzip.compress(text.encode(), mtime=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wordnet", type=Path, default=Path("/usr/share/wordnet"), help="WordNet's database directory")
    parser.add_argument("-o", "--out", dest="output_directory", type=Path, default=DATA_DIRECTORY)
    arguments = parser.parse_args()

    wordnet = read_wordnet(arguments.wordnet)
    stop_words = build_stop_lists()
    forms = build_english_forms(wordnet, stop_words["en"])
    add_open_spellings(wordnet, forms)
    write_table(
        arguments.output_directory / "stop_words.tsv.gz",
        {code: " ".join(sorted(words)) for code, words in stop_words.items()},
    )
    write_table(arguments.output_directory / "english_forms.tsv.gz", forms)
    write_table(arguments.output_directory / "english_phrases.tsv.gz", build_english_phrases(wordnet, forms))
    np.savez_compressed(arguments.output_directory / "english_senses.npz", **build_sense_arrays(wordnet))


if __name__ == "__main__":
    main()
