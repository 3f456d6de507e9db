"""Message passing in Numba."""

from gpulinks_kernels.affinity.cpu_dense import DenseMessages
from gpulinks_kernels.affinity.cpu_loops import NumbaSelfMessages
from gpulinks_kernels.affinity.cpu_pruned import AdaptiveMessages
from gpulinks_kernels.affinity.cpu_sparse import SparseMessages
from gpulinks_kernels.affinity.messages import Edges

# A smaller matrix fits in cache, and its rows are not much longer than the shortest pruned edge lists.
MIN_PRUNED_POINTS = 1200
create_self_messages = NumbaSelfMessages


def create_messages(edges: Edges, damping: float, bound: float) -> SparseMessages | DenseMessages | AdaptiveMessages:
    if edges.columns is not None:
        return SparseMessages(edges, damping, bound)
    return (DenseMessages if len(edges.similarity) < MIN_PRUNED_POINTS else AdaptiveMessages)(edges, damping)
