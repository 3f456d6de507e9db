from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array

from gpulinks_kernels.errors import TensorError
from gpulinks_kernels.walk import SparseMatrix, multiply_top_k, random_walk, sparse_walk

TRANSITION = torch.tensor([[0, 0.75, 0.25], [1, 0, 0], [0, 1, 0]])
hypothesis_settings = settings(derandomize=True, deadline=None, max_examples=40)


def to_sparse_matrix(matrix):
    sparse = csr_array(np.asarray(matrix, np.float32))
    return SparseMatrix(*map(torch.from_numpy, (sparse.indptr, sparse.indices, sparse.data)), sparse.shape[1])


def to_dense(rows):
    parts = rows.values.numpy(), rows.columns.numpy(), rows.offsets.numpy()
    return csr_array(parts, shape=(len(rows.offsets) - 1, rows.width)).toarray()


def make_sparse_integers(generator, *shape):
    return generator.integers(0, 4, shape) * (generator.random(shape) < 0.4)


@pytest.mark.parametrize("transition", [TRANSITION, TRANSITION.to_sparse()])
def test_two_steps_match_precomputed_values(transition):
    # Step 1: (0.5, 0, 0) + 0.5 * (0, 0.75, 0.25). Step 2: (0.5, 0, 0) + 0.5 * (0.375, 0.5, 0.125).
    actual = random_walk(torch.tensor([[1.0, 0, 0]]), transition, restart=0.5, steps=2)
    assert actual.tolist() == [[0.6875, 0.25, 0.0625]]


def test_walk_converges_to_linear_system_solution():
    scores = torch.tensor([[0.2, 0.5, 0.3], [0, 0, 1]])
    solution = 0.3 * scores @ torch.linalg.inv(torch.eye(3) - 0.7 * TRANSITION)
    torch.testing.assert_close(random_walk(scores, TRANSITION, 0.3, 60), solution)


@hypothesis_settings
@given(seed=st.integers(0, 999), row_count=st.integers(0, 9), term_count=st.integers(1, 20), steps=st.integers(0, 3))
def test_sparse_walk_matches_definition(seed, row_count, term_count, steps):
    generator = np.random.default_rng(seed)
    scores = make_sparse_integers(generator, row_count, term_count)
    transition = make_sparse_integers(generator, term_count, term_count) / term_count
    expected = random_walk(torch.tensor(scores).double(), torch.tensor(transition), 0.6, steps)
    np.testing.assert_allclose(
        to_dense(sparse_walk(to_sparse_matrix(scores), to_sparse_matrix(transition), 0.6, steps, term_count)),
        expected,
        1e-5,
    )


@hypothesis_settings
@given(seed=st.integers(0, 999), row_count=st.integers(0, 9), width=st.integers(1, 30), top_k=st.integers(1, 12))
def test_multiply_top_k_sorts_by_value_then_column(seed, row_count, width, top_k):
    generator = np.random.default_rng(seed)
    left, right, addend = (
        make_sparse_integers(generator, *shape) for shape in [(row_count, 7), (7, width), (row_count, width)]
    )
    actual = multiply_top_k(to_sparse_matrix(left), to_sparse_matrix(right), top_k, to_sparse_matrix(addend))
    for row, sums in enumerate(left @ right + addend):
        expected = [column for column in np.argsort(-sums, kind="stable")[:top_k] if sums[column]]
        entries = slice(*actual.offsets[row : row + 2])
        assert actual.columns[entries].tolist() == expected
        assert actual.values[entries].tolist() == sums[expected].tolist()


def test_term_outside_transition_matrix_keeps_restart_score():
    assert to_dense(
        sparse_walk(to_sparse_matrix([[0, 0, 0, 1]]), to_sparse_matrix(TRANSITION), 0.5, 2, 4)
    ).tolist() == [[0, 0, 0, 0.5]]


def test_invalid_input_raises_tensor_error():
    valid = to_sparse_matrix(TRANSITION)
    for call, message in [
        (lambda: random_walk(torch.ones(2, 4), TRANSITION, 0.5, 1), "expected scores"),
        (lambda: random_walk(torch.ones(2, 3), TRANSITION, 1.5, 1), "restart"),
        (lambda: random_walk(torch.full((2, 3), torch.nan), TRANSITION, 0.5, 1), "NaN"),
        (lambda: sparse_walk(to_sparse_matrix([[np.nan, 0, 1]]), valid, 0.5, 1, 3), "NaN"),
        (lambda: multiply_top_k(valid, replace(valid, width=1), 3), "width"),
        (lambda: multiply_top_k(valid, replace(valid, offsets=torch.tensor([0, 9, 2, 4])), 3), "offsets"),
        (lambda: multiply_top_k(valid, valid, 0), "top_k must be positive"),
    ]:
        with pytest.raises(TensorError, match=message):
            call()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_matches_cpu():
    scores = torch.rand(5, 3, generator=torch.Generator().manual_seed(0))
    actual = random_walk(scores.cuda(), TRANSITION.cuda(), 0.5, 2)
    torch.testing.assert_close(actual.cpu(), random_walk(scores, TRANSITION, 0.5, 2))
