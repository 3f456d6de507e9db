"""Resuming a crawl after failures, signals and lost files."""

import errno
import os
import signal
import subprocess
import sys
import threading

import pytest

from gpulinks.crawler.archive import ArchiveWriter
from gpulinks.errors import OutputError


def test_resume_retries_only_failed_urls(site, output):
    site.routes["/b.jpg"] = 503, {}, b""
    page = site.add_page("/", site.add_image("/a.jpg"), "b.jpg", site.add_image("/c.jpg", {"X-Robots-Tag": "noai"}))
    output.crawl(page)
    first_archive = (output.path / "crawl-00000.warc.gz").read_bytes()
    site.pop_request_counts(), site.add_image("/b.jpg")

    output.crawl(page)
    assert site.pop_request_counts() == {"/robots.txt": 1, "/.well-known/tdmrep.json": 1, "/b.jpg": 1}
    assert (output.list_saved_paths(), output.get_skip_reasons()) == (
        ["/", "/a.jpg", "/b.jpg"],
        {"/c.jpg": "opted-out"},
    )
    assert (output.path / "crawl-00000.warc.gz").read_bytes() == first_archive

    assert output.crawl().images == 2
    assert site.pop_request_counts() == {}


def test_larger_max_bytes_retries_too_large_urls(site, output):
    page = site.add_page("/", site.add_image("/a.jpg"))
    assert (output.crawl(page, max_bytes=1000).images, output.crawl(page).images) == (0, 1)


@pytest.mark.parametrize("size_change", [-100, 100, None], ids=["truncated", "partial record", "deleted"])
def test_archive_inconsistent_with_database_is_repaired(site, output, size_change):
    page = site.add_page("/", site.add_image("/a.jpg"), site.add_image("/b.jpg"))
    output.crawl(page)
    path = output.path / "crawl-00000.warc.gz"
    os.truncate(path, path.stat().st_size + size_change) if size_change else path.unlink()
    site.pop_request_counts()
    output.crawl(page)
    assert output.list_saved_paths() == ["/", "/a.jpg", "/b.jpg"]
    assert site.pop_request_counts().total() == {-100: 3, 100: 0, None: 5}[size_change]


@pytest.mark.slow
@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_crawl_locks_directory_and_resumes_after_signal(site, output, signal_number, status):
    request_received = threading.Event()
    page = site.add_page("/", *(site.add_image(f"/{index}.jpg") for index in range(6)))
    original_route = site.routes["/3.jpg"]
    site.routes["/3.jpg"] = lambda _: request_received.set() or (site.closing.wait() and None)
    command = ["-m", "gpulinks", "crawl", page, "-o", output.path, "--delay", "0", "--concurrency", "1"]
    with subprocess.Popen([sys.executable, *command], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert request_received.wait(60)
            with pytest.raises(OutputError, match="another crawl"):
                output.crawl(page)
            process.send_signal(signal_number)
            assert process.wait(20) == status
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()
    site.routes["/3.jpg"] = original_route
    site.pop_request_counts()
    output.crawl(page)
    assert output.list_saved_paths() == ["/", *(f"/{index}.jpg" for index in range(6))]
    assert set(site.pop_request_counts()) == {"/robots.txt", "/.well-known/tdmrep.json", "/3.jpg", "/4.jpg", "/5.jpg"}


@pytest.mark.parametrize("write_count", [0, 2])
def test_resume_after_disk_full_saves_every_url(site, output, monkeypatch, write_count):
    page = site.add_page("/", *(site.add_image(f"/{index}.jpg") for index in range(6)))
    append_record, remaining_writes = ArchiveWriter.append_record, iter(range(write_count))

    def append_until_full(writer, record):
        if next(remaining_writes, None) is not None:
            return append_record(writer, record)
        append_record(writer, record[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(ArchiveWriter, "append_record", append_until_full)
        with pytest.raises(OutputError, match="No space left"):
            output.crawl(page)
    output.crawl(page)
    assert output.list_saved_paths() == ["/", *(f"/{index}.jpg" for index in range(6))]


def test_unrelated_files_are_not_overwritten(site, output):
    output.path.mkdir()
    unrelated_file = output.path / "crawl-00001.warc.gz"
    unrelated_file.write_text("theirs")
    with pytest.raises(OutputError, match="not empty"):
        output.crawl(site.add_page("/"))
    unrelated_file.unlink()
    output.crawl(site.add_page("/"))
    unrelated_file.write_text("theirs")
    assert output.crawl(site.add_page("/more")).pages == 2
    assert unrelated_file.read_text() == "theirs"
