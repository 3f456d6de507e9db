"""Atomic writes, and table and array files, on any fsspec file system."""

import errno
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq
from upath import UPath

from gpulinks.errors import InputError, MissingDependencyError, OutputError

if TYPE_CHECKING:
    import numpy as np
    from scipy.sparse import csr_array

Location = str | os.PathLike[str] | UPath
Result = TypeVar("Result")

_IO_THREAD_COUNT = 8
_PARTIAL_SUFFIX = ".partial"
_OBJECT_STORE_PROTOCOLS = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss")
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_CSR_COMPONENTS = ("data", "indices", "indptr", "shape")


def is_local(path: UPath) -> bool:
    return path.protocol in ("", "file", "local")


def resolve_path(location: Location) -> UPath:
    """Return `location` as an absolute path. Raise if its file system is unknown or not installed."""
    if not isinstance(location, str | os.PathLike | UPath) or location == "":
        raise InputError(f"expected a path, not {location!r}")
    try:
        path = UPath(location)
        path.fs  # noqa: B018  (imports the file system's package)
    except ImportError as error:
        raise MissingDependencyError(f"{location} can't be reached: {error}") from error
    except ValueError as error:
        raise InputError(f"{location} can't be reached: {error}") from error
    return UPath(path.path).expanduser().resolve() if is_local(path) else path


def get_base_name(location: str) -> str:
    """Return the last component of a path or URL."""
    return location.rstrip("/").rpartition("/")[2]


def map_io_calls(function: Callable[[str], Result], names: Iterable[str]) -> list[Result]:
    """`map` over file names in threads, because each call on an object store waits for a round trip."""
    with ThreadPoolExecutor(_IO_THREAD_COUNT, "gpulinks-io") as executor:
        return list(executor.map(function, names))


