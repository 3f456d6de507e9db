"""`Results.iterable_dataset`: order, splits and resumption."""

import json
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

import gpulinks
from gpulinks.results.items import ItemBuilder
from tests.support import runs

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root = tmp_path_factory.mktemp("iterable")
    with pytest.MonkeyPatch.context() as patch:
        runs.use_small_shards(patch.setattr)
        results = runs.run_pipeline(runs.write_site(root / "site", 23), root / "out")
    assert len(results.images.parts) > 2
    return results


def get_rows(items):
    return [item["row"] for item in items]


def load_rows(loader):
    return [row for batch in loader for row in batch["row"].tolist()]


def test_unshuffled_items_equal_those_of_the_map_style_dataset(results):
    dataset = results.iterable_dataset(size=16, shuffle_buffer=0)
    assert len(dataset) == len(results)
    for item, expected in zip(dataset, results.dataset(size=16), strict=True):
        assert torch.equal(item.pop("image"), expected.pop("image"))
        assert item == expected


@pytest.mark.parametrize(("world_size", "worker_count"), [(1, 0), (3, 2), (50, 0)])
def test_ranks_and_workers_get_every_row_once(results, world_size, worker_count):
    rows = []
    for rank in range(world_size):
        dataset = results.iterable_dataset(size=16, shuffle_buffer=8, rank=rank, world_size=world_size)
        dataset.set_epoch(1)
        rank_rows = load_rows(DataLoader(dataset, 4, num_workers=worker_count))
        assert len(rank_rows) == len(dataset)
        rows += rank_rows
    assert sorted(rows) == list(range(len(results)))


def test_drop_remainder_equalizes_the_ranks(results):
    datasets = [results.iterable_dataset(rank=rank, world_size=4, drop_remainder=True) for rank in range(4)]
    assert {len(get_rows(dataset)) for dataset in datasets} == {len(results) // 4}


def test_order_depends_on_seed_and_epoch_also_in_persistent_workers(results):
    dataset, orders = results.iterable_dataset(size=16), []
    loader = DataLoader(dataset, 4, num_workers=1, persistent_workers=True)
    for epoch in (0, 1, 0):
        dataset.set_epoch(epoch)
        orders.append(load_rows(loader))
    assert orders[0] == orders[2] == get_rows(dataset) != orders[1]
    assert orders[0] != get_rows(results.iterable_dataset(seed=1))


def test_files_are_read_in_storage_order_within_the_buffer_size(results, monkeypatch):
    names, read_file = [], ItemBuilder.read_file
    monkeypatch.setattr(ItemBuilder, "read_file", lambda self, row: names.append(row["image"]) or read_file(self, row))
    for item_count, _ in enumerate(results.iterable_dataset(shuffle_buffer=5)):
        assert len(names) <= item_count + 5
    for part in results.images.batches(["image"]):
        start = names.index(part["image"][0].as_py())
        assert names[start : start + len(part)] == part["image"].to_pylist()


def test_state_resumes_the_exact_order_repeatedly(results):
    dataset = results.iterable_dataset(shuffle_buffer=8)
    dataset.set_epoch(3)
    expected, rows = get_rows(dataset), []
    for item_count in (7, 13, None):
        rows += get_rows(islice(dataset, item_count))
        state, dataset = json.loads(json.dumps(dataset.state_dict())), results.iterable_dataset(shuffle_buffer=8)
        dataset.load_state_dict(state)
        dataset.set_epoch(3)
    assert rows == expected
    assert get_rows(dataset) == []
    assert get_rows(dataset) == expected
    with pytest.raises(gpulinks.SettingsError, match="the state has seed 0"):
        results.iterable_dataset(shuffle_buffer=8, seed=1).load_state_dict(state)


def test_state_of_workers_resumes_with_another_worker_count(results):
    dataset, rows = results.iterable_dataset(size=16), []
    for batch in islice(DataLoader(dataset, 4, num_workers=2), 3):
        if not rows:
            with pytest.raises(gpulinks.SettingsError, match="mark_consumed"):
                dataset.state_dict()
        dataset.mark_consumed(batch["row"])
        rows += batch["row"].tolist()
    resumed = results.iterable_dataset(size=16)
    resumed.load_state_dict(dataset.state_dict())
    loader = DataLoader(resumed, 4, num_workers=3)
    assert sorted(rows + load_rows(loader)) == sorted(load_rows(loader)) == list(range(len(results)))


@pytest.mark.parametrize("options", [{"rank": 0}, {"rank": 2, "world_size": 2}, {"seed": -1}, {"shuffle_buffer": None}])
def test_invalid_option_is_named(results, options):
    with pytest.raises(gpulinks.SettingsError, match=next(iter(options))):
        results.iterable_dataset(**options)
