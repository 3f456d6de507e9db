"""The project's base exception, and the exceptions of tensor functions."""


class GpulinksError(Exception):
    """Base class of all intentionally raised errors. The message is user-facing."""


class TensorError(GpulinksError, ValueError):
    """A tensor or parameter has an invalid shape, dtype or value."""


class TooLargeError(GpulinksError, MemoryError):
    """A problem does not fit in the device's memory."""
