"""The wheel and an installation from git work outside the checkout, without any extra installed."""

import json
import os
import shutil
import subprocess
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.library import ROOT, run_python

pytestmark = pytest.mark.slow

OPTIONAL_MODULES = ["faiss", "ray", "spacy", "sklearn", "kornia", "torchvision", "torchcodec", "huggingface_hub"]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def iter_requirements(requirements, extras=frozenset()):
    """Yield (name, extras) for each of `requirements` whose marker applies with `extras`."""
    for requirement in map(Requirement, requirements or ()):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            yield requirement.name, frozenset(requirement.extras)


def link_dependencies(site_packages):
    """Symlink the dependencies of gpulinks from this environment into `site_packages`, to avoid downloading torch."""
    (installed,) = metadata.distributions(name="gpulinks", path=[str(site_packages)])
    pending, visited = set(iter_requirements(installed.requires)), set()
    while pending:
        visited.add(requirement := pending.pop())
        distribution = metadata.distribution(requirement[0])
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site_packages / name).exists():
                (site_packages / name).symlink_to(distribution.locate_file(name))
        pending |= set(iter_requirements(distribution.requires, requirement[1])) - visited


@pytest.fixture(scope="module", params=["wheel", "git"])
def bin_directory(request, tmp_path_factory):
    """The scripts directory of a new virtual environment with only gpulinks and its dependencies."""
    directory = tmp_path_factory.mktemp(request.param)
    if request.param == "wheel":
        run_python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", directory, ROOT)
        (source,) = directory.glob("gpulinks-*.whl")
    elif (ROOT / ".git").exists():
        source = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    venv.create(directory / "venv", symlinks=True)
    paths = sysconfig.get_paths("venv", {"base": directory / "venv", "platbase": directory / "venv"})
    run_python("-m", "pip", "--python", directory / "venv", "install", "--no-deps", source, env=ENVIRONMENT)
    link_dependencies(Path(paths["purelib"]))
    return Path(paths["scripts"])


@pytest.fixture
def run_command(bin_directory, tmp_path):
    shutil.copytree(ROOT / "examples/site", tmp_path / "site")

    def run_program(*arguments, program="gpulinks"):
        options = {"cwd": tmp_path, "env": ENVIRONMENT, "timeout": 600}
        return subprocess.run([bin_directory / program, *arguments], capture_output=True, text=True, **options)

    return run_program


def get_stdout(process):
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_checkout_and_extras_are_not_importable(run_command, bin_directory):
    code = (
        "from importlib.util import find_spec; from gpulinks import *; import gpulinks, gpulinks_kernels;"
        f"print(gpulinks.__file__, gpulinks_kernels.__file__, *filter(find_spec, {OPTIONAL_MODULES}), sep='\\n')"
    )
    lines = get_stdout(run_command("-c", code, program="python")).splitlines()
    assert [Path(path).is_relative_to(bin_directory.parent) for path in lines] == [True, True], lines


def test_run_search_export_and_doctor_work(run_command, tmp_path):
    get_stdout(run_command("run", "site", "-o", "out"))
    assert "<img" in (tmp_path / "out/report.html").read_text("utf-8")
    assert "tabby-cat.jpg" in get_stdout(run_command("search", "out", "cat"))
    assert get_stdout(run_command("search", "out", "--image", "site/images/tabby-cat.jpg"))
    rows = map(json.loads, get_stdout(run_command("export", "out", "--format", "jsonl", "-o", "-")).splitlines())
    assert "cat" in next(row["paragraph"] for row in rows if row["image"].endswith("tabby-cat.jpg"))
    assert "torch" in get_stdout(run_command("-m", "gpulinks", "doctor", program="python"))


def test_presets_are_installed(run_command, tmp_path):
    without_extras = ["--set", "text.tagger=lexicon", "--set", "vision.faces=off"]
    get_stdout(run_command("run", "site", "-o", "out", "--config", "paper", *without_extras))
    assert json.loads((tmp_path / "out/run.json").read_text())["settings"]["vision"]["exact"]


@pytest.mark.parametrize("setting", ["vision.faces=yunet", "vision.encoder=resnet18", "vision.decoder=device"])
def test_missing_extra_is_named(run_command, tmp_path, setting):
    process = run_command("run", "site", "-o", "out", "--set", setting)
    assert process.returncode == 1
    assert "`vision` extra" in process.stderr.splitlines()[-1]
    assert "Traceback" not in process.stderr
    assert not list(tmp_path.glob("out/**/*.parquet"))


def test_extras_and_type_markers_are_installed(bin_directory):
    (info,) = bin_directory.parent.glob("lib/*/site-packages/gpulinks-*.dist-info")
    assert {"cpu", "gpu", "ray", "sklearn", "vision"} <= set(
        metadata.Distribution.at(info).metadata.get_all("Provides-Extra")
    )
    assert all((info.parent / package / "py.typed").exists() for package in ("gpulinks", "gpulinks_kernels"))
