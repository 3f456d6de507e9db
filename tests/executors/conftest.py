import pytest


@pytest.fixture(autouse=True)
def _always_use_small_shards(small_shards):
    pass
