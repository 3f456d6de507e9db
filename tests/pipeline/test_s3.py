"""Inputs and outputs on an S3 server that the test starts on loopback."""

import time

import pytest

import gpulinks
from gpulinks.errors import OutputError
from gpulinks.output_directory import Lease, lock_output_directory
from tests.support.runs import run_pipeline, write_page
from tests.support.s3 import serve_local_bucket, upload_files

pytestmark = pytest.mark.slow


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    pytest.importorskip("s3fs")
    pytest.importorskip("moto.server")
    with serve_local_bucket(monkeypatch, tmp_path) as path:
        yield path


def test_s3_run_resumes_and_equals_local_run(bucket, reference_run, faults, tmp_path):
    site, output_directory = bucket / "site", bucket / "out"
    upload_files(reference_run.site, site)
    faults.set_fault("035.html", "unreachable")
    with pytest.raises(ConnectionError):
        run_pipeline(str(site), str(output_directory), workers=1)
    faults.clear_fault("035.html")
    faults.clear_log()
    run_pipeline(str(site), str(output_directory), workers=1)
    assert min(faults.list_loaded_pages()) == "030.html"
    results = gpulinks.load(str(output_directory))
    assert list(results.images.rows()) == [row | {"source": str(site)} for row in reference_run.rows]
    assert results.search("camel")

    (tmp_path / "more").mkdir()
    upload_files(write_page(tmp_path / "more", 40).parent, site)
    assert len(run_pipeline(str(site), str(output_directory))) == 82
    assert len(gpulinks.Model.load(str(output_directory)).annotate(str(site / "040.html"))) == 2


def test_lease_rejects_second_run_until_it_expires(bucket):
    with (
        lock_output_directory(bucket / "out"),
        pytest.raises(OutputError, match="another run"),
        lock_output_directory(bucket / "out"),
    ):
        pass
    lease = bucket / "out" / "work" / "leases" / "elsewhere.json"
    Lease(host="elsewhere", process_id=1, renewed_at=time.time()).write(lease)
    with pytest.raises(OutputError, match="process 1 on elsewhere"), lock_output_directory(bucket / "out"):
        pass
    Lease(host="elsewhere", process_id=1, renewed_at=time.time() - 61).write(lease)
    with lock_output_directory(bucket / "out"):
        assert not lease.exists()
