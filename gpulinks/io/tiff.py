"""Removes damaged metadata from a TIFF file. Pillow reports it through `warnings`, which a host may make errors."""

import struct

from PIL import TiffTags

from gpulinks.errors import Reason, UnusableError

IPTC_TAG = 33723
_ICC_TAG, _SUB_DIRECTORIES_TAG, _XMP_TAG = 34675, 330, 700
_KEPT_TAGS = {*range(254, _XMP_TAG + 1), IPTC_TAG, _ICC_TAG} - {_SUB_DIRECTORIES_TAG}
_VALUE_SIZES = dict(enumerate((1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4), 1))
"""In bytes, by field type."""
_STRING_TYPES = (TiffTags.BYTE, TiffTags.ASCII, TiffTags.UNDEFINED)
_ENTRY_SIZE = 12


def clean_tiff(data: bytes) -> bytes:
    """Return `data` with a new first directory, which has only the valid fields that an image and its caption need."""
    order = "<" if data.startswith(b"II") else ">"
    try:
        (start,) = struct.unpack_from(f"{order}I", data, 4)
        (entry_count,) = struct.unpack_from(f"{order}H", data, start)
    except struct.error as error:
        raise UnusableError(Reason.UNDECODABLE, "the TIFF file ends before its first directory") from error
    entries: dict[int, bytes] = {}
    values = bytearray(len(data) % 2)  # Offsets are even.
    end = min(start + 2 + _ENTRY_SIZE * entry_count, len(data) - _ENTRY_SIZE + 1)
    for entry_start in range(start + 2, end, _ENTRY_SIZE):
        tag, field_type, count, offset = struct.unpack_from(f"{order}HHII", data, entry_start)
        if tag not in _KEPT_TAGS or tag in entries or field_type not in _VALUE_SIZES:
            continue
        value_size = _VALUE_SIZES[field_type]
        offset = offset if count * value_size > 4 else entry_start + 8
        if TiffTags.lookup(tag).length == 1 and field_type not in _STRING_TYPES:
            count = min(count, 1)
        size = count * value_size
        # Values may overlap, so their total size needs a bound of its own.
        if max(offset, len(values)) + size > len(data):
            continue
        value = data[offset : offset + size]
        if size > 4:
            value_offset = len(data) + len(values)
            values += value + bytes(size % 2)
            value = struct.pack(f"{order}I", value_offset)
        entries[tag] = struct.pack(f"{order}HHI4s", tag, field_type, count, value)
    directory = [struct.pack(f"{order}H", len(entries)), *(entries[tag] for tag in sorted(entries)), bytes(4)]
    return b"".join([data[:4], struct.pack(f"{order}I", len(data) + len(values)), data[8:], values, *directory])
