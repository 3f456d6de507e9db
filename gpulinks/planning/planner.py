"""Split the inputs into shards, omitting the finished shards that are still valid."""

import logging
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from gpulinks.errors import InputError, MissingDependencyError, Skip
from gpulinks.io.file_systems import get_file_system, is_remote
from gpulinks.io.file_types import FileType
from gpulinks.io.files import get_absolute_path
from gpulinks.io.scan_cache import InputStore, ScanCache
from gpulinks.io.shards import DependencyFingerprints, Shard, ShardProvenance, Unit
from gpulinks.io.urls import is_web_url
from gpulinks.planning.indexing import update_index
from gpulinks.planning.inventory import InputInventory, build_inventories, scan_listings
from gpulinks.planning.listing import Mapper, list_input
from gpulinks.planning.unused_files import UnusedFiles
from gpulinks.readers.api import check_dependencies, create_store, read_shard
from gpulinks.readers.documents import Document
from gpulinks.readers.html import HtmlReader
from gpulinks.readers.images import ImageFileReader
from gpulinks.readers.registry import REGISTRY, FileFormat
from gpulinks.settings import InputsSettings
from gpulinks.storage import Location, resolve_path

logger = logging.getLogger(__name__)

SHARD_IMAGE_COUNT = 500
_DEFAULT_SETTINGS = InputsSettings()


@dataclass(slots=True)
class Plan:
    shards: list[Shard]
    """The shards that remain to be processed."""
    skips: list[Skip]
    """File-level errors, such as a truncated archive."""
    kept_indexes: list[int]
    """The indexes in `finished` of the shards whose inputs are unchanged. `shards` covers all other units."""
    image_count: int
    """The estimated number of images in all inputs."""
    unused_files: UnusedFiles
    """Gives the remaining `skipped` rows once all shards are processed."""


def create_plan(
    inputs: Sequence[Location],
    cache_directory: Location,
    *,
    finished: Iterable[ShardProvenance] = (),
    exclude: Sequence[Location] = (),
    mapper: Mapper = map,
    settings: InputsSettings = _DEFAULT_SETTINGS,
) -> Plan:
    """Plan a run. Raises `InputError` for an input that is missing or has no usable content.

    `cache_directory` must be readable by every worker; it is created only for archives and tables. The directories in
    `exclude` are not listed. `mapper` may be a pool's `map`, to list and scan in parallel.
    """
    columns = settings.image_column, settings.text_column
    cache = ScanCache(get_absolute_path(cache_directory), columns if any(columns) else ())
    excluded = {get_absolute_path(path) for path in (*exclude, cache_directory)}
    inventories = build_inventories(_normalize_inputs(inputs), excluded, cache, mapper)
    update_index(inventories + _scan_sibling_images(inventories, excluded, cache, mapper), cache, mapper)
    # If any input has a table, uncaptioned images get rows only through the table's references.
    include_uncaptioned = not any(inventory.has_table for inventory in inventories)
    capture_ids: set[str] = set()
    units: list[Unit] = []
    for inventory in inventories:
        inventory.select_standalone_images(include_uncaptioned, mapper)
        units += inventory.iter_units(include_uncaptioned, capture_ids)
    if not units:
        raise InputError(f"{inventories[0].listing.source} contains images, but no page that references them")
    unused_files = UnusedFiles(inventories, cache, not include_uncaptioned)
    units, kept_indexes = _remove_finished_units(units, finished, create_store(cache.directory), unused_files.used_keys)
    skips = [skip for inventory in inventories for skip in inventory.listing.skips]
    image_count = sum(inventory.estimate_image_count(include_uncaptioned) for inventory in inventories)
    shards = Shard(units, cache.directory).split_units(SHARD_IMAGE_COUNT)
    logger.debug("planned %d units in %d new shards; kept %d shards", len(units), len(shards), len(kept_indexes))
    return Plan(shards, skips, kept_indexes, image_count, unused_files)


