import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from gpulinks_kernels.errors import TensorError
from gpulinks_kernels.gabor import RegionFeatures, definition, region_features
from tests.support.backends import all_backends, call_with_threads, fast_backends, make_generator, needs_cuda

BLOCKS = {"color": slice(0, 6), "means": slice(6, 36), "deviations": slice(36, 66)}


def make_images(image_count, seed=0, size=(160, 160)):
    """Return uint8 [image_count, 3, *size] with detail at every scale, like photographs."""
    generator = make_generator(seed)
    layers = [torch.rand(image_count, 3, side, side, generator=generator) for side in (3, 9, 27, 81)]
    return (sum(functional.interpolate(layer, size, mode="bilinear") for layer in layers) * 63.9).to(torch.uint8)


def compute_relative_errors(actual, expected):
    difference = actual.cpu().double() - expected
    return {name: float(difference[..., block].norm() / expected[..., block].norm()) for name, block in BLOCKS.items()}


def compute_reference_features(image):
    """Compute the documented definition in NumPy, with non-separable 2-D complex filters."""
    color = image.numpy() / 255
    gray = 0.299 * color[0] + 0.587 * color[1] + 0.114 * color[2]
    magnitudes = []
    for scale in range(5):
        frequency = 0.4 / 8 ** (scale / 4)
        sigma = 0.562 / frequency
        radius = math.ceil(3 * sigma)
        y, x = np.ogrid[-radius : radius + 1, -radius : radius + 1]
        envelope = np.exp(-(x * x + y * y) / 2 / sigma**2)
        padded = np.pad(gray, radius, "reflect")
        for angle in np.radians([0, 30, 60, 90, 120, 150]):
            wave = envelope / envelope.sum() * np.exp(2j * np.pi * frequency * (x * np.cos(angle) + y * np.sin(angle)))
            response = np.fft.ifft2(np.fft.fft2(padded) * np.fft.fft2(wave, padded.shape))
            magnitudes.append(abs(response[2 * radius :, 2 * radius :]))
    rows = []
    for top, left in np.ndindex(10, 10):
        region = np.s_[:, 16 * top : 16 * top + 16, 16 * left : 16 * left + 16]
        parts = color[region], np.array([plane[region[1:]] for plane in magnitudes])
        rows.append(np.concatenate([moment(part, axis=(1, 2)) for part in parts for moment in (np.mean, np.std)]))
    return torch.tensor(np.array(rows))[None]


@all_backends
def test_exact_mode_matches_numpy_reference(backend, device):
    image = make_images(1)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        actual = region_features(image.to(device), exact=True, backend=backend)
    assert max(compute_relative_errors(actual, compute_reference_features(image[0])).values()) < 2e-5


@pytest.mark.parametrize("kind", ["photograph", "noise", "diagram"])
def test_strided_mode_is_within_tolerance(kind):
    image = make_images(1, seed=3)
    if kind == "noise":
        image = torch.randint(256, image.shape, generator=make_generator(), dtype=torch.uint8)
    if kind == "diagram":
        image = torch.full_like(image, 255)
        image[..., 40:43, 20:130] = image[..., 30:120, 77:79] = image[..., 100:125, 20:51] = 0
    errors = compute_relative_errors(region_features(image), compute_reference_features(image[0]))
    assert errors["color"] < 1e-6
    assert errors["means"] < 0.01
    assert errors["deviations"] < 0.03


@fast_backends
@pytest.mark.parametrize(("dtype", "variance"), [(torch.uint8, False), (torch.float32, True)])
def test_kernels_match_the_definition(backend, device, dtype, variance):
    images = make_images(3, seed=1)
    images[2] = 200 + images[2] // 16  # High brightness and low contrast: the worst case for float16.
    expected = definition.region_features(images.double() / 255, exact=False, variance=variance)
    inputs = images if dtype == torch.uint8 else images / 255
    actual = region_features(inputs.to(device), variance=variance, backend=backend)
    for image in range(3):
        assert max(compute_relative_errors(actual[image], expected[image]).values()) < (
            2e-3 if backend == "triton" else 1e-4
        )


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(1, 5), st.integers(1, 333), st.integers(1, 333), st.integers(0, 99))
def test_any_size_and_layout_matches_the_definition(image_count, height, width, seed):
    images = torch.randint(
        256, (image_count, width, height, 3), generator=make_generator(seed), dtype=torch.uint8
    ).permute(0, 3, 2, 1)
    expected = region_features(images.contiguous(), backend="torch")
    torch.testing.assert_close(region_features(images), expected, atol=2e-6, rtol=1e-4)


def test_grating_maximizes_matching_filter():
    y, x = torch.meshgrid(torch.arange(160), torch.arange(160), indexing="ij")
    angle, frequency = math.radians(120), 0.4 / 8 ** (2 / 4)
    wave = 0.5 + 0.4 * torch.cos(2 * math.pi * frequency * (x * math.cos(angle) + y * math.sin(angle)))
    means = region_features(wave.expand(1, 3, -1, -1))[0, 55, 6:36]
    assert means.argmax() == 2 * 6 + 4
    assert means.max() == pytest.approx(0.2, rel=0.01)


def test_features_are_independent_of_batch_and_thread_count():
    images = make_images(9)
    unbatched = torch.cat([region_features(image[None]) for image in images])
    assert torch.equal(call_with_threads(3, lambda: region_features(images)), unbatched)


def test_empty_batch():
    assert RegionFeatures()(torch.empty(0, 3, 50, 50, dtype=torch.uint8)).shape == (0, 100, 66)


def test_gradient_is_finite_on_flat_images():
    images = torch.zeros(1, 3, 40, 40, requires_grad=True)
    RegionFeatures()(images).sum().backward()
    assert images.grad.isfinite().all()
    assert images.grad.any()


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (torch.zeros(3, 160, 160), r"\[B, 3, H, W\], got torch.float32 \[3, 160, 160\]"),
        (torch.zeros(1, 160, 160, 3), r"\[B, 3, H, W\]"),
        (torch.zeros(1, 3, 0, 9), r"\[B, 3, H, W\]"),
        (torch.zeros(1, 3, 9, 9, dtype=torch.int64), "uint8 or float"),
        (np.zeros((1, 3, 9, 9)), "got ndarray"),
        (torch.full((1, 3, 9, 9), torch.nan), "NaN"),
    ],
)
def test_invalid_input_raises_tensor_error(images, message):
    with pytest.raises(TensorError, match=message):
        RegionFeatures()(images)


@needs_cuda
def test_batch_larger_than_int32_range():
    images = make_images(4).cuda().repeat(7100, 1, 1, 1)
    assert images.numel() > 2**31
    assert torch.equal(region_features(images)[-4:], region_features(images[:4]))
