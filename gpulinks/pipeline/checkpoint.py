"""The persistent state of a run: its plan and its completed shards."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from pydantic import BaseModel, ConfigDict, Field
from upath import UPath

from gpulinks.errors import GpulinksError, OutputError
from gpulinks.executors.shard_loader import TRANSIENT_SKIP_KEY
from gpulinks.io.files import get_absolute_path
from gpulinks.io.shards import DependencyFingerprints, Shard, ShardJob, ShardProvenance
from gpulinks.model.batches import build_skip_table
from gpulinks.model.serialization import SerializedModel, read_intact_model, write_model
from gpulinks.output_directory import (
    MARKER_NAME,
    MODEL_MANIFEST_NAME,
    Counts,
    Manifest,
    OutputLayout,
    VersionedModel,
    get_part_name,
    lock_output_directory,
    reserve_output_directory,
)
from gpulinks.output_files import (
    SHARD_FILE_PATTERN,
    Verification,
    commit_run,
    list_run_files,
    publish_run,
    remove_damaged_scans,
    verify_run_files,
)
from gpulinks.pipeline.identity import RunIdentity
from gpulinks.pipeline.metrics import count_skips, sum_counts
from gpulinks.planning.planner import Plan
from gpulinks.results import Results
from gpulinks.results.indexes import CATALOG_PATH
from gpulinks.schemas import FORMAT_VERSION
from gpulinks.staging import discard_staged_files
from gpulinks.storage import (
    copy_file,
    is_local,
    list_directory,
    map_io_calls,
    read_table,
    remove_file,
    remove_tree,
    write_bytes,
    write_table,
)

logger = logging.getLogger(__name__)

# Prefixes of paths relative to the output directory.
_TAG_PATHS = ("images/", "work/tagged/", "work/clustering/")
_TERMS_PATH = "index/terms/"


class ShardCounts(BaseModel):
    model_config = ConfigDict(populate_by_name=True)

    counts: Counts
    page_row_count: int = Field(alias="page_rows")


class CompletionRecord(VersionedModel):
    """Written after all other files of a shard."""

    shard_counts: ShardCounts = Field(alias="tally")
    dependencies: DependencyFingerprints = Field(alias="consulted")
    has_transient_skips: bool = Field(default=False, alias="transient")
    """If True, the next run extracts the shard again."""


class Checkpoint:
    """The plan and the completed shards of an output directory, reconciled with the current input.

    Finished results are never modified: `layout` is then the staging directory, which `commit_run` publishes.
    """

    def __init__(self, layout: OutputLayout, identity: RunIdentity, overwrite: bool) -> None:
        """Read and verify the stored files. Only the scan cache is modified before `apply_plan`."""
        is_finished, self._identity = layout.manifest.exists(), identity
        self.layout = OutputLayout(layout.staging_directory) if is_finished else layout
        """Where this run writes."""
        self._source = self.layout if is_finished and not overwrite and self._is_staging_resumable() else layout
        """Where the work of earlier attempts is read from."""
        self.jobs: list[ShardJob] = []
        """In processing order."""
        self.completed_shards: dict[int, ShardCounts] = {}
        """By shard ID."""
        self._outdated_ids: set[int] = set()
        """The completed shards that an earlier format version wrote."""
        self._input_skip_counts = Counts()
        self._unfinished_plan: tuple[Plan, list[ShardJob]] | None = None
        """The plan and the jobs that were pending in it, until its `unused` rows are written."""
        self._files = Verification() if overwrite else verify_run_files(self._source)
        self._restored_model: SerializedModel | None = None
        """The published model, if it has to replace a damaged fitted model."""
        self.is_resumed = not overwrite and self._load_state()
        if self._files.damaged:
            names = sorted(self._files.damaged)
            logger.warning("repairing %d missing or damaged files in %s, such as %s", len(names), layout.root, names[0])
        remove_damaged_scans(layout)

    @property
    def pending_jobs(self) -> list[ShardJob]:
        return [job for job in self.jobs if job.shard_id not in self.completed_shards]

    def compute_counts(self) -> Counts:
        return sum_counts([self._input_skip_counts, *(shard.counts for shard in self.completed_shards.values())])

    def write_unused_rows(self) -> None:
        """Write the `unused` rows, which are known only once no shard is pending. Later calls do nothing."""
        if not self._unfinished_plan or self.pending_jobs:
            return
        (plan, jobs), self._unfinished_plan = self._unfinished_plan, None
        for job in jobs:
            record = CompletionRecord.read(self.layout.get_completion_record_path(job.shard_id))
            plan.unused_files.add_dependencies(record.dependencies)
        if unused := plan.unused_files.list_skips():
            self._input_skip_counts = count_skips(plan.skips + unused)
            write_table(self.layout.input_skips, build_skip_table(plan.skips + unused))

    def load_provenances(self) -> Iterator[ShardProvenance]:
        """Yield one provenance per job, and fill `completed_shards`.

        Incomplete shards are included, so that a resumed run keeps their boundaries and therefore its row order.
        """
        damaged_ids = {_get_shard_id(name) for name in self._files.damaged if not name.startswith(_TERMS_PATH)}
        for job in self.jobs:
            dependencies: DependencyFingerprints = {}
            if self._is_intact(record_path := self._source.get_completion_record_path(job.shard_id)):
                record = CompletionRecord.read(record_path)
                dependencies = record.dependencies
                if dependencies.pop(TRANSIENT_SKIP_KEY, None) is not None:
                    damaged_ids.add(job.shard_id)
                if record.format_version < FORMAT_VERSION:
                    self._outdated_ids.add(job.shard_id)
                is_valid = job.shard_id not in damaged_ids and not record.has_transient_skips
                if is_valid and self._has_shard_files(job.shard_id, record.shard_counts.counts):
                    self.completed_shards[job.shard_id] = record.shard_counts
            yield ShardProvenance(job.shard, dependencies)

    def apply_plan(self, plan: Plan, create_jobs: Callable[[Sequence[Shard], int], list[ShardJob]]) -> bool:
        """Store `plan`, which was made from `load_provenances`. Return whether the results are already up to date."""
        layout = self.layout
        has_same_shards = self.is_resumed and not plan.shards and len(plan.kept_indexes) == len(self.jobs)
        skips = plan.skips + (plan.unused_files.list_skips() if has_same_shards and not self.pending_jobs else [])
        skip_table, self._input_skip_counts = build_skip_table(skips), count_skips(skips)
        if has_same_shards and self._is_complete() and read_table(self._source.input_skips).equals(skip_table):
            return True
        keep_tags = has_same_shards and not self.pending_jobs and self._has_clustering()
        outdated_parts = [self._source.images / get_part_name(shard_id) for shard_id in self._outdated_ids]
        if outdated_parts and not (keep_tags and all(map(self._is_intact, outdated_parts))):
            # These shards lack the previews and positions that clustering and tagging read, so extract them again.
            self.completed_shards = {
                key: counts for key, counts in self.completed_shards.items() if key not in self._outdated_ids
            }
            keep_tags = False
        if not has_same_shards:
            first_id = max((job.shard_id for job in self.jobs), default=-1) + 1
            self.jobs = [self.jobs[index] for index in sorted(plan.kept_indexes)] + create_jobs(plan.shards, first_id)
            completed = self.completed_shards
            self.completed_shards = {
                job.shard_id: completed[job.shard_id] for job in self.jobs if job.shard_id in completed
            }
        self._keep_files({name for name in self._files.intact if self._is_reusable(name, keep_tags)})
        if self._restored_model is not None:
            write_model(layout.fitted_model, self._restored_model)
        write_bytes(layout.plan, "".join(f"{job.to_line()}\n" for job in self.jobs).encode())
        write_table(layout.input_skips, skip_table)
        self._unfinished_plan = plan, self.pending_jobs
        # Written last, because a staging directory is resumed only if it has this file.
        self._identity.write(layout.state)
        return False

    def commit_run(self, manifest: Manifest) -> Results:
        """Finish the run, replacing any earlier results."""
        commit_run(self.layout, manifest)
        return Results(self.layout.root, manifest)

    def discard_model(self) -> None:
        """Remove the fitted model and the index, so that the next run does not resume."""
        remove_file(self.layout.fitted_model / MODEL_MANIFEST_NAME)
        for directory in (self.layout.fitted_model, self.layout.index):
            remove_tree(directory)

    def _is_staging_resumable(self) -> bool:
        with suppress(GpulinksError):
            self._identity.check_resumable(RunIdentity.read(self.layout.state), self.layout.root)
            return read_intact_model(self.layout.fitted_model) is not None
        return False

    def _load_state(self) -> bool:
        """Load the stored jobs. Return False if there is no state or no fitted model, and so no work to resume."""
        source, is_finished = self._source, self._source != self.layout
        if is_finished and not any(name.startswith("work/") for name in self._files.intact):
            raise OutputError(
                f"{source.root} holds finished results, but not the work/ directory that is needed to "
                "update them. Choose another directory, or discard them with --overwrite"
            )
        if not self._is_intact(source.state):
            if is_finished:
                manifest = Manifest.read(source.manifest)
                stored = self._identity.model_copy(update={"settings": manifest.settings, "inputs": manifest.inputs})
                self._identity.check_resumable(stored, source.root)
            return False
        has_fitted_model = read_intact_model(source.fitted_model) is not None
        if has_fitted_model or is_finished:
            self._identity.check_resumable(RunIdentity.read(source.state), source.root)
        if is_finished and not has_fitted_model:
            self._restored_model = read_intact_model(source.model)
        if not has_fitted_model and self._restored_model is None:
            return False
        # Without a valid plan, all shards are extracted again.
        if self._is_intact(source.plan):
            with suppress(TypeError, ValueError):
                self.jobs = [ShardJob.from_line(line) for line in source.plan.read_text().splitlines()]
        for job in self.jobs:
            # The output directory may have been moved since the plan was written.
            job.shard.cache_directory = get_absolute_path(source.scan_cache)
        return True

    def _is_intact(self, path: UPath) -> bool:
        return self._source.get_name(path) in self._files.intact

    def _has_shard_files(self, shard_id: int, counts: Counts) -> bool:
        source, part_name = self._source, get_part_name(shard_id)
        paths = [source.pages / part_name]
        paths += [source.skipped / part_name] if counts.skipped else []
        paths += [source.get_linked_path(shard_id), source.get_tag_inputs_path(shard_id)] if counts.images else []
        return all(map(self._is_intact, paths))

    def _has_clustering(self) -> bool:
        prefix = self._source.get_name(self._source.clustering)
        is_damaged = any(name.startswith(prefix) for name in self._files.damaged)
        return self._is_intact(self._source.clustering_marker) and not is_damaged

    def _is_complete(self) -> bool:
        """Whether the run finished, and none of its files has been deleted or damaged since."""
        source = self._source
        paths = [source.manifest, source.report, source.input_skips, source.output_directory / CATALOG_PATH]
        paths += [source.images / get_part_name(shard_id) for shard_id in self.completed_shards]
        if self._files.damaged or self.pending_jobs or self._restored_model or not all(map(self._is_intact, paths)):
            return False
        has_checksums = self._is_intact(source.checksums) or Manifest.read(source.manifest).format_version == 1
        return has_checksums and read_intact_model(source.model) is not None

    def _is_reusable(self, name: str, keep_tags: bool) -> bool:
        if name.startswith(_TAG_PATHS):
            return keep_tags
        if name.startswith("work/fitted/"):
            return self.is_resumed and self._restored_model is None
        return _get_shard_id(name) in self.completed_shards

    def _keep_files(self, names: set[str]) -> None:
        """Make `names`, from the source, the only files of a run in `layout`. Every intermediate state is resumable."""
        source, layout = self._source, self.layout
        if source != layout or layout.output_directory == layout.root:
            discard_staged_files(layout.root, layout.get_name(layout.state))
        if source != layout:
            map_io_calls(lambda name: copy_file(source.output_directory / name, layout.output_directory / name), names)
            return
        names |= {layout.get_name(path) for path in (layout.plan, layout.state) if self.is_resumed}
        stale_names = list_run_files(layout.output_directory).keys() - names
        # Markers are removed before the files that they cover.
        markers = map(layout.get_name, (layout.state, layout.checksums, layout.clustering_marker))
        for name in (marker for marker in markers if marker in stale_names):
            remove_file(layout.output_directory / name)
        map_io_calls(lambda name: remove_file(layout.output_directory / name), stale_names)


@contextmanager
def open_output_directory(output_directory: UPath) -> Iterator[OutputLayout]:
    """Reserve and lock `output_directory`. A failure before the plan is stored restores a new or empty directory."""
    existed, was_reserved = output_directory.exists(), MARKER_NAME in list_directory(output_directory)
    reserve_output_directory(output_directory, "run")
    layout = OutputLayout(output_directory)
    with lock_output_directory(output_directory):
        try:
            publish_run(output_directory)
            yield layout
        except BaseException:
            if not was_reserved and not layout.plan.exists():
                with suppress(OSError):
                    remove_tree(layout.work_directory)
                    remove_file(output_directory / MARKER_NAME)
                    if is_local(output_directory) and not existed:
                        output_directory.rmdir()
            raise


def list_shard_ids(directory: UPath) -> set[int]:
    return {int(match[1]) for name in list_directory(directory) if (match := SHARD_FILE_PATTERN.fullmatch(name))}


def _get_shard_id(name: str) -> int | None:
    """Return the ID of the shard whose extraction wrote the file `name`, or None for any other file."""
    is_extracted = name.startswith(("pages/", "skipped/", "work/", _TERMS_PATH)) and not name.startswith(_TAG_PATHS)
    match = SHARD_FILE_PATTERN.fullmatch(name.rpartition("/")[2])
    return int(match[1]) if match and is_extracted else None
