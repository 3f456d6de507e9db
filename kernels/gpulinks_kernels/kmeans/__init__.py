"""k-means and nearest-centroid assignment, without materializing a points x centroids matrix."""

from gpulinks_kernels.kmeans.fit import KMeansResult, kmeans
from gpulinks_kernels.kmeans.nearest import nearest_centroid

__all__ = ["KMeansResult", "kmeans", "nearest_centroid"]
