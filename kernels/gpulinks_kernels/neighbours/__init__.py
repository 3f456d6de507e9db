"""k-nearest-neighbor search by inner product."""

from gpulinks_kernels.neighbours.approximate import find_approximate_neighbors
from gpulinks_kernels.neighbours.exact import Neighbors, nearest_neighbours

__all__ = ["Neighbors", "find_approximate_neighbors", "nearest_neighbours"]
