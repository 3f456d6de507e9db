"""The docs' examples run, their links resolve, and their tables match the results file."""

import json
import re
import shlex
import shutil
import sys
import zipfile
from contextlib import closing

import nbformat
import pytest
from nbclient import NotebookClient

import gpulinks
from benchmarks import publish
from benchmarks.records import RESULTS_PATH
from gpulinks.cli.main import build_parser, main
from gpulinks.linking.labels import read_labels
from tests.support import inputs
from tests.support.library import ROOT, run_python
from tests.support.web import MockSite

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Each group is one script. The last one crawls a loopback server.
SCRIPTS = [
    ("docs/library.md", "docs/export.md", "docs/architecture.md"),
    ("README.md", "docs/outputs.md", "docs/search.md", "docs/pages.md", "docs/kernels.md"),
    ("docs/crawl.md",),
]
GUIDE = "docs/curation.md"
"""Its Python code reads the output of its commands."""
# These need a cluster or an object store. Other tests cover those; here the commands are only parsed.
NEEDS_EXTERNAL_SERVICE = re.compile(r"s3://|--ray|/data/")


def read_code_blocks(language, *names):
    text = "".join((ROOT / name).read_text("utf-8") for name in names)
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


def read_commands(page):
    """Return the arguments of each gpulinks command in `page`, up to a pipe."""
    lines = "".join(read_code_blocks("sh", page)).replace("\\\n", " ").splitlines()
    matches = (re.match(r"\s*(?:\w+=\S+ )*gpulinks ([^|]*)", line) for line in lines)
    return [match[1] for match in matches if match]


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    return tmp_path


@pytest.fixture
def example_site(checkout):
    """A loopback server, and the input files that the examples refer to."""
    with closing(MockSite()) as site:
        image = site.add_image("/guide/a.jpg")
        page = site.add_page("/guide/", image)
        archive = inputs.make_warc_gz(inputs.make_page_response(page, image))
        files = {"urls.txt": page, "segment.warc.gz": archive, "CC-MAIN.warc.gz": archive}
        inputs.write_files(checkout, files | {"mine.toml": read_code_blocks("toml", "docs/settings.md")[0]})
        document = {"text_list": [inputs.HERON], "image_info": [{"image_name": "clock.jpg", "raw_url": image}]}
        with zipfile.ZipFile(checkout / "docs_shard_0.jsonl.zip", "w") as shard:
            shard.writestr("docs_shard_0.jsonl", inputs.make_json_lines(document))
        for name in ("site", "more-pages"):
            (checkout / name).symlink_to("examples/site")
        yield site


def test_every_page_with_python_is_in_a_script():
    assert {page for page in PAGES if read_code_blocks("python", page)} == {
        ROOT / name for names in [*SCRIPTS, [GUIDE]] for name in names
    }


@pytest.mark.slow
@pytest.mark.parametrize("names", SCRIPTS, ids=lambda names: names[0])
def test_python_examples_run(names, checkout, example_site):
    run_python("-c", "".join(["import gpulinks\n", *read_code_blocks("python", *names)]))
    assert gpulinks.load("out").search("lighthouse" if names == SCRIPTS[-1] else "cat")


@pytest.mark.slow
def test_library_examples_run_in_notebook(checkout, monkeypatch):
    """In a notebook, `__main__` has no file, an event loop is running, and the standard streams are replaced."""
    kernel = {"argv": [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"], "language": "python"}
    inputs.write_files(checkout, {"jupyter/kernels/docs/kernel.json": json.dumps(kernel | {"display_name": "docs"})})
    monkeypatch.setenv("JUPYTER_PATH", str(checkout / "jupyter"))
    monkeypatch.setenv("IPYTHONDIR", str(checkout / "ipython"))
    cells = [*read_code_blocks("python", "docs/library.md", "docs/search.md"), "results"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, kernel_name="docs", timeout=600).execute()
    assert "tabby-cat.jpg" in "".join(output.get("text", "") for output in notebook.cells[0].outputs)
    assert "5 pages" in notebook.cells[-1].outputs[0].data["text/plain"]


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(read_commands, PAGES)), ids=lambda page: page.name)
def test_shell_examples_run_in_order(page, checkout, example_site, capfd):
    lines = read_commands(page)
    if lines[0].startswith(("search", "export")):
        lines.insert(0, "run site -o out")
    if "images/" in "".join(lines):
        shutil.copytree("examples/site/images", "images")
    for line in lines:
        arguments = shlex.split(line.replace("https://example.org", example_site.url), comments=True)
        if NEEDS_EXTERNAL_SERVICE.search(line):
            build_parser().parse_args(arguments)
            continue
        if arguments[0] == "run":
            shutil.rmtree("out", ignore_errors=True)
        capfd.readouterr()
        assert main(arguments + ["--allow-host", "127.0.0.1"] * (arguments[0] == "crawl")) == 0, line
        assert capfd.readouterr().out, line
    if page == ROOT / GUIDE:
        run_python("-c", "".join([*read_code_blocks("python", GUIDE), "assert optimizer.state"]))


def test_csv_examples_are_readable(checkout):
    (labels,), (pairs,) = read_code_blocks("csv", "docs/command.md"), read_code_blocks("csv", "docs/inputs.md")
    inputs.write_files(
        checkout, {"labels.csv": labels, "list/list.csv": pairs, "list/photos/heron.jpg": inputs.make_jpeg()}
    )
    assert list(read_labels("labels.csv").pages) == ["birds/heron.html"]
    assert inputs.load_inputs("work", "list").captions == {"photos/heron.jpg": "A grey heron, waiting for fish"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target_path = page.parent / target if target else page
        assert target_path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target_path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_benchmark_tables_match_results_file():
    page = publish.PAGE_PATH.read_text()
    assert publish.fill_tables(page, json.loads(RESULTS_PATH.read_text())) == page
