"""Whole runs on inputs whose handling spans the planner and the pipeline."""

import os

from gpulinks import Model
from tests.support.inputs import make_jpeg, make_page_response, make_warc_response, write_files
from tests.support.runs import get_file_fingerprints, run_pipeline, write_site

URL = "https://a.example/"


def test_unused_files_are_written_counted_and_updated(tmp_path, reference_run):
    def list_unused():
        results = run_pipeline(site, tmp_path / "out", model=reference_run.output_directory / "model", workers=0)
        names = [row["image"] or row["page"] for row in results.skipped.rows() if row["reason"] == "unused"]
        assert results.manifest.counts.skipped["unused"] == len(names)
        return names

    site = write_files(write_site(tmp_path / "site", 2), {"extra.jpg": make_jpeg()})
    assert list_unused() == ["extra.jpg"]
    fingerprints = get_file_fingerprints(tmp_path / "out/skipped")
    assert (list_unused(), get_file_fingerprints(tmp_path / "out/skipped")) == (["extra.jpg"], fingerprints)
    write_files(site, {"style.css": ""})
    assert list_unused() == ["extra.jpg", "style.css"]


def test_non_utf8_directories_are_read_written_and_reread(tmp_path):
    site, output_directory = write_site(tmp_path / os.fsdecode(b"caf\xe9"), 2), tmp_path / os.fsdecode(b"out\xe9")
    for _ in range(2):
        results = run_pipeline(site, output_directory, workers=0)
    row = next(results.images.rows())
    assert results.search(row["tags"][0]["term"])
    assert results.dataset()[0]["image"].shape[0] == 3
    assert Model.load(output_directory).annotate(site / row["page"])[0]["source"] == row["source"]


def test_annotate_reads_warc_files_as_a_run_does(tmp_path, reference_run):
    files = {
        "a.warc": make_page_response(URL, "x.jpg", "gone.jpg"),
        "b": make_warc_response(URL + "x.jpg", make_jpeg()),
    }
    paths, model = [write_files(tmp_path, files) / name for name in files], Model.load(reference_run.output_directory)
    (row,) = annotations = model.annotate(paths)
    (expected,) = run_pipeline(paths, tmp_path / "out", model=model, workers=0).images.rows()
    columns = ("source", "page", "image", "sha256", "paragraph", "locator")
    assert [row[column] for column in columns] == [expected[column] for column in columns]
    assert [skip.image for skip in annotations.skipped] == [URL + "gone.jpg"]
