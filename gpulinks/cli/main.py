"""The entry point: parses the arguments, runs the command, and maps exceptions to one line and an exit status."""

import argparse
import gc
import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from gpulinks import __version__
from gpulinks.cli import crawl, doctor, evaluate, export, run, search
from gpulinks.errors import GpulinksError
from gpulinks.log import escape_for_terminal, log_to_stderr
from gpulinks.process import disable_arrow_pandas_support

logger = logging.getLogger(__name__)

_COMMAND_MODULES = (run, search, evaluate, export, crawl, doctor)
EXIT_FAILURE, EXIT_USAGE, EXIT_INTERRUPTED, EXIT_BROKEN_PIPE = 1, 2, 130, 141


class _OneLineErrorParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(EXIT_USAGE, f"{self.prog}: error: {escape_for_terminal(message)} (see {self.prog} --help)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _OneLineErrorParser(
        prog="gpulinks",
        description="For every image of a web page, the paragraph it belongs with and a ranked list of terms.",
    )
    parser.add_argument("--version", action="version", version=f"gpulinks {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMAND_MODULES:
        module.register_commands(subparsers)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status.

    If `arguments` is None, this is the process's entry point: it parses `sys.argv` and changes process-wide state.
    """
    owns_process = arguments is None
    if owns_process:
        # Torch and Numba create a million long-lived objects. Scanning them for cycles, on import and again at exit,
        # would take two seconds.
        gc.set_threshold(100_000, 50)
    options = build_parser().parse_args(arguments)
    with log_to_stderr(options.verbose):
        status = _run_handler(options, owns_process)
    if owns_process:
        gc.freeze()
    return status


def _run_handler(options: argparse.Namespace, owns_process: bool) -> int:
    try:
        # Ray Data passes pandas data frames to Arrow.
        if owns_process and not getattr(options, "ray", None):
            disable_arrow_pandas_support()
        options.handler(options)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader exited, as `| head` does. Redirect stdout so that Python's flush at exit does not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE
    except (GpulinksError, OSError) as error:
        logger.debug("the command failed", exc_info=True)
        print(f"gpulinks: error: {escape_for_terminal(str(error))}", file=sys.stderr)
        return EXIT_FAILURE
    except MemoryError:
        print("gpulinks: error: out of memory", file=sys.stderr)
        return EXIT_FAILURE
    except KeyboardInterrupt as interrupt:
        print("; ".join(["gpulinks: interrupted", *getattr(interrupt, "__notes__", [])]), file=sys.stderr)
        return EXIT_INTERRUPTED
    return 0
