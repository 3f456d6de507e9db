"""Load ground-truth corpora for fit_link_weights.py, with all features that do not depend on the weights."""

import json
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

import torch
from torch import Tensor

from gpulinks.evaluate.ground_truth import read_link_ground_truth
from gpulinks.evaluate.link_dataset import LabeledPages, collate_pages, label_pages, list_images
from gpulinks.linking.batch import LinkBatch
from gpulinks.linking.content import ContentFeatures
from gpulinks.linking.inputs import build_link_inputs, extract_paragraph_terms
from gpulinks.linking.layout import LayoutFeatures, LayoutPrior, fit_layout_priors
from gpulinks.linking.posterior import LinkPosterior
from gpulinks.linking.shortlist import MASKED_LOGIT, Shortlist, build_shortlist, iter_text_tiles
from gpulinks.linking.sites import Sites, TemplateMasks
from gpulinks.linking.vocabulary import Vocabulary
from gpulinks.linking.weights import LinkWeights
from gpulinks.pages.loading import load_page
from gpulinks.pages.page import LoadedPage
from gpulinks.planning.planner import create_plan
from gpulinks.readers.api import read_shard
from gpulinks.readers.documents import Document
from gpulinks.settings import Settings
from gpulinks.text.analyzer import Analyzer

NO_PARAGRAPH = -2
"""The gold index of an image that belongs with no paragraph."""


@dataclass(frozen=True)
class CorpusVariant:
    """One corpus in one layout."""

    pages: LabeledPages
    batch: LinkBatch
    shortlist: Shortlist
    layout: LayoutFeatures
    templates: TemplateMasks
    page_sites: Tensor
    """int64 [pages]"""
    is_correct: Tensor
    """bool [N, K]"""
    is_labeled: Tensor
    """bool [N]"""
    is_unrelated: Tensor
    """bool [N]: whether the correct result is no link."""

    @classmethod
    def from_pages(cls, pages: LabeledPages, content_weights: Tensor) -> "CorpusVariant":
        inputs, histograms = collate_pages(pages)
        batch, sites = LinkBatch.from_inputs(inputs, histograms), Sites.fit(inputs)
        content = ContentFeatures(batch, Vocabulary.fit(batch, seed=0))
        shortlist = build_shortlist(batch, content, content_weights, iter_text_tiles(batch, content))
        # The remainder logits depend on the weights being fitted, so they are masked instead of left stale.
        shortlist.remainder_logits.fill_(MASKED_LOGIT)
        gold_indexes = [image.gold_indexes for image in list_images(pages)]
        rows = zip(gold_indexes, shortlist.paragraphs.tolist(), strict=True)
        page_sites = sites.find_site_indexes(inputs.pages)
        return cls(
            pages,
            batch,
            shortlist,
            LayoutFeatures(batch, shortlist.paragraphs),
            sites.find_templates(inputs, page_sites),
            page_sites,
            is_correct=torch.tensor([[index in (gold or ()) for index in row] for gold, row in rows]),
            is_labeled=torch.tensor([gold is not None for gold in gold_indexes]),
            is_unrelated=torch.tensor([gold == [NO_PARAGRAPH] for gold in gold_indexes]),
        )

    def build_posterior(self, weights: LinkWeights) -> LinkPosterior:
        return LinkPosterior(self.batch, self.shortlist, self.layout, self.templates, weights)

    def fit_prior(self, weights: LinkWeights) -> LayoutPrior:
        """Return each page's prior. No labels are used."""
        priors = fit_layout_priors(self.build_posterior(weights).compute_layout_log_likelihoods, self.page_sites)
        return priors.take(self.page_sites)


def load_pages(directory: Path, settings: Settings) -> list[LoadedPage]:
    """Load the pages under `directory` that have images. JPEGs are not decoded, since no weight depends on pixels."""
    with tempfile.TemporaryDirectory() as cache_directory:
        documents = (item for shard in create_plan([directory], cache_directory).shards for item in read_shard(shard))
        pages = (load_page(item, settings, defer_jpeg=True)[0] for item in documents if isinstance(item, Document))
        return [page for page in pages if page and page.name and page.images]


def load_paragraph_corpus(directory: Path) -> LabeledPages:
    """Load a corpus whose gold.jsonl has the texts of the correct paragraphs."""
    pages = load_pages(directory / "pages", Settings())
    return split_pages(pages, read_link_ground_truth(directory / "gold.jsonl"))


def load_site_corpus(directory: Path, settings: Settings) -> LabeledPages:
    """Load a corpus whose gold.jsonl has `anchors`: a phrase of each correct block, or none for an unrelated image."""
    labels = map(json.loads, (directory / "gold.jsonl").read_text("utf-8").splitlines())
    anchors_by_image = {(label["page"], label["image"]): label["anchors"] for label in labels}
    pages = split_pages(load_pages(directory / "pages", settings), {})
    for page in pages:
        texts = list(map(_keep_letters, page.paragraphs))
        for index, image in enumerate(page.images):
            if (anchors := anchors_by_image.get((page.name, unquote(image.name)))) is not None:
                phrases = list(map(_keep_letters, anchors))
                indexes = [i for i, text in enumerate(texts) if any(phrase in text for phrase in phrases)]
                page.images[index] = replace(image, gold_indexes=indexes if anchors else [NO_PARAGRAPH])
    return pages


def split_pages(pages: list[LoadedPage], ground_truth: dict[tuple[str | None, str], list[str]]) -> LabeledPages:
    analyzer = Analyzer(Settings().text)
    inputs = build_link_inputs(pages, extract_paragraph_terms(pages, analyzer), analyzer)
    return label_pages(inputs, torch.empty(inputs.image_count, 0), ground_truth)


def _keep_letters(text: str) -> str:
    return "".join(filter(str.isalnum, text)).lower()
