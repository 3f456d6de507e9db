"""Fit the default linker's weights on ground truth, and validate them by leaving out one site at a time.

    python -m scripts.fit_link_weights SITES CORPUS... [--save]

Each argument is a directory with pages/ and gold.jsonl. SITES has one subdirectory of pages/ for each real site, and
labels with `anchors`. Each CORPUS has labels with whole paragraphs. `--save` writes gpulinks/linking/weights.json.
"""

import argparse
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import softplus

from gpulinks.evaluate.link_dataset import LabeledPages, add_distractors, evaluate_fixed_rules, move_images_to_gallery
from gpulinks.evaluate.links import compute_calibration_error
from gpulinks.evaluate.output import ScoreTable
from gpulinks.linking.layout import DETACHED, LAYOUT_TYPES, LayoutPrior
from gpulinks.linking.relations import BLOCKED, Cue
from gpulinks.linking.weights import WEIGHT_NAMES, LinkWeights
from gpulinks.pages.page import Relation
from gpulinks.settings import Settings
from scripts.link_corpora import CorpusVariant, load_paragraph_corpus, load_site_corpus

WEIGHTS_PATH = Path(__file__).resolve().parents[1] / "gpulinks/linking/weights.json"
INITIAL_WEIGHTS = {
    "content": {
        "term_match": 2,
        "exclusive_term_match": 1,
        "mention_count": 1,
        "topic_similarity": 2,
        "log_length": 0.5,
    },
    "sharing_logit": {"value": -2},
    "displacement_logit": {"value": -3.5},
    "local": {"text": 0.6, "coverage_margin": 5},
    "side_log_odds": {"usual": 4.5, "either": 3, "unusual": 1},
    "relations": {
        **{"second": -3, "third": -4, "past_short": -1, "past_label": -0.5, "past_heading": -5, "past_code": -1.5},
        **{"past_image": -1, "in_list": -1.5, "in_note": -3, "contains": 2, "outside_container": -2, "same_item": 2.5},
        **{"outside_item": -2.5, "opening": 1.5, "only_side": 2, "section_pattern": 3.2, "beside_float": 4},
        **{"near_gallery": 1, "fragment": -1.5, "lead_in": 2.5, "introduces_other": -1, "points_to_image": 2.5},
        **{"points_away": -1.5, "mentions_image": 0.7, "past_list": -1, "large_gallery": -1.5, "only_contiguous": 0.5},
    },
    "arrangement": {"trailing_images": 0.8, "side_votes": 0.9},
    "relevance": {
        **{
            "bias": 2.5,
            "max_bigram_match": 1.5,
            "max_topic_similarity": 2.5,
            "large_gallery": -2,
            "unmatched_caption": -4,
            "decorative": -6.5,
            "outside_main_text": -7,
            "links_elsewhere": -1.5,
            "has_logo_name": -2,
        },
        **{"ad_size": -4.5, "icon_size": -1.3, "isolated": -3, "attached": 1.5, "banner_shape": -2},
    },
}
"""Chosen by hand; other weights start at 0. The fit moves a weight from here only as far as the labels support."""
CONTENT_WEIGHT_DECAY, WEIGHT_DECAY = 3e-4, 1.5e-3
"""The L2 penalties on the distance from the initial weights."""
CORPUS_WEIGHT = 0.5
"""The weight of each CORPUS in the loss, relative to all of SITES."""
DISTRACTOR_FRACTION = 0.05
"""The assumed fraction of captioned images without boilerplate markup that belong with no paragraph of their page."""
FIXED_RELEVANCE_FEATURES = ("decorative", "outside_main_text", "links_elsewhere", "ad_size", "large_gallery")
"""These keep their initial weights, since the labels have too few examples of them, or examples of one site only."""
STRUCTURE_FIELDS = ("displacement_logit", "local", "side_log_odds", "relations", "arrangement", "relevance")
CONFIDENT_SCORE = 0.9

Loss = Callable[[LinkWeights], Tensor]


