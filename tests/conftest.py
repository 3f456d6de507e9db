"""Settings and fixtures that all tests share."""

import pytest
from hypothesis import settings

from tests.support import runs
from tests.support.faults import FaultInjector

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


@pytest.fixture
def small_shards(monkeypatch):
    runs.use_small_shards(monkeypatch.setattr)


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def faults(tmp_path, monkeypatch):
    injector = FaultInjector(tmp_path / "faults")
    injector.write_hook()
    monkeypatch.syspath_prepend(injector.directory)
    return injector


@pytest.fixture(scope="session")
def reference_run(tmp_path_factory):
    """A site of 40 pages and the results of a run on it without faults, in small shards. Tests modify neither."""
    directory = tmp_path_factory.mktemp("reference")
    site = runs.write_site(directory / "site")
    with pytest.MonkeyPatch.context() as patch:
        runs.use_small_shards(patch.setattr)
        runs.run_pipeline(site, directory / "out")
    return runs.ReferenceRun(site, directory / "out", runs.read_rows(directory / "out"))
