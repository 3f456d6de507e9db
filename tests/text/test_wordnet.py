import gzip
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gpulinks.text import wordnet
from gpulinks.text.lexicon import DATA_DIRECTORY


@pytest.mark.parametrize(
    ("term", "hypernym", "distance"),
    [("man", "person", 2), ("poodle", "dog", 1), ("table", "furniture", 1), ("paris", "city", 2)],
)
def test_hypernyms_follow_the_most_frequent_sense(term, hypernym, distance):
    probability, decayed = (
        wordnet.get_hypernyms(["zorblax", term], step_decay)[1][hypernym] for step_decay in (1, 0.5)
    )
    assert round(np.log2(probability / decayed)) == distance
    assert 0.3 < probability <= 1


def read_gzip(path):
    return gzip.decompress(path.read_bytes())


def test_rare_senses_are_excluded():
    assert "person" not in wordnet.get_hypernyms(["dog"])[0]
    assert "man" not in wordnet.get_hypernyms(["person"])[0]
    assert "hot dog" not in wordnet.get_synonyms("dog")


@pytest.mark.parametrize(("first", "second"), [("couch", "sofa"), ("plane", "airplane"), ("cell phone", "cellphone")])
def test_synonyms_are_symmetric(first, second):
    assert wordnet.get_synonyms(first)[second] == pytest.approx(wordnet.get_synonyms(second)[first])
    assert wordnet.get_synonyms(first)[second] > 0.5
    assert first not in wordnet.get_synonyms(first)


def test_concreteness_and_unknown_terms():
    assert (wordnet.get_concreteness("giraffe"), wordnet.get_concreteness("honesty")) == (1, pytest.approx(0, abs=0.5))
    assert (wordnet.get_concreteness("zorblax"), wordnet.get_synonyms("zorblax")) == (None, {})
    assert (wordnet.get_hypernyms(["zorblax"]), wordnet.get_hypernyms([])) == ([{}], [])


def test_similarity_matches_wu_palmer():
    # "cat" and "dog" have depth 14, via "feline" and "canine". Their lowest common ancestor, "carnivore", has depth 12.
    actual = wordnet.compute_similarity(["cat", "dog", "zorblax"], np.array([0, 0, 1, 0, 2]), np.array([0, 1, 0, 2, 2]))
    assert actual.tolist() == pytest.approx([1, 24 / 28, 24 / 28, 0, 0])
    assert wordnet.compute_similarity([], np.array([], int), np.array([], int)).shape == (0,)


@pytest.mark.slow
@pytest.mark.skipif(not Path("/usr/share/wordnet/index.sense").exists(), reason="needs WordNet's database")
def test_shipped_tables_match_build_script_output(tmp_path):
    pytest.importorskip("spacy")
    subprocess.run([sys.executable, Path(__file__).parents[2] / "scripts/build_lexicon.py", "-o", tmp_path], check=True)
    names = ["english_forms.tsv.gz", "english_phrases.tsv.gz", "stop_words.tsv.gz"]
    assert [n for n in names if read_gzip(tmp_path / n) != read_gzip(DATA_DIRECTORY / n)] == []
    with (
        np.load(tmp_path / "english_senses.npz") as generated,
        np.load(DATA_DIRECTORY / "english_senses.npz") as shipped,
    ):
        assert all(np.array_equal(generated[name], shipped[name]) for name in shipped)
