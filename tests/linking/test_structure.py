"""Links from parsed markup."""

import pytest

from gpulinks.pages.page import LoadedPage
from tests.support.linking import fit_and_link, make_image
from tests.support.markup import ARTICLE, A, B, C, D, parse_body

ONE, TWO = "<img src=1.jpg>", "<img src=2.jpg>"


def link_markup(body):
    page = parse_body(body)
    images = [make_image(name=image.addresses[0]) for image in page.images]
    for image, markup in zip(images, page.images, strict=True):
        image.markup = markup
    links = fit_and_link([LoadedPage("site", "page.html", page, images)])
    return [page.paragraphs[index] if index >= 0 else None for index in links.paragraph_index]


CASES = {
    "steps": (
        f"<p>{A}</p><ol><li>Lift the lid.{ONE}<li>Turn the key.{TWO}</ol><p>{B}</p>",
        ["Lift the lid.", "Turn the key."],
    ),
    "rows": (f"<p>{A}</p><table><tr><td>{ONE}<td>{B}<tr><td>{TWO}<td>{C}</table>", [B, C]),
    "short rows": (
        f"<p>{A}</p><table><tr><td>{ONE}<td>Clove hitch<tr><td>{TWO}<td>Reef knot</table><p>{B}</p>",
        ["Clove hitch", "Reef knot"],
    ),
    "text column": (f"<table><tr><td><p>{A}<p>{B}<td>{ONE}<tr><td><p>{C}<p>{D}<td>{TWO}</table>", [A, C]),
    "cards": (
        f"<p>{A}</p><div class=x>{ONE}<h3>Tea</h3><p>{B}</p></div><div class=x>{TWO}<h3>Jam</h3><p>{C}</p></div>",
        [B, C],
    ),
    "lead-in": (f"<p>{A}</p><p>The menu looks like this:</p>{ONE}<p>{B}</p>", ["The menu looks like this:"]),
    "lead-in above code": (
        f"<p>{A}</p><p>Now draw the curve:</p><pre>plot(x)</pre>{ONE}<p>{B}</p>",
        ["Now draw the curve:"],
    ),
    "lead-in above a list": (f"<p>{A[:-1]}:</p><ul><li>one<li>two</ul>{ONE}<p>{B}</p>", [A[:-1] + ":"]),
    "shown above": (f"<p>{A}</p>{ONE}<p>As shown above, {B}</p>", [f"As shown above, {B}"]),
    "lead image": (f"{ONE}<h1>Harbour</h1>{ARTICLE}", [A]),
    "infobox": (f"<table><tr><td>{ONE}<tr><th>Born<td>In a small town by the sea</table>{ARTICLE}", [A]),
    "section start": (f"<p>{A}</p><h2>Next</h2>{ONE}<p>{B}</p>", [B]),
    "sections": (
        f"<h2>X</h2>{ONE}<p>{A}</p>{TWO}<p>{B}</p>"
        f"<h2>Y</h2><img src=3.jpg><p>{C}</p><h2>Z</h2><img src=4.jpg><p>{D}</p>",
        [A, B, C, D],
    ),
    "float": (f"<p>{A}</p><img src=1.jpg align=left><p>{B}</p>", [B]),
    "starts a paragraph": (f"<p>{A}</p><p>{ONE}{B}</p><p>{C}</p>", [B]),
    "forum": (
        "".join(f"<div class=comment><p>{text}</p>{image}</div>" for text, image in [(A, ""), (B, ONE), (C, TWO)]),
        [B, C],
    ),
    "banner": (
        f"<table><tr><td><a href=/>{ONE}</a></table>{ARTICLE}".replace("<table>", "<table class=header>"),
        [None],
    ),
}


@pytest.mark.parametrize(("body", "expected"), CASES.values(), ids=CASES)
def test_structure_determines_link(body, expected):
    assert link_markup(body) == expected
