"""The linker: fit it on a corpus, link images to paragraphs, save and load it."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import safetensors.torch
import torch
from torch import Tensor
from upath import UPath

from gpulinks.errors import InputError
from gpulinks.linking.assignment import Links, ScoredCandidates, select_links
from gpulinks.linking.batch import LinkBatch
from gpulinks.linking.content import ContentFeatures
from gpulinks.linking.cross_media import (
    Categories,
    CrossMediaBatch,
    cross_validate_visual_weight,
    iter_visual_tiles,
    score_by_mixture,
)
from gpulinks.linking.inputs import LinkInputs
from gpulinks.linking.labels import Labels
from gpulinks.linking.layout import DETACHED, LayoutFeatures, LayoutPrior, fit_layout_priors
from gpulinks.linking.posterior import LinkPosterior
from gpulinks.linking.shortlist import build_shortlist, iter_text_tiles
from gpulinks.linking.sites import Sites
from gpulinks.linking.vocabulary import Vocabulary
from gpulinks.linking.weights import LinkWeights
from gpulinks.settings import Settings
from gpulinks.storage import write_bytes
from gpulinks_kernels.bottleneck import Bottleneck
from gpulinks_kernels.kmeans import kmeans

_FILE_NAME = "linker.safetensors"


@dataclass(frozen=True)
class LinkerState:
    """The parameters that are fitted per corpus."""

    vocabulary: Vocabulary
    bottleneck: Bottleneck
    sites: Sites
    layout_priors: LayoutPrior
    """One row for each of `sites`, and a last row for unknown sites."""
    visual_weight: float

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the tensors of linker.safetensors. The keys are part of the file format and must not change."""
        *fractions, strictness, side_uncertainty = self.layout_priors.values[-1].tolist()
        return {
            "habits": torch.tensor(fractions, dtype=torch.float64),
            "numbers": torch.tensor([strictness, side_uncertainty, self.visual_weight], dtype=torch.float64),
            "site_keys": self.sites.keys,
            "site_priors": self.layout_priors.values[:-1],
            "template_keys": self.sites.template_keys,
            "template_sites": self.sites.template_sites,
            "ids": self.vocabulary.term_ids,
            "rarity": self.vocabulary.idf,
            "topics": self.vocabulary.topic_basis,
            "visterm_category": self.bottleneck.visterm_category,
            "category_term": self.bottleneck.category_term,
            "term_category": self.bottleneck.term_category,
            "category_visterm": self.bottleneck.category_visterm,
        }

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "LinkerState":
        """Invert `to_tensors`. Raises KeyError if `tensors` lacks a key. A format 1 model has no sites."""
        default_prior = torch.cat([tensors["habits"], tensors["numbers"][:2]])[None]
        no_keys = torch.empty(0, dtype=torch.int64)
        return cls(
            Vocabulary(term_ids=tensors["ids"], idf=tensors["rarity"], topic_basis=tensors["topics"]),
            Bottleneck(
                visterm_category=tensors["visterm_category"],
                category_term=tensors["category_term"],
                term_category=tensors["term_category"],
                category_visterm=tensors["category_visterm"],
            ),
            Sites(*(tensors.get(key, no_keys) for key in ("site_keys", "template_keys", "template_sites"))),
            LayoutPrior(torch.cat([tensors.get("site_priors", default_prior[:0]), default_prior])),
            float(tensors["numbers"][2]),
        )

    def move_bottleneck(self, device: torch.device) -> "LinkerState":
        """Return the state with its cross-media matrices on `device`. All other work is faster on the CPU."""
        matrices = (getattr(self.bottleneck, field.name).to(device) for field in fields(Bottleneck))
        return replace(self, bottleneck=Bottleneck(*matrices))


