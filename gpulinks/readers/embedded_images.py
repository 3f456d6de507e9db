"""Find the image of a `data:` URL again in its page, by digest and without an HTML parser."""

import html
import re
from collections.abc import Iterator
from contextlib import suppress

from w3lib.encoding import html_to_unicode

from gpulinks.errors import Reason, UnusableError
from gpulinks.io.file_systems import compute_digest
from gpulinks.io.http_body import Body
from gpulinks.io.urls import decode_data_url

_PLAIN_URL = re.compile(r"""data:[^,"'<>]{0,200},[^"'<>\\]*""", re.IGNORECASE)
# An SVG file's URL may contain angle brackets and the other quotation mark.
_QUOTED_URL = re.compile(r"""(["'])\s*+(data:[^,"'<>]{0,200},.*?)\1""", re.IGNORECASE | re.DOTALL)
_MAX_ESCAPE_DEPTH = 3
"""Each enclosing `style` or `srcdoc` attribute adds one level of character references."""


def find_embedded_image(body: Body, expected_digest: str) -> bytes:
    """Raises `UnusableError` if no `data:` URL of the page `body` has `expected_digest`."""
    for url in _iter_data_urls(html_to_unicode(body.content_type, body.data)[1]):
        with suppress(UnusableError):
            if compute_digest(data := decode_data_url(url)) == expected_digest:
                return data
    raise UnusableError(Reason.MISSING, f"the page no longer contains a data: URL with digest {expected_digest}")


def _iter_data_urls(markup: str) -> Iterator[str]:
    markup = markup.replace("\r\n", "\n")  # As an HTML parser does.
    for _ in range(_MAX_ESCAPE_DEPTH):
        for match in _PLAIN_URL.finditer(markup):
            text = html.unescape(match[0])
            # base64 may contain line breaks, but a space terminates the URL in `srcset`, and `)` terminates it in CSS.
            yield from dict.fromkeys([text, *re.findall(r"data:[^,]*,[^\s)]*", text)])
        for match in _QUOTED_URL.finditer(markup):
            yield from dict.fromkeys([html.unescape(match[2]).rstrip(), match[2].rstrip()])
        markup = html.unescape(markup)
