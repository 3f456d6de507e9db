"""Build the URL index from the scans of archives and, for tables, from the image files."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
from numpy.typing import NDArray
from upath import UPath

from gpulinks.errors import UnusableError
from gpulinks.io.file_types import FileType, remove_extension
from gpulinks.io.files import File
from gpulinks.io.scan_cache import InputStore, ScanCache
from gpulinks.io.shards import INACCESSIBLE_KEY, Unit
from gpulinks.io.url_index import (
    ENTRY_DTYPE,
    IndexEntry,
    UrlIndex,
    compute_name_key,
    compute_url_key,
    hash_text,
    write_index,
)
from gpulinks.io.urls import infer_mirror_url, list_member_names
from gpulinks.io.zip_archives import split_member_path
from gpulinks.planning.classification import Listing
from gpulinks.planning.inventory import InputInventory
from gpulinks.planning.listing import BATCH_FILE_COUNT, Mapper, map_batches
from gpulinks.readers.api import create_store
from gpulinks.readers.images import is_json_sidecar, read_sidecars
from gpulinks.readers.scanning import SCAN_VERSION, load_index_entries

logger = logging.getLogger(__name__)


def update_index(inventories: list[InputInventory], cache: ScanCache, mapper: Mapper) -> None:
    """Write the URL index, unless it is up to date or no document would query it."""
    listings = [inventory.listing for inventory in inventories]
    scans = [item for inventory in inventories for item in inventory.scanned_files if not item.scan.rejection]
    has_table = any(inventory.has_table for inventory in inventories)
    has_pages = any(listing.pages for listing in listings) or FileType.PAGE_ARCHIVE in {
        item.file_type for item in scans
    }
    if not scans or not (has_table or has_pages):
        UPath(cache.index_path).unlink(missing_ok=True)
        return
    files, indexed_listings = [item.file for item in scans], listings if has_table else []
    directories = [listing.root for listing in listings if not listing.is_file]
    signature = _compute_signature([SCAN_VERSION, cache.columns, directories], files, indexed_listings)
    is_complete = all(item.scan.is_cacheable for item in scans)
    if is_complete and UrlIndex(cache.index_path).signature == signature:
        return
    arrays, paths = [load_index_entries(file, cache) for file in files], [file.path for file in files]
    for file_index, array in enumerate(arrays):
        array["name_offset"] = file_index
    for listing in indexed_listings:
        start = len(paths)
        paths += [listing.root + listing.link_targets.get(image.name, image.name) for image in listing.images]
        batches = map_batches(partial(_index_images, listing.root), listing.images, BATCH_FILE_COUNT, mapper)
        for batch_index, (array, is_batch_complete) in enumerate(batches):
            array["name_offset"] += start + batch_index * BATCH_FILE_COUNT
            arrays.append(array)
            is_complete &= is_batch_complete
    # Rebinding `arrays` frees the per-file arrays before the index is sorted.
    arrays = [np.concatenate(arrays)]
    logger.debug("writing %d entries to %s", len(arrays[0]), cache.index_path)
    # Without a signature, the next run retries the files that were inaccessible.
    write_index(UPath(cache.index_path), signature if is_complete else "", directories, paths, arrays[0])


def _compute_signature(parameters: object, files: list[File], listings: list[Listing]) -> str:
    signature = hashlib.sha256(ascii([parameters, [(file.path, file.fingerprint) for file in files]]).encode())
    for listing in listings:
        images = "\0".join([f"{image.name}\0{image.fingerprint}" for image in listing.images])
        signature.update(f"{listing.root}\0{images}\0{listing.link_targets}".encode("utf-8", "surrogatepass"))
    return signature.hexdigest()


def _index_images(root: str, images: Sequence[Unit]) -> tuple[NDArray[np.void], bool]:
    """Return the entries, whose paths are indexes into `images`, and whether all sidecars were accessible."""
    store = create_store()
    entries = (entry for index, image in enumerate(images) for entry in _iter_image_entries(root, image, index, store))
    return np.fromiter(entries, ENTRY_DTYPE), INACCESSIBLE_KEY not in store.dependencies


def _iter_image_entries(root: str, image: Unit, file_index: int, store: InputStore) -> Iterator[IndexEntry]:
    """Index an image file by its names and, if a sidecar or a mirror directory gives one, by its URL."""
    with suppress(UnusableError):
        stem = root + remove_extension(image.name)
        metadata = read_sidecars([stem + suffix for suffix in image.extra if is_json_sidecar(suffix)], store)
        entry = IndexEntry(0, size=image.size, fingerprint=hash_text(image.fingerprint), path_offset=file_index)
        entry = entry.add_original_size(metadata.original_size)
        member = split_member_path(root + image.name)
        for name in list_member_names(*member) if member else [image.name.rpartition("/")[2]]:
            yield entry._replace(key=compute_name_key(name))
        if url := metadata.url or infer_mirror_url(image.name):
            yield entry._replace(key=compute_url_key(url), url_hash=hash_text(url))
