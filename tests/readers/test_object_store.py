"""Every input format on an S3 server that the test starts on loopback."""

import gzip

import pytest

from gpulinks.errors import Reason
from tests.pipeline.test_s3 import bucket  # noqa: F401
from tests.support.inputs import (
    load_inputs,
    make_html,
    make_jpeg,
    make_json_lines,
    make_page_response,
    make_tar,
    make_warc_response,
)

URL = "https://a.example/"


@pytest.mark.slow
def test_every_input_format_is_read_from_s3(bucket):  # noqa: F811
    files = {
        "a/page.html": make_html("../img/x%20y.jpg", "no/gone.jpg"),
        "img/x y.jpg": make_jpeg(),
        "pair.jpg": make_jpeg(),
        "pair.txt": b"",
        "whole.warc.gz": gzip.compress(
            make_page_response(URL, "x.jpg") + make_warc_response(URL + "x.jpg", make_jpeg())
        ),
        "a.tar": make_tar({"a.jpg": make_jpeg(), "a.txt": "Heron"}),
        "a.jsonl": make_json_lines({"image": "listed.jpg", "text": "Tram"}).encode(),
        "img/listed.jpg": make_jpeg(),
    }
    for name, content in files.items():
        (bucket / "in" / name).write_bytes(content)
    loaded = load_inputs(bucket / "work", bucket / "in")
    assert set(loaded.sizes) == {"img/x y.jpg", "pair.jpg", URL + "x.jpg", "a.tar/a.jpg", "img/listed.jpg"}
    assert loaded.reasons == {"a/no/gone.jpg": Reason.MISSING}
    assert not load_inputs(bucket / "work", bucket / "in", finished=loaded.provenances).pages
