from pathlib import Path

import pytest

from gpulinks.pages.parser import read_page
from gpulinks.pages.placement import MAX_SHARED_TEXT_LENGTH
from tests.support.markup import ARTICLE, A, B, C, D, parse_body


def parse_single_image(body):
    (image,) = parse_body(body).images
    return image


def test_alt_and_title_are_cleaned():
    image = parse_single_image("<img src=a.jpg alt=' A  her&shy;on ' title='At dusk'>")
    assert (image.alt, image.title) == ("A heron", "At dusk")
    assert parse_single_image("<img src=a.jpg alt=' ' title>").alt is None


@pytest.mark.parametrize(
    ("body", "position", "inside"),
    [
        (f"<img src=a.jpg>{ARTICLE}", 0, None),
        (f"{ARTICLE}<img src=a.jpg>", 3, None),
        (f"<p>{A}</p><p><img src=a.jpg></p><p>{B}</p>", 1, None),
        (f"<p>{A}</p><p><img src=a.jpg>{B}</p>", 1, 1),
        (f"<p>{A}<img src=a.jpg></p><p>{B}</p>", 1, 0),
        (f"{A}<br><br><img src=a.jpg><br><br>{B}", 1, None),
    ],
)
def test_position_and_containing_paragraph(body, position, inside):
    image = parse_single_image(body)
    assert (image.position, image.inside) == (position, inside)


def test_words_and_headings_between_image_and_paragraphs():
    figure = "<figure><img src=a.jpg><figcaption>Not counted at all</figcaption></figure>"
    image = parse_single_image(f"<h1>Far away</h1><p>{A}</p><p>One two three</p>{figure}<h2>Four five</h2><p>{B}</p>")
    assert (image.words_before, image.words_after, image.heading_before, image.heading_after) == (3, 2, False, True)
    image = parse_single_image(f"<p>{A}</p><h2>One</h2>{figure}<p>{B}</p><h2>Far away</h2>")
    assert (image.words_before, image.words_after, image.heading_before, image.heading_after) == (1, 0, True, False)


@pytest.mark.parametrize(
    ("body", "blocks"),
    [
        (f"<p>{A}</p><p>{B}</p><div><a><img src=a.jpg></a></div><p>{C}</p><p>{D}</p>", [B, C]),
        (f"<p>{A}</p><div><div><img src=a.jpg></div><p>Short</p></div><p>{B}</p>", ["Short"]),
        (f"<p>{A}</p><p>{B}<img src=a.jpg></p><p>{C}</p>", [B]),
        (f"<p>{A}</p><figure><img src=a.jpg><figcaption>Heron</figcaption></figure>", ["Heron"]),
        ("<img src=a.jpg>", []),
    ],
)
def test_the_region_grows_until_it_reaches_text(body, blocks):
    assert parse_single_image(body).blocks == blocks


def test_shared_text_is_truncated():
    assert len(parse_single_image(f"<p>{A * 500}<img src=a.jpg></p>").blocks[0]) == MAX_SHARED_TEXT_LENGTH


@pytest.mark.parametrize(
    ("markup", "flags"),
    [
        ("<img src=a.jpg>", (True, False, False)),
        ("<a href=a-large.png><img src=a.jpg></a>", (True, False, False)),
        ("<a href=/wiki/File:A><img src=a.jpg></a>", (True, False, False)),
        (
            "<div class=image-popup><a class=modal href=a.png><img class=img-thumbnail src=a.jpg></a></div>",
            (True, False, False),
        ),
        ("<a href=#zoom><img src=a.jpg></a>", (True, False, False)),
        ("<header><img class='attachment-post-thumbnail wp-post-image' src=a.jpg></header>", (True, False, False)),
        ("<aside><figure><img src=a.jpg></figure></aside>", (True, False, False)),
        ("<a href=other.html><div><img src=a.jpg></div></a>", (True, True, False)),
        ("<span class=author-avatar><img src=a.jpg></span>", (True, False, True)),
        ("<img src=a.jpg alt=Advertisement>", (True, False, True)),
        ("<img src=/avatar/9f2c>", (True, False, True)),
        ("<div class=ad-slot><a href=//shop.test><img src=a.jpg></a></div>", (False, True, True)),
        ("<ul class=related><li><a href=b.html><img class=thumbnail src=a.jpg></a></ul>", (False, True, True)),
        ("<nav><button><img src=a.jpg></button></nav>", (False, False, False)),
    ],
)
def test_main_text_link_and_decorative_flags(markup, flags):
    image = parse_single_image(ARTICLE + markup + ARTICLE)
    assert (image.in_main_text, image.links_elsewhere, image.decorative) == flags


