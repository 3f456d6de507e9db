"""The files that a run owns in its output directory: listing, verifying and publishing them."""

import json
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass, field

import safetensors
from pydantic import Field
from upath import UPath

from gpulinks.errors import InputError
from gpulinks.output_directory import (
    MANIFEST_NAME,
    MODEL_MANIFEST_NAME,
    Manifest,
    OutputLayout,
    VersionedModel,
    check_lease,
)
from gpulinks.staging import publish_staged_files
from gpulinks.storage import is_local, is_partial_file, list_files, map_io_calls, remove_file

SHARD_FILE_PATTERN = re.compile(r"(\d{6,})\.(parquet|json|arrow)")
_TRAILERS = {".parquet": b"PAR1", ".arrow": b"ARROW1", ".html": b"</html>"}
# Users edit these files, or write them again, so they are validated by their syntax and have no checksum.
_TEXT_SUFFIXES = (".json", ".html")
_CHUNK_BYTES = 1 << 20


class Checksums(VersionedModel):
    """`work/checksums.json`: the files of a finished run, by relative path."""

    files: dict[str, tuple[int, int | None]] = Field(default_factory=dict)
    """The size and, on a local file system, the CRC-32. An object store verifies content itself."""
    scan_cache: dict[str, int] = Field(default_factory=dict)
    """The sizes of the files in the scan cache, which can be as large as the input."""

    @classmethod
    def load(cls, layout: OutputLayout) -> "Checksums":
        """Return an empty record if the file is missing or damaged. An unfinished or a format 1 run has none."""
        with suppress(InputError):
            return cls.read(layout.checksums)
        return cls()


@dataclass(frozen=True)
class Verification:
    """Paths relative to the output directory."""

    intact: set[str] = field(default_factory=set)
    damaged: set[str] = field(default_factory=set)
    """Includes the recorded files that are missing."""


class _ModelFiles(VersionedModel):
    files: tuple[str, ...] = ()


def list_model_files(directory: UPath) -> dict[str, int]:
    """Return the size of each file in `directory` that its `model.json` lists, and of that file."""
    names = {MODEL_MANIFEST_NAME}
    with suppress(InputError):
        names.update(_ModelFiles.read(directory / MODEL_MANIFEST_NAME).files)
    return {name: size for name, size in list_files(directory).items() if name in names or is_partial_file(name)}


def list_run_files(output_directory: UPath) -> dict[str, int]:
    """Return the size of each file that a run replaces: not the scan cache, the leases or a user's files."""
    layout = OutputLayout(output_directory)
    files = {path.name: path.stat().st_size for path in (layout.manifest, layout.report) if path.is_file()}
    files |= {f"model/{name}": size for name, size in list_model_files(layout.model).items()}
    files |= {f"index/{name}": size for name, size in list_files(layout.index).items()}
    for name, size in list_files(layout.work_directory).items():
        if name.partition("/")[0] not in (layout.scan_cache.name, layout.leases.name):
            files[f"work/{name}"] = size
    for directory in (layout.images, layout.pages, layout.skipped):
        for name, size in list_files(directory).items():
            if SHARD_FILE_PATTERN.fullmatch(name) or is_partial_file(name) or directory / name == layout.input_skips:
                files[f"{directory.name}/{name}"] = size
    return files


def verify_run_files(layout: OutputLayout) -> Verification:
    """Compare each file with its recorded checksum or, if it has none, check that it is not truncated."""
    recorded, sizes = Checksums.load(layout).files, list_run_files(layout.output_directory)
    names = [name for name in sizes if not is_partial_file(name)]

    def check_file(name: str) -> bool:
        path = layout.output_directory / name
        if name not in recorded or name.endswith(_TEXT_SUFFIXES):
            return _is_well_formed(path, sizes[name])
        size, crc = recorded[name]
        return size == sizes[name] and (crc is None or _compute_crc(path) in (crc, None))

    intact = {name for name, is_intact in zip(names, map_io_calls(check_file, names), strict=True) if is_intact}
    return Verification(intact, {*names, *recorded} - intact)


def remove_damaged_scans(layout: OutputLayout) -> None:
    """Remove all cached files of an input if one differs from its recorded size, so that it is scanned again."""
    recorded, sizes = Checksums.load(layout).scan_cache, list_files(layout.scan_cache)
    damaged_stems = {name.partition(".")[0] for name, size in recorded.items() if sizes.get(name) != size}
    for name in sizes:
        if name.partition(".")[0] in damaged_stems:
            remove_file(layout.scan_cache / name)


def commit_run(layout: OutputLayout, manifest: Manifest) -> None:
    """Write the checksums and `manifest` into `layout`, and publish it if it is a staging directory."""
    sizes = list_run_files(layout.output_directory)
    names = sorted(name for name in sizes if not is_partial_file(name))
    crcs = map_io_calls(lambda name: _compute_crc(layout.output_directory / name), names)
    files = {name: (sizes[name], crc) for name, crc in zip(names, crcs, strict=True)}
    scan_cache = {name: size for name, size in list_files(layout.scan_cache).items() if not is_partial_file(name)}
    check_lease(layout.root)
    Checksums(files=files, scan_cache=scan_cache).write(layout.checksums)
    manifest.write(layout.manifest)
    publish_run(layout.root)


def publish_run(output_directory: UPath) -> None:
    """Replace the results in `output_directory` with the staged ones, if those are committed."""
    layout = OutputLayout(output_directory)
    publish_staged_files(output_directory, MANIFEST_NAME, list_run_files, layout.get_name(layout.state))


def _compute_crc(path: UPath) -> int | None:
    if not is_local(path):
        return None
    crc = 0
    with path.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            crc = zlib.crc32(chunk, crc)
    return crc


def _is_well_formed(path: UPath, size: int) -> bool:
    if trailer := _TRAILERS.get(path.suffix):
        return size > 16 and trailer in path.fs.cat_file(path.path, start=size - 16, end=size)
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safetensors.deserialize(path.read_bytes())
    except (ValueError, safetensors.SafetensorError):
        return False
    return True
