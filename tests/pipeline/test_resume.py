import errno
import itertools
import json
import os
import shutil

import pytest

import gpulinks
from gpulinks.errors import InputError, OutputError
from tests.support.runs import (
    get_file_fingerprints,
    get_links,
    read_rows,
    run_pipeline,
    write_image,
    write_page,
    write_site,
)


@pytest.fixture
def site(tmp_path):
    return write_site(tmp_path / "site", 20)


def test_repeating_finished_run_modifies_no_file(reference_run, faults):
    before = get_file_fingerprints(reference_run.output_directory)
    assert (
        len(
            run_pipeline(
                reference_run.site / ".." / "site", reference_run.output_directory, ["run.timeout=5"], workers=2
            )
        )
        == 80
    )
    assert get_file_fingerprints(reference_run.output_directory) == before
    assert faults.list_loaded_pages() == []


@pytest.mark.parametrize(
    "deleted_path", ["images/000001.parquet", "pages/000001.parquet", "skipped/000000.parquet", "index", "model"]
)
def test_deleted_outputs_are_regenerated(site, output_directory, deleted_path):
    (site / "000-0.jpg").unlink()
    hits = run_pipeline(site, output_directory).search("zebra")
    tables = {name: read_rows(output_directory, name) for name in ("images", "pages", "skipped")}
    (shutil.rmtree if (output_directory / deleted_path).is_dir() else os.remove)(output_directory / deleted_path)
    assert run_pipeline(site, output_directory).search("zebra") == hits
    assert (output_directory / deleted_path).exists()
    assert {name: read_rows(output_directory, name) for name in tables} == tables


def test_error_names_damaged_file(reference_run, output_directory):
    shutil.copytree(reference_run.output_directory, output_directory)
    (output_directory / "index/catalog.json").unlink()
    with pytest.raises(InputError, match=r"catalog\.json is missing"):
        gpulinks.load(output_directory).search("zebra")


def test_only_new_files_are_extracted_with_existing_model(site, output_directory, faults):
    run_pipeline(site, output_directory)
    old_links, fingerprints = (
        get_links(read_rows(output_directory)),
        get_file_fingerprints(output_directory / "work/fitted")
        | get_file_fingerprints(output_directory / "work/linked"),
    )
    write_page(site, 20)
    results = run_pipeline(site, output_directory, workers=1)
    assert faults.list_loaded_pages() == ["020.html"]
    assert fingerprints.items() <= get_file_fingerprints(output_directory).items()
    assert old_links.items() < get_links(read_rows(output_directory)).items()
    assert len(results) == len(read_rows(output_directory)) == 42
    assert "020-0.jpg" in {hit.image for hit in results.search(read_rows(output_directory)[-2]["caption"], top=42)}


def test_input_may_be_added_but_not_omitted(site, output_directory, tmp_path):
    other = write_site(tmp_path / "other", 1)
    run_pipeline(site, output_directory)
    assert len(run_pipeline([other, site], output_directory)) == 42
    with pytest.raises(OutputError, match="site is no longer named"):
        run_pipeline(other, output_directory)
    shutil.rmtree(other)
    assert len(run_pipeline(site, output_directory)) == 40


@pytest.mark.parametrize("change", ["page", "image", "deleted page", "deleted image"])
def test_changed_file_is_extracted_again(site, output_directory, faults, tmp_path, change):
    run_pipeline(site, output_directory)
    if change == "page":
        write_page(site, 13, image_count=3)
    elif change == "image":
        write_image(site / "013-0.jpg", 7, (120, 90))
    else:
        (site / ("013.html" if change == "deleted page" else "013-1.jpg")).unlink()
    results = run_pipeline(site, output_directory, workers=1)
    fresh = run_pipeline(site, tmp_path / "fresh")
    digests = [
        sorted((row["image"], row["sha256"]) for row in read_rows(directory))
        for directory in (output_directory, tmp_path / "fresh")
    ]
    assert digests[0] == digests[1]
    assert results.manifest.counts.skipped == fresh.manifest.counts.skipped
    assert min(faults.list_loaded_pages()) == "010.html"


def test_different_settings_or_model_are_rejected(reference_run, output_directory):
    shutil.copytree(reference_run.output_directory, output_directory)
    before = get_file_fingerprints(output_directory)
    with pytest.raises(OutputError, match=r"linking.one_to_one was false and is now true.*--overwrite"):
        run_pipeline(reference_run.site, output_directory, ["linking.one_to_one=true"])
    with pytest.raises(OutputError, match="--model was none"):
        run_pipeline(reference_run.site, output_directory, model=output_directory)
    assert get_file_fingerprints(output_directory) == before
    run_pipeline(reference_run.site, output_directory, model=output_directory, overwrite=True)
    assert read_rows(output_directory) == reference_run.rows


