"""Adapters that run the sparse product and random walk kernels on SciPy CSR matrices with float32 values."""

import numpy as np
import torch
from scipy.sparse import csr_array

from gpulinks.tagging.sparse import csr_from_rows
from gpulinks_kernels import walk


def multiply_top_k(left: csr_array, right: csr_array, top_k: int) -> csr_array:
    """Return the `top_k` largest entries of each row of `left @ right`, in descending order."""
    return _to_scipy(walk.multiply_top_k(_from_scipy(left), _from_scipy(right), top_k))


def select_top_k(matrix: csr_array, top_k: int) -> csr_array:
    """Return the `top_k` largest entries of each row of `matrix`, in descending order."""
    row_count = matrix.shape[0]
    identity = csr_from_rows(np.arange(row_count + 1), np.arange(row_count), np.ones(row_count), row_count)
    return multiply_top_k(identity, matrix, top_k)


def run_random_walk(scores: csr_array, transition: csr_array, restart: float, step_count: int, top_k: int) -> csr_array:
    """Propagate `scores` [N, W] over `transition` [T, T] with restarts, keeping `top_k` entries per row."""
    return _to_scipy(walk.sparse_walk(_from_scipy(scores), _from_scipy(transition), restart, step_count, top_k))


def _from_scipy(matrix: csr_array) -> walk.SparseMatrix:
    offsets, columns, values = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    return walk.SparseMatrix(offsets, columns, values, matrix.shape[1])


def _to_scipy(matrix: walk.SparseMatrix) -> csr_array:
    return csr_from_rows(matrix.offsets.numpy(), matrix.columns.numpy(), matrix.values.numpy(), matrix.width)
