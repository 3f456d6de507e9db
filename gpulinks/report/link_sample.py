"""The rows of the report's Links section: a sample of all rows, stratified by site and by score band."""

from dataclasses import dataclass
from zlib import crc32

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpulinks.results import Results

BAND_THRESHOLDS = (0.0, 0.3, 0.5, 0.7, 0.8, 0.9)
"""The lower bound of each band of `link_score`. Rows without a link are in a further band."""
_UNLINKED = len(BAND_THRESHOLDS)
_LEAST_CERTAIN_COUNT = 3
_ROWS_PER_BAND_AND_ROUND = 4
_MERGE_ROW_COUNT = 50_000
_SITE = r"^(?:https?://(?:www\.)?(?P<host>[^/]*)|(?P<directory>[^/]*/)|)"
_ENTRY = np.dtype([("row", "i8"), ("site", "i8"), ("band", "i8"), ("score", "f4"), ("priority", "f8")])


@dataclass(frozen=True, slots=True)
class ScoreBand:
    threshold: float
    link_count: int
    """The links from `threshold` up to the next band."""
    kept_count: int
    """The links that score `threshold` or more."""


@dataclass(frozen=True, slots=True)
class LinkSample:
    row_indexes: NDArray[np.int64]
    """By descending priority, so that any prefix covers as many sites and bands as it can."""
    required_count: int
    """The length of the prefix with the least certain links and the first row of each band and site."""
    bands: list[ScoreBand]
    """Counts over the whole run, by descending threshold."""


def sample_links(results: Results, max_row_count: int) -> LinkSample:
    random = np.random.default_rng(results.manifest.settings.seed)
    pending, counts = [np.empty(0, _ENTRY)], np.zeros(_UNLINKED + 1, np.int64)
    tables = results.images.batches(["source", "page", "image", "paragraph_index", "link_score"])
    for first_row, table in zip(results.images.starts, tables, strict=False):
        entries = np.empty(len(table), _ENTRY)
        entries["row"], entries["priority"] = first_row + np.arange(len(table)), random.random(len(table))
        entries["site"], entries["score"] = _hash_sites(table), table["link_score"].fill_null(0).to_numpy()
        bands = np.searchsorted(np.array(BAND_THRESHOLDS, np.float32), entries["score"], "right") - 1
        entries["band"] = np.where(table["paragraph_index"].is_valid().to_numpy(), bands, _UNLINKED)
        counts += np.bincount(entries["band"], minlength=len(counts))
        pending.append(entries)
        if sum(map(len, pending)) > _MERGE_ROW_COUNT:
            pending = [_select_entries(np.concatenate(pending), max_row_count)[0]]
    selected, required_count = _select_entries(np.concatenate(pending), max_row_count)
    link_counts = counts[:_UNLINKED][::-1]
    score_bands = map(ScoreBand, BAND_THRESHOLDS[::-1], link_counts.tolist(), link_counts.cumsum().tolist())
    return LinkSample(selected["row"], required_count, list(score_bands))


def _hash_sites(table: pa.Table) -> NDArray[np.int64]:
    """Return [rows]. A site is the host of a URL, or a top-level directory of an input, or the input's other files."""
    host, directory = pc.extract_regex(pc.coalesce(table["page"], table["image"]), _SITE).flatten()
    source = pc.if_else(pc.equal(host, ""), table["source"], "")
    sites = pc.binary_join_element_wise(source, host, directory, "\n").combine_chunks().dictionary_encode()
    return np.array([crc32(site.encode()) for site in sites.dictionary.to_pylist()], np.int64)[sites.indices.to_numpy()]


def _select_entries(entries: np.ndarray, max_count: int) -> tuple[np.ndarray, int]:
    """Return up to `max_count` of `entries`, taking sites and bands in turn, and the number that are required."""
    entries = entries[np.argsort(entries["priority"])]
    # Each site's rows then alternate between its bands, and each band's rows between its sites.
    entries = entries[np.argsort(_rank_in_groups(entries["site"] * (_UNLINKED + 1) + entries["band"]), kind="stable")]
    site_ranks, band_ranks = _rank_in_groups(entries["site"]), _rank_in_groups(entries["band"])
    rounds = np.where(site_ranks == 0, -1, np.minimum(site_ranks, band_ranks // _ROWS_PER_BAND_AND_ROUND))
    rounds[band_ranks == 0] = -2
    linked = np.flatnonzero(entries["band"] != _UNLINKED)
    rounds[linked[np.argsort(entries["score"][linked], kind="stable")[:_LEAST_CERTAIN_COUNT]]] = -3
    order = np.argsort(rounds, kind="stable")[:max_count]
    return entries[order], int((rounds[order] < 0).sum())


def _rank_in_groups(keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return, for each of `keys`, the number of equal keys before it."""
    order = np.argsort(keys, kind="stable")
    ranks = np.empty(len(keys), np.int64)
    ranks[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return ranks
