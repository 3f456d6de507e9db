"""The `webdataset` format: tar shards of KEY.jpg, KEY.txt and KEY.json."""

import tarfile
from functools import partial
from itertools import chain, islice
from typing import Any

import pyarrow as pa
from upath import UPath

from gpulinks.exports.base import Destination, Exporter, ExportSummary, Row, Selection
from gpulinks.exports.jsonl import encode_json_line
from gpulinks.exports.shard_directory import get_shard_name, stage_shards
from gpulinks.schemas import IMAGES
from gpulinks.storage import open_atomic_writer, write_bytes

SIZES_FILE_NAME = "sizes.json"
"""Sample count per shard, as open_clip expects it. It is written last, so it also marks the export as complete."""
_METADATA_TYPES = {field.name: field.type for field in IMAGES if field.name not in ("source", "locator")}
_SUFFIXES = (b"jpg", b"txt", b"json")
# Offsets in a ustar header.
_SIZE_START, _SIZE_END, _CHECKSUM_START, _CHECKSUM_END = 124, 135, 148, 154
_EMPTY_HEADER = tarfile.TarInfo().tobuf(tarfile.USTAR_FORMAT)
_EMPTY_CHECKSUM = int(_EMPTY_HEADER[_CHECKSUM_START:_CHECKSUM_END], 8) - sum(_EMPTY_HEADER[_SIZE_START:_SIZE_END])


class WebDatasetExporter(Exporter):
    """Shards of `options.shard_size` samples. They appear only when all are written."""

    name = "webdataset"
    default_destination = "webdataset"
    writes_directory = embeds_images = supports_shuffle = True

    def write_rows(self, selection: Selection, destination: Destination) -> ExportSummary:
        assert isinstance(destination, UPath)
        with stage_shards(destination, "tar", SIZES_FILE_NAME) as directory:
            _write_shards(selection, directory)
        return selection.summary


def _write_shards(selection: Selection, directory: UPath) -> None:
    sizes, summary = {}, selection.summary
    samples = selection.map_images(partial(_encode_sample, selection), selection.iter_rows())
    for shard_index, first_sample in enumerate(samples):
        name, start = get_shard_name(shard_index, "tar"), summary.images
        with open_atomic_writer(directory / name) as stream:
            for _, contents in chain([first_sample], islice(samples, selection.options.shard_size - 1)):
                names = (b"%09d.%s" % (summary.images, suffix) for suffix in _SUFFIXES)
                stream.write(b"".join(chain.from_iterable(map(_build_member, names, contents))))
                summary.images += 1
            end_size = 2 * tarfile.BLOCKSIZE
            stream.write(bytes(end_size + -(stream.tell() + end_size) % tarfile.RECORDSIZE))
        sizes[name] = summary.images - start
    selection.check_input_available()
    write_bytes(directory / SIZES_FILE_NAME, encode_json_line(sizes))


def _encode_sample(selection: Selection, row: Row) -> tuple[bytes, bytes, bytes]:
    """Return the content for each of `_SUFFIXES`."""
    jpeg, row = selection.read_jpeg(row), selection.remove_paths(row)
    text = row["paragraph"] or row["caption"] or row["alt"] or ""
    metadata = {column: _fill_null(row[column], data_type) for column, data_type in _METADATA_TYPES.items()}
    return jpeg, text.encode(), encode_json_line(metadata)


def _build_member(name: bytes, content: bytes) -> tuple[bytes, ...]:
    """Return the bytes that `TarFile.addfile` would write, which takes longer than reading and hashing an image."""
    size = b"%011o" % len(content)
    return (
        name,
        _EMPTY_HEADER[len(name) : _SIZE_START],
        size,
        _EMPTY_HEADER[_SIZE_END:_CHECKSUM_START],
        b"%06o" % (_EMPTY_CHECKSUM + sum(name) + sum(size)),
        _EMPTY_HEADER[_CHECKSUM_END:],
        content,
        bytes(-len(content) % tarfile.BLOCKSIZE),
    )


def _fill_null(value: Any, data_type: pa.DataType) -> Any:
    """Replace a null or an empty list with a placeholder of `data_type`.

    Hugging Face `datasets` infers the types from the first five samples, and then fails on a value of any other type.
    """
    if value is not None and value != []:
        return value
    if pa.types.is_list(data_type):
        return [_fill_null(None, data_type.value_type)]
    if pa.types.is_struct(data_type):
        return {field.name: _fill_null(None, field.type) for field in data_type}
    return -1 if pa.types.is_integer(data_type) else 0.0 if pa.types.is_floating(data_type) else ""
