import pytest
import torch
from upath import UPath

from gpulinks import InputError, RegionFeatures, TensorError, VistermEncoder
from gpulinks.settings import VisionSettings
from tests.support.library import make_image_batch


def test_histograms_match_worked_example():
    # Column 0 is 0 or 10, in 30 and 70 regions of one image and 100 and 0 of the other: mean 3.5, variance 22.75.
    regions = torch.zeros(2, 100, 66)
    regions[0, 30:, 0] = 10
    encoder = VistermEncoder.fit(regions)
    assert (encoder.mean[0], encoder.scale[0]) == pytest.approx((3.5, 22.75**0.5))
    order = encoder.centroids[:, 0].argsort()
    assert encoder.compute_histograms(regions)[:, order].tolist() == [[30, 70], [100, 0]]
    assert encoder.compute_histograms(regions, torch.tensor([2, 0]))[:, 2].tolist() == [2, 0]


def test_default_vocabulary_has_500_visterms_and_depends_on_seed():
    regions = RegionFeatures()(make_image_batch(8))
    first, repeated, other = (VistermEncoder.fit(regions, seed=seed).centroids for seed in (1, 1, 2))
    assert first.shape == (500, 66)
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)


def test_assignment_is_invariant_to_feature_scale():
    regions = RegionFeatures()(make_image_batch(3))
    rescaled = regions * torch.tensor([1024.0] + [1] * 65)
    settings = VisionSettings(visterms=12)
    assert torch.equal(*(VistermEncoder.fit(values, settings).assign_regions(values) for values in (regions, rescaled)))


@pytest.mark.parametrize("level", [0, 77, 255])
def test_constant_images_give_one_visterm(level):
    images = torch.full((3, 3, 160, 160), level, dtype=torch.uint8)
    assert VistermEncoder.fit(RegionFeatures()(images))(images).tolist() == [[100]] * 3


def test_save_and_load_preserve_histograms(tmp_path):
    settings, images = VisionSettings(visterms=20, variance=True), make_image_batch(2)
    encoder = VistermEncoder.fit(RegionFeatures(variance=True)(images), settings)
    encoder.save(UPath(tmp_path))
    assert torch.equal(VistermEncoder.load(UPath(tmp_path), settings)(images), encoder(images))
    (tmp_path / "visterms.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match=r"visterms\.safetensors"):
        VistermEncoder.load(UPath(tmp_path), settings)


def test_missing_vocabulary_and_invalid_regions_raise_tensor_error():
    with pytest.raises(TensorError, match="no vocabulary"):
        VistermEncoder()(make_image_batch(1))
    with pytest.raises(TensorError, match=r"\[N, 100, 66\]"):
        VistermEncoder.fit(make_image_batch(1))
    with pytest.raises(TensorError, match="at least one image"):
        VistermEncoder.fit(torch.empty(0, 100, 66))


def test_integer_visterms_sets_vocabulary_size():
    regions = RegionFeatures()(make_image_batch(2))
    assert len(VistermEncoder.fit(regions, 7).centroids) == 7
    for arguments in ((regions, 0), (regions.numpy(), 7)):
        with pytest.raises(TensorError):
            VistermEncoder.fit(*arguments)
