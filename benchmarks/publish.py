"""Regenerate the tables and the plot of docs/benchmarks.md from the results file."""

import json
import re
from pathlib import Path
from typing import Any

from benchmarks.records import PROJECT_NAME, RESULTS_PATH, compute_rate, render_markdown

PAGE_PATH = Path(__file__).parents[1] / "docs/benchmarks.md"
PLOT_PATH = PAGE_PATH.with_name("images") / "speed.png"
_TABLE_PATTERN = re.compile(r"(<!-- (cpu|cuda): (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
_PLOTTED_CASES = {
    ("features", "default, batch of 64, 1 thread"): "region features",
    ("features", "exact, batch of 64, 1 thread"): "exact region features",
    ("kmeans", "150,000 x 66, k=500, 1 thread"): "k-means",
    ("affinity", "n=3,000, 1 thread"): "affinity propagation",
    ("throughput: pages", "pages"): "whole run",
}


def fill_tables(page: str, results: dict[str, Any]) -> str:
    def render_match(match: re.Match[str]) -> str:
        entries = [results.get(match[2], {}).get(name) for name in match[3].split(" + ")]
        tables = "\n".join(_render_table(entry) for entry in entries if entry) or "Not measured.\n"
        return match[1] + tables + match[4]

    return _TABLE_PATTERN.sub(render_match, page)


def _render_table(entry: dict[str, Any]) -> str:
    machine = entry["machine"]
    table = render_markdown(entry["rows"])
    return f"{table}\n\n{machine['device']}, {machine['cores']} cores; commit {machine['commit']}.\n"


def write_plot(results: dict[str, Any]) -> None:
    from matplotlib.figure import Figure

    speedups = {}
    for (benchmark, case), title in _PLOTTED_CASES.items():
        rates = {
            row["contender"]: compute_rate(row) for row in results["cpu"][benchmark]["rows"] if row["case"] == case
        }
        project_rate = rates.pop(PROJECT_NAME)
        speedups |= {f"{title}: {peer}": project_rate / peer_rate for peer, peer_rate in rates.items()}
    figure = Figure((9, 0.34 * len(speedups) + 0.9), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(speedups), [speedup - 1 for speedup in speedups.values()], left=1, color="#2f6f9f")
    axes.bar_label(bars, [f"{speedup:.3g}x" for speedup in speedups.values()], padding=3)
    axes.set(xscale="log", xlim=(1, 2 * max(speedups.values())), xlabel="gpulinks' speed over the peer's, on the CPU")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PLOT_PATH, dpi=100)


if __name__ == "__main__":
    stored_results = json.loads(RESULTS_PATH.read_text())
    PAGE_PATH.write_text(fill_tables(PAGE_PATH.read_text(), stored_results))
    write_plot(stored_results)
