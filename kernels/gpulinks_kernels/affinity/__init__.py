"""Affinity propagation (Frey and Dueck, 2007) on a dense matrix or a sparse neighbor graph."""

from gpulinks_kernels.affinity.propagation import AffinityResult, affinity_propagation
from gpulinks_kernels.affinity.sparse import neighbour_graph

__all__ = ["AffinityResult", "affinity_propagation", "neighbour_graph"]
