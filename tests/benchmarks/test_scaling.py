import json

import pytest

from benchmarks import scaling
from tests.support.runs import ROOT


@pytest.mark.slow
def test_cases_record_positive_costs_beside_baseline(tmp_path):
    sizes = ["--images", "30", "--captioned", "30", "--shards", "1"]
    scaling.main(
        ["--only", "pages", "processes", *sizes, "--baseline", str(ROOT), "--save", str(tmp_path / "rows.json")]
    )
    results = json.loads((tmp_path / "rows.json").read_text())["cpu"]
    assert [row["contender"] for row in results["scaling: pages"]["rows"]] == ["gpulinks", "cf02b9c"]
    assert [row["figures"]["CPU us an image"] > 0 for row in results["scaling: processes"]["rows"]] == [True] * 3
