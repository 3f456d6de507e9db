"""Clustering of a corpus, which also fits the tagger, and shard-by-shard tagging of the clustered rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from upath import UPath

from gpulinks.errors import InputError
from gpulinks.settings import Settings
from gpulinks.storage import read_arrays, write_arrays
from gpulinks.tagging.clusters import Clusters
from gpulinks.tagging.corpus import MAX_TERMS, Corpus, pool_term_weights
from gpulinks.tagging.graph import NeighborGraph, build_graph
from gpulinks.tagging.network_fit import build_network, build_vocabulary
from gpulinks.tagging.products import select_top_k
from gpulinks.tagging.ranking import NeighborScores, average_corpus_neighbor_terms, compute_excess_term_weights
from gpulinks.tagging.salience import look_up_concreteness
from gpulinks.tagging.sparse import replace_values, scale_rows
from gpulinks.tagging.tagger import Tagger, TagResult
from gpulinks.threads import Mapper, map_in_threads
from gpulinks_kernels.affinity import affinity_propagation, neighbour_graph

_FILE_NAME = "clustering.safetensors"
# `Clustering` or `NeighborGraph` field -> key in `_FILE_NAME`. The values are part of the stored format.
_STORED_KEYS = {
    "shard_offsets": "shard_offsets",
    "unique_image_index": "pictures",
    "has_duplicates": "copied",
    "labels": "labels",
    "term_weights": "words",
}
_STORED_GRAPH_KEYS = {"neighbors": "neighbours", "similarities": "similarities"}

_AFFINITY_NEIGHBOR_COUNT = 24
_TOP_TERMS_PER_CLUSTER = 12
# The similarity of two unrelated images, which approximates the median over all pairs.
_DEFAULT_PREFERENCE = -1.0


@dataclass(frozen=True)
class Clustering:
    """A clustered corpus of N rows, with P unique images."""

    tagger: Tagger
    graph: NeighborGraph
    shard_offsets: NDArray[np.int64]
    """[shard count + 1]: the first row of each shard, then N."""
    unique_image_index: NDArray[np.int64]
    """[N]: each row's index among the unique images."""
    has_duplicates: NDArray[np.bool_]
    """[P]: whether the image occurs in more than one row."""
    labels: NDArray[np.int64]
    """[P]: cluster labels."""
    term_weights: csr_array
    """[P, T]: the mean term weights of each unique image's rows."""

    def get_duplicate_groups(self, shard_index: int) -> NDArray[np.int64]:
        """Return the unique image index of each row of a shard."""
        return self.unique_image_index[slice(*self.shard_offsets[shard_index : shard_index + 2])]

    def tag_shard(self, shard_index: int, table: pa.Table) -> TagResult:
        """Tag `table`, which must be `tag_inputs[shard_index]` of the call to `cluster_corpus`."""
        images = self.get_duplicate_groups(shard_index)
        if len(images) != len(table):
            raise InputError(f"shard {shard_index} has {len(table)} rows, but was clustered with {len(images)}")
        labels = self.labels[images]
        neighbor_weights = average_corpus_neighbor_terms(self.graph, self.labels, self.term_weights, images)
        excess_weights = compute_excess_term_weights(
            self.graph[images], self.tagger.settings.neighbours, neighbor_weights, self.tagger.network.mean_weights
        )
        duplicate_weights = scale_rows(self.term_weights[images], self.has_duplicates[images])
        neighbor_scores = NeighborScores(neighbor_weights, excess_weights, duplicate_weights)
        return labels, self.tagger.rank_tags(table, labels, neighbor_scores)

    def save(self, directory: UPath) -> None:
        self.tagger.save(directory)
        arrays = {key: getattr(self, name) for name, key in _STORED_KEYS.items()}
        graph_arrays = {key: getattr(self.graph, name) for name, key in _STORED_GRAPH_KEYS.items()}
        write_arrays(directory / _FILE_NAME, arrays | graph_arrays)

    @classmethod
    def load(cls, directory: UPath, settings: Settings, device: torch.device | str = "cpu") -> Self:
        arrays = read_arrays(directory / _FILE_NAME)
        graph = NeighborGraph(**{name: arrays[key] for name, key in _STORED_GRAPH_KEYS.items()})
        tagger = Tagger.load(directory, settings, device)
        return cls(tagger, graph, **{name: arrays[key] for name, key in _STORED_KEYS.items()})


def cluster_corpus(
    tag_inputs: Sequence[pa.Table],
    settings: Settings,
    device: torch.device | str = "cpu",
    mapper: Mapper = map_in_threads,
) -> Clustering:
    """Merge near-duplicates, build the neighbor graph, cluster it, and fit the term network.

    `tag_inputs` has one table per shard. It is read up to five times, a few tables at a time, by `mapper`.
    """
    corpus = Corpus.from_shards(tag_inputs, settings)
    graph = build_graph(corpus.vectors, settings.tagging.neighbours, device, settings.seed)
    labels, exemplars = _run_affinity_propagation(graph, settings, device)
    terms, hypernyms = build_vocabulary(corpus.frequent_terms, MAX_TERMS)
    concreteness = look_up_concreteness(terms)
    pooled = pool_term_weights(corpus, graph, labels, terms, concreteness > 0.5, settings.tagging, mapper)
    network = build_network(terms, concreteness, hypernyms, pooled.by_unique_image)
    by_cluster = pooled.by_cluster
    salient_weights = replace_values(by_cluster, by_cluster.data * network.salience[by_cluster.indices])
    clusters = Clusters(
        exemplar_vectors=corpus.vectors[exemplars],
        exemplar_rows=corpus.representative_rows[exemplars],
        sizes=np.bincount(labels[corpus.unique_image_index]),
        term_weights=by_cluster,
        top_terms=select_top_k(salient_weights, _TOP_TERMS_PER_CLUSTER),
    )
    return Clustering(
        tagger=Tagger(network, pooled.site_stop_words, clusters, settings.tagging, device),
        graph=graph,
        shard_offsets=corpus.shard_offsets,
        unique_image_index=corpus.unique_image_index,
        has_duplicates=np.bincount(corpus.unique_image_index) > 1,
        labels=labels,
        term_weights=pooled.by_unique_image,
    )


def _run_affinity_propagation(
    graph: NeighborGraph, settings: Settings, device: torch.device | str
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return each unique image's cluster label [P], and each cluster's exemplar index [C]."""
    neighbors = torch.from_numpy(graph.neighbors[:, :_AFFINITY_NEIGHBOR_COUNT]).to(device)
    # For unit vectors, cosine - 1 equals minus half the squared distance.
    similarities = torch.from_numpy(graph.similarities[:, :_AFFINITY_NEIGHBOR_COUNT]).to(device, torch.float32) - 1
    target_count = settings.tagging.clusters
    result = affinity_propagation(
        neighbour_graph(neighbors, similarities),
        preference=None if target_count else _DEFAULT_PREFERENCE,
        clusters=target_count and min(target_count, len(neighbors)),
        seed=settings.seed,
    )
    return result.labels.numpy(force=True), result.exemplars.numpy(force=True)
