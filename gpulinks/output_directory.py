"""An output directory: its paths, its manifest `run.json`, its ownership marker and its lock."""

import fcntl
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from upath import UPath

from gpulinks.errors import InputError, OutputError
from gpulinks.schemas import FORMAT_VERSION
from gpulinks.settings import Settings
from gpulinks.staging import STAGING_NAME, get_current_directory
from gpulinks.storage import is_local, is_partial_file, list_directory, make_directory, remove_file, write_bytes

logger = logging.getLogger(__name__)

MANIFEST_NAME = "run.json"
MODEL_MANIFEST_NAME = "model.json"
MARKER_NAME = ".gpulinks"
LEASE_SECONDS = 60
_IGNORED_NAMES = {"lost+found", ".DS_Store", ".gitignore", ".gitkeep"}


class OutputLayout:
    """The paths in an output directory, or in its staging directory, where a finished run's replacement is built."""

    def __init__(self, output_directory: UPath) -> None:
        self.output_directory = output_directory
        self.root = output_directory.parent if output_directory.name == STAGING_NAME else output_directory
        """The directory that the user named."""
        self.staging_directory = self.root / STAGING_NAME
        self.manifest = output_directory / MANIFEST_NAME
        self.report = output_directory / "report.html"
        self.images = output_directory / "images"
        self.pages = output_directory / "pages"
        self.skipped = output_directory / "skipped"
        self.input_skips = self.skipped / "inputs.parquet"
        self.model = output_directory / "model"
        self.index = output_directory / "index"
        self.work_directory = output_directory / "work"
        self.state = self.work_directory / "state.json"
        self.plan = self.work_directory / "plan.txt"
        self.checksums = self.work_directory / "checksums.json"
        self.scan_cache = self.root / "work" / "sources"
        self.leases = self.root / "work" / "leases"
        self.fitted_model = self.work_directory / "fitted"
        """The model as the fit stage saves it, before clustering."""
        self.linked = self.work_directory / "linked"
        self.tag_inputs = self.work_directory / "evidence"
        self.completion_records = self.work_directory / "done"
        self.clustering = self.work_directory / "clustering"
        self.clustering_marker = self.clustering / "complete"
        # Renaming is cheap on a local file system, so there `images/` is filled only once every part is written.
        self.tagged = self.work_directory / "tagged" if is_local(output_directory) else self.images

    @property
    def managed_directories(self) -> list[UPath]:
        """The subdirectories whose files a run reads or removes."""
        directories = (self.images, self.pages, self.skipped, self.model, self.index, self.work_directory)
        return [self.staging_directory, *(self.root / directory.name for directory in directories)]

    def get_name(self, path: UPath) -> str:
        """Return `path` relative to the output directory."""
        return path.path.removeprefix(self.output_directory.path).lstrip("/")

    def get_linked_path(self, shard_id: int) -> UPath:
        return self.linked / f"{shard_id:06d}.arrow"

    def get_tag_inputs_path(self, shard_id: int) -> UPath:
        return self.tag_inputs / f"{shard_id:06d}.arrow"

    def get_completion_record_path(self, shard_id: int) -> UPath:
        return self.completion_records / f"{shard_id:06d}.json"


class VersionedModel(BaseModel):
    """A JSON file with a format version. A field's stored key is its alias if it has one, otherwise its name."""

    model_config = ConfigDict(populate_by_name=True)

    format_version: int = FORMAT_VERSION

    def write(self, path: UPath) -> None:
        write_bytes(path, self.model_dump_json(indent=2, by_alias=True).encode() + b"\n")

    @classmethod
    def read(cls, path: UPath) -> Self:
        """Raise `InputError` if `path` is missing or invalid, or its version is above `FORMAT_VERSION`."""
        try:
            content = path.read_bytes()
            version = VersionedModel.model_validate_json(content).format_version
            if not 1 <= version <= FORMAT_VERSION:
                raise InputError(f"{path} has format version {version}; this gpulinks reads 1 to {FORMAT_VERSION}")
            return cls.model_validate_json(content)
        except FileNotFoundError as error:
            raise InputError(f"{path} is missing") from error
        except ValidationError as error:
            detail = error.errors()[0]["msg"]
            raise InputError(f"{path} is damaged, or was not written by gpulinks: {detail}") from error


