import numpy as np
import pytest

from gpulinks.errors import MissingDependencyError
from gpulinks.tagging import graph


def normalize_vectors(vectors):
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float16)


@pytest.fixture(scope="module")
def vectors():
    generator = np.random.default_rng(0)
    return normalize_vectors(generator.standard_normal((3000, 8)) @ generator.standard_normal((8, 32)))


def test_faiss_is_used_above_limit_with_high_recall(vectors, monkeypatch):
    pytest.importorskip("faiss")
    exact = graph.build_graph(vectors, 16, "cpu", 0)
    monkeypatch.setattr(graph, "_CPU_EXACT_LIMITS", (100, 200))
    approximate = graph.build_graph(vectors, 16, "cpu", 0)
    assert 0.95 < (exact.neighbors[:, :, None] == approximate.neighbors[:, None]).any(axis=2).mean() < 1
    assert (approximate.neighbors != np.arange(len(vectors))[:, None]).all()
    np.testing.assert_array_equal(approximate.neighbors, graph.build_graph(vectors, 16, "cpu", 0).neighbors)


def test_missing_neighbors_are_padded(vectors):
    pytest.importorskip("faiss")
    approximate = graph.build_approximate_graph(vectors, 64, "cpu", 0, probe_count=1)
    assert (approximate.neighbors == -1).any()
    assert np.isfinite(approximate.similarities).all()


def test_missing_faiss_raises_only_above_limit(vectors, monkeypatch):
    monkeypatch.setattr(graph, "find_spec", lambda name: None)
    graph.require_faiss(200_000)
    with pytest.raises(MissingDependencyError, match=r"gpulinks\[cpu\]"):
        graph.require_faiss(200_001)
    monkeypatch.setattr(graph, "_CPU_EXACT_LIMITS", (100, 10_000))
    exact = graph.build_exact_graph(vectors, 4, "cpu")
    np.testing.assert_array_equal(graph.build_graph(vectors, 4, "cpu", 0).neighbors, exact.neighbors)


def test_triton_device_needs_no_faiss(monkeypatch):
    vectors = normalize_vectors(np.random.default_rng(0).standard_normal((5000, 16)))
    monkeypatch.setattr(graph, "find_spec", lambda name: None)
    monkeypatch.setattr(graph, "_has_triton", lambda device: True)
    monkeypatch.setattr(graph, "_TRITON_EXACT_LIMIT", 100)
    graph.require_faiss(10**8)
    actual, exact = graph.build_graph(vectors, 8, "cpu", 0), graph.build_exact_graph(vectors, 8, "cpu")
    assert 0.99 < (exact.neighbors[:, :, None] == actual.neighbors[:, None]).any(axis=2).mean() < 1
