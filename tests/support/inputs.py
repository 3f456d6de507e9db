"""Builders for small inputs in every format, and a loader that reads them as a run does."""

import gzip
import hashlib
import io
import json
import tarfile
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from gpulinks.errors import Reason, Skip
from gpulinks.io.image_decode import IMAGE_SIZE, EncodedImage
from gpulinks.io.shards import ShardProvenance
from gpulinks.pages.loading import load_page
from gpulinks.planning.planner import create_plan
from gpulinks.readers.api import read_shard, reread_image
from gpulinks.settings import Settings

HERON = "The grey heron stands in the shallow water of the pond for hours and waits until a careless fish swims by."
TRAM = "The old tram climbs the steep street every ten minutes and rings its bell at each of the narrow corners."


def make_image(width=120, height=80):
    """A smooth gradient that is darker than padding and has no rotational or mirror symmetry."""
    y, x = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    return Image.fromarray((np.dstack([x, y, x * y]) * 200).astype(np.uint8))


def encode_image(image, image_format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def make_jpeg(width=120, height=80):
    return encode_image(make_image(width, height))


def make_html(*images, head=""):
    tags = "".join(image if image.startswith("<") else f'<img src="{image}">' for image in images)
    return f"<!DOCTYPE html><html><head>{head}</head><body><p>{HERON}</p>{tags}</body></html>".encode()


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def make_json_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def make_tar(files):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return stream.getvalue()


def compute_payload_digest(body):
    return "sha1:" + hashlib.sha1(body).hexdigest()


def make_warc_response(
    url, body=b"", content_type="image/jpeg", status=200, http_headers=(), record_type="response", warc_headers=None
):
    block = (
        "\r\n".join([f"HTTP/1.1 {status} Status", f"Content-Type: {content_type}", *http_headers, "", ""]).encode()
        + body
    )
    headers = {
        "WARC-Type": record_type,
        "WARC-Target-URI": url,
        "WARC-Payload-Digest": compute_payload_digest(body),
        "Content-Type": "application/http; msgtype=response",
        "Content-Length": len(block),
    } | (warc_headers or {})
    lines = ["WARC/1.0", *(f"{name}: {value}" for name, value in headers.items() if value is not None), "", ""]
    return "\r\n".join(lines).encode() + block + b"\r\n\r\n"


def make_page_response(url, *images):
    return make_warc_response(url, make_html(*images), "text/html")


def make_warc_gz(*records):
    return b"".join(gzip.compress(record, mtime=0) for record in records)


@dataclass
class LoadedInputs:
    pages: list
    skips: list
    provenances: list
    unused: list = field(default_factory=list)
    """The skips with the reason `unused`, which `skips` omits."""

    @property
    def unused_details(self):
        return {skip.image or skip.page: skip.detail for skip in self.unused}

    @property
    def images(self):
        return [image for page in self.pages for image in page.images]

    @property
    def sizes(self):
        sizes = {image.name: (image.width, image.height) for image in self.images}
        assert len(sizes) == len(self.images)
        return sizes

    @property
    def captions(self):
        return {image.name: image.markup.caption for image in self.images}

    @property
    def reasons(self):
        return {skip.image or skip.page: skip.reason for skip in self.skips}


def load_inputs(cache_directory, *inputs, finished=(), **options):
    """Load `inputs`, and assert that shards round-trip through JSON and that every image can be reread."""
    plan = create_plan(inputs, cache_directory, finished=finished, **options)
    loaded = LoadedInputs([], list(plan.skips), [finished[index] for index in plan.kept_indexes])
    for shard in plan.shards:
        provenance = ShardProvenance.from_json(ShardProvenance(shard, {}).to_json())
        assert provenance.shard == shard
        for document in read_shard(provenance.shard, provenance.dependencies):
            page, skips = (None, [document]) if isinstance(document, Skip) else load_page(document, Settings())
            loaded.pages += [page] if page else []
            loaded.skips += skips
        loaded.provenances.append(ShardProvenance.from_json(provenance.to_json()))
        plan.unused_files.add_dependencies(provenance.dependencies)
    skips, loaded.skips = loaded.skips + plan.unused_files.list_skips(), []
    for skip in skips:
        (loaded.unused if skip.reason is Reason.UNUSED else loaded.skips).append(skip)
    for page in loaded.pages:
        for image in page.images:
            assert np.array_equal(
                EncodedImage(
                    *reread_image(page.source, image.locator, cache_directory and str(cache_directory))
                ).decode_pixels(IMAGE_SIZE),
                image.pixels,
            )
    return loaded
