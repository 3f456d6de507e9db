"""The results file, from which the tables and the plot in the docs are generated."""

import json
import os
import platform
import re
import subprocess
from dataclasses import asdict, dataclass, field
from datetime import date
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import Timing

RESULTS_PATH = Path(__file__).with_name("results.json")
PROJECT_NAME = "gpulinks"
_PACKAGE_PATTERN = re.compile(
    r"torch|triton|numba|numpy|pillow|scikit-|opencv|faiss|flash.kmeans|trafilatura$|spacy$|open.clip"
)


@dataclass
class BenchmarkRow:
    """The result of one implementation (`contender`) on one case. Peers are compared with `PROJECT_NAME`.

    The field names are keys of results.json.
    """

    case: str
    contender: str
    timing: Timing
    items: float
    """The number of `unit` that one timed call processes."""
    unit: str
    peak_megabytes: float | None = None
    figures: dict[str, float] = field(default_factory=dict)
    """Additional metrics, such as an error or a recall, by column heading."""


def record_results(
    benchmark: str, rows: list[BenchmarkRow], device: str = "cpu", path: Path | None = RESULTS_PATH
) -> None:
    """Print `rows` and, unless `path` is None, replace the stored rows of `benchmark` for this device type."""
    entry = {"machine": _describe_machine(device), "rows": [asdict(row) for row in rows]}
    print(f"\n{benchmark}\n{render_markdown(entry['rows'])}", flush=True)
    if path is not None:
        results = json.loads(path.read_text()) if path.exists() else {}
        results.setdefault(torch.device(device).type, {})[benchmark] = entry
        rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.5g}"))
        path.write_text(json.dumps(rounded, indent=1) + "\n")


def compute_rate(row: dict[str, Any]) -> float:
    return float(row["items"] / row["timing"]["median"])


def render_markdown(rows: Any) -> str:
    project_rates = {row["case"]: compute_rate(row) for row in rows if row["contender"] == PROJECT_NAME}
    lines = []
    for row in rows:
        timing, is_peer = row["timing"], row["contender"] != PROJECT_NAME and row["case"] in project_rates
        time_range = f"{_format_number(timing['fastest'] * 1e3)} to {_format_number(timing['slowest'] * 1e3)}"
        line = {
            "case": row["case"],
            "contender": row["contender"],
            "rate": f"{_format_number(compute_rate(row))} {row['unit']}/s",
            "median ms (range)": _format_number(timing["median"] * 1e3)
            + (f" ({time_range})" if timing["runs"] > 1 else ""),
            "our lead": f"{_format_number(project_rates[row['case']] / compute_rate(row))}x" if is_peer else "",
            "peak MB": "" if row["peak_megabytes"] is None else f"{row['peak_megabytes']:,.0f}",
        }
        lines.append(line | {name: _format_number(value, 4) for name, value in row["figures"].items()})
    headings = list(dict.fromkeys(name for line in lines for name, value in line.items() if value))
    table = [headings, ["---"] * len(headings), *([line.get(name, "") for name in headings] for line in lines)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in table)


def _format_number(value: float, digits: int = 3) -> str:
    return f"{float(f'{value:.{digits}g}'):,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:.{digits}g}"


def _describe_machine(device: str) -> dict[str, object]:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = f"{(models or [platform.machine()])[0]}, {torch.backends.cpu.get_cpu_capability()}"
    commit = subprocess.run(
        ["git", "rev-parse", "--short", "HEAD"], cwd=RESULTS_PATH.parent, capture_output=True, text=True
    )
    versions = {
        distribution.name: distribution.version
        for distribution in distributions()
        if _PACKAGE_PATTERN.match(distribution.name.lower())
    }
    return {
        "device": processor if device == "cpu" else torch.cuda.get_device_name(device),
        "cores": os.cpu_count(),
        "date": date.today().isoformat(),
        "commit": commit.stdout.strip(),
        "versions": {"python": platform.python_version(), **dict(sorted(versions.items()))},
    }
