"""Paragraph search: an image and an optional text to paragraphs from all pages."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from upath import UPath

from gpulinks.devices import use_cpu_as_default_device
from gpulinks.io.image_decode import IMAGE_SIZE, EncodedImage
from gpulinks.linking.retrieval import RetrievalModel, RetrievalVectors
from gpulinks.model import Model
from gpulinks.pages.language import SAMPLE_LENGTH, detect_page_language
from gpulinks.results.descriptors import DescriptorIndex
from gpulinks.results.indexes import CATALOG_PATH, DESCRIPTOR_INDEX_PATH, PAGE_OFFSETS_PATH, SEGMENT_INDEX_PATH, Catalog
from gpulinks.results.postings import map_flat_arrays, select_top_rows
from gpulinks.results.segments import SegmentIndex
from gpulinks.results.tables import ParagraphHit, Table
from gpulinks.storage import Location, resolve_path
from gpulinks.text.analyzer import Analyzer, Terms
from gpulinks.vision.decode import read_image
from gpulinks.vision.features import ImageFeatures

_NEIGHBOR_COUNT = 8
# Softmax temperature over the neighbors' cosines. It is low so that a duplicate gets nearly all the weight.
_NEIGHBOR_TEMPERATURE = 0.05
_MIN_CLIP_CANDIDATES = 32
_TAG_COUNT = 8


class ParagraphSearch:
    def __init__(self, output_directory: UPath, images: Table, pages: Table) -> None:
        self.images, self.pages = images, pages
        self.page_offsets = map_flat_arrays(output_directory / PAGE_OFFSETS_PATH)["starts"]
        self.segment_index = SegmentIndex(output_directory / SEGMENT_INDEX_PATH, int(self.page_offsets[-1]))
        self.descriptor_index = DescriptorIndex(output_directory / DESCRIPTOR_INDEX_PATH, len(images))
        self.languages = Catalog.read(output_directory / CATALOG_PATH).languages

    @torch.no_grad()
    @use_cpu_as_default_device()
    def __call__(self, model: Model, image: Location | bytes, text: str, top: int) -> list[ParagraphHit]:
        retrieval = RetrievalModel(model.linker)
        with torch.autocast(model.device.type, enabled=False):
            features, histograms = extract_query_features(model, image)
            query = retrieval.encode_queries(self._extract_terms(text, model.analyzer), histograms)
            if len(query.ids):
                return self._read_hits(*self.segment_index.search(query, retrieval, top))
            descriptor = model.descriptor(features, histograms).vectors[0]
            rows, cosines = self.descriptor_index.find_nearest(descriptor, _NEIGHBOR_COUNT)
            if len(rows):
                query = self._build_neighbor_query(rows, cosines, model.analyzer, retrieval, histograms)
            if model.pixel_tagger is None:
                return self._read_hits(*self.segment_index.search(query, retrieval, top))
            return self._search_by_embedding(model, features, histograms, query, top)

    def _search_by_embedding(
        self, model: Model, features: ImageFeatures, histograms: Tensor, neighbor_query: RetrievalVectors, top: int
    ) -> list[ParagraphHit]:
        """Rank by CLIP cosine the paragraphs that match the neighbors' texts or the image's general tags."""
        clip, tagger, retrieval = model.feature_extractor.clip, model.pixel_tagger, RetrievalModel(model.linker)
        assert clip is not None
        assert tagger is not None
        assert features.embeddings is not None
        embeddings, count = features.embeddings.numpy(force=True), max(top, _MIN_CLIP_CANDIDATES)
        segments = np.arange(min(self.page_offsets[-1], 2 * count + 1))
        if len(segments) > 2 * count:
            tags = [tagger.terms[index] for index in np.argsort(-tagger.score_vocabulary(embeddings)[0])[:_TAG_COUNT]]
            tag_query = retrieval.encode_queries(model.analyzer.extract_link_terms([", ".join(tags)]), histograms)
            results = [self.segment_index.search(query, retrieval, count)[0] for query in (neighbor_query, tag_query)]
            segments = np.union1d(*results)
        hits = self._read_hits(segments, np.zeros(len(segments), np.float32))
        cosines = clip.encode_texts([hit.paragraph for hit in hits]).astype(np.float32) @ embeddings[0]
        return [replace(hits[index], score=float(cosines[index])) for index in select_top_rows(cosines, top)]

    def _read_hits(self, segments: NDArray[np.integer], scores: NDArray[np.floating]) -> list[ParagraphHit]:
        rows = np.searchsorted(self.page_offsets, segments, side="right") - 1
        pages = self.pages.take(rows, ["paragraphs", "page", "title", "source"])
        indexes = (segments - self.page_offsets[rows]).tolist()
        return [
            ParagraphHit(paragraphs[index].as_py(), score, paragraph_index=index, **page)
            for paragraphs, index, score, page in zip(
                pages["paragraphs"], indexes, scores.tolist(), pages.drop_columns("paragraphs").to_pylist(), strict=True
            )
        ]

    def _build_neighbor_query(
        self,
        rows: NDArray[np.intp],
        cosines: NDArray[np.float32],
        analyzer: Analyzer,
        retrieval: RetrievalModel,
        histograms: Tensor,
    ) -> RetrievalVectors:
        """Return the softmax-weighted mean of the term vectors of the neighbor `rows`, each scaled by its cosine."""
        texts = self.images.take(rows, ["caption", "alt", "paragraph"]).to_pylist()
        terms = [self._extract_terms("\n".join(filter(None, row.values())), analyzer) for row in texts]
        queries = retrieval.encode_queries(Terms.from_parts(terms), histograms.expand(len(rows), -1))
        exponentials = np.exp((cosines - cosines[0]) / _NEIGHBOR_TEMPERATURE)
        weights = queries.weights * np.repeat(cosines * exponentials / exponentials.sum(), np.diff(queries.offsets))
        return replace(
            queries, weights=weights, offsets=queries.offsets[[0, -1]], media_factors=queries.media_factors[:1]
        )

    def _extract_terms(self, text: str, analyzer: Analyzer) -> Terms:
        """Analyze `text` in the corpus's most frequent language, unless another language is clearly detected."""
        return analyzer.extract_link_terms([text], detect_page_language(self.languages[0], text[:SAMPLE_LENGTH]))


def extract_query_features(model: Model, image: Location | bytes) -> tuple[ImageFeatures, Tensor]:
    """Return the features and the visterm histogram of one image."""
    # `read_image` comes first, because its errors name the file.
    extractor, pixels, encoded, crops = model.feature_extractor, read_image(image, IMAGE_SIZE), None, None
    if extractor.needs_encoded or extractor.clip:
        encoded = [image if isinstance(image, bytes) else resolve_path(image).read_bytes()]
        if extractor.clip:
            arrays = EncodedImage(encoded[0]).decode_with_crop(IMAGE_SIZE, extractor.clip.files.crop_spec)
            pixels, crops = torch.from_numpy(arrays[0]), torch.from_numpy(arrays[1])[None]
    features = extractor(pixels[None], encoded, crops)
    histograms = model.visterms.compute_histograms(features.regions, features.faces)
    return features, histograms
