import shutil
from dataclasses import replace

import pytest
from PIL import Image
from selectolax.lexbor import LexborHTMLParser

import gpulinks
from gpulinks.errors import Reason, Skip
from gpulinks.report import digest, page, sample, sections, write_report
from gpulinks.report.thumbnails import ThumbnailCache
from tests.support import inputs, runs
from tests.support.results import SUBJECTS, create_finished_run


def render_report(results):
    return LexborHTMLParser(write_report(results).read_text("utf-8"))


def get_texts(node, selector):
    return [element.text().strip() for element in node.css(selector)]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return create_finished_run(tmp_path_factory.mktemp("report"))


@pytest.fixture(scope="module")
def report(results):
    return LexborHTMLParser((results.output_directory / "report.html").read_text("utf-8"))


def test_link_card_has_image_paragraph_score_and_tags(results, report):
    by_row = {int(card.attributes["data-row"]): card for card in report.css(".card")}
    assert sorted(by_row) == list(range(len(results)))
    [hit] = results.search("bicycle", top=1)
    card, row = by_row[hit.row], results.images.take([hit.row]).to_pylist()[0]
    assert card.css_first("img").attributes["src"].startswith("data:image/jpeg;base64,")
    assert get_texts(card, ".paragraph") == [hit.paragraph]
    assert get_texts(card, "mark") == ["bicycle", "bicycles"]
    assert get_texts(card, ".score") == [f"{hit.link_score:.2f}"]
    assert get_texts(card, ".tags li") == [term for term, _ in hit.tags[:8]]
    assert get_texts(card, "details li span") == [row["candidates"][0]["paragraph"]]


def test_digest_groups_pages_by_topic(report):
    names = [name.lower() for name in get_texts(report, ".topic h3")]
    assert [sum(topic in name for name in names) for topic in SUBJECTS] == [1, 1, 1]
    for name, topic in zip(names, report.css(".topic"), strict=True):
        assert "kitchen" not in name or all("kitchen" in text for text in get_texts(topic, ".pair p"))


def test_digest_merges_duplicates_and_lists_their_sources(results, monkeypatch):
    monkeypatch.setattr(digest, "PAIRS_PER_TOPIC", 20)
    pairs = render_report(results).css(".pair")
    sources = [sorted(element.attributes["title"] for element in pair.css(".sources bdi")) for pair in pairs]
    assert sorted(pages for pages in sources if len(pages) > 1) == [
        ["again.html", "kitchen-0.html"],
        ["copied.html", "harbour-0.html"],
        ["news-0.html", "news-1.html"],
    ]
    assert len(pairs) == len(results) - 3


def test_cluster_cards_have_exemplar_and_terms(results, report):
    clusters = report.css("#clusters .cluster")
    assert len(clusters) == min(results.manifest.counts.clusters, 12)
    cluster_ids = results.images.read(["cluster"])["cluster"].to_pylist()
    for cluster in clusters:
        cluster_id, size = (
            int(get_texts(cluster, "h3")[0].split()[1]),
            int(get_texts(cluster, "header span")[0].split()[0]),
        )
        assert size == cluster_ids.count(cluster_id)
        assert cluster.css(".frame img")
        assert get_texts(cluster, ".tags li")


def test_visterm_skip_and_time_sections(report):
    assert len(report.css(".visterms img")) == 20
    assert sorted(get_texts(report, ".skip b")) == ["missing", "too-small"]
    assert any("<u>gone.png on <i>.html" in example for example in get_texts(report, ".skip li"))
    assert {"fit", "extract", "cluster", "tag"} <= set(get_texts(report, "#time b"))


def test_page_text_is_escaped_and_input_path_is_not_disclosed(results, report):
    assert len(report.css("script")) == 1
    assert not report.css("i, u, [onerror], [onclick]")
    assert all(link.attributes["href"].startswith("#") for link in report.css("a"))
    assert "<script>window.ran=1</script>" in report.css_first("#links").text()
    assert str(results.output_directory.parent) not in report.html


