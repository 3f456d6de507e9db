"""The linking paper's experiment, compared with the default linker and position-only baselines."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np
from numpy.typing import NDArray

from gpulinks.errors import InputError
from gpulinks.evaluate.link_dataset import (
    LAYOUT_TRANSFORMS,
    LabeledPage,
    LabeledPages,
    check_predictions,
    collate_pages,
    evaluate_fixed_rules,
    list_images,
)
from gpulinks.evaluate.output import Plot, ScoreTable
from gpulinks.linking.labels import Labels
from gpulinks.linking.linker import Linker
from gpulinks.settings import Settings

FOLD_COUNT = 5
TEXT_WEIGHTS = [step / 10 for step in range(11)]
"""The values of lambda in equation 2."""
DIRECTIONS = ("single", "dual")
BIN_EDGES = (0.0, 0.2, 0.4, 0.6, 0.8, 0.9, 1.0)
_MIN_PLOTTED_BIN_SIZE = 10

Fold = tuple[Linker, LabeledPages]
"""A linker and its test pages. The linker is fitted on all other pages."""
Predictions = tuple[NDArray[np.float32], NDArray[np.bool_]]
"""For each image that has ground truth, the link's score and whether the link is correct."""


@dataclass(frozen=True)
class LinkExperiment:
    pages: LabeledPages
    gold_image_count: int
    """The number of images in the ground truth. An image that is missing from the input counts as incorrect."""
    settings: Settings
    labels: Labels | None

    def __post_init__(self) -> None:
        page_count = sum(map(_has_gold_paragraph, self.pages))
        if page_count < FOLD_COUNT:
            raise InputError(
                f"the ground truth matches an image and its paragraph on {page_count} pages of the input, but "
                f"{FOLD_COUNT}-fold cross-validation requires {FOLD_COUNT}; `page` and `image` must have the same "
                "values as in a run's results"
            )

    def run(self) -> tuple[list[ScoreTable], list[Plot]]:
        """Return the sweep, method and calibration tables, and the sweep and calibration plots."""
        folds = {name: list(self._fit_folds(transform(self.pages))) for name, transform in LAYOUT_TRANSFORMS.items()}
        sweep_table = self._sweep_text_weight(folds["as published"])
        predictions = {name: self._predict_with_default(layout_folds) for name, layout_folds in folds.items()}
        method_table = self._compare_methods(folds, predictions)
        curves = {f"{direction} direction": sweep_table.rows[f"all, {direction}"] for direction in DIRECTIONS}
        baselines = {name: method_table.rows[name][0] or 0 for name in ("default", "previous paragraph", "chance")}
        x_label = "lambda (0: pixels only, 1: text only)"
        sweep_plot = Plot("The paper's measure", x_label, "precision", TEXT_WEIGHTS, curves, baselines)
        tables = [sweep_table, method_table, _build_calibration_table(predictions)]
        return tables, [sweep_plot, _build_calibration_plot(predictions)]

    def _fit_folds(self, pages: LabeledPages) -> Iterator[Fold]:
        sorted_pages = sorted(pages, key=lambda page: (not _has_gold_paragraph(page), page.name or ""))
        for fold in range(FOLD_COUNT):
            training_pages = [page for index, page in enumerate(sorted_pages) if index % FOLD_COUNT != fold]
            inputs, histograms = collate_pages(training_pages)
            linker = Linker.fit([(inputs, histograms)], self.settings, histograms.device, self.labels)
            yield linker, sorted_pages[fold::FOLD_COUNT]

    def _predict_links(self, linker: Linker, pages: LabeledPages, **overrides: object) -> Predictions:
        settings = self.settings.model_copy(update={"linking": self.settings.linking.model_copy(update=overrides)})
        links = Linker(linker.state, settings).link_images(*collate_pages(pages))
        is_labeled = [image.gold_indexes is not None for image in list_images(pages)]
        return links.score[is_labeled], check_predictions(pages, links.paragraph_index.tolist())

    def _sweep_text_weight(self, folds: list[Fold]) -> ScoreTable:
        rows, totals = {}, {direction: np.zeros(len(TEXT_WEIGHTS)) for direction in DIRECTIONS}
        for (fold_number, fold), direction in product(enumerate(folds, 1), DIRECTIONS):
            is_correct = [
                self._predict_links(*fold, method="paper", direction=direction, text_weight=weight)[1]
                for weight in TEXT_WEIGHTS
            ]
            rows[f"{fold_number}, {direction}"] = np.mean(is_correct, 1).tolist()
            totals[direction] += np.sum(is_correct, 1)
        rows |= {f"all, {direction}": (total / self.gold_image_count).tolist() for direction, total in totals.items()}
        title = "Precision of the paper's measure by lambda, on pages left out of the fit"
        return ScoreTable(title, [f"{weight:.1f}" for weight in TEXT_WEIGHTS], rows, row_header="fold, direction")

    def _predict_with_default(self, folds: list[Fold]) -> Predictions:
        scores, is_correct = zip(*(self._predict_links(*fold, method="combined") for fold in folds), strict=True)
        return np.concatenate(scores), np.concatenate(is_correct)

    def _compare_methods(
        self, folds_by_layout: dict[str, list[Fold]], default_predictions: dict[str, Predictions]
    ) -> ScoreTable:
        columns = []
        for layout, folds in folds_by_layout.items():
            pages = [page for _, test_pages in folds for page in test_pages]
            correct_counts = {
                "default": default_predictions[layout][1].sum(),
                f"paper, lambda {self.settings.linking.text_weight:g}": sum(
                    self._predict_links(*fold, method="paper")[1].sum() for fold in folds
                ),
                **{rule: is_correct.sum() for rule, is_correct in evaluate_fixed_rules(pages).items()},
                "chance": sum(
                    len(image.gold_indexes) / len(page.paragraphs)
                    for page in pages
                    for image in page.images
                    if image.gold_indexes
                ),
            }
            column = {method: float(count) / self.gold_image_count for method, count in correct_counts.items()}
            column["default's visual weight"] = float(np.mean([linker.state.visual_weight for linker, _ in folds]))
            columns.append(column)
        rows = {method: [column[method] for column in columns] for method in columns[0]}
        return ScoreTable("Precision by method and by the layout of the images", list(folds_by_layout), rows)


