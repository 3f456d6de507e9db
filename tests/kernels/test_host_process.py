"""The kernels in a process that forks, or that has no writable package or home directory."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpulinks_kernels import caching
from tests.support.backends import needs_triton

FORK_PROGRAM = """
import os, signal, threading, torch
from gpulinks_kernels.fork import create_lock
from gpulinks_kernels.kmeans import nearest_centroid

torch.set_num_threads(3)
points, lock = torch.randn(20_000, 32), create_lock()
compute = lambda: nearest_centroid(points * 2, points[:64])[0]
expected = compute()
holder = threading.Thread(target=lock.acquire)
holder.start()
holder.join()
if not (child := os.fork()):
    signal.alarm(60)
    with lock:
        os._exit(not (torch.equal(compute(), expected) and torch.get_num_threads() == 3))
assert os.waitpid(child, 0)[1] == 0
assert lock.locked() and torch.equal(compute(), expected)
"""


def test_forked_child_computes_after_parent():
    subprocess.run([sys.executable, "-c", FORK_PROGRAM], check=True)


@needs_triton
def test_caches_fall_back_to_private_temporary_directory(tmp_path):
    (tmp_path / "__pycache__").touch()  # A file blocks the directory for root too.
    (tmp_path / "program.py").write_text("""
import triton
from gpulinks_kernels import caching, launch
assert caching.jit_cached(lambda value: value + 1)(1) == 2
print(triton.knobs.cache.dir)
""")
    environment = {"HOME": os.devnull, "TMPDIR": str(tmp_path), "PYTHONPATH": str(Path(caching.__file__).parents[1])}
    output = subprocess.check_output([sys.executable, "program.py"], cwd=tmp_path, env=environment, text=True)
    directory = Path(output.strip())
    assert (directory.parent, directory.stat().st_mode & 0o777) == (tmp_path, 0o700)
    assert any(directory.rglob("*.nbi"))


@pytest.mark.parametrize("is_link", [False, True])
def test_fallback_directory_that_others_can_control_is_not_used(tmp_path, monkeypatch, is_link):
    monkeypatch.setattr(caching.tempfile, "tempdir", str(tmp_path))
    shared = tmp_path / f"gpulinks-cache-{os.getuid()}"
    if is_link:
        shared.symlink_to(tmp_path)
    else:
        shared.mkdir()
        shared.chmod(0o777)
    directory = Path(caching.get_fallback_directory.__wrapped__())
    assert directory != shared
    assert directory.stat().st_mode & 0o777 == 0o700


def test_sparse_graphs_neither_warn_nor_touch_warning_filters():
    program = """
import torch, warnings
from gpulinks_kernels.affinity.sparse import SparseGraph, neighbour_graph
warnings.simplefilter("error")
del warnings.catch_warnings
assert SparseGraph.from_tensor(neighbour_graph(torch.tensor([[1], [0]]), torch.ones(2, 1))).point_count == 2
"""
    subprocess.run([sys.executable, "-c", program], check=True)
