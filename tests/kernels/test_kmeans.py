import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulinks_kernels.backends import load_backend
from gpulinks_kernels.errors import TensorError
from gpulinks_kernels.kmeans import kmeans, lloyd, nearest_centroid
from tests.support.backends import (
    TRITON_DEVICE,
    all_backends,
    call_with_threads,
    fast_backends,
    make_generator,
    needs_triton,
)


def make_blobs(point_count, column_count, center_count, seed=0):
    generator = make_generator(seed)
    true_labels = torch.arange(point_count) % center_count
    means = 8 * torch.randn(center_count, column_count, generator=generator)
    return means[true_labels] + torch.randn(point_count, column_count, generator=generator), true_labels


def assert_nearest(points, centroids, labels, distances):
    all_distances = (points.cpu().double()[:, None] - centroids.cpu().double()).square().sum(2)
    assigned_distances = all_distances.gather(1, labels.cpu()[:, None])[:, 0]
    assert (assigned_distances <= (1 + 1e-5) * all_distances.amin(1)).all()
    torch.testing.assert_close(distances.cpu().double(), assigned_distances, rtol=1e-5, atol=1e-9)


@all_backends
@pytest.mark.parametrize(
    ("point_count", "column_count", "k"), [(1, 1, 1), (131, 66, 77), (67, 3, 130), (25, 128, 5), (70, 201, 33)]
)
def test_assignment_and_sums_at_unaligned_sizes(backend, device, point_count, column_count, k):
    points, centroids = (
        torch.randn(row_count, column_count, generator=make_generator(row_count)).to(device) + 1000
        for row_count in (point_count, k)
    )
    backend_module = load_backend("kmeans", points.device, backend)
    labels, distances = nearest_centroid(points, centroids, backend=backend)
    assert_nearest(points, centroids, labels, distances)
    weights = torch.rand(point_count, generator=make_generator()).to(device)
    actual = backend_module.sum_clusters(points, centroids, labels, weights)
    membership = (torch.arange(k, device=device)[:, None] == labels) * weights.double()
    residuals = points.double() - centroids[labels]
    expected = (membership @ residuals, membership.sum(1, keepdim=True), (membership @ residuals.square()).sum())
    torch.testing.assert_close(tuple(actual), expected, rtol=1e-6, atol=1e-5)