@dataclass(frozen=True)
class TrainingData:
    sites: CorpusVariant
    published: list[CorpusVariant]
    distractor_features: Tensor
    """The relevance features of captioned images that were moved to other pages."""
    content_weights: LinkWeights
    """The initial weights, with the content weights fitted on each CORPUS with its images moved to a gallery."""

    @classmethod
    def from_corpora(cls, sites: LabeledPages, corpora: Sequence[LabeledPages]) -> "TrainingData":
        initial = create_initial_weights()
        weights = fit_content([CorpusVariant.from_pages(move_images_to_gallery(c), initial.content) for c in corpora])
        distractor_features = []
        for pages in corpora:
            extended_pages = add_distractors(pages, 2, seed=1)
            pairs = zip(pages, extended_pages, strict=True)
            is_added = [i >= len(page.images) for page, extended in pairs for i in range(len(extended.images))]
            variant = CorpusVariant.from_pages(extended_pages, weights.content)
            rows = torch.tensor(is_added) & (variant.batch.caption_lengths > 0)
            distractor_features.append(variant.shortlist.relevance_features[rows])
        site_variant, *published = (CorpusVariant.from_pages(pages, weights.content) for pages in (sites, *corpora))
        return cls(site_variant, published, torch.cat(distractor_features), weights)


def create_initial_weights() -> LinkWeights:
    zeros = {field: dict.fromkeys(names, 0.0) for field, names in WEIGHT_NAMES.items()}
    return LinkWeights.from_dict({field: zeros[field] | INITIAL_WEIGHTS[field] for field in zeros})


def minimize_loss(weights: LinkWeights, field_names: Sequence[str], compute_loss: Loss, decay: float) -> LinkWeights:
    """Return `weights` with the fields in `field_names` optimized by L-BFGS."""
    parameters = {name: getattr(weights, name).clone().requires_grad_() for name in field_names}
    optimizer = torch.optim.LBFGS(list(parameters.values()), max_iter=40, line_search_fn="strong_wolfe")
    initial_weights = create_initial_weights()

    def evaluate_objective() -> Tensor:
        optimizer.zero_grad()
        distance = sum((value - getattr(initial_weights, name)).square().sum() for name, value in parameters.items())
        objective = compute_loss(replace(weights, **parameters)) + decay * distance
        objective.backward()
        if "relevance" in parameters and (gradient := parameters["relevance"].grad) is not None:
            gradient[[WEIGHT_NAMES["relevance"].index(name) for name in FIXED_RELEVANCE_FEATURES]] = 0
        return objective

    optimizer.step(evaluate_objective)
    return replace(weights, **{name: value.detach() for name, value in parameters.items()})


def fit_content(galleries: Sequence[CorpusVariant]) -> LinkWeights:
    prior_row = torch.eye(len(LAYOUT_TYPES) + 2, dtype=torch.float64)[[DETACHED, -1]].sum(0)

    def compute_loss(weights: LinkWeights) -> Tensor:
        likelihoods = []
        for variant in galleries:
            prior = LayoutPrior(prior_row.expand(len(variant.pages), -1))
            probabilities = variant.build_posterior(weights).compute_paragraph_probabilities(prior)
            likelihoods.append((probabilities * variant.is_correct).sum(1)[variant.is_correct.any(1)])
        return -(torch.cat(likelihoods) + 1e-9).log().mean()

    weights = create_initial_weights()
    for _ in range(2):
        weights = minimize_loss(weights, ["content", "sharing_logit"], compute_loss, CONTENT_WEIGHT_DECAY)
    return weights


def select_complete_labels(variant: CorpusVariant) -> Tensor:
    """Return bool [N], false below a short block or a list. The labels of a CORPUS never accept those as links."""
    flags = variant.batch.relations
    is_directly_above = flags & (BLOCKED | Relation.AFTER) == 0
    return variant.is_labeled & ~(is_directly_above & (flags & (Cue.SHORT | Relation.IN_LIST) != 0)).any(1)


