"""The template data of the report's Links, Clusters, Visterms and Skipped sections."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import pyarrow.compute as pc
from markupsafe import Markup
from PIL import Image

from gpulinks.errors import Reason, Skip
from gpulinks.io.image_decode import IMAGE_SIZE
from gpulinks.report.link_sample import LinkSample
from gpulinks.report.markup import find_shared_words, highlight_words, truncate_text
from gpulinks.report.sample import Row, Sample, build_rows, read_rows
from gpulinks.report.thumbnails import InlineImage, ThumbnailCache, encode_inline_image
from gpulinks.results import Results
from gpulinks.tagging.clusters import Clusters
from gpulinks.tagging.network import TermNetwork
from gpulinks.text.analyzer import Analyzer
from gpulinks.text.tokens import extract_file_name_words

MAX_LINK_CARDS = 100
MIN_LINK_CARDS = 40
"""Shown regardless of the thumbnail budget."""
_LINK_BUDGET_MEGAPIXELS = 50
_MAX_TAGS = 8
_MAX_CANDIDATES = 3
_MAX_PARAGRAPH_LENGTH = 1500
_MAX_CAPTION_LENGTH = 400

MAX_CLUSTER_CARDS = 12
_MAX_CLUSTER_MEMBERS = 4
_MAX_CLUSTER_TERMS = 6
_CLUSTER_BUDGET_MEGAPIXELS = 20
_MEMBER_CROP_SIZE = 80

MAX_VISTERM_CARDS = 60
_MAX_VISTERM_IMAGES = 48
_GRID_SIZE = 10
_PATCH_SIZE = IMAGE_SIZE // _GRID_SIZE
_MOSAIC_SIZE = 2

_MAX_SKIP_EXAMPLES = 5
_MAX_SKIP_PARTS = 20
_SKIP_DESCRIPTIONS: dict[str, str] = {
    Reason.TOO_SMALL: "too small to be informative",
    Reason.ASPECT: "too wide or too tall to be informative",
    Reason.MISSING: "the file is not in the input",
    Reason.UNDECODABLE: "damaged, or not an image",
    Reason.UNSUPPORTED: "a format that is not decoded",
    Reason.OUTSIDE_ROOT: "outside the input directory, so never read",
    Reason.TOO_LARGE: "past a size limit",
    Reason.UNREADABLE: "could not be read",
    Reason.TRUNCATED: "the file ends early",
    Reason.UNUSED: "images with no text, which no page or list references",
    Reason.CRASHED: "it crashed a worker",
    Reason.TIMEOUT: "it took too long",
}


@dataclass(frozen=True, slots=True)
class LinkCard:
    """A sampled image and its paragraph."""

    row: Row
    title: str | None
    thumbnail: InlineImage | None
    caption: Markup
    paragraph: Markup
    candidates: list[tuple[str, float]]
    tags: list[tuple[str, float]]


def build_link_cards(
    results: Results, link_sample: LinkSample, thumbnails: ThumbnailCache, analyzer: Analyzer
) -> list[LinkCard]:
    """Return cards for as many rows of `link_sample` as the thumbnail budget allows, by descending `link_score`."""
    sample = read_rows(results, link_sample.row_indexes)
    sample_indexes = {row: index for index, row in enumerate(sample.rows)}
    required_rows = sample.rows[: max(link_sample.required_count, MIN_LINK_CARDS)]
    thumbnails.load_rows(sample.rows, _LINK_BUDGET_MEGAPIXELS)
    thumbnails.load_rows(required_rows, math.inf)
    # A required row whose thumbnail timed out is still shown.
    rows = required_rows + [row for row in sample.rows[len(required_rows) :] if row.sha256 in thumbnails.by_sha256]
    rows.sort(key=lambda row: (-(row.link_score or 0), row.index))
    table = sample.table.select(["candidates", "tags"]).take(np.array([sample_indexes[row] for row in rows], np.int64))
    cards = []
    for row, candidates, tags in zip(rows, table["candidates"].to_pylist(), table["tags"].to_pylist(), strict=True):
        page = sample.get_page(row)
        caption = truncate_text(row.caption or row.alt, _MAX_CAPTION_LENGTH)
        paragraph = truncate_text(row.paragraph, _MAX_PARAGRAPH_LENGTH)
        image_texts = (row.caption, row.alt, extract_file_name_words(row.image))
        image_text = " ".join(truncate_text(text, _MAX_PARAGRAPH_LENGTH) for text in image_texts)
        words = find_shared_words(image_text, paragraph, analyzer, page.language)
        cards.append(
            LinkCard(
                row,
                page.title,
                thumbnails.get_inline_image(row),
                highlight_words(caption, words),
                highlight_words(paragraph, words),
                [(candidate["paragraph"], candidate["score"]) for candidate in (candidates or [])[:_MAX_CANDIDATES]],
                [(tag["term"], tag["score"]) for tag in tags[:_MAX_TAGS]],
            )
        )
    return cards


@dataclass(frozen=True, slots=True)
class ClusterCard:
    """An image cluster with its exemplar, some other members and its terms."""

    cluster_id: int
    size: int
    terms: list[tuple[str, float]]
    exemplar: Row
    thumbnail: InlineImage | None
    members: list[tuple[Row, InlineImage]]


def build_cluster_cards(results: Results, sample: Sample, thumbnails: ThumbnailCache) -> list[ClusterCard]:
    """Return cards for the largest clusters, by descending size."""
    if not len(results):
        return []
    clusters, network = Clusters.load(results.layout.model), TermNetwork.load(results.layout.model)
    sizes, budget = np.asarray(clusters.sizes), _CLUSTER_BUDGET_MEGAPIXELS / 2
    row_indexes = np.asarray(clusters.exemplar_rows)[np.argsort(-sizes, kind="stable")[:MAX_CLUSTER_CARDS]]
    exemplars = thumbnails.load_rows(build_rows(row_indexes, results.images.take(row_indexes)), budget)

    rows_by_cluster: dict[int, dict[str, Row]] = defaultdict(dict)
    # Prefer members with a cached thumbnail, which cost nothing.
    for row in sorted(sample.rows, key=lambda row: row.sha256 not in thumbnails.by_sha256):
        rows_by_cluster[row.cluster].setdefault(row.sha256, row)
    members = [
        [row for row in rows_by_cluster[exemplar.cluster].values() if row.sha256 != exemplar.sha256]
        for exemplar in exemplars
    ]
    members = [rows[:_MAX_CLUSTER_MEMBERS] for rows in members]
    thumbnails.load_rows(chain.from_iterable(members), budget)
    return [
        ClusterCard(
            exemplar.cluster,
            int(sizes[exemplar.cluster]),
            clusters.get_top_terms(exemplar.cluster, network, _MAX_CLUSTER_TERMS),
            exemplar,
            thumbnails.get_inline_image(exemplar),
            [(row, crop) for row in rows if (crop := thumbnails.get_inline_image(row, _MEMBER_CROP_SIZE))],
        )
        for exemplar, rows in zip(exemplars, members, strict=True)
    ]


@dataclass(frozen=True, slots=True)
class VistermCard:
    """A visterm and a mosaic of the image regions nearest to it."""

    visterm_id: int
    fraction: float
    """Fraction of the sampled regions that are assigned to the visterm."""
    mosaic: InlineImage


def build_visterm_cards(results: Results, thumbnails: ThumbnailCache) -> list[VistermCard]:
    """Return cards for the most frequent visterms in the cached thumbnails."""
    import torch

    from gpulinks.vision.visterms import VistermEncoder

    images = [thumbnail.image for thumbnail in thumbnails.by_sha256.values() if thumbnail][:_MAX_VISTERM_IMAGES]
    if not images:
        return []
    size = IMAGE_SIZE, IMAGE_SIZE
    pixels = np.stack([np.asarray(image.resize(size, Image.Resampling.BILINEAR)) for image in images])
    # The exact filters are slower, and an illustration does not need them.
    settings = results.manifest.settings.vision.model_copy(update={"exact": False})
    # After a CUDA run, stay on CUDA: the CPU kernels may not be compiled yet.
    device = "cuda" if torch.cuda.is_initialized() and results.manifest.device.startswith("cuda") else "cpu"
    encoder = VistermEncoder.load(results.layout.model, settings, device)
    matches = encoder.match_regions(encoder.features(torch.from_numpy(pixels).to(device).permute(0, 3, 1, 2)))
    labels, distances = (tensor.flatten().numpy(force=True) for tensor in matches)
    grid = pixels.reshape(-1, _GRID_SIZE, _PATCH_SIZE, _GRID_SIZE, _PATCH_SIZE, 3)
    patches = grid.swapaxes(2, 3).reshape(-1, _PATCH_SIZE, _PATCH_SIZE, 3)

    visterm_ids, counts = np.unique(labels, return_counts=True)
    cards = []
    for index in np.argsort(-counts, kind="stable")[:MAX_VISTERM_CARDS]:
        regions = np.flatnonzero(labels == visterm_ids[index])
        nearest = np.resize(regions[np.argsort(distances[regions], kind="stable")], (_MOSAIC_SIZE, _MOSAIC_SIZE))
        mosaic = Image.fromarray(patches[nearest].swapaxes(1, 2).reshape(_MOSAIC_SIZE * _PATCH_SIZE, -1, 3))
        fraction = counts[index] / len(labels)
        cards.append(VistermCard(int(visterm_ids[index]), fraction, encode_inline_image(mosaic, "png")))
    return cards


@dataclass(frozen=True, slots=True)
class SkipGroup:
    """The skips with one reason."""

    reason: str
    description: str
    count: int
    examples: list[Skip]


def build_skip_groups(results: Results) -> list[SkipGroup]:
    """Return one group per skip reason, by descending count."""
    counts = sorted(results.manifest.counts.skipped.items(), key=lambda item: -item[1])
    groups = [SkipGroup(reason, _SKIP_DESCRIPTIONS.get(reason, ""), count, []) for reason, count in counts if count]
    for part_index in range(min(len(results.skipped.parts), _MAX_SKIP_PARTS)):
        incomplete_groups = [group for group in groups if len(group.examples) < min(group.count, _MAX_SKIP_EXAMPLES)]
        if not incomplete_groups:
            break
        table = results.skipped.read_part(part_index)
        for group in incomplete_groups:
            rows = table.filter(pc.field("reason") == group.reason).slice(0, _MAX_SKIP_EXAMPLES - len(group.examples))
            group.examples.extend(_redact_input_path(Skip(**row)) for row in rows.to_pylist())
    return groups


def _redact_input_path(skip: Skip) -> Skip:
    """Remove the parent directory of `skip.source` from `skip.detail`: a shared report must not disclose it."""
    directory = skip.source.rstrip("/").rpartition("/")[0]
    return replace(skip, detail=skip.detail.replace(f"{directory}/", "")) if directory else skip
