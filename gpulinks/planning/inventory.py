"""The listed and scanned files of each input, and the units that they produce."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gpulinks.errors import InputError
from gpulinks.io.file_types import SCANNED_FILE_TYPES, FileType
from gpulinks.io.files import File
from gpulinks.io.scan_cache import ScanCache
from gpulinks.io.shards import Unit
from gpulinks.planning.classification import Listing
from gpulinks.planning.listing import Mapper, list_input
from gpulinks.planning.references import find_referenced_images
from gpulinks.readers.base import Scan
from gpulinks.readers.images import is_json_sidecar
from gpulinks.readers.registry import REGISTRY
from gpulinks.readers.scanning import ScanTask, scan_with_cache


class ScannedFile(NamedTuple):
    file: File
    file_type: FileType
    scan: Scan


@dataclass
class InputInventory:
    listing: Listing
    scanned_files: list[ScannedFile] = field(default_factory=list)
    """The archives and tables."""
    standalone_images: list[Unit] = field(default_factory=list)
    dependent_images: list[Unit] = field(default_factory=list)
    """The image files that get a row only if a document references them."""

    @property
    def has_table(self) -> bool:
        return any(file_type is FileType.TABLE and scan.spans for _, file_type, scan in self.scanned_files)

    @property
    def has_images(self) -> bool:
        """Whether it contains images that the documents of any input can reference."""
        counts = (scan.image_count for _, file_type, scan in self.scanned_files if file_type is not FileType.TABLE)
        return bool(self.listing.images) or any(counts)

    def estimate_image_count(self, include_uncaptioned: bool) -> int:
        """Estimate the number of image rows that the input can produce."""
        scanned_count = sum(
            scan.image_count
            for _, file_type, scan in self.scanned_files
            if include_uncaptioned or file_type is not FileType.IMAGE_ARCHIVE
        )
        file_count = len(self.listing.images) if include_uncaptioned or not self.has_table else 0
        return scanned_count + file_count

    def select_standalone_images(self, include_uncaptioned: bool, mapper: Mapper) -> None:
        """In an input with pages, an image is standalone only if it has a caption and no page references it."""
        listing = self.listing
        if include_uncaptioned and not listing.pages:
            self.standalone_images = listing.images
            return
        images = [image for image in listing.images if image.extra and not is_json_sidecar(image.extra[0])]
        if images and listing.pages:
            paths = find_referenced_images(listing.pages, [image.name for image in images], mapper)
            images = [
                image
                for image in images
                if listing.root + listing.link_targets.get(image.name, image.name) not in paths
            ]
        names = {image.name for image in images}
        self.standalone_images = images
        self.dependent_images = [image for image in listing.images if image.name not in names]

    def iter_units(self, include_uncaptioned: bool, capture_ids: set[str]) -> Iterator[Unit]:
        """Yield the units of pages, standalone images, archives and tables, in that order.

        `include_uncaptioned` selects whether images without captions get rows. `capture_ids` accumulates the
        `Span.capture_id` of archived pages across inputs, to omit duplicates.
        """
        source = self.listing.source
        yield from self.listing.pages
        yield from self.standalone_images
        for file, _, scan in self.scanned_files:
            unit_type = REGISTRY.get_reader(file.reader_name).unit_type
            for offset, size, image_count, fingerprint, url, capture_id, is_uncaptioned in scan.spans:
                if capture_id in capture_ids or (is_uncaptioned and not include_uncaptioned):
                    continue
                if capture_id:
                    capture_ids.add(capture_id)
                extra = (url,) if url else ()
                yield Unit(source, unit_type, file.name, fingerprint, image_count, offset, size, scan.in_copy, extra)


def build_inventories(
    sources: list[str], exclude: Collection[str], cache: ScanCache, mapper: Mapper
) -> list[InputInventory]:
    """List and scan `sources`. Raises `InputError` for a source that is missing or has no usable content."""
    inventories = scan_listings([list_input(source, exclude, mapper=mapper) for source in sources], cache, mapper)
    for inventory in inventories:
        has_spans = any(scan.spans for _, _, scan in inventory.scanned_files)
        if not (inventory.listing.pages or inventory.has_images or has_spans):
            raise InputError(_explain_empty_input(inventory))
    return inventories


def scan_listings(listings: list[Listing], cache: ScanCache, mapper: Mapper) -> list[InputInventory]:
    """Scan the archives and tables of `listings` with `mapper`, and add their errors to `Listing.skips`."""
    inventories = [InputInventory(listing) for listing in listings]
    pending = [
        (inventory, file, file_type)
        for inventory in inventories
        for file_type in SCANNED_FILE_TYPES
        for file in inventory.listing.scanned_files
        if REGISTRY.get_reader(file.reader_name).file_type is file_type
    ]
    scans = mapper(scan_with_cache, [ScanTask(file, cache) for _, file, _ in pending])
    for (inventory, file, file_type), scan in zip(pending, scans, strict=True):
        inventory.scanned_files.append(ScannedFile(file, file_type, scan))
        for reason, detail in scan.errors:
            inventory.listing.add_skip(file.name, reason, detail)
    return inventories


def _explain_empty_input(inventory: InputInventory) -> str:
    listing = inventory.listing
    causes = [(skip.page or skip.image, skip.detail) for skip in listing.skips]
    causes += [(file.name, scan.rejection) for file, _, scan in inventory.scanned_files if scan.rejection]
    if listing.is_file:
        return f"{listing.source} has no pages or images" + (f": {causes[0][1]}" if causes else "")
    cause = " ({}: {})".format(*causes[0]) if causes else ""
    return f"{listing.source} holds no pages, images, archives or lists outside gpulinks output directories{cause}"