def test_sample_spans_first_to_last_row(reference_run, tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "ROWS_PER_RANGE", 3)
    monkeypatch.setattr(page, "MAX_LINK_CARDS", 20)
    results = gpulinks.load(shutil.copytree(reference_run.output_directory, tmp_path / "out"))
    row_indexes = [row.index for row in sample.read_sample(results).rows]
    assert (len(set(row_indexes)), row_indexes[0], row_indexes[-1]) == (30, 0, 79)
    report = render_report(results)
    assert len(report.css(".card")) == 20
    assert "A sample of 20 of the 80 images" in report.text()


def test_large_images_exhaust_thumbnail_budget_earlier(reference_run):
    results = gpulinks.load(reference_run.output_directory)
    rows = sample.read_sample(results).rows
    large_rows = [replace(row, width=2000, height=1500) for row in rows]
    assert len(ThumbnailCache(results.create_original_reader()).load_rows(rows, budget_megapixels=50)) == 80
    assert len(ThumbnailCache(results.create_original_reader()).load_rows(large_rows, budget_megapixels=50)) == 16


def test_archived_pages_are_linked_and_missing_images_get_a_placeholder(tmp_path):
    url = "https://example.invalid/page?a=1&b=2"
    image_record = inputs.make_warc_response("https://example.invalid/a.jpg", inputs.make_jpeg())
    (tmp_path / "crawl.warc.gz").write_bytes(inputs.make_warc_gz(inputs.make_page_response(url, "a.jpg"), image_record))
    results = runs.run_pipeline(tmp_path / "crawl.warc.gz", tmp_path / "out")
    card = render_report(results).css_first(".card")
    assert (card.css_first("h3 a").attributes["href"], len(card.css("img"))) == (url, 1)
    (tmp_path / "crawl.warc.gz").unlink()
    assert "no longer" in render_report(results).css_first(".card .frame").text()


def test_single_image_without_text(tmp_path):
    (tmp_path / "site").mkdir()
    runs.write_image(tmp_path / "site" / "1.jpg", 0)
    (tmp_path / "site" / "page.html").write_text('<img src="1.jpg">')
    report = render_report(runs.run_pipeline(tmp_path / "site", tmp_path / "out"))
    assert get_texts(report, ".card .none") == ["Belongs with no paragraph."]
    assert get_texts(report, "#digest .none") == ["No image has a text to tell."]


def test_skip_detail_omits_input_parent_directory():
    skip = Skip("/home/someone/site", "a.html", None, Reason.UNREADABLE, "/home/someone/site/a.html can't be opened")
    assert sections._redact_input_path(skip).detail == "site/a.html can't be opened"


def test_small_images_of_every_format_are_embedded(tmp_path):
    (site := tmp_path / "site").mkdir()
    extensions = ["jpg", "png", "gif", "webp", "avif", "bmp", "tiff"]
    for shade, extension in enumerate(extensions):
        Image.new("RGB", (120, 80), (30 * shade, 90, 200)).save(site / f"{shade}.{extension}")
        (site / f"{shade}.txt").write_text("A heron in the river")
    report = render_report(gpulinks.run(site, tmp_path / "out", workers=0, progress=False))
    assert len(report.css(".card img")) == len(extensions)


def test_large_images_do_not_reduce_cards_below_minimum(reference_run, tmp_path, monkeypatch):
    monkeypatch.setattr(sections, "_LINK_BUDGET_MEGAPIXELS", 1)
    results = gpulinks.load(shutil.copytree(reference_run.output_directory, tmp_path / "out"))
    report = render_report(results)
    assert len(report.css(".card .frame img")) == sections.MIN_LINK_CARDS
    assert get_texts(report, "#bands .bar > span:last-child")[-1] == str(results.manifest.counts.linked)
