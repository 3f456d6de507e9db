"""Exports hold the run's own images and no local path, and survive the readers that they are written for."""

import json
import shutil
import tarfile

import numpy as np
import pyarrow as pa
import pytest
from scipy.optimize import linear_sum_assignment

import gpulinks
from gpulinks.exports.base import ExportOptions, ExportSummary, Selection
from gpulinks.exports.mmc4 import _build_document
from gpulinks.exports.registry import EXPORTERS
from gpulinks.log import ProgressBar
from gpulinks.report import thumbnails, write_report
from gpulinks.report.sample import read_sample
from gpulinks.results.filters import Filters
from tests.support.library import encode_image, make_image


def test_changed_image_is_never_paired_with_its_row(site, tmp_path):
    site_copy = shutil.copytree(site, tmp_path / "site")
    results = gpulinks.run(site_copy, tmp_path / "out", workers=0, progress=False)
    (site_copy / "img/glacier.jpg").write_bytes(encode_image(make_image(99)))
    assert gpulinks.export(results, "webdataset").left_out == {"changed": 1}
    assert gpulinks.export(results, "mmc4", images=tmp_path / "images").left_out["changed"] == 1
    with pytest.raises(gpulinks.InputError, match=r"glacier\.jpg .* has changed"):
        list(results.dataset())
    cache, rows = thumbnails.ThumbnailCache(results.create_original_reader()), read_sample(results).rows
    cache.load_rows(rows, 1000)
    assert {row.image for row in rows if cache.get_inline_image(row) is None} == {"img/glacier.jpg"}


def test_report_is_written_if_every_thumbnail_fails(results, monkeypatch):
    monkeypatch.setattr(thumbnails, "open_rgb", lambda *_, **__: 1 / 0)
    assert "data:image/jpeg" not in write_report(results).read_text("utf-8")


def test_exports_and_models_have_no_absolute_path(site, results, tmp_path):
    for format in EXPORTERS:
        gpulinks.export(results, format, tmp_path / format)
    results.model.save(tmp_path / "model")
    files = [path for path in [*tmp_path.rglob("*"), *results.layout.model.iterdir()] if path.is_file()]
    assert [path.name for path in files if str(site.parent).encode() in path.read_bytes()] == []


def test_paths_outside_the_source_are_removed(site, results, rows):
    paths = {
        "page": f"file://{site}/a/b.html",
        "image": "/home/me/c.jpg",
        "locator": '["/home/me/d.tar",3,0,9,false,null,null]',
    }
    row = Selection(
        results, ExportOptions(Filters(), 1, None, None, None), ExportSummary(None), ProgressBar("", enabled=False)
    ).remove_paths(rows[0] | paths)
    assert [row[column] for column in paths] == ["a/b.html", "c.jpg", '["d.tar",3,0,9,false,null,null]']


def test_every_webdataset_sample_has_the_same_json_types(results, tmp_path):
    with tarfile.open(gpulinks.export(results, "webdataset", tmp_path).path / "000000.tar") as tar:
        samples = [json.load(tar.extractfile(name)) for name in tar.getnames() if name.endswith(".json")]
    (schema,) = {pa.Table.from_pylist([sample]).schema.to_string() for sample in samples}
    assert "null" not in schema


@pytest.mark.parametrize("seed", range(20))
def test_one_to_one_assignment_keeps_every_mmc4_link(seed):
    rng, paragraphs, rows = np.random.default_rng(seed), ["a", "b", "c", "d"], []
    for _ in range(rng.integers(1, 9)):
        scores = rng.dirichlet(np.ones(4))
        link, *candidates = ({"paragraph_index": int(i), "score": scores[i]} for i in np.argsort(-scores))
        row = {"page": "p", "image": "i", "sha256": "0", "tags": [], "candidates": candidates}
        rows.append(row | link | {"link_score": link["score"]})
    document = _build_document(paragraphs, rows)
    text_indexes = linear_sum_assignment(-np.array(document["similarity_matrix"]))[1].tolist()
    assert text_indexes == [info["matched_text_index"] for info in document["image_info"]]
    assert [document["text_list"][i] for i in text_indexes] == [paragraphs[row["paragraph_index"]] for row in rows]
    assert list(dict.fromkeys(document["text_list"])) == paragraphs
