import pickle
import subprocess
import sys

import pytest

from gpulinks.errors import InputError, Reason, UnusableError
from gpulinks.planning.planner import create_plan
from gpulinks.readers.api import reread_image
from tests.support.inputs import (
    make_html,
    make_jpeg,
    make_json_lines,
    make_page_response,
    make_tar,
    make_warc_response,
    write_files,
)

SITE = "https://a.example/"


def test_shards_cover_every_image_once_in_a_fixed_order(site, tmp_path):
    names = [f"{index:04}.jpg" for index in range(1100)]
    plan = create_plan([write_files(site, dict.fromkeys(reversed(names), b""))], tmp_path / "work")
    assert ([shard.image_count for shard in plan.shards], plan.image_count) == ([500, 500, 100], 1100)
    assert [unit.name for shard in plan.shards for part in shard.split_units(128) for unit in part.units] == names
    assert pickle.loads(pickle.dumps(plan.shards)) == plan.shards
    assert not (tmp_path / "work").exists()


def test_equivalent_and_nested_input_paths_give_the_same_plan(site, tmp_path, monkeypatch):
    write_files(site, {"a/page.html": make_html()})
    monkeypatch.chdir(site / "a")
    assert create_plan(["..", "../a/../", ".", "page.html"], tmp_path / "work") == create_plan(
        [site], tmp_path / "work"
    )


def test_output_directories_inside_an_input_are_ignored(site, tmp_path):
    files = ["page.html", "old/.gpulinks", "old/report.html", "new/report.html", ".git/a.html"]
    plan = create_plan(
        [write_files(site, dict.fromkeys(files, make_html()))], tmp_path / "work", exclude=[site / "new"]
    )
    assert [unit.name for unit in plan.shards[0].units] == ["page.html"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent", "absent does not exist"),
        ("", "holds no pages, images"),
        ("notes.doc", "notes.doc has no pages or images"),
        ("a.csv", "its columns are 'picture', 'words'; a list needs the columns image and text"),
        ("a.warc", "a.warc has no pages or images"),
    ],
)
def test_input_without_usable_content_raises(site, tmp_path, name, message):
    write_files(site, {"notes.doc": bytes(range(256)), "a.csv": "picture,words\na,b\n", "a.warc": "no archive\n"})
    with pytest.raises(InputError, match=message):
        create_plan([write_files(tmp_path / "good", {"page.html": make_html()}), site / name], tmp_path / "work")


@pytest.mark.parametrize(("source", "message"), [(SITE, "gpulinks crawl"), ("nonsense://a/b", "not a valid path")])
def test_web_url_or_unknown_protocol_raises(tmp_path, source, message):
    with pytest.raises(InputError, match=message):
        create_plan([source], tmp_path / "work")


FILES = {
    "page.html": make_html("x.jpg", "later.jpg"),
    "x.jpg": make_jpeg(),
    "pair.jpg": make_jpeg(),
    "pair.txt": "Heron",
    "a.warc": make_page_response(SITE, "x.jpg", "later.jpg") + make_warc_response(SITE + "x.jpg", make_jpeg()),
    "a.tar": make_tar({"a.jpg": make_jpeg(), "a.txt": "Heron"}),
    "a.jsonl": make_json_lines({"image": "listed.jpg", "text": "Heron"}),
    "listed.jpg": make_jpeg(),
}


def test_new_files_create_new_shards_and_preserve_finished_shards(site, load_inputs):
    finished = load_inputs(write_files(site, FILES)).provenances
    assert not load_inputs(site, finished=finished).pages
    new_files = {
        "0.html": make_html("0.jpg"),
        "0.jpg": make_jpeg(),
        "a.warc": FILES["a.warc"] + make_page_response(SITE + "2", "x.jpg"),
    }
    reloaded = load_inputs(write_files(site, new_files), finished=finished)
    assert [(page.name, len(page.images)) for page in reloaded.pages] == [("0.html", 1), (SITE + "2", 1)]
    assert reloaded.provenances[0] is finished[0]


@pytest.mark.parametrize(
    "change",
    [
        {"page.html": make_html("x.jpg")},
        {"x.jpg": make_jpeg(130)},
        {"later.jpg": make_jpeg()},
        {"pair.txt": "A tram"},
        {"listed.jpg": make_jpeg(130)},
        {"crawl.warc": make_warc_response(SITE + "later.jpg", make_jpeg())},
        {"a.tar": make_tar({"a.jpg": make_jpeg(130), "a.txt": "Heron", "padding": bytes(20_000)})},
        {"a.jsonl": make_json_lines({"image": "listed.jpg", "text": "A tram"})},
    ],
    ids=lambda change: next(iter(change)),
)
def test_changed_file_invalidates_its_shard(site, load_inputs, change):
    (finished,) = load_inputs(write_files(site, FILES)).provenances
    reloaded = load_inputs(write_files(site, change), finished=[finished])
    assert len(reloaded.pages) == 5
    assert all(provenance is not finished for provenance in reloaded.provenances)


def test_deleted_image_invalidates_its_shard_and_cannot_be_reread(site, load_inputs, tmp_path):
    finished = load_inputs(write_files(site, FILES)).provenances
    (site / "x.jpg").unlink()
    assert create_plan([site], tmp_path / "work", finished=finished).kept_indexes == []
    with pytest.raises(UnusableError, match=Reason.MISSING):
        reread_image(str(site), "x.jpg")
    (site / "x.jpg").symlink_to(write_files(tmp_path, {"secret.jpg": make_jpeg()}) / "secret.jpg")
    with pytest.raises(UnusableError, match=Reason.OUTSIDE_ROOT):
        reread_image(str(site), "x.jpg")


def test_workers_import_neither_torch_nor_numba():
    code = "import sys, gpulinks.pages.loading, gpulinks.readers.api; print({'torch', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
