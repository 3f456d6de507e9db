"""Test parameters for each backend and its device. Without a GPU, Triton runs in its interpreter."""

from importlib.util import find_spec

import pytest
import torch

from gpulinks_kernels.ragged import SparseRows, compute_offsets

HAS_CUDA = torch.cuda.is_available()
TRITON_DEVICE = "cuda" if HAS_CUDA else "cpu"
needs_cuda = pytest.mark.skipif(not HAS_CUDA, reason="needs a GPU")
needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")

_COMPILED_BACKENDS = [("numba", "cpu"), pytest.param("triton", TRITON_DEVICE, marks=needs_triton)]
_TORCH_BACKENDS = [("torch", "cpu"), pytest.param("torch", "cuda", marks=needs_cuda)]
fast_backends = pytest.mark.parametrize(("backend", "device"), _COMPILED_BACKENDS)
all_backends = pytest.mark.parametrize(("backend", "device"), _TORCH_BACKENDS + _COMPILED_BACKENDS)


def make_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def to_sparse_rows(matrix):
    rows, columns = matrix.nonzero(as_tuple=True)
    return SparseRows(compute_offsets(rows.bincount(minlength=len(matrix))), columns, matrix[rows, columns])


def call_with_threads(thread_count, function):
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        return function()
    finally:
        torch.set_num_threads(previous_count)
