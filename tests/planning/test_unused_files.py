"""Every file of an input is used, or has a row in `skipped`."""

import hashlib
import json
import os
import pickle
import random

import pytest

from gpulinks.errors import Reason
from gpulinks.planning.planner import create_plan
from tests.support.inputs import (
    make_html,
    make_jpeg,
    make_page_response,
    make_tar,
    make_warc_response,
    write_files,
)

PHOTOS = {f"photos/{name}.jpg": make_jpeg() for name in "abc"}


@pytest.mark.parametrize(
    "extra_files",
    [
        {f"{index}.html": make_html("photos/a.jpg", "photos/b.jpg") for index in range(30)},
        {"page.html": make_html("photos/a.jpg", "photos/b.jpg", "<!-- <img src=photos/c.jpg> -->")},
        {"list.csv": "image,text\nphotos/a.jpg,A heron\nb.jpg,A tram\n"},
    ],
)
def test_each_unused_image_has_a_row(site, load_inputs, extra_files):
    (skip,) = load_inputs(write_files(site, PHOTOS | extra_files)).unused
    assert (skip.page, skip.image) == (None, "photos/c.jpg")


def test_kept_shards_count_as_using_their_images(site, load_inputs):
    finished = load_inputs(write_files(site, PHOTOS | {"page.html": make_html(*PHOTOS)})).provenances
    del finished[0].dependencies["used"]  # As in format 1.
    loaded = load_inputs(write_files(site, {"new.jpg": make_jpeg()}), finished=finished)
    assert (loaded.pages, list(loaded.unused_details)) == ([], ["new.jpg"])


@pytest.mark.parametrize("name", ["Node.js", "index.html.en", "Robots.txt", "St. Louis"])
def test_html_is_detected_under_any_name(site, load_inputs, name):
    loaded = load_inputs(write_files(site, {name: make_html("x.dat"), "x.dat": make_jpeg()}))
    assert ([page.name for page in loaded.pages], list(loaded.sizes), loaded.unused) == ([name], ["x.dat"], [])


def test_other_files_have_rows(site, load_inputs):
    others = {
        "style.css": "p {}",
        "orphan.txt": "A heron",
        "prices.csv": "item,price\ntea,2\n",
        "page.html.orig": make_html("x.jpg"),
        ".DS_Store": "",
        "x.txt": "The caption of an image that a page shows",
        "empty.warc": b"WARC/1.0\r\nWARC-Type: warcinfo\r\nContent-Length: 0\r\n\r\n\r\n\r\n",
    }
    files = {
        "page.html": make_html("x.jpg"),
        "x.jpg": make_jpeg(),
        ".git/a": "",
        ".gpulinks-crawl": "",
        "skipped.log": "",
    }
    details = load_inputs(write_files(site, files | others)).unused_details
    assert set(details) == {*others, ".git"}
    assert "'item', 'price'" in details["prices.csv"]


def test_unused_images_in_archives_are_counted(site, load_inputs):
    url = "https://a.example/"
    images = [make_warc_response(url + name, make_jpeg(width)) for name, width in [("a", 99), ("a", 99), ("b", 98)]]
    files = {
        "a.warc": make_page_response(url, "a") + b"".join(images),
        "images.tar": make_tar(PHOTOS),
        "list.csv": "image,text\nphotos/a.jpg,A heron\n",
    }
    assert load_inputs(write_files(site, files)).unused_details == {
        "a.warc": "no page or list uses 1 of its images",
        "images.tar": "no page or list uses 2 of its images",
    }


def test_hugging_face_cache_gives_one_row_for_each_image(site, load_inputs):
    write_files(site, {"blobs/1f": make_jpeg(), "blobs/2e": "A heron"})
    for revision in "ab":
        (site / "snapshots" / revision).mkdir(parents=True)
        (site / f"snapshots/{revision}/x.jpg").symlink_to("../../blobs/1f")
        (site / f"snapshots/{revision}/x.txt").symlink_to("../../blobs/2e")
    loaded = load_inputs(site)
    assert loaded.captions == {"snapshots/a/x.jpg": "A heron"}
    assert set(loaded.unused_details) == {"blobs/1f", "snapshots/b/x.jpg", "snapshots/b/x.txt"}


def write_snapshot(cache, files, is_shared=False):
    """Return the snapshot directory. With `is_shared`, the repository's blobs link to those of the whole cache."""
    repository = cache / "datasets--user--birds"
    for name, content in files.items():
        digest = hashlib.sha256(content).hexdigest()
        blob, link = repository / "blobs" / digest, repository / "snapshots/0a1b" / name
        stored = cache / "blobs" / digest[:2] / digest if is_shared else blob
        for path in (blob, link, stored):
            path.parent.mkdir(parents=True, exist_ok=True)
        stored.write_bytes(content)
        if not blob.exists():
            blob.symlink_to(os.path.relpath(stored, blob.parent))
        link.symlink_to(os.path.relpath(blob, link.parent))
    return repository / "snapshots/0a1b"


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("input_name", [".", "train", "..", "../.."])
def test_hugging_face_snapshot_gives_one_row_for_each_image(site, load_inputs, is_shared, input_name):
    files = {"a.jpg": make_jpeg(99), "a.txt": b"A heron", "b.jpg": make_jpeg(98), "copy.jpg": make_jpeg(98)}
    snapshot = write_snapshot(site, {f"train/{name}": content for name, content in files.items()}, is_shared)
    loaded = load_inputs(snapshot / input_name)
    captions = {name.rpartition("/")[2]: caption for name, caption in loaded.captions.items()}
    assert captions == {"a.jpg": "A heron", "b.jpg": None}
    assert any(name.endswith("copy.jpg") for name in loaded.unused_details)


