"""The registry of export formats. The command imports it to build its parser, so it imports no exporter."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from gpulinks.errors import SettingsError

if TYPE_CHECKING:
    from gpulinks.exports.base import Exporter

EXPORTERS: dict[str, str] = {
    "mmc4": "gpulinks.exports.mmc4:Mmc4Exporter",
    "jsonl": "gpulinks.exports.jsonl:JsonlExporter",
    "webdataset": "gpulinks.exports.webdataset:WebDatasetExporter",
    "obelics": "gpulinks.exports.obelics:ObelicsExporter",
}
"""Format name -> "module:class" of its `Exporter`. The keys are the choices of `--format`."""

DEFAULT_SHARD_SIZE = 10_000


def load_exporter(format: str) -> "Exporter":
    """Import and instantiate the exporter of `format`. Raises `SettingsError` if it is not registered."""
    if not isinstance(format, str) or format not in EXPORTERS:
        raise SettingsError(f"format must be one of {', '.join(EXPORTERS)}, got {format!r}")
    return resolve_name(EXPORTERS[format])()
