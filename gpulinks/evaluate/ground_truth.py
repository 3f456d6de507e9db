"""Readers of ground-truth files for links and tags. This module imports no torch, so a bad file is rejected early."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpulinks.errors import InputError
from gpulinks.linking.labels import get_cell_text, parse_paragraph_cells
from gpulinks.readers.tables import read_rows
from gpulinks.storage import Location

LinkGroundTruth = dict[tuple[str | None, str], list[str]]
"""The texts of the correct paragraphs, by (page, image)."""


def read_link_ground_truth(path: Location) -> LinkGroundTruth:
    """Read a table with `page`, `image` and `paragraph` (or `gold`, a list). An image may have several rows."""
    ground_truth: LinkGroundTruth = {}
    for row in read_rows(path, ["page", "image"], optional=["paragraph", "gold"]):
        page, image = get_cell_text(row, "page"), get_cell_text(row, "image")
        paragraphs = parse_paragraph_cells(row, path)
        if not (page and image and paragraphs):
            raise InputError(f"{path}, line {row.line}: a row requires `page`, `image` and the text of `paragraph`")
        ground_truth.setdefault((page, image), []).extend(paragraphs)
    if not ground_truth:
        raise InputError(f"{path} contains no ground truth")
    return ground_truth


@dataclass(frozen=True)
class TagGroundTruth:
    source: str
    labels: dict[str, set[str]]
    """By image name. An image with an empty set is evaluated, and is relevant to no query."""

    def build_queries(self, min_images: int) -> dict[str, NDArray[np.bool_]]:
        """Map each label that at least `min_images` images have to its relevance mask over the keys of `labels`."""
        counts = Counter(label for labels in self.labels.values() for label in labels)
        queries = sorted(label for label, count in counts.items() if count >= min_images)
        if not queries:
            max_count = max(counts.values())
            raise InputError(
                f"no label in {self.source} has {min_images} images (the maximum is {max_count}): lower --min-images"
            )
        return {label: np.array([label in labels for labels in self.labels.values()]) for label in queries}

    def match_images(self, images: Sequence[str]) -> NDArray[np.int64]:
        """Return, for each `image` column value in `images`, its index among the keys of `labels`, or -1.

        A key may be relative to an ancestor or a subdirectory of the input directory if it matches only one image.
        """
        indexes = {name: index for index, name in enumerate(self.labels)}
        images_by_file_name = defaultdict(list)
        for image in dict.fromkeys(images):
            if image not in indexes:
                images_by_file_name[image.rpartition("/")[2]].append(image)
        matched = {image: indexes[image] for image in images if image in indexes}
        for name, index in indexes.items():
            candidates = [] if name in matched else images_by_file_name[name.rpartition("/")[2]]
            matches = [image for image in candidates if f"/{name}".endswith(f"/{image}") or image.endswith(f"/{name}")]
            if len(matches) > 1 or (matches and matches[0] in matched):
                raise InputError(f"{self.source}: {name} is ambiguous; use each image's path relative to the input")
            matched |= dict.fromkeys(matches, index)
        if not matched:
            raise InputError(f"no image in {self.source} is in the input, whose first image is {images[0]}")
        return np.array([matched.get(image, -1) for image in images], np.int64)


def read_tag_ground_truth(path: Location) -> TagGroundTruth:
    """Read a table with `image` and `labels` (or `label`). An image may have several rows."""
    labels: dict[str, set[str]] = {}
    for row in read_rows(path, ["image"], optional=["labels", "label"]):
        if (image := get_cell_text(row, "image")) is None:
            raise InputError(f"{path}, line {row.line}: a row requires `image`")
        row_labels = [*_parse_list_cell(row["labels"]), *_parse_list_cell(row["label"])]
        if not all(isinstance(label, str) for label in row_labels):
            raise InputError(f"{path}, line {row.line}: labels must be strings, since they are used as search queries")
        normalized_labels = {" ".join(label.lower().split()) for label in row_labels} - {""}
        labels.setdefault(image.replace("\\", "/").removeprefix("./"), set()).update(normalized_labels)
    if not any(labels.values()):
        raise InputError(f"{path} contains no labels: the columns `image` and `labels` are required")
    return TagGroundTruth(str(path), labels)


def _parse_list_cell(cell: object) -> list:
    """Parse a list, a JSON array, a Python list's repr, or items separated by commas, semicolons, bars or newlines."""
    if isinstance(cell, str):
        with suppress(ValueError):
            if isinstance(parsed := json.loads(cell), list):
                return parsed
        return [item.strip(" '\"[]") for item in re.split(r"[,;|\n]", cell)]
    return cell if isinstance(cell, list) else [] if cell is None else [cell]
