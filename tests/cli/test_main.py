import subprocess
import sys

import pytest

from gpulinks.cli.main import main
from tests.support.runs import write_site

COMMANDS = ("run", "fit", "search", "evaluate", "export", "crawl", "doctor")


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"], ["run"], ["--version"]])
def test_help_and_usage_errors_skip_expensive_imports(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "gpulinks", *arguments]
    imported = {
        line.split()[-1] for line in subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    }
    assert {f"gpulinks.cli.{name}" for name in ("main", "options")} <= imported
    assert not imported & {"torch", "numpy", "pyarrow", "pydantic", "fsspec", "PIL", "tqdm"}


def test_help_lists_every_command(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--help"])
    assert set(COMMANDS) <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    "command", [*(name for name in COMMANDS if name != "evaluate"), "evaluate links", "evaluate tags"]
)
def test_every_command_has_verbose_option(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    assert "-v, --verbose" in capsys.readouterr().out


def test_debug_level_adds_traceback_to_error(tmp_path, capsys):
    assert main(["search", str(tmp_path), "cat", "-vv"]) == 1
    stderr = capsys.readouterr().err
    assert "Traceback" in stderr
    assert stderr.splitlines()[-1].startswith("gpulinks: error: ")


@pytest.mark.parametrize("arguments", [[], ["walk"], ["run", "site"], ["run", "site", "-o", "out", "--workers", "x"]])
def test_usage_error_is_one_line(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize("command", ["run", "fit"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["no\x1b[2Jwhere"], r"no\x1b[2Jwhere"),
        (["."], "gpulinks: error: "),
        ([".", "--set", "vision.visterm=3"], "did you mean vision.visterms?"),
        ([".", "--config", "papr"], "neither a file nor a preset (clip, paper)"),
        ([".", "--device", "gpu"], "unknown device gpu"),
    ],
)
def test_failure_prints_one_line_and_creates_no_files(command, options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main([command, *options, "-o", "out", "-q"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_run_prints_summary(tmp_path, capsys):
    site = write_site(tmp_path / "site", 2)
    (site / "001-1.jpg").unlink()
    assert main(["fit", str(site), "-o", str(tmp_path / "model"), "--workers", "0"]) == 0
    arguments = ["run", str(site), "-o", str(tmp_path / "out"), "--model", str(tmp_path / "model"), "--device", "cpu"]
    assert main(arguments) == 0
    stdout = capsys.readouterr().out
    for text in ("2, with 6 paragraphs", "3, 3 with a paragraph", "1 skipped (1 missing)", "limited by"):
        assert stdout.count(text) == 2
    assert main(arguments) == 0
    assert capsys.readouterr().out.startswith("Nothing to do")


def test_doctor_reports_components_and_reasons(capsys):
    assert main(["doctor", "--device", "cpu"]) == 0
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert lines["numba"].endswith("used for the fused kernels")
    assert "not used on cpu" in lines["triton"]
    assert "not used: text.tagger is lexicon" in lines["spacy"]
    assert main(["doctor", "--set", "vision.faces=nowhere"]) == 1
    assert "vision.faces" in capsys.readouterr().err


def test_arrow_does_not_import_pandas_but_other_code_can():
    pytest.importorskip("pandas")
    script = """import importlib.util, sys, pyarrow
from gpulinks.process import disable_arrow_pandas_support
disable_arrow_pandas_support()
pyarrow.table({"text": ["a"]})["text"].to_numpy()
assert "pandas" not in sys.modules and importlib.util.find_spec("pandas")
import pandas"""
    subprocess.run([sys.executable, "-c", script], check=True)
