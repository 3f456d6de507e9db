import io
import struct
import warnings
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from gpulinks.errors import Reason, UnusableError
from gpulinks.io.image_decode import EncodedImage, decode_image, enable_compiled_resize, open_rgb
from tests.support.inputs import encode_image, make_image, make_jpeg

RGB = make_image()
GRAY = RGB.convert("L")
INVERTED = ImageOps.invert(RGB)


def compute_mean_error(pixels, expected):
    return np.abs(pixels.transpose(1, 2, 0) - np.asarray(expected.convert("RGB"), float)).mean()


def get_error_reason(data):
    with pytest.raises(UnusableError) as caught:
        decode_image(data, 160)
    return caught.value.reason


def make_exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def make_linear_profile():
    """An ICC profile named sRGB, with linear tone curves: level 128 is 50% luminance."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    curve_offset = profile.index(b"para")
    linear_curve = b"curv" + bytes(8)
    return profile[:curve_offset] + linear_curve + profile[curve_offset + 12 :]


def insert_png_chunks(png, *chunks, checksum_error=0):
    encoded = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk) ^ checksum_error)
        for chunk in chunks
    )
    return png[:33] + b"".join(encoded) + png[33:]


def make_gamma_chunk(gamma):
    return b"gAMA" + struct.pack(">I", gamma)


PNG = encode_image(RGB, "PNG")
PNG_TEXT = PngImagePlugin.PngInfo()
PNG_TEXT.add_itxt("XML:com.adobe.xmp", "edit " * 300_000, zip=True)
FILES = {
    "long iTXt chunk": (encode_image(RGB, "PNG", pnginfo=PNG_TEXT), RGB),
    "wrong tEXt checksum": (insert_png_chunks(PNG, b"tEXtTitle\0A", checksum_error=1), RGB),
    "wrong gAMA checksum": (insert_png_chunks(PNG, make_gamma_chunk(100_000), checksum_error=1), RGB),
    "short pHYs chunk": (insert_png_chunks(PNG, b"pHYs\0"), RGB),
    "APNG with no frames": (insert_png_chunks(PNG, b"acTL" + bytes(8)), RGB),
    "sRGB chunk overrides gAMA": (insert_png_chunks(PNG, b"sRGB\0", make_gamma_chunk(100_000)), RGB),
    "degenerate cHRM": (insert_png_chunks(PNG, make_gamma_chunk(45_455), b"cHRM" + bytes(32)), RGB),
    "PNG without IEND": (PNG[:-12], RGB),
    "JPEG without an end marker": (make_jpeg()[:-2], RGB),
    "progressive without an end marker": (encode_image(RGB, progressive=True)[:-2], RGB),
    "CMYK without an end marker": (encode_image(RGB.convert("CMYK"))[:-2], RGB),
    "stray bytes in the header": (make_jpeg().replace(b"\xff\xc0", b"\0\1\2\xff\xc0", 1), RGB),
    "stray bytes after the scan": (make_jpeg()[:-2] + bytes(range(1, 40)) + b"\xff\xd9", RGB),
    "CMYK with stray bytes": (encode_image(RGB.convert("CMYK"))[:-2] + bytes(range(1, 40)) + b"\xff\xd9", RGB),
    "truncated EXIF": (encode_image(RGB, exif=b"Exif\0\0II*\0\x08\0\0\0\x09\0\x12"), RGB),
    "progressive": (encode_image(RGB, progressive=True), RGB),
    "gray": (encode_image(GRAY), GRAY),
    "cmyk": (encode_image(RGB.convert("CMYK")), RGB),
    "MPO with a second image": (encode_image(RGB, "MPO", save_all=True, append_images=[INVERTED]), RGB),
    "JPEG with trailing data": (make_jpeg() + b"a motion photograph's video", RGB),
    "16 bits": (encode_image(Image.fromarray(np.asarray(GRAY).astype(np.uint16) * 257), "PNG"), GRAY),
    "1 bit": (encode_image(GRAY.convert("1"), "PNG"), GRAY.convert("1")),
    "palette": (encode_image(RGB.quantize(), "PNG"), RGB.quantize()),
    "animated GIF": (encode_image(GRAY, "GIF", save_all=True, append_images=[INVERTED]), GRAY),
    "animated PNG": (encode_image(RGB, "PNG", save_all=True, append_images=[INVERTED]), RGB),
    "animated PNG with a fallback": (
        encode_image(INVERTED, "PNG", save_all=True, append_images=[RGB, GRAY], default_image=True),
        RGB,
    ),
    "animated WebP": (encode_image(RGB, "WEBP", save_all=True, append_images=[INVERTED]), RGB),
    "AVIF": (encode_image(RGB, "AVIF", speed=10), RGB),
    "BMP": (encode_image(RGB, "BMP"), RGB),
    "TIFF": (encode_image(RGB, "TIFF"), RGB),
    "corrupt EXIF": (encode_image(RGB, exif=b"Exif\0\0nonsense"), RGB),
    "corrupt profile": (encode_image(RGB, icc_profile=b"nonsense"), RGB),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("variant", FILES)
def test_decoded_pixels_match_browser_rendering(variant):
    data, expected = FILES[variant]
    decoded = decode_image(data)
    assert (decoded.width, decoded.height) == (120, 80)
    assert compute_mean_error(decoded.pixels, expected) < 3
    assert (
        compute_mean_error(decode_image(data, 160).pixels, expected.convert("RGB").resize((160, 160), Image.BILINEAR))
        < 3
    )


@pytest.mark.parametrize(
    ("image", "options", "level"),
    [
        (Image.new("RGBA", (8, 8), (0, 0, 0, 51)), {}, 204),
        (Image.new("LA", (8, 8), (0, 0)), {}, 255),
        (Image.new("P", (8, 8)), {"transparency": 0}, 255),
        (Image.new("RGB", (8, 8), (9, 9, 9)), {"transparency": (9, 9, 9)}, 255),
        (Image.new("I;16", (8, 8), 300), {"transparency": 300}, 255),
    ],
)
def test_transparency_is_composited_on_white(image, options, level):
    assert (decode_image(encode_image(image, "PNG", **options)).pixels == level).all()


@pytest.mark.parametrize("variant", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(variant, orientation):
    stored = np.asarray(RGB)
    flipped = {1: stored, 2: stored[:, ::-1], 3: stored[::-1, ::-1], 4: stored[::-1]}
    expected = flipped.get(orientation, flipped[{5: 1, 6: 4, 7: 3, 8: 2}.get(orientation, 1)].transpose(1, 0, 2))
    data = encode_image(RGB, variant, exif=make_exif(orientation), speed=10)
    decoded = decode_image(data)
    assert (decoded.height, decoded.width) == expected.shape[:2]
    assert compute_mean_error(decoded.pixels, Image.fromarray(expected)) < 3
    assert compute_mean_error(decode_image(data, 160).pixels, Image.fromarray(expected).resize((160, 160))) < 3


def encode_flat_png(mode, color, **options):
    return encode_image(Image.new(mode, (8, 8), color), "PNG", **options)


LINEAR = make_linear_profile()
LINEAR_GRAY = (LINEAR[:16] + b"GRAY" + LINEAR[20:]).replace(b"rTRC", b"kTRC")
LINEAR_128_IN_SRGB = 255 * (1.055 * (128 / 255) ** (1 / 2.4) - 0.055)


@pytest.mark.parametrize(
    "data",
    [
        encode_flat_png("RGB", (128, 128, 128), icc_profile=LINEAR),
        encode_flat_png("RGB", (128, 128, 128), icc_profile=LINEAR + bytes(2 << 20)),
        encode_flat_png("L", 128, icc_profile=LINEAR_GRAY),
        encode_flat_png("LA", (128, 255), icc_profile=LINEAR_GRAY),
        encode_flat_png("L", 128, icc_profile=LINEAR_GRAY, transparency=0),
        encode_image(Image.new("RGB", (8, 8), (128, 128, 128)), icc_profile=LINEAR + bytes(100_000)),
        *(
            insert_png_chunks(encode_flat_png(mode, "#808080"), make_gamma_chunk(100_000))
            for mode in ("L", "LA", "P", "RGB", "RGBA")
        ),
    ],
    ids=range(11),
)
def test_color_space_is_converted_to_srgb(data):
    for pixels in decode_image(data).pixels, *decode_with_both_resizers(data, 160):
        assert np.abs(pixels - LINEAR_128_IN_SRGB).max() <= 1


def test_profile_is_applied_before_compositing():
    assert (decode_image(encode_flat_png("RGBA", (0, 0, 0, 51), icc_profile=LINEAR)).pixels == 204).all()


@pytest.mark.parametrize(
    ("chromaticities", "expected"),
    [
        ((31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000), [200, 100, 10]),
        ((31270, 32900, 30000, 60000, 64000, 33000, 15000, 6000), [100, 200, 10]),  # Red and green are exchanged.
    ],
)
def test_png_chromaticities_are_applied(chromaticities, expected):
    chunks = make_gamma_chunk(45_455), b"cHRM" + struct.pack(">8I", *chromaticities)
    pixels = decode_image(insert_png_chunks(encode_flat_png("RGB", (200, 100, 10)), *chunks)).pixels
    assert np.abs(pixels[:, 0, 0] - expected).max() <= 1


def test_srgb_profile_is_recognized_under_any_name():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    renamed = profile.replace(*(name.encode("utf-16-be") for name in ("sRGB", "tiny")))
    assert EncodedImage(encode_image(RGB, icc_profile=renamed)).is_plain_jpeg


@pytest.mark.parametrize("progressive", [False, True])
def test_jpeg_that_lacks_any_scan_data_is_undecodable(progressive):
    data = encode_image(make_image(24, 16), progressive=progressive)
    assert {get_error_reason(data[:length]) for length in range(len(data) - 2)} == {Reason.UNDECODABLE}


def test_jpeg_pixels_equal_those_of_pillow_at_every_reduction():
    generator = np.random.default_rng(0)
    for index in range(120):
        height, width, min_side = np.geomspace(1, 300, 200).astype(int)[generator.integers(200, size=3)].tolist()
        noise = Image.fromarray(generator.integers(0, 256, (height, width, 3), np.uint8))
        mode = ("RGB", "RGB", "RGB", "L", "CMYK")[index % 5]
        data = encode_image(noise.convert(mode), subsampling=index % 3, progressive=index % 2)
        expected = Image.open(io.BytesIO(data))
        if max(width, height) >= 8:
            expected.draft(None, (min_side, min_side))
        np.testing.assert_array_equal(open_rgb(data, min_side), expected.convert("RGB"))


@pytest.mark.parametrize(
    ("variant", "target", "error"),
    [
        ("gray", "simplejpeg.decode_jpeg", MemoryError()),
        ("gray", "simplejpeg.decode_jpeg", ValueError("Insufficient memory (case 4)")),
        ("palette", "PIL.ImageFile.ImageFile.load", MemoryError()),
        ("palette", "PIL.ImageFile.ImageFile.load", OSError("out of memory when reading image file")),
    ],
)
def test_lack_of_memory_is_not_a_fault_of_the_file(monkeypatch, variant, target, error):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr(target, raise_error)
    with pytest.raises(MemoryError):
        decode_image(FILES[variant][0], 160)


def test_decoding_does_not_touch_warning_filters(monkeypatch):
    with monkeypatch.context() as patch:
        for name in ("catch_warnings", "simplefilter", "filterwarnings"):
            patch.delattr(warnings, name)
        shapes = {decode_image(data, 16).pixels.shape for data, _ in FILES.values()}
    assert shapes == {(3, 16, 16)}


def test_large_jpeg_is_decoded_at_reduced_scale():
    large = make_image(1301, 707)
    decoded = decode_image(encode_image(large), 160)
    assert (decoded.width, decoded.height) == (1301, 707)
    assert compute_mean_error(decoded.pixels, large.resize((160, 160), Image.BILINEAR)) < 1.5
    assert open_rgb(encode_image(large), min_side=160).size == (326, 177)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", Reason.UNDECODABLE),
        (b"<html><body><svg></svg>Not found", Reason.UNDECODABLE),
        (make_jpeg()[:-200], Reason.UNDECODABLE),
        (encode_image(RGB, "PNG")[:-200], Reason.UNDECODABLE),
        (encode_image(RGB, "WEBP")[:-50], Reason.UNDECODABLE),
        (b'<?xml version="1.0"?>\n<!-- drawn -->\n<svg><g></svg>', Reason.UNDECODABLE),
        (b"%!PS-Adobe-3.0 EPSF-3.0", Reason.UNSUPPORTED),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", Reason.UNSUPPORTED),
    ],
    ids=range(8),
)
def test_invalid_or_unsupported_data_raises_with_a_reason(data, reason):
    assert get_error_reason(data) is reason


@pytest.mark.parametrize("side", [11_000, 60_000])
def test_pixel_limit_is_enforced_from_the_header(side):
    data = encode_image(RGB, "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    assert get_error_reason(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]) is Reason.TOO_LARGE


@pytest.mark.filterwarnings("error")
def test_200_megapixel_jpeg_is_within_the_pixel_limit():
    def make_jpeg_with_header_size(width, height):
        return make_jpeg().replace(struct.pack(">BHH", 8, 80, 120), struct.pack(">BHH", 8, height, width))

    pillow_limit = Image.MAX_IMAGE_PIXELS
    assert EncodedImage(make_jpeg_with_header_size(16_320, 12_240)).width == 16_320
    assert get_error_reason(make_jpeg_with_header_size(60_000, 60_000)) is Reason.TOO_LARGE
    assert pillow_limit == Image.MAX_IMAGE_PIXELS


def test_is_plain_jpeg_requires_complete_baseline_unrotated_srgb():
    assert EncodedImage(make_jpeg()).is_plain_jpeg
    assert EncodedImage(encode_image(GRAY)).is_plain_jpeg
    others = [FILES[variant][0] for variant in ("progressive", "cmyk", "palette")]
    for data in [
        *others,
        make_jpeg()[:-9],
        encode_image(RGB, exif=make_exif(6)),
        encode_image(RGB, icc_profile=make_linear_profile()),
    ]:
        assert not EncodedImage(data).is_plain_jpeg


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.sampled_from(list(FILES)), st.integers(0, 700), st.binary(min_size=1, max_size=2))
def test_corrupt_file_decodes_or_raises_with_a_reason(variant, offset, replacement):
    data = FILES[variant][0]
    try:
        outcome = decode_image(data[:offset] + replacement + data[offset + len(replacement) :], 160).pixels.shape
    except UnusableError as error:
        outcome = error.reason
    assert outcome in ((3, 160, 160), Reason.UNDECODABLE, Reason.TOO_LARGE, Reason.UNSUPPORTED)


def decode_with_both_resizers(data, size):
    """Return the pixels from Pillow's resize and from the compiled kernel."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gpulinks.io.image_decode._compiled_resize", None)
        pillow_pixels = decode_image(data, size).pixels
        enable_compiled_resize()
        return pillow_pixels, decode_image(data, size).pixels


@pytest.mark.parametrize("variant", FILES)
def test_compiled_resize_matches_pillow_for_every_format(variant):
    np.testing.assert_array_equal(*decode_with_both_resizers(FILES[variant][0], 160))


def test_compiled_resize_matches_pillow_at_any_size():
    generator = np.random.default_rng(0)
    for index in range(60):
        height, width, size = np.geomspace(1, 900, 200).astype(int)[generator.integers(200, size=3)].tolist()
        noise = Image.fromarray(generator.integers(0, 256, (height, width, 3), np.uint8))
        np.testing.assert_array_equal(
            *decode_with_both_resizers(encode_image(noise, "JPEG" if index % 2 else "PNG"), size)
        )
