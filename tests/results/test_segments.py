from types import SimpleNamespace

import numpy as np
import pytest
from upath import UPath

from gpulinks.linking.retrieval import RetrievalVectors
from gpulinks.results import descriptors, media, segments
from gpulinks.results.segments import SegmentIndex, write_segment_index

SEGMENT_COUNT, VOCABULARY_SIZE, SEGMENT_LENGTH = 12_000, 3000, 12
DUAL = SimpleNamespace(compute_scores=lambda text, vt, tv: 0.6 * text + 0.4 * np.sqrt(vt * tv))
SINGLE = SimpleNamespace(compute_scores=lambda text, vt, tv: 0.6 * text + 0.4 * vt)


def make_vectors(seed, count, length=SEGMENT_LENGTH):
    """Zipf-distributed terms, frequent ones with low weight. As in real data, the media factors differ in scale."""
    generator = np.random.default_rng(seed)
    ids = np.exp(generator.uniform(0, np.log(VOCABULARY_SIZE), (count, length))).astype(np.int64)
    weights = np.log1p(ids)
    weights /= np.linalg.norm(weights, axis=1, keepdims=True)
    factors = generator.dirichlet(np.ones(6), (count, 1)) * generator.uniform(0.5, 1, (count, 2, 6)) * [[0.1], [9]]
    return RetrievalVectors(
        ids.ravel(), weights.ravel().astype("f"), np.arange(count + 1) * length, factors.astype("f")
    )


BATCHES = [make_vectors(seed, SEGMENT_COUNT // 12) for seed in range(12)]


def compute_exhaustive_scores(query, retrieval):
    dense = np.bincount(query.ids, query.weights, VOCABULARY_SIZE)
    text = np.concatenate([(dense[batch.ids] * batch.weights).reshape(-1, SEGMENT_LENGTH).sum(1) for batch in BATCHES])
    return retrieval.compute_scores(
        text, *(np.concatenate([batch.media_factors for batch in BATCHES]) * query.media_factors).sum(2).T
    )


def compute_recall(index, retrieval, term_count):
    recalls = []
    for seed in range(100, 120):
        query = make_vectors(seed, 1, term_count)
        query.media_factors[:] /= np.array([[0.1], [90]], "f")
        expected, (rows, scores) = compute_exhaustive_scores(query, retrieval), index.search(query, retrieval, 10)
        np.testing.assert_allclose(scores, expected[rows], rtol=1e-4)
        assert len(set(rows)) == 10
        assert (np.diff(scores) <= 0).all()
        recalls.append(np.isin(rows, np.argsort(-expected)[:10]).mean())
    return np.mean(recalls)


@pytest.fixture
def large_index_limits(monkeypatch):
    """Force several text and media blocks, FAISS in each media block, and truncated posting lists."""
    monkeypatch.setattr(segments, "MAX_EXACT_SEGMENTS", 0)
    monkeypatch.setattr(segments, "BLOCK_ENTRIES", 50_000)
    monkeypatch.setattr(segments, "_ENTRIES_PER_HIT", 600)
    monkeypatch.setattr(media, "BLOCK_BYTES", 6000 * 48)
    monkeypatch.setattr(media, "MIN_FAISS_SEGMENTS", 1000)


def build_index(directory):
    write_segment_index(UPath(directory), BATCHES, seed=0)
    return SegmentIndex(UPath(directory), SEGMENT_COUNT)


@pytest.mark.parametrize("term_count", [0, 8])
def test_small_index_is_scored_exactly(tmp_path, term_count):
    assert compute_recall(build_index(tmp_path), DUAL, term_count) == 1


@pytest.mark.usefixtures("large_index_limits")
@pytest.mark.parametrize("retrieval", [DUAL, SINGLE], ids=["dual", "single"])
def test_faiss_and_shortlist_candidates_preserve_recall(tmp_path, retrieval):
    pytest.importorskip("faiss")
    index = build_index(tmp_path)
    assert [block._index.ntotal for block in index.blocks] == [6000, 6000]
    assert min(compute_recall(index, retrieval, term_count) for term_count in (0, 2, 8)) >= 0.95


@pytest.mark.usefixtures("large_index_limits")
@pytest.mark.parametrize("is_missing_at_build", [False, True])
def test_visual_search_is_exact_without_faiss(tmp_path, monkeypatch, is_missing_at_build):
    if not is_missing_at_build:
        build_index(tmp_path)
    monkeypatch.setattr(media, "find_spec", lambda name: None)
    index = build_index(tmp_path) if is_missing_at_build else SegmentIndex(UPath(tmp_path), SEGMENT_COUNT)
    assert compute_recall(index, DUAL, 0) == 1


def test_empty_index_returns_no_hits(tmp_path):
    write_segment_index(UPath(tmp_path), [], seed=0)
    assert not len(SegmentIndex(UPath(tmp_path), 0).search(make_vectors(0, 1), DUAL, 10)[0])


def test_descriptor_index_finds_neighbors_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(descriptors, "BLOCK_IMAGES", 3000)
    generator = np.random.default_rng(0)
    vectors = generator.normal(size=(9000, 128))
    vectors[7000] = vectors[4000] + generator.normal(size=128) / 2
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    descriptors.write_descriptor_index(UPath(tmp_path), np.split(vectors.astype(np.float16), 9))
    rows, cosines = descriptors.DescriptorIndex(UPath(tmp_path), 9000).find_nearest(vectors[4000], 2)
    assert rows.tolist() == [4000, 7000]
    np.testing.assert_allclose(cosines, [1, vectors[4000] @ vectors[7000]], atol=0.01)