@fast_backends
def test_partitioned_sums_are_exact(backend, device):
    point_count = 20011 if (backend, device) != ("triton", "cpu") else 1103
    points = torch.randint(9, (point_count, 5), generator=make_generator()).float().to(device)
    labels = (torch.randint(40, (point_count,), generator=make_generator(1)) // 39 * 2).to(device)
    sums = load_backend("kmeans", points.device, backend).sum_clusters(points, points.new_ones(4, 5), labels)
    assert torch.equal(sums.residuals.float(), points.new_zeros(4, 5).index_add_(0, labels, points - 1))
    assert sums.weights[:, 0].tolist() == labels.bincount(minlength=4).tolist()
    assert sums.inertia == (points - 1).square().sum()


@needs_triton
@pytest.mark.parametrize(
    ("point_count", "column_count", "k", "scale"),
    [(1, 1, 1, 1), (131, 66, 77, 1e-9), (67, 3, 130, 1e9), (25, 63, 5, 1), (70, 201, 33, 1)],
)
def test_half_precision_labels_are_nearly_nearest_with_every_tile(monkeypatch, point_count, column_count, k, scale):
    from gpulinks_kernels.kmeans import gpu_half

    points, centroids = (
        (torch.randn(row_count, column_count, generator=make_generator(row_count)).to(TRITON_DEVICE) + 1000) * scale
        for row_count in (point_count, k)
    )
    half_points = gpu_half.HalfPoints.from_points(points)
    labels = half_points.label_points(centroids).long()
    distances = torch.cdist(points.double(), centroids.double()).square()
    assert (distances.gather(1, labels[:, None])[:, 0] - distances.amin(1) <= 2e-3 * distances.amax(1)).all()
    for tile in gpu_half.HALF_TILES[1:3] if column_count == 66 else ():
        monkeypatch.setattr(gpu_half, "HALF_TILES", [tile])
        assert torch.equal(half_points.label_points(centroids).long(), labels)


@needs_triton
@pytest.mark.parametrize("outlier", [0, 1e12])
def test_half_precision_steps_match_full_precision(monkeypatch, outlier):
    monkeypatch.setattr(lloyd, "_MIN_HALF_COST", 0)
    points = make_blobs(150, 10, 6)[0].to(TRITON_DEVICE)
    points[0] += outlier
    actual, expected = (
        kmeans(points, 7, start=points[:7], tolerance=1e-3, backend=name) for name in ("triton", "torch")
    )
    assert actual.inertia == pytest.approx(expected.inertia, rel=1e-3)


@all_backends
@pytest.mark.parametrize("offset", [1e3, 1e5, 1e15])
@pytest.mark.parametrize("far_count", [1, 9, 20])
def test_labels_are_nearest_when_some_points_are_far_away(backend, device, offset, far_count):
    points = torch.randn(60, 5, generator=make_generator()).to(device)
    points[:far_count] += offset
    points[-far_count:] += offset
    assert_nearest(points, points[:21], *nearest_centroid(points, points[:21], backend=backend))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("outlier", [1e5, 1e9, 1e17])
def test_outlier_does_not_change_other_clusters(dtype, outlier):
    points, true_labels = make_blobs(6000, 10, 6)
    points[0], true_labels[0] = outlier, 6
    result = kmeans(points.to(dtype), 7)
    assert len(result.labels.unique()) == len((result.labels * 7 + true_labels).unique()) == 7
    assert result.inertia == pytest.approx(6000 * 10, rel=0.03)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.integers(1, 200), st.integers(1, 90), st.integers(1, 140), st.sampled_from([1e-6, 1, 1e6]), st.integers(0, 99)
)
def test_labels_centroids_and_inertia_are_consistent(point_count, column_count, k, scale, seed):
    points = (torch.randn(column_count, point_count, generator=make_generator(seed)) * 2).round().T * scale
    result = kmeans(points, k, seed)
    assert len(result.centroids) == min(k, len(points.unique(dim=0)))
    distances = (points - result.centroids[result.labels]).square().sum(1)
    assert_nearest(points, result.centroids, result.labels, distances)
    assert result.inertia == pytest.approx(float(distances.sum()), rel=1e-4)
    assert len(result.labels.unique()) == len(result.centroids)


@all_backends
def test_ties_select_lowest_centroid_index(backend, device):
    centroids = torch.tensor([[5.0, 5], [1, 1]], device=device).repeat(70, 1)
    assert nearest_centroid(centroids[:2], centroids, backend=backend)[0].tolist() == [0, 1]


@all_backends
def test_separate_clusters_are_found(backend, device):
    points, true_labels = make_blobs(300, 10, 6)
    labels = kmeans(points.to(device), 6, backend=backend).labels.cpu()
    assert torch.equal(labels[:, None] == labels, true_labels[:, None] == true_labels)


@pytest.mark.parametrize(
    ("point_count", "column_count", "center_count", "k"), [(2000, 2, 1, 12), (5000, 20, 60, 60), (30000, 16, 10, 50)]
)
def test_inertia_is_within_two_percent_of_scikit_learn(point_count, column_count, center_count, k):
    cluster = pytest.importorskip("sklearn.cluster")
    points = make_blobs(point_count, column_count, center_count)[0]
    assert kmeans(points, k).inertia < 1.02 * cluster.KMeans(k, random_state=0).fit(points.numpy()).inertia_


