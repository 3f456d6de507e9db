"""Assign every file of a directory its role in a run. For a large input this runs in the workers."""

from collections.abc import Container
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice

from gpulinks.errors import Reason, Skip, UnusableError
from gpulinks.io.directories import DirectoryEntries
from gpulinks.io.file_systems import Status, compute_digest, get_plain_status
from gpulinks.io.file_types import SCANNED_FILE_TYPES, FileType, remove_extension
from gpulinks.io.files import File, escape_surrogates
from gpulinks.io.read_errors import translate_read_errors
from gpulinks.io.scan_cache import ScanCache
from gpulinks.io.shards import Unit
from gpulinks.io.zip_archives import has_archive_name, load_archive, split_member_path
from gpulinks.readers.images import find_sidecar_suffixes
from gpulinks.readers.registry import REGISTRY, FileFormat

_BACKUP_SUFFIXES = (".orig", ".bak", "~")
_NO_CACHE = ScanCache("")


@dataclass
class Listing:
    """The files of the input `source`, or of a part of it. Names are relative to `root`."""

    source: str
    root: str
    pages: list[Unit] = field(default_factory=list)
    images: list[Unit] = field(default_factory=list)
    scanned_files: list[File] = field(default_factory=list)
    """The archives and tables."""
    skips: list[Skip] = field(default_factory=list)
    unused: dict[str, str] = field(default_factory=dict)
    """Maps each remaining file to the detail of its `unused` row, which it gets unless a URL resolves to it."""
    link_targets: dict[str, str] = field(default_factory=dict)
    blob_paths: dict[str, str] = field(default_factory=dict)
    """See `DirectoryEntries` for both."""

    @property
    def is_file(self) -> bool:
        return self.source.rstrip("/") + "/" != self.root

    def add_part(self, other: "Listing") -> None:
        self.pages += other.pages
        self.images += other.images
        self.scanned_files += other.scanned_files
        self.skips += other.skips
        self.unused |= other.unused
        self.link_targets |= other.link_targets
        self.blob_paths |= other.blob_paths

    def add_file(self, file_format: FileFormat, name: str, status: Status, suffixes: tuple[str, ...] = ()) -> None:
        """`suffixes` are those of an image's sidecars."""
        if file_format.file_type is FileType.UNSUPPORTED:
            self.add_skip(name, Reason.UNSUPPORTED, "this kind of archive is not read: unpack it")
            return
        file = File(self.root, name, *status, file_format.reader_name)
        if file_format.file_type in SCANNED_FILE_TYPES:
            self.scanned_files.append(file)
            return
        reader = REGISTRY.get_reader(file.reader_name)
        units = self.pages if file_format.file_type is FileType.PAGE else self.images
        for offset, size, cost, fingerprint, *_ in reader.scan_file(file, _NO_CACHE).spans:
            units.append(Unit(self.source, reader.unit_type, name, fingerprint, cost, offset, size, False, suffixes))

    def add_image(self, file_format: FileFormat, name: str, status: Status, sidecars: dict[str, str]) -> None:
        """`sidecars` maps the suffix of each sidecar to its fingerprint."""
        if sidecars:
            status = compute_digest(" ".join([status[0], *sidecars.values()])), status[1]
        self.add_file(file_format, name, status, _intern_suffixes(tuple(sidecars)))

    def add_skip(self, name: str, reason: Reason, detail: str) -> None:
        self.skips.append(self.create_skip(name, reason, detail))

    def create_skip(self, name: str, reason: Reason, detail: str, is_image: bool = False) -> Skip:
        escaped_name = escape_surrogates(name)
        is_image = is_image or REGISTRY.get_file_type(name) is FileType.IMAGE
        page, image = (None, escaped_name) if is_image else (escaped_name, None)
        return Skip(escape_surrogates(self.source), page, image, reason, escape_surrogates(detail))


def classify_files(listing: Listing, directory: str, entries: DirectoryEntries) -> list[str]:
    """Add `entries.files` of `directory` to `listing`. Return the zip archives among them, which are to be listed."""
    path, names = listing.root + directory, set(entries.files)
    formats = {name: REGISTRY.detect_by_name(name) for name in entries.files}
    sidecar_names = {name for name, file_format in formats.items() if file_format.file_type is FileType.SIDECAR}
    orphans, archives = set(sidecar_names), []

    def get_status(name: str) -> Status:
        if status := entries.statuses.get(name) or get_plain_status(path + name):
            return status
        raise FileNotFoundError(name)

    def add_file(name: str) -> None:
        file_format = _detect_format(path, name, formats[name], names)
        if isinstance(file_format, str):
            listing.unused[directory + name] = file_format
        elif file_format.file_type is FileType.ZIP:
            archives.append(directory + name)
        elif file_format.file_type is FileType.IMAGE:
            stem = remove_extension(name)
            suffixes = find_sidecar_suffixes(name, sidecar_names) if sidecar_names and name not in orphans else ()
            fingerprints = {suffix: get_status(stem + suffix)[0] for suffix in suffixes}
            listing.add_image(file_format, directory + name, get_status(name), fingerprints)
            orphans.difference_update([stem + suffix for suffix in suffixes])
        else:
            listing.add_file(file_format, directory + name, get_status(name))

    def add_files(file_names: list[str]) -> None:
        remaining = iter(file_names)
        while True:  # One context manager for all files, because it costs as much as the rest.
            try:
                with translate_read_errors():
                    for name in remaining:
                        add_file(name)
                return
            except UnusableError as error:
                listing.add_skip(directory + name, error.reason, error.detail)

    add_files([name for name in entries.files if name not in sidecar_names])
    add_files(sorted(orphans))
    return archives


def _detect_format(directory: str, name: str, named_format: FileFormat, siblings: Container[str]) -> FileFormat | str:
    """Return the format of the file `name`, or why it is unused."""
    if named_format.file_type is FileType.SIDECAR:
        return REGISTRY.detect_by_content(directory + name) or "no image uses it as its caption or metadata"
    if has_archive_name(name):
        return detect_zip_format(directory + name, named_format)
    if named_format.file_type is not FileType.UNKNOWN:
        return named_format
    if any(name.endswith(suffix) and name.removesuffix(suffix) in siblings for suffix in _BACKUP_SUFFIXES):
        return "a backup of another file"
    return REGISTRY.detect_by_content(directory + name) or "not a page, an image, a table or an archive"


def detect_zip_format(path: str, named_format: FileFormat) -> FileFormat:
    """A zip archive is listed as a directory, unless it only compresses one file, as `docs.jsonl.zip` does."""
    if split_member_path(path):
        return FileFormat(FileType.UNSUPPORTED)
    members = load_archive(path).members
    names = list(islice((name for name in members if not name.startswith("__MACOSX")), 2))
    if len(names) == 1 and named_format.reader_name:
        return named_format
    if len(names) == 1 and (member_format := REGISTRY.detect_by_name(names[0])).file_type is FileType.TABLE:
        return member_format
    return FileFormat(FileType.ZIP)


@lru_cache
def _intern_suffixes(suffixes: tuple[str, ...]) -> tuple[str, ...]:
    """Share one tuple among millions of images."""
    return suffixes
