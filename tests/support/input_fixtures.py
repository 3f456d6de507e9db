"""Fixtures that the reader and planning tests share."""

from functools import partial

import pytest

from tests.support import inputs


@pytest.fixture
def site(tmp_path):
    """An empty input directory."""
    (tmp_path / "site").mkdir()
    return tmp_path / "site"


@pytest.fixture
def load_inputs(tmp_path):
    """`inputs.load_inputs` with the scan cache in `tmp_path / "work"`."""
    return partial(inputs.load_inputs, tmp_path / "work")
