import pytest
from hypothesis import given
from hypothesis import strategies as st
from selectolax.lexbor import LexborHTMLParser

from gpulinks.report.markup import find_shared_words, get_safe_url, highlight_words, truncate_text
from gpulinks.settings import TextSettings
from gpulinks.text.analyzer import Analyzer


@pytest.mark.parametrize(
    ("caption", "paragraph", "language", "expected"),
    [
        ("The Galaxy and a cat", "The galaxies scatter", "en", "The <mark>galaxies</mark> scatter"),
        ("cat", "A cat, a bobcat & cats", "en", "A <mark>cat</mark>, a bobcat &amp; <mark>cats</mark>"),
        ("Earth", "Earth’s moon", "en", "<mark>Earth’s</mark> moon"),
        ("Die Katzen", "Die Katze schläft", "de", "Die <mark>Katze</mark> schläft"),
        ("熊猫", "一只熊猫在吃竹子", "zh", "一只<mark>熊猫</mark>在吃竹子"),
        ("mark amp", "<mark> &amp;", "en", "&lt;<mark>mark</mark>&gt; &amp;<mark>amp</mark>;"),
    ],
)
def test_shared_stems_are_highlighted(caption, paragraph, language, expected):
    assert (
        highlight_words(paragraph, find_shared_words(caption, paragraph, Analyzer(TextSettings()), language))
        == expected
    )


MARKUP_FRAGMENTS = st.lists(st.sampled_from(["<", ">", "&", '"', "'", "/", " ", "a", "mark", "lt;", "<b>", "熊"])).map(
    "".join
)


@given(MARKUP_FRAGMENTS, st.sets(MARKUP_FRAGMENTS.filter(len), max_size=4))
def test_highlighting_preserves_text_and_adds_only_mark_elements(text, words):
    paragraph = LexborHTMLParser(f"<p>{highlight_words(text, words)}</p>").css_first("p")
    assert paragraph.text() == text
    assert {node.tag for node in paragraph.traverse()} <= {"p", "mark"}


@pytest.mark.parametrize("url", ["https://example.invalid/a?b=1&c=2", "HTTP://example.invalid:8080/é"])
def test_web_urls_are_linked(url):
    assert get_safe_url(url) == url


@pytest.mark.parametrize(
    "url",
    [
        None,
        "page.html",
        "javascript:alert(1)//https://example.invalid",
        " https://example.invalid",
        "https://example.invalid/\nx",
        "data:text/html,<b>",
        "file:///page.html",
        "//example.invalid/x",
        "https://bank.invalid@other.invalid/",
        "https://bank.invalid\\.other.invalid/",
        "https://[broken/",
        "https:///nothing",
        "https://example.invalid/\u202egpj.exe",
    ],
)
def test_unsafe_urls_are_not_linked(url):
    assert get_safe_url(url) is None


def test_truncate_text_cuts_at_word_boundary_and_removes_control_characters():
    assert truncate_text("one two three four five six", 20) == "one two three four…"
    assert truncate_text("x" * 30, 5) == "xxxxx…"
    assert truncate_text("a\x00\x1b\u202eb", 9) == "ab"