def fit_weights(data: TrainingData, is_training: Tensor) -> LinkWeights:
    """Fit all but the content weights. The bool `is_training` [N] selects the images of `data.sites`."""
    weights = data.content_weights
    tasks = [
        (data.sites, is_training, 1.0),
        *((variant, select_complete_labels(variant), CORPUS_WEIGHT) for variant in data.published),
    ]
    priors = [variant.fit_prior(weights) for variant, _, _ in tasks]
    for prior in priors[1:]:
        # Under a fixed rule the weights would only fit the rule's exceptions.
        prior.strictness.zero_()

    def compute_link_loss(weights: LinkWeights) -> Tensor:
        losses = [DISTRACTOR_FRACTION * softplus(data.distractor_features @ weights.relevance).mean()]
        for (variant, rows, task_weight), prior in zip(tasks, priors, strict=True):
            posterior = variant.build_posterior(weights)
            linked = posterior.relevance * (posterior.compute_paragraph_probabilities(prior) * variant.is_correct).sum(
                1
            )
            likelihoods = linked.where(~variant.is_unrelated, 1 - posterior.relevance)
            selected = rows & (variant.is_correct.any(1) | variant.is_unrelated)
            # The floor bounds the influence of a wrong label.
            losses.append(-task_weight * (likelihoods[selected] + 1e-3).log().mean())
        return torch.stack(losses).sum()

    return minimize_loss(weights, STRUCTURE_FIELDS, compute_link_loss, WEIGHT_DECAY)


def predict_links(variant: CorpusVariant, weights: LinkWeights, prior: LayoutPrior) -> tuple[Tensor, Tensor, Tensor]:
    """Return, for each image, the best score, whether the result is correct, and whether the image is linked."""
    candidates = variant.build_posterior(weights).score_candidates(prior)
    scores, columns = candidates.scores.max(1)
    is_best_correct = variant.is_correct.gather(1, columns[:, None])[:, 0]
    return scores, is_best_correct.where(candidates.is_linked, variant.is_unrelated), candidates.is_linked


def summarize_links(variant: CorpusVariant, predictions: Sequence[Tensor], rows: Tensor) -> list[float | None]:
    """Return the image count, accuracy, precision and fraction of confident links, and calibration error of `rows`."""
    rows = rows & variant.is_labeled
    scores, is_correct, is_linked = (values[rows].numpy() for values in predictions)
    is_confident = is_linked & (scores >= CONFIDENT_SCORE)
    return [
        len(scores),
        is_correct.mean(),
        is_correct[is_confident].mean() if is_confident.any() else None,
        is_confident.sum() / int((rows & ~variant.is_unrelated).sum()),
        compute_calibration_error(scores[is_linked], is_correct[is_linked]),
    ]


def validate_weights(data: TrainingData, weights: LinkWeights) -> ScoreTable:
    """Compare the fitted `weights` with the initial ones, and with weights fitted without each site in turn."""
    variant = data.sites

    def predict(weights: LinkWeights) -> tuple[Tensor, Tensor, Tensor]:
        return predict_links(variant, weights, variant.fit_prior(weights))

    image_sites = [(page.name or "").partition("/")[0] for page in variant.pages for _ in page.images]
    rows, held_out = {}, predict(weights)
    for site in sorted(set(image_sites)):
        is_test = torch.tensor([name == site for name in image_sites])
        for values, site_values in zip(held_out, predict(fit_weights(data, ~is_test)), strict=True):
            values[is_test] = site_values[is_test]
        rows[f"{site}, left out"] = summarize_links(variant, held_out, is_test)
    totals = {"each left out": held_out, "fitted on all": predict(weights), "initial": predict(data.content_weights)}
    rows |= {f"all sites, {name}": summarize_links(variant, row, variant.is_labeled) for name, row in totals.items()}
    return ScoreTable("Links on real sites", ["images", "accuracy", "precision at 0.9", "fraction at 0.9", "gap"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sites", metavar="SITES", type=Path)
    parser.add_argument("corpora", metavar="CORPUS", type=Path, nargs="+")
    parser.add_argument("--save", action="store_true")
    options = parser.parse_args()
    corpora = list(map(load_paragraph_corpus, options.corpora))
    data = TrainingData.from_corpora(load_site_corpus(options.sites, Settings()), corpora)
    weights = fit_weights(data, data.sites.is_labeled)
    rounded = {
        field: {name: round(value, 3) for name, value in row.items()} for field, row in weights.to_dict().items()
    }
    print(text := json.dumps(rounded, indent=2))
    if options.save:
        WEIGHTS_PATH.write_text(text + "\n")
    print(validate_weights(data, weights).to_markdown())
    long_paragraph_pages = load_site_corpus(options.sites, Settings.model_validate({"linking": {"method": "paper"}}))
    for rule, is_correct in evaluate_fixed_rules(long_paragraph_pages).items():
        print(f"{rule} of more than 15 words: {is_correct.mean():.3f}")


if __name__ == "__main__":
    main()
