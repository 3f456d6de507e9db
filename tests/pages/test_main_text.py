from pathlib import Path

import pytest

from gpulinks.pages.parser import read_page
from tests.support.markup import ARTICLE, A, B, C, D, make_sentence, parse_body

NEWS_CORPUS = Path(__file__).parents[3] / "shared/corpora/news"
LINKS = "<ul>" + "<li><a href='other.html'>Another story about boats</a>" * 30 + "</ul>"


@pytest.mark.parametrize(
    "boilerplate",
    [
        "<nav><p>{}</p></nav>",
        "<footer>{}</footer>",
        "<div role=dialog><p>{}</p></div>",
        "<div id=cookie-law-info-bar>{}</div>",
        "<div class='c-newsletterSignup'>{}</div>",
        "<aside><p>{}</p></aside>",
        "<section id=comments class=x><article><p>{}</p></article></section>",
        "<div hidden>{}</div><p style='display:none'>{}</p>",
        "<amp-consent><p>{}</p></amp-consent>",
        "<noscript><p>{}</p></noscript>",
        "<table><tr><td>© 1999 {}</table>",
        "<div>This website uses cookies. {}</div>",
    ],
)
def test_boilerplate_is_excluded(boilerplate):
    markup = boilerplate.replace("{}", D)
    assert parse_body(markup + ARTICLE + markup).paragraphs == [A, B, C]
    assert parse_body(f"<img src=a.jpg>{markup}").paragraphs == []


@pytest.mark.parametrize(
    "wrapper",
    [
        "<div class='post has-sidebar tag-social-media category-ads'>{}</div>",
        "<div class=content-sidebar-wrap><div class=widget><div class=share-target>{}</div></div></div>",
        "<div class='entry comments-open'>{}</div>",
        "<div class=sticky-footer-page>{}</div>",
        "<div class=cookie-banner-open><h1>Boats</h1>{}</div>",
        "<div class=caption>{}</div>",
        "<div class=figure><img src=a.jpg>{}</div>",
        "<form id=aspnetForm>{}</form>",
        "<div hidden id='S:0'>{}</div>",
        "<main aria-hidden=true class=modal-open>{}</main>",
        "<nav><a href=/>Home</a><article>{}</article>",
        "<section id=related-work>{}</section>",
        "<noscript>{}<img src=a.jpg></noscript>",
    ],
)
def test_article_is_kept_in_any_wrapper(wrapper):
    assert parse_body(f"<footer><p>{D}</p></footer>" + wrapper.format(ARTICLE)).paragraphs == [A, B, C]


def test_boilerplate_class_on_each_paragraph_is_ignored():
    paywalled = [make_sentence(index) for index in range(8)]
    assert parse_body(f"<p>{A}</p>" + "".join(f"<p class=paywall>{text}</p>" for text in paywalled)).paragraphs == [
        A,
        *paywalled,
    ]


def test_boilerplate_class_on_most_of_the_text_is_ignored():
    page = parse_body(f"<div><p>{D}</p><div class=subscription-only>{ARTICLE * 3}</div></div>")
    assert page.paragraphs == [D, *[A, B, C] * 3]


def test_long_comments_do_not_displace_a_short_article():
    comments = f"<div class=comment><p>{D}</p><p>{D}</p></div>" * 40
    assert parse_body(f"<div>{ARTICLE}</div><div id=comments>{comments}</div>").paragraphs == [A, B, C]


def test_unflagged_text_among_links_is_excluded():
    assert parse_body(f"<table><tr><td>{LINKS}{D}<td>{ARTICLE}</table>").paragraphs == [A, B, C]


def test_short_article_next_to_long_link_list_is_kept():
    assert parse_body(f"<div>{ARTICLE}{LINKS * 5}</div>").paragraphs == [A, B, C]


def test_every_section_and_note_of_a_manual_is_kept():
    note = f"<div class=sidebar><p>{D}</p></div>"
    page = parse_body(
        f"<div class=chapter><p>{D}</p>{LINKS}<div class=section>{ARTICLE * 2}{note}</div>"
        f"<div class=section><p>{A}</p></div></div>"
    )
    assert page.paragraphs == [D, A, B, C, A, B, C, D, A]


@pytest.mark.skipif(not NEWS_CORPUS.exists(), reason="needs the news corpus")
def test_f1_on_news_pages():
    from benchmarks.main_text import compute_agreement, read_articles

    articles = read_articles(NEWS_CORPUS)
    assert compute_agreement([read_page(article.html).paragraphs for article in articles], articles)["F1"] >= 0.98
