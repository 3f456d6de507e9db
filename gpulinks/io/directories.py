"""Directory listing and file lookup, local, remote or in a zip archive, confined to an input's directory."""

# ruff: noqa: PTH110, PTH112, PTH116, PTH208 -- this runs for every image, and pathlib costs more than the system calls.
import os
import posixpath
import re
import stat
import unicodedata
from dataclasses import dataclass, field
from functools import lru_cache

from gpulinks.errors import Reason, UnusableError
from gpulinks.io.file_systems import (
    Status,
    compute_local_fingerprint,
    compute_remote_fingerprint,
    get_file_system,
    get_remote_info,
    is_remote,
)
from gpulinks.io.files import find_archive_member
from gpulinks.io.locator import Locator, ResolvedImage
from gpulinks.io.read_errors import is_transient, translate_read_errors, translate_remote_errors
from gpulinks.io.zip_archives import ZipArchive, has_archive_name, split_member_path

_OUTSIDE_ROOT_DETAIL = "outside the input folder, so it is not read"
_EXTERNAL_LINK_DETAIL = f"a symbolic link leads {_OUTSIDE_ROOT_DETAIL}"
_MAX_NAME_LENGTH = 4096
_BLOB_PATH = re.compile(r"(?P<parent>.*)/blobs/(?P<shared_prefix>[0-9a-f]{2}/)?[0-9a-f]+")
_Entry = tuple[str, str]
"""An absolute path as it is spelled on disk, and the same path without symbolic links."""


@dataclass(slots=True)
class DirectoryEntries:
    files: list[str] = field(default_factory=list)
    subdirectories: list[str] = field(default_factory=list)
    """Excludes symbolic links, which would list a directory twice."""
    statuses: dict[str, Status] = field(default_factory=dict)
    """By name in `files`. Empty for a local directory, where each status takes a system call."""
    link_targets: dict[str, str] = field(default_factory=dict)
    """Maps each symbolic link in `files` to the path of its target relative to the input's directory."""
    blob_paths: dict[str, str] = field(default_factory=dict)
    """Maps each link of a Hugging Face snapshot in `files` to the absolute path of its target outside the input."""
    omitted: list[tuple[str, Reason, str]] = field(default_factory=list)
    """The name, reason and detail of every other entry."""


def read_directory(path: str, root: str) -> DirectoryEntries:
    """List `path`, which is `root` or a descendant of it. Both have a trailing slash."""
    if member := find_archive_member(path):
        return _read_archive_directory(*member)
    return _read_remote_directory(path) if is_remote(path) else _read_local_directory(path, root)


def _read_local_directory(path: str, root: str) -> DirectoryEntries:
    result = DirectoryEntries()
    with os.scandir(path) as entries:
        for entry in entries:
            if entry.is_file(follow_symlinks=False):
                result.files.append(entry.name)
            elif entry.is_dir(follow_symlinks=False):
                result.subdirectories.append(entry.name)
            elif not entry.is_symlink():
                result.omitted.append((entry.name, Reason.UNSUPPORTED, "not a regular file"))
            elif (target := _resolve_link(entry.path, root)) is None:
                result.omitted.append((entry.name, Reason.OUTSIDE_ROOT, _EXTERNAL_LINK_DETAIL))
            elif not os.path.exists(entry.path):
                result.omitted.append((entry.name, Reason.MISSING, "a symbolic link whose target does not exist"))
            elif entry.is_file():
                result.files.append(entry.name)
                targets = result.link_targets if target.startswith(root) else result.blob_paths
                targets[entry.name] = target.removeprefix(root)
            else:
                detail = f"a symbolic link to {(target + '/').removeprefix(root) or './'}, which is not listed twice"
                result.omitted.append((entry.name, Reason.UNUSED, detail))
    return result


def _read_remote_directory(path: str) -> DirectoryEntries:
    result = DirectoryEntries()
    with translate_remote_errors(path):
        infos = get_file_system(path).ls(path.rstrip("/"), detail=True)
    for info in infos:
        if info["type"] == "directory":
            result.subdirectories.append(info["name"].rstrip("/").rpartition("/")[2])
        elif not info["name"].endswith("/"):  # S3 consoles create such an empty object as a directory marker.
            result.statuses[info["name"].rpartition("/")[2]] = compute_remote_fingerprint(info), info["size"]
    result.files = list(result.statuses)
    return result


def _read_archive_directory(archive: ZipArchive, directory: str) -> DirectoryEntries:
    names = archive.children.get(directory, ())
    statuses = {name: archive.get_status(directory + name) for name in names if not name.endswith("/")}
    result = DirectoryEntries(list(statuses), [name[:-1] for name in names if name.endswith("/")], statuses)
    if not directory:
        detail = "the path of the zip member contains .., has more than 64 parts, or is that of a later member"
        result.omitted = [(name, Reason.UNREADABLE, detail) for name in archive.rejected_names]
    return result


