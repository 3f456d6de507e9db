"""Categories of input files, and detection of image formats and HTML from a file's header."""

import codecs
import re
from enum import Enum, auto

HEADER_SIZE = 2048
"""The number of leading bytes that format detection inspects."""

_IMAGE_SIGNATURES = re.compile(
    rb"""(?P<JPEG>\xff\xd8\xff) | (?P<PNG>\x89PNG) | (?P<GIF>GIF8[79]a) | (?P<WEBP>RIFF....WEBP)
    | (?P<AVIF>....ftyp(?:....){0,8}?avi[fs]) | (?P<BMP>BM....\0\0\0\0)
    | (?P<ICO>\0\0\x01\0) | (?P<TIFF>II\*\0|MM\0\*)""",
    re.VERBOSE | re.DOTALL,
)
_PROLOG = rb"(?:\xef\xbb\xbf)?(?:\s|<\?.*?>|<!--.*?-->)*+"
_UNSUPPORTED_SIGNATURES = re.compile(
    rb"""(?P<PDF>%PDF) | (?P<PostScript>%!PS|\xc5\xd0\xd3\xc6) | (?P<Photoshop>8BPS)
    | (?P<HEIF>....ftyp(?:hei|hev|m[is]f1)) | (?P<video>....ftyp|\x1a\x45\xdf\xa3) | (?P<WMF>\xd7\xcd\xc6\x9a)
    | (?P<EMF>\x01\0\0\0.{36}\ EMF) | (?P<JPEG_XL>\xff\x0a|\0\0\0\x0cJXL)
    | (?P<JPEG_2000>\0\0\0\x0cjP|\xff\x4f\xff\x51)""",
    re.VERBOSE | re.DOTALL,
)
_SVG = re.compile(_PROLOG + rb"<(?:!DOCTYPE\s+)?(?:svg:)?svg", re.DOTALL)
_HTML = re.compile(_PROLOG + rb"<(?:!doctype\s+html|html|head|body|meta|title)[\s>]", re.IGNORECASE | re.DOTALL)
_GENERIC_MEDIA_TYPES = ("", "application/octet-stream", "unknown/unknown", "application/unknown")


class FileType(Enum):
    """What a file contains. This determines how it is planned, and where its image URLs are resolved."""

    PAGE = auto()
    """One page. Its images are in its input's directory or in any archive."""
    IMAGE = auto()
    """One image, with optional sidecars."""
    PAGE_ARCHIVE = auto()
    """Pages and images with URLs, such as a WARC file. Its pages never read local files."""
    IMAGE_ARCHIVE = auto()
    """Images with optional captions, such as a WebDataset shard."""
    TABLE = auto()
    """Rows or documents that reference images in any input."""
    SIDECAR = auto()
    """The caption or metadata of an image. It has no reader."""
    UNSUPPORTED = auto()
    """An archive that may contain pages but has no reader."""
    ZIP = auto()
    """A zip archive, which is listed as a directory. It has no reader."""
    UNKNOWN = auto()
    """The name does not identify the format, so the header is needed."""


SCANNED_FILE_TYPES = (FileType.PAGE_ARCHIVE, FileType.IMAGE_ARCHIVE, FileType.TABLE)
"""The types whose files are read in full during planning and whose scans are cached, in row order."""


def detect_image_format(data: bytes) -> str | None:
    """Return Pillow's name for the format of `data`, or None if it is not a raster format that gpulinks decodes."""
    match = _IMAGE_SIGNATURES.match(data)
    return match.lastgroup if match else None


def detect_unsupported_format(data: bytes) -> str | None:
    """Return the name of the format of `data` if pages use it for images and gpulinks does not decode it."""
    match = _UNSUPPORTED_SIGNATURES.match(data[:HEADER_SIZE])
    return match.lastgroup.replace("_", " ") if match and match.lastgroup else None


def is_svg_markup(data: bytes) -> bool:
    return bool(_SVG.match(data))


def is_html(data: bytes) -> bool:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data[:HEADER_SIZE].decode("utf-16", "ignore").encode()
    return bool(_HTML.match(data))


def is_html_response(content_type: str, data: bytes) -> bool:
    """Return whether a response with the header `content_type` and a body that starts with `data` is HTML."""
    media_type = content_type.partition(";")[0].strip().lower()
    if media_type in _GENERIC_MEDIA_TYPES:
        return is_html(data)
    return media_type in ("text/html", "application/xhtml+xml") and not detect_image_format(data)


def remove_extension(name: str) -> str:
    stem, dot, extension = name.rpartition(".")
    return stem if dot and "/" not in extension else name
