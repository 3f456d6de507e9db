import json
import math
import shutil
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from upath import UPath

import gpulinks
from gpulinks import schemas
from gpulinks.errors import InputError, MissingDependencyError, OutputError, SettingsError
from gpulinks.tagging import graph
from tests.support.runs import (
    FILLER,
    build_environment,
    get_links,
    read_rows,
    run_pipeline,
    write_image,
    write_page,
    write_site,
)


def test_each_image_is_linked_to_its_paragraph_and_tagged(reference_run):
    assert [row["image"] for row in reference_run.rows] == [f"{n:03d}-{k}.jpg" for n in range(40) for k in range(2)]
    for row in reference_run.rows:
        assert row["paragraph_index"] == int(row["image"][4])
        assert row["caption"] in row["paragraph"]
        assert f"on day {int(row['page'][:3])}," in row["candidates"][0]["paragraph"]
        assert {tag["term"] for tag in row["tags"]} & set(row["caption"].split())


def test_stored_files_have_format_version(reference_run):
    for table, schema in [("images", schemas.IMAGES), ("pages", schemas.PAGES), ("skipped", schemas.SKIPPED)]:
        parts = list((reference_run.output_directory / table).iterdir())
        assert parts
        for part in parts:
            assert pq.read_schema(part).equals(schema)
            assert pq.read_schema(part).metadata[b"gpulinks.format_version"] == b"2"
    for name in ("run.json", "model/model.json"):
        assert json.loads((reference_run.output_directory / name).read_text())["format_version"] == 2


def test_manifest_records_counts_and_timings(reference_run):
    manifest = gpulinks.load(reference_run.output_directory).manifest
    counts = manifest.counts
    assert (counts.pages, counts.paragraphs, counts.images, counts.linked) == (40, 120, 80, 80)
    assert counts.clusters == len({row["cluster"] for row in reference_run.rows})
    assert [part.images for part in manifest.parts] == [10, 10, 20, 20, 20]
    assert list(manifest.seconds) == ["plan", "start", "extract", "fit", "cluster", "tag", "index", "report"]
    assert manifest.limited_by.startswith(max(manifest.seconds, key=manifest.seconds.get))


@pytest.mark.parametrize("worker_count", [1, 3])
def test_workers_load_each_page_once(reference_run, output_directory, faults, worker_count):
    run_pipeline(reference_run.site, output_directory, workers=worker_count)
    assert read_rows(output_directory) == reference_run.rows
    assert sorted(faults.list_loaded_pages()) == [f"{n:03d}.html" for n in range(40)]
    for path in (reference_run.output_directory / "index").rglob("*.arrow"):
        assert (output_directory / path.relative_to(reference_run.output_directory)).read_bytes() == path.read_bytes()


def test_single_shard_starts_one_worker_without_torch(tmp_path, output_directory, faults):
    run_pipeline(write_site(tmp_path / "site", 3), output_directory, workers=8)
    assert [has_torch for _, has_torch in {entry[1:] for entry in faults.read_log()}] == [False]


def test_tasks_are_single_threaded_and_thread_count_is_restored(reference_run, output_directory):
    thread_counts, before = set(), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        run_pipeline(
            reference_run.site,
            output_directory,
            faces=lambda images: thread_counts.add(torch.get_num_threads()) or [0] * len(images),
        )
        assert (thread_counts, torch.get_num_threads()) == ({1}, 3)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("thread_count", [1, 3])
def test_rows_are_independent_of_thread_count(reference_run, output_directory, thread_count):
    before = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        run_pipeline(reference_run.site, output_directory)
    finally:
        torch.set_num_threads(before)
    assert read_rows(output_directory) == reference_run.rows


def test_page_may_exceed_batch_size(tmp_path, output_directory):
    site = write_site(tmp_path / "site", 2)
    write_page(site, 2, image_count=30, paragraph_count=8)
    assert len(run_pipeline(site, output_directory, workers=1)) == 34
    assert get_links(read_rows(output_directory)) == get_links(
        run_pipeline(site, tmp_path / "whole", ["run.batch_images=256"]).images.rows()
    )


