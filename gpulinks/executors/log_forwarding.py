"""Passes log records from child processes to the main process."""

import logging
from collections.abc import Callable
from logging.handlers import QueueHandler

from gpulinks.log import LOGGER_NAME


class _ForwardingHandler(QueueHandler):
    """Passes each record to `send_record`, after `QueueHandler.prepare` has made it picklable."""

    def __init__(self, send_record: Callable[[logging.LogRecord], None]) -> None:
        logging.Handler.__init__(self)
        self._send_record = send_record

    def enqueue(self, record: logging.LogRecord) -> None:
        self._send_record(record)


def forward_log_records(send_record: Callable[[logging.LogRecord], None], log_level: int) -> None:
    """Pass this process's `gpulinks` records of at least `log_level` to `send_record`, and to no other handler."""
    package_logger = logging.getLogger(LOGGER_NAME)
    # Level 0 would defer to the root logger of this process.
    package_logger.setLevel(max(log_level, 1))
    package_logger.handlers = [_ForwardingHandler(send_record)]
    package_logger.propagate = False


def emit_log_record(record: logging.LogRecord) -> None:
    """Handle a record from another process as if this process had logged it."""
    if (record_logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
        record_logger.handle(record)


def get_log_level() -> int:
    return logging.getLogger(LOGGER_NAME).getEffectiveLevel()