class InputDirectory:
    """The directory `source`, or the parent of `source` if it is a file. `root` is its path with a trailing slash."""

    def __init__(self, source: str) -> None:
        is_directory = (
            get_remote_info(source).get("type") == "directory" if is_remote(source) else os.path.isdir(source)
        )
        self.root = (source if is_directory else source.rpartition("/")[0]).rstrip("/") + "/"
        self._subdirectories: dict[str, _Entry | None] = {"": (self.root, self.root)}
        self._known_files: dict[str, bool] = {}

    def has_file(self, name: str) -> bool:
        """Return whether `find_file` finds `name`. The result is cached."""
        if name not in self._known_files:
            try:
                self._known_files[name] = bool(self.find_file(name))
            except UnusableError:
                self._known_files[name] = False
        return self._known_files[name]

    def find_archive(self, name: str) -> str:
        """Return the relative path, with a trailing slash, of the zip archive that contains `name`, or else ""."""
        parts = split_member_path(self.root + name)
        return parts[0].removeprefix(self.root) + "/" if parts else ""

    def find_file(self, name: str) -> ResolvedImage | None:
        """Look up the relative path `name`. Raises `UnusableError` if it resolves outside `root`.

        The locator has the path of a symbolic link's target, so that a file and a link to it are one image.
        """
        name = posixpath.normpath(name)
        if name.partition("/")[0] in ("..", "") or os.path.splitdrive(name)[0]:
            raise UnusableError(Reason.OUTSIDE_ROOT, _OUTSIDE_ROOT_DETAIL)
        if len(name) >= _MAX_NAME_LENGTH or "\0" in name:
            return None
        parent, _, base_name = name.rpartition("/")
        if (directory := self._find_subdirectory(parent)) is None:
            return self._find_member(name)
        if is_remote(self.root):
            info = get_remote_info(self.root + name)
            if info.get("type") == "file":
                locator = Locator(self.root + name, size=info["size"])
                return ResolvedImage(name, locator, compute_remote_fingerprint(info))
        elif entry := self._stat_entry(directory, base_name):
            (path, target), status = entry
            if stat.S_ISREG(status.st_mode):
                locator = Locator(target, size=status.st_size)
                return ResolvedImage(path.removeprefix(self.root), locator, compute_local_fingerprint(status))
        return None

    def _find_member(self, name: str) -> ResolvedImage | None:
        parts = name.split("/")
        for depth in (depth for depth, part in enumerate(parts[:-1], 1) if has_archive_name(part)):
            if self.has_file("/".join(parts[:depth])):  # This excludes an archive outside `root`.
                with translate_read_errors():
                    member = find_archive_member(self.root + name)
                if member is None:
                    return None
                archive, member_name = member
                if member_name not in archive.members:
                    member_name = _map_folded_members(archive).get(_fold_name(member_name), "")
                if not member_name:
                    return None
                path, (fingerprint, size) = f"{archive.path}/{member_name}", archive.get_status(member_name)
                return ResolvedImage(path.removeprefix(self.root), Locator(path, size=size), fingerprint)
        return None

    def _find_subdirectory(self, name: str) -> _Entry | None:
        """Return the paths of the subdirectory `name`, with trailing slashes."""
        if name in self._subdirectories:
            return self._subdirectories[name]
        directory, prefix = self._subdirectories[""], ""
        for part in name.split("/"):
            prefix = f"{prefix}/{part}" if prefix else part
            if directory and prefix not in self._subdirectories:
                self._subdirectories[prefix] = self._find_child_directory(directory, part)
            if not (directory := self._subdirectories.get(prefix)):
                break
        return directory

    def _find_child_directory(self, parent: _Entry, name: str) -> _Entry | None:
        if is_remote(self.root):
            path = parent[0] + name
            return (path + "/", path + "/") if get_remote_info(path).get("type") == "directory" else None
        entry = self._stat_entry(parent, name)
        return (entry[0][0] + "/", entry[0][1] + "/") if entry and stat.S_ISDIR(entry[1].st_mode) else None

    def _stat_entry(self, parent: _Entry, name: str) -> tuple[_Entry, os.stat_result] | None:
        """Return the paths of a local directory entry, and its status after following a symbolic link."""
        directory = parent[1]
        try:
            try:
                status = os.lstat(directory + name)
            except FileNotFoundError:
                # Sites created on Windows or macOS may use another case or Unicode normalization form.
                name = _map_folded_names(directory, os.stat(directory).st_mtime_ns).get(_fold_name(name), name)
                status = os.lstat(directory + name)
            if not stat.S_ISLNK(status.st_mode):
                return (parent[0] + name, directory + name), status
            if (target := _resolve_link(directory + name, self.root)) is None:
                raise UnusableError(Reason.OUTSIDE_ROOT, _EXTERNAL_LINK_DETAIL)
            # A blob is read through its link, so that every locator is inside the input.
            path = target if (target + "/").startswith(self.root) else directory + name
            return (parent[0] + name, path), os.stat(target)
        except (OSError, UnicodeError) as error:
            if isinstance(error, OSError) and is_transient(error):
                raise
            return None


def _resolve_link(path: str, root: str) -> str | None:
    """Return the real path of the link `path`, or None if it must not be read. `root` has a trailing slash."""
    target = os.path.realpath(path).replace(os.sep, "/")
    return target if (target + "/").startswith(root) or _is_snapshot_blob(path, target) else None


def _is_snapshot_blob(path: str, target: str) -> bool:
    """Whether `path` is in a snapshot of a Hugging Face cache, and `target` is a content-addressed file of that cache.

    A repository has `snapshots/` beside `blobs/HASH`. Repositories share `blobs/PREFIX/HASH` in their parent. The
    directories that decide this are above the input, so its content cannot extend the boundary.
    """
    if not (match := _BLOB_PATH.fullmatch(target)) or os.path.isdir(target):
        return False
    repository = r"/[a-z]+--[^/]+" if match["shared_prefix"] else ""
    return bool(re.match(f"{re.escape(match['parent'])}{repository}/snapshots/", path))


def _fold_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


@lru_cache(maxsize=32)
def _map_folded_names(directory: str, _mtime_ns: int) -> dict[str, str]:
    return {_fold_name(name): name for name in sorted(os.listdir(directory))}


@lru_cache(maxsize=4)
def _map_folded_members(archive: ZipArchive) -> dict[str, str]:
    return {_fold_name(name): name for name in sorted(archive.members)}
