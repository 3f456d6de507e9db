import uuid

import pytest
from upath import UPath

from gpulinks.errors import InputError
from gpulinks.storage import list_directory, open_atomic_writer, read_table, resolve_path, write_bytes


@pytest.fixture(params=["disk", "file URL", "memory"])
def directory(request, tmp_path):
    locations = {"disk": tmp_path, "file URL": tmp_path.as_uri(), "memory": f"memory://{uuid.uuid4().hex}"}
    return UPath(locations[request.param]) / "run [1]"


def test_failed_write_keeps_old_content_and_leaves_no_partial_file(directory):
    def write_and_interrupt():
        with open_atomic_writer(directory / "file") as stream:
            stream.write(b"new")
            raise KeyboardInterrupt

    write_bytes(directory / "file", b"old")
    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    assert list_directory(directory) == ["file"]
    assert (directory / "file").read_bytes() == b"old"


def test_damaged_table_error_names_file(directory):
    write_bytes(directory / "cut.parquet", b"PAR1")
    with pytest.raises(InputError, match=r"cut\.parquet is damaged"):
        read_table(directory / "cut.parquet")


def test_equivalent_paths_resolve_identically(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "site").mkdir()
    (tmp_path / "link").symlink_to("site")
    equivalent_paths = ["site", "./site/", "link", tmp_path / "site" / ".." / "site", (tmp_path / "site").as_uri()]
    assert {str(resolve_path(path)) for path in equivalent_paths} == {str(tmp_path.resolve() / "site")}


def test_unknown_protocol_error_names_location():
    with pytest.raises(InputError, match="nosuch://x"):
        resolve_path("nosuch://x")
