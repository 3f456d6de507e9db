"""`gpulinks evaluate`: the papers' experiments, on a user's own ground truth."""

import argparse

from gpulinks.cli.options import (
    Subparsers,
    add_command,
    add_common_options,
    add_input_options,
    build_run_arguments,
    parse_count,
)


def register_commands(subparsers: Subparsers) -> None:
    help_text = "the papers' experiments, on your own ground truth"
    parser = subparsers.add_parser("evaluate", help=f"run {help_text}", description=f"Run {help_text}.")
    experiments = parser.add_subparsers(title="experiments", metavar="EXPERIMENT", required=True)
    _register_links(experiments)
    _register_tags(experiments)


def _register_links(experiments: Subparsers) -> None:
    parser = add_command(
        experiments,
        "links",
        handle_links,
        help="precision of links, by cross-validation",
        description="Five-fold cross-validation by page of the paper's measure, for lambda from 0 to 1 and both "
        "directions, beside the default linker and fixed position rules. Writes links.json and links.png in OUT.",
    )
    add_input_options(parser, "OUT", "the directory for links.json and links.png")
    parser.add_argument(
        "--gold", metavar="FILE", required=True, help="CSV, JSON Lines or Parquet with page, image and paragraph"
    )
    add_common_options(parser)
    parser.set_defaults(model=None)


def _register_tags(experiments: Subparsers) -> None:
    parser = add_command(
        experiments,
        "tags",
        handle_tags,
        help="precision of keyword search",
        description="P@20, P@40, P@60 and mAP of the paper's tagger without clustering, without the walk and with "
        "both, beside the default tagger. Writes tags.json and tags.png in OUT.",
    )
    add_input_options(parser, "OUT", "the directory for tags.json and tags.png")
    parser.add_argument(
        "--gold", metavar="FILE", required=True, help="CSV, JSON Lines or Parquet with image and labels"
    )
    parser.add_argument(
        "--min-images",
        metavar="N",
        type=parse_count,
        default=10,
        help="search for labels with this many images (default: 10)",
    )
    add_common_options(parser)
    parser.set_defaults(model=None)


def handle_links(options: argparse.Namespace) -> None:
    from gpulinks.evaluate.output import check_output_directory, write_results

    check_output_directory(options.out, "links")
    arguments = build_run_arguments(options)

    from gpulinks.evaluate.ground_truth import read_link_ground_truth
    from gpulinks.evaluate.link_dataset import list_images, load_labeled_pages
    from gpulinks.evaluate.links import LinkExperiment

    ground_truth = read_link_ground_truth(options.gold)
    pages = load_labeled_pages(arguments, ground_truth, show_progress=not options.quiet)
    gold_indexes = [image.gold_indexes for image in list_images(pages) if image.gold_indexes is not None]
    image_count = max(len(ground_truth), len(gold_indexes))
    tables, plots = LinkExperiment(pages, image_count, arguments.settings, arguments.labels).run()
    counts = {
        "gold_images": image_count,
        "images_not_found": image_count - len(gold_indexes),
        "paragraphs_not_found": gold_indexes.count([]),
    }
    print(
        f"{image_count} images in the ground truth. "
        f"Counted as wrong: {counts['images_not_found']} that the input lacks, "
        f"and {counts['paragraphs_not_found']} whose paragraph their page lacks.\n"
    )
    write_results(
        options.out, "links", tables, plots, counts | {"settings": arguments.settings.model_dump(mode="json")}
    )


def handle_tags(options: argparse.Namespace) -> None:
    from gpulinks.evaluate.ground_truth import read_tag_ground_truth
    from gpulinks.evaluate.output import check_output_directory, write_results

    check_output_directory(options.out, "tags")
    arguments = build_run_arguments(options)
    ground_truth = read_tag_ground_truth(options.gold)
    ground_truth.build_queries(options.min_images)

    from gpulinks.evaluate.tags import run_tag_experiment

    table, plot, metadata = run_tag_experiment(
        arguments, ground_truth, options.min_images, show_progress=not options.quiet
    )
    print(
        f"{metadata['queries']} queries over {metadata['gold_images']} images in the ground truth, "
        f"of which the input lacks {metadata['images_not_found']}.\n"
    )
    write_results(options.out, "tags", [table], [plot], metadata)
