from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from upath import UPath

from gpulinks.report import link_sample
from gpulinks.results.tables import Table
from gpulinks.schemas import IMAGES
from gpulinks.settings import Settings


@pytest.mark.parametrize("merge_row_count", [100, 50_000])
@pytest.mark.parametrize("page_pattern", ["https://site{}.test/{}", "site{}/a/{}.html"])
def test_sample_has_every_site_every_band_and_the_least_certain_links(
    tmp_path, monkeypatch, page_pattern, merge_row_count
):
    monkeypatch.setattr(link_sample, "_MERGE_ROW_COUNT", merge_row_count)
    random = np.random.default_rng(0)
    sites, scores = np.zeros(5000, int), random.uniform(0.9, 1, 5000).astype(np.float32)
    sites[random.permutation(5000)[:60]] = np.arange(1, 61)
    rare_rows = random.permutation(5000)[:8]
    scores[rare_rows] = [0, 0.1, 0.11, 0.12, 0.4, 0.6, 0.75, 0.85]
    table = pa.table(
        {
            "source": ["input"] * 5000,
            "page": [page_pattern.format(site, row) for row, site in enumerate(sites)],
            "paragraph_index": pa.array(np.zeros(5000, np.int32), mask=scores == 0),
            "link_score": scores,
        }
    )
    for index in range(10):
        pq.write_table(table.slice(500 * index, 500), tmp_path / f"{index}.parquet")
    results = SimpleNamespace(images=Table(UPath(tmp_path), IMAGES), manifest=SimpleNamespace(settings=Settings()))

    sample = link_sample.sample_links(results, 100)

    required_rows = sample.row_indexes[: sample.required_count]
    assert len(set(sample.row_indexes)) == 100
    assert set(sites[required_rows]) == set(range(61))
    assert set(rare_rows) <= set(required_rows)
    assert [band.kept_count for band in sample.bands] == [4992, 4993, 4994, 4995, 4996, 4999]
