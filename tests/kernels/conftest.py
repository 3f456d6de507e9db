import pytest
import torch


@pytest.fixture(autouse=True)
def nan_filled_allocations():
    """In deterministic mode torch fills new tensors with NaN, which exposes outputs that a kernel does not write."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    yield
    torch._C._set_deterministic_algorithms(False)
