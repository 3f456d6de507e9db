"""Recovery from worker crashes, worker timeouts and device out-of-memory errors."""

import pytest
import torch

from gpulinks.errors import GpulinksError, TooLargeError
from gpulinks.executors import fork_server
from gpulinks.pipeline import extract
from gpulinks.vision.features import FeatureExtractor
from tests.support.runs import get_links, read_rows, run_pipeline


def assert_only_skipped(output_directory, reference_run, page, reason, detail):
    skips = read_rows(output_directory, "skipped")
    # A page that was never parsed leaves its images unused.
    unused = [row for row in skips if row["reason"] == "unused" and row["image"].startswith(page[:3])]
    ((skipped_page, skipped_reason, text),) = [(r["page"], r["reason"], r["detail"]) for r in skips if r not in unused]
    assert (skipped_page, skipped_reason) == (page, reason)
    assert detail in text
    assert get_links(read_rows(output_directory)) == {
        key: text for key, text in get_links(reference_run.rows).items() if key[0] != page
    }


def test_retry_after_worker_crash_preserves_rows(reference_run, output_directory, faults):
    faults.set_fault("003.html", "kill once")
    faults.set_fault("027.html", "kill once", operation="analyze")
    run_pipeline(reference_run.site, output_directory, workers=2)
    assert read_rows(output_directory) == reference_run.rows
    assert faults.list_loaded_pages().count("003.html") == 2


@pytest.mark.slow
@pytest.mark.parametrize("operation", ["fetch", "analyze"])
def test_page_that_crashes_workers_is_skipped(reference_run, output_directory, faults, operation):
    faults.set_fault("027.html", "kill", operation)
    run_pipeline(reference_run.site, output_directory, workers=1)
    assert_only_skipped(output_directory, reference_run, "027.html", "crashed", "died of signal 9")


@pytest.mark.parametrize("operation", ["load", "analyze"])
def test_page_that_raises_exception_is_skipped(reference_run, output_directory, faults, operation):
    faults.set_fault("027.html", "raise", operation)
    run_pipeline(reference_run.site, output_directory, workers=1)
    assert_only_skipped(output_directory, reference_run, "027.html", "crashed", "ZeroDivisionError: a bug")


@pytest.mark.slow
def test_page_that_times_out_is_skipped(reference_run, output_directory, faults):
    faults.set_fault("027.html", "block")
    faults.set_fault("013.html", "stop once")
    run_pipeline(reference_run.site, output_directory, ["run.timeout=3"], workers=2)
    assert_only_skipped(output_directory, reference_run, "027.html", "timeout", "no progress for 3 s")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("raise", "crashed"), ("kill", "crashed"), pytest.param("block", "timeout", marks=pytest.mark.slow)],
)
def test_paragraph_analysis_failure_preserves_links(reference_run, output_directory, faults, fault, reason):
    paragraph = next(row["paragraph"] for row in reference_run.rows if row["page"] == "027.html" and row["paragraph"])
    faults.set_fault(faults.hash_paragraph(paragraph), fault, "tag")
    run_pipeline(reference_run.site, output_directory, ["run.timeout=3"] if fault == "block" else [], workers=1)
    assert get_links(read_rows(output_directory)) == get_links(reference_run.rows)
    expected_skips = [
        (row["page"], row["image"], reason) for row in reference_run.rows if row["paragraph"] == paragraph
    ]
    assert [
        (row["page"], row["image"], row["reason"]) for row in read_rows(output_directory, "skipped")
    ] == expected_skips
    assert "tagged without its paragraph" in read_rows(output_directory, "skipped")[0]["detail"]


def test_failure_on_every_paragraph_aborts_run(reference_run, output_directory, faults):
    for paragraph in {extract._PROBE_PARAGRAPH, *(row["paragraph"] for row in reference_run.rows if row["paragraph"])}:
        faults.set_fault(faults.hash_paragraph(paragraph), "raise", "tag")
    with pytest.raises(GpulinksError, match="workers keep failing on the shard"):
        run_pipeline(reference_run.site, output_directory, workers=1)


def test_worker_startup_failure_aborts_run(reference_run, output_directory, monkeypatch):
    monkeypatch.setattr(fork_server, "_ROOT_PROGRAM", "raise SystemExit(7)")
    with pytest.raises(GpulinksError, match="workers keep failing"):
        run_pipeline(reference_run.site, output_directory, workers=1)
    assert not (output_directory / "work/done").exists()


@pytest.mark.parametrize(("fault", "detail"), [("memory", "MemoryError"), ("kill", "died of signal 9")])
def test_page_skipped_for_lack_of_memory_is_retried_by_next_run(reference_run, output_directory, faults, fault, detail):
    faults.set_fault("027.html", fault)
    run_pipeline(reference_run.site, output_directory, workers=1)
    assert_only_skipped(output_directory, reference_run, "027.html", "crashed", detail)
    faults.clear_fault("027.html")
    run_pipeline(reference_run.site, output_directory)
    assert (read_rows(output_directory), read_rows(output_directory, "skipped")) == (reference_run.rows, [])


def test_worker_killed_while_writing_leaves_no_partial_file(reference_run, output_directory, faults):
    for key in ("linked-000003.arrow", "done-000000.json", "tagged-000002.parquet"):
        faults.set_fault(key, "kill once", "write")
    run_pipeline(reference_run.site, output_directory, workers=2)
    assert read_rows(output_directory) == reference_run.rows
    assert [*faults.directory.glob("write *"), *output_directory.rglob("*.partial")] == []


def get_top_scores(row):
    return {tag["term"]: tag["score"] for tag in row["tags"][:3]}


def limit_memory(monkeypatch, owner, method, max_images):
    original = getattr(owner, method)

    def call_with_limit(self, *arguments):
        if len(next(value for value in arguments if isinstance(value, torch.Tensor))) > max_images:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")
        return original(self, *arguments)

    monkeypatch.setattr(owner, method, call_with_limit)


def test_batch_size_shrinks_after_out_of_memory_error(reference_run, output_directory, monkeypatch):
    limit_memory(monkeypatch, FeatureExtractor, "__call__", 1)
    run_pipeline(reference_run.site, output_directory)
    for row, expected in zip(read_rows(output_directory), reference_run.rows, strict=True):
        assert row | {"tags": None} == expected | {"tags": None}
        # Matrix products of a different shape round differently.
        assert get_top_scores(row) == pytest.approx(get_top_scores(expected), abs=1e-3)


def test_out_of_memory_at_batch_size_one_raises(reference_run, output_directory, monkeypatch):
    limit_memory(monkeypatch, FeatureExtractor, "__call__", 0)
    with pytest.raises(TooLargeError, match="even with one image at a time"):
        run_pipeline(reference_run.site, output_directory)
