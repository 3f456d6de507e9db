"""The tagging paper's experiment, compared with the default tagger."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpulinks.evaluate.ground_truth import TagGroundTruth
from gpulinks.evaluate.output import Plot, ScoreTable
from gpulinks.model.extractor import Extractor
from gpulinks.pipeline.arguments import RunArguments
from gpulinks.pipeline.fit import extract_input_features
from gpulinks.results.keywords import KeywordIndex
from gpulinks.settings import TaggingSettings, load_settings
from gpulinks.tagging.clustering import Clustering, cluster_corpus
from gpulinks.tagging.network import extract_query_terms
from gpulinks.text.analyzer import Analyzer

CUTOFFS = (20, 40, 60)
METRIC_NAMES = [*(f"P@{cutoff}" for cutoff in CUTOFFS), "mAP"]
_PAPER_VARIANTS: dict[str, dict[str, object]] = {
    "without clustering": {"ranking": "own"},
    "without the walk": {"ranking": "cluster", "walk_steps": 0},
    "with both": {"ranking": "cluster"},
}

QueryParser = Callable[[str], Mapping[str, float]]
"""Maps a query to the weights of its terms."""


@dataclass(frozen=True)
class _ClusteredCorpus:
    image_names: list[str]
    languages: list[str]
    analyzer: Analyzer
    tag_inputs: list[pa.Table]
    clustering: Clustering

    def compute_tags(self, **overrides: object) -> pa.Array:
        """Return the `tags` column, with `overrides` applied to the tagging settings."""
        tagger = self.clustering.tagger
        clustering = replace(
            self.clustering, tagger=replace(tagger, settings=tagger.settings.model_copy(update=overrides))
        )
        return pa.concat_arrays([clustering.tag_shard(index, table)[1] for index, table in enumerate(self.tag_inputs)])


def run_tag_experiment(
    arguments: RunArguments, ground_truth: TagGroundTruth, min_images: int, show_progress: bool = True
) -> tuple[ScoreTable, Plot, dict[str, object]]:
    """Evaluate keyword search for the labels with at least `min_images` images; return the table, plot and metadata.

    `arguments.settings.tagging` configures the default tagger if its `ranking` is "blend", and the paper's otherwise.
    """
    queries, settings = ground_truth.build_queries(min_images), arguments.settings.tagging
    is_blend = settings.ranking == "blend"
    paper = _cluster_input(arguments, load_settings("paper").tagging if is_blend else settings, show_progress)
    gold_indexes = ground_truth.match_images(paper.image_names)
    # The paper retrieves only images tagged with the query term. Query expansion would reintroduce the random walk.
    parse_query = partial(extract_query_terms, analyzer=paper.analyzer, languages=paper.languages)
    rows = {
        f"paper, {name}": compute_search_metrics(paper.compute_tags(**overrides), gold_indexes, queries, parse_query)
        for name, overrides in _PAPER_VARIANTS.items()
    }
    default = _cluster_input(arguments, settings if is_blend else TaggingSettings(), show_progress)
    tags, gold_indexes = default.compute_tags(), ground_truth.match_images(default.image_names)
    network = default.clustering.tagger.network
    expand_query = partial(network.expand_query, analyzer=default.analyzer, languages=default.languages)
    rows["default, query not expanded"] = compute_search_metrics(tags, gold_indexes, queries, parse_query)
    rows["default"] = compute_search_metrics(tags, gold_indexes, queries, expand_query)

    metadata = {
        "queries": len(queries),
        "queries_by_cutoff": {
            cutoff: sum(int(is_relevant.sum() >= cutoff) for is_relevant in queries.values()) for cutoff in CUTOFFS
        },
        "gold_images": len(ground_truth.labels),
        "images_not_found": len(ground_truth.labels) - len(np.unique(gold_indexes[gold_indexes >= 0])),
        "settings": arguments.settings.model_dump(mode="json"),
    }
    table = ScoreTable("Keyword search; P@k covers the labels that have k images", METRIC_NAMES, rows, "tagger")
    return table, Plot("Keyword search", "", "precision", METRIC_NAMES, rows), metadata


def compute_search_metrics(
    tags: pa.Array, gold_indexes: NDArray[np.int64], queries: Mapping[str, NDArray[np.bool_]], parse_query: QueryParser
) -> list[float | None]:
    """Return the values of `METRIC_NAMES`.

    `gold_indexes` maps each row of `tags` to an index into the relevance masks of `queries`. Rows with the index -1
    are excluded, and rows with the same index count once.
    """
    rows = np.flatnonzero(gold_indexes >= 0)
    index = KeywordIndex(KeywordIndex.from_tags(tags.take(rows)).postings, gold_indexes[rows])
    precisions: dict[int, list[float]] = {cutoff: [] for cutoff in CUTOFFS}
    average_precisions = []
    for label, is_relevant in queries.items():
        hits = is_relevant[gold_indexes[rows][index.rank_rows(parse_query(label), len(rows))[0]]]
        average_precisions.append((hits * hits.cumsum() / np.arange(1, len(hits) + 1)).sum() / is_relevant.sum())
        for cutoff in CUTOFFS:
            if is_relevant.sum() >= cutoff:
                precisions[cutoff].append(hits[:cutoff].sum() / cutoff)
    return [float(np.mean(values)) if values else None for values in (*precisions.values(), average_precisions)]


def _cluster_input(arguments: RunArguments, tagging: TaggingSettings, show_progress: bool) -> _ClusteredCorpus:
    arguments = copy(arguments)
    arguments.settings = arguments.settings.model_copy(update={"tagging": tagging})
    context, batches = extract_input_features(arguments, show_progress)
    extractor = Extractor.fit(context, batches, arguments.labels)
    tag_inputs = [extractor.extract_batch(batch, features).tag_input_task() for batch, features in batches]
    languages = {language for batch, _ in batches for language in batch.image_terms.images["language"].to_pylist()}
    return _ClusteredCorpus(
        image_names=[name for batch, _ in batches for name in batch.images["image"].to_pylist()],
        languages=sorted(languages),
        analyzer=context.analyzer,
        tag_inputs=tag_inputs,
        clustering=cluster_corpus(tag_inputs, arguments.settings, context.device),
    )
