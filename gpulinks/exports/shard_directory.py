"""A directory of numbered shards, which an export replaces as one transaction."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from upath import UPath

from gpulinks.staging import STAGING_NAME, discard_staged_files, publish_staged_files
from gpulinks.storage import is_partial_file, list_directory


def get_shard_name(shard_index: int, extension: str) -> str:
    return f"{shard_index:06d}.{extension}"


@contextmanager
def stage_shards(destination: UPath, extension: str, manifest_name: str) -> Iterator[UPath]:
    """Yield the directory in which to write the shards and then `manifest_name`. On success, publish them."""

    def list_shards(directory: UPath) -> Iterator[str]:
        # `directory` is the default destination or was empty, so these are not a user's files.
        pattern = re.compile(rf"\d{{6,}}\.{extension}")
        return (name for name in list_directory(directory) if pattern.fullmatch(name) or is_partial_file(name))

    publish_staged_files(destination, manifest_name, list_shards)
    discard_staged_files(destination, manifest_name)
    try:
        yield destination / STAGING_NAME
    except BaseException:
        with suppress(OSError):
            discard_staged_files(destination, manifest_name)
        raise
    publish_staged_files(destination, manifest_name, list_shards)