def test_repeated_image_keeps_main_text_occurrence():
    image = parse_single_image(
        f"<nav><img src=a.jpg></nav>{ARTICLE}<img src=a.jpg>{ARTICLE}<footer><img src=a.jpg></footer>"
    )
    assert (image.position, image.in_main_text) == (3, True)


@pytest.mark.parametrize(
    "figure",
    [
        "<img id=é src=a.jpg>",
        "<figure id=é><div><img src=a.jpg></div></figure>",
        "<div class=figure><a name=é></a><p>Boats</p><div><img src=a.jpg></div></div>",
        "<span id=é></span>\n<figure><img src=a.jpg></figure>",
    ],
)
def test_cited_by_lists_paragraphs_that_link_to_the_figure(figure):
    links = ["#%C3%A9", "other.html#é", "page.html#é", "#part"]
    body = "".join(f"<p>{A} <a href='{href}'>Look</a></p>" for href in links)
    assert parse_single_image(f"<div id=part>{body}{figure}</div>").cited_by == [0, 2]


def test_page_with_5000_figures():
    body = "".join(
        f"<p>{A} <a href=#f{n}>{n}</a></p><figure id=f{n}><img src={n}.jpg><figcaption>{n}</figcaption></figure>"
        for n in range(5000)
    )
    actual = [(image.position, image.cited_by, image.caption) for image in parse_body(body).images]
    assert actual == [(n + 1, [n], str(n)) for n in range(5000)]


def test_example_site_paragraph_and_image_counts():
    site = Path(__file__).parents[2] / "examples/site"
    pages = {path.stem: read_page(path.read_bytes()) for path in site.glob("*.html")}
    counts = {name: (len(p.paragraphs), sum(i.in_main_text for i in p.images)) for name, p in pages.items()}
    assert counts == {"index": (4, 1), "space": (6, 3), "morning": (5, 2), "garden": (5, 3), "sharpness": (4, 2)}
    assert all((site / image.addresses[0]).is_file() for page in pages.values() for image in page.images)


@pytest.mark.parametrize("start_tag", ["<div class='admonition note'>", "<div class=sidebar>", "<div role=note>"])
def test_position_skips_side_notes_above_image(start_tag):
    note = f"{start_tag}<h4>Take care</h4><div><p>{B}</p></div></div>"
    figure = "<figure><figcaption>Above</figcaption><img src=a.jpg></figure>"
    page = parse_body(f"<div class=section><p>{A}</p>{note}{note}{figure}<p>{C}</p></div>")
    (image,) = page.images
    assert page.paragraphs == [A, B, B, C]
    assert (image.position, image.words_before, image.heading_before, image.words_after) == (1, 0, False, 0)


@pytest.mark.parametrize(
    ("body", "position"),
    [
        (f"<p>{A}</p><div class=note><p>{B}</p><p><img src=a.jpg></p></div>", 2),
        (f"<p>{A}</p><div class=note><p>{B}</p></div><h2>Next</h2><img src=a.jpg>", 2),
        (f"<div class=note><p>{B}</p></div><img src=a.jpg>", 1),
    ],
)
def test_position_counts_note_that_contains_image_or_interrupts_no_text(body, position):
    assert parse_single_image(body).position == position


def test_dt_element_counts_as_heading():
    image = parse_single_image(f"<dl><dt>Angle<dd>{A}<dt>Force<dd><p>Short</p><img src=a.jpg><dt>Size<dd>{B}</dl>")
    assert (image.heading_before, image.heading_after) == (True, True)


@pytest.mark.parametrize(("name", "is_teaser"), [("boats_thumb.png", True), ("boats.png", False)])
def test_thumbnail_with_linked_caption_is_a_teaser(name, is_teaser):
    caption = "<figcaption><a href=boats.html>Boats</a><a class=headerlink href=#boats>¶</a></figcaption>"
    image = parse_single_image(f"{ARTICLE}<figure><img src={name}>{caption}</figure>{ARTICLE}")
    assert (image.caption, image.links_elsewhere, image.decorative) == ("Boats", is_teaser, is_teaser)


def test_citations_per_anchor_are_bounded():
    body = "".join(f"<p>{A} <a href=#f>Look</a></p><div id=f><img src={n}.jpg></div>" for n in range(100))
    assert parse_body(body).images[-1].cited_by == list(range(32))
