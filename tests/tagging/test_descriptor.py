import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import normalize
from upath import UPath

from gpulinks.errors import InputError
from gpulinks.settings import Settings
from gpulinks.tagging.descriptor import Descriptor
from gpulinks.vision.decode import read_image
from gpulinks.vision.features import ImageFeatures
from gpulinks_kernels.gabor import RegionFeatures
from tests.support.tagging import make_settings


def make_jpeg(seed, size=240, quality=90):
    """Return a JPEG of random blobs: coarse for an even `seed`, fine for an odd one."""
    grid_size = 16 if seed % 2 else 4
    blobs = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (grid_size, grid_size, 3), np.uint8))
    stream = io.BytesIO()
    blobs.resize((240, 240), Image.Resampling.BICUBIC).resize((size, size)).save(stream, "JPEG", quality=quality)
    return stream.getvalue()


def extract_features(files):
    regions = RegionFeatures()(torch.stack([read_image(file, 160) for file in files]))
    return ImageFeatures(regions, None, None), torch.ones(len(files), 3)


@pytest.fixture(scope="module")
def sample():
    return extract_features([make_jpeg(seed) for seed in range(20)])


def compute_inner_products(descriptors):
    vectors = descriptors.vectors.astype(np.float32)
    return vectors @ vectors.T


@pytest.mark.parametrize("fit_image_count", [1, 20])
def test_nearest_image_has_same_texture_for_any_fit_size(sample, fit_image_count):
    descriptor = Descriptor.fit(sample[0][:fit_image_count], sample[1][:fit_image_count], Settings())
    similarity = compute_inner_products(descriptor(*sample))
    np.testing.assert_allclose(similarity.diagonal(), 1, atol=2e-3)
    assert ((similarity - 9 * np.eye(20)).argmax(axis=1) % 2 == np.arange(20) % 2).all()


def test_inner_products_equal_base_kernel_mixture(sample):
    generator = torch.Generator().manual_seed(0)
    histograms, embeddings = torch.rand(20, 9, generator=generator), torch.randn(20, 7, generator=generator)
    features = ImageFeatures(sample[0].regions, None, embeddings)
    colors = sample[0].regions[..., :3].mT.reshape(20, 3, 10, 10)

    def compute_kernel(vectors):
        normalized = normalize(vectors)
        centered = normalize(normalized - normalized.sum(0) / 21)
        return centered @ centered.T

    color_kernel = compute_kernel(torch.nn.functional.avg_pool2d(colors, 2).flatten(1))
    expected = 0.1 * color_kernel + 0.1 * compute_kernel(histograms.sqrt()) + 0.8 * compute_kernel(embeddings)
    descriptor = Descriptor.fit(features, histograms, make_settings(kernels=("colour", "visterms")))
    np.testing.assert_allclose(compute_inner_products(descriptor(features, histograms)), expected, atol=3e-3)
    with pytest.raises(InputError, match="another encoder"):
        descriptor(sample[0], histograms)


@pytest.mark.parametrize("kernels", [("fisher", "covariance"), ("colour", "texture", "visterms")])
@pytest.mark.parametrize("gray", [0, 255])
def test_identical_uniform_images_have_equal_finite_descriptors(kernels, gray):
    features = ImageFeatures(RegionFeatures()(torch.full((5, 3, 160, 160), gray, dtype=torch.uint8)), None, None)
    descriptor = Descriptor.fit(features, torch.ones(5, 1), make_settings(kernels=kernels))
    descriptors = descriptor(features, torch.ones(5, 1))
    assert np.isfinite(descriptors.vectors).all()
    assert (descriptors.thumbnails == descriptors.thumbnails[0]).all()


def test_loaded_descriptor_is_independent_of_batch(sample, tmp_path):
    descriptor = Descriptor.fit(*sample, Settings())
    descriptor.save(UPath(tmp_path))
    loaded = Descriptor.load(UPath(tmp_path), Settings())
    np.testing.assert_allclose(
        loaded(sample[0][3:4], sample[1][3:4]).vectors, descriptor(*sample).vectors[3:4], atol=1e-3
    )
    assert loaded(sample[0][:0], sample[1][:0]).vectors.shape == (0, 128)
