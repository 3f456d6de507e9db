"""Decode an image file to the pixels that a browser displays. The header, not the name, determines the format."""

import errno
import importlib
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile
from PIL.TiffImagePlugin import TiffImageFile

from gpulinks.errors import Reason, UnusableError
from gpulinks.io.clip_files import CropSpec
from gpulinks.io.file_types import detect_image_format, detect_unsupported_format, is_html
from gpulinks.io.image_metadata import EmbeddedMetadata
from gpulinks.io.image_transforms import build_color_transform, convert_to_opaque, convert_to_srgb, crop_padding
from gpulinks.io.jpeg import END_MARKER, JpegFile
from gpulinks.io.png import split_png
from gpulinks.io.svg import SvgFile, is_svg
from gpulinks.io.tiff import IPTC_TAG, clean_tiff

IMAGE_SIZE = 160
"""A run resizes every image to a square with this side length, in pixels."""
MAX_PIXELS = 120_000_000
MAX_JPEG_PIXELS = 260_000_000
"""For baseline JPEG, which is decoded at 1/8 scale. Phone cameras produce 200-megapixel images."""

Box = tuple[float, float, float, float]
_compiled_resize: Callable[[NDArray[np.uint32], int, Box], NDArray[np.uint8]] | None = None

_PILLOW_PLUGINS = {name.upper(): name for name in ("Avif", "Bmp", "Gif", "Ico", "Png", "Tiff", "WebP")}
_MAX_COPIED_PIXELS = 16 << 20
_ORIENTATION_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True, slots=True)
class DecodedImage:
    pixels: NDArray[np.uint8]
    """uint8 [3, H, W]"""
    width: int
    """The width before resizing and after EXIF rotation."""
    height: int