def test_list_in_a_hugging_face_snapshot_finds_its_images(site, load_inputs):
    table = b"file_name,text\nimages/a.jpg,A heron\nb.jpg,A tram\n"
    files = {"metadata.csv": table, "images/a.jpg": make_jpeg(99), "images/b.jpg": make_jpeg(98)}
    loaded = load_inputs(write_snapshot(site, files))
    assert loaded.captions == {"images/a.jpg": "A heron", "images/b.jpg": "A tram"}
    assert not loaded.reasons | loaded.unused_details


def test_snapshot_links_reach_only_the_blobs_of_their_repository(site, load_inputs):
    snapshot = write_snapshot(site, {"a.jpg": make_jpeg()})
    targets = ["../../private.jpg", "../../blobs/private.jpg", "../../../other/blobs/1f", "../../blobs/2e/3d"]
    write_files(snapshot.parent.parent, {"private.jpg": make_jpeg(), "blobs/private.jpg": make_jpeg()})
    write_files(site, {"other/blobs/1f": make_jpeg(), "datasets--user--birds/blobs/2e/3d": make_jpeg()})
    (snapshot / "../../blobs/4c").symlink_to("../private.jpg")
    links = {f"{index}.jpg": target for index, target in enumerate([*targets, "../../blobs/4c", "../../blobs/2e"])}
    for name, target in links.items():
        (snapshot / name).symlink_to(target)
    loaded = load_inputs(snapshot)
    assert (list(loaded.sizes), loaded.reasons) == (["a.jpg"], dict.fromkeys(links, Reason.OUTSIDE_ROOT))


def test_crawl_cannot_imitate_a_snapshot(site, load_inputs):
    write_files(site, {"blobs/1f": make_jpeg(), "crawl/snapshots/a/page.html": make_html("x.jpg")})
    (site / "crawl/blobs").symlink_to("../blobs")
    (site / "crawl/snapshots/a/x.jpg").symlink_to("../../blobs/1f")
    loaded = load_inputs(site / "crawl")
    assert (loaded.sizes, set(loaded.reasons.values())) == ({}, {Reason.OUTSIDE_ROOT})


def test_symbolic_links_are_used_or_reported(site, load_inputs):
    write_files(site, {"real/page.html": make_html("x.jpg", "../link.jpg"), "real/x.jpg": make_jpeg()})
    links = {"link.jpg": "real/x.jpg", "alias": "real", "outside": "..", "dangling.jpg": "gone.jpg", "loop": "loop"}
    for name, target in links.items():
        (site / name).symlink_to(target)
    loaded = load_inputs(site)
    assert (list(loaded.sizes), list(loaded.unused_details)) == (["real/x.jpg"], ["alias"])
    assert loaded.reasons == {"outside": Reason.OUTSIDE_ROOT, "dangling.jpg": Reason.MISSING, "loop": Reason.MISSING}


def write_random_tree(site, seed):
    rng, files = random.Random(seed), {}
    for index in range(80):
        stem = (
            rng.choice(["", "a/", "a/b/", "a b/"]) + rng.choice(["x", "x y", "x.1", "z"]) + rng.choice(["", str(index)])
        )
        extension = rng.choice([".jpg", ".jpg", "", ".txt", ".json", ".caption", ".css", *[".html"] * (seed % 2)])
        images = ["/" + name for name in files if name.endswith(".jpg") and rng.random() < 0.1]
        contents = {".jpg": make_jpeg(), "": make_jpeg(), ".html": make_html(*images), ".json": json.dumps({})}
        files[stem + extension] = contents.get(extension, "A heron")
    write_files(site, files)
    return files


@pytest.mark.parametrize("seed", range(4))
def test_every_file_is_either_used_or_skipped(site, tmp_path, load_inputs, seed):
    files, loaded = write_random_tree(site, seed), load_inputs(site)
    units = [unit for shard in create_plan([site], tmp_path / "work").shards for unit in shard.units]
    used = {image.name for image in loaded.images} | {unit.name for unit in units}
    stems = {
        unit: unit.name.removesuffix(".jpg") if ".jpg" in unit.name else unit.name.removesuffix(".1") for unit in units
    }
    used |= {stems[unit] + suffix for unit in units for suffix in unit.extra if stems[unit] + suffix in files}
    used |= {unit.name.rpartition(".")[0] + suffix for unit in units for suffix in unit.extra} & set(files)
    assert sorted([*used, *(skip.image or skip.page for skip in loaded.unused)]) == sorted(files)


@pytest.mark.parametrize("seed", range(4))
def test_plan_does_not_depend_on_batches_or_mapper(site, tmp_path, monkeypatch, seed):
    def map_with_pickling(function, items):
        calls.append(len(items))
        return [pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(function))(item))) for item in items]

    write_random_tree(site, seed)
    expected, calls = create_plan([site], tmp_path / "work"), []
    monkeypatch.setattr("gpulinks.planning.listing.BATCH_FILE_COUNT", 2)
    plan = create_plan([site], tmp_path / "work", mapper=map_with_pickling)
    assert plan.shards == expected.shards
    assert set(plan.unused_files.list_skips()) == set(expected.unused_files.list_skips())
    assert calls
