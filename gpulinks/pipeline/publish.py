"""The stages that derive files from the finished tables: the search indexes and the report."""

from dataclasses import dataclass
from typing import ClassVar

from gpulinks.executors.base import CheckpointView, Stage, Task, TaskResult
from gpulinks.executors.context import RunContext
from gpulinks.output_directory import Manifest, OutputLayout
from gpulinks.report import write_report
from gpulinks.results import Results
from gpulinks.results.indexes import write_indexes


@dataclass(frozen=True)
class IndexStage(Stage[Manifest]):
    name: ClassVar[str] = "index"
    description: ClassVar[str] = "indexing"

    layout: OutputLayout

    def list_tasks(self, checkpoint: CheckpointView) -> list[Task[Manifest]]:
        return [Task(checkpoint.build_manifest())]

    def run_task(self, task: Task[Manifest], context: RunContext) -> TaskResult:
        # Other machines may have written files since the directory listing was cached.
        self.layout.output_directory.fs.invalidate_cache()
        results = Results(self.layout.output_directory, task.payload)
        write_indexes(results.layout, results.manifest, results.images, results.pages, context.map_items)
        return TaskResult()


@dataclass(frozen=True)
class ReportStage(Stage[Manifest]):
    name: ClassVar[str] = "report"
    description: ClassVar[str] = "writing the report"

    layout: OutputLayout

    def list_tasks(self, checkpoint: CheckpointView) -> list[Task[Manifest]]:
        return [Task(checkpoint.build_manifest())]

    def run_task(self, task: Task[Manifest], context: RunContext) -> TaskResult:
        write_report(Results(self.layout.output_directory, task.payload))
        return TaskResult()
