import itertools
import json
import pickle
import shutil

import pytest
import torch
from PIL import Image

import gpulinks
from gpulinks import Model, schemas
from gpulinks.errors import InputError, OutputError, SettingsError
from tests.support.runs import (
    SETTINGS,
    get_file_fingerprints,
    get_links,
    read_rows,
    run_pipeline,
    write_page,
    write_site,
)


@pytest.fixture(scope="module")
def model(reference_run):
    return Model.load(reference_run.output_directory / "model")


def fit_model(inputs, output_directory, **arguments):
    return gpulinks.fit(inputs, output_directory, set=SETTINGS, workers=0, progress=False, **arguments)


def test_annotate_single_page_matches_run_rows(model, reference_run):
    for page_index in (0, 23):
        annotated = model.annotate(reference_run.site / f"{page_index:03d}.html")
        for row, expected in zip(annotated, reference_run.rows[2 * page_index : 2 * page_index + 2], strict=True):
            assert list(row) == schemas.IMAGES.names
            assert row["duplicate_group"] is None
            assert row["link_score"] == pytest.approx(expected["link_score"], abs=1e-5)
            assert {tag["term"] for tag in row["tags"]} & set(row["caption"].split())
            for column in set(row) - {"link_score", "candidates", "cluster", "tags", "duplicate_group"}:
                assert row[column] == expected[column]


def test_iter_annotations_consumes_an_endless_stream_lazily(model, reference_run):
    page = reference_run.site / "000.html"
    rows = itertools.islice(model.iter_annotations(itertools.repeat(page)), 2)
    assert [row["paragraph"] for row in rows] == [row["paragraph"] for row in model.annotate(page)]


def test_annotate_many_pages_under_autocast(model, reference_run):
    with torch.autocast("cpu"):
        annotated = model.annotate(sorted(reference_run.site.glob("*.html")))
    assert [row["link_score"] for row in annotated] == pytest.approx(
        [r["link_score"] for r in reference_run.rows], abs=1e-5
    )
    assert annotated.to_arrow().schema.equals(schemas.IMAGES)


def test_parsed_page_resolves_images_relative_to_url(model, reference_run):
    path = reference_run.site / "007.html"
    assert get_links(model.annotate([gpulinks.read_page(path.read_bytes(), path.as_uri())])) == get_links(
        reference_run.rows[14:16]
    )


@pytest.mark.parametrize("url", ["site/posts/001.html", "{}/site/posts/001.html", "file://{}/site/posts/001.html"])
def test_parsed_page_gives_same_rows_as_its_file(tmp_path, monkeypatch, model, url):
    monkeypatch.chdir(tmp_path)
    site = write_site(tmp_path / "site", 2)
    (site / "posts").mkdir()
    path = site / "posts" / "001.html"
    path.write_text((site / "001.html").read_text().replace('src="', 'src="../'))
    (site / "001-1.jpg").unlink()
    page, fitted = gpulinks.read_page(path.read_bytes(), url.format(tmp_path)), fit_model(site, tmp_path / "model")
    for annotate in (fitted.annotate, lambda item: model.annotate(item, root="site")):
        annotated, expected = annotate(page), annotate(path)
        assert len(annotated) == len(annotated.skipped) == 1
        assert (annotated, annotated.skipped) == (expected, expected.skipped)
    assert {skip.reason for skip in model.annotate(page, root="site/posts").skipped} == {"outside-root"}
    with pytest.raises(InputError, match="is not in model"):
        model.annotate(page, root="model")


def test_parsed_page_without_url_resolves_images_in_root(model, reference_run):
    page = gpulinks.read_page((reference_run.site / "007.html").read_bytes())
    assert get_links(model.annotate(page, root=reference_run.site)) == get_links(
        row | {"page": None} for row in reference_run.rows[14:16]
    )


def test_annotate_accepts_single_pair_or_image(model, reference_run):
    path = reference_run.site / "007-0.jpg"
    for image in (path, path.read_bytes()):
        assert [row["caption"] for row in model.annotate((image, "A zebra."))] == ["A zebra."]
    assert [row["image"] for row in model.annotate(path)] == ["007-0.jpg"]
    assert len(model.annotate((str(reference_run.site / "001.html"), str(reference_run.site / "002.html")))) == 4


def test_load_rejects_model_with_flipped_bit(reference_run, tmp_path):
    file = shutil.copytree(reference_run.output_directory / "model", tmp_path / "copy") / "visterms.safetensors"
    content = bytearray(file.read_bytes())
    content[-1] ^= 1
    file.write_bytes(content)
    with pytest.raises(InputError, match="is damaged"):
        Model.load(file.parent)


def test_annotate_accepts_every_image_type(model, reference_run):
    path = reference_run.site / "007-0.jpg"
    with Image.open(path) as pillow_image:
        images = [path, str(path), path.read_bytes(), pillow_image, gpulinks.read_image(path)]
        annotated = model.annotate([(image, "A zebra.") for image in images])
    actual = [(row["caption"], row["paragraph"], row["width"], row["tags"][0]["term"]) for row in annotated]
    assert actual == [("A zebra.", None, 96, "zebra")] * 5


