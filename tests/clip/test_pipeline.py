import io
import shutil

import numpy as np
import pytest

import gpulinks
from gpulinks.errors import InputError, SettingsError
from gpulinks.pipeline.summary import format_summary
from gpulinks.results import embeddings, paragraph_search
from tests.support.clip import PARAGRAPHS, run_clip

pytestmark = pytest.mark.slow


def get_rows(results, page):
    return {row["image"]: row for row in results.images.rows() if row["page"] == page}


def get_terms(row):
    return [tag["term"] for tag in row["tags"]]


@pytest.fixture(scope="module")
def default_results(site):
    return run_clip(site, site.parent / "default", config=None)


def test_pixels_link_gallery_images_without_descriptions(results):
    rows = get_rows(results, "gallery.html")
    assert [rows[f"{index}.png"]["paragraph"] for index in range(4)] == [*PARAGRAPHS.values()][:4]
    for row in rows.values():
        assert row["link_score"] > 0.5
        assert row["paragraph_index"] not in [candidate["paragraph_index"] for candidate in row["candidates"]]


def test_pixels_do_not_override_position(results, default_results):
    links, default_links = (
        [row["paragraph"] for row in get_rows(run, "inline.html").values()] for run in (results, default_results)
    )
    assert links == default_links == [*PARAGRAPHS.values()][1:5]


def test_own_terms_are_reranked_and_textless_image_gets_general_tags(results):
    rows = get_rows(results, None)
    assert get_terms(rows["pairs/9.png"])[0] == "cat"
    assert {"coffee", "espresso", "cup"} & {*get_terms(rows["pairs/8.png"])[:3]}
    for row in results.images.rows():
        scores = [tag["score"] for tag in row["tags"]]
        assert scores == sorted(scores, reverse=True)
        assert 0 < scores[-1] <= scores[0] <= 1


def test_default_run_counts_textless_images_and_names_preset(results, default_results):
    note = "1 image has no text to take tags from; --config clip"
    assert note in format_summary("", default_results.manifest)
    assert note in default_results.layout.report.read_text()
    assert "--config clip" not in format_summary("", results.manifest)
    assert default_results.images.read()["clip_score"].null_count == len(default_results)
    with pytest.raises(InputError, match="--config clip"):
        default_results.embeddings()


def test_sentence_finds_image_by_its_pixels(results):
    assert results.search("someone smiling in a bright uniform", top=1)[0].image == "3.png"
    assert {hit.image for hit in results.search("kitten", top=2)} == {"0.png", "pairs/9.png"}
    assert results.search(" ") == results.search("cat", top=0) == []


@pytest.mark.parametrize("candidate_count", [32, 2])
def test_unseen_image_finds_paragraph_without_text(results, photographs, monkeypatch, candidate_count):
    monkeypatch.setattr(paragraph_search, "_MIN_CLIP_CANDIDATES", candidate_count)
    file = io.BytesIO()
    photographs["rocket"].crop((150, 40, 520, 420)).save(file, "JPEG")
    assert [hit.paragraph for hit in results.search_image(file.getvalue(), top=1)] == [PARAGRAPHS["rocket"]]


def test_clip_score_filters_dataset_and_export(results, tmp_path):
    scores = results.images.read()["clip_score"].fill_null(-1).to_numpy()
    expected_count = int((scores >= 0.25).sum())
    assert 4 <= expected_count <= 5
    assert len(results.dataset(min_clip_score=0.25)) == expected_count
    gpulinks.export(results.output_directory, "jsonl", tmp_path / "rows.jsonl", min_clip_score=0.25)
    assert len((tmp_path / "rows.jsonl").read_text().splitlines()) == expected_count


def test_annotate_agrees_with_run(results, site):
    rows = results.model.annotate([site / "gallery.html", (site / "pairs/8.png", None)])
    for row, expected in zip(rows, get_rows(results, "gallery.html").values(), strict=False):
        assert row["paragraph"] == expected["paragraph"]
        assert row["clip_score"] == pytest.approx(expected["clip_score"], abs=1e-3)
    assert get_terms(rows[-1])[0] == get_terms(get_rows(results, None)["pairs/8.png"])[0]
    with pytest.raises(SettingsError, match=r"vision\.clip"):
        gpulinks.Model.load(results.layout.model, set=["vision.clip=off"])


def test_device_server_with_fitted_model_gives_same_rows(results, site, output_directory):
    served = run_clip(site, output_directory, ["run.device_server=true"], model=results.layout.model, workers=1)
    assert served.embeddings() == pytest.approx(np.asarray(results.embeddings()), abs=1e-3)
    for row, expected in zip(served.images.rows(), results.images.rows(), strict=True):
        assert (row["paragraph"], get_terms(row)[0]) == (expected["paragraph"], get_terms(expected)[0])


def test_resume_restores_embeddings_and_tags(results, site, output_directory):
    shutil.copytree(results.output_directory, output_directory)
    for name in ("run.json", embeddings.EMBEDDINGS_PATH, *(f"images/{part.name}" for part in results.images.parts)):
        (output_directory / name).unlink()
    resumed = run_clip(site, output_directory)
    assert np.array_equal(resumed.embeddings(), results.embeddings())
    assert resumed.images.read().equals(results.images.read())
