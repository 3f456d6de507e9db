"""Log records of worker processes and of retries."""

import logging
import os

import pytest

from tests.support.runs import read_rows, run_pipeline


def list_worker_records(caplog):
    return [record for record in caplog.records if record.process != os.getpid()]


def test_worker_debug_records_reach_main_process(reference_run, output_directory, faults, caplog):
    caplog.set_level(logging.DEBUG, "gpulinks")
    run_pipeline(reference_run.site, output_directory, workers=2)
    records = [record for record in list_worker_records(caplog) if record.name == "gpulinks.executors.shard_loader"]
    assert sorted(record.getMessage() for record in records) == [
        f"loading the shard that starts at {index:03d}.html in {reference_run.site}" for index in (0, 5, 10, 20, 30)
    ]
    assert {record.process for record in records} == {process_id for _, process_id, _ in faults.read_log()}
    assert read_rows(output_directory) == reference_run.rows


def test_worker_warning_keeps_logger_name_and_traceback(reference_run, output_directory, faults, caplog, capfd):
    faults.set_fault("027.html", "log")
    run_pipeline(reference_run.site, output_directory, workers=1)
    (record,) = list_worker_records(caplog)
    assert (record.name, record.levelno) == ("gpulinks.pages", logging.WARNING)
    assert record.getMessage().startswith("027.html: <module 'sys'")
    assert record.getMessage().endswith("ValueError: invalid value")
    assert capfd.readouterr().err == ""


def test_retry_is_logged_at_info(reference_run, output_directory, faults, caplog):
    caplog.set_level(logging.INFO, "gpulinks")
    faults.set_fault("027.html", "kill once")
    run_pipeline(reference_run.site, output_directory, workers=1)
    (record,) = [record for record in caplog.records if record.getMessage().startswith("retrying")]
    assert record.levelno == logging.INFO
    assert "starts at 020.html" in record.getMessage()
    assert "died of signal 9" in record.getMessage()


@pytest.mark.slow
def test_log_records_do_not_reset_timeout(reference_run, output_directory, faults):
    faults.set_fault("027.html", "block and log")
    run_pipeline(reference_run.site, output_directory, ["run.timeout=3"], workers=1)
    skips = [(row["page"] or row["image"], row["reason"]) for row in read_rows(output_directory, "skipped")]
    assert skips == [("027.html", "timeout"), ("027-0.jpg", "unused"), ("027-1.jpg", "unused")]