def needs_plan(location: Location) -> bool:
    """Return whether `location` is a file that only `create_plan` can open, unlike an HTML or image file."""
    path = resolve_path(location)
    if not path.fs.isfile(path.path):
        return False
    file_format: FileFormat | None = REGISTRY.detect_by_name(path.name)
    if file_format and file_format.file_type in (FileType.UNKNOWN, FileType.SIDECAR):
        file_format = REGISTRY.detect_by_content(get_absolute_path(location))
    return file_format is not None and file_format.reader_name not in (HtmlReader.name, ImageFileReader.name)


def iter_input_documents(inputs: Sequence[Location], settings: InputsSettings) -> Iterator[Document | Skip]:
    """Yield what a run on `inputs` reads and skips. Read each document before requesting the next one."""
    with tempfile.TemporaryDirectory(prefix="gpulinks-") as cache_directory:
        plan = create_plan(inputs, cache_directory, settings=settings)
        yield from plan.skips
        for shard in plan.shards:
            dependencies: DependencyFingerprints = {}
            yield from read_shard(shard, dependencies)
            plan.unused_files.add_dependencies(dependencies)
        yield from plan.unused_files.list_skips()


def _normalize_inputs(inputs: Sequence[Location]) -> list[str]:
    """Return the absolute paths of `inputs`, without duplicates and without paths inside another input."""
    if not inputs or any(str(location) == "" for location in inputs):
        raise InputError("no input was given")
    if url := next((str(location) for location in inputs if is_web_url(str(location))), None):
        raise InputError(f"{url} is a web URL: download it with `gpulinks crawl`, and use that directory as the input")
    try:
        sources = dict.fromkeys(map(get_absolute_path, inputs))
        nested = {source for source in sources if any(parent in sources for parent in _list_ancestors(source))}
        for source in nested:
            list_input(source, max_depth=0)  # Raises if it does not exist.
        for source in filter(is_remote, sources):
            get_file_system(source)
    except ImportError as error:
        raise MissingDependencyError(f"an input's file system is not installed: {error}") from error
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"an input is not a valid path: {error}") from error
    return [source for source in sources if source not in nested]


def _list_ancestors(path: str) -> list[str]:
    return [path[:index] for index, character in enumerate(path) if character == "/"]


def _scan_sibling_images(
    inventories: list[InputInventory], exclude: set[str], cache: ScanCache, mapper: Mapper
) -> list[InputInventory]:
    """If no input has images, list the image files and image archives in the directories of the document files."""
    if any(inventory.has_images for inventory in inventories):
        return []
    roots = dict.fromkeys(
        inventory.listing.root
        for inventory in inventories
        if inventory.listing.is_file and any(scan.has_documents for _, _, scan in inventory.scanned_files)
    )
    listings = [list_input(root, exclude, max_depth=2, mapper=mapper) for root in roots]
    for listing in listings:
        readers = ((file, REGISTRY.get_reader(file.reader_name)) for file in listing.scanned_files)
        listing.scanned_files = [file for file, reader in readers if reader.file_type is FileType.IMAGE_ARCHIVE]
    return scan_listings(listings, cache, mapper)


def _remove_finished_units(
    units: list[Unit], finished: Iterable[ShardProvenance], store: InputStore, used_keys: set[str]
) -> tuple[list[Unit], list[int]]:
    """Return the units that no valid shard in `finished` covers, and the indexes of the valid shards."""
    kept_indexes: list[int] = []
    remaining: set[Unit] | None = None
    for index, provenance in enumerate(finished):
        remaining = set(units) if remaining is None else remaining
        if remaining.issuperset(provenance.shard.units) and check_dependencies(
            provenance.dependencies, store, used_keys
        ):
            remaining.difference_update(provenance.shard.units)
            kept_indexes.append(index)
    return units if remaining is None else [unit for unit in units if unit in remaining], kept_indexes
