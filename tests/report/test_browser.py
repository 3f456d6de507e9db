"""The report in headless Chromium, opened from disk."""

import shutil

import pytest

from tests.support.results import create_finished_run

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")
CHROMIUM_FLAGS = """--disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return create_finished_run(tmp_path_factory.mktemp("browser"))


@pytest.fixture(scope="module")
def tab(results):
    """An offline tab. `tab.events` collects console messages, page errors and requests."""
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_FLAGS.split())
        tab = browser.new_page(offline=True)
        tab.on("console", lambda message: tab.events.append(message.text))
        tab.on("pageerror", lambda error: tab.events.append(error))
        tab.on("request", lambda request: request.url.startswith("data:") or tab.events.append(request.url))
        yield tab
        browser.close()


@pytest.fixture
def page(tab, results, tmp_path):
    """`tab` with a copy of the report, opened from an otherwise empty directory."""
    tab.events = []
    tab.goto(shutil.copy(results.output_directory.path + "/report.html", tmp_path / "report.html").as_uri())
    return tab


def get_visible_scores(page):
    return [float(text) for text in page.locator(".card:visible .score").all_inner_texts()]


def test_report_is_self_contained(page):
    assert (
        page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == page.locator("img").count()
    )
    assert page.evaluate("getComputedStyle(document.querySelector('.card')).display") == "grid"
    assert page.evaluate("window.ran") is None
    assert page.events == [page.url]


def test_security_policy_blocks_injected_script(page):
    page.evaluate("document.body.append(Object.assign(document.createElement('script'), {text: 'window.ran = 1'}))")
    assert page.evaluate("window.ran") is None


def test_filter_by_word(page, results):
    page.fill("#words", "  KITCHEN spöon")
    assert "The spoon" in page.locator(".card:visible figcaption").all_inner_texts()
    assert all("kitchen" in text and "spoon" in text for text in page.locator(".card:visible").all_inner_texts())
    assert page.inner_text("#visible-count") == f"{len(get_visible_scores(page))} of {len(results)} shown"
    page.fill("#words", "zzyzx (")
    assert (get_visible_scores(page), page.is_visible("#no-card")) == ([], True)
    page.fill("#words", "")
    assert len(get_visible_scores(page)) == len(results)


def test_filter_and_order_by_score(page):
    all_scores = get_visible_scores(page)
    assert all_scores == sorted(all_scores, reverse=True)
    page.select_option("#order", "worst")
    assert get_visible_scores(page) == sorted(all_scores)
    page.fill("#min-score", "1")
    assert get_visible_scores(page) == [score for score in all_scores if score >= 1] != all_scores


def test_candidate_list_expands(page):
    details = page.locator(".card details").first
    assert not details.locator("li").first.is_visible()
    details.locator("summary").click()
    assert details.locator("li").first.is_visible()


@pytest.mark.parametrize(("width", "is_two_column"), [(320, False), (390, False), (1280, True)])
def test_layout_fits_mobile_and_desktop_widths(page, width, is_two_column):
    page.set_viewport_size({"width": width, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    image, text = (page.locator(f".card {part}").first.bounding_box() for part in ("img", ".paragraph"))
    assert (text["x"] >= image["x"] + image["width"]) == is_two_column
