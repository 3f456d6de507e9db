import logging
import subprocess
import sys
import threading
import unicodedata
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpulinks import log
from gpulinks.log import ProgressBar, escape_for_terminal, log_to_stderr


@given(st.text(st.characters()))
def test_escaped_text_has_no_control_characters(text):
    assert not {unicodedata.category(character) for character in escape_for_terminal(text)} & {"Cc", "Cs", "Zl", "Zp"}


def test_escaping_preserves_printable_characters():
    assert escape_for_terminal("Größe 猫\n\x1b]0;title\x07\u202e") == r"Größe 猫 \x1b]0;title\x07\u202e"


@pytest.mark.parametrize(
    ("is_terminal", "expected"), [(True, "\rworking [00:00]\x1b[K\r\x1b[K"), (False, "working [00:00]\n")]
)
def test_progress_is_redrawn_on_terminal_and_appended_to_log(monkeypatch, capsys, is_terminal, expected):
    monkeypatch.setattr(log, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(log, "_TERMINAL_INTERVAL_SECONDS", 1000)
    monkeypatch.setattr(log, "_LOG_INTERVAL_SECONDS", 1000)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(log, "time", SimpleNamespace(monotonic=lambda: 0))
    bar, rendered = ProgressBar("working", enabled=True), threading.Event()
    format_line = bar.format_line
    monkeypatch.setattr(bar, "format_line", lambda *arguments: rendered.set() or format_line(*arguments))
    with bar:
        assert rendered.wait(60)
    assert capsys.readouterr().err == expected


def test_progress_line_has_counts_times_and_escaped_postfix(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(log, "time", clock)
    bar = ProgressBar("tagging", enabled=False, unit="shard", total=5)
    bar.update(2, "80 images\x1b")
    clock.monotonic = lambda: 4
    assert bar.format_line() == r"tagging: 40% 2/5 shards [00:04<00:06, 80 images\x1b]"
    assert bar.format_line(28) == "tagging: 40%|####      | 2/5"
    bar.reset("indexing")
    assert bar.format_line() == "indexing [00:00]"


@pytest.mark.parametrize(("verbosity", "line_count"), [(0, 1), (1, 2), (2, 3), (3, 3)])
def test_verbosity_selects_levels_and_is_restored(capsys, verbosity, line_count):
    logger = logging.getLogger("gpulinks")
    state = logger.level, list(logger.handlers)
    with log_to_stderr(verbosity):
        for level in (logging.WARNING, logging.INFO, logging.DEBUG):
            logger.getChild("module").log(level, "message")
    levels = [line.split()[1] for line in capsys.readouterr().err.splitlines()]
    assert levels == ["WARNING", "INFO", "DEBUG"][:line_count]
    assert (logger.level, logger.handlers) == state


def test_log_messages_and_tracebacks_are_escaped(capsys):
    with log_to_stderr(0):
        logging.getLogger("gpulinks.module").error("page %s", "a\n\x1b[2J", exc_info=ValueError("\x1b]0;title"))
    message, exception = capsys.readouterr().err.splitlines()
    assert message.endswith(r"ERROR gpulinks.module: page a \x1b[2J")
    assert exception == r"ValueError: \x1b]0;title"


def test_library_is_silent_by_default():
    script = "import logging, gpulinks; logging.getLogger('gpulinks.module').error('message')"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stderr == b""
