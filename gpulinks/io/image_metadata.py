"""The orientation and the description in an image's EXIF, XMP and IPTC blocks. A damaged block counts as absent.

Pillow's EXIF parser is not used: it reports damage through `warnings`, which a thread can't silence for itself alone.
"""

import html
import json
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_DESCRIPTION_TAG, _MAKE_TAG, _MODEL_TAG, _ORIENTATION_TAG = 0x010E, 0x010F, 0x0110, 0x0112
_MAX_DESCRIPTION_LENGTH = 1 << 16
_IPTC_RESOURCE = re.compile(rb"8BIM\x04\x04(.)", re.DOTALL)
_IPTC_CAPTION = b"\x1c\x02\x78"
_XMP_ATTRIBUTE = re.compile(rb"""\sdc:description\s*=\s*(?:"([^"<]*)"|'([^'<]*)')""")
_XMP_ITEM = re.compile(rb"<rdf:li\b([^<>]*)>([^<]*)")
# Text that cameras and editors write by themselves, including file names.
_DEFAULT_DESCRIPTION = re.compile(
    r"""\W*(?:(?:\w+\W+){0,2}digital\ (?:still\ )?(?:camera|image)|\w+\ dsc|dcim\b.*|<?samsung\b.*>|samsung\ csc
    |default|untitled|screenshot|my\ beautiful\ picture|exif_jpeg\w*|(?:processed|created|made)\ with\ .{1,40}
    |sdr|hdr\w*|dav|mde|cof|btr?|smart|oplus_\d+|(?:img|dsc[nf]?|p)?[\d\W_]*+|\S+\.(?:jpe?g|png|tiff?|dng))\W*""",
    re.IGNORECASE | re.VERBOSE,
)
_EXIFREAD_ORIENTATIONS = {
    "Mirrored horizontal": 2,
    "Rotated 180": 3,
    "Mirrored vertical": 4,
    "Mirrored horizontal then rotated 90 CCW": 5,
    "Rotated 90 CW": 6,
    "Mirrored horizontal then rotated 90 CW": 7,
    "Rotated 90 CCW": 8,
}


@dataclass(slots=True)
class EmbeddedMetadata:
    icc_profile: bytes = b""
    exif: bytes = b""
    xmp: bytes = b""
    iptc: bytes = b""
    text: bytes = b""
    """The description in the format's own syntax, such as a PNG text chunk."""

    def read_orientation(self) -> int:
        """Return the EXIF orientation, 1 to 8. Browsers ignore the one in XMP."""
        for tag, value in _iter_exif_fields(self.exif):
            if tag == _ORIENTATION_TAG:
                return value if isinstance(value, int) and 1 <= value <= 8 else 1
        return 1

    def read_description(self) -> str | None:
        """Return the first description in XMP, IPTC, EXIF and `text` that is not a camera's or an editor's default."""
        if not (self.exif or self.xmp or self.iptc or self.text):
            return None
        fields = {tag: _decode_text(value) for tag, value in _iter_exif_fields(self.exif) if isinstance(value, bytes)}
        camera_words = set(f"{fields.get(_MAKE_TAG, '')} {fields.get(_MODEL_TAG, '')}".lower().split())
        for text in (
            html.unescape(_decode_text(_find_xmp_description(self.xmp))),
            _decode_text(_find_iptc_caption(self.iptc)),
            fields.get(_DESCRIPTION_TAG, ""),
            _decode_text(self.text),
        ):
            is_default = len(text) < 100 and _DEFAULT_DESCRIPTION.fullmatch(text)
            if not is_default and not set(text.lower().split()) <= camera_words:
                return text
        return None


def parse_img2dataset_orientation(exif_field: Any) -> int:
    """Return the orientation in img2dataset's `exif` field. It re-encodes images unrotated and without their EXIF."""
    if isinstance(exif_field, str) and "Image Orientation" in exif_field:
        with suppress(ValueError, RecursionError):
            exif_field = json.loads(exif_field)
    name = exif_field.get("Image Orientation") if isinstance(exif_field, dict) else None
    return _EXIFREAD_ORIENTATIONS.get(str(name), 1)


def _decode_text(value: bytes) -> str:
    """Files hold UTF-8 or Windows-1252, whatever their specification says."""
    value = value.partition(b"\0")[0]
    try:
        return value.decode()[:_MAX_DESCRIPTION_LENGTH].strip()
    except UnicodeDecodeError:
        return value.decode("cp1252", "replace")[:_MAX_DESCRIPTION_LENGTH].strip()


def _iter_exif_fields(exif: bytes) -> Iterator[tuple[int, int | bytes]]:
    """Yield the tag and the value of the description, make, model and orientation in the first directory."""
    if not exif:
        return
    tiff = exif.removeprefix(b"Exif\0\0")
    order = {b"II": "<", b"MM": ">"}.get(tiff[:2])
    remaining_tags = {_DESCRIPTION_TAG, _MAKE_TAG, _MODEL_TAG, _ORIENTATION_TAG}
    with suppress(struct.error):
        if order:
            (start,) = struct.unpack_from(f"{order}I", tiff, 4)
            (field_count,) = struct.unpack_from(f"{order}H", tiff, start)
            for offset in range(start + 2, start + 2 + 12 * field_count, 12):
                tag, field_type, length, value = struct.unpack_from(f"{order}HHII", tiff, offset)
                if tag not in remaining_tags:
                    continue
                remaining_tags.remove(tag)
                if field_type in (3, 4):  # SHORT, LONG
                    yield tag, value if field_type == 4 else struct.unpack_from(f"{order}H", tiff, offset + 8)[0]
                else:
                    text_start = value if length > 4 else offset + 8
                    yield tag, tiff[text_start : text_start + length]


def _find_xmp_description(xmp: bytes) -> bytes:
    """Return `dc:description` in its default language, still XML-escaped."""
    if attribute := _XMP_ATTRIBUTE.search(xmp):
        return attribute[1] or attribute[2] or b""
    start_tag, _, rest = xmp.partition(b"<dc:description")[2].partition(b">")
    element = b"" if start_tag.endswith(b"/") else rest.partition(b"</dc:description")[0]
    items = sorted(_XMP_ITEM.findall(element), key=lambda item: b"x-default" not in item[0])
    return items[0][1] if items else element.partition(b"<")[0]


def _find_iptc_caption(iptc: bytes) -> bytes:
    """Return data set 2:120 of `iptc`, which is IIM records or Photoshop resources that contain them."""
    offset = 0
    if not iptc.startswith(b"\x1c") and (resource := _IPTC_RESOURCE.search(iptc)):
        offset = resource.end() + (resource[1][0] | 1) + 4  # Skip the padded name and the length.
    while iptc.startswith(b"\x1c", offset):
        end = offset + 5 + int.from_bytes(iptc[offset + 3 : offset + 5])
        if iptc.startswith(_IPTC_CAPTION, offset):
            return iptc[offset + 5 : end]
        offset = end
    return b""