def test_results_without_work_directory_are_preserved(reference_run, output_directory):
    shutil.copytree(reference_run.output_directory, output_directory, ignore=shutil.ignore_patterns("work"))
    with pytest.raises(OutputError, match="finished results"):
        run_pipeline(reference_run.site, output_directory)
    assert len(gpulinks.load(output_directory)) == 80


def test_unreachable_store_aborts_run_without_skips(reference_run, output_directory, faults, tmp_path):
    faults.set_fault("035.html", "unreachable")
    with pytest.raises(ConnectionError, match="the store is down"):
        run_pipeline(reference_run.site, output_directory, workers=1)
    faults.clear_fault("035.html")
    moved = output_directory.rename(tmp_path / "moved")
    run_pipeline(reference_run.site, moved)
    assert read_rows(moved) == reference_run.rows


def inject_enospc(write_index, patch):
    write_indexes, fsync = itertools.count(), os.fsync

    def fsync_or_fail(descriptor):
        if next(write_indexes) >= write_index:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    patch.setattr(os, "fsync", fsync_or_fail)


@pytest.mark.parametrize("stride", [17, pytest.param(3, marks=pytest.mark.slow)])
def test_run_resumes_after_enospc_at_any_write(reference_run, tmp_path, stride):
    for write_index in itertools.count(1, stride):
        output_directory = tmp_path / str(write_index)
        with pytest.MonkeyPatch.context() as patch:
            inject_enospc(write_index, patch)
            try:
                run_pipeline(reference_run.site, output_directory)
                break
            except OutputError as error:
                message = str(error)
        assert "No space left on device. Free disk space" in message
        with pytest.raises(InputError):
            gpulinks.load(output_directory)
        completion_records = get_file_fingerprints(output_directory / "work/done")
        run_pipeline(reference_run.site, output_directory)
        assert read_rows(output_directory) == reference_run.rows
        assert completion_records.items() <= get_file_fingerprints(output_directory).items()
        assert not list(output_directory.rglob("*.partial"))
    assert write_index > 50


def remove_stored_settings(directory):
    """Rewrite the JSON files in `directory` as a release with one key and one section fewer would have written them."""
    modified_paths = set()
    for path in directory.rglob("*.json"):
        document = json.loads(path.read_text())
        if "settings" in document:
            del document["settings"]["linking"]["one_to_one"], document["settings"]["tagging"]
            path.write_text(json.dumps(document))
            modified_paths.add(str(path.relative_to(directory)))
    return modified_paths


@pytest.mark.parametrize("has_model", [False, True])
def test_setting_missing_from_stored_run_equals_its_default(reference_run, output_directory, tmp_path, has_model):
    model = shutil.copytree(reference_run.output_directory / "model", tmp_path / "model") if has_model else None
    run_pipeline(reference_run.site, output_directory, model=model)
    expected_paths = {"run.json", "work/state.json", "work/fitted/model.json", "model/model.json"}
    assert remove_stored_settings(output_directory) == expected_paths
    if has_model:
        assert remove_stored_settings(model) == {"model.json"}
    fingerprints = get_file_fingerprints(output_directory)
    assert len(run_pipeline(reference_run.site, output_directory, model=model)) == 80
    assert get_file_fingerprints(output_directory) == fingerprints
    with pytest.raises(OutputError, match=r"linking\.one_to_one was false and is now true"):
        run_pipeline(reference_run.site, output_directory, ["linking.one_to_one=true"], model=model)


def test_incomplete_run_resumes_with_setting_missing_from_stored_run(reference_run, output_directory):
    shutil.copytree(reference_run.output_directory, output_directory)
    remove_stored_settings(output_directory)
    (output_directory / "work/done/000003.json").unlink()
    run_pipeline(reference_run.site, output_directory)
    assert read_rows(output_directory) == reference_run.rows


def test_checkpoint_files_keep_format_1_keys(reference_run):
    state = json.loads((reference_run.output_directory / "work/state.json").read_text())
    record = json.loads((reference_run.output_directory / "work/done/000000.json").read_text())
    assert list(state) == ["format_version", "settings", "inputs", "given"]
    assert list(record) == ["format_version", "tally", "consulted", "transient"]  # The last is from format 2.
    assert list(record["tally"]) == ["counts", "page_rows"]
