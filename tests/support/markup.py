"""HTML fixtures and helpers for the parser's tests."""

from gpulinks.pages.parser import read_page

SITE_URL = "https://site.test/"
BLANK_DATA_URL = "data:image/gif;base64,R0lGODlhAQABAAAAACw="


def make_sentence(subject):
    return (
        f"The {subject} stood at the edge of the harbour and watched the fishing boats come in with the evening tide."
    )


A, B, C, D = map(make_sentence, ("heron", "sailor", "child", "painter"))
ARTICLE = f"<p>{A}</p><p>{B}</p><p>{C}</p>"


def parse_body(body, head="", url=SITE_URL + "page.html"):
    return read_page(f"<!DOCTYPE html><html><head>{head}</head><body>{body}</body></html>".encode(), url)


def get_image_urls(body):
    """Insert `body` between two paragraphs, and return each image's URLs relative to `SITE_URL`."""
    images = parse_body(f"<p>{A}</p>{body}<p>{B}</p>").images
    return [[url.removeprefix(SITE_URL) for url in image.addresses] for image in images]