class EncodedImage:
    """An image file with a parsed header. Decode it at most once.

    Construction and decoding raise `UnusableError` for a fault of the file, and `MemoryError` for a lack of memory.
    """

    def __init__(self, data: bytes, original_size: tuple[int, ...] | None = None) -> None:
        """`original_size` is the (width, height) before img2dataset resized and possibly padded the image.

        A third element is the EXIF orientation that img2dataset removed from the file without applying it.
        """
        self._data, self._original_size = data, original_size
        with _translate_decode_errors():
            self._file, self.metadata = _open_file(data)
        # Pillow applies the orientation of a TIFF itself.
        self.orientation = 1 if detect_image_format(data) == "TIFF" else self.metadata.read_orientation()
        width, height, *removed_orientation = original_size or self._file.size
        if self.orientation == 1 and removed_orientation:
            self.orientation = removed_orientation[0]
        self.width, self.height = (height, width) if self.orientation >= 5 else (width, height)

    @property
    def is_plain_jpeg(self) -> bool:
        """Whether any JPEG decoder gives the correct pixels: complete, baseline, unrotated, and grayscale or sRGB."""
        return (
            isinstance(self._file, JpegFile)
            and self._file.is_baseline
            and not self._original_size
            and self._data.endswith(END_MARKER)
            and self._needs_only_resizing(self._file.mode, self.metadata.icc_profile)
        )

    def decode_rgb(self, size: int | None = None, min_side: int | None = None) -> Image.Image:
        """Resize to `size` x `size`. Without `size`, a JPEG or SVG may be downscaled, but no side below `min_side`."""
        with _translate_decode_errors():
            return self._postprocess_image(*self._load_opaque(size or min_side), size)

    def decode_pixels(self, size: int | None = None) -> NDArray[np.uint8]:
        """Return uint8 [3, size, size], or [3, H, W] if `size` is None."""
        file, resize = self._file, _compiled_resize
        with _translate_decode_errors():
            if (
                size
                and resize
                and isinstance(file, JpegFile)
                and not self._get_unpadded_size()
                and self._needs_only_resizing(file.mode, self.metadata.icc_profile)
            ):
                reduction, box = _select_reduction(file, size)
                return resize(file.decode_array(reduction, "RGBX").view(np.uint32)[..., 0], size, box)
            image, profile, box = self._load_opaque(size)
            is_small = image.width * image.height <= _MAX_COPIED_PIXELS
            if size and resize and is_small and self._needs_only_resizing(image.mode, profile):
                packed = (image if image.mode == "RGB" else image.convert("RGB")).tobytes("raw", "RGBX")
                return resize(np.frombuffer(packed, np.uint32).reshape(image.height, -1), size, box)
            image = self._postprocess_image(image, profile, box, size)
        # "RGB;L" is line-interleaved, so the transpose copies contiguous rows.
        rows = np.frombuffer(image.tobytes("raw", "RGB;L"), np.uint8).reshape(image.height, 3, image.width)
        return rows.transpose(1, 0, 2).copy()

    def decode_with_crop(self, size: int, spec: CropSpec) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        """Return uint8 [3, size, size] and the crop of `spec`, from one decoding."""
        with _translate_decode_errors():
            # A JPEG that is reduced further gives visibly different embeddings than its full decoding.
            loaded = self._load_opaque(2 * max(size, spec.size))
            pixels = np.asarray(self._postprocess_image(*loaded, size)).transpose(2, 0, 1).copy()
            return pixels, spec.crop_image(self._postprocess_image(*loaded, None))

    def _get_unpadded_size(self) -> tuple[int, int] | None:
        width, height = self._file.size
        return (self._original_size[0], self._original_size[1]) if self._original_size and width == height else None

    def _load_opaque(self, min_side: int | None) -> tuple[Image.Image, bytes, Box]:
        """Return the opaque image, its ICC profile and its content box, which is fractional for some reduced JPEGs."""
        file, unpadded_size, box = self._file, self._get_unpadded_size(), None
        if isinstance(file, JpegFile):
            reduction, box = _select_reduction(file, None if unpadded_size else min_side)
            image = file.decode_image(reduction)
        elif isinstance(file, SvgFile):
            image = _load_first_frame(_open_with_pillow(file.render_png(min_side), "PNG"))
        else:
            image = _load_first_frame(file)
        image, profile = convert_to_opaque(image, self.metadata.icc_profile)
        if unpadded_size:
            image, box = crop_padding(image, unpadded_size), None
        return image, profile, box or (0, 0, *image.size)

    def _needs_only_resizing(self, mode: str, profile: bytes) -> bool:
        return self.orientation == 1 and mode != "CMYK" and not build_color_transform(profile, mode)

    def _postprocess_image(self, image: Image.Image, profile: bytes, box: Box, size: int | None) -> Image.Image:
        if size:
            # Horizontal pass, then vertical. In a single call, the order depends on the Pillow version.
            image = image.resize((size, image.height), Image.Resampling.BILINEAR, (0, 0, box[2], image.height))
            image = image.resize((size, size), Image.Resampling.BILINEAR, (0, 0, size, box[3]))
        # Rotation and color conversion are last, when the image is smallest.
        if self.orientation > 1:
            image = image.transpose(_ORIENTATION_TRANSPOSES[self.orientation])
        return convert_to_srgb(image, profile)


def enable_compiled_resize() -> None:
    """Resize with Numba in this process. The pixels are identical; loading amortizes over a few thousand images."""
    global _compiled_resize
    if _compiled_resize is None:
        from gpulinks_kernels.resize import resize

        # Compile now, so that compilation does not count against an image's timeout.
        resize(np.zeros((1, 1), np.uint32), 1, (0, 0, 1, 1))
        _compiled_resize = resize


def decode_image(data: bytes, size: int | None = None) -> DecodedImage:
    """Decode the file `data`. With `size=IMAGE_SIZE`, the pixels are exactly those of a run."""
    image = EncodedImage(data)
    return DecodedImage(image.decode_pixels(size), image.width, image.height)


def open_rgb(data: bytes, min_side: int | None = None) -> Image.Image:
    """Decode `data` with its aspect ratio preserved. A large JPEG is downscaled, but no side below `min_side`."""
    return EncodedImage(data).decode_rgb(min_side=min_side)


def remove_padding(data: bytes, original_size: tuple[int, ...] | None) -> bytes:
    """Return a PNG file that is upright and without img2dataset's padding, or `data` itself if it already is."""
    if original_size is None:
        return data
    stored, restored = EncodedImage(data), EncodedImage(data, original_size)
    image = restored.decode_rgb()
    if image.size == (stored.width, stored.height) and restored.orientation == stored.orientation:
        return data
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1, icc_profile=None, exif=b"")
    return file.getvalue()


