import subprocess
import sys

import pytest

from tests.support.tagging import ANALYZER, ImageSpec, make_background, tag_images


@pytest.fixture(scope="module")
def expand_query():
    texts = ["A man on a sofa.", "An oven in a kitchen.", "A traffic light.", "A light.", "Betelgeuse."]
    tagger = tag_images([*(ImageSpec(text, 9) for text in texts), *make_background(3)])[1].tagger
    return lambda text: tagger.expand_query(text, ANALYZER)


@pytest.mark.parametrize(("query", "term"), [("person", "man"), ("animals", "zebra"), ("couch", "sofa")])
def test_expansion_includes_hyponyms_and_synonyms(expand_query, query, term):
    assert expand_query(query)[term] > 0.3


def test_cooccurring_terms_get_low_weight(expand_query):
    weights = expand_query("Ovens")
    assert weights["oven"] == 1
    assert 0 < weights["kitchen"] < 0.3
    assert "zebra" not in weights


def test_phrase_outweighs_its_words(expand_query):
    weights = expand_query("traffic lights")
    assert weights["traffic light"] == 1
    assert weights.get("light", 0) < 0.5


def test_every_query_noun_gets_full_weight(expand_query):
    weights = expand_query("a zebra on a train")
    assert weights["zebra"] == weights["train"] == 1


@pytest.mark.parametrize(("query", "weights"), [("", {}), ("  ", {}), ("Xyzzy", {"xyzzy": 1})])
def test_unknown_query_is_not_expanded(expand_query, query, weights):
    assert expand_query(query) == weights


def test_search_and_worker_modules_do_not_import_torch():
    modules = "gpulinks.tagging.network, gpulinks.tagging.clusters, gpulinks.tagging.terms"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules or 'numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("language", "query", "form", "other_word"),
    [("ru", "клавиатура", "клавиатуры", "клавиатурщик"), ("de", "Fenster", "fensters", "fenstersims")],
)
def test_expansion_includes_inflections_in_unlemmatized_language(language, query, form, other_word):
    network = tag_images([ImageSpec(f"The {form}."), ImageSpec(f"The {other_word}.", 1)])[1].tagger.network
    weights = network.expand_query(query, ANALYZER, [language])
    assert weights[form] > 0.8
    assert other_word not in weights


def test_secondary_language_stemmers_do_not_conflate_english_words():
    network = tag_images([ImageSpec("A plan."), ImageSpec("A plane.", 1)])[1].tagger.network
    assert network.expand_query("plane", ANALYZER, ["en", "fr", "de"]).get("plan", 0) < 0.3
