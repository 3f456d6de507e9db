"""Row-wise operations on SciPy CSR matrices with float32 values. Must not import torch."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array


def csr_from_rows(offsets: np.ndarray, columns: np.ndarray, values: np.ndarray, width: int) -> csr_array:
    """Build a [len(offsets) - 1, width] matrix from CSR components, without copying those of the right dtype."""
    # SciPy promotes both index arrays to the wider of their dtypes.
    offsets = offsets.astype(np.int32 if len(columns) < 2**31 else np.int64, copy=False)
    components = values.astype(np.float32, copy=False), columns.astype(np.int32, copy=False), offsets
    return csr_array(components, shape=(len(offsets) - 1, width))


def csr_from_entries(rows: np.ndarray, columns: np.ndarray, values: np.ndarray, shape: tuple[int, int]) -> csr_array:
    """Build a float32 (or complex64) matrix from COO entries. Duplicate entries are summed."""
    values = values.astype(np.complex64 if np.iscomplexobj(values) else np.float32)
    return csr_array((values, (rows.astype(np.int32), columns.astype(np.int32))), shape=shape)


def replace_values(matrix: csr_array, values: np.ndarray) -> csr_array:
    """Return a new matrix with the sparsity pattern of `matrix` and `values` [nnz]."""
    return csr_from_rows(matrix.indptr, matrix.indices.copy(), values, matrix.shape[1])


def resize_columns(matrix: csr_array, width: int) -> csr_array:
    """Return `matrix` truncated or zero-padded to `width` columns."""
    if width < matrix.shape[1]:
        return matrix[:, :width]
    return csr_from_rows(matrix.indptr, matrix.indices, matrix.data, width)


def get_row_indexes(matrix: csr_array) -> NDArray[np.int32]:
    """Return [nnz]: the row index of each stored value."""
    return np.repeat(np.arange(matrix.shape[0], dtype=np.int32), np.diff(matrix.indptr))


def scale_rows(matrix: csr_array, factors: np.ndarray) -> csr_array:
    """Multiply row i by `factors[i]`."""
    return replace_values(matrix, matrix.data * np.repeat(factors.astype(np.float32), np.diff(matrix.indptr)))


def normalize_rows(matrix: csr_array) -> csr_array:
    """Divide each row by its sum."""
    return scale_rows(matrix, 1 / np.maximum(matrix.sum(axis=1), 1e-20))


def build_membership_matrix(labels: np.ndarray, label_count: int, weights: np.ndarray | None = None) -> csr_array:
    """Return M [label_count, len(labels)] such that `M @ X` is the weighted sum of the rows of X for each label."""
    weights = np.ones(len(labels)) if weights is None else weights
    return csr_from_entries(labels, np.arange(len(labels)), weights, (label_count, len(labels)))


def compute_column_means(matrix: csr_array) -> NDArray[np.float32]:
    return (np.ones(matrix.shape[0]) @ matrix / matrix.shape[0]).astype(np.float32)


def gather_values(matrix: csr_array, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return `matrix[rows, columns]` as a dense vector."""
    # For empty index arrays, SciPy returns a sparse array.
    return matrix[rows, columns] if len(rows) else np.zeros(0, matrix.dtype)
