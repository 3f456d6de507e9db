import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpulinks.linking.inputs import find_citing_paragraphs
from gpulinks.pages.page import PageImage


def is_citation(paragraph, caption):
    return find_citing_paragraphs([paragraph], [PageImage([], caption=caption)], 4) == [[0]]


@pytest.mark.parametrize(
    ("paragraph", "caption"),
    [
        ("as in Figure 3.", "Figure 3: A cat"),
        ("(Fig.\u00a03b)", "FIGURE 3"),
        ("see figure 2.1, above", "Fig. 2-1 A cat"),
        ("Figures 1, 2 and 4 agree", "Figure 4."),
        ("Figs. 2.1–2.4", "Figure 2.3."),
        ("Figures 3a and 5b", "Figure 5"),
        ("Figure A.2 has it", "Figure A.2. Cats"),
        ("siehe Abb. 7", "Abbildung 7: Katze"),
        ("на рисунке 2", "Рис. 2. Кот"),
        ("如图３所示", "图 3 猫"),
    ],
)
def test_figure_reference_matches_caption_label(paragraph, caption):
    assert is_citation(paragraph, caption)


@pytest.mark.parametrize(
    ("paragraph", "caption"),
    [
        ("Figure 31", "Figure 3"),
        ("Figure 3.1", "Figure 3. A cat"),
        ("Table 3 and Map 3", "Figure 3"),
        ("configure 3 servers", "Figure 3"),
        ("Figure 3", "The cat of Figure 3 again"),
        ("In Figure 1, 3 cats sleep", "Figure 3"),
        ("Figure 1 and 3 more cats", "Figure 3"),
    ],
)
def test_unrelated_number_is_not_a_figure_reference(paragraph, caption):
    assert not is_citation(paragraph, caption)


def test_hyperlinks_precede_references_and_limit_applies():
    assert find_citing_paragraphs(["Figure 1"] * 9, [PageImage([], alt="Figure 1", cited_by=[8, 0])], 3) == [[8, 0, 1]]


@given(st.lists(st.sampled_from(["Figs", "fig.", " ", "1", "٣", ".", "-", "–", ",", "a", "to", "图"])).map("".join))
def test_caption_text_as_paragraph_is_only_possible_citation(text):
    assert find_citing_paragraphs([text, "plain"], [PageImage([], caption=text)], 4) in ([[]], [[0]])
