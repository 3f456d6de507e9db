"""Content that a browser renders from outside the plain DOM: shadow roots, frames, streams, CSS and SVG."""

from html import escape

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulinks.errors import UnusableError
from gpulinks.pages import limits
from tests.support.markup import BLANK_DATA_URL, SITE_URL, A, B, C, D, get_image_urls, parse_body

CONTENT = f"<p>{B}</p><img src=a.jpg><p>{C}</p>"
PENDING = "<!--$?--><template id={}></template><p>{}</p><!--/$-->"


def make_frame(markup):
    return f'<iframe srcdoc="{escape(markup)}"></iframe>'


def make_host(shadow, light=""):
    return f"<x-host><template shadowrootmode=open>{shadow}</template>{light}</x-host>"


@pytest.mark.parametrize(
    ("markup", "trailer"),
    [
        (make_host(CONTENT), ""),
        (make_host(make_host(CONTENT), f"<p>{D}</p>"), ""),
        (make_host(f"<slot name=x><p>{D}</p></slot><img src=a.jpg><slot></slot>", f"<p>{C}<p slot=x>{B}</p>"), ""),
        (make_host(f"<slot name=x>{CONTENT}</slot>"), ""),
        (make_host(make_host("<div><slot></slot></div>", "<slot></slot>"), CONTENT), ""),
        (make_frame(f"<!DOCTYPE html><title>Frame</title><base href=/other/><body>{CONTENT}"), ""),
        (make_frame(make_frame(make_host(CONTENT))), ""),
        (make_host(make_frame(CONTENT)), ""),
        (PENDING.format("B:0", D), f"<div hidden id=S:0>{CONTENT}</div>"),
        (PENDING.format("B:0", D), f'<div hidden id=S:7>{CONTENT}</div><script>$RC("B:0","S:7")</script>'),
        (
            PENDING.format("B:0", D),
            f"<div hidden id=S:0><p>{B}</p><template id=P:1></template><p>{C}</p></div>"
            '<div hidden id=S:1><img src=a.jpg></div><script>$RS("S:1","P:1");$RC("B:0","S:0")</script>',
        ),
        (f"<section hidden=until-found>{CONTENT}</section>", ""),
        (f"<div role=tabpanel hidden>{CONTENT}</div>", ""),
        (f"<div class=accordion-body style='display: none'>{CONTENT}</div>", ""),
        (f"<div class='tab-pane hidden'>{CONTENT}</div>", ""),
        (f"<details><summary>More</summary>{CONTENT}</details>", f"<div hidden><p>{D}</p></div>"),
    ],
)
def test_content_is_read_at_its_rendered_position(markup, trailer):
    page = parse_body(f"<article><p>{A}</p>{markup}<p>{A}</p></article>{trailer}")
    assert page.paragraphs == [A, B, C, A]
    assert [(image.addresses, image.position, image.in_main_text) for image in page.images] == [
        ([SITE_URL + "a.jpg"], 2, True)
    ]


COMPOSITION_TOKENS = [
    *("<x-y>", "</x-y>", "</template>", "<slot>", "</slot>", "<div>", "</div>"),
    *("<!--$?-->", "<!--/$-->", "<svg>", "<table>", "text"),
    *("<template shadowrootmode=open>", "<template id=B:0>", "<template id=P:1 shadowrootmode=open>"),
    *("<div hidden id=S:0>", "<div id=S:1 slot=a>", "<slot name=a>", "<img src=a.jpg>", make_frame(make_host("x"))),
]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(COMPOSITION_TOKENS), max_size=20))
def test_malformed_composition_preserves_preceding_text(tokens):
    assert parse_body(f"<p>{A}</p><section>{''.join(tokens)}").paragraphs[0] == A


