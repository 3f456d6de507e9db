"""A failure at any write leaves the old output or the new one, whole, and repeating the command succeeds."""

import errno
import os
import random
import threading
from contextlib import contextmanager, suppress
from itertools import count

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from upath import UPath

import gpulinks
from gpulinks import output_directory as output_directory_module
from gpulinks import storage
from gpulinks.errors import InputError, OutputError
from gpulinks.model.serialization import SerializedModel, read_model, write_model
from gpulinks.pipeline import extract
from gpulinks.pipeline.checkpoint import CompletionRecord
from gpulinks.pipeline.runner import PipelineRunner
from gpulinks.results import build_indexes
from tests.support.runs import run_pipeline, write_page, write_site

WRITE_FUNCTIONS = [
    (os, "replace"),
    (os, "remove"),
    (os, "unlink"),
    (MemoryFileSystem, "cp_file"),
    (MemoryFileSystem, "rm_file"),
]


@pytest.fixture(params=["disk", "memory"])
def root(request, tmp_path):
    yield (path := UPath(tmp_path if request.param == "disk" else f"memory://{tmp_path.name}") / "root")
    storage.remove_tree(path)


@pytest.fixture
def site(tmp_path):
    return write_site(tmp_path / "site", 2)


@contextmanager
def call_before_each_write(callback):
    lock = threading.RLock()

    def wrap_function(function):
        def call_function(*arguments, **options):
            with lock:
                callback()
                return function(*arguments, **options)

        return call_function

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage, "_IO_THREAD_COUNT", 1)
        for owner, name in WRITE_FUNCTIONS:
            patch.setattr(owner, name, wrap_function(getattr(owner, name)))
        yield


@contextmanager
def fail_writes(first_index, failure_count):
    indexes = count()

    def raise_error():
        if first_index <= next(indexes) < first_index + failure_count:
            raise OSError(errno.EIO, "injected")

    with call_before_each_write(raise_error), suppress(OSError, OutputError):
        yield


def read_tree(directory):
    """The leases are omitted, because that of a killed process is stale."""
    names = (name for name in storage.list_files(directory) if "leases/" not in name)
    return {name: directory.fs.cat_file(f"{directory.path}/{name}") for name in names}


def write_tree(directory, files):
    storage.remove_tree(directory)
    for name, content in files.items():
        storage.make_directory((directory / name).parent)
        (directory / name).write_bytes(content)
    return directory


def record_states(directory, action):
    """Return the files that a kill before each write of `action` would leave."""
    states = []
    with call_before_each_write(lambda: states.append(read_tree(directory))):
        action()
    return states


def read_results(directory):
    """Return all that a user can read from the run in `directory`, or None if it is unfinished."""
    try:
        results = gpulinks.load(directory)
    except InputError:
        return None
    tables = [list(table.rows()) for table in (results.images, results.pages, results.skipped)]
    digests = {read_model(path).manifest.digest for path in (directory, directory / "model")}
    return tables, digests, read_tree(results.layout.index).keys(), results.layout.report.exists()


@pytest.mark.parametrize(
    ("scenario", "retry_count"),
    [
        ("run", 1),
        ("rerun", 1),
        pytest.param("overwrite", 2, marks=pytest.mark.slow),
    ],
)
def test_failure_at_each_write_of_a_run(site, root, scenario, retry_count):
    out, options, rng = root / "out", {}, random.Random(0)
    if scenario != "run":
        run_pipeline(site, out)
        write_page(site, 1, image_count=3)
        options = {"overwrite": True, "set": ["seed=1"]} if scenario == "overwrite" else {}
    old_files, old = read_tree(out), read_results(out)
    states = record_states(out, lambda: run_pipeline(site, out, **options))
    new = read_results(out)
    assert new not in (old, None)
    outcomes = [[old, new].index(read_results(write_tree(out, state))) for state in states]
    assert outcomes == sorted(outcomes)
    assert outcomes.count(0) > 20
    for index in rng.sample(range(len(states)), retry_count):
        run_pipeline(site, write_tree(out, states[index]), **options)
        assert read_results(out) == new
        assert not [name for name in read_tree(out) if ".partial" in name or "staging" in name]
        write_tree(out, old_files)
        with fail_writes(index, rng.choice([1, 1000])):
            run_pipeline(site, out, **options)
        assert read_results(out) in (old, new)


@pytest.mark.slow
def test_failure_at_each_write_of_the_indexes(site, root):
    expected = run_pipeline(site, root).search("camel the")
    old = read_results(root)
    states = record_states(root, lambda: build_indexes(gpulinks.load(root)))
    assert all(read_results(write_tree(root, state)) == old for state in states)
    for state in random.Random(0).sample(states, 3):
        assert run_pipeline(site, write_tree(root, state)).search("camel the") == expected


def test_failure_at_each_write_of_a_model(reference_run, root):
    manifest = read_model(reference_run.output_directory).manifest
    old, new = (SerializedModel.from_files(manifest, {"a": tag, tag.decode(): tag}) for tag in (b"old", b"new"))
    write_model(root, old)
    for state in record_states(root, lambda: write_model(root, new)):
        assert read_model(write_tree(root, state)).files in (old.files, new.files)
        write_model(root, new)
        assert read_model(root).files == new.files


