"""The output of an experiment: Markdown tables on stdout, a JSON file and a PNG plot."""

import importlib.util
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from upath import UPath

from gpulinks.errors import MissingDependencyError, OutputError
from gpulinks.schemas import FORMAT_VERSION
from gpulinks.storage import Location, open_atomic_writer, write_bytes

_SIGNATURE = "gpulinks evaluate"
"""Written into the first 256 bytes of both files, to mark them as safe to overwrite."""


@dataclass(frozen=True)
class ScoreTable:
    title: str
    columns: list[str]
    rows: Mapping[str, Sequence[float | None]]
    row_header: str = ""
    """The heading of the column of row names."""
    decimals: int = 3

    def to_dict(self) -> dict[str, object]:
        """Return the table's JSON object. The keys are part of the file format and must not change."""
        return {
            "title": self.title,
            "columns": self.columns,
            "rows": dict(self.rows),
            "corner": self.row_header,
            "digits": self.decimals,
        }

    def to_markdown(self) -> str:
        lines = [[self.row_header, *self.columns]]
        lines += [[name, *map(self._format_cell, values)] for name, values in self.rows.items()]
        widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
        padded = ([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])] for line in lines)
        return "\n".join([self.title, "", *(f"| {' | '.join(cells)} |" for cells in padded)])

    def _format_cell(self, value: float | None) -> str:
        if value is None:
            return "-"
        return str(value) if isinstance(value, int) else f"{value:.{self.decimals}f}"


@dataclass(frozen=True)
class Plot:
    """A line plot if `x` contains numbers, or a grouped bar chart if it contains strings."""

    title: str
    x_label: str
    y_label: str
    x: Sequence[float] | Sequence[str]
    series: Mapping[str, Sequence[float | None]]
    baselines: Mapping[str, float] = field(default_factory=dict)
    """Values that are independent of `x`, drawn as dashed horizontal lines."""


def check_output_directory(output_directory: Location, name: str) -> None:
    """Raise the error that `write_results` would raise for these arguments. Call it before running an experiment."""
    if importlib.util.find_spec("matplotlib") is None:
        raise MissingDependencyError("evaluate requires matplotlib for its plot: pip install matplotlib")
    directory = UPath(output_directory)
    if directory.is_file():
        raise OutputError(f"{directory} is a file, not a directory")
    for path in (directory / f"{name}.json", directory / f"{name}.png"):
        if path.exists() and not _has_signature(path):
            raise OutputError(f"{path} was not written by gpulinks; move it or choose another directory")


def write_results(
    output_directory: Location,
    name: str,
    tables: Sequence[ScoreTable],
    plots: Sequence[Plot],
    metadata: Mapping[str, object],
) -> None:
    """Print `tables`. In `output_directory`, write `tables` and `metadata` to `name`.json and `plots` to `name`.png."""
    check_output_directory(output_directory, name)
    table_dicts = [table.to_dict() for table in tables]
    record = {"written_by": _SIGNATURE, "format_version": FORMAT_VERSION, **metadata, "tables": table_dicts}
    json_path, plot_path = UPath(output_directory) / f"{name}.json", UPath(output_directory) / f"{name}.png"
    # Both contents exist before the first write, so a rendering error keeps the previous pair of files.
    json_content, plot_content = json.dumps(record, indent=1, allow_nan=False).encode(), _render_plots(plots)
    with open_atomic_writer(json_path) as stream:
        stream.write(json_content + b"\n")
        stream.flush()
        write_bytes(plot_path, plot_content)
    print(*(table.to_markdown() for table in tables), f"Wrote {json_path} and {plot_path}", sep="\n\n")


def _has_signature(path: UPath) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return _SIGNATURE.encode() in stream.read(256)


def _render_plots(plots: Sequence[Plot]) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6 * len(plots), 4.5), layout="constrained")
    for axes, plot in zip(figure.subplots(1, len(plots), squeeze=False)[0], plots, strict=True):
        is_bar_chart = any(isinstance(x, str) for x in plot.x)
        bar_width = 0.8 / max(len(plot.series), 1)
        for index, (label, values) in enumerate(plot.series.items()):
            heights = [float("nan") if value is None else value for value in values]
            if is_bar_chart:
                bar_centers = [x - 0.4 + bar_width * (index + 0.5) for x in range(len(plot.x))]
                axes.bar(bar_centers, heights, bar_width, label=label)
            else:
                axes.plot(plot.x, heights, marker="o", markersize=4, label=label)
        if is_bar_chart:
            axes.set_xticks(range(len(plot.x)), plot.x)
        for index, (label, value) in enumerate(plot.baselines.items(), len(plot.series)):
            axes.axhline(value, linestyle="--", linewidth=1.2, color=f"C{index}", label=label)
        axes.set(title=plot.title, xlabel=plot.x_label, ylabel=plot.y_label, ylim=(0, 1.02))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize="small")
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=120, metadata={"Software": _SIGNATURE})
    return stream.getvalue()