class Counts(BaseModel):
    """The `counts` object of `run.json`."""

    pages: int = 0
    """Pages read, with or without images. An image-text pair without a page is not counted."""
    paragraphs: int = 0
    images: int = 0
    """Rows of `images/`."""
    linked: int = 0
    """Images linked to a paragraph."""
    without_text: int = 0
    """Images whose texts have no term to tag them with."""
    clusters: int = 0
    skipped: dict[str, int] = {}
    """Rows of `skipped/`, by reason."""


class Part(BaseModel):
    """The output of one shard: the files called `name` in `images/` and in `pages/`."""

    name: str
    images: int
    """Rows in `images/`."""
    pages: int
    """Rows in `pages/`."""

    @property
    def shard_id(self) -> int:
        return int(self.name.partition(".")[0])


class Manifest(VersionedModel):
    """`run.json`. It is written last, so a run without it is unfinished."""

    version: str
    """The release of gpulinks that wrote the directory."""
    inputs: list[str]
    settings: Settings
    device: str
    workers: int
    counts: Counts
    parts: list[Part]
    """In row order. A part may have no rows."""
    seconds: dict[str, float]
    """Wall-clock time of each stage, in execution order. A resumed run counts its last attempt only."""
    limited_by: str
    """A description of the bottleneck."""

    def describe_textless_images(self) -> str:
        """Return a note for the summary and the report, or "" if every image has text or `vision.clip` is set."""
        if not (count := self.counts.without_text) or self.settings.vision.clip != "off":
            return ""
        subject = "1 image has" if count == 1 else f"{count:,} images have"
        return f"{subject} no text to take tags from; --config clip tags such images by their pixels"


def get_part_name(shard_id: int) -> str:
    return f"{shard_id:06d}.parquet"


def find_results_directory(output_directory: UPath) -> UPath:
    """Return `output_directory` or, while newer results are being copied into it, its staging directory."""
    return get_current_directory(output_directory, MANIFEST_NAME)


def read_manifest(output_directory: UPath) -> Manifest:
    """Return the manifest. Raise `InputError` unless `output_directory` contains a finished run."""
    layout = OutputLayout(output_directory)
    if layout.manifest.is_file():
        return Manifest.read(layout.manifest)
    if layout.work_directory.exists():
        raise InputError(f"the run in {output_directory} is unfinished: repeat its command to finish it")
    problem = f"it has no {MANIFEST_NAME}" if output_directory.exists() else "it does not exist"
    raise InputError(f"{output_directory} is not the output directory of a run: {problem}")


def reserve_output_directory(
    directory: UPath, kind: Literal["run", "model", "crawl"], *, check_only: bool = False
) -> None:
    """Check that `directory` is empty or marked as `kind`, and write the marker unless `check_only` is set.

    The marker also excludes the directory from input listings.
    """
    if directory.is_file():
        raise OutputError(f"{directory} is a file: the output must be a directory")
    names = [name for name in list_directory(directory) if name not in _IGNORED_NAMES and not is_partial_file(name)]
    marked_kind = (directory / MARKER_NAME).read_text(errors="replace").strip() if MARKER_NAME in names else None
    if marked_kind is None and names:
        raise OutputError(f"{directory} is not empty (it has {names[0]}): choose a new or empty directory")
    if marked_kind and marked_kind != kind:
        raise OutputError(f"{directory} holds a gpulinks {marked_kind}, not a {kind}: choose another directory")
    if not marked_kind and not check_only:
        try:
            make_directory(directory)
            # Not an atomic write: a rename would replace the inode that `_hold_file_lock` locks.
            (directory / MARKER_NAME).write_text(f"{kind}\n")
        except OSError as error:
            raise OutputError(f"{directory} can't be written: {error.strerror or error}") from error