def test_skipped_items_have_reasons(model, tmp_path):
    (tmp_path / "posts").mkdir()
    page = write_page(tmp_path, 1)
    moved = tmp_path / "posts" / page.name
    moved.write_text(page.read_text().replace('src="', 'src="../'))
    annotated = model.annotate([moved, (b"not an image", "text")])
    assert (annotated, [skip.reason for skip in annotated.skipped]) == ([], ["outside-root"] * 2 + ["undecodable"])
    assert len(model.annotate(moved, root=tmp_path)) == 2
    assert model.annotate([]) == []


@pytest.mark.parametrize("item", ["nowhere.html", ".", 3, b"<p>", [(3, "text")], "<p>" + "markup, not a path " * 40])
def test_annotate_rejects_invalid_item(model, item):
    with pytest.raises(InputError):
        model.annotate(item)


def test_run_with_fitted_model_matches_reference_run(reference_run, tmp_path, small_shards):
    fitted = fit_model(reference_run.site, tmp_path / "model")
    before = get_file_fingerprints(tmp_path / "model")
    results = gpulinks.run(reference_run.site, tmp_path / "out", model=tmp_path / "model", workers=0, progress=False)
    assert read_rows(tmp_path / "out") == reference_run.rows
    assert "fit" not in results.manifest.seconds
    assert get_file_fingerprints(tmp_path / "model") == before
    gpulinks.run(reference_run.site, tmp_path / "again", model=fitted, workers=0, progress=False)
    assert read_rows(tmp_path / "again") == reference_run.rows
    page = reference_run.site / "031.html"
    assert pickle.loads(pickle.dumps(fitted)).annotate(page) == fitted.annotate(page)
    assert fitted.annotate(page) == Model.load(tmp_path / "model").annotate(page)


def test_visterms_do_not_depend_on_page_order(tmp_path):
    site = write_site(tmp_path / "site", 4)
    first = fit_model(site, tmp_path / "first")
    (site / "000.html").rename(site / "last.html")
    assert fit_model(site, tmp_path / "second").visterms.centroids.equal(first.visterms.centroids)


def test_labels_define_linker_categories(reference_run, tmp_path):
    labels = tmp_path / "labels.csv"
    labels.write_text("page,category\n" + "".join(f"{n:03d}.html,{'ab'[n % 2]}\n" for n in range(40)))
    with_labels, without_labels = (
        fit_model(reference_run.site, tmp_path / "a", labels=labels),
        fit_model(reference_run.site, tmp_path / "b"),
    )
    assert with_labels.visterms.centroids.equal(without_labels.visterms.centroids)
    assert (tmp_path / "a/linker.safetensors").stat().st_size < (tmp_path / "b/linker.safetensors").stat().st_size


def test_load_allows_only_overrides_that_need_no_refit(reference_run):
    assert Model.load(reference_run.output_directory, set={"linking.one_to_one": True}).settings.linking.one_to_one
    with pytest.raises(SettingsError, match=r"vision\.exact was false"):
        Model.load(reference_run.output_directory, set=["vision.exact=true"])


def test_custom_encoder_must_match_fit(tmp_path):
    torch.manual_seed(0)
    encoder, other_encoder = (torch.nn.Sequential(torch.nn.Conv2d(3, 4, 80, 80), torch.nn.Flatten()) for _ in range(2))
    site, output_directory = write_site(tmp_path / "site", 3), tmp_path / "out"
    run_pipeline(site, output_directory, encoder=encoder)
    assert len(Model.load(output_directory, encoder=encoder).annotate(site / "001.html")) == 2
    for wrong_encoder in (None, other_encoder):
        with pytest.raises(SettingsError, match="fitted with encoder=Sequential"):
            Model.load(output_directory, encoder=wrong_encoder).annotate(site / "001.html")
        with pytest.raises(OutputError, match="encoder was Sequential"):
            run_pipeline(site, output_directory, encoder=wrong_encoder)


def test_save_replaces_only_model_files(model, reference_run, tmp_path):
    model.save(tmp_path / "model")
    (tmp_path / "model" / "README").write_text("mine")
    model.save(tmp_path / "model")
    assert (tmp_path / "model" / "README").read_text() == "mine"
    for directory in (
        tmp_path,
        tmp_path / "model" / "README",
        reference_run.output_directory,
        reference_run.output_directory / "model",
    ):
        with pytest.raises(OutputError):
            model.save(directory)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 999}, "format version 999"),
        ({"digest": None}, "unfinished"),
        ({"files": ["x"]}, "x is missing"),
        ({"files": ["../x"]}, "damaged"),
    ],
)
def test_load_rejects_invalid_manifest(reference_run, tmp_path, change, message):
    manifest_path = shutil.copytree(reference_run.output_directory / "model", tmp_path / "copy") / "model.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | change))
    with pytest.raises(InputError, match=message):
        Model.load(manifest_path.parent)


def test_run_rejects_model_with_modified_file(reference_run, tmp_path):
    copy = shutil.copytree(reference_run.output_directory / "model", tmp_path / "copy")
    (copy / "visterms.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match="is damaged"):
        run_pipeline(reference_run.site, tmp_path / "out", model=copy)
