import json

import pytest

from gpulinks.cli.main import main
from tests.support.results import create_finished_run


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("search")
    create_finished_run(directory)
    return directory


@pytest.fixture
def run_search(directory, capsys):
    def run_search(*arguments):
        return main(["search", str(directory / "out"), *map(str, arguments)]), *capsys.readouterr()

    return run_search


def test_query_words_may_follow_options(run_search):
    status, stdout, _ = run_search("--top", 1, "traffic", "light")
    assert status == 0
    assert [line.split()[1] for line in stdout.splitlines()[:2]] == ["traffic-light.jpg", "street-0.html"]


def test_json_output_has_one_line_per_hit(run_search):
    hits = list(map(json.loads, run_search("kitchen", "--json", "--top", 3)[1].splitlines()))
    assert len(hits) == 3
    assert all("kitchen" in hit["paragraph"] and hit["score"] > 0 for hit in hits)


def test_image_query_prints_paragraphs(run_search, directory):
    status, stdout, _ = run_search("--image", directory / "site" / "oven.jpg", "--top", 1, "--device", "cpu")
    assert status == 0
    assert "kitchen-0.html, paragraph 1" in stdout
    assert "two ovens" in stdout


@pytest.mark.parametrize("options", [(), ("--json",)])
@pytest.mark.parametrize("by_image", [False, True])
def test_page_text_is_escaped(run_search, directory, options, by_image):
    stdout = run_search("walrus", *options, *(("--image", directory / "site" / "oven.jpg") if by_image else ()))[1]
    assert "window.ran" in stdout
    assert stdout.replace("\n", "").isprintable()


def test_no_hits_exits_zero_with_empty_stdout(run_search):
    assert run_search("zzyzx", "--json") == (0, "", "Nothing found.\n")


@pytest.mark.parametrize(("arguments", "message"), [((), "give some words"), (("--image", "none.jpg"), "none.jpg")])
def test_invalid_query_prints_one_error_line(run_search, arguments, message):
    status, stdout, stderr = run_search(*arguments)
    assert (status, stdout, len(stderr.splitlines())) == (1, "", 1)
    assert message in stderr
