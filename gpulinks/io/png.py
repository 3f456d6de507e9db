"""Separates a PNG file's metadata from its pixel data. Pillow rejects files for faults in metadata; browsers don't."""

import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress

from gpulinks.errors import Reason, UnusableError
from gpulinks.io.image_metadata import EmbeddedMetadata
from gpulinks.io.image_transforms import build_rgb_profile

MAX_PROFILE_BYTES = 16 << 20
_MAX_TEXT_BYTES = 1 << 20
_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"IDAT", b"fdAT", b"fcTL", b"IEND")
_OPTIONAL_CHUNKS = (b"tRNS", b"acTL", b"iCCP", b"sRGB", b"gAMA", b"cHRM", b"eXIf")
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_XMP_KEYWORD, _DESCRIPTION_KEYWORD = b"XML:com.adobe.xmp", b"Description"


def split_png(data: bytes) -> tuple[bytes, EmbeddedMetadata]:
    """Return a PNG file with only the chunks that determine the samples, and the metadata of the others."""
    pixel_chunks: list[bytes | memoryview] = [data[:8]]
    contents: dict[bytes, bytes] = {}
    texts: dict[bytes, bytes] = {}
    for chunk_type, chunk in _iter_chunks(data):
        if chunk_type in _PIXEL_CHUNKS:
            pixel_chunks.append(chunk)
        elif zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
            continue
        elif chunk_type in _OPTIONAL_CHUNKS and chunk_type not in contents:
            content = contents[chunk_type] = bytes(chunk[8:-4])
            if chunk_type == b"tRNS" or (chunk_type == b"acTL" and 0 < int.from_bytes(content[:4]) < 1 << 31):
                pixel_chunks.append(chunk)
        elif chunk_type in _TEXT_CHUNKS:
            keyword, _, content = bytes(chunk[8:-4]).partition(b"\0")
            if keyword in (_XMP_KEYWORD, _DESCRIPTION_KEYWORD) and keyword not in texts:
                texts[keyword] = _read_text(chunk_type, content)
    xmp, text = texts.get(_XMP_KEYWORD, b""), texts.get(_DESCRIPTION_KEYWORD, b"")
    return b"".join(pixel_chunks), EmbeddedMetadata(_read_profile(contents), contents.get(b"eXIf", b""), xmp, text=text)


def _iter_chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Yield each chunk's type, and the chunk with its length and checksum."""
    view, start, chunk_type = memoryview(data), 8, b""
    while start + 8 <= len(data) and chunk_type != b"IEND":
        length, chunk_type = struct.unpack_from(">I4s", data, start)
        yield chunk_type, view[start : start + length + 12]
        start += length + 12


def _read_text(chunk_type: bytes, content: bytes) -> bytes:
    if chunk_type == b"iTXt":
        text = content[2:].split(b"\0", 2)[-1]  # Two compression bytes, the language and the translated keyword.
        return _decompress_prefix(text, _MAX_TEXT_BYTES) if content.startswith(b"\x01") else text
    return _decompress_prefix(content[1:], _MAX_TEXT_BYTES) if chunk_type == b"zTXt" else content


def _read_profile(contents: dict[bytes, bytes]) -> bytes:
    """Return the ICC profile for the color chunks, in the specification's order of precedence. Empty means sRGB."""
    profile = _decompress_prefix(contents.get(b"iCCP", b"").partition(b"\0")[2][1:], MAX_PROFILE_BYTES + 1)
    if len(profile) > MAX_PROFILE_BYTES:
        raise UnusableError(Reason.TOO_LARGE, f"its ICC profile is larger than {MAX_PROFILE_BYTES >> 20} MiB")
    encoding_gamma = int.from_bytes(contents.get(b"gAMA", b"")[:4]) / 1e5
    if profile or b"sRGB" in contents or not 0.01 <= encoding_gamma <= 100:
        return profile
    chromaticities = contents.get(b"cHRM", b"")
    coordinates = struct.unpack(">8I", chromaticities) if len(chromaticities) == 32 else ()
    return build_rgb_profile(1 / encoding_gamma, tuple(value / 1e5 for value in coordinates))


def _decompress_prefix(compressed: bytes, max_bytes: int) -> bytes:
    with suppress(zlib.error):
        return zlib.decompressobj().decompress(compressed, max_bytes)
    return b""
