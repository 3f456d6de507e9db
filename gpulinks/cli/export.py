"""`gpulinks export`."""

import argparse
import sys

from gpulinks.cli.options import (
    Subparsers,
    add_command,
    add_filter_options,
    format_left_out,
    get_filter_options,
    parse_count,
)
from gpulinks.exports.registry import DEFAULT_SHARD_SIZE, EXPORTERS
from gpulinks.log import escape_for_terminal


def register_commands(subparsers: Subparsers) -> None:
    help_text = "write a run's results as mmc4, JSON Lines, WebDataset or OBELICS"
    parser = add_command(subparsers, "export", handle_export, help=help_text, description=f"W{help_text[1:]}.")
    parser.add_argument("out", metavar="OUT", help="the output directory of a run")
    parser.add_argument("--format", required=True, choices=list(EXPORTERS))
    parser.add_argument(
        "-o",
        "--output",
        metavar="PATH",
        help="a new file, - for standard output, or a new directory for shards (default: in OUT/export/)",
    )
    parser.add_argument(
        "--shard-size",
        metavar="N",
        type=parse_count,
        default=DEFAULT_SHARD_SIZE,
        help="webdataset and obelics: images in a shard (%(default)s)",
    )
    parser.add_argument("--images", metavar="DIR", help="mmc4: also save the images, in this directory")
    parser.add_argument(
        "--resize", metavar="N", type=parse_count, help="downscale images to a shorter side of N pixels"
    )
    parser.add_argument("--shuffle", action="store_true", help="webdataset: shuffle the samples across all shards")
    parser.add_argument("--seed", metavar="N", type=parse_count, default=0, help="the seed of --shuffle (%(default)s)")
    parser.add_argument("--input", metavar="PATH", action="append", help="an input's new location; may be repeated")
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    add_filter_options(parser)


def handle_export(options: argparse.Namespace) -> None:
    from gpulinks.exports.api import export
    from gpulinks.results import load

    summary = export(
        load(options.out, options.input),
        options.format,
        sys.stdout.buffer if options.output == "-" else options.output,
        shard_size=options.shard_size,
        images=options.images,
        resize=options.resize,
        shuffle=options.shuffle,
        seed=options.seed,
        progress=not options.quiet,
        **get_filter_options(options),
    )
    for skip in summary.unreadable:
        print(escape_for_terminal(skip.detail), file=sys.stderr)
    reasons = format_left_out(summary.left_out)
    line = f"Exported {summary.images:,} images to {summary.path or 'standard output'}"
    print(
        escape_for_terminal(f"{line}; left out {reasons}" if reasons else line),
        file=sys.stdout if summary.path else sys.stderr,
    )
