"""Scale one dimension of a page tenfold: function calls, peak memory and output must grow at most linearly."""

import pickle
import sys
import tracemalloc
from contextlib import suppress
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpulinks
from gpulinks.errors import UnusableError
from gpulinks.pages import long_paragraphs
from gpulinks.pages.loading import build_page_from_record
from gpulinks.readers.records import Record, Reference
from tests.pages.test_properties import assert_page_invariants
from tests.support import runs
from tests.support.markup import BLANK_DATA_URL, A, parse_body

MAX_GROWTH = 15


def repeat_markup(template, repeat_count):
    return "".join(template.replace("@", str(index)) for index in range(repeat_count))


IMAGE = "<img src=@.jpg>"
PAGE_BUILDERS = {
    "paragraphs": lambda n: repeat_markup(f"<p>{A}</p>", n) + IMAGE,
    "paragraphs and images": lambda n: repeat_markup(f"<p>{A}</p>{IMAGE}", n),
    "paragraphs, then images": lambda n: repeat_markup(f"<p>{A}</p>", n) + repeat_markup(IMAGE, n),
    "paragraph length and images": lambda n: f"<p>{(A + ' ') * n}</p>" + repeat_markup(IMAGE, n),
    "images in a paragraph": lambda n: "<p>" + repeat_markup(f"{A} {IMAGE}", n),
    "caption length and images": lambda n: f"<figure>{repeat_markup(IMAGE, n)}<figcaption>{A * n}</figure>",
    "title length and images": lambda n: f"<h1>{A * n}</h1>" + repeat_markup(IMAGE, n),
    "depth": lambda n: repeat_markup(f"<div>{A}{IMAGE}", n),
    "inline depth": lambda n: repeat_markup(f"<span class=a@>{A}{IMAGE}", n),
    "nested lists": lambda n: repeat_markup("<ul><li><a href=@>Item</a>", n) + IMAGE,
    "list items": lambda n: "<ol>" + repeat_markup(f"<li>Open lid @.{IMAGE}", n),
    "table rows": lambda n: "<table>" + repeat_markup(f"<tr><td>{IMAGE}<td>Opens the file @.", n),
    "line breaks": lambda n: repeat_markup(f"{A}<br>", n) + IMAGE,
    "citations": lambda n: repeat_markup(f"<p>{A}<a href=#f>1</a></p><figure id=f>{IMAGE}</figure>", n),
    "base URL": lambda n: f"<base href=/{'a' * 100 * n}/>" + repeat_markup(IMAGE, 2 * n),
    "link URL": lambda n: f"<a href={'a' * 100 * n}.jpg>" + repeat_markup(IMAGE, n),
    "wrapper class": lambda n: f"<span class='{repeat_markup('name@ ', 10 * n)}'>" + repeat_markup(IMAGE, n),
    "srcset": lambda n: f"<img srcset='{repeat_markup('@.jpg @w, ', n)}'>",
    "picture sources": lambda n: (
        f"<picture><source srcset='{repeat_markup('s@.jpg @w, ', n)}'>" + repeat_markup(IMAGE, n)
    ),
    "variants": lambda n: "<img src=a.jpg alt=A>" + repeat_markup("<img class=md:hidden src=@.jpg alt=A>", n),
    "style rules": lambda n: (
        f"<style>{repeat_markup('.c@{display:none}', n)}</style>" + repeat_markup("<img class=c@ src=@ alt=A>", n)
    ),
    "CSS variable": lambda n: (
        f"<style>*{{--x:url(data:image/png;base64,{'A' * 100 * n})}}</style>"
        + repeat_markup(f"<p><img src='{BLANK_DATA_URL}' style='background:var(--x)'>Text", n)
    ),
    "shadow roots": lambda n: repeat_markup(
        f"<x-y><template shadowrootmode=open><slot></slot></template><p>{A}</x-y>", n
    ),
    "frames": lambda n: repeat_markup(f"<iframe srcdoc='<p>{A}{IMAGE}'></iframe>", n),
    "streamed segments": lambda n: (
        repeat_markup("<template id=B:@></template>", n) + repeat_markup(f"<p hidden id=S:@>{A}</p>", n)
    ),
}


def measure_parsing(markup):
    """Return the number of function calls, the peak of traced memory and the size of the pickled page."""
    events, page = count(), None
    tracemalloc.start()
    sys.setprofile(lambda *_: next(events))
    try:
        with suppress(UnusableError):
            page = parse_body(markup)
    finally:
        sys.setprofile(None)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return next(events), peak_bytes, len(pickle.dumps(page))


@pytest.mark.parametrize("dimension", PAGE_BUILDERS)
def test_parsing_cost_is_linear(dimension):
    small_markup, large_markup = (PAGE_BUILDERS[dimension](size) for size in (50, 500))
    with suppress(UnusableError):
        parse_body(small_markup)  # Loads the tables.
    for small, large in zip(measure_parsing(small_markup), measure_parsing(large_markup), strict=True):
        assert large <= MAX_GROWTH * small


@pytest.mark.parametrize("tag", ["body", "HTML"])
def test_attributes_of_repeated_root_tags_are_limited(tag):
    assert parse_body(f"<p>{A}</p>" + f"<{tag} class=a id=b>" * 10_000).paragraphs == [A]
    with pytest.raises(UnusableError, match="attributes in its <html> and <body> tags"):
        parse_body(repeat_markup(f"<{tag} x='>' a@>", 6_000))


def test_rows_of_long_paragraph_and_many_images_are_linear(tmp_path):
    sizes = []
    for image_count in (20, 200):
        (site := tmp_path / f"site{image_count}").mkdir()
        for index in range(image_count):
            runs.write_image(site / f"{index}.jpg", index % 4)
        text = repeat_markup(f"{A} Number @. ", 8 * image_count).strip()
        (site / "page.html").write_text(f"<p>{text}</p>" + repeat_markup(IMAGE, image_count))
        table = gpulinks.run(site, tmp_path / f"out{image_count}", workers=0, progress=False).images.read()
        paragraphs = table["paragraph"].drop_null().to_pylist()
        assert paragraphs
        assert all(paragraph in text for paragraph in paragraphs)
        sizes.append(table.nbytes)
    assert sizes[1] <= MAX_GROWTH * sizes[0]


@given(st.sampled_from([A + " ", "word ", "船が港に戻る。", "船"]), st.integers(3_990, 13_000), st.integers(14, 18))
def test_splitting_preserves_text_and_image_positions(unit, length, image_count):
    text = (unit * length)[:length].strip()
    page = parse_body(f"<img src=a.jpg><p>{text}</p>{repeat_markup(IMAGE, image_count)}<p>{A}</p>")
    assert_page_invariants(page)
    assert "".join(page.paragraphs[:-1]).replace(" ", "") == text.replace(" ", "")
    assert [image.position for image in page.images] == [0] + [len(page.paragraphs) - 1] * image_count
    if len(page.images) > long_paragraphs.MAX_IMAGES_WITHOUT_SPLITTING:
        assert max(map(len, page.paragraphs)) <= long_paragraphs.MAX_PARAGRAPH_LENGTH
    else:
        assert page.paragraphs == [text, A]


def test_long_paragraph_of_a_dataset_record_is_split():
    page = build_page_from_record(Record([(A + " ") * 100, *(Reference([f"{index}.jpg"]) for index in range(20))]))
    assert all(len(text) <= long_paragraphs.MAX_PARAGRAPH_LENGTH and text.endswith(".") for text in page.paragraphs)
