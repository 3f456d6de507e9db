"""Tar files of images: WebDataset shards, img2dataset shards and archived directories."""

import posixpath
import tarfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO

from upath import UPath

from gpulinks.errors import Reason, UnusableError
from gpulinks.io.file_types import FileType, detect_image_format, remove_extension
from gpulinks.io.files import File, is_compressed_member, open_file, read_range
from gpulinks.io.locator import LocatorType
from gpulinks.io.read_errors import translate_read_errors
from gpulinks.io.scan_cache import ScanCache
from gpulinks.io.url_index import EntryType, IndexEntry, compute_name_key, compute_url_key, hash_text
from gpulinks.io.urls import list_member_names
from gpulinks.readers.base import Scan
from gpulinks.readers.images import (
    MAX_SIDECAR_BYTES,
    ImageMetadata,
    find_sidecar_suffixes,
    is_json_sidecar,
    merge_sidecars,
    parse_sidecar,
)
from gpulinks.readers.record_files import RecordFileReader, RecordWriter
from gpulinks.readers.records import Record, Reference
from gpulinks.storage import open_atomic_writer

_MAX_LINK_DEPTH = 8
_SIGNATURE_BYTES = 64


@dataclass
class _Members:
    """The members of a tar file by name. A link has the byte range of its target."""

    images: list[tuple[str, int, int]] = field(default_factory=list)
    """The name, offset and size of each."""
    sidecars: dict[str, ImageMetadata] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)
    page_count: int = 0

    def iter_samples(self) -> Iterator[tuple[str, int, int, ImageMetadata]]:
        """Yield each image with its sidecars' metadata, then add the remaining sidecars to `unused`."""
        own_sidecars = {
            name: [remove_extension(name) + suffix for suffix in find_sidecar_suffixes(name, self.sidecars)]
            for name, _, _ in self.images
        }
        used_names = {name for names in own_sidecars.values() for name in names}
        # An archived directory's stem ends at the last dot of a name; a WebDataset key ends at the first.
        shared: dict[tuple[str, bool], str] = {}
        for name in sorted(self.sidecars, key=lambda name: remove_extension(name) != _get_key(name)):
            if name not in used_names or remove_extension(name) == _get_key(name):
                shared.setdefault((_get_key(name), is_json_sidecar(name)), name)
        for name, offset, size in self.images:
            own = {is_json_sidecar(sidecar): sidecar for sidecar in own_sidecars[name]}
            candidates = (own.get(is_json) or shared.get((_get_key(name), is_json)) for is_json in (False, True))
            names = list(filter(None, candidates))
            used_names.update(names)
            yield name, offset, size, merge_sidecars([self.sidecars[sidecar] for sidecar in names])
        self.unused += [name for name in self.sidecars if name not in used_names]


def _get_key(name: str) -> str:
    directory, slash, base_name = name.rpartition("/")
    return directory + slash + base_name.partition(".")[0]