def test_weighted_fit_from_start_matches_scikit_learn():
    cluster = pytest.importorskip("sklearn.cluster")
    points, weights = torch.randn(500, 4, generator=make_generator()), torch.rand(500, generator=make_generator(1))
    expected = cluster.KMeans(7, init=points[:7].numpy(), tol=0).fit(points.numpy(), sample_weight=weights.numpy())
    actual = kmeans(points, 7, weights=weights, start=points[:7], tolerance=0)
    assert actual.labels.tolist() == expected.labels_.tolist()
    assert actual.inertia == pytest.approx(expected.inertia_, rel=1e-5)


def test_empty_cluster_is_relocated_to_farthest_point():
    points = torch.tensor([[0.0], [1], [2], [50]])
    assert kmeans(points, 2, start=torch.tensor([[1.0], [-999]])).centroids.tolist() == [[1], [50]]


def test_rare_points_outside_the_sample_get_centroids():
    points = torch.zeros(100_000, 2)
    points[:5, 0] = torch.arange(1, 6)
    result = kmeans(points, 500)
    assert (len(result.centroids), result.inertia) == (6, 0)


def test_float64_keeps_small_differences_far_from_zero():
    points = 1e9 + torch.tensor([[0.0], [1], [10], [11]], dtype=torch.float64)
    assert sorted((kmeans(points, 2).centroids[:, 0] - 1e9).tolist()) == [0.5, 10.5]


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 2.0**-80), (torch.float64, 2.0**-400)])
def test_tiny_points_give_the_same_clusters(dtype, scale):
    points = make_blobs(300, 4, 6)[0].to(dtype)
    actual, expected = kmeans(points * scale, 9), kmeans(points, 9)
    assert torch.equal(actual.centroids, expected.centroids * scale)
    assert actual.inertia == expected.inertia * scale**2
    assert torch.equal(nearest_centroid(points * scale, actual.centroids)[0], expected.labels)


def test_result_depends_only_on_seed():
    points = make_blobs(30000, 32, 5)[0].to("cuda" if torch.cuda.is_available() else "cpu")
    state = torch.get_rng_state()
    serial, parallel = (call_with_threads(thread_count, lambda: kmeans(points, 40, seed=7)) for thread_count in (1, 3))
    assert torch.equal(serial.centroids, parallel.centroids)
    assert not torch.equal(serial.centroids, kmeans(points, 40, seed=8).centroids)
    assert torch.equal(state, torch.get_rng_state())


def test_empty_input_gives_empty_result():
    result = kmeans(torch.empty(0, 4), 3)
    assert (result.centroids.shape, result.labels.shape, result.inertia) == ((0, 4), (0,), 0)
    assert nearest_centroid(torch.empty(0, 4), torch.ones(2, 4))[0].shape == (0,)


@fast_backends
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_single_nonfinite_value_raises_tensor_error(backend, device, value):
    points = torch.randn(100, 3, generator=make_generator()).to(device)
    points[-1, 1] = value
    with pytest.raises(TensorError, match="points must not contain NaN or infinity"):
        nearest_centroid(points, points[:4], backend=backend)
    with pytest.raises(TensorError, match="points must not contain NaN or infinity"):
        kmeans(points, 4, backend=backend)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kmeans(torch.zeros(5), 2), r"\[N, D\]"),
        (lambda: kmeans(torch.zeros(5, 0), 2), "at least one column"),
        (lambda: kmeans(torch.zeros(5, 2), 0), "k must be"),
        (lambda: kmeans(torch.zeros(5, 2), 2, weights=-torch.ones(5)), "weights"),
        (lambda: kmeans(torch.zeros(5, 2), 2, start=torch.zeros(3, 2)), "start"),
        (lambda: kmeans(torch.tensor([[1e30], [-1e30], [0]]), 2), "rescale"),
        (lambda: kmeans(torch.zeros(5, 2), 2, backend="cuda"), "backend"),
        (lambda: nearest_centroid(torch.zeros(5, 2), torch.zeros(3, 4)), r"\[k, 2\]"),
    ],
)
def test_invalid_input_raises_tensor_error(call, message):
    with pytest.raises(TensorError, match=message):
        call()
