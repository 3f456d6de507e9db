"""Similar-image search: an image to the rows with the nearest descriptors."""

import numpy as np
import torch
from numpy.typing import NDArray
from upath import UPath

from gpulinks.devices import use_cpu_as_default_device
from gpulinks.model import Model
from gpulinks.results.descriptors import DescriptorIndex
from gpulinks.results.indexes import DESCRIPTOR_INDEX_PATH, KEYWORD_INDEX_PATH
from gpulinks.results.keywords import read_image_keys
from gpulinks.results.paragraph_search import extract_query_features
from gpulinks.results.postings import select_distinct_rows
from gpulinks.results.tables import ImageHit, Table, read_image_hits
from gpulinks.storage import Location


class SimilarSearch:
    def __init__(self, output_directory: UPath, images: Table) -> None:
        self.images = images
        self.index = DescriptorIndex(output_directory / DESCRIPTOR_INDEX_PATH, len(images))
        self.image_keys = read_image_keys(output_directory / KEYWORD_INDEX_PATH)

    @torch.no_grad()
    @use_cpu_as_default_device()
    def __call__(
        self,
        model: Model,
        image: Location | bytes,
        top: int,
        mask: NDArray[np.bool_] | None,
        groups: NDArray[np.int64] | None,
    ) -> list[ImageHit]:
        """Search the rows in `mask`, and return one hit per value of `groups`, by default per image file."""
        with torch.autocast(model.device.type, enabled=False):
            descriptor = model.descriptor(*extract_query_features(model, image)).vectors[0]
        keys = self.image_keys if groups is None else groups
        rows, cosines = select_distinct_rows(lambda count: self.index.find_nearest(descriptor, count, mask), keys, top)
        return read_image_hits(self.images, rows, cosines)
