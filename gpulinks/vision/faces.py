"""Face counts per image."""

import pickle
from collections.abc import Callable, Sequence, Sized
from typing import Any

import torch
from torch import Tensor, nn

from gpulinks.errors import SettingsError, TensorError
from gpulinks.io.image_decode import decode_image
from gpulinks.vision.encoder import PretrainedModel, get_network_batch_size

FaceDetector = Callable[[list[Tensor]], Any]
"""Takes uint8 [3, H, W] CPU images and returns, for each, a face count or a sequence of face boxes."""

YUNET = PretrainedModel("vision.faces", "off", "yunet", "kornia/yunet", "yunet_final.pth")
INPUT_SIZE = 320
"""The longer side of a detector's input. The run's 160 x 160 pixels distort faces and lose small ones."""


class YuNetDetector:
    """Batched inference with kornia's YuNet. kornia's `FaceDetector` cannot load weights from a directory."""

    # The anchor configuration that the network was trained with.
    MIN_SIZES = ((10, 16, 24), (32, 48), (64, 96), (128, 192, 256))
    STEPS = (8, 16, 32, 64)
    VARIANCES = (0.1, 0.2)
    NMS_IOU_THRESHOLD = 0.3
    CONFIDENCE_THRESHOLD = 0.8

    def __init__(self, value: str, device: torch.device) -> None:
        with YUNET.translate_import_errors():
            from kornia.models.yunet import YuNet
            from kornia.models.yunet.processors import PriorBox, decode
            from torchvision.ops import nms

        weights_path = YUNET.resolve_weights(value)
        with torch.device("meta"):
            self.network = YuNet("test", pretrained=False)
        try:
            self.network.load_state_dict(torch.load(weights_path, map_location="cpu", weights_only=True), assign=True)
        except (RuntimeError, EOFError, TypeError, pickle.UnpicklingError) as error:
            raise SettingsError(f"{YUNET.setting}: {weights_path} does not contain YuNet weights") from error
        self.network.to(device).eval()
        anchors = PriorBox([list(sizes) for sizes in self.MIN_SIZES], list(self.STEPS), False, (INPUT_SIZE, INPUT_SIZE))
        self.priors = anchors().to(device)
        self._decode_boxes, self._nms = decode, nms

    def __call__(self, images: list[Tensor]) -> list[Tensor]:
        """uint8 [3, H, W] images with H, W <= `INPUT_SIZE` -> per image, float32 [F, 4] box corners in pixels."""
        batch = torch.stack(
            [
                nn.functional.pad(image, (0, INPUT_SIZE - image.shape[2], 0, INPUT_SIZE - image.shape[1]))
                for image in images
            ]
        )
        # YuNet expects BGR in 0..255.
        output = self.network(batch.to(self.priors.device).flip(1).float())
        scores = (output["conf"][..., 1] * output["iou"][..., 0].clamp(0, 1)).sqrt()
        image_indexes, anchor_indexes = (scores > self.CONFIDENCE_THRESHOLD).nonzero(as_tuple=True)
        offsets, priors = output["loc"][image_indexes, anchor_indexes], self.priors[anchor_indexes]
        boxes = self._decode_boxes(offsets, priors, list(self.VARIANCES))[:, :4] * INPUT_SIZE
        box_counts = image_indexes.bincount(minlength=len(images)).tolist()
        box_scores = scores[image_indexes, anchor_indexes]
        detections = zip(boxes.cpu().split(box_counts), box_scores.cpu().split(box_counts), strict=True)
        return [corners[self._nms(corners, score, self.NMS_IOU_THRESHOLD)] for corners, score in detections]


def load_detector(value: str, device: torch.device) -> FaceDetector | None:
    """Return the detector for `vision.faces=value`, or None for `off`."""
    return None if value == YUNET.disabled_value else YuNetDetector(value, device)


def count_faces(detector: FaceDetector, pixels: Tensor, encoded: Sequence[bytes | None] | None = None) -> Tensor:
    """`pixels` uint8 [N, 3, H, W] -> int64 [N] on the same device. `encoded` has each image's file, if available."""
    files = encoded or [None] * len(pixels)
    batch_size = get_network_batch_size(pixels.device)
    counts: list[int] = []
    for start in range(0, len(pixels), batch_size):
        rows = slice(start, start + batch_size)
        images = list(map(_prepare_detector_input, pixels[rows].cpu(), files[rows]))
        counts += _parse_detections(detector(images), len(images))
    return torch.tensor(counts, dtype=torch.int64, device=pixels.device)


def _prepare_detector_input(pixels: Tensor, file: bytes | None) -> Tensor:
    """Return uint8 [3, H, W]: `file` decoded at its original aspect ratio, or `pixels` if `file` is None."""
    if file is None:
        return pixels
    decoded = decode_image(file, INPUT_SIZE)
    scale = INPUT_SIZE / max(decoded.width, decoded.height)
    shape = max(1, round(decoded.height * scale)), max(1, round(decoded.width * scale))
    return nn.functional.interpolate(torch.from_numpy(decoded.pixels)[None], shape, mode="bilinear", antialias=True)[0]


def _parse_detections(detections: Any, image_count: int) -> list[int]:
    try:
        counts = [_to_face_count(detection) for detection in detections]
    except (TypeError, ValueError) as error:
        raise TensorError(f"a face detector must return a count or a list of boxes for each image: {error}") from error
    if len(counts) != image_count or min(counts) < 0:
        raise TensorError(f"a face detector must return {image_count} counts >= 0, one per image, got {counts}")
    return counts


def _to_face_count(detection: Any) -> int:
    is_scalar = not isinstance(detection, Sized) or getattr(detection, "ndim", None) == 0
    return int(detection) if is_scalar else len(detection)
