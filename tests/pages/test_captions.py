import pytest

from tests.support.markup import A, B, C, parse_body

CAPTION_TEMPLATES = {
    "figure": "<figure>{img}<figcaption><p>{text}</p></figcaption></figure>",
    "caption above": "<figure><figcaption>{text}</figcaption><div><a href=a.jpg>{img}</a></div></figure>",
    "bare figure": "<figure>{img}<p>{text}</p></figure>",
    "WordPress": "<div class='wp-caption alignleft'>{img}<p class=wp-caption-text>{text}</p></div>",
    "WordPress gallery": "<dl class=gallery-item><dt>{img}</dt><dd class=gallery-caption>{text}</dd></dl>",
    "Blogger": "<table class=tr-caption-container><tr><td>{img}<tr><td class=tr-caption>{text}</table>",
    "MediaWiki": "<div class=thumb><div class=thumbinner>{img}<div class=thumbcaption>{text}</div></div></div>",
    "Drupal": "<div><div class=field--name-image>{img}</div><div class=field--name-field-caption>{text}</div></div>",
    "Joomla": "<p><span class=wf_caption>{img}<span>{text}</span></span></p>",
    "DocBook": "<div class=figure><p class=title>{text}</p><div class=figure-contents>{img}</div></div>",
    "Asciidoctor": "<div class=imageblock><div class=content>{img}</div><div class=title>{text}</div></div>",
    "table": "<table><caption align=bottom>{text}</caption><tr><td>{img}</table>",
    "sibling": "<p>{img}</p><p class=imageCaption>{text}</p>",
    "span": "<div>{img}<span class=caption>{text}</span></div>",
    "microdata": "<div>{img}<div itemprop=caption>{text}</div></div>",
}


def get_captions(body):
    page = parse_body(f"<p>{A}</p>{body}<p>{B}</p>")
    assert page.drop_short_paragraphs().paragraphs == [A, B]
    return [image.caption for image in page.images]


@pytest.mark.parametrize("text", ["A grey heron", C])
@pytest.mark.parametrize("template_name", CAPTION_TEMPLATES)
def test_caption_is_excluded_from_paragraphs(template_name, text):
    assert get_captions(CAPTION_TEMPLATES[template_name].format(img="<img src=a.jpg>", text=text)) == [text]


@pytest.mark.parametrize("template_name", CAPTION_TEMPLATES)
def test_adjacent_images_keep_separate_captions(template_name):
    first, second = (
        CAPTION_TEMPLATES[template_name].format(img=f"<img src={name}.jpg>", text=name) for name in ("one", "two")
    )
    assert get_captions(f"<div><img src=none.jpg></div><div>{first}{second}</div>") == [None, "one", "two"]


@pytest.mark.parametrize(
    ("markup", "caption"),
    [
        ("<p><img src=a.jpg></p><p><em>A heron</em></p>", "A heron"),
        ("<p><img src=a.jpg><br><small>A heron</small></p>", "A heron"),
        ("<div class=photo><img src=a.jpg><div>A heron</div></div>", "A heron"),
        (f"<img src=a.jpg><p>Figure 2.1: {C}</p>", f"Figure 2.1: {C}"),
        ("<div><img src=a.jpg><p class=caption>A heron</p><p class=credit>Archive</p></div>", "A heron Archive"),
        ("<table><tr><td><img src=a.jpg><tr><td><font size=1>A heron</table>", "A heron"),
        ("<p>Look at this: <img src=a.jpg></p>", None),
        ("<img src=a.jpg><p>Next comes <em>lunch</em>.</p>", None),
        ("<div class=photo><img src=a.jpg><h2>Lunch</h2></div>", None),
        (f"<img src=a.jpg><table><caption>{C}</caption></table>", None),
        (f"<img src=a.jpg><figure><video></video><figcaption>{C}</figcaption></figure>", None),
    ],
)
def test_caption_heuristics(markup, caption):
    assert get_captions(markup) == [caption]


@pytest.mark.parametrize("text", [f"Figure 2.1 shows this. {C}", f"<em>{C}</em>"])
def test_paragraph_below_image_is_not_a_caption(text):
    page = parse_body(f"<div class=image><img src=a.jpg><p>{text}</p></div>")
    assert (len(page.paragraphs), page.images[0].caption) == (1, None)


def test_panels_inherit_the_figure_caption():
    panel = "<figure><img src={0}.jpg><figcaption>{0}</figcaption></figure>"
    markup = (
        f"<figure>{panel.format('Left')}{panel.format('Right')}<img src=c.jpg><figcaption>All</figcaption></figure>"
    )
    assert get_captions(markup) == ["Left All", "Right All", "All"]
