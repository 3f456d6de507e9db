"""WebDataset and img2dataset samples, in tar files and directories."""

import gzip
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset
from PIL import Image

from gpulinks.errors import Reason
from gpulinks.io.image_decode import decode_image, remove_padding
from gpulinks.readers.api import reread_image
from tests.support.inputs import encode_image, make_html, make_image, make_jpeg, make_tar, write_files


def make_sample(key, original_size, content_size, caption="A heron"):
    """The files of an img2dataset sample. `content_size` is the size after resizing and before padding."""
    canvas = Image.new("RGB", (256, 256), "white")
    canvas.paste(make_image(*content_size), ((256 - content_size[0]) // 2, (256 - content_size[1]) // 2))
    metadata = {"width": 256, "height": 256, "original_width": original_size[0], "original_height": original_size[1]}
    return {f"{key}.jpg": encode_image(canvas, quality=95), f"{key}.json": json.dumps(metadata), f"{key}.txt": caption}


@pytest.mark.parametrize("as_tar", [True, False])
@pytest.mark.parametrize(
    ("original_size", "content_size"),
    [
        ((1000, 500), (256, 128)),
        ((333, 500), (170, 256)),
        ((128, 64), (256, 128)),
        pytest.param((1000, 500), (256, 256), id="center crop"),
    ],
)
def test_padding_is_cropped(site, load_inputs, as_tar, original_size, content_size):
    files = make_sample("00000/001", original_size, content_size)
    pq.write_table(pa.table({"url": ["https://a.example/x.jpg"], "caption": ["A heron"]}), site / "00000.parquet")
    loaded = load_inputs(
        write_files(site, ({"00000.tar": make_tar(files)} if as_tar else files) | {"00000_stats.json": "{}"})
    )
    (image,) = loaded.images
    assert (image.width, image.height, image.markup.caption) == (*original_size, "A heron")
    assert np.abs(image.pixels.transpose(1, 2, 0) - np.asarray(make_image(160, 160), float)).mean() < 2
    assert (
        decode_image(remove_padding(*reread_image(loaded.pages[0].source, image.locator))).pixels.shape[:0:-1]
        == content_size
    )
    assert not loaded.skips


def test_size_and_aspect_filters_use_the_original_size(site, load_inputs):
    files = make_sample("tiny", (32, 32), (256, 256)) | make_sample("banner", (1024, 100), (256, 25))
    loaded = load_inputs(write_files(site, {"a.tar": make_tar(files)}))
    assert loaded.reasons == {"a.tar/tiny.jpg": Reason.TOO_SMALL, "a.tar/banner.jpg": Reason.ASPECT}


def test_output_of_webdataset_tar_writer_is_read(site, load_inputs):
    with webdataset.TarWriter(str(site / "a.tar.gz")) as writer:
        for index in range(150):
            writer.write({"__key__": f"{index}", "left.jpg": make_jpeg(), "txt": f"Heron {index}", "cls": 1})
        writer.write({"__key__": "json", "png": make_jpeg(), "json": {"caption": "Tram"}})
        writer.write({"__key__": "bare", "jpg": make_jpeg(), "json": [1]})
    expected = {f"a.tar.gz/{index}.left.jpg": f"Heron {index}" for index in range(150)}
    assert load_inputs(site / "a.tar.gz").captions == expected | {
        "a.tar.gz/json.png": "Tram",
        "a.tar.gz/bare.jpg": None,
    }


def test_archived_directory_is_read_in_any_member_order(site, load_inputs):
    files = {
        "./a.1.txt": "One",
        "./a.2.jpg": make_jpeg(),
        "./._a.1.jpg": "",
        "./a.1.jpg": make_jpeg(),
        "./a.2.txt": "Two",
    }
    loaded = load_inputs(write_files(site, {"a.tar": make_tar(files | {"page.html": make_html()})}))
    assert loaded.captions == {"a.tar/a.1.jpg": "One", "a.tar/a.2.jpg": "Two"}
    assert loaded.reasons == {"a.tar": Reason.UNSUPPORTED}


@pytest.mark.parametrize("extra_byte_count", [0, 100, 512, 700])
def test_truncated_tar_preserves_complete_samples(site, load_inputs, extra_byte_count):
    data = make_tar({"a.jpg": make_jpeg(), "a.txt": "Heron", "b.jpg": make_jpeg()})
    loaded = load_inputs(write_files(site, {"a.tar": data[: data.index(b"b.jpg") + extra_byte_count]}))
    assert (loaded.captions, loaded.reasons) == ({"a.tar/a.jpg": "Heron"}, {"a.tar": Reason.TRUNCATED})


def test_truncated_compressed_tar_and_invalid_tars_are_reported(site, load_inputs):
    data = gzip.compress(make_tar({"a.jpg": make_jpeg(), "b.jpg": make_jpeg(500, 500)}))
    loaded = load_inputs(write_files(site, {"a.tgz": data[:-500], "b.tar": "no tar file " * 99, "c.tar": ""}))
    assert list(loaded.sizes) == ["a.tgz/a.jpg"]
    assert loaded.reasons == {"a.tgz": Reason.TRUNCATED, "b.tar": Reason.UNREADABLE, "c.tar": Reason.TRUNCATED}


@pytest.mark.parametrize("as_tar", [False, True])
@pytest.mark.parametrize(
    ("json_suffix", "expected_reason", "cause"),
    [("", "unreadable", "not valid JSON"), ('on"}', "too-large", "longer than 1 MiB")],
)
def test_invalid_json_sidecar_is_reported_and_its_image_is_loaded(
    site, load_inputs, as_tar, json_suffix, expected_reason, cause
):
    invalid_json = '{"caption": "A her' + (json_suffix and "r" * 2**20 + json_suffix)
    files = {
        "a.jpg": make_jpeg(),
        "a.json": invalid_json,
        "b.jpg": make_jpeg(),
        "b.json": '{"caption": "A stork"}',
        "c.json": "{",
    }
    loaded = load_inputs(write_files(site, {"0.tar": make_tar(files)} if as_tar else files))
    assert sorted(image.markup.caption or "" for image in loaded.images) == ["", "A stork"]
    ((reason, detail),) = [(skip.reason, f"{skip.image} {skip.detail}") for skip in loaded.skips]
    assert reason == expected_reason
    assert cause in detail
    assert "a.jpg" in detail


def test_webdataset_key_ends_at_the_first_dot(site, load_inputs):
    files = {
        "v1.0/a.jpg": make_jpeg(),
        "v1.0/a.caption.txt": "One",
        "b.left.jpg": make_jpeg(),
        "b.meta.json": json.dumps({"caption": ["Two", "herons"]}),
        "c.image": make_jpeg(),
        "c.caption": "Three",
        "c.cls": "3",
    }
    loaded = load_inputs(write_files(site, {"a.tar": make_tar(files)}))
    assert loaded.captions == {"a.tar/v1.0/a.jpg": "One", "a.tar/b.left.jpg": "Two herons", "a.tar/c.image": "Three"}
    assert loaded.unused_details == {"a.tar": "1 of its members, such as c.cls, give no image or caption"}


@pytest.mark.parametrize("link_type", [tarfile.LNKTYPE, tarfile.SYMTYPE])
def test_link_in_a_tar_gets_a_row_only_with_its_own_caption(site, load_inputs, link_type):
    write_files(
        site, {"a.tar": make_tar({"a.jpg": make_jpeg(), "a.txt": "Heron", "b.txt": "Bird", "e.jpg": make_jpeg()})}
    )
    with tarfile.open(site / "a.tar", "a") as archive:
        for name, target in {"b.jpg": "a.jpg", "c.jpg": "a.jpg", "d.jpg": "gone.jpg", "e.txt": "a.txt"}.items():
            member = tarfile.TarInfo(name)
            member.type, member.linkname = link_type, target
            archive.addfile(member)
    loaded = load_inputs(site)
    assert loaded.captions == {"a.tar/a.jpg": "Heron", "a.tar/e.jpg": "Heron", "a.tar/b.jpg": "Bird"}
    assert loaded.unused_details["a.tar"].startswith("2 of its members")


@pytest.mark.parametrize("layout", ["directory", "tar", "parquet", "tar with a list"])
def test_orientation_that_img2dataset_removed_is_applied(site, load_inputs, layout):
    exif = json.dumps({"Image Orientation": "Rotated 90 CW"})
    fields = {"width": 120, "height": 80, "original_width": 120, "original_height": 80, "exif": exif}
    files = {"a.jpg": make_jpeg(), "a.json": json.dumps(fields)}
    if layout == "parquet":
        pq.write_table(pa.Table.from_pylist([{"jpg": make_jpeg(), "txt": "Heron"} | fields]), site / "a.parquet")
    else:
        write_files(site, files if layout == "directory" else {"a.tar": make_tar(files)})
    if layout == "tar with a list":
        write_files(site, {"a.csv": "image,text\na.jpg,Heron\n"})
    (image,) = load_inputs(site).images
    assert (image.width, image.height) == (80, 120)
    expected = np.asarray(make_image(160, 160).transpose(Image.Transpose.ROTATE_270), float)
    assert np.abs(image.pixels.transpose(1, 2, 0) - expected).mean() < 3
