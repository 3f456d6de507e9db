"""OBELICS, resizing and shuffling, read back by `datasets`, `webdataset` and our own readers."""

import io
import json
import tarfile

import datasets
import pyarrow.parquet as pq
import pytest
import webdataset
from PIL import Image

import gpulinks
from tests.support import inputs
from tests.support.library import TOPICS


def load_with_datasets(builder, pattern, tmp_path):
    return datasets.load_dataset(builder, data_files=str(pattern), split="train", cache_dir=str(tmp_path / "cache"))


def read_samples(directory):
    return list(webdataset.WebDataset(sorted(map(str, directory.glob("*.tar"))), shardshuffle=False).decode("pil"))


def test_obelics_has_every_row_in_page_order(results, rows, tmp_path):
    summary = gpulinks.export(results, "obelics", tmp_path / "obelics", shard_size=3)
    assert (summary.images, summary.left_out) == (len(rows), {})
    assert len(list(summary.path.glob("*.parquet"))) > 1
    documents, exported = {}, []
    for document in load_with_datasets("parquet", summary.path / "*.parquet", tmp_path):
        documents[json.loads(document["general_metadata"])["url"]] = document
        for image, text, entry in zip(
            document["images"], document["texts"], json.loads(document["metadata"]), strict=True
        ):
            assert (image is None) == (entry is None) != (text is None)
            exported += [(image, entry["paragraph"], entry["tags"])] if image else []
    assert exported == [(row["image"], row["paragraph"], row["tags"]) for row in rows]
    assert documents["two.html"]["texts"] == [TOPICS["glacier"], None, TOPICS["railway"], None]
    assert documents["wordless.html"]["images"] == ["img/plain.jpg"]
    assert documents["dog.jpg"]["texts"] == [None, "A dog chases a ball on the beach."]


def test_obelics_joins_the_text_around_an_omitted_image(results, tmp_path):
    table = pq.read_table(gpulinks.export(results, "obelics", tmp_path / "a", max_aspect=1.35).path)
    assert [TOPICS["volcano"], None, "\n\n".join(list(TOPICS.values())[1:4])] in table["texts"].to_pylist()
    assert len(pq.read_table(gpulinks.export(results, "obelics", tmp_path / "b", min_side=999).path)) == 0


def test_obelics_separates_captures_of_one_url_and_is_an_input(tmp_path):
    url, texts = "https://example.org/", list(TOPICS.values())[:2]
    pages = [inputs.make_warc_response(url, f'<p>{text}</p><img src="a.jpg">'.encode(), "text/html") for text in texts]
    image = inputs.make_warc_response(f"{url}a.jpg", inputs.make_jpeg())
    archive = inputs.make_warc_gz(*pages, image)
    inputs.write_files(tmp_path, {"a.warc.gz": archive, "b.warc.gz": inputs.make_warc_gz(image)})
    results = gpulinks.run(tmp_path / "a.warc.gz", tmp_path / "out", workers=0, progress=False)
    directory = gpulinks.export(results, "obelics", tmp_path / "obelics").path
    assert pq.read_table(directory)["texts"].to_pylist() == [[text, None] for text in texts]
    reread = gpulinks.run([directory, tmp_path / "b.warc.gz"], tmp_path / "again", workers=0, progress=False)
    assert [(row["page"], row["paragraph"]) for row in reread.images.rows()] == [(url, text) for text in texts]


def test_shards_equal_the_output_of_tarfile_and_load_in_datasets(results, rows, tmp_path):
    shard, expected = gpulinks.export(results, "webdataset", tmp_path / "shards").path / "000000.tar", io.BytesIO()
    with tarfile.open(shard) as source, tarfile.open(fileobj=expected, mode="w", format=tarfile.USTAR_FORMAT) as target:
        for member in source:
            target.addfile(member, source.extractfile(member))
    assert shard.read_bytes() == expected.getvalue()
    samples = load_with_datasets("webdataset", shard, tmp_path)
    assert [sample["jpg"].size for sample in samples] == [(row["width"], row["height"]) for row in rows]


def test_shuffle_is_seeded_and_crosses_shards(results, rows, tmp_path):
    orders = []
    for index, seed in enumerate((1, 1, 2)):
        summary = gpulinks.export(results, "webdataset", tmp_path / str(index), shuffle=True, seed=seed, shard_size=4)
        samples = read_samples(summary.path)
        assert all(sample["jpg"].width == sample["json"]["width"] for sample in samples)
        orders.append([sample["json"]["image"] for sample in samples])
    assert orders[0] == orders[1] != orders[2]
    assert sorted(orders[0]) == sorted(row["image"] for row in rows)
    assert {*orders[0][:4]} != {row["image"] for row in rows[:4]}


@pytest.mark.parametrize(("resize", "divisor"), [(36, 2), (500, 1)])
def test_resize_keeps_the_aspect_and_never_enlarges(results, rows, tmp_path, resize, divisor):
    expected = [(row["width"] // divisor, row["height"] // divisor) for row in rows]
    gpulinks.export(results, "webdataset", tmp_path / "shards", resize=resize)
    assert [sample["jpg"].size for sample in read_samples(tmp_path / "shards")] == expected
    gpulinks.export(results, "mmc4", io.BytesIO(), images=tmp_path / "images")
    gpulinks.export(results, "mmc4", tmp_path / "mmc4.jsonl", images=tmp_path / "images", resize=resize)
    for document in load_with_datasets("json", tmp_path / "mmc4.jsonl", tmp_path):
        for info in document["image_info"]:
            assert Image.open(tmp_path / "images" / info["image_name"]).height == 72 // divisor


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("jsonl", {"resize": 9}),
        ("webdataset", {"resize": 0}),
        ("obelics", {"shuffle": True}),
        ("webdataset", {"shuffle": 7}),
    ],
)
def test_inapplicable_option_is_named(results, tmp_path, format, options):
    with pytest.raises(gpulinks.SettingsError, match=next(iter(options))):
        gpulinks.export(results, format, tmp_path / "export", **options)