@pytest.mark.parametrize("case", ["one image", "no paragraph", "no text", "identical images"])
def test_degenerate_inputs_give_finite_results(tmp_path, output_directory, case):
    site = write_site(
        tmp_path / "site", 1 if case == "one image" else 4, image_count=1, paragraph_count=case != "no paragraph"
    )
    for page in sorted(site.glob("*.html")):
        if case == "no text":
            page.unlink()
        elif case == "identical images":
            write_image(site / f"{page.stem}-0.jpg", 0)
    run_pipeline(site, output_directory)
    assert len(read_rows(output_directory)) == len(list(site.glob("*.jpg")))
    for row in read_rows(output_directory):
        assert (row["paragraph"] is None) == (row["paragraph_index"] is None) == case.startswith("no ")
        assert 0 <= row["link_score"] <= 1
        assert all(math.isfinite(tag["score"]) for tag in row["tags"])


def test_pages_without_images_are_stored_and_sampling_continues(tmp_path, output_directory):
    site = write_site(tmp_path / "site", 30, image_count=0)
    write_page(site, 17)
    (site / "017-1.jpg").write_bytes(b"not an image")
    counts = run_pipeline(site, output_directory).manifest.counts
    assert (counts.pages, counts.images, counts.skipped) == (30, 1, {"undecodable": 1})
    assert [page["page"] for page in read_rows(output_directory, "pages")] == [f"{n:03d}.html" for n in range(30)]


def test_no_usable_image_error_reports_skip_counts(tmp_path, output_directory):
    site = write_site(tmp_path / "site", 2)
    for image_path in site.glob("*.jpg"):
        image_path.unlink()
    with pytest.raises(InputError, match=r"no usable image in .*2 pages read, 4 skipped \(4 missing\)"):
        run_pipeline(site, output_directory)
    assert len(read_rows(output_directory, "skipped")) == 4
    with pytest.raises(InputError, match="unfinished"):
        gpulinks.load(output_directory)
    assert len(run_pipeline(write_site(tmp_path / "other", 1), output_directory)) == 2
    assert read_rows(output_directory, "skipped") == []


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"inputs": "nowhere"}, InputError, "nowhere"),
        ({"inputs": []}, InputError, "no input"),
        ({"inputs": 3}, InputError, "expected a path"),
        ({"model": "nowhere"}, InputError, "not a model"),
        ({"labels": "nowhere.csv"}, InputError, "nowhere.csv"),
        ({"device": "tpu"}, SettingsError, "unknown device"),
        ({"device": "cuda:99"}, SettingsError, "cuda:99"),
        ({"workers": -1}, SettingsError, "workers"),
        ({"faces": "yunet"}, SettingsError, "callable"),
        ({"set": ["text.tagger=xx_no_such_model"]}, MissingDependencyError, "text.tagger=lexicon"),
        ({"set": ["vision.faces=nowhere"]}, SettingsError, "vision.faces"),
    ],
)
def test_invalid_argument_is_rejected_before_any_work(
    reference_run, output_directory, faults, arguments, error, message
):
    with pytest.raises(error, match=message):
        run_pipeline(**{"inputs": reference_run.site, "output_directory": output_directory, "workers": 1, **arguments})
    assert not output_directory.exists()
    assert faults.list_loaded_pages() == []


def test_missing_faiss_is_reported_before_any_shard_is_written(reference_run, output_directory, monkeypatch):
    monkeypatch.setattr(graph, "_CPU_EXACT_LIMITS", (10, 50))
    monkeypatch.setattr(graph, "find_spec", lambda name: None)
    with pytest.raises(MissingDependencyError, match="FAISS"):
        run_pipeline(reference_run.site, output_directory, device="cpu")
    assert not (output_directory / "work/done").exists()


