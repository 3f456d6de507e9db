import sys

import huggingface_hub
import pytest
import torch
from PIL import Image
from skimage import data, feature

from gpulinks import MissingDependencyError, SettingsError, TensorError, read_image
from gpulinks.settings import VisionSettings
from gpulinks.vision.faces import YuNetDetector
from gpulinks.vision.features import FeatureExtractor
from tests.support.library import encode_image, make_image, make_image_batch


def detect_with_cascade(images):
    detector = feature.Cascade(data.lbp_frontal_face_cascade_filename())
    return [
        detector.detect_multi_scale(image.permute(1, 2, 0).numpy(), 1.1, 1, (40, 40), (160, 160)) for image in images
    ]


def test_cascade_detector_counts_faces_in_photos():
    head = Image.fromarray(data.astronaut()).crop((100, 0, 350, 250))
    pair = Image.new("RGB", (750, 250), "grey")
    pair.paste(head, (0, 0))
    pair.paste(head, (500, 0))
    files = [encode_image(image) for image in (head, pair.resize((1500, 500)), Image.fromarray(data.brick()))]
    extractor = FeatureExtractor(VisionSettings(), "cpu", faces=detect_with_cascade)
    assert extractor.needs_encoded
    assert extractor(torch.stack([read_image(file, 160) for file in files]), files).faces.tolist() == [1, 2, 0]


def test_detector_receives_original_aspect_ratio_and_may_return_counts():
    files = [encode_image(make_image(0, (800, 400))), None, encode_image(make_image(0, (60, 120)))]
    extractor = FeatureExtractor(
        VisionSettings(), "cpu", faces=lambda images: torch.tensor([image.shape[2] for image in images])
    )
    assert extractor(make_image_batch(3), files).faces.tolist() == [320, 160, 160]
    assert extractor(make_image_batch(20)).faces.tolist() == [160] * 20


@pytest.mark.parametrize("detections", [None, [1], [1, None], [1, -1]])
def test_invalid_detector_output_raises_tensor_error(detections):
    with pytest.raises(TensorError, match="face detector"):
        FeatureExtractor(VisionSettings(), "cpu", faces=lambda images: detections)(make_image_batch(2))


def test_yunet_from_directory_matches_kornia_detector(tmp_path, monkeypatch):
    """Random weights test loading, batching and box decoding, but not the accuracy of the trained weights."""
    import kornia

    images = make_image_batch(3, side=320)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = kornia.models.yunet.YuNet("train", pretrained=False)
    for layer in network.modules():
        layer.momentum = 1
    # With batch-norm statistics from these images, some scores exceed the confidence threshold.
    network(images.float())
    monkeypatch.setattr(YuNetDetector, "CONFIDENCE_THRESHOLD", 0.4)
    torch.save(network.state_dict(), tmp_path / "yunet_final.pth")
    monkeypatch.setattr("kornia.models.yunet.model.load_state_dict_from_url", lambda *_, **__: network.state_dict())
    reference_detector = kornia.contrib.FaceDetector(confidence_threshold=YuNetDetector.CONFIDENCE_THRESHOLD)
    with torch.no_grad():
        expected = [faces[:, :4] for faces in reference_detector(images.float())]
        actual = YuNetDetector(str(tmp_path), torch.device("cpu"))(list(images))
    assert len({len(faces) for faces in expected}) > 1
    torch.testing.assert_close(actual, expected)
    extractor = FeatureExtractor(VisionSettings(faces=str(tmp_path)), "cpu")
    assert extractor(
        make_image_batch(3), [encode_image(make_image(seed, (320, 320)), "PNG") for seed in range(3)]
    ).faces.tolist() == [len(faces) for faces in expected]


def test_download_error_names_manual_install_and_disable_setting(monkeypatch):
    def raise_connection_error(*_):
        raise huggingface_hub.errors.LocalEntryNotFoundError("no connection")

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_connection_error)
    with pytest.raises(MissingDependencyError, match=r"yunet_final\.pth.*vision\.faces=DIRECTORY.*vision\.faces=off"):
        FeatureExtractor(VisionSettings(faces="yunet"), "cpu")


def test_missing_package_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "kornia.models.yunet", None)
    with pytest.raises(MissingDependencyError, match=r"kornia.*`vision` extra.*vision\.faces=off"):
        FeatureExtractor(VisionSettings(faces="yunet"), "cpu")


@pytest.mark.parametrize("content", [None, b"", b"<html>Not found</html>"])
def test_directory_without_valid_weights_is_rejected(tmp_path, content):
    if content is not None:
        (tmp_path / "yunet_final.pth").write_bytes(content)
    with pytest.raises(SettingsError, match=r"yunet_final\.pth"):
        FeatureExtractor(VisionSettings(faces=str(tmp_path)), "cpu")