class Linker:
    """Links each image to a paragraph of its page.

    One `state` serves both methods, so every key of `settings.linking` except `categories` may differ from the fit's.
    """

    def __init__(self, state: LinkerState, settings: Settings) -> None:
        self.state = state
        self.settings = settings.linking
        self._has_pixel_links = settings.vision.clip != "off"
        self.device = state.bottleneck.term_category.device
        """The device of the cross-media products."""
        self._weights = LinkWeights.load_pretrained()

    @classmethod
    def fit(
        cls,
        batches: Sequence[tuple[LinkInputs, Tensor]],
        settings: Settings,
        device: torch.device,
        labels: Labels | None = None,
    ) -> "Linker":
        """Fit on `batches`, each a pair of inputs and their images' visterm histograms, float32 [N, V]."""
        inputs = LinkInputs.from_parts([inputs for inputs, _ in batches])
        batch = LinkBatch.from_inputs(inputs, torch.cat([histograms for _, histograms in batches]).cpu())
        labeled_categories = None
        if labels is not None:
            ids = labels.find_category_ids(inputs.pages)
            labeled_categories = Categories(*(torch.tensor(part, dtype=torch.int64) for part in ids))
        return cls(_fit_state(inputs, batch, labeled_categories, settings).move_bottleneck(device), settings)

    def needs_histograms(self, inputs: LinkInputs) -> bool:
        """Return whether `link_images` reads its `histograms` for `inputs`. If not, their shape may be [N, 0]."""
        return bool(inputs.paragraph_count and (self.settings.method == "paper" or self.state.visual_weight))

    @torch.no_grad()
    def link_images(self, inputs: LinkInputs, histograms: Tensor) -> Links:
        """Link the N images of `inputs`, given float32 `histograms` [N, V]. Pages are linked independently."""
        if not inputs.paragraph_count:
            return Links.create_unlinked(inputs.image_count, self.settings.candidates)
        batch = LinkBatch.from_inputs(inputs, histograms)
        return select_links(self._score_candidates(inputs, batch), batch, self.settings)

    def _score_candidates(self, inputs: LinkInputs, batch: LinkBatch) -> ScoredCandidates:
        state = self.state
        media = CrossMediaBatch(batch, state.vocabulary)
        if self.settings.method == "paper":
            return score_by_mixture(media, state.bottleneck, self.settings)
        content = ContentFeatures(batch, state.vocabulary)
        if state.visual_weight:
            tiles = iter_visual_tiles(media, state.bottleneck, state.visual_weight, self.settings.direction == "dual")
        else:
            tiles = iter_text_tiles(batch, content)
        shortlist = build_shortlist(batch, content, self._weights.content, tiles)
        site_indexes = state.sites.find_site_indexes(inputs.pages)
        layout, templates = (
            LayoutFeatures(batch, shortlist.paragraphs),
            state.sites.find_templates(inputs, site_indexes),
        )
        posterior = LinkPosterior(batch, shortlist, layout, templates, self._weights)
        prior = state.layout_priors.take(site_indexes)
        detached = posterior.compute_layout_probabilities(prior)[:, DETACHED] if self._has_pixel_links else None
        return replace(posterior.score_candidates(prior), detached_probability=detached)

    def save(self, directory: UPath) -> None:
        tensors = {key: tensor.cpu().clone() for key, tensor in self.state.to_tensors().items()}
        write_bytes(directory / _FILE_NAME, safetensors.torch.save(tensors))

    @classmethod
    def load(cls, directory: UPath, settings: Settings, device: torch.device) -> "Linker":
        path = directory / _FILE_NAME
        try:
            state = LinkerState.from_tensors(safetensors.torch.load(path.read_bytes()))
            return cls(state.move_bottleneck(device), settings)
        except (FileNotFoundError, KeyError, safetensors.SafetensorError) as error:
            raise InputError(f"{path} is missing or damaged; fit the model again") from error


