"""The template data of the report's Duplicates section."""

from dataclasses import dataclass

import numpy as np

from gpulinks.report.sample import Row, build_rows
from gpulinks.report.thumbnails import InlineImage, ThumbnailCache
from gpulinks.results import Results

MAX_DUPLICATE_CARDS = 8
_MAX_COPIES = 4
_BUDGET_MEGAPIXELS = 10
_COPY_CROP_SIZE = 80


@dataclass(frozen=True, slots=True)
class DuplicateCard:
    """A duplicate group, with the first row of its first file and of some other files."""

    group_id: int
    row_count: int
    file_count: int
    row: Row
    thumbnail: InlineImage | None
    copies: list[tuple[Row, InlineImage]]


@dataclass(frozen=True, slots=True)
class DuplicateSection:
    group_count: int
    """Of groups with several rows."""
    redundant_row_count: int
    cards: list[DuplicateCard]
    """For the largest groups, by descending row count."""


def build_duplicate_section(results: Results, thumbnails: ThumbnailCache) -> DuplicateSection | None:
    """Return None for format 1 results, which have no groups."""
    column = results.images.read(["duplicate_group"])["duplicate_group"]
    if column.null_count:
        return None
    groups = column.to_numpy()
    sizes = np.bincount(groups)
    group_ids = np.flatnonzero(sizes > 1)
    displayed_ids = group_ids[np.argsort(-sizes[group_ids], kind="stable")[:MAX_DUPLICATE_CARDS]].tolist()
    member_indexes = np.flatnonzero(np.isin(groups, displayed_ids))
    hashes = results.images.take(member_indexes, ["sha256"])["sha256"].combine_chunks().dictionary_encode()
    file_indexes = member_indexes[np.sort(np.unique(hashes.indices.to_numpy(), return_index=True)[1])]
    files = [file_indexes[groups[file_indexes] == group_id] for group_id in displayed_ids]
    row_indexes = np.concatenate([file_indexes[:0], *(indexes[: 1 + _MAX_COPIES] for indexes in files)])
    rows = build_rows(row_indexes, results.images.take(row_indexes))
    members = [[row for row in rows if row.duplicate_group == group_id] for group_id in displayed_ids]
    thumbnails.load_rows([group_rows[0] for group_rows in members] + rows, _BUDGET_MEGAPIXELS)
    cards = [
        DuplicateCard(
            group_id,
            int(sizes[group_id]),
            len(indexes),
            first,
            thumbnails.get_inline_image(first),
            [(row, crop) for row in others if (crop := thumbnails.get_inline_image(row, _COPY_CROP_SIZE))],
        )
        for group_id, indexes, (first, *others) in zip(displayed_ids, files, members, strict=True)
    ]
    return DuplicateSection(len(group_ids), len(groups) - int(np.count_nonzero(sizes)), cards)