def _open_file(data: bytes) -> tuple[JpegFile | SvgFile | ImageFile.ImageFile, EmbeddedMetadata]:
    image_format = detect_image_format(data)
    if image_format is None and is_svg(data):
        return SvgFile(data), EmbeddedMetadata()
    if image_format is None:
        if unsupported_format := detect_unsupported_format(data):
            raise UnusableError(Reason.UNSUPPORTED, f"{unsupported_format} files are not decoded")
        description = "an empty file" if not data else "an HTML page" if is_html(data) else "no known format"
        raise UnusableError(Reason.UNDECODABLE, f"not an image: {description}")
    if image_format == "JPEG":
        jpeg = JpegFile(data)
        _check_pixel_count(jpeg.size, MAX_JPEG_PIXELS if jpeg.is_baseline else MAX_PIXELS)
        return jpeg, jpeg.metadata
    if image_format == "PNG":
        data, metadata = split_png(data)
        return _open_with_pillow(data, image_format), metadata
    image = _open_with_pillow(clean_tiff(data) if image_format == "TIFF" else data, image_format)
    blocks = [image.info.get(key) for key in ("icc_profile", "exif", "xmp")]
    if isinstance(image, TiffImageFile):
        blocks[1] = data  # EXIF is a TIFF directory.
        blocks.append(image.tag_v2.get(IPTC_TAG))
    return image, EmbeddedMetadata(*(block if isinstance(block, bytes) else b"" for block in blocks))


def _open_with_pillow(data: bytes, image_format: str) -> ImageFile.ImageFile:
    """Bypass `Image.open`, which warns at Pillow's process-wide pixel limit."""
    name = _PILLOW_PLUGINS[image_format]
    file_class = getattr(importlib.import_module(f"PIL.{name}ImagePlugin"), f"{name}ImageFile")
    try:
        image = file_class(io.BytesIO(data))
    except SyntaxError as error:
        raise UnusableError(Reason.UNDECODABLE, "the header is damaged") from error
    except OSError:
        if image_format == "WEBP":
            # libwebp reports a failed allocation of its two canvases like a damaged file. This raises `MemoryError`.
            size = _read_webp_size(data)
            _check_pixel_count(size, MAX_PIXELS)
            np.empty((2, *size), np.uint32)
        raise
    _check_pixel_count(image.size, MAX_PIXELS)
    return image


def _read_webp_size(data: bytes) -> tuple[int, int]:
    offset, bit_count, stride = {b"VP8X": (24, 24, 24), b"VP8L": (21, 14, 14)}.get(data[12:16], (26, 14, 16))
    bits, mask = int.from_bytes(data[offset : offset + 6], "little"), (1 << bit_count) - 1
    addend = data[12:16] != b"VP8 "
    return (bits & mask) + addend, (bits >> stride & mask) + addend


def _check_pixel_count(size: tuple[int, int], limit: int) -> None:
    if size[0] * size[1] > limit:
        raise UnusableError(Reason.TOO_LARGE, f"{size[0]} x {size[1]} is more than {limit:,} pixels")


def _load_first_frame(image: ImageFile.ImageFile) -> Image.Image:
    if image.info.get("default_image"):
        image.seek(1)  # The first image of an APNG may be a fallback that is not part of the animation.
    image.load()
    return image


def _select_reduction(jpeg: JpegFile, min_side: int | None) -> tuple[int, Box]:
    """Return the factor by which to reduce `jpeg` during decoding, and the content box of the result."""
    reduction = jpeg.select_reduction(min_side)
    return reduction, (0, 0, jpeg.size[0] / reduction, jpeg.size[1] / reduction)


@contextmanager
def _translate_decode_errors() -> Iterator[None]:
    try:
        yield
    except (UnusableError, MemoryError, ImportError):
        raise
    except Image.DecompressionBombError as error:
        raise UnusableError(Reason.TOO_LARGE, f"too many pixels: {error}") from error
    except Exception as error:  # Pillow's decoders raise many exception types on corrupt files.
        if getattr(error, "errno", None) in (errno.ENOMEM, errno.EAGAIN) or "out of memory" in str(error).lower():
            raise MemoryError(str(error)) from error
        raise UnusableError(Reason.UNDECODABLE, str(error) or type(error).__name__) from error
