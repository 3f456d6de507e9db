import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulinks_kernels.affinity import affinity_propagation, definition, neighbour_graph
from gpulinks_kernels.affinity.dense import DenseGraph
from gpulinks_kernels.affinity.sparse import SparseGraph
from gpulinks_kernels.affinity.values import compute_median
from gpulinks_kernels.backends import load_backend
from gpulinks_kernels.errors import TensorError, TooLargeError
from tests.support.backends import all_backends, call_with_threads, fast_backends, make_generator


def make_points(point_count, seed=0):
    return torch.randn(point_count, 6, generator=make_generator(seed))


def make_similarity(points):
    return -torch.cdist(points, points).square()


def make_knn_graph(similarity, k):
    values, indexes = similarity.topk(k)
    return neighbour_graph(indexes, values)


def assert_valid(result, point_count):
    assert result.labels.shape == (point_count,)
    assert result.labels[result.exemplars].tolist() == list(range(len(result.exemplars)))
    assert 0 <= result.labels.min() <= result.labels.max() < len(result.exemplars)


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize(
    ("dtype", "exponent"),
    [
        (torch.float32, -118),
        (torch.float32, -70),
        (torch.float32, 95),
        (torch.float32, 120),
        (torch.float64, -700),
        (torch.float64, 700),
    ],
)
def test_clusters_do_not_depend_on_scale(is_sparse, dtype, exponent):
    similarity = make_similarity(make_points(80)[torch.arange(90) % 80]).to(dtype)

    def compute_labels(scale):
        scaled = make_knn_graph(similarity * scale, 20) if is_sparse else similarity * scale
        options = ({}, {"preference": -20 * scale}, {"preference": similarity.amin(1) * scale}, {"clusters": 9})
        return [affinity_propagation(scaled, **option).labels.tolist() for option in options]

    assert compute_labels(2.0**exponent) == compute_labels(1)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_far_outlier_does_not_merge_other_points(is_sparse):
    points, results = make_points(60).double(), []
    for offset in (1e2, 1e6):
        points[0] = offset
        similarity = make_similarity(points)
        results.append(affinity_propagation(make_knn_graph(similarity, 15) if is_sparse else similarity, preference=-9))
    assert results[0].labels.tolist() == results[1].labels.tolist()
    assert len(results[0].exemplars) > 5


def test_step_matches_precomputed_values():
    messages = definition.create_messages(
        DenseGraph(torch.tensor([[0.0, -1, -4], [-1, 0, -2], [-4, -2, 0]])).get_edges(), 0.5, 10
    )
    max_scores, positive_sums = messages.update_messages(torch.tensor([0.0, 0, -2]), torch.full((3,), -3.0))
    # a(i,2) = -2/2. Row 1 has scores -1 and -3 and self score -3, so r(1,0) = (-1 + 3)/2 and r(1,2) = (-2 + 1)/2.
    assert max_scores.tolist() == [-1, -1, -2]
    assert messages.responsibility.nan_to_num(neginf=0).tolist() == [[0, 1, -1.5], [1, 0, -0.5], [-1, 0.5, 0]]
    assert positive_sums.tolist() == [1, 1.5, 0]


@fast_backends
@pytest.mark.parametrize(("point_count", "density"), [(2, None), (37, None), (19, 0.1), (83, 0.6)])
def test_steps_match_the_definition_with_ties_and_ragged_rows(backend, device, point_count, density):
    values = -torch.randint(1, 12, (point_count, point_count), generator=make_generator()).float()
    if density:
        values = (values * (torch.rand(point_count, point_count, generator=make_generator(1)) < density)).to_sparse()
    graph = SparseGraph.from_tensor if density else DenseGraph
    expected = definition.create_messages(graph(values).get_edges(), 0.5, 20.0)
    actual = load_backend("affinity", torch.device(device), backend).create_messages(
        graph(values.to(device)).get_edges(), 0.5, 20.0
    )
    # On the CPU, run enough steps for a row's argmax to change many times.
    for seed in range(3 if backend == "triton" else 40):
        support, self_scores = torch.randint(-6, 3, (2, point_count), generator=make_generator(seed)).float() * (
            1 + seed // 3
        )
        self_scores = self_scores.clamp_min(-9)
        outputs = actual.update_messages(support.to(device), self_scores.to(device))
        torch.testing.assert_close(
            outputs, expected.update_messages(support, self_scores), check_device=False, atol=1e-4, rtol=1e-5
        )
        torch.testing.assert_close(torch.as_tensor(actual.availability).cpu(), expected.availability)


@pytest.mark.parametrize(("point_count", "damping", "preference"), [(300, 0.7, None), (701, 0.9, -40), (150, 0.5, -9)])
def test_labels_match_scikit_learn(point_count, damping, preference):
    cluster = pytest.importorskip("sklearn.cluster")
    similarity = make_similarity(make_points(point_count))
    exemplars, labels = cluster.affinity_propagation(
        similarity.numpy(), damping=damping, preference=preference, random_state=0
    )
    result = affinity_propagation(similarity, damping, preference)
    assert result.converged
    assert result.exemplars.tolist() == exemplars.tolist()
    assert result.labels.tolist() == labels.tolist()


