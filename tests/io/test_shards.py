import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpulinks.io.shards import Shard, ShardJob, Unit, UnitType, create_jobs

pytestmark = pytest.mark.usefixtures("small_shards")


def make_shards(unit_count):
    return Shard([Unit("/site", UnitType.IMAGE, f"{n}.jpg", "") for n in range(unit_count)], "/work").split_units(40)


@given(st.integers(0, 500), st.integers(1, 300))
def test_shard_ids_preserve_input_order(unit_count, fit_image_count):
    jobs = sorted(create_jobs(make_shards(unit_count), 7, fit_image_count), key=lambda job: job.shard_id)
    assert [job.shard_id for job in jobs] == list(range(7, 7 + len(jobs)))
    assert [unit.name for job in jobs for unit in job.shard.units] == [f"{n}.jpg" for n in range(unit_count)]
    assert [ShardJob.from_line(job.to_line()) for job in jobs] == jobs


def test_sampling_order_covers_the_input_with_small_shards():
    sample = create_jobs(make_shards(40_000), 0, 400)[:20]
    assert {job.shard.image_count for job in sample} == {20}
    assert {int(job.shard.units[0].name[:-4]) // 4000 for job in sample} == set(range(10))


def test_labeled_shards_are_sampled_first():
    first, *_ = create_jobs(make_shards(4000), 0, 20, {"3033.jpg"})
    assert "3033.jpg" in {unit.name for unit in first.shard.units}


def test_only_shards_needed_for_the_sample_are_split():
    shards = Shard([Unit("/site", UnitType.IMAGE, f"{n}.jpg", "") for n in range(800)], "/work").split_units(80)
    assert [job.shard.image_count for job in create_jobs(shards, 0, 400)] == [20] * 20 + [40] * 10
