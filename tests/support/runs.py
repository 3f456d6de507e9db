"""A generated site, and helpers that run the pipeline on it."""

import os
import random
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from PIL import Image

import gpulinks

ROOT = Path(__file__).parents[2]
SETTINGS = ["run.fit_images=20", "run.batch_images=8", "vision.visterms=20"]
_NOUNS = """apple bridge camel desert engine forest garden harbour island jacket kitchen ladder meadow needle ocean
piano quarry river saddle temple umbrella valley wagon yacht zebra anchor barn castle dolphin eagle farmer glacier"""
FILLER = "and we were told that it had been there for as long as any of them could say"


@dataclass
class ReferenceRun:
    site: Path
    output_directory: Path
    rows: list


def use_small_shards(patch=setattr):
    """Use 10 pages per shard, and 5 in the shards that are split for the fit sample."""
    import gpulinks.io.shards
    import gpulinks.planning.planner

    patch(gpulinks.planning.planner, "SHARD_IMAGE_COUNT", 40)
    patch(gpulinks.io.shards, "_SAMPLE_SHARD_IMAGE_COUNT", 20)


def write_image(path, seed, size=(96, 72)):
    blocks = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    Image.fromarray(blocks).resize(size, Image.Resampling.BICUBIC).save(path)


def write_page(directory, page_index, image_count=2, paragraph_count=3):
    """Image k follows paragraph k, and its caption repeats that paragraph's nouns."""
    rng, body = random.Random(page_index), []
    nouns = rng.sample(_NOUNS.split(), 24)
    for k in range(max(image_count, paragraph_count)):
        caption = "the {} and the {} by the {}".format(*nouns[3 * (k % 8) :])
        if k < paragraph_count:
            body.append(f"<p>We saw {caption} on day {page_index}, {FILLER}.</p>")
        if k < image_count:
            write_image(directory / f"{page_index:03d}-{k}.jpg", 1000 * page_index + k)
            body.append(f'<figure><img src="{page_index:03d}-{k}.jpg"><figcaption>{caption}</figcaption></figure>')
    path = directory / f"{page_index:03d}.html"
    path.write_text(f'<html lang="en"><title>Day {page_index}</title><article>{"".join(body)}</article></html>')
    return path


def write_site(directory, page_count=40, **page_options):
    directory.mkdir()
    for page_index in range(page_count):
        write_page(directory, page_index, **page_options)
    return directory


def run_pipeline(inputs, output_directory, set=(), **arguments):
    defaults = {"workers": 0, "progress": False, "set": [*SETTINGS, *set]}
    return gpulinks.run(inputs, output_directory, **defaults | arguments)


def read_rows(output_directory, table="images"):
    parts = sorted((output_directory / table).glob("*.parquet"))
    return [row for part in parts for row in pq.read_table(part).to_pylist()]


def get_links(rows):
    return {(row["page"], row["image"]): row["paragraph"] for row in rows}


def get_file_fingerprints(directory):
    return {path: (path.stat().st_mtime_ns, path.stat().st_ino) for path in directory.rglob("*") if path.is_file()}


def build_command(*arguments):
    """Return the command line of `gpulinks run` with small shards and `SETTINGS`."""
    program = (
        "import sys; from gpulinks.cli.main import main; from tests.support.runs import use_small_shards; "
        "use_small_shards(); sys.exit(main(sys.argv[1:]))"
    )
    options = [word for setting in SETTINGS for word in ("--set", setting)]
    return [sys.executable, "-c", program, "run", *options, *map(str, arguments)]


def build_environment():
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}


def start_command(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(build_command(*arguments), env=build_environment(), start_new_session=True, **pipes)


def wait_until(condition, process=None):
    for _ in range(12_000):
        if condition():
            return
        assert process is None or process.poll() is None, process.communicate()
        time.sleep(0.025)
    raise AssertionError("the condition was still false after 300 s")
