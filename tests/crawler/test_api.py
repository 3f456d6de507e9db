"""The command, and a crawl as the input of a run."""

import mimetypes
from pathlib import Path
from urllib.parse import quote, unquote

import pytest

import gpulinks
from gpulinks.cli.main import main

ROOT = Path(__file__).parents[2]


def test_command_prints_summary(site, output, capsys):
    page = site.add_page("/", site.add_image("/a.jpg"), "gone.jpg")
    assert main(["crawl", page, "-o", str(output.path), "--delay", "0"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        f"{output.path} has 1 page and 1 image",
        f"skipped: 1 http-error (see {output.path}/skipped.log)",
    ]


@pytest.mark.parametrize(("flags", "levels"), [([], set()), (["-v"], {"INFO"}), (["-vv"], {"INFO", "DEBUG"})])
def test_verbose_flags_select_log_level(site, output, capsys, flags, levels):
    page = site.add_page("/", "gone.jpg")
    assert main(["crawl", page, "-o", str(output.path), "--delay", "0", *flags]) == 0
    stderr = capsys.readouterr().err
    assert {line.split()[1] for line in stderr.splitlines() if "gpulinks.crawler" in line} == levels
    assert (f"skipped {site.url}/gone.jpg: HTTP 404 (http-error)" in stderr) == bool(flags)


def test_command_fails_if_nothing_is_saved(site, output, capsys):
    assert main(["crawl", site.url, "-o", str(output.path)]) == 1
    assert "HTTP 404" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    "directory", [ROOT / "examples", ROOT.parent / "shared/corpora/blog/pages"], ids=["examples", "blog"]
)
def test_run_on_crawl_matches_run_on_directory(site, output, tmp_path, directory):
    files = [path for path in sorted(directory.rglob("*")) if path.is_file()]
    if not files:
        pytest.skip(f"{directory} does not exist")
    for path in files:
        content_type = mimetypes.guess_type(path)[0] or "application/octet-stream"
        site.routes["/" + quote(path.relative_to(directory).as_posix())] = (
            200,
            {"Content-Type": content_type},
            path.read_bytes(),
        )
    gpulinks.crawl([site.url + path for path in site.routes if path.endswith(".html")], output.path, delay=0)

    def get_links(source, name):
        rows = gpulinks.run(source, tmp_path / name, workers=1).images.rows()
        return {(unquote(row["page"]).removeprefix(f"{site.url}/"), row["sha256"]): row["paragraph"] for row in rows}

    assert get_links(output.path, "crawled") == get_links(directory, "saved") != {}
