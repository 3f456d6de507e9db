"""Color and Gabor texture features for each of an image's 10 x 10 regions."""

from gpulinks_kernels.gabor.module import RegionFeatures, region_features

__all__ = ["RegionFeatures", "region_features"]
