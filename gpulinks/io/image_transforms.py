"""Alpha compositing, color management and padding removal for decoded Pillow images."""

import io
import struct
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageCms, ImageStat

_WHITE_THRESHOLD = 240
"""The mean gray level of padding exceeds this, even with JPEG ringing."""
_PROBE_COLORS = (np.indices((6, 6, 6), np.uint8).reshape(3, 1, -1) * 45 + 20).transpose(1, 2, 0).copy()
_SRGB_TOLERANCE = 2
"""The difference in 8-bit levels between the variants of the sRGB profile."""
_SRGB_CHROMATICITIES = (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
_D50 = np.array([0.9642, 1, 0.8249])
_BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])


def convert_to_opaque(image: Image.Image, profile: bytes) -> tuple[Image.Image, bytes]:
    """Return `image` on white, in mode L, RGB or CMYK, and the ICC profile that is still to be applied to it."""
    if image.mode.startswith(("I", "F")):
        return _convert_to_8_bit(image), profile
    if not image.has_transparency_data:
        mode = image.mode if image.mode in ("L", "RGB", "CMYK") else "L" if image.mode == "1" else "RGB"
        return image if image.mode == mode else image.convert(mode), profile
    color_mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    alpha = foreground = image if image.mode == "RGBA" else image.convert("RGBA")
    if build_color_transform(profile, color_mode):
        if alpha.getchannel("A").getextrema()[0] == 255:
            return foreground.convert(color_mode), profile
        # Browsers composite in sRGB.
        foreground = convert_to_srgb(foreground.convert(color_mode), profile)
    background = Image.new("RGB", image.size, "white")
    background.paste(foreground, mask=alpha)
    return background, b""


def _convert_to_8_bit(image: Image.Image) -> Image.Image:
    # `Image.convert` clips at 255, which turns a 16-bit image white.
    values = np.asarray(image)
    scaled = np.nan_to_num(values).clip(0, 1) * 255 if image.mode == "F" else values.clip(0, 65535) >> 8
    gray = scaled.astype(np.uint8)
    if "transparency" in image.info:
        gray[values == image.info["transparency"]] = 255
    return Image.fromarray(gray)


def convert_to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """Convert the result of `convert_to_opaque` to sRGB."""
    if transform := build_color_transform(profile, image.mode):
        return transform.apply(image.convert(transform.input_mode))
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=16)
def build_color_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if `profile` is empty, has the effect of sRGB, or is invalid, which browsers also ignore."""
    if not profile:
        return None
    input_mode = "RGB" if mode == "L" and profile[16:20] == b"RGB " else mode
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), input_mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None
    # A profile's name does not identify it: "Linear sRGB" is not sRGB, and "c2" is.
    probe = Image.fromarray(_PROBE_COLORS).convert(input_mode)
    error = np.abs(np.asarray(transform.apply(probe), np.int16) - np.asarray(probe.convert("RGB")))
    return None if error.max() <= _SRGB_TOLERANCE else transform


@lru_cache(maxsize=16)
def build_rgb_profile(gamma: float, chromaticities: tuple[float, ...]) -> bytes:
    """Return an ICC profile for the decoding exponent `gamma`, or no bytes if `chromaticities` are degenerate.

    `chromaticities` has x and y of the white point, red, green and blue. If it is empty, they are those of sRGB.
    """
    xy = np.reshape(chromaticities or _SRGB_CHROMATICITIES, (4, 2)).T
    white, primaries = np.hsplit(np.vstack([xy, 1 - xy.sum(0)]), [1])
    if white[1] <= 0 or abs(np.linalg.det(primaries)) < 1e-3 or xy.max() > 1 or (_BRADFORD @ white <= 0).any():
        return b""
    adaptation = np.linalg.solve(_BRADFORD, (_BRADFORD @ _D50)[:, None] / (_BRADFORD @ white) * _BRADFORD)
    colorants = (adaptation @ primaries * np.linalg.solve(primaries, white).T).T
    # Files state a gamma of 2.2 to mean sRGB's curve.
    curve = (2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045) if abs(gamma - 2.2) < 0.05 else (gamma, 1, 0, 0, 0)
    tags = {b"wtpt": b"XYZ \0\0\0\0" + _pack_fixed_point(_D50)}
    for channel, colorant in zip((b"r", b"g", b"b"), colorants, strict=True):
        tags[channel + b"XYZ"] = b"XYZ \0\0\0\0" + _pack_fixed_point(colorant)
        tags[channel + b"TRC"] = b"para\0\0\0\0\0\x03\0\0" + _pack_fixed_point(curve)
    table, offset = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for signature, content in tags.items():
        table += struct.pack(">4sII", signature, offset, len(content))
        offset += len(content)
    header = struct.pack(">I4xI12s12x4s28x12s48x", offset, 4 << 24, b"mntrRGB XYZ ", b"acsp", _pack_fixed_point(_D50))
    return header + table + b"".join(tags.values())


def _pack_fixed_point(values: ArrayLike) -> bytes:
    return np.round(np.clip(values, -32767, 32767) * 65536).astype(">i4").tobytes()


def crop_padding(image: Image.Image, original_size: tuple[int, int]) -> Image.Image:
    """Crop img2dataset's white padding from the square `image`, whose size before resizing was `original_size`."""
    scale = image.width / max(original_size)
    width, height = (max(1, round(side * scale)) for side in original_size)
    left, top = (image.width - width) // 2, (image.height - height) // 2
    box = (left, top, left + width, top + height)
    # img2dataset's crop and stretch modes also produce squares, but without padding.
    return image.crop(box) if width != height and _is_white_outside(image, box) else image


def _is_white_outside(image: Image.Image, box: tuple[int, int, int, int]) -> bool:
    left, top, right, bottom = box
    width, height = image.size
    margins = [(0, 0, width, top), (0, bottom, width, height), (0, 0, left, height), (right, 0, width, height)]
    crops = [image.crop(margin) for margin in margins if margin[0] < margin[2] and margin[1] < margin[3]]
    return all(ImageStat.Stat(crop.convert("L")).mean[0] > _WHITE_THRESHOLD for crop in crops)
