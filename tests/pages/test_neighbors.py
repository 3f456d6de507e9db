import pytest

from gpulinks.pages.page import Relation
from tests.support.markup import ARTICLE, A, B, C, D, parse_body

IMAGE = "<img src=a.jpg>"


def get_relations(body):
    page = parse_body(body)
    return {page.paragraphs[index]: flags for index, flags in page.images[0].neighbors}


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (f"<ol><li><p>Open the cover.</p>{IMAGE}<li>Close it.</ol>", "Open the cover."),
        (f"<ol><li>{IMAGE}<p>Open the cover.</p></ol>", "Open the cover."),
        (f"<table><tr><td>{IMAGE}<td>Clove hitch<tr><td><img src=b.jpg><td>Reef knot</table>", "Clove hitch"),
        (f"<div><div class=x>{IMAGE}<h3>Tea</h3><p>Brewed daily.</p></div>" * 2, "Brewed daily."),
    ],
    ids=["step", "step below its image", "row", "card"],
)
def test_short_block_in_the_same_item_is_a_paragraph(body, text):
    flags = get_relations(ARTICLE + body.replace("<div><div class=x>", "<div class=x>"))[text]
    assert flags & (Relation.SAME_ITEM | Relation.PAST_HEADING) == Relation.SAME_ITEM


def test_short_blocks_away_from_images_are_not_paragraphs():
    page = parse_body(f"<p>Far from it.</p>{ARTICLE}<p>It looks like this:</p>{IMAGE}<p>{D}</p><p>That is all.</p>")
    assert page.paragraphs == [A, B, C, "It looks like this:", D]
    assert (page.short_paragraphs, page.images[0].position) == ([3], 4)


def test_dropping_short_paragraphs_adjusts_indexes():
    page = parse_body(f"<p>{A}</p><p>It looks like this:{IMAGE}</p><p>{B}</p>").drop_short_paragraphs()
    (image,) = page.images
    assert (page.paragraphs, image.position, image.inside) == ([A, B], 1, None)
    assert [index for index, _ in image.neighbors] == [0, 1]


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        ("<pre>plot(x)</pre>", 0),
        ("<h2>Next</h2>", Relation.PAST_HEADING),
        ("<p><b>Next part</b></p>", Relation.PAST_HEADING),
        (f"<ul><li>{C}<li>{D}</ul>", Relation.PAST_LIST),
        (f"<div class=note><p>{C}</p></div>", 0),
        (f"<p>{C}</p>", Relation.SECOND),
    ],
)
def test_flags_describe_what_lies_between(between, expected):
    assert get_relations(f"<p>{A}</p>{between}{IMAGE}<p>{B}</p>")[A] & ~Relation.SECTION_PATTERN == expected


@pytest.mark.parametrize(
    ("markup", "is_floated"),
    [
        ("<img src=a.jpg align=right>", True),
        (f"<figure class=alignleft>{IMAGE}</figure>", True),
        (f"<div style='text-align: left'>{IMAGE}</div>", False),
        (f"<div class=bright>{IMAGE}</div>", False),
    ],
)
def test_floated_image_is_beside_the_next_paragraph(markup, is_floated):
    assert bool(get_relations(f"<p>{A}</p>{markup}<p>{B}</p>")[B] & Relation.BESIDE_FLOAT) == is_floated


@pytest.mark.parametrize(
    "text",
    [
        r"$$ \mathbf{y} ( s ) = \mathbf{b} \cdot e ^ { - k s } \sin ( \omega s + \phi ) , \forall s \geq 0 $$",
        " | ".join(f"<a href={n}.html>Part {n}</a>" for n in range(8)),
        "<br>".join(["Ola Dahl", "Mia Stone", "Raj Kumar", "Li Wen"] * 3),
        "Smith, J. and Lee, K. (2004). The birds of the northern coast and their winter habits. Field Notes, 12, 3-18.",
        "Photo by Ola Dahl for the harbour museum, taken from the deck of the evening ferry to the outer islands.",
        "This work is licensed under a Creative Commons Attribution 4.0 International License, as are all of its maps.",
    ],
    ids=["formula", "menu", "names", "citation", "credit", "license"],
)
def test_non_prose_is_not_a_paragraph(text):
    assert parse_body(f"{ARTICLE}<div>{text}</div>{IMAGE}<p>{D}</p>").paragraphs == [A, B, C, D]


@pytest.mark.parametrize(
    "text",
    [
        r"The decay \(e^{-\lambda t}\) of the swing is slow enough that a visitor can watch it for a whole afternoon.",
        "Photos taken by visitors show that the heron has stood on the same post every evening for three summers.",
        "Smith, the harbour master, wrote in 1904 that the heron had stood on the same post for three summers.",
    ],
)
def test_prose_that_resembles_metadata_is_a_paragraph(text):
    assert text in parse_body(f"{ARTICLE}<p>{text}</p>").paragraphs


def test_reply_is_text_only_for_its_own_image():
    replies = f"<div class=comment><img src=face.jpg><p>{A}!</p></div><div class=comment><p>{D}</p>{IMAGE}</div>"
    page = parse_body(f"<div>{ARTICLE}</div><div id=comments>{replies}</div>")
    assert [image.in_main_text for image in page.images] == [False, True]
    assert page.paragraphs == [A, B, C, D]


@pytest.mark.parametrize(
    "template",
    [
        "<ul><li>{0}<li>{1}</ul><ul class=captions><li>{2}<li>{3}</ul>",
        "<table><tr><td>{0}<td>{1}<tr><td>{2}<td>{3}</table>",
    ],
)
def test_separate_caption_list_is_paired_in_order(template):
    page = parse_body(ARTICLE + template.format(IMAGE, "<img src=b.jpg>", "Grey heron", "Old sailor"))
    assert [image.caption for image in page.images] == ["Grey heron", "Old sailor"]


def test_paragraphs_in_an_unclosed_figure_are_not_its_caption():
    page = parse_body(f"<p>{A}</p><figure>{IMAGE}<figcaption>Heron</figcaption><p>{B}</p><p>{C}</p>")
    assert (page.paragraphs, page.images[0].caption) == ([A, B, C], "Heron")
