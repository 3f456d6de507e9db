"""Output on standard error: log records, progress bars, and escaping of untrusted text.

Modules log to `logging.getLogger(__name__)`. The library adds only a `NullHandler`; the command calls `log_to_stderr`.
"""

import logging
import re
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

LOGGER_NAME = "gpulinks"

_LEVELS = (logging.WARNING, logging.INFO, logging.DEBUG)
_DELAY_SECONDS = 2
_TERMINAL_INTERVAL_SECONDS = 0.5
_LOG_INTERVAL_SECONDS = 10
# Control characters, which start escape sequences; bidirectional overrides; lone surrogates.
_UNSAFE_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_ERASE_LINE = "\r\x1b[K"


def escape_for_terminal(text: str) -> str:
    """Return `text` as one line, with backslash escapes for control characters and those that stdout can't encode."""
    line = " ".join(text.splitlines()).replace("\t", " ")
    line = _UNSAFE_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], line)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return line.encode(encoding, "backslashreplace").decode(encoding)


class _TerminalFormatter(logging.Formatter):
    """Escapes each record, because messages and tracebacks can contain page text."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return escape_for_terminal(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        text = "\n".join(map(escape_for_terminal, super().format(record).split("\n")))
        # A progress bar may occupy the current line. Its next redraw restores it below the record.
        return _ERASE_LINE + text if sys.stderr.isatty() else text


@contextmanager
def log_to_stderr(verbosity: int) -> Iterator[None]:
    """Print the records of the `gpulinks` logger: from WARNING at `verbosity` 0, INFO at 1, DEBUG at 2 or more."""
    logger = logging.getLogger(LOGGER_NAME)
    handler = logging.StreamHandler() if sys.stderr else logging.NullHandler()
    handler.setFormatter(_TerminalFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s", "%H:%M:%S"))
    previous_level = logger.level
    logger.setLevel(_LEVELS[min(verbosity, len(_LEVELS) - 1)])
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


class ProgressBar:
    """A tqdm progress bar on standard error, for use as a context manager.

    Nothing is shown for the first 2 seconds. On a terminal the bar is then redrawn twice a second and erased on exit;
    otherwise one line is printed every 10 seconds. A background thread does all drawing, so the clock advances during
    long tasks and `update` never blocks on I/O.

    The bar is rendered by `tqdm.format_meter`. A `tqdm` instance would create a multiprocessing lock, which fixes the
    start method of the caller's process.
    """

    def __init__(self, description: str, *, enabled: bool, unit: str = "item", total: int | None = None) -> None:
        self._enabled = enabled
        self._unit = unit
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._draw_until_closed, daemon=True)
        self.reset(description, total)

    def __enter__(self) -> Self:
        if self._enabled and sys.stderr:
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()

    def reset(self, description: str, total: int | None = None) -> None:
        """Restart the count, the clock and the postfix. If `total` is None or 0, the count is not shown."""
        with self._lock:
            self._description, self._total = description, total
            self._count, self._postfix, self._start_time = 0, "", time.monotonic()

    def update(self, count: int = 1, postfix: str | None = None) -> None:
        """Add `count` completed units. `postfix`, if given, replaces the text at the end of the line."""
        with self._lock:
            self._count += count
            if postfix is not None:
                self._postfix = postfix

    def format_line(self, column_count: int | None = None) -> str:
        """Render the current state. The graphical bar is included only if `column_count`, the line width, is given."""
        from tqdm import tqdm

        with self._lock:
            state: dict[str, Any] = {
                "n": self._count,
                "total": self._total,
                "elapsed": time.monotonic() - self._start_time,
                "prefix": escape_for_terminal(self._description),
                "postfix": escape_for_terminal(self._postfix),
            }
        if state["total"]:
            graphic = "|{bar:10}|" if column_count else ""
            bar_format = (
                "{desc}: {percentage:.0f}%" + graphic + " {n:,}/{total:,} {unit}s [{elapsed}<{remaining}{postfix}]"
            )
        else:
            bar_format = "{desc} [{elapsed}{postfix}]"
        return tqdm.format_meter(**state, unit=self._unit, ascii=True, bar_format=bar_format)[:column_count]

    def _draw_until_closed(self) -> None:
        if self._closed.wait(_DELAY_SECONDS):
            return
        # A closed stderr must not abort the work.
        with suppress(OSError, ValueError):
            is_terminal = sys.stderr.isatty()
            while not self._closed.is_set():
                if is_terminal:
                    text = f"\r{self.format_line(shutil.get_terminal_size().columns - 1)}\x1b[K"
                else:
                    text = f"{self.format_line()}\n"
                print(text, end="", file=sys.stderr, flush=True)
                self._closed.wait(_TERMINAL_INTERVAL_SECONDS if is_terminal else _LOG_INTERVAL_SECONDS)
            if is_terminal:
                print(_ERASE_LINE, end="", file=sys.stderr, flush=True)
