import pytest
import torch
from PIL import Image
from skimage import data
from torch import nn

from gpulinks import MissingDependencyError, RegionFeatures, SettingsError, TensorError, read_image
from gpulinks.settings import VisionSettings
from gpulinks.vision.encoder import RESNET
from gpulinks.vision.features import FeatureExtractor, ImageFeatures
from tests.support.library import encode_image, make_image_batch


def test_default_features_have_only_regions():
    extractor = FeatureExtractor(VisionSettings(variance=True), "cpu")
    features = extractor(make_image_batch(2))
    assert torch.equal(features.regions, RegionFeatures(variance=True)(make_image_batch(2)))
    assert (features.faces, features.embeddings, extractor.needs_encoded) == (None, None, False)


def test_any_module_is_accepted_as_encoder():
    red_and_green = torch.tensor([30, 40, 0], dtype=torch.uint8).view(1, 3, 1, 1).expand(1, 3, 160, 160)
    features = FeatureExtractor(VisionSettings(), "cpu", encoder=nn.Identity())(red_and_green)
    assert features.embeddings[0].tolist() == pytest.approx([0.6, 0.8, 0])


def test_training_encoder_is_unchanged_and_output_is_batch_independent():
    encoder = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout()).double()
    extractor = FeatureExtractor(VisionSettings(), "cpu", encoder=encoder)
    torch.testing.assert_close(
        extractor(make_image_batch(18)).embeddings[:2], extractor(make_image_batch(2)).embeddings
    )
    assert encoder.training
    assert encoder[0].num_batches_tracked == 0


def test_features_support_slicing_concatenation_and_empty_batches():
    extractor = FeatureExtractor(
        VisionSettings(), "cpu", lambda images: [int(image[0, 0, 0]) for image in images], nn.Identity()
    )
    features = extractor(make_image_batch(3))
    concatenated = ImageFeatures.concatenate_batches(
        [features[:1], extractor(make_image_batch(1)[:0], []), features[torch.tensor([1, 2])].to("cpu")]
    )
    for name in ("regions", "faces", "embeddings"):
        assert torch.equal(getattr(concatenated, name), getattr(features, name))


@pytest.mark.parametrize("encoder", [nn.Flatten(0), nn.Threshold(2, torch.nan)])
def test_invalid_encoder_output_raises_tensor_error(encoder):
    with pytest.raises(TensorError, match="encoder"):
        FeatureExtractor(VisionSettings(), "cpu", encoder=encoder)(make_image_batch(2))


def test_unknown_encoder_and_invalid_weights_are_rejected(tmp_path):
    with pytest.raises(SettingsError, match="gabor, resnet18, or a directory"):
        FeatureExtractor(VisionSettings(encoder="resnet19"), "cpu")
    (tmp_path / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(SettingsError, match="ResNet-18"):
        FeatureExtractor(VisionSettings(encoder=str(tmp_path)), "cpu")


@pytest.mark.slow
def test_resnet_18_from_hub_and_directory_matches_timm():
    try:
        directory = RESNET.resolve_weights("resnet18").parent
    except MissingDependencyError:
        pytest.skip("the Hugging Face Hub is unreachable")
    import timm

    images = torch.stack([read_image(encode_image(Image.fromarray(photo())), 160) for photo in (data.cat, data.coffee)])
    state = torch.get_rng_state()
    by_name, by_directory = (
        FeatureExtractor(VisionSettings(encoder=value), "cpu")(images) for value in ("resnet18", str(directory))
    )
    assert torch.equal(state, torch.get_rng_state())
    reference_model = timm.create_model("resnet18.a1_in1k", checkpoint_path=directory / RESNET.file_name).eval()
    mean, deviation = (torch.tensor(reference_model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    expected = nn.functional.normalize(reference_model.forward_features((images / 255 - mean) / deviation).mean((2, 3)))
    torch.testing.assert_close(by_name.embeddings, expected)
    assert torch.equal(by_directory.embeddings, by_name.embeddings)


def test_user_encoder_is_not_moved_between_devices():
    encoder = torch.nn.Conv2d(3, 4, 1)
    assert FeatureExtractor(VisionSettings(), "cpu", encoder=encoder).encoder is encoder
    assert FeatureExtractor(VisionSettings(), "meta", encoder=encoder).encoder.weight.is_meta
    assert encoder.weight.is_cpu
