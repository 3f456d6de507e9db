"""The model components that are fitted on a sample and applied per batch: all but the tagger, which needs all rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from upath import UPath

from gpulinks.devices import use_cpu_as_default_device
from gpulinks.linking.inputs import LinkInputs
from gpulinks.linking.labels import Labels
from gpulinks.linking.linker import Linker
from gpulinks.linking.pixel_links import link_by_pixels
from gpulinks.model.batches import Batch, ExtractedBatch, append_link_columns
from gpulinks.model.clip_rows import append_clip_columns, create_text_encoder
from gpulinks.model.pixel_backend import InferenceContext
from gpulinks.model.pixel_model import PixelModel
from gpulinks.model.pixel_requests import Arrays, PixelBackend
from gpulinks.settings import Settings
from gpulinks.tagging.descriptor import Descriptor
from gpulinks.tagging.inputs import Descriptors, Previews, TagInputTask
from gpulinks.tagging.pixel_tags import PixelTagger
from gpulinks.text.analyzer import Analyzer
from gpulinks.threads import map_in_threads, run_concurrently
from gpulinks.vision.features import ImageFeatures
from gpulinks.vision.visterms import VistermEncoder

# Gives 300 regions per centroid; more barely change the centroids.
_FIT_IMAGES_PER_VISTERM = 3
_MIN_VISTERM_FIT_IMAGES = 1500
_MAX_DESCRIPTOR_FIT_IMAGES = 2048


@dataclass(frozen=True, slots=True)
class Extractor:
    context: InferenceContext
    visterms: VistermEncoder
    linker: Linker
    descriptor: Descriptor
    pixel_tagger: PixelTagger | None
    """None unless `vision.clip` is set."""

    @classmethod
    def fit(
        cls, context: InferenceContext, sample: Sequence[tuple[Batch, ImageFeatures]], labels: Labels | None = None
    ) -> Self:
        """Fit the visterms, then the linker and the descriptor. `sample` pairs batches with their features."""
        settings = context.settings
        visterm_image_count = max(_MIN_VISTERM_FIT_IMAGES, _FIT_IMAGES_PER_VISTERM * settings.vision.visterms)
        with context.acquire_device():
            unique_features = _select_unique_features(sample, max(_MAX_DESCRIPTOR_FIT_IMAGES, visterm_image_count))

        @context.acquire_device()
        def fit_visterms() -> VistermEncoder:
            return VistermEncoder.fit(unique_features.regions[:visterm_image_count], settings.vision, settings.seed)

        @context.acquire_device()
        def build_linker_batch(pair: tuple[Batch, ImageFeatures]) -> tuple[LinkInputs, Tensor]:
            batch, features = pair
            histograms = visterms.compute_histograms(features.regions, features.faces)
            return batch.link_inputs, histograms[torch.from_numpy(batch.unique_image_index)]

        @context.acquire_device()
        def fit_linker() -> Linker:
            return Linker.fit(linker_batches, settings, context.device, labels)

        @context.acquire_device()
        def fit_descriptor() -> Descriptor:
            features = unique_features[:_MAX_DESCRIPTOR_FIT_IMAGES]
            histograms = _compute_histograms(visterms, features, "visterms" in settings.tagging.kernels)
            return Descriptor.fit(features, histograms, settings)

        @context.acquire_device()
        def fit_pixel_tagger() -> PixelTagger | None:
            clip = context.feature_extractor.clip
            return PixelTagger.fit(clip.encode_texts) if clip else None

        (visterms,) = run_concurrently(fit_visterms)
        # Without `labels`, a batch that has no paragraphs contributes nothing to the linker.
        pairs = sample if labels is not None else [pair for pair in sample if pair[0].link_inputs.paragraph_count]
        linker_batches = list(map_in_threads(build_linker_batch, pairs or sample[:1]))
        linker, descriptor = run_concurrently(fit_linker, fit_descriptor)
        return cls(context, visterms, linker, descriptor, fit_pixel_tagger())

    def create_pixel_model(self) -> PixelModel:
        return PixelModel(self.context, self.visterms, self.descriptor)

    def extract_batch(self, batch: Batch, features: ImageFeatures) -> ExtractedBatch:
        """Link the images of `batch` and compute their descriptors. `features` has one entry per unique image."""
        pixel_model = self.create_pixel_model()
        outputs = pixel_model.describe_features(features, self.linker.needs_histograms(batch.link_inputs))
        with self.context.acquire_device():
            return link_batch(self.linker, batch, outputs, self.context.settings, pixel_model)

    def save(self, directory: UPath) -> None:
        self.visterms.save(directory)
        self.linker.save(directory)
        self.descriptor.save(directory)
        if self.pixel_tagger:
            self.pixel_tagger.save(directory)

    @classmethod
    def load(cls, directory: UPath, context: InferenceContext) -> Self:
        settings, device = context.settings, context.device
        return cls(
            context,
            VistermEncoder.load(directory, settings.vision, device),
            Linker.load(directory, settings, device),
            Descriptor.load(directory, settings, device),
            None if settings.vision.clip == "off" else PixelTagger.load(directory),
        )


@torch.no_grad()
@use_cpu_as_default_device()
def link_batch(
    linker: Linker, batch: Batch, outputs: Arrays, settings: Settings, backend: PixelBackend
) -> ExtractedBatch:
    """Link the images of `batch`, given the `PixelModel` `outputs` of its unique images. `backend` encodes text."""
    rows = batch.unique_image_index
    histograms = outputs["histograms"][rows] if "histograms" in outputs else np.empty((len(rows), 0), np.float32)
    links = linker.link_images(batch.link_inputs, torch.from_numpy(histograms).to(linker.device))
    if "embeddings" in outputs:
        embeddings, encode_texts = outputs["embeddings"][rows], create_text_encoder(backend, settings.vision.clip)
        links = link_by_pixels(links, batch.link_inputs, embeddings, encode_texts, settings.linking)
    linked_rows = append_link_columns(batch.images, batch.pages, batch.paragraph_offsets, links)
    if "embeddings" in outputs:
        linked_rows = append_clip_columns(linked_rows, embeddings, encode_texts)
    link_columns = linked_rows.select(["paragraph", "link_score"])
    sizes = np.stack([batch.images[name].to_numpy() for name in ("width", "height")], axis=1)
    previews = Previews(outputs["previews"], sizes[batch.unique_rows])
    descriptors = Descriptors(outputs["vectors"], outputs["thumbnails"], previews)[rows]
    task = TagInputTask(batch.image_terms, link_columns, descriptors, Analyzer(settings.text), settings)
    return ExtractedBatch(linked_rows, task)


def _select_unique_features(sample: Sequence[tuple[Batch, ImageFeatures]], max_count: int) -> ImageFeatures:
    """Return the features of up to `max_count` unique files, sorted by SHA-256.

    That order is independent of the input order, so a directory and a crawl of it give the same model.
    """
    hashes = np.concatenate([batch.images["sha256"].to_numpy()[batch.unique_rows] for batch, _ in sample])
    indexes = torch.from_numpy(np.unique(hashes, return_index=True)[1][:max_count])
    is_selected = torch.zeros(len(hashes), dtype=torch.bool).index_fill_(0, indexes, True)
    masks = is_selected.split([len(features) for _, features in sample])
    selected = ImageFeatures.concatenate_batches(
        [features[mask] for (_, features), mask in zip(sample, masks, strict=True)]
    )
    return selected[indexes.argsort().argsort()]


def _compute_histograms(visterms: VistermEncoder, features: ImageFeatures, is_required: bool) -> Tensor:
    """Return the visterm histograms [N, V] or, unless `is_required`, an empty [N, 0] tensor."""
    if not is_required:
        return features.regions.new_empty(len(features), 0)
    return visterms.compute_histograms(features.regions, features.faces)
