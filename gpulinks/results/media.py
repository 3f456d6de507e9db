"""Search over the segments' cross-media factors: an exact scan, or a FAISS IVF index in large blocks."""

from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray
from upath import UPath

from gpulinks.results.postings import Block, BlockWriter, select_top_rows

FloatArray = NDArray[np.float32]
VisualScorer = Callable[[FloatArray], FloatArray]
"""Maps the linking paper's equations 6 and 7, [n, 2], to the visual term of the score, [n]."""

BLOCK_BYTES = 1 << 27
MIN_FAISS_SEGMENTS = 50_000
_TRAINING_POINTS_PER_CELL = 40
_PROBE_FRACTION = 1 / 32
_MIN_PROBES = 24
# FAISS ranks by a linearization of the measure, so it is queried for this multiple of `top`.
_OVERSAMPLING_FACTOR = 8
# Almost no segment scores more than this multiple of the best cell centroid's score.
_MAX_CENTROID_SCORE_RATIO = 1.4


class MediaBlock:
    def __init__(self, arrays: Block) -> None:
        self.vectors: FloatArray = arrays["vectors"].reshape(arrays["shape"])
        """float32 [S, 2, l]"""
        self._arrays = arrays

    def find_candidates(
        self, query: FloatArray, score_visual: VisualScorer, top: int, threshold: float
    ) -> NDArray[np.intp]:
        """Return rows that include the `top` best by `score_visual` for `query` [2, l].

        With FAISS the result is approximate: it has nearly all such rows that score above `threshold`.
        """
        if self._index is None:
            return select_top_rows(score_visual(compute_media_products(self.vectors, query)), top)
        index = self._index
        cell_products = compute_media_products(self._arrays["cells"].reshape(-1, *query.shape), query)
        index.nprobe = min(max(int(index.nlist * _PROBE_FRACTION), _MIN_PROBES), index.nlist)
        scores = score_visual(cell_products)
        if scores.max() * _MAX_CENTROID_SCORE_RATIO <= threshold:
            return np.empty(0, np.intp)
        cells = np.argsort(-scores)[: index.nprobe]
        # The measure is a geometric mean. Linearized at the best cell by finite differences, it is one inner product.
        perturbed = score_visual(cell_products[cells[0]] * np.array([[1, 1], [1.01, 1], [1, 1.01]], np.float32))
        slopes = (perturbed[1:] - perturbed[0]) / cell_products[cells[0]].clip(min=1e-12)
        tangent = (query * slopes[:, None] / self._arrays["scales"][:, None]).reshape(1, -1)
        count = min(_OVERSAMPLING_FACTOR * top, len(self.vectors))
        rows = index.search_preassigned(tangent, count, cells[None], np.zeros((1, len(cells)), np.float32))[1][0]
        return rows[rows >= 0]

    @cached_property
    def _index(self) -> Any:
        if "faiss" not in self._arrays or not find_spec("faiss"):
            return None
        faiss = import_module("faiss")  # The type stubs of faiss omit `ZeroCopyIOReader`.
        serialized = self._arrays["faiss"]
        return faiss.read_index(faiss.ZeroCopyIOReader(faiss.swig_ptr(serialized), serialized.size))


def create_media_writer(directory: UPath, seed: int) -> BlockWriter[FloatArray]:
    """Return a writer of float32 [S, 2, l] batches, with sizes measured in bytes."""

    def build_block(batches: list[FloatArray]) -> Block:
        vectors = np.concatenate(batches)
        arrays = {"vectors": vectors, "shape": np.array(vectors.shape)}
        if len(vectors) >= MIN_FAISS_SEGMENTS and find_spec("faiss"):
            return arrays | _build_faiss_arrays(vectors, seed)
        return arrays

    return BlockWriter(directory, BLOCK_BYTES, build_block)


def _build_faiss_arrays(vectors: FloatArray, seed: int) -> Block:
    import faiss

    # Both halves are scaled to unit RMS norm, so that they contribute equally to the clustering.
    scales = 1 / np.sqrt(np.einsum("shl,shl->h", vectors, vectors) / len(vectors)).clip(min=1e-12)
    points = (vectors * scales[:, None]).reshape(len(vectors), -1)
    dimension, cell_count = points.shape[1], int(len(points) ** 0.5)
    # A Euclidean quantizer gives large-norm vectors, which have the largest inner products, their own cells.
    quantizer = faiss.IndexFlatL2(dimension)
    index = faiss.IndexIVFFlat(quantizer, dimension, cell_count, faiss.METRIC_INNER_PRODUCT)
    index.cp.spherical, index.cp.seed = False, seed % 2**31
    index.cp.min_points_per_centroid, index.cp.max_points_per_centroid = 1, _TRAINING_POINTS_PER_CELL
    index.train(points)
    index.add(points)
    centroids = quantizer.reconstruct_n(0, cell_count).reshape(cell_count, 2, -1) / scales[:, None]
    return {"faiss": faiss.serialize_index(index), "cells": centroids, "scales": scales}


def compute_media_products(vectors: FloatArray, query: FloatArray) -> FloatArray:
    """Return equations 6 and 7, float32 [S, 2], for segment `vectors` [S, 2, l] and `query` [2, l]."""
    # One matrix product with a block-diagonal query is much faster than `einsum`.
    diagonal = (np.eye(2, dtype=np.float32)[:, None, :] * query[:, :, None]).reshape(-1, 2)
    return vectors.reshape(-1, query.size) @ diagonal
