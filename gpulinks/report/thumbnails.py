"""Thumbnails, reread from the run's input. Decoding dominates a report's cost, so each section has a budget."""

import base64
import io
import logging
import re
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from gpulinks.io.image_decode import open_rgb
from gpulinks.report.sample import Row
from gpulinks.results.originals import OriginalReader

logger = logging.getLogger(__name__)

MAX_SIDE = 260
_JPEG_QUALITY = 65
# Cost is measured in JPEG pixels, not in time, so that a run's report has the same images on any machine.
_COST_PER_FILE = 300_000
_NON_JPEG_COST_FACTOR = 5
_JPEG_NAME = re.compile(r"\.jpe?g\b|^data:image/jpeg", re.IGNORECASE)
_MIN_ROWS_PER_LOAD = 8
# Limits the total time for high-latency input, such as a remote store.
_TIMEOUT_SECONDS = 10
# The largest change of an 8 x 8 signature value by resizing and compression, in standard deviations of the signature.
_DUPLICATE_TOLERANCE = 0.2


@dataclass(frozen=True, slots=True)
class InlineImage:
    """The attributes of an `<img>` with a data URI."""

    uri: str
    width: int
    height: int


@dataclass(frozen=True, slots=True)
class Thumbnail:
    image: Image.Image
    inline_image: InlineImage


class ThumbnailCache:
    def __init__(self, originals: OriginalReader) -> None:
        self._originals = originals
        self._deadline = time.monotonic() + _TIMEOUT_SECONDS
        self.by_sha256: dict[str, Thumbnail | None] = {}
        """None for a file that is no longer readable."""

    def load_rows(self, rows: Iterable[Row], budget_megapixels: float) -> list[Row]:
        """Load the thumbnails of `rows` in order until the budget is exhausted. Return the rows with a cache entry."""
        loaded: list[Row] = []
        budget = budget_megapixels * 1e6
        for row in rows:
            if row.sha256 not in self.by_sha256:
                if (budget <= 0 or time.monotonic() > self._deadline) and len(loaded) >= _MIN_ROWS_PER_LOAD:
                    continue
                cost_factor = 1 if _JPEG_NAME.search(row.image) else _NON_JPEG_COST_FACTOR
                budget -= _COST_PER_FILE + cost_factor * row.width * row.height
                self.by_sha256[row.sha256] = self._create_thumbnail(row)
            loaded.append(row)
        return loaded

    def get_inline_image(self, row: Row, crop_size: int | None = None) -> InlineImage | None:
        """Return the cached thumbnail of `row`, or its center crop resized to `crop_size` x `crop_size`."""
        thumbnail = self.by_sha256.get(row.sha256)
        if thumbnail is None:
            return None
        if not crop_size:
            return thumbnail.inline_image
        return encode_inline_image(ImageOps.fit(thumbnail.image, (crop_size, crop_size), Image.Resampling.BILINEAR))

    def find_near_duplicates(self) -> dict[str, str]:
        """Map the SHA-256 of each cached image to that of its first near-duplicate, which may be itself."""
        thumbnails = {sha256: thumbnail for sha256, thumbnail in self.by_sha256.items() if thumbnail}
        digests = list(thumbnails)
        signatures = np.array([_compute_signature(thumbnail.image) for thumbnail in thumbnails.values()])
        # Diagrams on white are all similar at 8 x 8, so the tolerance scales with the contrast.
        first_matches = (
            (np.abs(signatures - signature).max(1) <= _DUPLICATE_TOLERANCE * signature.std()).argmax()
            for signature in signatures
        )
        return {digest: digests[index] for digest, index in zip(digests, first_matches, strict=True)}

    def _create_thumbnail(self, row: Row) -> Thumbnail | None:
        shorter_side = max(1, MAX_SIDE * min(row.width, row.height) // max(row.width, row.height, 1))
        try:
            with self._originals.open_image(asdict(row)) as file:
                image = open_rgb(file, min_side=shorter_side)
            image.thumbnail((MAX_SIDE, MAX_SIDE), Image.Resampling.BILINEAR)
            return Thumbnail(image, encode_inline_image(image))
        except Exception as error:  # A preview is optional, so no decoder or file system error may fail the run.
            logger.info("the report has no thumbnail of %.200s: %s", row.image, error)
            return None


def encode_inline_image(image: Image.Image, image_format: str = "jpeg") -> InlineImage:
    buffer = io.BytesIO()
    # Comments and color profiles are untrusted bytes of unbounded size.
    stripped = image.copy()
    stripped.info = {}
    stripped.save(buffer, image_format, quality=_JPEG_QUALITY)
    return InlineImage(f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}", *image.size)


def _compute_signature(image: Image.Image) -> NDArray[np.int16]:
    return np.asarray(image.resize((8, 8), Image.Resampling.BOX), dtype=np.int16).ravel()