@pytest.mark.parametrize("format", ["jsonl", "mmc4", "webdataset"])
def test_failure_at_each_write_of_an_export(site, root, format):
    results = run_pipeline(site, root / "out")
    directory, options = root / "out/export", {"min_score": 0, "shard_size": 3}

    def read_export(directory):
        return {name: content for name, content in read_tree(directory).items() if "/." not in f"/{name}"}

    gpulinks.export(
        results, format, min_score=min(1, sorted(results.images.read()["link_score"].to_pylist())[1]), shard_size=1
    )
    old = read_export(directory)
    states = record_states(directory, lambda: gpulinks.export(results, format, **options))
    new = read_export(directory)
    assert new != old
    for index, state in enumerate(states):
        files = read_export(write_tree(directory, state))
        assert files in (old, new) or (format == "webdataset" and "webdataset/sizes.json" not in files)
        gpulinks.export(results, format, **options)
        assert read_export(directory) == new
        write_tree(directory, old)
        with fail_writes(index, 1):
            gpulinks.export(results, format, **options)
        assert read_export(directory) in (old, new)


def test_interrupted_export_to_a_named_directory_is_repeatable(site, root):
    results, directory = run_pipeline(site, root / "out"), root / "shards"
    states = record_states(directory, lambda: gpulinks.export(results, "webdataset", directory, shard_size=2))
    expected = read_tree(directory)
    for state in states:
        gpulinks.export(results, "webdataset", write_tree(directory, state), shard_size=2)
        assert read_tree(directory) == expected


def test_rerun_without_usable_images_keeps_the_results(site, root):
    run_pipeline(site, root)
    old = read_results(root)
    for path in site.glob("*.jpg"):
        path.unlink()
    for overwrite in (False, True):
        with pytest.raises(InputError, match="no usable image"):
            run_pipeline(site, root, overwrite=overwrite)
        assert read_results(root) == old


@pytest.mark.parametrize("stride", [7, pytest.param(3, marks=pytest.mark.slow)])  # With 3, each file is damaged once.
@pytest.mark.parametrize("damage", ["remove", "truncate", "zero"])
def test_rerun_repairs_any_damaged_file(site, tmp_path, damage, stride):
    out = UPath(tmp_path / "out")
    run_pipeline(site, out)
    files, expected = read_tree(out), read_results(out)
    binary_files = {
        name: content for name, content in files.items() if name.endswith((".arrow", ".parquet", ".safetensors"))
    }
    for name in sorted(name for name, content in files.items() if content and "/." not in f"/{name}")[
        len(damage) % stride :: stride
    ]:
        write_tree(out, files)
        if damage == "remove":
            (out / name).unlink()
        else:
            (out / name).write_bytes(
                files[name][: len(files[name]) // 2] if damage == "truncate" else bytes(len(files[name]))
            )
        run_pipeline(site, out)
        repaired = read_tree(out)
        assert read_results(out) == expected, name
        assert repaired.keys() >= files.keys(), name
        assert [key for key, content in binary_files.items() if len(repaired[key]) != len(content)] == [], name
        assert any(repaired[name][len(files[name]) // 2 :]), name


def test_rerun_repairs_the_scan_cache(site, tmp_path):
    out, table = UPath(tmp_path / "out"), tmp_path / "site/list.csv"
    table.write_text("image,caption\n000-0.jpg,a camel\n001-0.jpg,a zebra\n")
    run_pipeline(table, out)
    expected = read_tree(out / "work/sources")
    assert expected
    for name, content in expected.items():
        (out / "work/sources" / name).write_bytes(content[:-1])
        run_pipeline(table, out)
        assert read_tree(out / "work/sources") == expected


def test_lease_is_renewed_after_an_error(tmp_path, monkeypatch):
    calls, renewed, write = count(), threading.Event(), output_directory_module.Lease.write

    def write_lease(lease, path):
        if (call_index := next(calls)) == 1:
            raise RuntimeError("the endpoint is unreachable")
        write(lease, path)
        if call_index == 2:
            renewed.set()

    monkeypatch.setattr(output_directory_module, "LEASE_SECONDS", 0.06)
    monkeypatch.setattr(output_directory_module.Lease, "write", write_lease)
    with output_directory_module.lock_output_directory(UPath(f"memory://{tmp_path.name}")):
        assert renewed.wait(60)


def test_run_that_lost_its_lease_does_not_commit(site, tmp_path, monkeypatch):
    out, build_manifest = UPath(f"memory://{tmp_path.name}/out"), PipelineRunner.build_manifest

    def lose_lease(runner):
        storage.remove_tree(out / "work/leases")  # As another run does with an expired lease.
        return build_manifest(runner)

    monkeypatch.setattr(PipelineRunner, "build_manifest", lose_lease)
    with pytest.raises(OutputError, match="another run took over"):
        run_pipeline(site, out)
    assert read_results(out) is None
    storage.remove_tree(out)


def test_images_of_a_shard_with_a_transient_skip_are_not_unused(site, tmp_path, monkeypatch):
    write_shard, calls = extract.write_shard, []

    def write_transient_shard(*arguments):
        calls.append(arguments[1])
        arguments[-1].has_transient_skips = len(calls) == 1
        return write_shard(*arguments)

    monkeypatch.setattr(extract, "write_shard", write_transient_shard)
    assert not len(run_pipeline(site, tmp_path / "out").skipped)
    assert CompletionRecord.read(
        gpulinks.load(tmp_path / "out").layout.get_completion_record_path(0)
    ).has_transient_skips
    assert not CompletionRecord.read(
        run_pipeline(site, tmp_path / "out").layout.get_completion_record_path(0)
    ).has_transient_skips
