"""Results and models stored in format 1 stay usable. tests/fixtures/README.md says how they were made."""

import json
import os
import shutil
import tarfile

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

import gpulinks
from gpulinks.cli.main import main
from tests.support.runs import ROOT, get_file_fingerprints

FIXTURE = ROOT / "tests/fixtures/format_1"
STORED_ROOT = "/example/"
STORED_MTIME = 1_700_000_000
STORED_TABLE = pq.read_table(FIXTURE / "out/images")
STORED_ROWS = STORED_TABLE.to_pylist()
# The output of `annotate` at cf02b9c. It ranks with the model's clusters, so its tags differ from the run's.
ANNOTATED_TOP_TAGS = (
    "brick, grass, gravel, camera, espresso, falcon, tabby cat, espresso, wall clock, camera, launch pad, astronaut, "
    "telescope"
)


def relocate_table(table, root):
    sources = pc.replace_substring(table["source"], STORED_ROOT, root)
    return table.set_column(table.schema.get_field_index("source"), table.schema.field("source"), sources)


@pytest.fixture
def root(tmp_path):
    """The fixture and its input, with the stored paths rewritten to `tmp_path`."""
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    for path in tmp_path.rglob("*"):
        if path.suffix in (".json", ".txt"):
            path.write_text(path.read_text().replace(STORED_ROOT, f"{tmp_path}/"))
        elif path.suffix == ".parquet" and "source" in pq.read_schema(path).names:
            pq.write_table(relocate_table(pq.read_table(path), f"{tmp_path}/"), path)
        elif path.parent.name == "linked":
            table = pa.ipc.open_file(path.read_bytes()).read_all()
            feather.write_feather(relocate_table(table, f"{tmp_path}/"), path, compression="uncompressed")
    for path in shutil.copytree(ROOT / "examples/site", tmp_path / "site").rglob("*"):
        os.utime(path, (STORED_MTIME, STORED_MTIME))
    return tmp_path


def get_links(rows):
    return [(row["page"], row["image"], row["paragraph"]) for row in rows]


def get_top_tags(rows):
    return [row["tags"][0]["term"] for row in rows]


def test_results_load_with_all_rows_and_counts():
    results = gpulinks.load(FIXTURE / "out")
    assert results.images.read(STORED_TABLE.column_names).to_pylist() == STORED_ROWS
    assert (len(results), len(results.pages), len(results.skipped)) == (13, 5, 5)
    assert (results.manifest.format_version, results.manifest.counts.linked) == (1, 11)


def test_keyword_search_finds_image():
    assert gpulinks.load(FIXTURE / "out").search("cat")[0].image == "images/tabby-cat.jpg"


@pytest.mark.parametrize("text", [None, "a cup of espresso"])
def test_image_search_finds_linked_paragraph(text):
    hits = gpulinks.load(FIXTURE / "out").search_image(ROOT / "examples/site/images/espresso.jpg", text)
    assert ("morning.html", "images/espresso.jpg", hits[0].paragraph) in get_links(STORED_ROWS)


def test_exports_contain_stored_rows(root):
    for name in ("jsonl", "mmc4", "webdataset"):
        gpulinks.export(root / "out", name, root / name)
    assert get_links(map(json.loads, (root / "jsonl").read_text().splitlines())) == get_links(STORED_ROWS)
    assert sum(len(json.loads(line)["image_info"]) for line in (root / "mmc4").read_text().splitlines()) == 11
    with tarfile.open(root / "webdataset/000000.tar") as archive:
        assert sum(name.endswith(".jpg") for name in archive.getnames()) == 13


def test_dataset_yields_stored_rows(root):
    items = list(gpulinks.load(root / "out").dataset())
    assert [item["paragraph"] for item in items] == [row["paragraph"] or "" for row in STORED_ROWS]
    assert [item["image"].shape for item in items] == [(3, row["height"], row["width"]) for row in STORED_ROWS]


@pytest.mark.parametrize("name", ["model", "out"])
def test_model_annotates_as_stored(root, name):
    rows = gpulinks.Model.load(root / name).annotate(sorted((root / "site").glob("*.html")))
    assert [row["paragraph"] for row in rows] == [row["paragraph"] for row in STORED_ROWS]
    # The weights that calibrate `link_score` belong to the package, and were refitted after format 1.
    assert [row["link_score"] > 0.5 for row in rows] == [row["link_score"] > 0.5 for row in STORED_ROWS]
    assert ", ".join(get_top_tags(rows)) == ANNOTATED_TOP_TAGS


@pytest.mark.parametrize("name", ["model", "out"])
def test_model_serves_a_new_run(root, name):
    results = gpulinks.run(root / "site", root / "new", model=root / name, workers=0, progress=False)
    rows = results.images.read().to_pylist()
    assert get_links(rows) == get_links(STORED_ROWS)
    assert get_top_tags(rows) == get_top_tags(STORED_ROWS)


def test_repeated_command_on_finished_run_changes_nothing(root):
    before = get_file_fingerprints(root / "out/images")
    assert main(["run", str(root / "site"), "-o", str(root / "out"), "--quiet"]) == 0
    assert get_file_fingerprints(root / "out/images") == before


def test_finished_run_accepts_new_input(root):
    shutil.copy(root / "site/garden.html", root / "site/yard.html")
    results = gpulinks.run(root / "site", root / "out", workers=0, progress=False)
    rows = results.images.read().to_pylist()
    assert get_links(rows[:13]) == get_links(STORED_ROWS)
    assert {row["page"] for row in rows[13:]} == {"yard.html"}
