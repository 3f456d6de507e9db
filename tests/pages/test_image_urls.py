import pytest
from ada_url import join_url
from hypothesis import given
from hypothesis import strategies as st

from gpulinks.pages.image_urls import UrlResolver
from tests.support.markup import BLANK_DATA_URL, SITE_URL, A, get_image_urls, parse_body

EMBEDDED_DATA_URL = "data:image/jpeg;base64," + "QUJD" * 900
SVG_DATA_URL = "data:image/svg+xml;base64," + "QUJD" * 900


@pytest.mark.parametrize(
    ("url", "base", "reference", "expected"),
    [
        (SITE_URL + "a/b.html", None, "../x.jpg?v=1&amp;w=2#top", [SITE_URL + "x.jpg?v=1&w=2"]),
        (SITE_URL + "a/b.html", None, "/x.jpg", [SITE_URL + "x.jpg"]),
        (SITE_URL + "a/b.html", "static/", " my\npics\\é 1%2B.jpg ", [SITE_URL + "a/static/mypics/%C3%A9%201%2B.jpg"]),
        (SITE_URL, None, "HTTPS://Bücher.test:443/./x.jpg", ["https://xn--bcher-kva.test/x.jpg"]),
        ("file:///a/b.html", None, "//cdn.test/x.jpg", ["https://cdn.test/x.jpg"]),
        ("file:///a/b.html", SITE_URL, "b_files/x.jpg", [SITE_URL + "b_files/x.jpg", "file:///a/b_files/x.jpg"]),
        (None, None, "../my pic.jpg", ["../my pic.jpg"]),
        (None, "static/", "x.jpg", ["static/x.jpg"]),
        (None, SITE_URL, "x.jpg", [SITE_URL + "x.jpg"]),
        (SITE_URL, "http://[", "x.jpg", [SITE_URL + "x.jpg"]),
    ],
)
def test_urls_resolve_as_in_a_browser(url, base, reference, expected):
    page = parse_body(f'<img src="{reference}">', head=f'<base href="{base}">' if base else "", url=url)
    assert [image.addresses for image in page.images] == [expected]


@given(st.lists(st.sampled_from([*"a/.?:@&=;!$()*~+,-_", "..", "%2e", "%2E", "%20", "%"]), max_size=12))
def test_resolver_fast_path_matches_url_parser(segments):
    url = SITE_URL + "".join(segments)
    assert UrlResolver(SITE_URL, None).resolve(url) == [join_url(SITE_URL, url)]


@pytest.mark.parametrize("reference", ["", " ", "#", "about:blank", "javascript:void(0)", "http://["])
def test_unfetchable_url_yields_no_image(reference):
    assert get_image_urls(f'<img src="{reference}">') == []


@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        (f'<img src="{BLANK_DATA_URL}" data-src=a.jpg>', "a.jpg"),
        ("<img src=spacer.gif data-original=a.jpg>", "a.jpg"),
        ("<img src=a-blur.jpg data-lazy-src=a.jpg>", "a.jpg"),
        ("<img src='a.jpg?w=20' data-src='a.jpg?w=900'>", "a.jpg?w=900"),
        ("<img src=p_files/a.jpg data-src=/up/a.jpg>", "up/a.jpg p_files/a.jpg"),
        (f'<img src="{EMBEDDED_DATA_URL}" data-src=a.jpg>', f"a.jpg {EMBEDDED_DATA_URL}"),
        ("<img ng-src=a.jpg data-thumb=t.jpg data-image-title=b.jpg data-image-id=7>", "a.jpg"),
        ("""<img src=x.gif data-src='{"default":"\\/a.img"}'>""", "a.img x.gif"),
        ("<img src=a.jpg data-zoom-image=big.jpg>", "big.jpg a.jpg"),
        ("<img src=preview.png>", "preview.png"),
        ("<img src=preview.png srcset='preview@2x.png 2x'>", "preview@2x.png preview.png"),
        ("<img src=s.jpg srcset='s.jpg 300w, l.jpg 1200w,m.jpg 600w'>", "l.jpg m.jpg s.jpg"),
        ("<img src=l.jpg width=1200 srcset='s.jpg 300w'>", "l.jpg s.jpg"),
        ("<img srcset='w_1,h_2/a.jpg, w_3,h_4/a.jpg 1.5x,'>", "w_3,h_4/a.jpg w_1,h_2/a.jpg"),
        ("<img srcset='blank.gif 2000w' data-srcset='s.jpg 300w, l.jpg 900w'>", "l.jpg s.jpg"),
        ("<picture><source srcset=a.avif><source srcset=a.webp><img src=a.jpg></picture>", "a.avif a.webp a.jpg"),
        ("<picture><source media='(max-width: 40em)' srcset=crop.jpg><img src=a.jpg></picture>", "a.jpg crop.jpg"),
        (f'<picture><source data-srcset=a.webp><img src="{BLANK_DATA_URL}"></picture>', "a.webp"),
        ("<picture><source type=image/svg+xml srcset=a.svg><img src=a.png></picture>", "a.svg a.png"),
        (f'<img src="{SVG_DATA_URL}" data-src=a.jpg>', "a.jpg"),
        (f'<div><img aria-hidden=true src="{SVG_DATA_URL}"><picture><img src=a.jpg alt=A></picture></div>', "a.jpg"),
        (f'<img src=a.jpg><div style="background: url({SVG_DATA_URL})"></div>', "a.jpg"),
        ("<amp-img src=a.jpg><amp-img placeholder src=s.jpg></amp-img></amp-img>", "a.jpg"),
        ("<amp-img src=a.webp><amp-img fallback src=a.jpg></amp-img></amp-img>", "a.jpg a.webp"),
        ("<amp-img src=a.jpg><noscript><img src=a.jpg></noscript></amp-img>", "a.jpg"),
        ("<img data-src=a.jpg><noscript><img src=a.jpg></noscript>", "a.jpg"),
        ("<noscript><img src=a.jpg></noscript><img data-src=a.jpg>", "a.jpg"),
        ("<img src=loading.gif><noscript><img src=a.jpg></noscript>", "a.jpg"),
        ("<img class=lazy src=s.jpg><noscript><img src=a.jpg></noscript>", "a.jpg s.jpg"),
        ("<div><div><img src=60/a.png></div><img><noscript><img src=900/a.png></noscript></div>", "900/a.png 60/a.png"),
        (
            f'<div><img aria-hidden=true src="{EMBEDDED_DATA_URL}"><picture><img src=a.jpg alt=A></picture></div>',
            "a.jpg",
        ),
        ("<div><img class=placeholder src=s.jpg><img src=a.jpg></div>", "a.jpg"),
        ("<div><img hidden src=dark.jpg alt=A><img src=light.jpg alt=A></div>", "light.jpg dark.jpg"),
        ("""<div style="color: red; background: #000 url('a.jpg')"></div>""", "a.jpg"),
        ("<div style='background-image:url(s.jpg)'><img src=a.jpg></div>", "a.jpg"),
        ("<video poster=a.jpg>No video</video>", "a.jpg"),
        (f"<img src=a.jpg><p>{A}</p><img src=a.jpg>", "a.jpg"),
    ],
)
def test_variants_merge_with_preferred_url_first(markup, expected):
    assert get_image_urls(markup) == [expected.split()]


