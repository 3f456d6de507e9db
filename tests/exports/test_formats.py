"""Each export format, read back with its usual third-party readers."""

import gzip
import io
import json
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest
import webdataset

import gpulinks
from tests.support.library import TOPICS


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_jsonl_writes_rows_to_file_gzip_file_or_stream(results, rows, tmp_path):
    summary, stream = gpulinks.export(results.output_directory, "jsonl"), io.BytesIO()
    assert (summary.path, summary.images, summary.left_out) == (results.output_directory / "export/images.jsonl", 8, {})
    assert read_json_lines(summary.path) == [row | {"source": Path(row["source"]).name} for row in rows]
    gpulinks.export(results, "jsonl", stream)
    gpulinks.export(results, "jsonl", tmp_path / "rows.jsonl.gz")
    assert stream.getvalue() == gzip.decompress((tmp_path / "rows.jsonl.gz").read_bytes()) == summary.path.read_bytes()


def test_mmc4_has_one_document_per_page_and_captioned_image(results, rows):
    summary = gpulinks.export(results, "mmc4")
    documents = {document["url"]: document for document in read_json_lines(summary.path)}
    assert (summary.images, summary.left_out) == (7, {"no-paragraph": 1})
    assert documents.keys() == {"one.html", "two.html", "dog.jpg"}
    assert documents["dog.jpg"]["text_list"] == ["A dog chases a ball on the beach."]
    assert documents["dog.jpg"]["similarity_matrix"] == [[1]]
    page, by_image = documents["one.html"], {row["image"]: row for row in rows}
    assert page["text_list"] == list(TOPICS.values())[:4]
    assert np.shape(page["similarity_matrix"]) == (4, 4)
    for index, (info, scores) in enumerate(zip(page["image_info"], page["similarity_matrix"], strict=True)):
        row = by_image[info["raw_url"]]
        assert info["image_name"] == row["sha256"] + ".jpg"
        assert info["matched_text_index"] == np.argmax(scores) == index
        assert info["matched_sim"] == scores[index] == row["link_score"]
        assert all(scores[candidate["paragraph_index"]] == candidate["score"] for candidate in row["candidates"])


def test_mmc4_export_with_images_is_valid_input(results, tmp_path):
    gpulinks.export(results, "mmc4", tmp_path / "mmc4/documents.jsonl", images=tmp_path / "mmc4/images")
    reimported = gpulinks.run(tmp_path / "mmc4", tmp_path / "out", workers=0, progress=False)
    assert len(reimported) == 7
    assert {row["paragraph"] for row in reimported.images.rows() if row["page"] == "two.html"} <= set(TOPICS.values())


def test_webdataset_reads_the_shards(site, results, rows):
    directory = gpulinks.export(results, "webdataset", shard_size=3).path
    assert json.loads((directory / "sizes.json").read_text()) == {"000000.tar": 3, "000001.tar": 3, "000002.tar": 2}
    shards = webdataset.WebDataset(f"{directory}/{{000000..000002}}.tar", shardshuffle=False)
    samples = list(shards.decode("torchrgb8").to_tuple("jpg", "txt", "json"))
    for (image, text, metadata), row in zip(samples, rows, strict=True):
        assert (image.float() - gpulinks.read_image(site / row["image"])).abs().mean() < 2
        assert text == (row["paragraph"] or row["caption"] or "")
        assert metadata.keys() == row.keys() - {"source", "locator"}
        assert all(value == row[column] for column, value in metadata.items() if row[column] not in (None, []))
        if row["paragraph"] is None:
            assert (metadata["paragraph"], metadata["paragraph_index"], metadata["link_score"]) == ("", -1, 0)


def test_plain_jpegs_are_copied_and_others_converted(site, results):
    shard = gpulinks.export(results, "webdataset").path / "000000.tar"
    samples = webdataset.WebDataset(str(shard), shardshuffle=False)
    files = {json.loads(sample["json"])["image"]: sample["jpg"] for sample in samples}
    assert files["dog.jpg"] == (site / "dog.jpg").read_bytes()
    assert files["img/orchard.png"].startswith(b"\xff\xd8")


@pytest.mark.parametrize("table", ["images", "pages", "skipped"])
def test_pandas_and_duckdb_read_the_parquet(results, table):
    expected, directory = getattr(results, table).read(), results.output_directory / table
    frame = pd.read_parquet(str(directory))
    assert (list(frame), list(frame["source"])) == (expected.column_names, expected["source"].to_pylist())
    assert duckdb.read_parquet(f"{directory}/*.parquet").fetchall() == [
        tuple(row.values()) for row in expected.to_pylist()
    ]


@pytest.mark.slow
def test_hugging_face_datasets_reads_the_parquet_and_the_shards(results, rows, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    options = {"split": "train", "cache_dir": str(tmp_path)}
    assert (
        list(datasets.load_dataset("parquet", data_files=f"{results.output_directory}/images/*.parquet", **options))
        == rows
    )
    directory = gpulinks.export(results, "webdataset").path
    samples = datasets.load_dataset("webdataset", data_files=f"{directory}/*.tar", **options)
    assert [sample["jpg"].size for sample in samples] == [(row["width"], row["height"]) for row in rows]
