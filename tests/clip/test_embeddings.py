import numpy as np
import pytest
from upath import UPath

from gpulinks.errors import InputError
from gpulinks.results import embeddings


@pytest.fixture
def vectors():
    values = np.random.default_rng(0).normal(size=(2000, 64))
    return (values / np.linalg.norm(values, axis=1, keepdims=True)).astype(np.float16)


@pytest.mark.parametrize("protocol", ["", "memory:/"])
def test_faiss_candidates_contain_best_rows(vectors, tmp_path, monkeypatch, protocol):
    monkeypatch.setattr(embeddings, "MAX_EXACT_IMAGES", 1000)
    directory, query = UPath(f"{protocol}{tmp_path}"), vectors[:5].mean(0, dtype=np.float32)
    embeddings.write_embeddings(directory, np.split(vectors, [700]), vectors.shape, seed=0)
    index = embeddings.EmbeddingIndex(directory, len(vectors))
    assert np.array_equal(index.embeddings, vectors)
    rows = index.select_candidates(query, 200)
    assert len(rows) == 200
    assert {*np.argsort(vectors @ query)[-5:]} <= {*rows}
    assert index.compute_products(query, rows) == pytest.approx(vectors[rows] @ query, abs=1e-6)


def test_truncated_embeddings_are_reported(vectors, tmp_path):
    embeddings.write_embeddings(UPath(tmp_path), [vectors[:-1]], vectors.shape, seed=0)
    with pytest.raises(InputError, match=r"embeddings\.npy is missing or damaged"):
        embeddings.load_embeddings(UPath(tmp_path), len(vectors))