def _fit_state(
    inputs: LinkInputs, batch: LinkBatch, labeled_categories: Categories | None, settings: Settings
) -> LinkerState:
    """Fit the vocabulary, sites, layout priors, categories and visual weight, using `labeled_categories` if given."""
    vocabulary = Vocabulary.fit(batch, settings.seed)
    media = CrossMediaBatch(batch, vocabulary)
    content = ContentFeatures(batch, vocabulary)
    weights, sites = LinkWeights.load_pretrained(), Sites.fit(inputs)
    site_indexes = sites.find_site_indexes(inputs.pages)
    shortlist = build_shortlist(batch, content, weights.content, iter_text_tiles(batch, content))
    layout, templates = LayoutFeatures(batch, shortlist.paragraphs), sites.find_templates(inputs, site_indexes)
    posterior = LinkPosterior(batch, shortlist, layout, templates, weights)
    priors = fit_layout_priors(posterior.compute_layout_log_likelihoods, site_indexes)
    prior = priors.take(site_indexes)

    is_best_adjacent = _select_adjacent_paragraphs(posterior, prior)
    if labeled_categories is None:
        category_count = settings.linking.categories
        paragraph_categories = _cluster_paragraphs(batch, content.paragraph_topics, category_count, settings.seed)
        image_labels = torch.full_like(batch.positions, -1)
    else:
        paragraph_categories, image_labels = labeled_categories.paragraphs, labeled_categories.images
        if (paragraph_categories < 0).all():
            images, columns = is_best_adjacent.nonzero(as_tuple=True)
            adjacent = batch.paragraph_starts[images] + posterior.paragraphs[images, columns]
            paragraph_categories = paragraph_categories.scatter_reduce(0, adjacent, image_labels[images], "amax")
    candidate_categories = _gather_categories(paragraph_categories, batch, posterior.paragraphs)
    image_categories = image_labels.where(image_labels >= 0, candidate_categories.where(is_best_adjacent, -1).amax(1))
    categories = Categories(image_categories, paragraph_categories)

    # Adjacency is a valid target only on pages whose layout type is not `detached`.
    is_attached = posterior.compute_layout_probabilities(prior)[:, DETACHED, None] < 0.5
    targets = torch.where(
        image_labels[:, None] >= 0, candidate_categories == image_labels[:, None], is_best_adjacent & is_attached
    )
    dual = settings.linking.direction == "dual"
    visual_weight = cross_validate_visual_weight(media, categories, posterior, targets, dual)
    return LinkerState(vocabulary, media.fit_bottleneck(categories), sites, priors, visual_weight)


def _select_adjacent_paragraphs(posterior: LinkPosterior, prior: LayoutPrior) -> Tensor:
    """Return bool [N, K], true for the most probable of the paragraphs adjacent to each linked image."""
    candidates = posterior.score_candidates(prior)
    is_adjacent = posterior.layout.is_adjacent & (candidates.paragraphs >= 0) & candidates.is_linked[:, None]
    best_columns = candidates.scores.where(is_adjacent, -1).argmax(1, keepdim=True)
    return torch.zeros_like(is_adjacent).scatter(1, best_columns, True) & is_adjacent


def _cluster_paragraphs(batch: LinkBatch, topics: Tensor, category_count: int, seed: int) -> Tensor:
    """Return category ids [P] from k-means on `topics` [P, d], with -1 for a paragraph without terms."""
    has_terms = topics.any(1)
    categories = torch.full_like(has_terms, -1, dtype=torch.int64)
    if has_terms.any():
        rows = batch.paragraph_order[has_terms[batch.paragraph_order]]
        categories[rows] = kmeans(topics[rows].float(), min(category_count, len(rows)), seed).labels
    return categories


def _gather_categories(paragraph_categories: Tensor, batch: LinkBatch, paragraphs: Tensor) -> Tensor:
    """Return the category ids [N, K] of the shortlisted `paragraphs` [N, K], with -1 for padding."""
    batch_indexes = (batch.paragraph_starts[:, None] + paragraphs).where(paragraphs >= 0, -1)
    return torch.nn.functional.pad(paragraph_categories, (0, 1), value=-1)[batch_indexes]
