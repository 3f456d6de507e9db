"""Runs from S3 to S3 on a local Ray cluster, and copies the rows to a directory. Run only under `loopback-only`."""

import logging
import sys
from pathlib import Path

import pytest

from tests.support.runs import run_pipeline, use_small_shards
from tests.support.s3 import serve_local_bucket, upload_files

if __name__ == "__main__":
    site, copy = map(Path, sys.argv[1:])
    use_small_shards()
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    logging.getLogger("gpulinks").setLevel(logging.DEBUG)
    with serve_local_bucket(pytest.MonkeyPatch(), copy) as bucket:
        upload_files(site, bucket / "site")
        run_pipeline(str(bucket / "site"), str(bucket / "out"), ray=True)
        (copy / "images").mkdir(parents=True)
        upload_files(bucket / "out" / "images", copy / "images")
