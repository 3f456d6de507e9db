"""Conversion of any image file to a JPEG that every decoder renders as a browser renders the original."""

import io

from PIL import Image

from gpulinks.io.image_decode import EncodedImage


def convert_to_jpeg(file: bytes, max_shorter_side: int | None) -> bytes:
    """Return `file` itself if it is a plain JPEG that needs no downscaling. Raises `UnusableError`."""
    encoded = EncodedImage(file)
    scale = (max_shorter_side or float("inf")) / min(encoded.width, encoded.height)
    if scale >= 1:
        if encoded.is_plain_jpeg:
            return file
        image = encoded.decode_rgb()
    else:
        size = round(encoded.width * scale), round(encoded.height * scale)
        image = encoded.decode_rgb(min_side=max_shorter_side).resize(size, Image.Resampling.BICUBIC)
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=95, subsampling=0, icc_profile=None, exif=b"")
    return buffer.getvalue()
