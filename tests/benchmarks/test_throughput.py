import pytest
from PIL import Image

from benchmarks import corpora, operations, shapes, throughput
from gpulinks import read_page
from tests.support.library import write_site


@pytest.fixture
def site(tmp_path):
    return write_site(tmp_path / "site")


def read_files(directory, pattern):
    return [path.read_bytes() for path in sorted(directory.rglob(pattern))]


def test_generated_pages_are_distinct_and_deterministic(site, tmp_path):
    first, second = (corpora.make_pages(corpora.read_templates(site), tmp_path / name, 21) for name in "ab")
    assert read_files(first, "*.*") == read_files(second, "*.*")
    assert len(set(read_files(first, "*.jpg"))) == 21
    pages = [read_page(html) for html in read_files(first, "*.html")]
    assert sum(len(page.images) for page in pages) == 21
    assert len({paragraph for page in pages for paragraph in page.paragraphs}) == 18


def test_captioned_images_are_distinct_and_have_requested_size(site, tmp_path):
    directory = corpora.make_captioned(corpora.read_templates(site), site, tmp_path / "made", 5, (640, 480))
    assert len(set(read_files(directory, "*.jpg"))) == len(set(read_files(directory, "*.txt"))) == 5
    with Image.open(directory / "0000/4.jpg") as image:
        assert image.size == (640, 480)


@pytest.mark.slow
def test_every_case_runs_at_a_tiny_size(site, capsys):
    sizes = ["--images", "20", "--plain-images", "20", "--clip-images", "0", "--captioned", "4", "--sizes", "20"]
    throughput.main([str(site), *sizes, "--rounds", "1"])
    cases = [line.split(" | ")[0] for line in capsys.readouterr().out.splitlines() if "| gpulinks |" in line]
    assert [case.split(",")[0] for case in cases] == [
        "| pages",
        "| captioned 1024 x 768",
        "| captioned 640 x 480",
        "| pages with 20 images",
    ]


@pytest.mark.slow
def test_every_feature_and_shape_is_timed_at_a_tiny_size(site, capsys):
    operations.main([str(site), "--sizes", "30"])
    shapes.main(["--share", "0.002"])
    printed = capsys.readouterr().out
    assert printed.count("| gpulinks |") == 13 + 4
    assert "| one logo on 200 pages |" in printed
