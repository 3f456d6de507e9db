"""Formats the counts and timings of a run or a fit for the terminal."""

from collections.abc import Sequence

from gpulinks.errors import InputError
from gpulinks.log import escape_for_terminal
from gpulinks.output_directory import Counts, Manifest
from gpulinks.storage import Location


def format_summary(heading: str, manifest: Manifest) -> str:
    counts, total_seconds = manifest.counts, sum(manifest.seconds.values())
    stage_seconds = ", ".join(f"{name} {seconds:.1f}" for name, seconds in manifest.seconds.items())
    clusters = _format_count(counts.clusters, "cluster")
    lines = {
        "pages": f"{counts.pages:,}, with {_format_count(counts.paragraphs, 'paragraph')}",
        "images": f"{counts.images:,}, {counts.linked:,} with a paragraph, in {clusters}",
        "no text": manifest.describe_textless_images(),
        "left out": _format_skips(counts),
        "device": f"{manifest.device}, {_format_count(manifest.workers, 'worker')}",
        "seconds": f"{total_seconds:.1f} ({stage_seconds})",
        "limited by": manifest.limited_by,
    }
    return "\n".join(
        [escape_for_terminal(heading), *(f"  {label:<11} {text}" for label, text in lines.items() if text)]
    )


def create_no_images_error(inputs: Sequence[Location], counts: Counts, suffix: str = "") -> InputError:
    first_input, *other_inputs = inputs
    location = f"{first_input} or the {len(other_inputs):,} other inputs" if other_inputs else first_input
    return InputError(
        f"no usable image in {location}: {_format_count(counts.pages, 'page')} read, {_format_skips(counts)}{suffix}"
    )


def _format_skips(counts: Counts) -> str:
    reason_counts = sorted(counts.skipped.items(), key=lambda pair: -pair[1])
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in reason_counts)
    return f"{sum(counts.skipped.values()):,} skipped ({reasons})" if reason_counts else "nothing skipped"


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
