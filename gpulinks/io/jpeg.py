"""JPEG files: the header, and decoding at 1/1, 1/2, 1/4 or 1/8 scale with libjpeg-turbo.

Pillow's header parser is not used, because its pixel limit and its warnings are process-wide.
"""

import re
import struct

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image

from gpulinks.errors import Reason, UnusableError
from gpulinks.io.image_metadata import EmbeddedMetadata

END_MARKER = b"\xff\xd9"
_SEGMENT_MARKER = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")
_SCAN_HEADER = re.compile(rb"\xff\xda\0(?:\x08\x01(..)|\x0a\x02(.{4})|\x0c\x03(.{6})|\x0e\x04(.{8}))(...)", re.DOTALL)
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_TABLE_MARKERS = (0xC4, 0xCC, 0xDB, 0xDD, 0xE0, 0xEE)
"""Huffman, arithmetic and quantization tables, the restart interval, and the JFIF and Adobe color spaces."""
_MODES = {1: "L", 3: "RGB", 4: "CMYK"}
_COLOR_SPACES = {"L": "GRAY", "RGB": "RGB", "CMYK": "CMYK", "RGBX": "RGBX"}
_XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"


class JpegFile:
    def __init__(self, data: bytes) -> None:
        self.metadata = EmbeddedMetadata()
        self._data = data
        self._segments = [data[:2]]
        """The header without metadata and stray bytes, so that libjpeg sees exactly the frame that is parsed here."""
        frames, profile_parts, resource_parts, offset = [], [], [], 2
        while (match := _SEGMENT_MARKER.search(data, offset)) and (marker := data[match.start() + 1]) != 0xDA:
            start = match.start()
            offset = start + 2 + max(2, int.from_bytes(data[start + 2 : start + 4]))
            if marker in _TABLE_MARKERS:
                self._segments.append(data[start:offset])
            elif marker in _FRAME_MARKERS:
                self._segments.append(data[start:offset])
                frames.append(data[start + 1 : offset])
            elif data.startswith(b"Exif\0\0", start + 4):
                self.metadata.exif = self.metadata.exif or data[start + 4 : offset]
            elif data.startswith(_XMP_PREFIX, start + 4):
                self.metadata.xmp = data[start + 4 : offset]
            elif data.startswith(b"ICC_PROFILE\0", start + 4):
                profile_parts.append(data[start + 16 : offset])  # A sequence number, a count and the data.
            elif data.startswith(b"Photoshop 3.0\0", start + 4):
                resource_parts.append(data[start + 18 : offset])
        frame = frames[0] if match and len(frames) == 1 else b""
        frame_marker, height, width, self._component_count = struct.unpack_from(">B3xHHB", frame.ljust(9, b"\0"))
        if not (match and width and height and self._component_count in _MODES):
            raise UnusableError(Reason.UNDECODABLE, "the header is damaged")
        self.size, self.mode = (width, height), _MODES[self._component_count]
        self.is_baseline = frame_marker in (0xC0, 0xC1) and frame[3] == 8
        self._is_lossless = frame_marker & 3 == 3
        self._scan_start = match.start()
        self.metadata.icc_profile = b"".join(part[2:] for part in sorted(profile_parts))
        self.metadata.iptc = b"".join(resource_parts)

    def select_reduction(self, min_side: int | None) -> int:
        """Return the largest of 1, 2, 4 and 8 that divides no side to less than `min_side`."""
        # Below 8 pixels, several of libjpeg's scales give the same size, and simplejpeg selects the scale by size.
        if not min_side or self._is_lossless or max(self.size) < 8:
            return 1
        return next((factor for factor in (8, 4, 2) if min(self.size) >= factor * min_side), 1)

    def decode_array(self, reduction: int, mode: str) -> NDArray[np.uint8]:
        """Return uint8 [H, W, len(mode)]. `mode` is `self.mode`, or RGBX unless that is CMYK."""
        width, height = (-(-side // reduction) for side in self.size)
        stream = b"".join([*self._segments, memoryview(self._data)[self._scan_start :]])
        lacks_end_marker = self._data.rfind(END_MARKER, self._scan_start) < 0
        if lacks_end_marker and not self._has_all_scans():
            raise UnusableError(Reason.UNDECODABLE, "image file is truncated")
        try:
            # Strict decoding also verifies that the scan data is complete without the end marker.
            terminated = stream + END_MARKER if lacks_end_marker else stream
            pixels = simplejpeg.decode_jpeg(terminated, _COLOR_SPACES[mode], min_height=height, min_width=width)
        except ValueError as error:
            if "memory" in str(error).lower():
                raise MemoryError(str(error)) from error
            if lacks_end_marker:
                raise UnusableError(Reason.UNDECODABLE, "image file is truncated") from error
            # Like browsers, Pillow's decoder continues after recoverable errors, and accepts any chroma subsampling.
            image = Image.frombytes(self.mode, (width, height), stream, "jpeg", self.mode, "", reduction, 0)
            pixels = np.asarray(image.convert(mode)).reshape(height, width, -1)
        return ~pixels if mode == "CMYK" else pixels  # Adobe's convention

    def decode_image(self, reduction: int) -> Image.Image:
        pixels = self.decode_array(reduction, self.mode)
        return Image.frombuffer(self.mode, (pixels.shape[1], pixels.shape[0]), pixels, "raw", self.mode, 0, 1)

    def _has_all_scans(self) -> bool:
        """Whether the scans reach the last bit of each component's 64 coefficients. libjpeg does not check this."""
        coefficients: set[tuple[int, int]] = set()
        for *selectors, (first, last, bit_positions) in set(_SCAN_HEADER.findall(self._data, self._scan_start)):
            if not bit_positions & 15:
                indexes = range(first, min(last, 63) + 1)
                coefficients.update((component, index) for component in b"".join(selectors)[::2] for index in indexes)
        return len(coefficients) >= 64 * self._component_count
