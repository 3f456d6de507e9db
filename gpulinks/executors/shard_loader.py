"""Loads the documents of a shard into batches. Imports no torch."""

import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from gpulinks.errors import Reason, Skip
from gpulinks.executors.recovery import Attempt, WorkerFailure, hash_key
from gpulinks.executors.shared_memory import NO_DOCUMENT, DocumentHash
from gpulinks.executors.timing import TimingAccumulator
from gpulinks.io.shards import DependencyFingerprints, Shard, ShardJob, Unit
from gpulinks.model.batches import Batch, estimate_page_bytes, group_pages, prepare_batch
from gpulinks.pages.loading import load_page
from gpulinks.pages.page import LoadedPage
from gpulinks.readers.api import read_shard
from gpulinks.readers.documents import Document
from gpulinks.settings import Settings
from gpulinks.text.analyzer import Analyzer

if TYPE_CHECKING:
    from gpulinks.vision.features import ImageFeatures

logger = logging.getLogger(__name__)

TRANSIENT_SKIP_KEY = "transient"
"""In a shard's dependencies: a lack of memory may have caused a skip, so the next run extracts the shard again."""
# Multiplier of `run.timeout`.
_FETCH_TIMEOUT_MULTIPLIER = 4
# Text analysis gets one more `run.timeout` for each this many bytes of a batch.
_BYTES_PER_TIMEOUT = 250_000


@dataclass(slots=True)
class LoadSummary:
    """Complete once the last batch of the shard has been produced."""

    dependencies: DependencyFingerprints = field(default_factory=dict)
    skips: list[Skip] = field(default_factory=list)
    timings: TimingAccumulator = field(default_factory=TimingAccumulator)
    has_transient_skips: bool = False
    """Whether a later run should load the shard again, because a lack of memory may have caused a skip."""

    def record_exclusion(self, failure: WorkerFailure) -> None:
        if failure.is_transient:
            logger.warning("skipping an item until the next run, as memory may have run out: %s", failure.detail)
            self.dependencies[TRANSIENT_SKIP_KEY] = {}


@dataclass(slots=True)
class CachedShard:
    """A shard that was loaded before the model was available, and is kept in memory until it is extracted."""

    job: ShardJob
    batches: list[Batch]
    features: list["ImageFeatures | None"]
    """One per batch; None for a batch that has no image, or whose features are not yet computed."""
    summary: LoadSummary

    @property
    def image_count(self) -> int:
        return sum(map(len, self.batches))


class ShardLoader:
    def __init__(
        self, shard: Shard, settings: Settings, keep_encoded: bool, defer_jpeg: bool, attempt: Attempt
    ) -> None:
        self.summary, self.defer_jpeg = LoadSummary(), defer_jpeg
        self._shard, self._settings, self._keep_encoded, self._attempt = shard, settings, keep_encoded, attempt
        self._isolate_failures = attempt.history.isolate_failures

    def __iter__(self) -> Iterator[Batch]:
        self._attempt.start_long_operation()
        logger.debug("loading %s", describe_shard(self._shard))
        self._analyzer = Analyzer(self._settings.text)
        for pages in group_pages(self._iter_pages(), self._settings.run.batch_images):
            yield self._prepare_batch(pages, NO_DOCUMENT)

    def _iter_pages(self) -> Iterator[LoadedPage]:
        for unit in self._shard.units if self._isolate_failures else [None]:
            for item in self._iter_documents(unit):
                if isinstance(item, Skip):
                    self.summary.skips.append(item)
                elif (page := self._load_document(item)) is not None:
                    yield page

    def _iter_documents(self, unit: Unit | None) -> Iterator[Document | Skip]:
        """Yield the documents of `unit`, or of the whole shard if `unit` is None."""
        shard = self._shard if unit is None else replace(self._shard, units=[unit])
        items = read_shard(shard, self.summary.dependencies)
        for index in itertools.count():
            document_hash = NO_DOCUMENT if unit is None else hash_key(f"{unit.key} after {index}")
            if unit is not None and (failure := self._find_exclusion(document_hash)):
                detail = f"{failure.detail}; lost from item {index + 1} of this range"
                yield Skip(unit.source, unit.name, None, failure.reason, detail)
                return
            self._attempt.start_operation(document_hash, _FETCH_TIMEOUT_MULTIPLIER)
            with self.summary.timings.measure_time("parsing and decoding"):
                item = next(items, None)
            if item is None:
                return
            yield item

    def _load_document(self, document: Document) -> LoadedPage | None:
        document_hash = hash_key(document.key)
        if failure := self._find_exclusion(document_hash):
            self.summary.skips.append(document.create_skip(failure.reason, failure.detail))
            return None
        on_image = partial(self._attempt.start_operation, document_hash)
        on_image()
        try:
            with self.summary.timings.measure_time("parsing and decoding"):
                page, skips = load_page(
                    document, self._settings, self._keep_encoded, self.defer_jpeg, on_image=on_image
                )
            if self._isolate_failures and page is not None:
                self._prepare_batch([page], document_hash)
        except (OSError, MemoryError):
            # These come from the environment, not from the document, so a later attempt may succeed.
            raise
        except Exception as error:
            page, skips = None, [document.create_skip(Reason.CRASHED, f"{type(error).__name__}: {error}")]
        self.summary.skips += skips
        return page

    def _find_exclusion(self, document_hash: DocumentHash) -> WorkerFailure | None:
        if failure := self._attempt.history.excluded_documents.get(document_hash):
            self.summary.record_exclusion(failure)
        return failure

    def _prepare_batch(self, pages: list[LoadedPage], document_hash: DocumentHash) -> Batch:
        self._attempt.start_operation(document_hash, 1 + sum(map(estimate_page_bytes, pages)) // _BYTES_PER_TIMEOUT)
        with self.summary.timings.measure_time("text analysis"):
            return prepare_batch(pages, self._analyzer, self._settings)


def describe_shard(shard: Shard) -> str:
    return f"the shard that starts at {shard.units[0].name} in {shard.units[0].source}"
