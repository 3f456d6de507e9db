import io
import json
import pickle
import shutil
import subprocess
import sys

import pytest
from PIL import Image

import gpulinks
from gpulinks.errors import InputError, SettingsError
from gpulinks.results import build_indexes
from tests.support import runs
from tests.support.results import create_finished_run


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("results")
    create_finished_run(directory)
    return directory


@pytest.fixture(scope="module")
def results(directory):
    return gpulinks.load(directory / "out")


@pytest.fixture
def output_copy(directory, tmp_path):
    return shutil.copytree(directory / "out", tmp_path / "out")


def test_tables_match_parquet_files(reference_run):
    results = gpulinks.load(str(reference_run.output_directory))
    assert len(results.images.parts) > 1
    assert list(results.images.rows()) == reference_run.rows
    assert results.images.take([79, 0]).to_pylist() == [reference_run.rows[79], reference_run.rows[0]]
    assert (len(results), len(results.pages), len(results.skipped)) == (80, 40, 0)


def test_load_rejects_invalid_directories(directory, output_copy):
    with pytest.raises(InputError, match="does not exist"):
        gpulinks.load(directory / "nowhere")
    with pytest.raises(InputError, match="not the output directory of a run"):
        gpulinks.load(directory / "site")
    (output_copy / "run.json").write_text(json.dumps({"format_version": 999}))
    with pytest.raises(InputError, match="format version 999"):
        gpulinks.load(output_copy)
    (output_copy / "run.json").unlink()
    with pytest.raises(InputError, match="unfinished"):
        gpulinks.load(output_copy)


@pytest.mark.parametrize(
    ("query", "image"),
    [
        ("oven", "oven.jpg"),
        ("  BICYCLES ", "bicycle.jpg"),
        ("bike", "bicycle.jpg"),
        ("traffic lights", "traffic-light.jpg"),
        ("a spoon in the kitchen", "spoon.jpg"),
    ],
)
def test_keyword_search_ranks_matching_image_first(results, query, image):
    hits = results.search(query)
    assert hits[0].image == image
    assert [hit.score for hit in hits] == sorted((hit.score for hit in hits), reverse=True)


def test_image_hit_has_row_columns(results):
    [hit] = results.search("saucepan", top=1)
    [row] = results.images.take([hit.row]).to_pylist()
    assert (hit.page, hit.caption, hit.width, hit.height) == ("kitchen-1.html", "The saucepan", 240, 180)
    assert (hit.paragraph, hit.link_score, hit.cluster) == (row["paragraph"], row["link_score"], row["cluster"])
    assert hit.tags == [(tag["term"], tag["score"]) for tag in row["tags"]]


def test_image_file_on_two_pages_is_one_hit(results):
    assert [hit.image for hit in results.search("kettle")].count("kettle.jpg") == 1


@pytest.mark.parametrize("query", ["", "the of", "zzyzx", "\x00(*\ud800"])
def test_query_without_matches_returns_no_hits(results, query):
    assert results.search(query) == []


@pytest.mark.parametrize(("query", "top"), [(None, 3), (["oven"], 3), ("oven", -1), ("oven", 2.5)])
def test_search_rejects_invalid_arguments(results, query, top):
    with pytest.raises(SettingsError):
        results.search(query, top)


def test_keyword_search_imports_no_torch(directory):
    code = """import gpulinks, sys
print(gpulinks.load(sys.argv[1]).search("oven")[0].image, {"torch", "numba"} & {*sys.modules})"""
    process = subprocess.run(
        [sys.executable, "-c", code, directory / "out"], capture_output=True, text=True, check=True
    )
    assert process.stdout == "oven.jpg set()\n"


def test_image_with_text_retrieves_paragraphs_of_other_pages(results, directory):
    hits = results.search_image(directory / "site" / "oven.jpg", "Passengers leave at dawn, watching", top=2)
    assert {(hit.page, hit.title, hit.paragraph_index) for hit in hits} == {
        ("news-0.html", "Harbour news 0", 0),
        ("news-1.html", "Harbour news 1", 0),
    }


def test_paragraph_hits_have_correct_indexes_across_parts(reference_run):
    results = gpulinks.load(reference_run.output_directory)
    paragraphs = {page["page"]: page["paragraphs"] for page in results.pages.rows()}
    hits = results.search_image(reference_run.site / "031-1.jpg", paragraphs["031.html"][2], top=1000)
    assert (hits[0].page, hits[0].paragraph_index) == ("031.html", 2)
    assert len(hits) == 120
    assert all(paragraphs[hit.page][hit.paragraph_index] == hit.paragraph and 0 < hit.score <= 1 for hit in hits)


@pytest.mark.parametrize("subject", ["tram", "spoon", "lighthouse"])
def test_downscaled_image_without_text_retrieves_original_paragraph(results, directory, subject):
    file = io.BytesIO()
    Image.open(directory / "site" / f"{subject}.jpg").resize((200, 150)).save(file, "JPEG")
    assert f"two {subject}s" in results.search_image(file.getvalue(), top=1)[0].paragraph


def test_non_image_query_error_names_the_file(results, directory):
    with pytest.raises(InputError, match=r"again\.html"):
        results.search_image(directory / "site" / "again.html")


def test_search_needs_no_work_directory_and_writes_nothing(results, directory, output_copy):
    shutil.rmtree(output_copy / "work")
    before, moved = runs.get_file_fingerprints(output_copy), gpulinks.load(output_copy)
    assert moved.search("tram") == results.search("tram")
    assert moved.search_image(directory / "site" / "tram.jpg") == results.search_image(directory / "site" / "tram.jpg")
    assert runs.get_file_fingerprints(output_copy) == before


def test_missing_index_raises_and_can_be_rebuilt(results, directory, output_copy):
    shutil.rmtree(output_copy / "index")
    with pytest.raises(InputError, match="index"):
        gpulinks.load(output_copy).search("tram")
    build_indexes(gpulinks.load(output_copy))
    query = directory / "site" / "tram.jpg", "a lamp"
    assert gpulinks.load(output_copy).search_image(*query) == results.search_image(*query)


def test_pickled_results_exclude_indexes(results):
    hits = results.search("oven")
    assert len(pickle.dumps(results)) < 10_000
    assert pickle.loads(pickle.dumps(results)).search("oven") == hits


def test_search_on_captioned_images_without_pages(tmp_path):
    (tmp_path / "pairs").mkdir()
    for seed, caption in enumerate(
        ["Ein roter Fuchs und die Hunde sind auf dem Feld", "Die Katze ist nicht mit dem Ball"]
    ):
        runs.write_image(tmp_path / "pairs" / f"{seed}.jpg", seed)
        (tmp_path / "pairs" / f"{seed}.txt").write_text(caption)
    results = runs.run_pipeline(tmp_path / "pairs", tmp_path / "out")
    assert (results.search("Katze")[0].image, results.search("hunde")[0].image) == ("1.jpg", "0.jpg")
    assert results.search_image(tmp_path / "pairs" / "0.jpg") == []
