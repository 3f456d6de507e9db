import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulinks_kernels.errors import TensorError
from gpulinks_kernels.neighbours import approximate, definition, exact, find_approximate_neighbors, nearest_neighbours
from tests.support.backends import TRITON_DEVICE, make_generator, needs_cuda, needs_triton


@settings(derandomize=True, deadline=None, max_examples=30)
@given(point_count=st.integers(0, 300), k=st.integers(0, 40), width=st.integers(1, 9))
def test_result_matches_full_sort(point_count, k, width):
    points = torch.randn(width, point_count, generator=torch.Generator().manual_seed(point_count)).T
    products = points.numpy() @ points.numpy().T
    np.fill_diagonal(products, -np.inf)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(exact._BLOCK_ELEMENTS, "cpu", 1)
        actual = nearest_neighbours(points, k)
    expected = -np.sort(-products, axis=1)[:, : max(min(k, point_count - 1), 0)]
    np.testing.assert_allclose(actual.similarities, expected, atol=1e-5)
    np.testing.assert_allclose(np.take_along_axis(products, actual.indexes.numpy(), 1), expected, atol=1e-5)


def test_explicit_query_can_match_identical_point():
    points = torch.tensor([[1.0, 0], [0, 1], [0.6, 0.8]])
    assert nearest_neighbours(points, 5, points[1:2]).indexes.tolist() == [[1, 2, 0]]


@pytest.mark.parametrize(
    ("points", "k", "queries", "message"),
    [
        (torch.zeros(3), 1, None, "expected points"),
        (torch.zeros(3, 2), 1, torch.zeros(1, 3), "expected points"),
        (torch.zeros(3, 2), -1, None, "negative"),
        (torch.full((3, 2), torch.nan), 1, None, "NaN"),
    ],
)
def test_invalid_input_raises_tensor_error(points, k, queries, message):
    with pytest.raises(TensorError, match=message):
        nearest_neighbours(points, k, queries)
    with pytest.raises(TensorError, match=message):
        find_approximate_neighbors(torch.cat([points] * 2000), k, queries)


def compute_recall(actual, expected):
    return float((actual.indexes[:, :, None] == expected.indexes[:, None]).any(1).float().mean())


@needs_triton
@pytest.mark.parametrize(
    ("query_count", "point_count", "width"), [(1, 129, 64), (131, 640, 128), (70, 777, 192), (5, 383, 32)]
)
def test_bin_maxima_match_definition_with_every_tile(monkeypatch, query_count, point_count, width):
    from gpulinks_kernels.neighbours import gpu

    # Small integers make the products exact. All are negative, so an unmasked padding point would win.
    points = torch.randint(1, 9, (point_count, width), generator=make_generator()).half()
    points = torch.nn.functional.pad(points, (0, 0, 0, -point_count % 128)).view(-1, 128, width)
    queries = -torch.randint(1, 9, (query_count, width), generator=make_generator(1)).half()
    expected = definition.compute_bin_maxima(queries, points, point_count, 7)
    for tile in gpu.TILES:
        monkeypatch.setattr(gpu, "TILES", [tile])
        actual = gpu.compute_bin_maxima(queries.to(TRITON_DEVICE), points.to(TRITON_DEVICE), point_count, 7)
        assert torch.equal(actual.cpu(), expected)


@pytest.mark.parametrize(
    ("width", "scale", "offset", "dtype"),
    [
        (3, 1e-12, 0, torch.float32),
        (66, 1e12, 100, torch.float64),
        (128, 1, 0, torch.float16),
        (300, 1, -5, torch.float32),
    ],
)
def test_approximate_search_has_high_recall_and_exact_similarities(width, scale, offset, dtype):
    points = ((torch.randn(width, 9001, generator=make_generator()).T + offset) * scale).to(TRITON_DEVICE, dtype)
    queries = -points[:100]
    actual = find_approximate_neighbors(points, 20, queries)
    assert compute_recall(actual, nearest_neighbours(points, 20, queries)) >= 0.98
    products = (queries.double() @ points.double().T).gather(1, actual.indexes)
    torch.testing.assert_close(actual.similarities.double(), products, rtol=1e-5, atol=0)
    assert (actual.similarities.diff() <= 0).all()


def test_approximate_graph_excludes_self_and_depends_only_on_seed(monkeypatch):
    # Neighbors are a multiple of the bin count apart, so without the shuffle they would share a bin.
    centers = torch.randn(128, 16, generator=make_generator()).repeat(9, 1)
    points = torch.nn.functional.normalize(centers + torch.randn(1152, 16, generator=make_generator(1)) / 20)
    monkeypatch.setattr(approximate, "_MIN_BIN_COUNT", 128)
    actual = find_approximate_neighbors(points, 4, seed=3)
    assert compute_recall(actual, nearest_neighbours(points, 4)) >= 0.98
    assert (actual.indexes != torch.arange(1152)[:, None]).all()
    monkeypatch.setattr(approximate, "_MAX_BLOCK_ELEMENTS", 1 << 15)
    assert torch.equal(find_approximate_neighbors(points, 4, seed=3).indexes, actual.indexes)


@needs_cuda
def test_cuda_matches_cpu():
    points = torch.randn(3000, 32, generator=torch.Generator().manual_seed(0))
    on_device = nearest_neighbours(points.cuda(), 8).similarities
    torch.testing.assert_close(on_device.cpu(), nearest_neighbours(points, 8).similarities, atol=1e-3, rtol=1e-3)
