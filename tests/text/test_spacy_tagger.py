import sys

import pytest

from gpulinks.errors import MissingDependencyError, SettingsError
from gpulinks.settings import TextSettings
from gpulinks.text.analyzer import Analyzer

LEXICON_ANALYZER = Analyzer(TextSettings())


@pytest.fixture(scope="module")
def analyzer():
    pytest.importorskip("en_core_web_sm")
    return Analyzer(TextSettings(tagger="en_core_web_sm"))


def test_missing_spacy_error_suggests_installation_or_lexicon(monkeypatch):
    monkeypatch.setitem(sys.modules, "spacy", None)
    with pytest.raises(MissingDependencyError, match=r"pip install spacy.*text\.tagger=lexicon"):
        Analyzer(TextSettings(tagger="en_core_web_md"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["xx_no_such_model", "numpy", "tests"])
def test_invalid_model_name_error_suggests_download(name):
    pytest.importorskip("spacy")
    with pytest.raises(MissingDependencyError, match=r"spacy download.*text\.tagger=lexicon"):
        Analyzer(TextSettings(tagger=name))


@pytest.mark.slow
def test_model_directory_without_tagger_is_rejected(tmp_path):
    pytest.importorskip("spacy").blank("en").to_disk(tmp_path)
    with pytest.raises(SettingsError, match="no part-of-speech tagger"):
        Analyzer(TextSettings(tagger=str(tmp_path)))


@pytest.mark.slow
def test_tags_follow_the_statistical_tagger(analyzer):
    texts = ["Two men are sitting near the traffic lights.", "", "Their teams work hard.", "sink"]
    assert analyzer.extract_tag_terms(texts) == [["man", "traffic light", "traffic", "light"], [], ["team"], ["sink"]]
    assert LEXICON_ANALYZER.extract_tag_terms(texts[2:3]) == [["team", "work"]]


@pytest.mark.slow
def test_link_terms_match_lexicon_stems(analyzer):
    terms = analyzer.extract_link_terms(["The red foxes quickly jumped in 1987.", "", "men"])
    assert terms.ids.tolist() == LEXICON_ANALYZER.extract_link_terms(["red fox jump man"]).ids.tolist()
    assert terms.offsets.tolist() == [0, 3, 3, 4]


@pytest.mark.slow
def test_other_languages_fall_back_to_the_lexicon(analyzer):
    assert analyzer.extract_tag_terms(["Die alte Kirche"], "de") == [["kirche"]]


@pytest.mark.slow
def test_text_over_spacy_length_limit_is_split_at_word_boundaries(analyzer):
    assert analyzer.extract_tag_terms([" " * 49_994 + "a lighthouse" + " " * 1_000_000 + "a ship"]) == [
        ["lighthouse", "ship"]
    ]
