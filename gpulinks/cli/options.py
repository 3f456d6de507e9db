"""Options that several commands share."""

import argparse
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from gpulinks.pipeline.arguments import RunArguments
    from gpulinks.settings import Settings

Subparsers: TypeAlias = "argparse._SubParsersAction[Any]"


def add_command(
    subparsers: Subparsers, name: str, handler: Callable[[argparse.Namespace], None], *, help: str, description: str
) -> argparse.ArgumentParser:
    """Add the command `name` with the `-v` option, and return its parser."""
    parser: argparse.ArgumentParser = subparsers.add_parser(name, help=help, description=description)
    parser.add_argument(
        "-v", "--verbose", action="count", default=0, help="log to standard error: -v for info, -vv for debug"
    )
    parser.set_defaults(handler=handler)
    return parser


def parse_count(text: str) -> int:
    """Parse a non-negative integer, as an argparse `type`."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a non-negative integer, not {text!r}")
    return int(text)


def add_common_options(parser: argparse.ArgumentParser) -> None:
    """Add `--config`, `--set`, `--device` and `--workers`."""
    parser.add_argument("--config", metavar="NAME|FILE", help="a preset, such as paper, or a TOML file of settings")
    parser.add_argument(
        "--set", metavar="KEY=VALUE", action="append", default=[], help="change one setting; may be repeated"
    )
    add_device_option(parser)
    parser.add_argument(
        "--workers",
        metavar="N",
        type=parse_count,
        help="processes that each work on a shard (default: one per core)",
    )


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", help="cpu, cuda (every visible GPU) or cuda:N (default: cuda where it is available)"
    )


def add_filter_options(parser: argparse.ArgumentParser) -> None:
    """Add an option for each field of `results.filters.Filters`. `get_filter_options` reads them."""
    group = parser.add_argument_group("filters", argument_default=argparse.SUPPRESS)
    actions = [
        group.add_argument("--min-score", metavar="P", type=float, help="omit links with a lower score"),
        group.add_argument("--min-side", metavar="N", type=parse_count, help="omit images with a shorter side"),
        group.add_argument("--max-aspect", metavar="R", type=float, help="omit images with a greater ratio of sides"),
        group.add_argument("--language", metavar="CODE", action="append", help="keep this language; may be repeated"),
        group.add_argument("--tag", metavar="TERM", action="append", help="keep images with this tag; may be repeated"),
        group.add_argument("--min-clip-score", metavar="C", type=float, help="omit rows with a lower or no clip_score"),
        group.add_argument("--deduplicate", action="store_true", help="keep the best row of each duplicate group"),
    ]
    parser.set_defaults(filter_names=[action.dest for action in actions])


def get_filter_options(options: argparse.Namespace) -> dict[str, Any]:
    """Return the filters that were given, as keyword arguments."""
    return {name: getattr(options, name) for name in options.filter_names if name in options}


def format_left_out(counts: Counter[str]) -> str:
    return ", ".join(f"{row_count:,} {reason}" for reason, row_count in counts.most_common())


def add_input_options(parser: argparse.ArgumentParser, output_metavar: str, output_help: str) -> None:
    """Add the inputs, `--out`, `--labels` and `--quiet`."""
    parser.add_argument(
        "inputs", metavar="INPUT", nargs="+", help="a directory, page, WARC, tar shard or list, on any file system"
    )
    parser.add_argument("-o", "--out", metavar=output_metavar, required=True, help=output_help)
    parser.add_argument("--labels", metavar="FILE", help="categories of images and paragraphs, to fit the model with")
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress and no summary")


def build_run_arguments(options: argparse.Namespace) -> "RunArguments":
    from gpulinks.model.serialization import Plugins
    from gpulinks.pipeline.arguments import RunArguments

    names = ("inputs", "out", "model", "labels", "config", "set", "device", "workers")
    return RunArguments(**{name: getattr(options, name) for name in names}, plugins=Plugins())


def load_settings_from_options(options: argparse.Namespace) -> "Settings":
    from gpulinks.settings import load_settings

    return load_settings(options.config, options.set)
