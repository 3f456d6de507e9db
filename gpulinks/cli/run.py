"""`gpulinks run` and `gpulinks fit`."""

import argparse

from gpulinks.cli.options import Subparsers, add_command, add_common_options, add_input_options, build_run_arguments


def register_commands(subparsers: Subparsers) -> None:
    _register_run(subparsers)
    _register_fit(subparsers)


def _register_run(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "run",
        handle_run,
        help="link and tag the images of pages",
        description="Link and tag. Repeating the command resumes an interrupted run and processes new input files.",
    )
    add_input_options(parser, "OUT", "the directory for the results: new, empty, or that of an earlier run")
    parser.add_argument("--model", metavar="DIR", help="use this model instead of fitting one on the input")
    parser.add_argument(
        "--ray",
        metavar="ADDRESS",
        nargs="?",
        const=True,
        help="work on a Ray cluster",
    )
    parser.add_argument("--overwrite", action="store_true", help="discard the run in OUT and start a new one")
    add_common_options(parser)


def _register_fit(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "fit",
        handle_fit,
        help="fit a model once, to reuse it",
        description="Fit a model on a sample of the input, for `gpulinks run --model` and `Model.annotate`.",
    )
    add_input_options(parser, "MODEL", "the directory for the model: new, empty, or that of a model to replace")
    add_common_options(parser)
    parser.set_defaults(model=None)


def handle_run(options: argparse.Namespace) -> None:
    from gpulinks.pipeline.api import run_pipeline
    from gpulinks.pipeline.summary import format_summary

    try:
        results, was_updated = run_pipeline(
            build_run_arguments(options), options.ray, options.overwrite, not options.quiet
        )
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(f"repeat the command{' without --overwrite' if options.overwrite else ''} to resume")
        raise
    if not options.quiet:
        heading = "Results are in" if was_updated else "Nothing to do: finished results are in"
        print(format_summary(f"{heading} {options.out}", results.manifest))


def handle_fit(options: argparse.Namespace) -> None:
    from gpulinks.pipeline.api import fit_model
    from gpulinks.pipeline.summary import format_summary

    _, manifest = fit_model(build_run_arguments(options), not options.quiet)
    if not options.quiet:
        print(format_summary(f"The model is in {options.out}. Its sample:", manifest))
