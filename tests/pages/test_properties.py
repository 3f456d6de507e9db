from html import escape

from hypothesis import given, settings
from hypothesis import strategies as st

from gpulinks.pages.outline import MIN_PARAGRAPH_WORDS, clean_text, count_words
from gpulinks.pages.parser import read_page
from tests.support.markup import BLANK_DATA_URL, SITE_URL, A, parse_body

TAGS = (
    "a amp-img article aside b br button caption div em figcaption figure footer form frameset h1 img li main math nav "
    "noscript p picture pre script section select source span svg table td template title tr ul video x-y"
)
NAMES = "class id src srcset data-src data-bg href alt style hidden width poster lang role"
VALUES = f"caption figure sidebar comment photo lazy a.jpg b.jpg #caption // http://[ ² 1 main {BLANK_DATA_URL}"
TAG = st.sampled_from(TAGS.split())
ATTRIBUTES = st.builds(
    '{}="{}"'.format,
    st.sampled_from(NAMES.split()),
    st.sampled_from(VALUES.split())
    | st.sampled_from(["", "a.jpg 2x, b.jpg 9w,", "background:url(a.jpg)", "display:none"])
    | st.text(max_size=6),
)
TOKENS = st.one_of(
    st.builds(lambda tag, attributes: f"<{tag} {' '.join(attributes)}>", TAG, st.lists(ATTRIBUTES, max_size=3)),
    TAG.map("</{}>".format),
    st.sampled_from([A, "Figure 1: x", " ", "&shy;", "<br><br>", "<img src=a.jpg>", "<img src=c.jpg>", "<!--"]),
    st.text(max_size=8),
)
URLS = st.sampled_from([None, SITE_URL, "file:///a/b.html", "page.html", "not a url://"])


def assert_page_invariants(page):
    paragraph_count = len(page.paragraphs)
    assert all(text == clean_text(text) and count_words(text) >= MIN_PARAGRAPH_WORDS for text in page.paragraphs)
    urls = [url for image in page.images for url in image.addresses]
    assert len(set(urls)) == len(urls)
    assert all(urls)
    positions = [0, *(image.position for image in page.images), paragraph_count]
    assert positions == sorted(positions)
    for image in page.images:
        assert image.addresses
        assert image.inside is None or (image.inside < paragraph_count and image.position - image.inside in (0, 1))
        assert min(image.words_before, image.words_after) >= 0
        assert all(0 <= index < paragraph_count for index in image.cited_by)
        assert "" not in (image.alt, image.title, image.caption, *image.blocks)
    assert len(page.language) == 2


@settings(max_examples=300)
@given(st.lists(TOKENS, max_size=40), URLS)
def test_tag_soup_gives_a_consistent_page(tokens, url):
    assert_page_invariants(read_page("".join(tokens).encode(), url))


@given(st.binary(max_size=300), st.none() | st.text(max_size=20).map("text/html; charset={}".format))
def test_any_bytes_give_a_consistent_page(data, content_type):
    assert_page_invariants(read_page(data, content_type=content_type))


@given(st.lists(st.tuples(st.integers(0, len(A)), st.sampled_from(["b", "span", "x-y", "sup", "mark"])), max_size=12))
def test_inline_tags_never_change_the_text(spans):
    html, start = "", 0
    for end, tag in sorted(spans):
        html, start = f"{html}<{tag}>{A[start:end]}</{tag}>", end
    assert parse_body(f"<p>{html}{A[start:]}</p>").paragraphs == [A]


WRAPPERS = st.sampled_from(["<p>{}</p>", "<div><div>{}</div></div>", "<table><tr><td>{}</table>", "{}<br><br>"])


@given(st.lists(st.tuples(st.none() | st.text("ab<&é ", max_size=9), WRAPPERS), max_size=12))
def test_page_without_boilerplate_preserves_content_and_order(items):
    html, paragraphs, positions = "", [], []
    for index, (text, wrapper) in enumerate(items):
        if text is None:
            positions.append(len(paragraphs))
        else:
            paragraphs.append(" ".join(f"{A} {text}".split()))
        html += wrapper.format(f"<img src={index}.jpg>" if text is None else escape(f"{A} {text}"))
    page = parse_body(html)
    assert (page.paragraphs, [image.position for image in page.images]) == (paragraphs, positions)
