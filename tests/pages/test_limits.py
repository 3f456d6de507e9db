import gc
from contextlib import suppress

import pytest

from gpulinks.errors import Reason, UnusableError
from gpulinks.pages import limits, parser
from tests.support.markup import A, parse_body

OVER_LIMIT_MARKUP = {
    "bytes": lambda: " " * (limits.MAX_PAGE_BYTES + 1),
    "tags": lambda: "<br>" * (limits.MAX_TAGS + 1),
    "nested blocks": lambda: "<div>" * 100_000 + "</div>" * 100_000,
    "nested tables": lambda: "<TABLE><TR><TD>" * 10_000,
    "nested lists": lambda: "<ul><li>" * 10_000,
    "nested with stray end tags": lambda: "<span><div></span></i>" * 10_000,
    "nested across formatting": lambda: "<b><div></b>" * 10_000,
    "nested out of scope": lambda: "<div><table></div></table>" * 10_000,
    "nested self-closing": lambda: "<div/>" * 20_000,
    "copies": lambda: "".join(f"<p><b id={n}></p>" for n in range(1900)),
    "names of tags": lambda: "".join(f"<x-{n}></x-{n}>" for n in range(70_000)),
    "names of attributes": lambda: "".join(f"<br data-a{n}='x y' b{n}>" for n in range(45_000)),
    "attributes": lambda: "<p " + " ".join(f"a{n}='x y'" for n in range(6000)) + ">",
}


@pytest.mark.parametrize("case", OVER_LIMIT_MARKUP)
def test_page_over_limit_is_rejected_before_parsing(case, monkeypatch):
    monkeypatch.setattr(parser, "LexborHTMLParser", None)
    with pytest.raises(UnusableError, match="the page has more than") as exception_info:
        parser.read_page(OVER_LIMIT_MARKUP[case]().encode())
    assert exception_info.value.reason == Reason.TOO_LARGE


def test_the_depth_limit_is_exact_on_small_pages():
    assert parse_body("<div>" * limits.MAX_DEPTH + f"{A}<img src=a.jpg>").paragraphs == [A]
    with pytest.raises(UnusableError, match="nested"):
        parse_body("<div>" * (limits.MAX_DEPTH + 1) + A)


@pytest.mark.parametrize(
    ("prefix", "repeated"),
    [
        ("<table>", "<tr><td><font size=2><div>x"),
        ("", "<p><font size=2>x"),
        ("<ul>", "<li><a href=x><b>x"),
        ("", "<b><p>x</b></p>"),
        ("<select>", "<option>x"),
        ("<svg>", "<path d='M 1 2'/><g></g>"),
        ("", "<script>'<div><div>'</script><!-- <div> -->"),
    ],
)
def test_long_malformed_page_does_not_exceed_depth_limit(prefix, repeated):
    assert parse_body(f"<p>{A}</p>{prefix}{repeated * 10_000}").paragraphs == [A]


def test_attribute_values_do_not_count_as_names():
    assert parse_body(f"<p>{A}</p>" + "".join(f"<br id=a{n} title='b{n} c{n}'>" for n in range(60_000))).paragraphs == [
        A
    ]


def test_a_long_script_does_not_count_as_tags():
    names = " ".join(f"a{n}" for n in range(200_000))
    assert parse_body(f"<script>{names}</script><p>{A}</p>").paragraphs == [A]


@pytest.mark.parametrize("is_gc_enabled", [True, False])
@pytest.mark.parametrize("depth", [1, limits.MAX_DEPTH + 1])
def test_garbage_collector_state_is_restored(is_gc_enabled, depth):
    (gc.enable if is_gc_enabled else gc.disable)()
    try:
        with suppress(UnusableError):
            parse_body("<div>" * depth + A)
        assert gc.isenabled() == is_gc_enabled
    finally:
        gc.enable()