class Lease(VersionedModel):
    """A lock for file systems without `flock`. It expires `LEASE_SECONDS` after `renewed_at`, a Unix time."""

    host: str
    process_id: int = Field(alias="process")
    renewed_at: float = Field(alias="renewed")

    def is_live(self) -> bool:
        if time.time() - self.renewed_at > LEASE_SECONDS:
            return False
        return self.host != socket.gethostname() or _is_running(self.process_id)


_active_leases: dict[str, UPath] = {}
"""The path of each lease that this process holds, by output directory."""


def check_lease(directory: UPath) -> None:
    """Raise `OutputError` if this process's lease on `directory` expired during an outage, and another run took it."""
    if (path := _active_leases.get(str(directory))) is not None and path.name not in list_directory(path.parent):
        raise OutputError(f"the lease on {directory} expired and another run took over: repeat this run after it ends")


def lock_output_directory(directory: UPath) -> AbstractContextManager[None]:
    """Return a context manager that locks `directory`. Entering it raises `OutputError` if another run has the lock."""
    return _hold_file_lock(directory) if is_local(directory) else _hold_lease(directory)


@contextmanager
def _hold_file_lock(directory: UPath) -> Iterator[None]:
    """Lock the marker file. The operating system releases the lock even if the process is killed."""
    marker = Path(directory.path, MARKER_NAME)
    # NFS locks only files that are open for writing, but finished results may be read-only.
    with marker.open("r+b" if os.access(marker, os.W_OK) else "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OutputError(
                f"another run is writing to {directory}: wait for it, or choose another directory"
            ) from None
        except OSError as error:
            # Some mounted file systems do not support locks.
            logger.debug("flock failed on %s (%s); using a lease", marker, error)
            with _hold_lease(directory):
                yield
            return
        try:
            yield
        finally:
            # Closing the file is not enough: a forked child process would keep the lock.
            fcntl.flock(file, fcntl.LOCK_UN)


@contextmanager
def _hold_lease(directory: UPath) -> Iterator[None]:
    """Write a lease, then check for other leases. In this order, at most one of two concurrent runs proceeds."""
    lease_path = OutputLayout(directory).leases / f"{uuid.uuid4().hex}.json"
    released = threading.Event()

    def write_lease() -> None:
        Lease(host=socket.gethostname(), process_id=os.getpid(), renewed_at=time.time()).write(lease_path)

    def renew_until_released() -> None:
        while not released.wait(LEASE_SECONDS / 6):
            try:
                check_lease(directory)  # A lost lease must not be written again.
                write_lease()
            except Exception as error:  # Each file system package has its own exception types.
                logger.warning("the lease on %s was not renewed, and will be tried again: %s", directory, error)

    write_lease()
    renewal_thread = threading.Thread(target=renew_until_released, daemon=True)
    renewal_thread.start()
    try:
        for name in list_directory(lease_path.parent):
            if name != lease_path.name and name.endswith(".json"):
                _remove_stale_lease(lease_path.parent / name, directory)
        _active_leases[str(directory)] = lease_path
        yield
    finally:
        released.set()
        renewal_thread.join()
        if _active_leases.get(str(directory)) == lease_path:
            del _active_leases[str(directory)]
        # A lease that remains expires, so this error must not replace the run's result or its exception.
        with suppress(Exception):
            remove_file(lease_path)


def _remove_stale_lease(lease_path: UPath, directory: UPath) -> None:
    """Raise `OutputError` if the lease is still live."""
    # The other run may have released the lease since it was listed.
    with suppress(InputError):
        if (lease := Lease.read(lease_path)).is_live():
            raise OutputError(
                f"another run (process {lease.process_id} on {lease.host}) is writing to {directory}. "
                f"If it has died, its lease ends within {LEASE_SECONDS} s"
            )
        logger.info("removing the stale lease of process %d on %s", lease.process_id, lease.host)
        remove_file(lease_path)


def _is_running(process_id: int) -> bool:
    try:
        os.kill(process_id, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
