"""Rereading a row's image file from the run's input, for the data sets, the exporters and the report."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from upath import UPath

from gpulinks.errors import InputError, Reason, UnusableError
from gpulinks.io.files import get_absolute_path, unescape_surrogates
from gpulinks.io.image_decode import remove_padding
from gpulinks.io.locator import Locator
from gpulinks.output_directory import OutputLayout
from gpulinks.readers.api import create_store, reread_located_image
from gpulinks.results.relocation import Relocation
from gpulinks.results.tables import Table

ORIGINAL_COLUMNS = ["source", "locator", "image", "sha256"]
"""The columns that `OriginalReader` needs."""
StoredImage = tuple[bytes, tuple[int, ...] | None]
"""An image file, and its size before img2dataset resized it."""
_SAMPLE_ROW_COUNT = 8


class OriginalReader:
    """Reads the image files of rows, and checks them against `sha256`. It is picklable and thread-safe."""

    def __init__(self, output_directory: UPath, relocation: Relocation | None = None) -> None:
        self._output_directory, self._relocation = output_directory, relocation or Relocation()
        self._store = create_store(get_absolute_path(OutputLayout(output_directory).scan_cache))

    def __reduce__(self) -> tuple[type["OriginalReader"], tuple[UPath, Relocation]]:
        return type(self), (self._output_directory, self._relocation)

    def read_stored_image(self, row: Mapping[str, Any]) -> StoredImage:
        """Raises `UnusableError`."""
        try:
            location = unescape_surrogates(row["source"]), Locator.from_string(row["locator"])
            stored = reread_located_image(*self._relocation.relocate_image(*location), self._store)
            if hashlib.sha256(stored[0]).hexdigest() != row["sha256"]:
                raise UnusableError(Reason.CHANGED, "its content has changed since the run; repeat the run")
        except UnusableError as error:
            raise describe_read_error(error, row) from error
        return stored

    @contextmanager
    def open_image(self, row: Mapping[str, Any]) -> Iterator[bytes]:
        """Yield the image file without img2dataset's padding. An `UnusableError` in the block is made to name `row`."""
        stored = self.read_stored_image(row)
        try:
            yield remove_padding(*stored)
        except UnusableError as error:
            raise describe_read_error(error, row) from error

    def check_sample(self, images: Table) -> None:
        """Raise `InputError` if none of a few evenly spaced rows has its recorded content."""
        details = []
        row_indexes = np.linspace(0, len(images) - 1, min(_SAMPLE_ROW_COUNT, len(images)), dtype=np.int64)
        for row in images.take(row_indexes, ORIGINAL_COLUMNS).to_pylist():
            try:
                self.read_stored_image(row)
                return
            except UnusableError as error:
                details.append(error.detail)
        if details:
            raise InputError(f"the given inputs are not those of the run: {details[0]}")


def describe_read_error(error: UnusableError, row: Mapping[str, Any]) -> UnusableError:
    detail = f"{row['image'][:200]} can no longer be read from {row['source']}: {error.detail}"
    return UnusableError(error.reason, detail)
