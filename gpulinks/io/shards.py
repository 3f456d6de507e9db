"""Units of input, shards of units, and the order in which the fit samples shards."""

import json
import math
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from gpulinks.io.files import escape_surrogates

DependencyFingerprints = dict[str, dict[str, str]]
"""Maps each lookup scope (as JSON) and image URL to the fingerprint of the result, or to the reason for failure."""
USED_KEY = "used"
"""The key in `DependencyFingerprints` of the `get_usage_key` of every file or archive member that a URL resolved to."""
INACCESSIBLE_KEY = "inaccessible"
"""The key in `DependencyFingerprints` of the serialized locators whose reads raised `InaccessibleError`."""

_SAMPLE_SHARD_IMAGE_COUNT = 128
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class UnitType(IntEnum):
    """The `Reader.unit_type` of the built-in readers. The values are stored."""

    PAGE = 0
    IMAGE = 1
    """An image file with its .txt and .json sidecars."""
    WARC = 2
    """A page in a WARC file."""
    ROWS = 3
    """A range of cached records: WebDataset samples, image list rows, or mmc4 or OBELICS documents."""
    MHTML = 4


class Unit(NamedTuple):
    """The smallest schedulable part of an input. Stored by position: do not reorder the fields."""

    source: str
    """The absolute path of the input."""
    unit_type: int
    """Selects the reader whose `read_documents` interprets the other fields."""
    name: str
    """The file's path relative to the input's directory."""
    fingerprint: str
    """Changes when the unit's content changes."""
    image_count: int = 1
    """The estimated cost, in images."""
    offset: int = 0
    size: int = 0
    in_copy: bool = False
    """Whether `offset` refers to the decompressed copy of the file."""
    extra: tuple[str, ...] = ()
    """The sidecar suffixes of an image file, or the URL of an archived page."""

    @property
    def key(self) -> str:
        return f"{self.source}|{self.name}|{self.offset}"


@dataclass(slots=True)
class Shard:
    units: list[Unit]
    cache_directory: str
    """The directory of the `ScanCache`."""

    @property
    def image_count(self) -> int:
        return sum(unit.image_count for unit in self.units)

    def split_units(self, image_count: int) -> list["Shard"]:
        """Split at unit boundaries into consecutive shards that each cost about `image_count` images."""
        shards: list[Shard] = []
        capacity = 0
        for unit in self.units:
            if capacity <= 0:
                shards.append(Shard([], self.cache_directory))
                capacity = image_count
            shards[-1].units.append(unit)
            capacity -= unit.image_count
        return shards

    def to_json(self) -> str:
        return json.dumps([self.units, self.cache_directory])

    @classmethod
    def from_json(cls, text: str | bytes) -> "Shard":
        units, cache_directory = json.loads(text)
        return cls([_parse_unit(*fields) for fields in units], cache_directory)


def _parse_unit(source: str, unit_type: int, *other_fields: Any) -> Unit:
    unit = Unit(source, operator.index(unit_type), *other_fields)
    return unit._replace(extra=tuple(unit.extra))


@dataclass(slots=True)
class ShardProvenance:
    """The inputs from which a finished shard's rows were computed."""

    shard: Shard
    dependencies: DependencyFingerprints

    def to_json(self) -> str:
        return f"{self.shard.to_json()}\n{json.dumps(self.dependencies)}"

    @classmethod
    def from_json(cls, text: str | bytes) -> "ShardProvenance":
        shard, dependencies = text.splitlines()
        return cls(Shard.from_json(shard), json.loads(dependencies))


@dataclass(frozen=True, slots=True)
class ShardJob:
    shard_id: int
    """Determines the shard's file names. Output rows are ordered by `shard_id`."""
    shard: Shard

    def to_line(self) -> str:
        return f"{self.shard_id} {self.shard.to_json()}"

    @classmethod
    def from_line(cls, line: str) -> "ShardJob":
        shard_id, shard = line.split(" ", 1)
        return cls(int(shard_id), Shard.from_json(shard))


def get_usage_key(path: str, offset: int | None = None) -> str:
    """Identify the file `path`, or the member at `offset` of the archive `path`."""
    return escape_surrogates(path if offset is None else f"{path}|{offset}")


def estimate_page_cost(size: int) -> int:
    """Estimate the cost, in images, of a page of `size` bytes."""
    return 4 + (size >> 14)


def create_jobs(
    shards: Sequence[Shard], first_id: int, fit_image_count: int, labeled_names: Collection[str] = ()
) -> list[ShardJob]:
    """Assign IDs in input order, starting at `first_id`, and return the jobs in sampling order.

    Small shards are split off the first shards in sampling order, until they cover `fit_image_count` images. The fit's
    sample therefore spans the whole input, and a small input still has a job for every core. Shards that contain a page
    or image in `labeled_names` precede all others.
    """
    # Multiples of the golden ratio are a low-discrepancy sequence: every prefix is evenly distributed.
    order = sorted(range(len(shards)), key=lambda index: index * _GOLDEN_RATIO % 1)
    if labeled_names:
        order.sort(key=lambda index: not _contains_any(shards[index], labeled_names))
    ranks = {index: rank for rank, index in enumerate(order)}
    split_count = math.ceil(fit_image_count / _SAMPLE_SHARD_IMAGE_COUNT)
    max_depth = math.ceil(split_count / max(len(shards), 1))
    keyed_jobs: list[tuple[tuple[bool, int, int], ShardJob]] = []
    for index, shard in enumerate(shards):
        is_unsplit = ranks[index] >= split_count
        if is_unsplit:
            parts = [shard]
        else:
            parts = _split_prefix(shard, len(shard.units) if _contains_any(shard, labeled_names) else max_depth)
        for depth, part in enumerate(parts):
            sort_key = (not _contains_any(part, labeled_names), max_depth if is_unsplit else depth, ranks[index])
            keyed_jobs.append((sort_key, ShardJob(first_id + len(keyed_jobs), part)))
    return [job for _, job in sorted(keyed_jobs, key=lambda pair: pair[0])]


def _split_prefix(shard: Shard, max_count: int) -> list[Shard]:
    """Return up to `max_count` small shards, then the remainder as one, because each shard has a fixed overhead."""
    parts = shard.split_units(_SAMPLE_SHARD_IMAGE_COUNT)[:max_count]
    remaining_units = shard.units[sum(len(part.units) for part in parts) :]
    return [*parts, Shard(remaining_units, shard.cache_directory)] if remaining_units else parts


def _contains_any(shard: Shard, names: Collection[str]) -> bool:
    return bool(names) and any(unit.name in names for unit in shard.units)