@all_backends
@pytest.mark.parametrize("is_sparse", [False, True])
def test_three_separated_groups_are_recovered(backend, device, is_sparse):
    true_labels = torch.arange(12) % 3
    similarity = make_similarity(make_points(12) + 20 * true_labels[:, None]).to(device)
    inputs = make_knn_graph(similarity, 6) if is_sparse else similarity
    result = affinity_propagation(inputs, preference=-60, stable_iterations=5, backend=backend)
    labels = result.labels.cpu()
    assert torch.equal(labels[:, None] == labels, true_labels[:, None] == true_labels)


def test_neighbor_graph_matches_dense_matrix():
    similarity = make_similarity(make_points(400))
    dense = affinity_propagation(similarity, preference=-10)
    for graph in (make_knn_graph(similarity, 100), make_knn_graph(similarity, 100).to_sparse_coo()):
        assert (affinity_propagation(graph, preference=-10).labels == dense.labels).float().mean() > 0.98


def test_duplicates_count_once():
    points = make_points(120)
    source_indexes = torch.cat([torch.arange(120), torch.full((200,), 7), torch.tensor([3, 3, 50])])
    original, duplicated = (
        affinity_propagation(make_similarity(inputs)) for inputs in (points, points[source_indexes])
    )
    assert torch.equal(duplicated.labels, original.labels[source_indexes])
    sparse = affinity_propagation(make_knn_graph(make_similarity(points[source_indexes]), 20), preference=-10)
    assert torch.equal(sparse.labels, sparse.labels[source_indexes])
    assert_valid(sparse, len(source_indexes))


@pytest.mark.parametrize("similarity", [torch.zeros(1, 1), torch.ones(9, 9), make_knn_graph(torch.zeros(50, 50), 5)])
def test_identical_points_are_one_cluster(similarity):
    assert affinity_propagation(similarity).labels.tolist() == [0] * len(similarity)


def test_points_without_edges_are_singleton_clusters():
    graph = neighbour_graph(torch.full((4, 2), -1), torch.zeros(4, 2))
    for similarity in (graph, torch.full((4, 4), -torch.inf).fill_diagonal_(0)):
        assert affinity_propagation(similarity).labels.tolist() == [0, 1, 2, 3]
    assert affinity_propagation(torch.empty(0, 0)).labels.shape == (0,)


def test_symmetric_pairs_converge():
    points = torch.tensor([[0.0], [1], [100], [101], [200], [201]])
    result = affinity_propagation(make_similarity(points), preference=-10)
    assert result.converged
    assert result.labels.tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("clusters", [1, 4, 30])
def test_clusters_parameter_sets_cluster_count(clusters):
    assert len(affinity_propagation(make_similarity(make_points(150)), clusters=clusters).exemplars) == clusters


def test_unconverged_result_is_valid():
    result = affinity_propagation(make_similarity(make_points(100)), max_iterations=2)
    assert not result.converged
    assert_valid(result, 100)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.integers(1, 40), st.integers(0, 40), st.integers(0, 99))
def test_result_is_valid_and_input_is_unmodified(point_count, k, seed):
    similarity = make_similarity(make_points(point_count, seed)[:, :2].round()).T
    before = similarity.clone()
    assert_valid(
        affinity_propagation(make_knn_graph(similarity, min(k, point_count)) if k else similarity), point_count
    )
    assert torch.equal(similarity, before)


def test_result_is_independent_of_thread_count():
    similarity = make_similarity(make_points(900))
    serial, parallel = (
        call_with_threads(thread_count, lambda: affinity_propagation(similarity)) for thread_count in (1, 3)
    )
    assert torch.equal(serial.labels, parallel.labels)
    assert serial.iterations == parallel.iterations


@pytest.mark.parametrize("value_count", [1, 2, 101, 300_000, 300_001])
@pytest.mark.parametrize("missing_count", [0, 1, 50])
def test_median_is_exact(value_count, missing_count):
    values = torch.randn(value_count, generator=make_generator())
    assert compute_median(torch.cat([values, torch.full((missing_count,), -torch.inf)])) == pytest.approx(
        np.median(values.numpy())
    )


def test_oversized_matrix_raises_before_it_is_read():
    with pytest.raises(TooLargeError, match="sparse"):
        affinity_propagation(torch.zeros(1).expand(10**6, 10**6))


@pytest.mark.parametrize(
    ("similarity", "options", "message"),
    [
        (torch.zeros(3, 4), {}, "square"),
        (torch.zeros(3), {}, r"\[n, n\]"),
        (torch.tensor([[0, torch.nan], [1, 0]]), {}, "NaN"),
        (torch.tensor([[0, torch.nan], [1, 0]]).to_sparse(), {}, "NaN"),
        (torch.zeros(3, 3), {"damping": 1}, "damping"),
        (torch.zeros(3, 3), {"preference": torch.zeros(2)}, "preference"),
        (torch.zeros(3, 3), {"preference": torch.nan}, "preference"),
        (torch.zeros(3, 3), {"preference": 1, "clusters": 2}, "not both"),
    ],
)
def test_invalid_input_raises_tensor_error(similarity, options, message):
    with pytest.raises(TensorError, match=message):
        affinity_propagation(similarity, **options)
