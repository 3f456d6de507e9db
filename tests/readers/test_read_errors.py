"""A transient read error never becomes a permanent skip."""

import errno
import gzip
import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from upath import UPath

from gpulinks.errors import Reason
from tests.support.inputs import make_html, make_jpeg, make_page_response, make_tar, make_warc_response, write_files

URL = "https://a.example/"


def make_parquet():
    stream = io.BytesIO()
    pq.write_table(pa.table({"image": [make_jpeg()], "text": ["Heron"]}), stream)
    return stream.getvalue()


FILES = {
    "a.html": make_html("a.jpg"),
    "a.jpg": make_jpeg(),
    "about": make_html("a.jpg"),
    "b.jpg": make_jpeg(),
    "b.txt": "Heron",
    "a.warc": make_page_response(URL, "x.jpg") + make_warc_response(URL + "x.jpg", make_jpeg()),
    "a.tar": make_tar({"a.jpg": make_jpeg(), "a.txt": "Heron"}),
    "b.tgz": gzip.compress(make_tar({"a.jpg": make_jpeg(), "a.txt": "Heron"})),
    "a.parquet": make_parquet(),
}


@pytest.mark.parametrize("error", [PermissionError("The provided token has expired"), RuntimeError("HTTP 503")])
def test_failure_of_any_remote_request_ends_the_run(tmp_path, monkeypatch, load_inputs, error):
    root, cat_file = write_files(UPath(f"memory://{tmp_path.name}"), FILES), MemoryFileSystem.cat_file
    request_count = 0

    def fail_at_index(self, path, **options):
        nonlocal request_count
        request_count += 1
        if request_count > valid_count:
            raise error
        return cat_file(self, path, **options)

    monkeypatch.setattr(MemoryFileSystem, "cat_file", fail_at_index)
    for valid_count in range(200):  # noqa: B007
        request_count = 0
        try:
            loaded = load_inputs(root)
            break
        except ConnectionError as raised:
            assert str(error) in str(raised)  # noqa: PT017
    assert (len(loaded.images), loaded.skips, valid_count > 10) == (7, [], True)


@pytest.mark.parametrize("name", FILES)
def test_inaccessible_file_is_skipped_and_read_by_the_next_run(site, monkeypatch, load_inputs, name):
    def open_with_error(path, *arguments):
        if path == f"{site}/{name}":
            raise PermissionError(errno.EACCES, "Permission denied")
        return open(path, *arguments)  # noqa: PTH123

    with monkeypatch.context() as patch:
        patch.setattr("gpulinks.io.file_systems.open", open_with_error, raising=False)
        failed = load_inputs(write_files(site, FILES))
        assert {skip.reason for skip in failed.skips} == {Reason.UNREADABLE}
        assert not load_inputs(site, finished=failed.provenances).pages
    loaded = load_inputs(site, finished=failed.provenances)
    kept_count = len(failed.images) if loaded.provenances[0] is failed.provenances[0] else 0
    assert (kept_count + len(loaded.images), loaded.skips) == (7, [])
