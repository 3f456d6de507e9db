"""`gpulinks.export`: validates the options and the destination, then calls the registered exporter."""

import io
from pathlib import PurePosixPath
from typing import IO, Unpack, cast

from upath import UPath

from gpulinks.errors import OutputError, SettingsError
from gpulinks.exports.base import Destination, Exporter, ExportOptions, ExportSummary, Selection
from gpulinks.exports.registry import DEFAULT_SHARD_SIZE, EXPORTERS, load_exporter
from gpulinks.log import ProgressBar
from gpulinks.results import Results, load
from gpulinks.results.filters import FilterOptions, Filters
from gpulinks.staging import STAGING_NAME
from gpulinks.storage import Location, is_partial_file, list_directory, list_files, resolve_path


def export(
    results: Results | Location,
    format: str,
    destination: Location | IO[bytes] | None = None,
    *,
    min_score: float = 0.0,
    shard_size: int = DEFAULT_SHARD_SIZE,
    images: Location | None = None,
    resize: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    progress: bool = True,
    **filters: Unpack[FilterOptions],
) -> ExportSummary:
    """Write the rows of `results` in a registered `format`: `jsonl`, `mmc4`, `webdataset` or `obelics`.

    `destination` is a new file or a binary stream or, for `webdataset` and `obelics`, a new or empty directory, in
    which `shard_size` is the image count per file. The default is in the run's `export/` directory and replaces an
    earlier export. Rows that fail `min_score` or `filters` are omitted. For `mmc4`, `images` is a directory in which to
    save the image files. `resize` downscales images so that the shorter side is at most that long. For `webdataset`,
    `shuffle` permutes all samples by `seed`.
    """
    exporter = load_exporter(format)
    _check_options(exporter, shard_size, images)
    _check_sample_options(exporter, resize, images is not None, shuffle, seed)
    row_filters = Filters.from_options(min_score, filters)
    results = results if isinstance(results, Results) else load(results)
    target = _resolve_destination(exporter, destination, results)
    image_directory = None if images is None else _resolve_unmanaged_path(images, results)
    options = ExportOptions(row_filters, shard_size, image_directory, resize, seed if shuffle else None)
    summary = ExportSummary(target if isinstance(target, UPath) else None)
    with ProgressBar("selecting rows", enabled=progress, unit="image") as progress_bar:
        return exporter.write_rows(Selection(results, options, summary, progress_bar), target)


def _check_integer(name: str, value: int, minimum: int) -> None:
    if not hasattr(value, "__index__") or value < minimum:
        raise SettingsError(f"{name} must be an integer >= {minimum}, got {value!r}")


def _check_sample_options(exporter: Exporter, resize: int | None, saves_images: bool, shuffle: bool, seed: int) -> None:
    _check_integer("seed", seed, 0)
    if resize is not None:
        _check_integer("resize", resize, 1)
        if not (exporter.embeds_images or saves_images):
            raise SettingsError("resize requires an export with pixels: format webdataset, or mmc4 with images")
    if not isinstance(shuffle, bool):
        raise SettingsError(f"shuffle must be True or False, got {shuffle!r}; its seed is the option seed")
    if shuffle and not exporter.supports_shuffle:
        raise SettingsError(f"the shuffle option requires format webdataset, got {exporter.name}")


def _check_options(exporter: Exporter, shard_size: int, images: Location | None) -> None:
    _check_integer("shard_size", shard_size, 1)
    if images is not None and not exporter.supports_image_directory:
        formats = [name for name in EXPORTERS if load_exporter(name).supports_image_directory]
        raise SettingsError(f"the images option requires format {' or '.join(formats)}, got {exporter.name}")
    if images is not None and resolve_path(images).is_file():
        raise OutputError(f"images must be a directory, but {images} is a file")


def _resolve_destination(exporter: Exporter, destination: Location | IO[bytes] | None, results: Results) -> Destination:
    if destination is None:
        return results.layout.root / "export" / exporter.default_destination
    if isinstance(destination, io.TextIOBase):
        raise SettingsError('destination must be a binary stream: open it with mode "wb"')
    if hasattr(destination, "write"):
        if exporter.writes_directory:
            raise SettingsError(f"format {exporter.name} writes a directory, so destination cannot be a stream")
        return cast(IO[bytes], destination)
    path = _resolve_unmanaged_path(destination, results)
    _check_unused(path, exporter.writes_directory)
    return path


def _resolve_unmanaged_path(location: Location, results: Results) -> UPath:
    """Reject a path in a directory that the run manages: it would be read as a table part, or deleted by a rerun."""
    path = resolve_path(location)
    for directory in results.layout.managed_directories:
        if _resolve_symlinks(path).is_relative_to(_resolve_symlinks(directory)):
            raise OutputError(f"{directory} is managed by the run: export to another directory")
    return path


def _resolve_symlinks(path: UPath) -> PurePosixPath:
    return PurePosixPath(str(path.resolve()))


def _check_unused(path: UPath, is_directory: bool) -> None:
    is_empty_directory = is_directory and path.is_dir() and _is_empty_or_unfinished(path)
    if path.exists() and not is_empty_directory:
        raise OutputError(f"{path} exists: choose a {'new or empty directory' if is_directory else 'new file'}")


def _is_empty_or_unfinished(directory: UPath) -> bool:
    """An interrupted export leaves files in its staging directory."""
    names = [name for name in list_directory(directory) if name != STAGING_NAME and not is_partial_file(name)]
    return not names or bool(list_files(directory / STAGING_NAME))
