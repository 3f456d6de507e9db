"""Keyword search: a text query to images. This module must not import torch."""

import numpy as np
from numpy.typing import NDArray

from gpulinks.output_directory import Manifest, OutputLayout
from gpulinks.results.indexes import CATALOG_PATH, KEYWORD_INDEX_PATH, Catalog
from gpulinks.results.keywords import KeywordIndex
from gpulinks.results.tables import ImageHit, Table, read_image_hits
from gpulinks.tagging.network import TermNetwork
from gpulinks.text.analyzer import Analyzer


class KeywordSearch:
    def __init__(self, layout: OutputLayout, manifest: Manifest, images: Table) -> None:
        self.images = images
        self.index = KeywordIndex.load(layout.output_directory / KEYWORD_INDEX_PATH, len(images))
        self.languages = Catalog.read(layout.output_directory / CATALOG_PATH).languages
        self.network = TermNetwork.load(layout.model)
        self.analyzer = Analyzer(manifest.settings.text)

    def __call__(
        self, query: str, top: int, mask: NDArray[np.bool_] | None, groups: NDArray[np.int64] | None
    ) -> list[ImageHit]:
        term_weights = self.network.expand_query(query, self.analyzer, self.languages)
        return read_image_hits(self.images, *self.index.rank_rows(term_weights, top, mask, groups))
