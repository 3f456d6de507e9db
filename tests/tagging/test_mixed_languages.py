import pytest

from gpulinks.settings import Settings
from gpulinks.tagging.terms import extract_image_terms
from gpulinks.text.analyzer import Analyzer
from tests.support.inputs import HERON, TRAM, load_inputs, make_jpeg, write_files

GERMAN = "Der Reiher steht mit dem Schnabel auf der Wiese und wartet, bis sich eine Maus aus dem Loch in das Gras wagt."
ENGLISH = f"{HERON} {TRAM} This is the line that was built for you, with cars which have run on it from the start."


@pytest.mark.parametrize(
    ("text", "alt", "noun", "stop_word"),
    [(GERMAN, TRAM, "tram", "the"), (ENGLISH, GERMAN, "reiher", "mit")],
)
def test_each_text_of_bilingual_page_is_analyzed_in_its_own_language(tmp_path, text, alt, noun, stop_word):
    files = {"a.html": f'<html lang="de"><p>{text}</p><img src="a.jpg" alt="{alt}">', "a.jpg": make_jpeg()}
    pages, settings = load_inputs(tmp_path / "work", write_files(tmp_path / "site", files)).pages, Settings()
    (texts,) = extract_image_terms(pages, Analyzer(settings.text), settings).texts
    terms = {term for text in texts for sentence in text.sentences for term in sentence}
    assert noun in terms
    assert stop_word not in terms


def get_term_weights(tmp_path, html, name="a.jpg"):
    """Return each term's maximum text weight for the only image of `html`."""
    pages, settings = (
        load_inputs(tmp_path / "work", write_files(tmp_path / "site", {"a.html": html, name: make_jpeg()})).pages,
        Settings(),
    )
    (texts,) = extract_image_terms(pages, Analyzer(settings.text), settings).texts
    ascending = sorted(texts, key=lambda text: text.weight)
    return {term: text.weight for text in ascending for sentence in text.sentences for term in sentence}


@pytest.mark.parametrize(
    ("caption", "terms"),
    [("Ein Reiher auf der Wiese", {"reiher", "wiese"}), ("Цапля в поле и на реке", {"цапля", "поле", "реке"})],
)
def test_caption_language_is_detected_without_declared_page_language(tmp_path, caption, terms):
    weights = get_term_weights(
        tmp_path, f"<p>{ENGLISH}</p><figure><img src=a.jpg><figcaption>{caption}</figcaption></figure>"
    )
    assert weights.keys() == terms


@pytest.mark.parametrize(("alt", "abbreviation_weight"), [("Ein Reiher", 0.05), ("", 0.5), ("DSC_0042.JPG", 0.5)])
def test_file_name_abbreviation_is_downweighted_if_image_has_description(tmp_path, alt, abbreviation_weight):
    name = "herons-on-Hiddensee-hflb.jpg"
    weights = get_term_weights(tmp_path, f'<html lang=de><div><img src={name} alt="{alt}"></div><hr>', name)
    weights.pop("reiher", None)
    assert weights == {"heron": 0.5, "hiddensee": 0.5, "hflb": abbreviation_weight}


def test_page_title_is_downweighted_for_logo(tmp_path):
    assert get_term_weights(tmp_path, "<title>Herons</title><img class=logo src=a.jpg>") == {"heron": 0.05}