@pytest.mark.parametrize(
    "markup",
    [
        "<img src=a.jpg alt=Boat><img src=b.jpg alt=Boat>",
        "<img src=x9.gif data-src=a.jpg><img src=x9.gif data-src=b.jpg>",
        "<picture><source srcset=a.jpg><img src=x9.gif></picture>"
        "<picture><source srcset=b.jpg><img src=x9.gif></picture>",
        "<img src=a.jpg><noscript><img src=b.jpg></noscript>",
        "<img data-src=a.jpg><noscript><img src=b.jpg width=1 height=1></noscript>",
        "<img data-src=a.jpg alt=Boat><noscript><img src=a.jpg alt=Boat></noscript>"
        "<img data-src=b.jpg alt=Boat><noscript><img src=b.jpg alt=Boat></noscript>",
        "<img src=x9.gif class=lazy><noscript><img src=a.jpg></noscript>"
        "<img src=x9.gif class=lazy><noscript><img src=b.jpg></noscript>",
        "<noscript><img src=a.jpg></noscript><img data-src=a.jpg>"
        "<noscript><img src=b.jpg></noscript><img data-src=b.jpg>",
        "<img><noscript><img src=a.jpg></noscript><img><noscript><img src=b.jpg></noscript>",
        "<img src=a.jpg alt=One class=preview><img src=b.jpg alt=Two>",
    ],
)
def test_distinct_adjacent_images_are_not_merged(markup):
    assert get_image_urls(markup) == [["a.jpg"], ["b.jpg"]]


def test_img_tags_in_scripts_comments_and_templates_are_ignored():
    assert get_image_urls("<script>'<img src=a>'</script><!-- <img src=b> --><template><img src=c></template>") == []


@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        ("<object data=plan type=image/svg+xml>Your browser is old</object>", [["plan"]]),
        ("<embed src=a.png>", [["a.png"]]),
        ("<object data=a.svg><img src=a.png></object><object data=b.svg></object>", [["a.png", "a.svg"], ["b.svg"]]),
        ("<embed src=a.pdf><object data=a.swf?poster=b.png><img src=c.png></object>", [["c.png"]]),
    ],
)
def test_object_and_embed_images(markup, expected):
    assert get_image_urls(markup) == expected


@pytest.mark.parametrize(("head", "directory"), [("", "body"), ('<base href="/head/">', "head")])
def test_first_base_element_applies_in_head_or_body(head, directory):
    page = parse_body(
        '<img src="a.jpg"><nav><base href="/body/"></nav><base href="/last/">', head=head, url="https://a.org/"
    )
    assert [image.addresses for image in page.images] == [[f"https://a.org/{directory}/a.jpg"]]


def test_inline_svg_file_is_an_image():
    page = parse_body(f'<figure><img src="{SVG_DATA_URL}"><img src=a.jpg></figure>')
    assert [image.addresses[0] for image in page.images] == [SVG_DATA_URL, SITE_URL + "a.jpg"]