def test_limits_apply_inside_frames():
    with pytest.raises(UnusableError, match="nested elements"):
        parse_body(make_frame("<div>" * 100_000))
    markup = CONTENT
    for _ in range(limits.MAX_FRAME_DEPTH):
        markup = make_frame(markup)
    assert parse_body(markup).paragraphs == [B, C]
    with pytest.raises(UnusableError, match="nested frames"):
        parse_body(make_frame(markup))


@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        ("<div style='background:linear-gradient(rgba(0,0,0,.2),#000),url(a.jpg)'></div>", "a.jpg"),
        ("""<div style='BACKGROUND-IMAGE: URL("a(1).jpg")'></div>""", "a(1).jpg"),
        ("<div style='background-image:image-set(url(a.jpg) 1x)'></div>", "a.jpg"),
        ("<div style='cursor:url(c.png);mask:url(m.png);--icon:url(i.png)'></div>", ""),
        ("<div style='--photo:url(a.jpg)'></div>", "a.jpg"),
        ("<style>:root{--x: url('a.jpg')}</style><div style='background:var(--x)'></div>", "a.jpg"),
        (f"<style>*{{--x:url(a.jpg)}}</style><img src='{BLANK_DATA_URL}' style='background-image:var(--x)'>", "a.jpg"),
        ("<img src=a.jpg style='background:url(blur.jpg)'>", "a.jpg"),
        ("<div data-background-image=a.jpg style='background:url(blank.gif)'></div>", "a.jpg"),
        ("<div data-bgset='s.jpg 300w, a.jpg 900w'></div>", "a.jpg"),
        ("<span data-background='url(a.jpg)'></span>", "a.jpg"),
        ("<div data-src=a.jpg></div>", "a.jpg"),
        ("<div data-src=a.jpg><img src=a.jpg></div>", "a.jpg"),
        ("<div data-background=dark data-bg-color=#fff data-src=/film.mp4></div>", ""),
        ("<svg><mask><image href=m.png /></mask><g><image xlink:href=a.jpg /></g></svg>", "a.jpg"),
        ("<a href=a.jpg><img src=t.jpg></a>", "t.jpg a.jpg"),
        ("<img src=a.jpg><a href=a.jpg><img src=t.jpg></a>", "a.jpg"),
        ("<a href=/wiki/File:A.jpg><img src=t.jpg></a>", "t.jpg"),
        ("<a href=a.jpg><img src=zoom.png></a>", "zoom.png"),
        ("<img class=hero-mobile src=m.jpg alt=A><img class=hero src=a.jpg alt=A>", "a.jpg m.jpg"),
        ("<img class=md:hidden src=m.jpg><img class='hidden md:block' src=a.jpg>", "a.jpg m.jpg"),
        ("<div><p class=d-md-none><img src=m.jpg alt=A></p><p><img src=a.jpg alt=A></p></div>", "a.jpg m.jpg"),
        (
            "<style>.y{display:none}@media (min-width:40em){.x{display:none}.y{display:block}}</style>"
            "<img class=x src=m.jpg alt=A><img class=y src=a.jpg alt=A>",
            "a.jpg m.jpg",
        ),
    ],
)
def test_image_candidates(markup, expected):
    assert get_image_urls(markup) == ([expected.split()] if expected else [])


@pytest.mark.parametrize("name", ["b-preview.png", "blur.png", "loading-dock.jpg"])
def test_placeholder_word_in_name_does_not_merge_visible_images(name):
    assert get_image_urls(f"<div><img src=a.png alt=A><img src={name} alt=A></div>") == [["a.png"], [name]]


def test_svg_title_is_alt_text():
    assert parse_body("<svg><title>A heron</title><image href=a.jpg /></svg>").images[0].alt == "A heron"


@pytest.mark.parametrize("separator", ["\n", "<br>"])
def test_highlighted_code_keeps_its_text(separator):
    code = f"<pre><code><span class=k>if</span> a&lt;<b>b</b>:{separator}<span>run</span>()</code></pre>"
    assert parse_body(f"<div>{code}<img src=a.jpg></div>").images[0].blocks == ["if a<b: run()"]
