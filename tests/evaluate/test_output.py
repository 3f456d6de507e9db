import json

import pytest

from gpulinks.errors import OutputError
from gpulinks.evaluate.output import Plot, ScoreTable, write_results

TABLE = ScoreTable("Title", ["a", "b"], {"row": [0.5, None], "count": [3, 4]})
PLOTS = [Plot("Bars", "x", "y", ["a", "b"], {"row": [0.5, None]}), Plot("Lines", "x", "y", [0, 1], {"row": [0, 1]})]


def test_table_renders_as_markdown():
    assert TABLE.to_markdown().splitlines()[2:] == [
        "|       |     a |   b |",
        "| ----- | ----: | --: |",
        "| row   | 0.500 |   - |",
        "| count |     3 |   4 |",
    ]


def test_table_json_keys_match_format_1(tmp_path):
    write_results(tmp_path, "links", [TABLE], PLOTS, {})
    (table,) = json.loads((tmp_path / "links.json").read_text())["tables"]
    assert table == {"title": "Title", "columns": ["a", "b"], "rows": TABLE.rows, "corner": "", "digits": 3}


def test_previous_results_are_overwritten(tmp_path):
    for run_index in (1, 2):
        write_results(tmp_path, "links", [TABLE], PLOTS, {"run_index": run_index})
    assert json.loads((tmp_path / "links.json").read_text())["run_index"] == 2


@pytest.mark.parametrize("name", ["links.json", "links.png"])
def test_unrelated_file_with_same_name_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("user data")
    with pytest.raises(OutputError, match="not written by gpulinks"):
        write_results(tmp_path, "links", [TABLE], PLOTS, {})
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user data"]