@pytest.mark.parametrize("name", ["report.html", "run.json", "images/000000.parquet", "work/state.json", "notes.txt"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_directory_with_foreign_files_is_not_modified(reference_run, output_directory, name, overwrite):
    (output_directory / name).parent.mkdir(parents=True)
    (output_directory / name).write_text("mine")
    with pytest.raises(OutputError, match="not empty"):
        run_pipeline(reference_run.site, output_directory, overwrite=overwrite)
    assert [path.read_text() for path in output_directory.rglob("*") if path.is_file()] == ["mine"]


def test_overwrite_preserves_user_files(reference_run, output_directory, tmp_path):
    shutil.copytree(reference_run.output_directory, output_directory)
    added = [
        output_directory / name for name in ("notes.txt", "images/best.parquet", "model/README", "skipped/why.txt")
    ]
    for path in added:
        path.write_text("mine")
    assert len(run_pipeline(write_site(tmp_path / "site", 1), output_directory, overwrite=True)) == 2
    assert [path.read_text() for path in added] == ["mine"] * 4
    assert sorted(path.name for path in (output_directory / "pages").iterdir()) == ["000000.parquet"]


def test_memory_paths_are_read_without_workers(reference_run, tmp_path):
    site = UPath(f"memory://{tmp_path.name}/site")
    for file in reference_run.site.glob("00[01]*"):
        (site / file.name).write_bytes(file.read_bytes())
    results = run_pipeline(site, site.parent / "out", workers=2)
    assert get_links(results.images.rows()) == get_links(reference_run.rows[:4])


def test_file_system_exception_becomes_input_error(output_directory, monkeypatch):
    monkeypatch.setattr(MemoryFileSystem, "exists", lambda *_, **__: 1 / 0)
    with pytest.raises(InputError, match="site can't be reached: division by zero"):
        run_pipeline("memory://site", output_directory)


def test_output_directory_inside_input_is_excluded(tmp_path):
    site = write_site(tmp_path / "site", 2)
    run_pipeline(site, site / "first")
    assert run_pipeline(site, site / "second").manifest.counts.pages == 2


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.skipif("not torch.cuda.is_available()"))]
)
def test_device_decoder_gives_same_links(reference_run, output_directory, device):
    pytest.importorskip("torchcodec")
    run_pipeline(reference_run.site, output_directory, ["vision.decoder=device"], device=device, workers=1)
    assert get_links(read_rows(output_directory)) == get_links(reference_run.rows)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_pinned_buffers_give_same_links_as_cpu(reference_run, output_directory, tmp_path):
    run_pipeline(reference_run.site, output_directory, device="cuda", workers=2)
    assert get_links(read_rows(output_directory)) == get_links(
        run_pipeline(reference_run.site, tmp_path / "cpu", device="cpu").images.rows()
    )


@pytest.mark.slow
def test_script_needs_no_main_guard_and_does_not_import_ray(reference_run, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import socket, sys, gpulinks\n"
        "socket.setdefaulttimeout(0.001)\n"
        f"results = gpulinks.run({str(reference_run.site)!r}, 'out', workers=2, progress=False)\n"
        "print(len(results), 'ray' in sys.modules)\n"
    )
    process = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=build_environment(), capture_output=True, text=True
    )
    assert (process.stdout, process.stderr) == ("80 False\n", "")


def test_shared_image_is_processed_once_per_batch(tmp_path, output_directory):
    site, processed_images = tmp_path / "site", []
    site.mkdir()
    for name in ("logo", "other"):
        write_image(site / f"{name}.jpg", len(name))
    for page_index in range(5):
        (site / f"{page_index}.html").write_text(
            f'<img src="{"other" if page_index == 3 else "logo"}.jpg"><p>Boats, {FILLER}.'
        )
    run_pipeline(site, output_directory, faces=lambda images: processed_images.extend(images) or [0] * len(images))
    clusters = [row["cluster"] for row in read_rows(output_directory)]
    assert len(processed_images) == 2
    assert len(clusters) == 5
    assert len({*clusters[:3], *clusters[4:]}) == 1


@pytest.mark.parametrize(
    ("change", "value", "default"),
    [
        (torch.set_default_dtype, torch.float64, torch.float32),
        (torch.set_default_dtype, torch.bfloat16, torch.float32),
        (torch.set_default_device, "meta", None),
    ],
)
def test_links_are_independent_of_torch_defaults(reference_run, output_directory, change, value, default):
    change(value)
    try:
        results = run_pipeline(reference_run.site, output_directory)
        annotated = results.model.annotate(reference_run.site / "003.html")
        hits = results.search_image(reference_run.site / "003-0.jpg")
    finally:
        change(default)
    assert get_links(read_rows(output_directory)) == get_links(reference_run.rows)
    assert get_links(annotated).items() <= get_links(reference_run.rows).items()
    assert hits[0].page == "003.html"


def test_text_only_page_is_stored_and_searchable(tmp_path, output_directory):
    site = write_site(tmp_path / "site", 2)
    (site / "000a.html").write_text(f"<p>The lighthouse keeper fed a walrus at dawn, {FILLER}.")
    assert (
        run_pipeline(site, output_directory).search_image(site / "000-0.jpg", "walrus lighthouse")[0].page
        == "000a.html"
    )
