"""List an input: level by level, in batches that the workers process if there are many."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from gpulinks.errors import UnusableError
from gpulinks.io.directories import DirectoryEntries, InputDirectory, read_directory
from gpulinks.io.file_systems import get_file_system, is_remote
from gpulinks.io.file_types import FileType, remove_extension
from gpulinks.io.files import File, stat_file
from gpulinks.io.read_errors import translate_read_errors
from gpulinks.io.shards import Unit
from gpulinks.io.zip_archives import has_archive_name
from gpulinks.planning.classification import Listing, classify_files, detect_zip_format
from gpulinks.readers.images import find_sidecar_suffixes
from gpulinks.readers.registry import FALLBACK_FORMAT, REGISTRY

Mapper = Callable[[Callable[[Any], Any], list[Any]], Iterable[Any]]
"""Like `map`. The function and the items are picklable."""
Item = TypeVar("Item")
Result = TypeVar("Result")

BATCH_FILE_COUNT = 1024
_MIN_PARALLEL_BATCH_COUNT = 4
"""Fewer batches take less time than starting the workers."""
_HIDDEN_PREFIXES = (".", "__MACOSX")
_CRAWL_DATABASE, _CRAWL_LOG = ".gpulinks-crawl", "skipped.log"


class _Task(NamedTuple):
    directory: str
    """Relative to the input's directory: empty, or with a trailing slash."""
    part_index: int = 0
    entries: DirectoryEntries | None = None
    """A part of a large directory that was already read."""


def map_batches(
    function: Callable[[Sequence[Item]], Result], items: Sequence[Item], batch_size: int, mapper: Mapper
) -> Iterable[Result]:
    """Apply `function` to consecutive batches of `items`, with `mapper` if there are many."""
    batches = [items[start : start + batch_size] for start in range(0, len(items), batch_size)]
    return (mapper if len(batches) >= _MIN_PARALLEL_BATCH_COUNT else map)(function, batches)


def list_input(source: str, exclude: Collection[str] = (), max_depth: int = -1, mapper: Mapper = map) -> Listing:
    """List `source` without the directories in `exclude`. All paths are absolute; `max_depth` -1 means no limit."""
    if is_remote(source):
        get_file_system(source).invalidate_cache()
    input_directory = InputDirectory(source)
    listing = Listing(source, input_directory.root)
    tasks = _list_file(listing, input_directory) if listing.is_file else [_Task("")]
    run_tasks, parts = partial(_run_tasks, source, listing.root), []
    while tasks:
        unread = [task for task in tasks if not task.entries]
        results = [
            *map_batches(run_tasks, unread, 4 if is_remote(source) else 32, mapper),
            *map_batches(run_tasks, [task for task in tasks if task.entries], 1, mapper),
        ]
        parts += [part for new_parts, _ in results for part in new_parts]
        tasks = [
            task
            for _, new_tasks in results
            for task in new_tasks
            if listing.root + task.directory[:-1] not in exclude and not 0 <= max_depth < task.directory.count("/")
        ]
    # Depth-first order, whichever batch listed a part.
    for _, part in sorted(parts, key=lambda pair: (pair[0].directory.split("/"), pair[0].part_index)):
        listing.add_part(part)
    _remove_linked_copies(listing)
    return listing


def _list_file(listing: Listing, input_directory: InputDirectory) -> list[_Task]:
    file = stat_file(listing.source)
    file_format = REGISTRY.detect_by_name(file.name)
    try:
        with translate_read_errors():
            if has_archive_name(file.name):
                file_format = detect_zip_format(listing.source, file_format)
            elif file_format.file_type in (FileType.UNKNOWN, FileType.SIDECAR):
                file_format = REGISTRY.detect_by_content(listing.source) or FALLBACK_FORMAT
    except UnusableError as error:
        listing.add_skip(file.name, error.reason, error.detail)
        return []
    if file_format.file_type is FileType.ZIP:
        return [_Task(file.name + "/")]
    if file_format.file_type is FileType.IMAGE:
        sidecars = _SidecarLookup(listing, input_directory)
        stem = remove_extension(file.name)
        found = [sidecars.found[stem + suffix] for suffix in find_sidecar_suffixes(file.name, sidecars)]
        fingerprints = {name[len(stem) :]: fingerprint for name, fingerprint in found}
        listing.add_image(file_format, file.name, (file.fingerprint, file.size), fingerprints)
    else:
        listing.add_file(file_format, file.name, (file.fingerprint, file.size))
    return []


class _SidecarLookup:
    """The names of the files beside an input that is one image, without listing its directory."""

    def __init__(self, listing: Listing, input_directory: InputDirectory) -> None:
        self._listing, self._input_directory = listing, input_directory
        self.found: dict[str, tuple[str, str]] = {}
        """The name on disk and the fingerprint."""

    def __contains__(self, name: object) -> bool:
        try:
            if sidecar := self._input_directory.find_file(str(name)):
                self.found[str(name)] = sidecar.name, sidecar.fingerprint
        except UnusableError as error:
            if not self._listing.skips:
                self._listing.add_skip(str(name), error.reason, error.detail)
        return name in self.found


