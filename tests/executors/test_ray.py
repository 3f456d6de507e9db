"""Ray connects to external hosts by default, so it is started only under `scripts/loopback-only`."""

import subprocess
import sys
from collections import Counter
from importlib.util import find_spec

import pytest

from gpulinks.errors import MissingDependencyError
from tests.support.runs import ROOT, build_command, build_environment, read_rows, run_pipeline

LOOPBACK_ONLY = ROOT / "scripts" / "loopback-only"


@pytest.fixture(scope="module")
def run_isolated():
    if not find_spec("ray"):
        pytest.skip("Ray is not installed")
    probe = subprocess.run([LOOPBACK_ONLY, "true"], capture_output=True, text=True)
    if probe.returncode:
        pytest.skip(f"a network namespace can't be created: {probe.stderr.strip()}")

    def run_command(*arguments):
        wrapped = [LOOPBACK_ONLY, "timeout", "500", *arguments]
        return subprocess.run(wrapped, env=build_environment(), capture_output=True, text=True)

    return run_command


@pytest.mark.slow
def test_rows_equal_local_run_after_node_failure(run_isolated, reference_run, output_directory, faults):
    process = run_isolated(
        sys.executable, "-m", "tests.executors.two_nodes", reference_run.site, output_directory, faults.directory
    )
    assert process.returncode == 0, process.stderr
    assert read_rows(output_directory) == reference_run.rows
    # The pages that the killed node had loaded were loaded again.
    assert Counter(Counter(faults.list_loaded_pages()).values()) == {1: 34, 2: 6}


@pytest.mark.slow
def test_ray_reads_and_writes_object_store(run_isolated, reference_run, output_directory):
    process = run_isolated(sys.executable, "-m", "tests.executors.ray_on_s3", reference_run.site, output_directory)
    assert process.returncode == 0, process.stderr
    assert read_rows(output_directory) == [row | {"source": "s3://out/site"} for row in reference_run.rows]
    # The last shard is not in the fit sample, so this record comes from the worker of an actor.
    assert "loading the shard that starts at 030.html in s3://out/site" in process.stdout.splitlines()


def test_missing_ray_is_reported_before_any_work(reference_run, output_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "gpulinks.executors.ray", raising=False)
    with pytest.raises(MissingDependencyError, match="`ray` extra"):
        run_pipeline(reference_run.site, output_directory, ray=True)
    assert not output_directory.exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [(["--ray", "ray://127.0.0.1:10001"], "doesn't work over ray://"), (["--ray", "--device", "cuda:1"], "cuda:1")],
)
def test_unsupported_ray_options_are_rejected(run_isolated, reference_run, output_directory, options, message):
    process = run_isolated(*build_command(reference_run.site, "-o", output_directory, *options, "-q"))
    assert (process.returncode, output_directory.exists()) == (1, False)
    assert message in process.stderr


@pytest.mark.slow
def test_unreachable_cluster_address_gives_one_line_error(run_isolated, reference_run, output_directory):
    process = run_isolated(*build_command(reference_run.site, "-o", output_directory, "--ray", "127.0.0.1:6379", "-q"))
    (line,) = process.stderr.splitlines()
    assert (process.returncode, output_directory.exists()) == (1, False)
    assert "--ray 127.0.0.1:6379 can't be reached" in line
