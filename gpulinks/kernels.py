"""The names of `gpulinks_kernels` that `gpulinks` exports. lazy_loader resolves only imports within the package."""

from gpulinks_kernels.affinity import affinity_propagation
from gpulinks_kernels.gabor import RegionFeatures
from gpulinks_kernels.kmeans import kmeans

__all__ = ["RegionFeatures", "affinity_propagation", "kmeans"]
