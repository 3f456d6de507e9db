"""Separate the errors of one file, which skip it, from transient errors, which end a run so that it can resume."""

import errno
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from gpulinks.errors import Reason, UnusableError

_FILE_ERROR_CODES = frozenset(
    (errno.EACCES, errno.EPERM, errno.EIO, errno.EISDIR, errno.ENOTDIR, errno.ENOENT, errno.ELOOP, errno.ENAMETOOLONG)
) | {errno.EINVAL, errno.EILSEQ, errno.ENXIO, errno.EOVERFLOW}
_OBJECT_ERROR_CODES = ("AccessDenied", "InvalidObjectState")
"""The S3 errors that may concern one object, unlike an expired token."""


class InaccessibleError(UnusableError):
    """The system refused to read a file. That may change without a change to its fingerprint, so a rerun retries it."""


@contextmanager
def translate_remote_errors(path: str) -> Iterator[None]:
    """Raise `ConnectionError` for any failure of a remote store that is not specific to the object `path`."""
    try:
        yield
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, MemoryError):
        raise
    except Exception as error:  # Each fsspec package raises the exceptions of its own client.
        response = getattr(error.__cause__, "response", None)
        if isinstance(response, dict) and response.get("Error", {}).get("Code") in _OBJECT_ERROR_CODES:
            raise PermissionError(errno.EACCES, str(error)) from error
        raise ConnectionError(f"{path} can't be reached: {error}") from error


@contextmanager
def translate_read_errors() -> Iterator[None]:
    """Convert errors specific to one file to `UnusableError`. Transient system and network errors propagate."""
    try:
        yield
    except FileNotFoundError as error:
        raise InaccessibleError(Reason.MISSING, "no such file") from error
    except EOFError as error:
        raise UnusableError(Reason.TRUNCATED, "the file is cut short") from error
    except (OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        if isinstance(error, OSError) and is_transient(error):
            raise
        error_class = InaccessibleError if getattr(error, "errno", None) else UnusableError
        raise error_class(Reason.UNREADABLE, getattr(error, "strerror", None) or str(error)) from error


def is_transient(error: OSError) -> bool:
    """Decompressors and parsers report corrupt content as an `OSError` without `errno`."""
    return isinstance(error, ConnectionError | TimeoutError) or bool(
        error.errno and error.errno not in _FILE_ERROR_CODES
    )
