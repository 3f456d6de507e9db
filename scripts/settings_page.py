"""Regenerate the tables of docs/settings.md from the settings' defaults and docstrings.

Run `python scripts/settings_page.py` after changing a setting.
"""

import json
from itertools import groupby
from pathlib import Path

from gpulinks.settings import iter_fields

PAGE_PATH = Path(__file__).parents[1] / "docs" / "settings.md"
_MARKER = "<!-- scripts/settings_page.py writes what follows. -->\n"


def render_page() -> str:
    lines = [PAGE_PATH.read_text("utf-8").partition(_MARKER)[0] + _MARKER.rstrip()]
    for section, settings in groupby(iter_fields(), key=lambda setting: setting[0].rpartition(".")[0]):
        lines += ["", f"## {section.capitalize() or 'General'}", "", "| key | default | meaning |", "|---|---|---|"]
        for key, field in settings:
            default = "unset" if field.default is None else f"`{json.dumps(field.default)}`"
            lines.append(f"| `{key}` | {default} | {' '.join((field.description or '').split())} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), "utf-8")
