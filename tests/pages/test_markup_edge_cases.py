import pytest

from gpulinks.pages.parser import read_page
from tests.support.inputs import HERON, TRAM

XHTML = '<html xmlns="http://www.w3.org/1999/xhtml">'


@pytest.mark.parametrize(
    ("markup", "paragraphs"),
    [
        (f"<td>{HERON}<br><b>The</b>{TRAM[3:]}</td>", [HERON, TRAM]),
        (f"<p>{HERON}<br>{TRAM}</p>", [f"{HERON} {TRAM}"]),
        (f"<div>{HERON}<br>It waits.</div>", [f"{HERON} It waits."]),
        (f"<div>{HERON[:-1]}<br>{TRAM}</div>", [f"{HERON[:-1]} {TRAM}"]),
        (f'{XHTML}<head><title/><script src="js/a.js"/></head><body><p>{HERON}</p>', [HERON]),
        (f'<div class="post comments-open"><p>{HERON}</p></div>', [HERON]),
        (f'<p>{HERON}</p><div class="cc-window"><p>{TRAM}</p></div>', [HERON]),
        (f'<p>{HERON}</p><div id="iubenda-cs-banner"><p>{TRAM}</p></div>', [HERON]),
    ],
)
def test_paragraphs_of_edge_case_markup(markup, paragraphs):
    assert read_page(markup).paragraphs == paragraphs
