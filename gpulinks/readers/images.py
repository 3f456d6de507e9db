"""Image files, and the .txt, .caption and .json sidecars that describe an image in a directory or tar file."""

import json
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

from gpulinks.errors import Reason, Skip, UnusableError
from gpulinks.io.file_types import FileType, detect_image_format, remove_extension
from gpulinks.io.files import File, detect_text_encoding, escape_surrogates, normalize_text, prefetch_file
from gpulinks.io.image_metadata import parse_img2dataset_orientation
from gpulinks.io.locator import Locator, LocatorType, ResolvedImage
from gpulinks.io.scan_cache import InputStore, ScanCache
from gpulinks.io.shards import Unit, UnitType
from gpulinks.readers.base import Reader, Scan, Span
from gpulinks.readers.documents import Document
from gpulinks.readers.image_resolver import ImageResolver

MAX_SIDECAR_BYTES = 1 << 20
"""The rest of a longer sidecar is not read."""
_CAPTION_KEYS = ("caption", "captions", "text", "prompt", "txt", "sentences", "description", "alt", "alt_text")
_NESTED_CAPTION_KEYS = (*_CAPTION_KEYS, "raw", "en")
_TOO_LONG_ERROR = Reason.TOO_LARGE, "longer than 1 MiB"
_MALFORMED_ERROR = Reason.UNREADABLE, "not valid JSON"


class ImageFileReader(Reader):
    name = "images"
    file_type = FileType.IMAGE
    extensions = (
        *("jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "gif", "webp", "avif", "bmp", "ico", "tif", "tiff"),
        *("svg", "svgz"),
        *("heic", "heif", "jxl", "jp2"),  # These are listed in order to be reported as `unsupported`.
    )
    unit_type = UnitType.IMAGE
    locator_type = LocatorType.FILE

    def match_file(self, name: str, header: bytes) -> bool:
        return detect_image_format(header) is not None

    def scan_file(self, file: File, cache: ScanCache) -> Scan:
        return Scan([Span(0, file.size, 1, file.fingerprint)])

    def read_documents(self, unit: Unit, resolver: ImageResolver) -> Iterator[Document | Skip]:
        path = resolver.root + unit.name
        try:
            metadata = read_sidecars(_list_sidecar_paths(path, unit), resolver.store)
        except UnusableError as error:
            source, name = escape_surrogates(unit.source), escape_surrogates(unit.name)
            yield Skip(source, None, name, error.reason, f"its text: {error.detail}")
            return
        locator = Locator(path, size=unit.size, original_size=metadata.original_size)
        image = ResolvedImage(unit.name, locator, unit.fingerprint)
        document = Document.from_image(resolver, unit.source, image, metadata.caption)
        if metadata.error:
            reason, cause = metadata.error
            yield document.create_skip(reason, f"its .json file is {cause}, so the image is used without it")
        yield document

    def prefetch_unit(self, unit: Unit, root: str) -> None:
        # Image files and sidecars are small and scattered, so the kernel's sequential read-ahead does not cover them.
        path = root + unit.name
        for file_path in (*_list_sidecar_paths(path, unit), path):
            prefetch_file(file_path)


def _list_sidecar_paths(path: str, unit: Unit) -> list[str]:
    return [remove_extension(path) + suffix for suffix in unit.extra]


@dataclass(slots=True)
class ImageMetadata:
    caption: str | None = None
    url: str | None = None
    original_size: tuple[int, ...] | None = None
    """See `get_original_size`."""
    error: tuple[Reason, str] | None = None
    """Why the .json sidecar could not be parsed. In that case a caption or `original_size` may be missing."""


def parse_sidecar(name: str, content: bytes) -> ImageMetadata:
    text = content.decode(detect_text_encoding(content), "replace").removeprefix("\ufeff")
    if not is_json_sidecar(name):
        return ImageMetadata(normalize_text(text) or None)
    fields = parse_json_metadata(text)
    if fields is None and text.strip() not in ("", "null"):
        return ImageMetadata(error=_TOO_LONG_ERROR if len(content) >= MAX_SIDECAR_BYTES else _MALFORMED_ERROR)
    if not isinstance(fields, dict):
        return ImageMetadata(parse_caption(fields) or None)
    url, caption = fields.get("url"), _find_caption(fields, _CAPTION_KEYS) or None
    return ImageMetadata(caption, url if isinstance(url, str) else None, get_original_size(fields))


def merge_sidecars(sidecars: list[ImageMetadata]) -> ImageMetadata:
    """`sidecars` are those of the caption file and the .json file, in that order. Either may be absent."""
    if len(sidecars) < 2:
        return sidecars[0] if sidecars else ImageMetadata()
    text, fields = sidecars
    return ImageMetadata(text.caption or fields.caption, fields.url, fields.original_size, fields.error)


def parse_caption(value: Any, keys: tuple[str, ...] = _NESTED_CAPTION_KEYS) -> str:
    """Return the text of a string, of an object that has one of `keys`, or of a list of either, joined."""
    items = value if isinstance(value, list) else [value]
    texts = (_find_caption(item, keys, ()) if isinstance(item, dict) else item for item in items)
    return normalize_text(" ".join(text for text in texts if isinstance(text, str)))


def _find_caption(
    fields: dict[str, Any], keys: tuple[str, ...], nested_keys: tuple[str, ...] = _NESTED_CAPTION_KEYS
) -> str:
    values = {key.lower(): value for key, value in fields.items() if value}
    return next(filter(None, (parse_caption(values[key], nested_keys) for key in keys if key in values)), "")


def is_json_sidecar(name: str) -> bool:
    return name.lower().endswith(".json")


def find_sidecar_suffixes(name: str, sidecar_names: Container[str]) -> tuple[str, ...]:
    """Return what follows the stem of the image `name` in the names of its caption file and its .json file."""
    stem = remove_extension(name)
    extension, suffixes = name[len(stem) :], []
    for group in (
        (".txt", ".TXT", extension + ".txt", ".caption", extension + ".caption", ".CAPTION", ".text"),
        (".json", extension + ".json", ".JSON"),
    ):
        for suffix in group:
            if stem + suffix in sidecar_names:
                suffixes.append(suffix)
                break
    return tuple(suffixes)


def read_sidecars(paths: list[str], store: InputStore) -> ImageMetadata:
    """Raises `UnusableError`."""
    return merge_sidecars(
        [parse_sidecar(path, store.read(Locator(path, size=MAX_SIDECAR_BYTES)).data) for path in paths]
    )


def get_original_size(fields: dict[str, Any]) -> tuple[int, ...] | None:
    """Return `Locator.original_size` from img2dataset's `fields`, or None if the image was not changed."""
    keys = ("original_width", "original_height", "width", "height")
    width, height, *resized = (_parse_dimension(fields.get(key)) for key in keys)
    if width and height and (orientation := parse_img2dataset_orientation(fields.get("exif"))) > 1:
        return width, height, orientation
    return (width, height) if width and height and [width, height] != resized else None


def parse_json_metadata(value: Any) -> Any:
    """Parse `value` as JSON if it is a string. Return None if it is malformed, because metadata is optional."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None


def _parse_dimension(value: Any) -> int | None:
    try:
        return int(value) if 1 <= int(value) < 1 << 31 else None
    except (TypeError, ValueError, OverflowError):
        return None
