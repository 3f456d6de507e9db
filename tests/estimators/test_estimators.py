import numpy as np
import pytest
from scipy import sparse
from sklearn import cluster
from sklearn.datasets import make_blobs
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score, euclidean_distances
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpulinks import AffinityPropagation, GpulinksError, KMeans, TooLargeError

POINTS, TRUE_LABELS = make_blobs(240, 4, centers=5, random_state=3)
GAUSSIAN_POINTS = np.random.default_rng(0).normal(size=(300, 3))


@parametrize_with_checks([KMeans(), KMeans(2, n_init=2), AffinityPropagation()])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator_class", [KMeans, AffinityPropagation])
def test_parameters_and_fitted_attributes_match_scikit_learn(estimator_class):
    expected = getattr(cluster, estimator_class.__name__)(random_state=0).fit(POINTS)
    fitted = estimator_class(**expected.get_params()).fit(POINTS)
    for name, value in vars(expected).items():
        if name.endswith("_") and not name.startswith("_"):
            assert np.shape(getattr(fitted, name)) == np.shape(value), name
            assert np.asarray(getattr(fitted, name)).dtype == np.asarray(value).dtype, name


def test_kmeans_in_pipeline_matches_scikit_learn():
    actual, expected = (
        make_pipeline(StandardScaler(), estimator_class(5, n_init=3, random_state=0)).fit(POINTS)
        for estimator_class in (KMeans, cluster.KMeans)
    )
    assert adjusted_rand_score(actual.predict(POINTS), expected.predict(POINTS)) == 1
    assert actual.score(POINTS) == pytest.approx(expected.score(POINTS), rel=1e-4)
    assert actual[-1].inertia_ == pytest.approx(-actual.score(POINTS))


def test_init_and_sample_weight_give_scikit_learn_centers():
    weights = np.random.default_rng(1).random(len(GAUSSIAN_POINTS))
    actual, expected = (
        estimator_class(6, init=GAUSSIAN_POINTS[:6], tol=0).fit(GAUSSIAN_POINTS, sample_weight=weights)
        for estimator_class in (KMeans, cluster.KMeans)
    )
    np.testing.assert_allclose(actual.cluster_centers_, expected.cluster_centers_, atol=1e-6)
    assert actual.inertia_ == pytest.approx(expected.inertia_, rel=1e-5)


def test_center_is_weighted_mean_of_its_samples():
    fitted = KMeans(2, random_state=0).fit([[0], [1], [100], [110]], sample_weight=[0.3, 0.1, 1e-3, 4e-3])
    assert sorted(fitted.cluster_centers_[:, 0]) == pytest.approx([0.25, 108])


def test_small_differences_far_from_zero_are_kept():
    fitted = KMeans(5, n_init=3, random_state=0).fit(POINTS + 1e10)
    assert adjusted_rand_score(fitted.labels_, TRUE_LABELS) == 1


def test_fewer_distinct_samples_than_clusters_warns_and_keeps_the_shape():
    samples = np.repeat([[0.0, 1], [5, 5]], 4, axis=0)
    with pytest.warns(ConvergenceWarning):
        fitted = KMeans(3, random_state=0).fit(samples)
    assert fitted.cluster_centers_.shape == (3, 2)
    np.testing.assert_array_equal(fitted.cluster_centers_[fitted.labels_], samples)
    np.testing.assert_array_equal(fitted.predict(samples), fitted.labels_)


@pytest.mark.parametrize("options", [{"damping": 0.5}, {"damping": 0.7}, {"preference": -300, "damping": 0.8}])
def test_affinity_propagation_exemplars_match_scikit_learn(options):
    expected = cluster.AffinityPropagation(random_state=0, **options).fit(POINTS)
    actual = AffinityPropagation(random_state=0, **options).fit(POINTS)
    np.testing.assert_array_equal(actual.cluster_centers_indices_, expected.cluster_centers_indices_)
    np.testing.assert_array_equal(actual.predict(POINTS + 0.1), expected.predict(POINTS + 0.1))
    similarity = -euclidean_distances(POINTS, squared=True)
    precomputed_labels = AffinityPropagation(affinity="precomputed", random_state=0, **options).fit_predict(similarity)
    np.testing.assert_array_equal(precomputed_labels, expected.labels_)


def test_unconverged_affinity_propagation_warns_and_assigns_labels():
    with pytest.warns(ConvergenceWarning):
        assert AffinityPropagation(max_iter=2).fit(POINTS).labels_.min() == 0


def test_oversized_sparse_samples_raise_too_large_error():
    with pytest.raises(TooLargeError):
        KMeans().fit(sparse.csr_array((10**5, 10**9)))


@pytest.mark.parametrize(
    ("estimator", "samples"),
    [
        (KMeans(0), POINTS),
        (KMeans(init="best"), POINTS),
        (KMeans(init=POINTS[:3]), POINTS),
        (KMeans(device="tpu"), POINTS),
        (KMeans(), POINTS[:3]),
        (KMeans(), POINTS * np.nan),
        (AffinityPropagation(damping=1), POINTS),
        (AffinityPropagation(affinity="cosine"), POINTS),
        (AffinityPropagation(affinity="precomputed"), POINTS),
    ],
)
def test_invalid_arguments_raise_gpulinks_value_error(estimator, samples):
    with pytest.raises(GpulinksError) as caught:
        estimator.fit(samples)
    assert isinstance(caught.value, ValueError)
