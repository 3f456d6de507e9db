"""The `Stage` contract, and what the runner derives from its list of stages."""

import logging
import pickle
import re
from dataclasses import dataclass

from gpulinks.executors.base import Stage, Task, TaskResult
from gpulinks.executors.local import LocalExecutor
from gpulinks.pipeline import runner
from tests.support.runs import read_rows, run_pipeline


@dataclass(frozen=True)
class CountStage(Stage):
    name = "count"
    description = "counting"
    is_sharded = True

    directory: object

    def list_tasks(self, checkpoint):
        return [Task(item) for item in checkpoint.get_image_counts().items()]

    def run_task(self, task, context):
        shard_id, image_count = task.payload
        (self.directory / f"{shard_id}.count").write_text(str(image_count))
        return TaskResult(shard_id, image_count)


def test_stage_added_to_list_is_run_and_timed(reference_run, output_directory, tmp_path, monkeypatch):
    create_stages = runner.create_stages
    monkeypatch.setattr(runner, "create_stages", lambda *arguments: [*create_stages(*arguments), CountStage(tmp_path)])
    results = run_pipeline(reference_run.site, output_directory)
    assert list(results.manifest.seconds)[-2:] == ["report", "count"]
    assert [int(path.read_text()) for path in sorted(tmp_path.glob("*.count"))] == [10, 10, 20, 20, 20]


def test_stages_are_picklable_and_tasks_are_idempotent(reference_run, output_directory, monkeypatch):
    run_tasks = LocalExecutor.run_tasks

    def run_pickled_tasks_twice(executor, stage, tasks):
        serialized = pickle.dumps((stage, list(tasks)))
        list(run_tasks(executor, *pickle.loads(serialized)))
        executor.context.cache.clear()
        return map(pickle.loads, map(pickle.dumps, run_tasks(executor, *pickle.loads(serialized))))

    monkeypatch.setattr(LocalExecutor, "run_tasks", run_pickled_tasks_twice)
    run_pipeline(reference_run.site, output_directory)
    assert read_rows(output_directory) == reference_run.rows


def test_stages_are_logged_at_info_and_shards_at_debug(reference_run, output_directory, caplog):
    caplog.set_level(logging.DEBUG, "gpulinks")
    run_pipeline(reference_run.site, output_directory)

    def find_matches(level, pattern):
        messages = (record.getMessage() for record in caplog.records if record.levelno == level)
        return [match[1] for message in messages if (match := re.match(pattern, message))]

    expected = ["start", "plan", "start", "extract", "fit", "extract", "cluster", "tag", "index", "report"]
    assert find_matches(logging.INFO, r"(\w+) started") == find_matches(logging.INFO, r"(\w+) finished") == expected
    for name in ("extract", "tag"):
        assert sorted(find_matches(logging.DEBUG, rf"{name}: shard (\d+) completed")) == list("01234")
    assert max(record.levelno for record in caplog.records) == logging.INFO