class WebDatasetReader(RecordFileReader):
    name = "webdataset"
    file_type = FileType.IMAGE_ARCHIVE
    extensions = ("tar", "tgz")
    locator_type = LocatorType.MEMBER

    def __init__(self, get_file_type: Callable[[str], FileType]) -> None:
        """`get_file_type` classifies a tar member by its name."""
        self._get_file_type = get_file_type

    def match_file(self, name: str, header: bytes) -> bool:
        return header[257:262] == b"ustar"

    def scan_file(self, file: File, cache: ScanCache) -> Scan:
        scan = Scan(in_copy=is_compressed_member(file.path) or not self.match_file("", read_range(file.path, 0, 512)))
        if scan.in_copy and (error := cache.write_copy(file.path)):
            scan.add_error(error)
        members = self._read_members(cache.get_copy_path(file.path) if scan.in_copy else file.path, scan)
        names_by_error: dict[tuple[Reason, str], list[str]] = defaultdict(list)
        references, fingerprint = [], hash_text(file.fingerprint)
        for name, offset, size, metadata in members.iter_samples():
            if metadata.error:
                names_by_error[metadata.error].append(name)
            references.append(Reference([name], None, metadata.caption, (offset, size), metadata.original_size))
            entry = IndexEntry(0, 0, EntryType.CONTENT, 0, self.locator_type, offset, size, scan.in_copy)
            entry = entry._replace(fingerprint=fingerprint).add_original_size(metadata.original_size)
            scan.index_entries += [
                entry._replace(key=compute_name_key(key)) for key in list_member_names(file.path, name)
            ]
            if url := metadata.url:
                scan.index_entries.append(entry._replace(key=compute_url_key(url), url_hash=hash_text(url)))
        members.unused += _write_records(references, file, cache, scan)
        for (reason, cause), names in names_by_error.items():
            subject = names[0] if len(names) == 1 else f"{names[0]} and of {len(names) - 1:,} more"
            scan.errors.append((reason, f"the .json file of {subject} is {cause}, so the image is used without it"))
        if members.page_count:
            detail = f"{members.page_count} HTML pages in a tar file are not read: unpack it"
            scan.errors.append((Reason.UNSUPPORTED, detail))
        if members.unused:
            detail = (
                f"{len(members.unused):,} of its members, such as {members.unused[0][:200]}, give no image or caption"
            )
            scan.errors.append((Reason.UNUSED, detail))
        return scan

    def _read_members(self, path: str, scan: Scan) -> _Members:
        members, ranges, links = _Members(), {}, {}
        try:
            with translate_read_errors(), open_file(path) as stream:
                try:
                    for member in _iter_members(stream):
                        name = member.name.removeprefix("./")
                        if member.islnk() or member.issym():
                            directory = posixpath.dirname(name) if member.issym() else ""
                            links[name] = posixpath.normpath(posixpath.join(directory, member.linkname))
                        elif member.isreg() and not member.issparse():
                            ranges[name] = member.offset_data, member.size
                            self._add_member(members, stream, name, *ranges[name])
                        elif not member.isdir():
                            members.unused.append(name)
                finally:
                    for name, target in links.items():
                        for _ in range(_MAX_LINK_DEPTH):
                            target = links.get(target, target)
                        if target in ranges:
                            self._add_member(members, stream, name, *ranges[target])
                        else:
                            members.unused.append(name)
        except UnusableError as error:
            if not scan.errors:
                scan.add_error(error, f"{error.detail}, after {len(members.images)} images")
        return members

    def _add_member(self, members: _Members, stream: IO[bytes], name: str, offset: int, size: int) -> None:
        file_type = None if name.rpartition("/")[2].startswith(".") else self._get_file_type(name)
        if file_type in (FileType.SIDECAR, FileType.UNKNOWN):
            stream.seek(offset)
        if file_type is FileType.SIDECAR:
            members.sidecars[name] = parse_sidecar(name, stream.read(min(size, MAX_SIDECAR_BYTES)))
        elif file_type is FileType.IMAGE or (
            file_type is FileType.UNKNOWN and detect_image_format(stream.read(min(size, _SIGNATURE_BYTES)))
        ):
            members.images.append((name, offset, size))
        elif file_type is FileType.PAGE:
            members.page_count += 1
        else:
            members.unused.append(name)


def _write_records(references: list[Reference], file: File, cache: ScanCache, scan: Scan) -> list[str]:
    """Write the captioned images, then the others. Return the names of the links that only repeat an image."""
    captions_by_offset: dict[int, set[str | None]] = defaultdict(set)
    repeated_names = []
    with open_atomic_writer(UPath(cache.get_records_path(file.path))) as stream:
        writer = RecordWriter(stream, scan.spans, file.fingerprint)
        for reference in sorted(references, key=lambda reference: not reference.caption):
            offset, _ = reference.member_range or (0, 0)
            captions = captions_by_offset[offset]
            if reference.caption in captions or (captions and not reference.caption):
                repeated_names.append(reference.urls[0])
                continue
            captions.add(reference.caption)
            writer.write(Record([reference]), is_uncaptioned=not reference.caption)
            scan.image_count += 1
            if not reference.caption:
                scan.optional_images.append((offset, offset))
        writer.end_span()
    return repeated_names


def _iter_members(stream: IO[bytes]) -> Iterator[tarfile.TarInfo]:
    """Yield the complete members. Raise on truncation or a corrupt header, which `tarfile` treats as the end."""
    size = stream.seek(0, 2)
    stream.seek(0)
    try:
        with tarfile.TarFile(fileobj=stream) as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                if member.isreg() and not member.issparse() and member.offset_data + member.size > size:
                    raise EOFError
                yield member
            stream.seek(archive.offset)
    except tarfile.TarError as error:
        raise EOFError if stream.tell() >= size else OSError(f"not a valid tar file: {error}") from error
    end_block = stream.read(512)
    if len(end_block) < 512:
        raise EOFError
    if any(end_block):
        raise OSError("a tar header is damaged")
