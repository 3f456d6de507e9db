"""Replaces the files of a directory as one transaction, on any fsspec file system.

The new files are written to a staging subdirectory, with their manifest last: that write is the commit. They are then
copied into the directory. Until the copy is complete, readers use the staging directory, and any writer can repeat it.
"""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress

from upath import UPath

from gpulinks.storage import (
    copy_file,
    is_partial_file,
    list_directory,
    list_files,
    map_io_calls,
    remove_file,
    remove_tree,
)

logger = logging.getLogger(__name__)

STAGING_NAME = ".gpulinks-staging"
FileLister = Callable[[UPath], Iterable[str]]


def get_current_directory(directory: UPath, manifest_name: str) -> UPath:
    """Return the directory that has the latest committed files: `directory` or its staging directory."""
    staging_directory = directory / STAGING_NAME
    return staging_directory if manifest_name in list_directory(staging_directory) else directory


def publish_staged_files(
    directory: UPath, manifest_name: str, list_owned_files: FileLister, *marker_names: str
) -> None:
    """If the staging directory is committed, move its files into `directory`. The manifest is absent meanwhile.

    `list_owned_files(directory)` gives the relative paths of the old files, which are removed unless they are replaced.
    `marker_names` are passed to `discard_staged_files`.
    """
    staging_directory = get_current_directory(directory, manifest_name)
    if staging_directory == directory:
        return
    names = {name for name in list_files(staging_directory) if not is_partial_file(name)} - {manifest_name}
    stale_names = set(list_owned_files(directory)) - names

    def copy_files() -> None:
        remove_file(directory / manifest_name)
        map_io_calls(lambda name: remove_file(directory / name), stale_names)
        map_io_calls(lambda name: copy_file(staging_directory / name, directory / name), sorted(names))
        copy_file(staging_directory / manifest_name, directory / manifest_name)

    # Other programs do not read the staging directory, so the copy is attempted again after an error or a Ctrl-C.
    try:
        copy_files()
    except Exception as error:
        logger.info("repeating the copy into %s: %s", directory, error)
        copy_files()
    except KeyboardInterrupt:
        with suppress(Exception):
            copy_files()
        raise
    discard_staged_files(directory, manifest_name, *marker_names)


def discard_staged_files(directory: UPath, *marker_names: str) -> None:
    """Remove the staging directory, starting with `marker_names`, whose presence means that other files exist."""
    for name in marker_names:
        remove_file(directory / STAGING_NAME / name)
    remove_tree(directory / STAGING_NAME)