def _has_gold_paragraph(page: LabeledPage) -> bool:
    return any(image.gold_indexes for image in page.images)


def compute_calibration_error(scores: NDArray[np.floating], is_correct: NDArray[np.bool_]) -> float:
    """Return the expected calibration error: |mean score - precision| per bin, weighted by the bin's size."""
    return float(np.abs(np.bincount(_assign_bins(scores), scores - is_correct)).sum() / max(len(scores), 1))


def compute_roc_auc(scores: NDArray[np.floating], is_positive: NDArray[np.bool_]) -> float:
    """Return the probability that a positive has a higher score than a negative, with ties counted as 0.5."""
    negatives = np.sort(scores[~is_positive])
    rank_sum = sum(np.searchsorted(negatives, scores[is_positive], side).mean() for side in ("left", "right"))
    return float(rank_sum / (2 * len(negatives)))


def _assign_bins(scores: NDArray[np.floating]) -> NDArray[np.intp]:
    return np.digitize(scores, BIN_EDGES[1:-1])


def _summarize_bins(scores: NDArray[np.float32], is_correct: NDArray[np.bool_]) -> tuple[list[int], list[float | None]]:
    """Return the size and the precision of each bin. An empty bin has the precision None."""
    bins = [is_correct[_assign_bins(scores) == index] for index in range(len(BIN_EDGES) - 1)]
    return list(map(len, bins)), [float(members.mean()) if len(members) else None for members in bins]


def _build_calibration_table(predictions_by_layout: dict[str, Predictions]) -> ScoreTable:
    rows: dict[str, Sequence[float | None]] = {}
    for layout, predictions in predictions_by_layout.items():
        counts, precisions = _summarize_bins(*predictions)
        rows[f"{layout}: precision"] = [*precisions, compute_calibration_error(*predictions)]
        rows[f"{layout}: links"] = [*counts, None]
    columns = [f"{low:g} to {high:g}" for low, high in pairwise(BIN_EDGES)]
    return ScoreTable("The default's links by link_score", [*columns, "mean gap"], rows)


def _build_calibration_plot(predictions_by_layout: dict[str, Predictions]) -> Plot:
    curves = {
        layout: [
            precision if count >= _MIN_PLOTTED_BIN_SIZE else None
            for count, precision in zip(*_summarize_bins(*predictions), strict=True)
        ]
        for layout, predictions in predictions_by_layout.items()
    }
    bin_centers = [(low + high) / 2 for low, high in pairwise(BIN_EDGES)]
    return Plot("The default's calibration", "link_score", "precision", bin_centers, curves)
