"""The command as a subprocess: SIGKILL, SIGINT, a concurrent run, and a full file system."""

import os
import shlex
import signal
import subprocess

import psutil
import pytest

import gpulinks
from gpulinks.errors import InputError, OutputError
from tests.support.runs import build_command, build_environment, read_rows, run_pipeline, start_command, wait_until

pytestmark = pytest.mark.slow

# Log messages. A device server runs only until the third.
KILL_PATTERNS = ["fit started", "extract: shard 2", "cluster started", "tag: shard", "index finished"]
# Also makes a small resumed run use its workers and server.
KILL_HOOK = """
import logging, os, gpulinks.pipeline.api, gpulinks.pipeline.preload
gpulinks.pipeline.api.MAX_MAIN_PROCESS_IMAGES = gpulinks.pipeline.preload.MAX_MAIN_PROCESS_IMAGES = 0
handler = logging.Handler()
handler.emit = lambda record: record.getMessage().startswith({pattern!r}) and os.kill(os.getpid(), 9)
logging.getLogger("gpulinks").addHandler(handler)
"""


@pytest.fixture
def blocked_run(reference_run, output_directory, faults):
    """A run that has completed all shards but one, and blocks in that one."""
    faults.set_fault("035.html", "block")
    with start_command(reference_run.site, "-o", output_directory, "--workers", 2) as process:
        try:
            wait_until(
                lambda: (
                    len(list(output_directory.glob("work/done/*.json"))) == 4
                    and "035.html" in faults.list_loaded_pages()
                ),
                process,
            )
            yield process
        finally:
            process.kill()
            (faults.directory / "load 035.html").unlink(missing_ok=True)


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_repeated_command_resumes_from_completed_shards(
    blocked_run, reference_run, output_directory, faults, signal_number
):
    workers = psutil.Process(blocked_run.pid).children(recursive=True)
    os.killpg(blocked_run.pid, signal_number)
    status = blocked_run.wait()
    faults.clear_fault("035.html")
    wait_until(lambda: all(map(has_exited, workers)))
    if signal_number == signal.SIGINT:
        errors = blocked_run.stderr.read()
        assert status == 130
        assert errors.endswith("gpulinks: interrupted; repeat the command to resume\n")
        assert "Traceback" not in errors
    assert not (output_directory / "images").exists()
    with pytest.raises(InputError, match="unfinished"):
        gpulinks.load(output_directory)
    faults.clear_log()
    run_pipeline(reference_run.site, output_directory, workers=3)
    assert faults.list_loaded_pages() == [f"{n:03d}.html" for n in range(30, 40)]
    assert read_rows(output_directory) == reference_run.rows


@pytest.mark.parametrize("use_server", [False, True])
def test_run_killed_in_each_stage_in_turn_ends_with_same_rows(reference_run, output_directory, use_server):
    options = ["-o", output_directory, "--workers", 2, f"--set=run.device_server={use_server}", "-q"]
    executable, flag, program, *arguments = build_command(reference_run.site, *options)
    for pattern in KILL_PATTERNS[: 3 if use_server else None]:
        command = [executable, flag, KILL_HOOK.format(pattern=pattern) + program, *arguments, "-vv"]
        # Every child inherits standard error, so this returns only when all of them have exited.
        process = subprocess.run(command, env=build_environment(), capture_output=True, timeout=600)
        assert process.returncode == -signal.SIGKILL, (pattern, process.stderr)
    run_pipeline(reference_run.site, output_directory)
    assert read_rows(output_directory) == reference_run.rows


def test_concurrent_run_is_rejected(blocked_run, reference_run, output_directory, faults):
    for overwrite in (False, True):
        with pytest.raises(OutputError, match="another run is writing"):
            run_pipeline(reference_run.site, output_directory, overwrite=overwrite)
    faults.clear_fault("035.html")
    assert blocked_run.wait() == 0
    assert read_rows(output_directory) == reference_run.rows


def test_run_resumes_after_tmpfs_is_full(reference_run, tmp_path):
    unshare = ["unshare", "--user", "--map-root-user", "--mount", "bash", "-c"]
    disk, errors, copy = tmp_path / "disk", tmp_path / "errors", tmp_path / "copy"
    disk.mkdir()
    mount = f"mount -t tmpfs -o size={{}} tmpfs {disk}"
    if subprocess.run(shlex.join([*unshare, mount.format("1m")]), shell=True, capture_output=True).returncode:
        pytest.skip("a small tmpfs can't be mounted in a private namespace here")
    model_bytes = sum(path.stat().st_size + 4096 for path in (reference_run.output_directory / "work/fitted").iterdir())
    command_line = shlex.join(build_command(reference_run.site, "-o", disk / "out", "--workers", 1))
    script = f"""{mount.format(model_bytes + 100_000)}
        {command_line} 2> {errors}; echo "status $?" >> {errors}
        mount -o remount,size=100m {disk} && {command_line} && cp -r {disk}/out {copy}"""
    subprocess.run([*unshare, script], env=build_environment(), check=True, capture_output=True)
    assert errors.read_text().endswith("No space left on device. Free disk space and repeat the command\nstatus 1\n")
    assert "Traceback" not in errors.read_text()
    assert read_rows(copy) == reference_run.rows
