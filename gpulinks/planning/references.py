"""Estimate which image files the pages of an input reference, with regular expressions instead of an HTML parser."""

import html
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from urllib.parse import unquote, urljoin

from w3lib.encoding import html_to_unicode

from gpulinks.errors import UnusableError
from gpulinks.io.shards import Shard, Unit
from gpulinks.planning.listing import Mapper, map_batches
from gpulinks.readers.api import read_shard
from gpulinks.readers.documents import Document

_MIN_BATCH_PAGE_COUNT = 64
_MAX_BATCH_COUNT = 256
"""Each batch carries the names of all images."""
_IMAGE_TAG = re.compile(r"<(?:img|amp-img|source)\s[^<>]*", re.IGNORECASE)
_ATTRIBUTE_VALUE = re.compile(r"""=\s*(?:"([^"]*)"|'([^']*)'|([^\s"']+))""")


def find_referenced_images(pages: list[Unit], image_names: Sequence[str], mapper: Mapper) -> set[str]:
    """Return the absolute paths, without symbolic links, of the `image_names` that an image tag references."""
    base_names = {name.rpartition("/")[2] for name in image_names}
    batch_size = max(_MIN_BATCH_PAGE_COUNT, len(pages) // _MAX_BATCH_COUNT)
    return set().union(*map_batches(partial(_resolve_references, base_names), pages, batch_size, mapper))


def _resolve_references(base_names: set[str], pages: Sequence[Unit]) -> set[str]:
    paths = set()
    for document in read_shard(Shard(list(pages), "")):
        if not isinstance(document, Document):
            continue
        with suppress(UnusableError):
            for url in _extract_image_urls(html_to_unicode(None, document.read_html().data)[1]):
                if unquote(url.partition("?")[0]).rpartition("/")[2] in base_names:
                    with suppress(ValueError):  # An invalid or unresolved URL.
                        paths.add(document.resolve_url(urljoin(document.url or "", url)).locator.path)
    return paths


def _extract_image_urls(markup: str) -> set[str]:
    tags = _IMAGE_TAG.findall(markup)
    values = {html.unescape("".join(groups)) for tag in tags for groups in _ATTRIBUTE_VALUE.findall(tag)}
    return values | {token.strip(",") for value in values for token in value.split()}
