"""Format-independent reading: the documents of a shard, single documents, and the image of a result row."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from upath import UPath

from gpulinks.errors import InputError, Reason, Skip, UnusableError
from gpulinks.io.file_systems import is_remote
from gpulinks.io.file_types import FileType
from gpulinks.io.files import (
    File,
    escape_surrogates,
    get_absolute_path,
    normalize_text,
    open_file,
    stat_file,
    unescape_surrogates,
)
from gpulinks.io.locator import Locator, LocatorType, ResolvedImage
from gpulinks.io.read_errors import InaccessibleError, translate_read_errors
from gpulinks.io.scan_cache import InputStore, ScanCache
from gpulinks.io.shards import INACCESSIBLE_KEY, USED_KEY, DependencyFingerprints, Shard, Unit, UnitType
from gpulinks.io.urls import encode_data_url
from gpulinks.readers.datasets import DatasetReader
from gpulinks.readers.documents import Document
from gpulinks.readers.embedded_images import find_embedded_image
from gpulinks.readers.html import HtmlReader
from gpulinks.readers.image_resolver import ImageResolver, Scope
from gpulinks.readers.records import Record, Reference
from gpulinks.readers.registry import REGISTRY
from gpulinks.readers.scanning import ScanTask, scan_with_cache
from gpulinks.storage import Location

_PREFETCH_UNIT_COUNT = 8


def create_store(cache_directory: str | None = None) -> InputStore:
    """Create a store that reads the locators of every registered reader."""
    return InputStore(REGISTRY.read_bytes, cache_directory)


def read_shard(shard: Shard, dependencies: DependencyFingerprints | None = None) -> Iterator[Document | Skip]:
    """Yield the documents of `shard`. Their image lookups are recorded in `dependencies`, for `ShardProvenance`."""
    store = create_store(shard.cache_directory)
    store.dependencies = {} if dependencies is None else dependencies
    for unit in _iter_with_prefetch(shard.units, store):
        reader = REGISTRY.get_unit_reader(unit.unit_type)
        scope = Scope(unit.source, unit.unit_type, unit.name)
        # An image file references no other image, so it needs no entry in `dependencies`.
        unit_dependencies = None if reader.file_type is FileType.IMAGE else dependencies
        yield from reader.read_documents(unit, ImageResolver(store, scope, reader.file_type, unit_dependencies))


def _iter_with_prefetch(units: list[Unit], store: InputStore) -> Iterator[Unit]:
    for start in range(0, len(units), _PREFETCH_UNIT_COUNT):
        for unit in units[start and start + _PREFETCH_UNIT_COUNT : start + 2 * _PREFETCH_UNIT_COUNT]:
            REGISTRY.get_unit_reader(unit.unit_type).prefetch_unit(unit, store.get_directory(unit.source).root)
        yield from units[start : start + _PREFETCH_UNIT_COUNT]


def check_dependencies(dependencies: DependencyFingerprints, store: InputStore, used_keys: set[str]) -> bool:
    """Return whether every URL and failed read in `dependencies` still has its recorded result.

    If so, add the `USED_KEY` entries to `used_keys`. They are recomputed, because format 1 did not record them.
    """
    current: DependencyFingerprints = {}
    if not all(_is_inaccessible(Locator.from_string(text), store) for text in dependencies.get(INACCESSIBLE_KEY, ())):
        return False
    for key, fingerprints in dependencies.items():
        if key not in (USED_KEY, INACCESSIBLE_KEY):
            resolver = _create_resolver(store, Scope(*json.loads(key)), current)
            for url in fingerprints:
                with suppress(UnusableError):
                    resolver.resolve(url)
            if current[key] != fingerprints:
                return False
    used_keys.update(current.get(USED_KEY, ()))
    return True


def _is_inaccessible(locator: Locator, store: InputStore) -> bool:
    try:
        store.read(locator)
    except UnusableError as error:
        return isinstance(error, InaccessibleError)
    return False


def _create_resolver(
    store: InputStore, scope: Scope, dependencies: DependencyFingerprints | None = None
) -> ImageResolver:
    return ImageResolver(store, scope, REGISTRY.get_unit_reader(scope.unit_type).file_type, dependencies)


def open_html_document(path: Location, root: Location | None = None) -> Document:
    """Open an HTML file whose images are below `root`, by default its own directory. Raises `InputError`."""
    absolute_path = get_absolute_path(path)
    file = stat_file(absolute_path)
    store, source = create_store(), absolute_path if root is None else get_absolute_path(root)
    unit = Unit(source, UnitType.PAGE, _get_relative_name(path, root or path, store), file.fingerprint)
    (document,) = HtmlReader().read_documents(unit, _create_resolver(store, Scope(source, unit.unit_type, unit.name)))
    return document


def open_image_document(image: Location | bytes, text: str | None) -> Document:
    """Open `image`, a path or the bytes of a file, with the caption `text`. Raises `InputError`."""
    caption = normalize_text(text or "") or None
    if isinstance(image, bytes):
        return create_memory_document(".", Record([Reference([encode_data_url(image)], caption=caption)]))
    path = get_absolute_path(image)
    file = stat_file(path)
    resolver = _create_resolver(create_store(), Scope(path, UnitType.IMAGE, file.name))
    resolved = ResolvedImage(file.name, Locator(path, size=file.size), file.fingerprint)
    return Document.from_image(resolver, path, resolved, caption)


def create_memory_document(directory: Location, record: Record | None = None, page_path: str = "") -> Document:
    """Create a document for in-memory content whose images are below `directory`. Raises `InputError`.

    `page_path` is where the page is saved, if it is. It determines the page's name and site.
    """
    source, store = get_absolute_path(directory), create_store()
    name = _get_relative_name(page_path, directory, store) if page_path else ""
    resolver = _create_resolver(store, Scope(source, UnitType.PAGE, name))
    return Document(source, escape_surrogates(source), escape_surrogates(name) or None, resolver, record=record)


def _get_relative_name(path: Location, source: Location, store: InputStore) -> str:
    absolute_path, root = get_absolute_path(path), store.get_directory(get_absolute_path(source)).root
    if not absolute_path.startswith(root):
        raise InputError(f"{path} is not in {source}")
    return absolute_path.removeprefix(root)


def reread_image(source: str, locator: str, cache_directory: str | None = None) -> tuple[bytes, tuple[int, ...] | None]:
    """Return the image file of a result row, and its size before img2dataset resized it. Raises `UnusableError`.

    `source` and `locator` are the row's columns. `cache_directory` is the absolute path of the run's scan cache; if a
    required copy is not in it, the process rescans the input file into a temporary directory.
    """
    location = unescape_surrogates(source), Locator.from_string(locator)
    return reread_located_image(*location, create_store(cache_directory))


def reread_located_image(source: str, locator: Locator, store: InputStore) -> tuple[bytes, tuple[int, ...] | None]:
    """`reread_image` with parsed arguments, and a `store` that may serve many rows."""
    resolved, cache_directory = _resolve_locator(locator, source, store), store.cache.directory
    if resolved.embedded_digest and resolved.locator_type == LocatorType.ROWS:
        # Format 1 located a table's image by its base64 record, which a scan no longer writes.
        with suppress(UnusableError):
            return find_embedded_image(store.read(resolved), resolved.embedded_digest), resolved.original_size
        file = _stat_input_file(resolved.path, DatasetReader.name)
        if not (byte_range := _index_embedded_images(file).get(resolved.embedded_digest)):
            raise UnusableError(
                Reason.MISSING, f"the table no longer has an image with digest {resolved.embedded_digest}"
            )
        resolved = Locator(file.path, LocatorType.ROWS, *byte_range, True, resolved.original_size)
        cache_directory = ""
    reader = REGISTRY.get_locator_reader(resolved.locator_type)
    data_path = reader.get_data_path(resolved, store.cache)
    if data_path != resolved.path and not (cache_directory and UPath(data_path).exists()):
        store = create_store(_rescan_file(_stat_input_file(resolved.path, reader.name), resolved.columns).directory)
    body = store.read(resolved)
    data = find_embedded_image(body, resolved.embedded_digest) if resolved.embedded_digest else body.data
    return data, resolved.original_size


def _rescan_file(file: File, columns: tuple[str, ...] = ()) -> ScanCache:
    scan_cache = ScanCache(_get_temporary_directory().name, columns)
    scan_with_cache(ScanTask(file, scan_cache))
    return scan_cache


@lru_cache(maxsize=64)
def _index_embedded_images(file: File) -> dict[str, tuple[int, int]]:
    """Map the digest of each image in the table `file` to its offset and size in the cache."""
    with translate_read_errors(), open_file(_rescan_file(file).get_records_path(file.path)) as stream:
        references = (reference for line in stream for reference in Record.from_line(line).references)
        return {
            reference.urls[0].rpartition(",")[2]: (reference.embedded[0], reference.embedded[1])
            for reference in references
            if reference.embedded
        }


def _resolve_locator(locator: Locator, source: str, store: InputStore) -> Locator:
    """Make `locator.path` absolute. A relative path must still resolve inside the input's directory."""
    directory = store.get_directory(source)
    path = source if directory.root + locator.path == source else locator.path
    if Path(path).is_absolute() or is_remote(path):
        current = Locator(path, size=_stat_input_file(path).size)
    elif image := directory.find_file(locator.path):
        current = image.locator
    else:
        raise UnusableError(Reason.MISSING, f"{locator.path} is no longer in {source}")
    # The locator of a whole file does not store its size.
    size = current.size if locator.locator_type == LocatorType.FILE else locator.size
    return locator._replace(path=current.path, size=size)


def _stat_input_file(path: str, reader_name: str = "") -> File:
    try:
        with translate_read_errors():
            return stat_file(path, reader_name)
    except InputError as error:
        raise UnusableError(Reason.MISSING, str(error)) from error


@cache
def _get_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="gpulinks-")
