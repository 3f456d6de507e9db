"""The `Exporter` protocol and its registry."""

import io

import pytest

import gpulinks
from gpulinks.cli.main import main
from gpulinks.exports.registry import EXPORTERS, load_exporter
from tests.support.library import run_python

TOY_EXPORTER_SOURCE = """
from upath import UPath

from gpulinks.exports.base import Exporter
from gpulinks.storage import write_bytes


class ImageListExporter(Exporter):
    name = "image-list"
    default_destination = "images.txt"

    def write_rows(self, selection, destination):
        lines = [f"{row['image']}\\n".encode() for row in selection.iter_rows()]
        if isinstance(destination, UPath):
            write_bytes(destination, b"".join(lines))
        else:
            destination.writelines(lines)
        selection.summary.images += len(lines)
        return selection.summary
"""


@pytest.fixture
def toy_format(tmp_path, monkeypatch):
    """Add a format with one module and one registry entry."""
    (tmp_path / "toy_exporter.py").write_text(TOY_EXPORTER_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(EXPORTERS, "image-list", "toy_exporter:ImageListExporter")
    return "image-list"


def test_registered_exporter_writes_selected_rows_to_default_destination_or_stream(results, rows, toy_format):
    min_score = sorted(row["link_score"] or 0 for row in rows)[-3]
    expected = [row["image"] for row in rows if (row["link_score"] or 0) >= min_score]
    summary, stream = gpulinks.export(results, toy_format, min_score=min_score), io.BytesIO()
    assert summary.path == results.output_directory / "export/images.txt"
    assert summary.path.read_text().splitlines() == expected
    assert (summary.images, summary.left_out) == (len(expected), {"below-min-score": len(rows) - len(expected)})
    assert gpulinks.export(results, toy_format, stream, min_score=min_score).path is None
    assert stream.getvalue() == summary.path.read_bytes()


def test_registered_exporter_is_a_choice_of_the_command(results, rows, toy_format, capsys):
    assert not main(["export", str(results.output_directory), "--format", toy_format, "-o", "-"])
    assert capsys.readouterr().out.splitlines() == [row["image"] for row in rows]


def test_registered_exporter_gets_destination_and_option_checks(results, toy_format, tmp_path):
    (tmp_path / "existing.txt").write_text("mine")
    with pytest.raises(gpulinks.OutputError, match="exists: choose a new file"):
        gpulinks.export(results, toy_format, tmp_path / "existing.txt")
    with pytest.raises(gpulinks.OutputError, match="is managed by the run"):
        gpulinks.export(results, toy_format, results.output_directory / "images/list.txt")
    with pytest.raises(gpulinks.SettingsError, match="requires format mmc4, got image-list"):
        gpulinks.export(results, toy_format, images=tmp_path / "images")


@pytest.mark.parametrize("format", ["csv", None, ["jsonl"]])
def test_unknown_format_error_lists_registered_formats(toy_format, format):
    with pytest.raises(gpulinks.SettingsError, match=f"one of mmc4, jsonl, .*{toy_format}, got"):
        load_exporter(format)


@pytest.mark.parametrize("format", EXPORTERS)
def test_exporter_name_matches_registry_key(format):
    assert load_exporter(format).name == format


def test_default_destinations_are_unique():
    assert len({load_exporter(format).default_destination for format in EXPORTERS}) == len(EXPORTERS)


def test_building_the_parser_imports_no_exporter():
    code = """import sys
from gpulinks.cli.main import build_parser
build_parser()
print([name for name in sys.modules if name.startswith(("gpulinks.exports.", "gpulinks.results"))])"""
    assert run_python("-c", code).stdout == "['gpulinks.exports.registry']\n"


def test_export_imports_no_torch(results, tmp_path):
    code = """import sys, gpulinks
from gpulinks.exports.registry import EXPORTERS
for format in EXPORTERS:
    gpulinks.export(sys.argv[1], format, f"{sys.argv[2]}/{format}")
print({"torch", "numba"} & {*sys.modules})"""
    assert run_python("-c", code, results.output_directory, tmp_path).stdout == "set()\n"
