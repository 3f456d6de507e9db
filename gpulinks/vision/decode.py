"""Decoding images to tensors: one at a time with Pillow, or JPEG batches on the device."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from io import BytesIO, TextIOBase
from os import PathLike
from typing import IO, TypeAlias

import torch
from PIL import Image
from torch import Tensor, nn
from upath import UPath

from gpulinks.errors import InputError, MissingDependencyError, SettingsError, UnusableError
from gpulinks.io.files import read_bounded
from gpulinks.io.image_decode import IMAGE_SIZE, EncodedImage, decode_image
from gpulinks.storage import Location, resolve_path
from gpulinks_kernels.checks import describe_value

AnyImage: TypeAlias = Location | bytes | bytearray | memoryview | IO[bytes] | Image.Image | Tensor

# Limits the full-size pixels on the device: 256 images of 640 x 480, which take 15 bytes per pixel during resizing.
_MAX_BATCH_PIXELS = 80_000_000


def read_image(path_or_bytes: AnyImage, size: int | None = None) -> Tensor:
    """Decode an image as a browser renders it on white: uint8 [3, H, W], or [3, size, size] if `size` is given.

    `path_or_bytes` may also be an open binary file, a Pillow image or a uint8 [3, H, W] tensor. For a file, `size=160`
    returns exactly the pixels that a run uses. Raises `InputError` for a missing or undecodable file.
    """
    check_image_size(size)
    image = to_path_or_bytes(path_or_bytes)
    if isinstance(image, bytes):
        return torch.from_numpy(decode_image(image, size).pixels)
    try:
        with resolve_path(image).open("rb") as stream:
            return read_image(stream, size)
    except OSError as error:
        raise InputError(f"can't read {image}: {error.strerror or type(error).__name__}") from error
    except UnusableError as error:
        raise UnusableError(error.reason, f"{image}: {error.detail}") from error


def to_path_or_bytes(image: AnyImage) -> Location | bytes:
    """Return a path unchanged, and any in-memory image as encoded bytes."""
    if isinstance(image, Tensor) and image.dtype == torch.uint8 and image.ndim == 3 and len(image) == 3:
        image = Image.fromarray(image.permute(1, 2, 0).cpu().numpy())
    if isinstance(image, Image.Image):
        stream = BytesIO()
        png_compatible = image.convert("RGB") if image.mode in ("CMYK", "YCbCr", "HSV", "F") else image
        png_compatible.save(stream, "PNG", compress_level=0, exif=image.getexif())
        return stream.getvalue()
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, str | PathLike | UPath):
        return image
    if isinstance(image, Tensor | TextIOBase) or not hasattr(image, "read"):
        raise InputError(f"image must be a path, bytes, a Pillow image or uint8 [3, H, W], got {describe_value(image)}")
    return read_bounded(image)


def check_image_size(size: int | None) -> None:
    if size is not None and (not hasattr(size, "__index__") or size < 1):
        raise SettingsError(f"size must be an integer >= 1 (pixels), got {size!r}")


class DeviceDecoder:
    """Batched JPEG decoding and resizing on `device`: nvJPEG on CUDA, libjpeg on the CPU.

    Files that the device cannot decode fall back to Pillow, which raises `UnusableError` if it also fails.
    """

    def __init__(self, device: torch.device | str) -> None:
        self.device = torch.device(device)
        try:
            from torchcodec.decoders import decode_jpeg

            # A build without nvJPEG rejects every file. Detect it here, so that it is not mistaken for corrupt input.
            decode_jpeg([_encode_blank_jpeg()], mode="RGB", device=self.device)
        except (ImportError, RuntimeError) as error:
            raise MissingDependencyError(
                f"vision.decoder=device needs torchcodec 0.16 or later, built for {self.device.type}: {error!s:.200}. "
                "Install gpulinks with its `vision` extra, or disable it: --set vision.decoder=pillow"
            ) from error
        self._decode_jpeg = decode_jpeg

    def __call__(self, files: Sequence[bytes], sizes: Sequence[tuple[int, int] | None] | None = None) -> Tensor:
        """N encoded images -> uint8 [N, 3, 160, 160] on the device.

        `sizes`, if the headers are already parsed, has (width, height) for each plain JPEG and None for other files.
        """
        sizes = [_get_plain_jpeg_size(file) for file in files] if sizes is None else sizes
        pixels = torch.empty(len(files), 3, IMAGE_SIZE, IMAGE_SIZE, dtype=torch.uint8, device=self.device)
        remaining_rows = set(range(len(files)))
        for rows in _split_into_batches(sizes):
            images_by_shape: defaultdict[torch.Size, dict[int, Tensor]] = defaultdict(dict)
            for row, image in zip(rows, self._decode_batch([files[row] for row in rows]), strict=True):
                if image is not None:
                    images_by_shape[image.shape][row] = image
            for images in images_by_shape.values():
                pixels[list(images)] = _resize_images(torch.stack(list(images.values())))
                remaining_rows -= images.keys()
        for row in sorted(remaining_rows):
            pixels[row] = read_image(files[row], IMAGE_SIZE)
        return pixels

    def _decode_batch(self, files: list[bytes]) -> list[Tensor | None]:
        """Return uint8 [3, H, W], or None, per file. One invalid file fails the whole call, so bisect on failure."""
        try:
            return list(self._decode_jpeg(files, mode="RGB", device=self.device))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            middle = len(files) // 2
            return self._decode_batch(files[:middle]) + self._decode_batch(files[middle:]) if middle else [None]


def _encode_blank_jpeg() -> bytes:
    stream = BytesIO()
    Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE)).save(stream, "JPEG")
    return stream.getvalue()


def _get_plain_jpeg_size(file: bytes) -> tuple[int, int] | None:
    image = EncodedImage(file)
    return (image.width, image.height) if image.is_plain_jpeg else None


def _split_into_batches(sizes: Sequence[tuple[int, int] | None]) -> Iterator[list[int]]:
    """Yield the indexes of the sizes that are not None, in batches of at most `_MAX_BATCH_PIXELS`."""
    rows: list[int] = []
    pixel_count = 0
    for row, size in enumerate(sizes):
        # An oversized image goes to Pillow, which can decode at 1/8 scale; the device decoder cannot.
        if size is None or size[0] * size[1] > _MAX_BATCH_PIXELS:
            continue
        if pixel_count + size[0] * size[1] > _MAX_BATCH_PIXELS:
            yield rows
            rows, pixel_count = [], 0
        rows.append(row)
        pixel_count += size[0] * size[1]
    if rows:
        yield rows


def _resize_images(images: Tensor) -> Tensor:
    """uint8 [B, 3, H, W] -> uint8 [B, 3, 160, 160], through float32: CUDA has no antialiased integer resize."""
    resized = nn.functional.interpolate(images.float(), (IMAGE_SIZE, IMAGE_SIZE), mode="bilinear", antialias=True)
    return resized.round_().to(torch.uint8)
