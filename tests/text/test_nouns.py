"""Compare the lexicon's nouns with those of spaCy's tagger on real text. `pytest -s` prints precision and recall."""

import json
from collections import Counter
from pathlib import Path

import pytest
from selectolax.lexbor import LexborHTMLParser

from gpulinks.text.lexicon import WordSequence
from gpulinks.text.nouns import mark_nouns
from gpulinks.text.vocabulary import EnglishVocabulary

CORPORA = Path(__file__).parents[3] / "shared/corpora"


def read_texts(corpus):
    if corpus == "photos":
        return [
            json.loads(line)["clean"] for line in (CORPORA / "photos/records.jsonl").read_text("utf-8").splitlines()
        ]
    pages = sorted((CORPORA / corpus).rglob("*.html"))[1::20]
    return [node.text() for page in pages for node in LexborHTMLParser(page.read_text("utf-8")).css("p")]


@pytest.mark.slow
@pytest.mark.skipif(not CORPORA.exists(), reason="needs the corpora")
@pytest.mark.parametrize(("corpus", "min_score"), [("photos", 0.95), ("textbooks", 0.93), ("blog", 0.90)])
def test_agreement_with_the_statistical_tagger(corpus, min_score):
    nlp, vocabulary = pytest.importorskip("en_core_web_sm").load(exclude=["parser", "ner"]), EnglishVocabulary()
    common_count = lexicon_count = spacy_count = 0
    for document in nlp.pipe(read_texts(corpus), batch_size=32):
        words = vocabulary.analyze_text(document.text)
        lexicon_nouns = Counter(
            word.text
            for word, is_noun in zip(words, mark_nouns(WordSequence.from_lists([words])), strict=True)
            if is_noun and word.text.isalpha()
        )
        spacy_nouns = Counter(
            token.lower_ for token in document if token.pos_ in ("NOUN", "PROPN") and token.is_alpha and len(token) > 1
        )
        common_count += (lexicon_nouns & spacy_nouns).total()
        lexicon_count += lexicon_nouns.total()
        spacy_count += spacy_nouns.total()
    precision, recall = common_count / lexicon_count, common_count / spacy_count
    print(f"{corpus}: precision {precision:.3f}, recall {recall:.3f}, {spacy_count:,} nouns")
    assert min(precision, recall) >= min_score
