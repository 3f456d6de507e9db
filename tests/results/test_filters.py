"""The shared filters, similar-image search and moved inputs, through Python and the command."""

import io
import json
import pickle
import shutil

import pytest
from PIL import Image

import gpulinks
from gpulinks.cli.main import main
from tests.support import inputs, library
from tests.support.results import create_finished_run

GERMAN = "Der Hund läuft mit dem Ball über die Wiese, und die Kinder sind nicht weit von ihm, weil es schon spät ist."


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root = tmp_path_factory.mktemp("filters")
    site = create_finished_run(root).manifest.inputs[0]
    page = f'<html lang="de"><meta charset="utf-8"><p>{GERMAN}</p><img src="wide.jpg" alt="Hund">'
    wide = library.encode_image(library.make_image(5, (300, 100)))
    inputs.write_files(root / "site", {"de.html": page, "wide.jpg": wide})
    return gpulinks.run(site, root / "all", workers=0, progress=False)


@pytest.fixture(scope="module")
def rows(results):
    return list(results.images.rows())


def export_rows(results, **filters):
    summary = gpulinks.export(results, "jsonl", stream := io.BytesIO(), **filters)
    return [json.loads(line) for line in stream.getvalue().splitlines()], summary.left_out


@pytest.mark.parametrize(
    ("filters", "reason", "is_kept"),
    [
        ({"min_side": 120}, "below-min-side", lambda row: min(row["width"], row["height"]) >= 120),
        ({"max_aspect": 2}, "above-max-aspect", lambda row: row["image"] != "wide.jpg"),
        ({"language": "DE"}, "other-language", lambda row: row["page"] == "de.html"),
        ({"tag": ["Kettle", "oven"]}, "without-tag", lambda row: {"kettle", "oven"} & {t["term"] for t in row["tags"]}),
    ],
)
def test_filter_selects_the_same_rows_everywhere(results, rows, filters, reason, is_kept):
    expected = [index for index, row in enumerate(rows) if is_kept(row)]
    assert 0 < len(expected) < len(rows)
    exported, left_out = export_rows(results, **filters)
    assert [row["sha256"] for row in exported] == [rows[index]["sha256"] for index in expected]
    assert left_out == {reason: len(rows) - len(expected)}
    for dataset in (results.dataset(**filters), results.iterable_dataset(shuffle_buffer=0, **filters)):
        assert ([item["row"] for item in dataset], dataset.left_out) == (expected, left_out)
    hits = results.search("kettle anchor hund passenger", 100, **filters)
    assert hits
    assert {hit.row for hit in hits} <= {*expected}
    assert {hit.row for hit in results.search_similar(library.make_image(5), 100, **filters)} <= {*expected}


def test_deduplication_keeps_the_best_row_that_passes_the_other_filters(results, rows):
    by_image = {row["image"]: row["duplicate_group"] for row in rows}
    assert by_image["anchor.jpg"] == by_image["copy.jpg"]
    exported, left_out = export_rows(results, deduplicate=True)
    assert left_out == {"duplicate": 2}
    for row in exported:
        assert row["link_score"] == max(x["link_score"] for x in rows if x["duplicate_group"] == row["duplicate_group"])
    assert "anchor.jpg" in [row["image"] for row in export_rows(results, deduplicate=True, min_side=150)[0]]
    for deduplicate, expected_count in ((False, 2), (True, 1)):
        hits = results.search("anchor", deduplicate=deduplicate)
        assert sum(hit.duplicate_group == by_image["copy.jpg"] for hit in hits) == expected_count


@pytest.mark.parametrize(
    "filters",
    [
        {"min_side": -1},
        {"max_aspect": 0.5},
        {"max_aspect": float("nan")},
        {"language": "english"},
        {"tag": 3},
        {"tags": "a"},
    ],
    ids=str,
)
def test_invalid_filter_is_named(results, filters):
    with pytest.raises(gpulinks.SettingsError, match=next(iter(filters))):
        results.dataset(**filters)


def test_similar_search_finds_the_original_of_a_converted_file(results, tmp_path, capsys):
    Image.open(f"{results.manifest.inputs[0]}/kettle.jpg").save(tmp_path / "query.webp", lossless=True)
    hits = results.search_similar(tmp_path / "query.webp", top=3)
    assert [hit.image == "kettle.jpg" for hit in hits] == [True, False, False]
    command = ["search", str(results.output_directory), "--similar", str(tmp_path / "query.webp"), "--json"]
    assert main([*command, "--language", "en"]) == 0
    output = capsys.readouterr()
    assert json.loads(output.out.splitlines()[0])["image"] == "kettle.jpg"
    assert "1 other-language" in output.err


def test_format_1_operations_name_the_command_that_adds_their_column(tmp_path):
    results = gpulinks.load(library.ROOT / "tests/fixtures/format_1/out", inputs=library.ROOT / "examples/site")
    assert results.dataset(min_side=100)[0]["duplicate_group"] == -1
    assert results.search_similar(library.ROOT / "examples/site/images/espresso.jpg")[0].image == "images/espresso.jpg"
    for operation in (
        lambda: results.dataset(deduplicate=True),
        lambda: results.search("cat", deduplicate=True),
        lambda: results.search("cat", language="en"),
        lambda: gpulinks.export(results, "obelics", tmp_path / "obelics"),
    ):
        with pytest.raises(gpulinks.InputError, match=r"gpulinks run .* --overwrite"):
            operation()


def test_moved_inputs_are_read_and_confirmed_by_hash(tmp_path, capsys):
    old, new, out = tmp_path / "old", tmp_path / "new", tmp_path / "out"
    library.write_site(old / "site")
    image, url = inputs.make_jpeg(), "https://example.org/"
    files = {
        "a.tar": inputs.make_tar({"0.jpg": image, "0.txt": b"A heron"}),
        "pages.warc.gz": inputs.make_warc_gz(inputs.make_page_response(url, "b.jpg")),
        "images.warc.gz": inputs.make_warc_gz(inputs.make_warc_response(f"{url}b.jpg", image)),
    }
    inputs.write_files(old, files)
    names = ["site", *files]
    row_count = len(gpulinks.run([old / name for name in names], out, workers=0, progress=False))
    assert row_count == 10
    old.rename(new)
    assert main(["export", str(out), "--format", "webdataset"]) != 0
    assert "--input" in capsys.readouterr().err
    assert main(["export", str(out), "--format", "webdataset", "--input", str(new)]) == 0
    assert "Exported 10 images" in capsys.readouterr().out
    renamed = [(new / name).rename(new / f"x{name}") for name in names]
    for moved in (renamed, dict(zip([old / name for name in names], renamed, strict=True))):
        assert len(list(pickle.loads(pickle.dumps(gpulinks.load(out, inputs=moved))).dataset())) == row_count
    with pytest.raises(gpulinks.SettingsError, match="the run has 4 inputs"):
        gpulinks.load(out, inputs=renamed[:2])
    for path in renamed[0].rglob("*.[jp][pn]g"):
        shutil.copy(library.ROOT / "examples/site/images/brick.jpg", path)
    with pytest.raises(gpulinks.InputError, match="not those of the run"):
        gpulinks.load(out, inputs={old / "site": renamed[0]})
