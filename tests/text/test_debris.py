import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpulinks.settings import TextSettings
from gpulinks.tagging.terms import TextKind, WeightedText, analyze_texts
from gpulinks.text.analyzer import Analyzer
from gpulinks.text.debris import is_source_code

ANALYZER = Analyzer(TextSettings())


def extract_tags(text):
    [texts] = analyze_texts([[WeightedText("en", TextKind.DESCRIPTION, 1, text)]], ANALYZER)
    return [term for terms in texts for sentence in terms.sentences for term in sentence]


@pytest.mark.parametrize(
    "debris",
    [
        r"$\mathbf{vec}_i + \alpha$",
        r"$$\frac{foo}{bar}$$",
        r"\(foo \cdot bar\)",
        r"\begin{align} foo \end{align}",
        r"{\displaystyle \mathbf {foo} ={bar}}",
        r"\operatorname{softmax}",
        "mathbf",
        "(Kipf et al., 2017)",
        "[citation needed][12]",
        "(ibid., pp. 3, vol. XVI)",
        '<span class="note"></span>&nbsp;',
        "of 30 cm, 2 kg or 15mm",
    ],
)
def test_debris_gives_no_tag(debris):
    assert extract_tags(f"A heron {debris} on the roof") == ["heron", "roof"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A $5 hammer and a $7 shovel", {"hammer", "shovel"}),
        ("A tank in World War II", {"tank", "world war ii"}),
        ("flour85 g", {"flour"}),
        ("The M31 galaxy [with a comet]", {"m31", "galaxy", "comet"}),
    ],
)
def test_similar_text_keeps_its_tags(text, expected):
    assert expected <= set(extract_tags(text))


def test_source_code_is_distinguished_from_prose():
    assert is_source_code("fig, ax = plt.subplots(ncols=2) ax.set_title('Heron') plt.show()")
    assert not is_source_code("With radius = 3 the filter removes the noise, and with radius = 9 the heron as well.")


WORDS = st.sampled_from(["a", "the", "traffic", "light", "hot", "dog", "sink", "orange", "can", "of", ".", "", "Brown"])


@given(st.lists(st.lists(WORDS, max_size=6).map(" ".join), max_size=6))
def test_tags_of_a_text_do_not_depend_on_its_batch(texts):
    assert ANALYZER.extract_tag_terms(texts) == [ANALYZER.extract_tag_terms([text])[0] for text in texts]
