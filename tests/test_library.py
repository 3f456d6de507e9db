"""The public API, used from a script. `test_docs` covers notebooks."""

import ast
import inspect
import pkgutil
from importlib import import_module
from pathlib import Path

import pytest
import torch

import gpulinks
from tests.support.library import ROOT, run_python, write_site

PUBLIC_NAMES = [*gpulinks.__all__, "KMeans", "AffinityPropagation"]


def test_stub_declares_exactly_the_public_names():
    tree = ast.parse(Path(gpulinks.__file__).with_suffix(".pyi").read_text())
    imports = [(node.module, alias) for node in tree.body if isinstance(node, ast.ImportFrom) for alias in node.names]
    # Type checkers treat only `name as name` in a stub as a re-export.
    assert sorted(alias.asname for _, alias in imports) == sorted(PUBLIC_NAMES)
    for module, alias in imports:
        assert getattr(gpulinks, alias.asname) is getattr(import_module(f"gpulinks.{module}"), alias.name)


def test_no_submodule_shadows_public_name():
    assert not {module.name for module in pkgutil.iter_modules(gpulinks.__path__)} & set(PUBLIC_NAMES)


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_public_name_is_documented_and_typed(name):
    value = getattr(gpulinks, name)
    assert value.__doc__
    if inspect.isfunction(value):
        assert {*inspect.signature(value).parameters, "return"} == set(value.__annotations__)


def test_unknown_name_raises_attribute_error():
    assert not hasattr(gpulinks, "link")
    assert set(gpulinks.__all__) <= set(dir(gpulinks))


def test_import_and_read_page_skip_expensive_imports():
    code = "import sys, gpulinks; gpulinks.read_page(b''); print({'torch', 'numba', 'sklearn'} & set(sys.modules))"
    assert run_python("-c", code).stdout == "set()\n"


GLOBAL_STATE_SCRIPT = """
import logging, multiprocessing, os, random, signal, sys, threading
import numpy, torch

def get_state():
    return {
        "seeds": (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "threads": (torch.get_num_threads(), torch.get_num_interop_threads()),
        "logging": (logging.root.level, list(logging.root.handlers)),
        "cuda": torch.cuda.is_initialized(),
        "torch": (torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_float32_matmul_precision()),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "interrupt": signal.getsignal(signal.SIGINT),
        "environment": dict(os.environ),
    }

torch.set_num_threads(3)
before = get_state()
import gpulinks
from gpulinks import *
assert get_state() == before, [key for key, value in get_state().items() if value != before[key]]
for output_directory in sys.argv[2:]:
    assert len(gpulinks.run(sys.argv[1], output_directory, workers=2, progress=False, device="cpu")) == 8
    assert get_state() == before, [key for key, value in get_state().items() if value != before[key]]
"""


def test_star_import_is_silent_and_preserves_global_state():
    process = run_python("-c", GLOBAL_STATE_SCRIPT)
    assert process.stdout + process.stderr == ""


@pytest.mark.slow
def test_script_without_main_guard_runs_once_and_preserves_global_state(tmp_path):
    (tmp_path / "script.py").write_text(f"print('started')\n{GLOBAL_STATE_SCRIPT}")
    process = run_python(tmp_path / "script.py", write_site(tmp_path / "site"), tmp_path / "out")
    assert process.stdout + process.stderr == "started\n"


def test_annotate_matches_run_links(tmp_path):
    site = write_site(tmp_path / "site")
    results = gpulinks.run(site, tmp_path / "out", workers=0, progress=False)
    expected = [row for row in results.images.rows() if row["page"] == "two.html"]
    actual = gpulinks.Model.load(tmp_path / "out/model").annotate([site / "two.html"])
    assert [row["paragraph_index"] for row in actual] == [row["paragraph_index"] for row in expected] == [0, 1]
    assert [row["link_score"] for row in actual] == pytest.approx([row["link_score"] for row in expected], abs=1e-5)


@pytest.mark.slow
def test_training_example_reduces_loss(tmp_path):
    gpulinks.run(ROOT / "examples/site", tmp_path / "out", workers=0, progress=False)
    stdout = run_python(ROOT / "examples/train.py", tmp_path / "out", "--save", tmp_path / "towers.pt").stdout
    losses = [float(line.split()[-1]) for line in stdout.splitlines()]
    assert len(losses) == 20
    assert losses[-1] < losses[0] / 4
    assert "text.weight" in torch.load(tmp_path / "towers.pt")


def test_device_decoder_matches_pillow_links(tmp_path):
    site = write_site(tmp_path / "site")
    # Corrupt only the Huffman table. The header and end marker stay valid, so a worker does not detect it.
    damaged = bytearray((site / "img/glacier.jpg").read_bytes())
    huffman_offset = damaged.index(b"\xff\xc4")
    damaged[huffman_offset + 5 : huffman_offset + 21] = b"\xff" * 16
    (site / "img/glacier.jpg").write_bytes(damaged)
    by_pillow, on_device = (
        gpulinks.run(site, tmp_path / decoder, set={"vision.decoder": decoder}, workers=0, progress=False)
        for decoder in ("pillow", "device")
    )
    columns = ["image", "sha256", "width", "height", "paragraph"]
    assert on_device.images.read(columns) == by_pillow.images.read(columns)
    assert list(on_device.skipped.rows(["image", "reason"])) == [{"image": "img/glacier.jpg", "reason": "undecodable"}]
