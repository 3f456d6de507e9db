"""scikit-learn estimators for the tensor clustering functions."""

import warnings
from importlib.util import find_spec
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

from gpulinks.devices import Device, select_device
from gpulinks.errors import MissingDependencyError, TensorError, TooLargeError
from gpulinks_kernels.affinity import affinity_propagation
from gpulinks_kernels.checks import check_count
from gpulinks_kernels.kmeans import kmeans, nearest_centroid
from gpulinks_kernels.memory import get_total_memory

if find_spec("sklearn") is None:
    raise MissingDependencyError("the estimators need scikit-learn: install gpulinks with its `sklearn` extra")

from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import euclidean_distances
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

__all__ = ["AffinityPropagation", "KMeans"]

FloatArray = NDArray[np.floating[Any]]
_SEED_LIMIT = 2**31 - 1
# A fit holds the samples, a reordered copy and a centered copy.
_DENSE_COPY_COUNT = 3
# Integer weights are applied by repeating samples if their mean is at most this.
_MAX_MEAN_REPEATS = 4


class KMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    """`gpulinks.kmeans` with the parameters, methods and attributes of `sklearn.cluster.KMeans`, plus `device`.

    `tol` is the minimum relative inertia reduction per step; by default the kernel selects it. `init="random"` also
    uses k-means++. `algorithm`, `copy_x` and `verbose` are ignored. Sparse input is densified.
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float | None = None,
        verbose: int = 0,
        random_state: Any = None,
        copy_x: bool = True,
        algorithm: str = "lloyd",
        device: Device = None,
    ) -> None:
        self.n_clusters, self.init, self.n_init, self.max_iter, self.tol = n_clusters, init, n_init, max_iter, tol
        self.verbose, self.random_state, self.copy_x, self.algorithm = verbose, random_state, copy_x, algorithm
        self.device = device

    def fit(self, X: Any, y: object = None, sample_weight: Any = None) -> Self:
        """Fit on `X` [N, D]. Sets `cluster_centers_` [n_clusters, D], int32 `labels_` [N], `inertia_` and `n_iter_`."""
        samples = _validate_samples(self, X, reset=True)
        weights = _validate_weights(sample_weight, len(samples))
        init_count: Any = 1 if self.n_init == "auto" else self.n_init
        for value, name in ((self.n_clusters, "n_clusters"), (self.max_iter, "max_iter"), (init_count, "n_init")):
            check_count(value, name)
        if len(samples) < self.n_clusters:
            raise TensorError(f"n_samples={len(samples)} should be >= n_clusters={self.n_clusters}.")
        rng, fits = check_random_state(self.random_state), []
        for _ in range(init_count):
            centers, iteration_count = self._fit_centers(samples, weights, rng)
            labels, distances = _find_nearest_centers(samples, centers, self.device)
            fits.append((float(weights @ distances), centers, labels.astype(np.int32), iteration_count))
            fits = [min(fits, key=lambda fit: fit[0])]
        self.inertia_, centers, self.labels_, self.n_iter_ = fits[0]
        if len(centers) < self.n_clusters:
            message = f"Number of distinct clusters ({len(centers)}) found smaller than n_clusters ({self.n_clusters})."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        self.cluster_centers_ = np.resize(centers, (self.n_clusters, samples.shape[1]))
        self._n_features_out = self.n_clusters
        return self

    def predict(self, X: Any) -> NDArray[np.int32]:
        """Return the index of the nearest center for each sample of `X` [N, D], int32 [N]."""
        return _find_nearest_centers(_validate_samples(self, X, reset=False), self.cluster_centers_, self.device)[
            0
        ].astype(np.int32)

    def transform(self, X: Any) -> FloatArray:
        """Return the distance from each sample of `X` [N, D] to each center, float [N, n_clusters]."""
        return euclidean_distances(_validate_samples(self, X, reset=False), self.cluster_centers_)

    def score(self, X: Any, y: object = None, sample_weight: Any = None) -> float:
        """Return the negative inertia of `X` [N, D]."""
        distances = _find_nearest_centers(_validate_samples(self, X, reset=False), self.cluster_centers_, self.device)[
            1
        ]
        return -float(_validate_weights(sample_weight, len(distances)) @ distances)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _fit_centers(
        self, samples: FloatArray, weights: FloatArray, rng: np.random.RandomState
    ) -> tuple[FloatArray, int]:
        # Sorting by a random projection makes repeated samples and integer weights equivalent in any input order.
        rows = np.argsort(samples @ rng.standard_normal(samples.shape[1:]).astype(samples.dtype))
        repeat_samples = weights.sum() <= _MAX_MEAN_REPEATS * len(weights) and not (weights % 1).any()
        if repeat_samples:
            rows = np.repeat(rows, weights[rows].astype(np.int64))
        result = kmeans(
            _to_tensor(samples[rows], self.device),
            self.n_clusters,
            rng.randint(_SEED_LIMIT),
            weights=None if repeat_samples else _to_tensor(weights[rows], self.device),
            start=self._get_initial_centers(samples, rng),
            max_iterations=self.max_iter,
            tolerance=self.tol,
        )
        return result.centroids.cpu().numpy().astype(samples.dtype), result.iterations

    def _get_initial_centers(self, samples: FloatArray, rng: np.random.RandomState) -> Tensor | None:
        if isinstance(self.init, str):
            if self.init not in ("k-means++", "random"):
                raise TensorError(f"init must be 'k-means++', 'random', an array or a callable, got {self.init!r}")
            return None
        start = self.init(samples, self.n_clusters, random_state=rng) if callable(self.init) else self.init
        if np.shape(start) != (shape := (self.n_clusters, samples.shape[1])):
            raise TensorError(f"init must have shape {shape}, got {np.shape(start)}")
        return _to_tensor(np.asarray(start, samples.dtype), self.device)


class AffinityPropagation(ClusterMixin, BaseEstimator):
    """`gpulinks.affinity_propagation` with the interface of `sklearn.cluster.AffinityPropagation`, plus `device`.

    Duplicate samples count once. A fit that does not converge warns and keeps the clusters of its last iteration.
    `damping` defaults to 0.7 because the messages often oscillate at 0.5. `copy` and `verbose` are ignored.
    """

    def __init__(
        self,
        *,
        damping: float = 0.7,
        max_iter: int = 200,
        convergence_iter: int = 15,
        copy: bool = True,
        preference: Any = None,
        affinity: str = "euclidean",
        verbose: bool = False,
        random_state: Any = None,
        device: Device = None,
    ) -> None:
        self.damping, self.max_iter, self.convergence_iter, self.copy = damping, max_iter, convergence_iter, copy
        self.preference, self.affinity, self.verbose, self.random_state = preference, affinity, verbose, random_state
        self.device = device

    def fit(self, X: Any, y: object = None) -> Self:
        """Fit on `X`: samples [N, D], or similarities [N, N] if `affinity="precomputed"`.

        Sets int64 `labels_` [N], int64 `cluster_centers_indices_` [C], `cluster_centers_` [C, D], `affinity_matrix_`
        [N, N] and `n_iter_`.
        """
        if self.affinity not in ("euclidean", "precomputed"):
            raise TensorError(f"affinity must be 'euclidean' or 'precomputed', got {self.affinity!r}")
        is_precomputed = self.affinity == "precomputed"
        if is_precomputed and hasattr(X, "toarray"):
            raise TensorError(
                "Sparse precomputed X is not supported; pass a sparse tensor to gpulinks.affinity_propagation"
            )
        samples = _validate_samples(self, X, reset=True)
        self.affinity_matrix_ = samples if is_precomputed else -euclidean_distances(samples, squared=True)
        # Unlike the kernel's median, scikit-learn's includes the diagonal.
        preference = np.median(self.affinity_matrix_) if self.preference is None else self.preference
        result = affinity_propagation(
            _to_tensor(self.affinity_matrix_, self.device),
            self.damping,
            _to_tensor(np.asarray(preference, np.float64), self.device),
            max_iterations=self.max_iter,
            stable_iterations=self.convergence_iter,
            seed=check_random_state(self.random_state).randint(_SEED_LIMIT),
        )
        if not result.converged:
            warnings.warn("Affinity propagation did not converge; increase damping.", ConvergenceWarning, stacklevel=2)
        self.labels_, self.cluster_centers_indices_ = result.labels.cpu().numpy(), result.exemplars.cpu().numpy()
        self.n_iter_ = result.iterations
        if not is_precomputed:
            self.cluster_centers_ = samples[self.cluster_centers_indices_]
        return self

    def predict(self, X: Any) -> NDArray[np.int64]:
        """Return the index of the nearest exemplar for each sample of `X` [N, D], int64 [N]."""
        samples = _validate_samples(self, X, reset=False)
        if self.affinity == "precomputed":
            raise TensorError("Predict method is not supported when affinity='precomputed'.")
        return _find_nearest_centers(samples, self.cluster_centers_, self.device)[0]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.affinity == "precomputed"
        tags.input_tags.sparse = self.affinity != "precomputed"
        return tags


def _validate_samples(estimator: BaseEstimator, samples: Any, *, reset: bool) -> FloatArray:
    """Return `samples` as a dense float32 or float64 array [N, D]. `reset` is True in `fit`."""
    if not reset:
        check_is_fitted(estimator)
    try:
        array = validate_data(estimator, samples, reset=reset, accept_sparse="csr", dtype=[np.float64, np.float32])
    except ValueError as error:
        raise TensorError(str(error)) from error
    if not sparse.issparse(array):
        return array
    if _DENSE_COPY_COUNT * array.shape[0] * array.shape[1] * array.dtype.itemsize > get_total_memory(
        torch.device("cpu")
    ):
        raise TooLargeError(f"sparse samples of shape {array.shape} are too large to densify; reduce the feature count")
    return array.toarray()


def _to_tensor(array: NDArray[Any], device: Device) -> Tensor:
    # torch rejects negative strides and warns about read-only memory.
    return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(select_device(device))


def _find_nearest_centers(
    samples: FloatArray, centers: FloatArray, device: Device
) -> tuple[NDArray[np.int64], FloatArray]:
    """Return the nearest of `centers` [k, D] for `samples` [N, D], int64 [N], and the squared distance, float32 [N]."""
    labels, distances = nearest_centroid(_to_tensor(samples, device), _to_tensor(centers, device))
    return labels.cpu().numpy(), distances.cpu().numpy()


def _validate_weights(sample_weight: Any, sample_count: int) -> FloatArray:
    weights = np.asarray(1 if sample_weight is None else sample_weight, np.float64)
    if weights.shape not in ((), (sample_count,)):
        raise TensorError(f"sample_weight must have shape {(sample_count,)}, got {weights.shape}")
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        raise TensorError("sample_weight must be finite, non-negative and not all zero")
    return np.broadcast_to(weights, sample_count)
