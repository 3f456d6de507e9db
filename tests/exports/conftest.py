import pytest

import gpulinks
from tests.support.library import write_site


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return write_site(tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="module")
def results(site, tmp_path_factory):
    return gpulinks.run(site, tmp_path_factory.mktemp("out"), workers=0, progress=False)


@pytest.fixture
def rows(results):
    return list(results.images.rows())