def _run_tasks(source: str, root: str, tasks: Sequence[_Task]) -> tuple[list[tuple[_Task, Listing]], list[_Task]]:
    """Return the listing of each task, and the tasks of the next level."""
    parts, new_tasks, file_count = [], [], 0
    for directory, part_index, entries in tasks:
        part = Listing(source, root)
        parts.append((_Task(directory, part_index), part))
        if entries is None:
            entries = _read_visible_entries(part, directory)
            new_tasks += [_Task(f"{directory}{name}/") for name in entries.subdirectories]
            file_count += len(entries.files)
            # Past one batch of files, only the directories that are too small for a task are classified here.
            if file_count > BATCH_FILE_COUNT and len(entries.files) > BATCH_FILE_COUNT // 8:
                new_tasks += [_Task(directory, *pair) for pair in enumerate(_split_entries(entries), 1)]
                continue
        new_tasks += [_Task(name + "/") for name in classify_files(part, directory, entries)]
    return parts, new_tasks


def _read_visible_entries(listing: Listing, directory: str) -> DirectoryEntries:
    """Return the sorted files and subdirectories, and add the other entries to `listing`."""
    try:
        with translate_read_errors():
            if is_remote(listing.root):  # A worker's listing cache may be from an earlier run.
                get_file_system(listing.root).invalidate_cache(listing.root + directory)
            entries = read_directory(listing.root + directory, listing.root)
    except UnusableError as error:
        listing.add_skip(directory.rstrip("/") or ".", error.reason, error.detail)
        return DirectoryEntries()
    files = entries.files
    if ".gpulinks" in files or ("run.json" in files and {"images", "skipped"} <= {*entries.subdirectories}):
        return DirectoryEntries()
    if _CRAWL_DATABASE in files and _CRAWL_LOG in files:
        files.remove(_CRAWL_LOG)
    for name, reason, detail in sorted(entries.omitted):
        listing.add_skip(directory + name, reason, detail)
    for names, kind in ((files, "file"), (entries.subdirectories, "directory, whose files are not listed")):
        if hidden := sorted(name for name in names if name.startswith(_HIDDEN_PREFIXES)):
            names[:] = [name for name in names if not name.startswith(_HIDDEN_PREFIXES)]
            listing.unused |= {
                directory + name: f"a hidden {kind}" for name in hidden if not name.startswith(".gpulinks")
            }
        # With the dot, an image without an extension is adjacent to its sidecars.
        names.sort(key=lambda name: name if "." in name else name + ".")
    listing.link_targets = {directory + name: target for name, target in entries.link_targets.items()}
    listing.blob_paths = {directory + name: path for name, path in entries.blob_paths.items()}
    return entries


def _split_entries(entries: DirectoryEntries) -> Iterator[DirectoryEntries]:
    """Split the sorted files into parts that keep each image with its sidecars."""
    files, start = entries.files, 0
    while start < len(files):
        end = min(start + BATCH_FILE_COUNT, len(files))
        prefix = _get_sample_prefix(files[end - 1])
        while end < len(files) and files[end].startswith(prefix):
            end += 1
        names = files[start:end]
        statuses = {name: entries.statuses[name] for name in names} if entries.statuses else {}
        yield DirectoryEntries(names, statuses=statuses)
        start = end


def _get_sample_prefix(name: str) -> str:
    return name.partition(".")[0] + "."


def _remove_linked_copies(listing: Listing) -> None:
    """Keep one of a file and the symbolic links to it, and any other that has a caption file of its own."""
    if not (link_targets := listing.link_targets | listing.blob_paths):
        return
    targets = set(link_targets.values())
    listing.unused = {name: detail for name, detail in listing.unused.items() if name not in targets}
    groups: dict[str, list[Unit | File]] = defaultdict(list)
    items: list[Unit | File] = [*listing.pages, *listing.images, *listing.scanned_files]
    for item in items:
        if (target := link_targets.get(item.name, item.name)) in targets:
            groups[target].append(item)
    removed_names = set()
    for target, group in groups.items():
        # A content-addressed target, as in a Hugging Face cache, has neither a telling name nor sidecars.
        group.sort(
            key=lambda item: (
                not _get_suffixes(item),
                REGISTRY.get_file_type(item.name) is FileType.UNKNOWN,
                item.name != target,
            )
        )
        fingerprints = {group[0].fingerprint}
        for item in group[1:]:
            if not _get_suffixes(item) or item.fingerprint in fingerprints:
                removed_names.add(item.name)
                for name in (item.name, *(remove_extension(item.name) + suffix for suffix in _get_suffixes(item))):
                    listing.unused[name] = f"through a symbolic link, it repeats {group[0].name}"
            fingerprints.add(item.fingerprint)
    listing.pages = [unit for unit in listing.pages if unit.name not in removed_names]
    listing.images = [unit for unit in listing.images if unit.name not in removed_names]
    listing.scanned_files = [file for file in listing.scanned_files if file.name not in removed_names]


def _get_suffixes(item: Unit | File) -> tuple[str, ...]:
    return item.extra if isinstance(item, Unit) else ()
