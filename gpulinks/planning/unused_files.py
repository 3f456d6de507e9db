"""The `unused` rows: the files, and the images in archives, that no unit reads and no URL resolves to."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from gpulinks.errors import Reason, Skip
from gpulinks.io.file_types import FileType, remove_extension
from gpulinks.io.scan_cache import ScanCache
from gpulinks.io.shards import USED_KEY, DependencyFingerprints, get_usage_key
from gpulinks.planning.inventory import InputInventory
from gpulinks.readers.images import is_json_sidecar
from gpulinks.readers.scanning import load_optional_images

_IMAGE_DETAIL = "no page or list uses this image; to tag it, give it as an input of its own"
_SIDECAR_DETAIL = "its image has no row of its own"


@dataclass
class UnusedFiles:
    inventories: list[InputInventory]
    cache: ScanCache
    has_table: bool
    used_keys: set[str] = field(default_factory=set)

    def add_dependencies(self, dependencies: DependencyFingerprints) -> None:
        """Record what a shard used."""
        self.used_keys.update(dependencies.get(USED_KEY, ()))

    def list_skips(self) -> list[Skip]:
        """The result is exact once the dependencies of every shard that `create_plan` did not keep were added."""
        return [
            skip
            for inventory in self.inventories
            for skip in (*self._iter_file_skips(inventory), *self._iter_archive_skips(inventory))
        ]

    def _iter_file_skips(self, inventory: InputInventory) -> Iterator[Skip]:
        listing = inventory.listing

        def is_used(name: str) -> bool:
            return get_usage_key(listing.root + listing.link_targets.get(name, name)) in self.used_keys

        sidecars: dict[str, None] = {}
        for image in inventory.dependent_images:
            if not (is_image_used := is_used(image.name)):
                yield listing.create_skip(image.name, Reason.UNUSED, _IMAGE_DETAIL, is_image=True)
            for suffix in image.extra:
                # The URL index, which tables query, reads the .json file.
                if not (is_image_used and self.has_table and is_json_sidecar(suffix)):
                    sidecars[remove_extension(image.name) + suffix] = None
        for image in inventory.standalone_images if sidecars else ():
            for suffix in image.extra:
                sidecars.pop(remove_extension(image.name) + suffix, None)
        for name, detail in (dict.fromkeys(sidecars, _SIDECAR_DETAIL) | listing.unused).items():
            if not is_used(name):
                yield listing.create_skip(name, Reason.UNUSED, detail)

    def _iter_archive_skips(self, inventory: InputInventory) -> Iterator[Skip]:
        for file, file_type, scan in inventory.scanned_files:
            needs_references = file_type is FileType.PAGE_ARCHIVE or (
                self.has_table and file_type is not FileType.TABLE
            )
            images = load_optional_images(file, self.cache) if needs_references else []
            used_ids = {image_id for offset, image_id in images if get_usage_key(file.path, offset) in self.used_keys}
            if count := len({image_id for _, image_id in images} - used_ids):
                detail = f"no page or list uses {count:,} of its images"
            elif scan.rejection:
                detail = scan.rejection
            elif not (scan.spans or scan.errors or images):
                detail = "it holds no pages or images"
            else:
                continue
            yield inventory.listing.create_skip(file.name, Reason.UNUSED, detail)
