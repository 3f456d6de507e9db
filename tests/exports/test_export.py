"""Options, destinations and failures of `export`, and its command."""

import io
import json
import shutil

import pytest
from upath import UPath

import gpulinks
from gpulinks.cli.main import main
from gpulinks.exports.registry import EXPORTERS
from gpulinks.results.tables import Table
from tests.support.library import TOPICS, encode_image, make_image


@pytest.mark.parametrize("format", EXPORTERS)
def test_min_score_omits_and_counts_rows(results, rows, format):
    scores = [row["link_score"] or 0 for row in rows]
    min_score = sorted(scores)[-3]
    summary, expected_count = (
        gpulinks.export(results, format, min_score=min_score),
        sum(score >= min_score for score in scores),
    )
    assert (summary.images, summary.left_out) == (expected_count, {"below-min-score": 8 - expected_count})


@pytest.mark.parametrize("format", EXPORTERS)
def test_export_streams_parts_to_any_filesystem(results, format, monkeypatch, tmp_path):
    monkeypatch.delattr(Table, "read")
    destination = UPath(f"memory://{tmp_path.name}/export")
    assert gpulinks.export(results, format, destination).images >= 7
    assert destination.exists()


@pytest.mark.parametrize("format", EXPORTERS)
@pytest.mark.parametrize("name", [".", "000000.tar"])
def test_existing_files_are_not_overwritten(results, format, name, tmp_path):
    (tmp_path / "000000.tar").write_text("mine")
    with pytest.raises(gpulinks.OutputError, match="exists"):
        gpulinks.export(results, format, tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_repeated_export_removes_stale_shards(results):
    directory = gpulinks.export(results, "webdataset", shard_size=1).path
    (directory / "notes.txt").write_text("mine")
    gpulinks.export(results, "webdataset", shard_size=8)
    assert sorted(path.name for path in directory.iterdir()) == ["000000.tar", "notes.txt", "sizes.json"]


def test_missing_image_is_reported_and_missing_input_raises(site, tmp_path, capsys):
    site_copy = shutil.copytree(site, tmp_path / "site")
    results = gpulinks.run(site_copy, tmp_path / "out", workers=0, progress=False)
    (site_copy / "img/glacier.jpg").unlink()
    assert not main(["export", str(results.output_directory), "--format", "webdataset"])
    captured = capsys.readouterr()
    assert captured.out == f"Exported 7 images to {results.output_directory}/export/webdataset; left out 1 missing\n"
    assert "img/glacier.jpg" in captured.err
    shutil.rmtree(site_copy)
    with pytest.raises(gpulinks.InputError, match="input has moved"):
        gpulinks.export(results, "webdataset", tmp_path / "shards")
    assert not list(tmp_path.glob("shards/*"))
    assert gpulinks.export(results, "mmc4").images == 7


def test_documents_with_the_same_url_keep_their_paragraphs(tmp_path):
    (tmp_path / "in").mkdir()
    texts = list(TOPICS.values())
    with (tmp_path / "in/documents.jsonl").open("w") as file:
        for index, topic in enumerate(list(TOPICS)[:2]):
            (tmp_path / f"in/{topic}.jpg").write_bytes(encode_image(make_image(index)))
            info = {"image_name": f"{topic}.jpg", "raw_url": f"http://site.test/{topic}.jpg", "matched_text_index": 0}
            print(
                json.dumps({"url": "http://site.test/", "text_list": [texts[index]], "image_info": [info]}), file=file
            )
    stream = io.BytesIO()
    gpulinks.export(gpulinks.run(tmp_path / "in", tmp_path / "out", workers=0, progress=False), "mmc4", stream)
    assert [json.loads(line)["text_list"] for line in stream.getvalue().splitlines()] == [texts[:1], texts[1:2]]


def test_stdout_contains_only_rows(site, results, rows, capsys):
    assert not main(["export", str(results.output_directory), "--format", "jsonl", "-o", "-"])
    captured = capsys.readouterr()
    assert [json.loads(line) for line in captured.out.splitlines()] == [row | {"source": site.name} for row in rows]
    assert captured.err == "Exported 8 images to standard output\n"


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("csv", {}),
        ("jsonl", {"min_score": 1.5}),
        ("jsonl", {"images": "images"}),
        ("jsonl", {"destination": io.StringIO()}),
        ("webdataset", {"shard_size": 0}),
        ("webdataset", {"destination": io.BytesIO()}),
    ],
)
def test_invalid_options_raise_settings_error(results, format, options):
    with pytest.raises(gpulinks.SettingsError):
        gpulinks.export(results, format, **options)


def test_invalid_output_directory_prints_one_error_line(tmp_path, capsys):
    assert main(["export", str(tmp_path), "--format", "mmc4"]) == 1
    assert len(capsys.readouterr().err.splitlines()) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("relative_path", ["images/x.parquet", "export/../work/x", "index/new/x"])
def test_managed_directories_are_rejected_as_destinations(results, relative_path, tmp_path):
    (tmp_path / "link").symlink_to(results.output_directory.path)
    with pytest.raises(gpulinks.OutputError, match="is managed by the run"):
        gpulinks.export(results, "jsonl", tmp_path / "link" / relative_path)
    with pytest.raises(gpulinks.OutputError, match="is managed by the run"):
        gpulinks.export(results, "mmc4", images=results.output_directory / relative_path)