def list_directory(directory: UPath) -> list[str]:
    """Return the sorted entry names, bypassing fsspec's listing cache; empty if `directory` does not exist."""
    directory.fs.invalidate_cache()
    try:
        return sorted(path.name for path in directory.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def list_files(directory: UPath) -> dict[str, int]:
    """Return the size of each file below `directory`, by relative path; empty if `directory` does not exist."""
    directory.fs.invalidate_cache()
    prefix = f"{directory.path.strip('/')}/"
    entries = ((path.lstrip("/"), entry) for path, entry in directory.fs.find(directory.path, detail=True).items())
    return {
        path.removeprefix(prefix): entry["size"]
        for path, entry in entries
        if path.startswith(prefix) and not path.endswith("/")
    }


def make_directory(directory: UPath) -> None:
    """Create `directory`, except on object stores, where `mkdir` would create a bucket with a mistyped name."""
    if directory.protocol not in _OBJECT_STORE_PROTOCOLS:
        directory.mkdir(parents=True, exist_ok=True)


def is_partial_file(name: str) -> bool:
    """Return whether `name` is a temporary file of `open_atomic_writer`, as a killed process leaves behind."""
    return name.rpartition("/")[2].startswith(".") and name.endswith(_PARTIAL_SUFFIX)


@contextmanager
def open_atomic_writer(path: UPath) -> Iterator[IO[bytes]]:
    """Open a stream whose content appears at `path` only if the block exits without an exception."""
    try:
        with (_write_and_upload if path.protocol in _OBJECT_STORE_PROTOCOLS else _write_and_rename)(path) as stream:
            yield stream
    except OSError as error:
        if error.errno in _DISK_FULL_ERRNOS:
            raise OutputError(
                f"{path} can't be written: {error.strerror}. Free disk space and repeat the command"
            ) from error
        raise


@contextmanager
def _write_and_upload(path: UPath) -> Iterator[IO[bytes]]:
    """Upload a local temporary file: an upload is atomic, and renaming an object would copy it."""
    with tempfile.TemporaryDirectory() as directory:
        with Path(directory, "upload").open("wb") as stream:
            yield stream
        path.fs.put_file(stream.name, path.path)


@contextmanager
def _write_and_rename(path: UPath) -> Iterator[IO[bytes]]:
    partial_path = _make_partial_path(path)
    make_directory(path.parent)
    try:
        with partial_path.open("wb") as stream:
            yield stream
            if is_local(path) and not stream.closed:
                # Without fsync, a power failure can leave an empty file at `path`.
                stream.flush()
                os.fsync(stream.fileno())
        move_file(partial_path, path)
    except BaseException:
        with suppress(OSError):
            remove_file(partial_path)
        raise


def _make_partial_path(path: UPath) -> UPath:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{_PARTIAL_SUFFIX}")


def copy_file(source: UPath, target: UPath) -> None:
    """Replace `target` with a server-side copy or a hard link of `source`. Neither may be modified in place later."""
    make_directory(target.parent)
    if not is_local(source):
        source.fs.cp_file(source.path, target.path)
        return
    partial_path = _make_partial_path(target)
    try:
        os.link(source.path, partial_path.path)
    except OSError:
        # FAT and many mounted file systems have no hard links.
        with source.open("rb") as content, open_atomic_writer(target) as stream:
            shutil.copyfileobj(content, stream)
        return
    try:
        move_file(partial_path, target)
    finally:
        # `rename` does nothing if both names are links to one file.
        remove_file(partial_path)


def move_file(source: UPath, target: UPath) -> None:
    if is_local(source):
        os.replace(source.path, target.path)  # noqa: PTH105  (a file:// UPath has no `replace`)
    else:
        # `mv` would interpret brackets in a name as a glob pattern.
        source.fs.cp_file(source.path, target.path)
        source.fs.rm_file(source.path)


def remove_file(file: UPath) -> None:
    """Remove `file` if it exists. `UPath.unlink` would interpret brackets in a remote name as a glob pattern."""
    with suppress(FileNotFoundError):
        file.fs.rm_file(file.path)


def remove_tree(directory: UPath) -> None:
    if is_local(directory):
        with suppress(FileNotFoundError):
            shutil.rmtree(directory.path)
    else:
        directory.fs.invalidate_cache()
        for file in directory.fs.find(directory.path):
            directory.fs.rm_file(file)


def write_bytes(path: UPath, content: bytes) -> None:
    with open_atomic_writer(path) as stream:
        stream.write(content)


def write_table(path: UPath, table: pa.Table) -> None:
    with open_atomic_writer(path) as stream:
        # Small row groups let a reader fetch a few rows without decoding the file.
        pq.write_table(table, stream, compression="zstd", row_group_size=128, use_dictionary=False)


def write_ipc_table(path: UPath, table: pa.Table) -> None:
    """Write `table` as an Arrow IPC file, which is larger than Parquet but many times faster to write and read."""
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with open_atomic_writer(path) as stream, pa.ipc.new_file(stream, table.schema, options=options) as writer:
        writer.write_table(table.combine_chunks())


def read_ipc_table(path: UPath) -> pa.Table:
    try:
        table = pa.ipc.open_file(path.read_bytes(), options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()
        table.validate()
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} is missing or damaged: {error}") from error
    return table


def open_parquet_file(stream: IO[bytes]) -> pq.ParquetFile:
    """Read the result with `use_threads=False`: an Arrow thread holding a Python buffer at exit aborts the process."""
    return pq.ParquetFile(stream, pre_buffer=False)


def read_table(path: UPath, columns: list[str] | None = None) -> pa.Table:
    with path.open("rb") as stream:
        try:
            return open_parquet_file(stream).read(columns, use_threads=False)
        except pa.ArrowInvalid as error:
            raise InputError(f"{path} is damaged: {error}") from error


def write_arrays(path: UPath, arrays: Mapping[str, "np.ndarray | csr_array"]) -> None:
    """Write dense and sparse arrays to one safetensors file. A sparse array gets the keys `NAME:COMPONENT`."""
    # Imported here because the crawler, the exporters and keyword search do not need them.
    import numpy as np
    import safetensors.numpy
    from scipy.sparse import csr_array

    dense_arrays: dict[str, np.ndarray] = {}
    for name, array in arrays.items():
        if isinstance(array, csr_array):
            for component in _CSR_COMPONENTS:
                dense_arrays[f"{name}:{component}"] = np.ascontiguousarray(getattr(array, component))
        else:
            dense_arrays[name] = np.ascontiguousarray(array)
    write_bytes(path, safetensors.numpy.save(dense_arrays))


def read_arrays(path: UPath) -> dict[str, Any]:
    """Read a file of `write_arrays`."""
    import safetensors.numpy
    from scipy.sparse import csr_array

    try:
        arrays: dict[str, Any] = safetensors.numpy.load(path.read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is missing or damaged: {error}") from error
    for name in {key.partition(":")[0] for key in arrays if ":" in key}:
        data, indices, indptr, shape = (arrays.pop(f"{name}:{component}") for component in _CSR_COMPONENTS)
        arrays[name] = csr_array((data, indices, indptr), shape=tuple(shape))
    return arrays
