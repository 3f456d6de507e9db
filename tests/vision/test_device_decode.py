import sys

import pytest
import torch
from PIL import Image
from skimage import data

from gpulinks import InputError, MissingDependencyError, read_image
from gpulinks.vision import decode
from gpulinks.vision.decode import DeviceDecoder
from tests.support.library import encode_image, make_image, needs_cuda

CAT = Image.fromarray(data.cat())
ROTATED_EXIF = Image.Exif()
ROTATED_EXIF[274] = 6
PLAIN_JPEGS = [
    encode_image(CAT),
    encode_image(CAT.resize((1024, 768))),
    encode_image(CAT.convert("L")),
    encode_image(CAT.resize((61, 83)), subsampling=0),
    encode_image(CAT.rotate(180)),
]
FALLBACK_FILES = [
    encode_image(CAT, "PNG"),
    encode_image(CAT.convert("CMYK")),
    encode_image(CAT, exif=ROTATED_EXIF),
    encode_image(CAT, progressive=True),
]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def decoder(request):
    return DeviceDecoder(request.param)


def decode_with_pillow(files):
    return torch.stack([read_image(file, 160) for file in files])


def compute_mean_errors(actual, files):
    return (actual.cpu().float() - decode_with_pillow(files)).abs().mean((1, 2, 3))


def test_plain_jpegs_match_pillow_without_fallback(decoder, monkeypatch):
    monkeypatch.delattr(decode, "read_image")
    actual = decoder(PLAIN_JPEGS)
    assert (actual.dtype, actual.device.type) == (torch.uint8, decoder.device.type)
    assert compute_mean_errors(actual, PLAIN_JPEGS).max() < 2
    assert decoder([]).shape == (0, 3, 160, 160)


def test_other_files_fall_back_to_pillow_in_order(decoder):
    files = [file for pair in zip(FALLBACK_FILES, PLAIN_JPEGS, strict=False) for file in pair]
    actual = decoder(files)
    assert torch.equal(actual[::2].cpu(), decode_with_pillow(FALLBACK_FILES))
    assert compute_mean_errors(actual, files).max() < 2


def test_only_the_rejected_file_falls_back_to_pillow(decoder):
    actual = decoder([*PLAIN_JPEGS[:3], FALLBACK_FILES[0], *PLAIN_JPEGS[3:]], [CAT.size] * 6)
    assert torch.equal(actual[3].cpu(), read_image(FALLBACK_FILES[0], 160))
    assert torch.equal(actual[[0, 1, 2, 4, 5]], decoder(PLAIN_JPEGS))


def test_truncated_file_raises_input_error(decoder):
    with pytest.raises(InputError, match="undecodable"):
        decoder([PLAIN_JPEGS[0], PLAIN_JPEGS[0][:-500]])


def test_pixel_count_per_batch_is_bounded(decoder, monkeypatch):
    files = [encode_image(make_image(seed, (400, 400) if seed == 1 else (100, 100))) for seed in range(6)]
    batch_sizes, decode_jpeg = [], decoder._decode_jpeg
    monkeypatch.setattr(
        decoder,
        "_decode_jpeg",
        lambda batch, **options: batch_sizes.append(len(batch)) or decode_jpeg(batch, **options),
    )
    monkeypatch.setattr(decode, "_MAX_BATCH_PIXELS", 20_000)
    assert compute_mean_errors(decoder(files), files).max() < 2
    assert batch_sizes == [2, 2, 1]


def test_missing_package_error_names_the_fallback_setting(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchcodec.decoders", None)
    with pytest.raises(MissingDependencyError, match=r"vision\.decoder=pillow"):
        DeviceDecoder("cpu")


def test_build_without_device_support_fails_at_construction(monkeypatch):
    def raise_build_error(*_, **__):
        raise RuntimeError("built without nvJPEG")

    monkeypatch.setattr("torchcodec.decoders.decode_jpeg", raise_build_error)
    with pytest.raises(MissingDependencyError, match="built without nvJPEG"):
        DeviceDecoder("cpu")
