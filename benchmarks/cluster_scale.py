"""Clustering and tagging of synthetic tag inputs: time, peak memory, neighbor graph recall and its effect on tags.

python -m benchmarks.cluster_scale --images 10000 100000 1000000
"""

import argparse
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from upath import UPath

from benchmarks.harness import Timing, check_result, measure_peak_megabytes, measure_seconds, read_process_megabytes
from benchmarks.records import PROJECT_NAME, RESULTS_PATH, BenchmarkRow, record_results
from benchmarks.synthetic_tag_inputs import SyntheticCrawl
from gpulinks.settings import Settings
from gpulinks.storage import read_table, write_table
from gpulinks.tagging.clustering import Clustering, cluster_corpus
from gpulinks.tagging.graph import NeighborGraph, build_exact_graph
from gpulinks.tagging.inputs import Descriptors

ROWS_PER_SHARD = 500
EVALUATED_SHARD_COUNT = 4


class ShardFiles(Sequence[pa.Table]):
    """Tag inputs on disk, one file per shard, read on access as in a run."""

    def __init__(self, directory: Path, crawl: SyntheticCrawl, image_count: int) -> None:
        self.paths, self.subjects = [], []
        for start in range(0, image_count, ROWS_PER_SHARD):
            table, subjects = crawl.generate_shard(start, min(ROWS_PER_SHARD, image_count - start))
            self.paths.append(UPath(directory) / f"{start}.parquet")
            self.subjects.append(crawl.terms.take(subjects))
            write_table(self.paths[-1], table)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: Any) -> pa.Table:
        return read_table(self.paths[index])


def measure_clustering(shards: ShardFiles, device: str) -> BenchmarkRow:
    results: list[Clustering] = []
    seconds = []

    def cluster_and_tag() -> None:
        seconds.append(measure_seconds(lambda: results.append(cluster_corpus(shards, Settings(), device))))
        seconds.append(measure_seconds(lambda: sum(len(results[0].tag_shard(*pair)[1]) for pair in enumerate(shards))))

    measure_peak_megabytes(cluster_and_tag)  # Resets the high-water mark. The reported peak is the whole process's.
    peak_megabytes, clustering = read_process_megabytes(), results[0]
    image_count = len(clustering.unique_image_index)
    # The keys are stored in results.json.
    figures = {
        "ms an image": 1e3 * sum(seconds) / image_count,
        "cluster s": seconds[0],
        "tag s": seconds[1],
        "distinct pictures": len(clustering.labels),
        "clusters": len(clustering.tagger.clusters),
        "subject in top 3": compute_top3_accuracy(clustering, shards),
    }
    figures["graph recall"], exact_clustering = substitute_exact_neighbors(clustering, shards, device)
    figures["the same with exact neighbours"] = compute_top3_accuracy(exact_clustering, shards)
    accuracy = figures["subject in top 3"]
    check_result(accuracy > 0.3, f"top-3 accuracy on the subject terms is {accuracy:.3f}, expected more than 0.3")
    timing = Timing.from_samples([sum(seconds)])
    return BenchmarkRow(f"{image_count:,} images", PROJECT_NAME, timing, image_count, "images", peak_megabytes, figures)


def compute_top3_accuracy(clustering: Clustering, shards: ShardFiles) -> float:
    """Return the fraction of the evaluated shards' rows whose subject is among their first three tags."""
    hits = []
    for shard_index in range(min(EVALUATED_SHARD_COUNT, len(shards))):
        tags = pc.list_slice(clustering.tag_shard(shard_index, shards[shard_index])[1], 0, 3).to_pylist()
        for subject, top_tags in zip(shards.subjects[shard_index].to_pylist(), tags, strict=True):
            hits.append(any(tag["term"] == subject for tag in top_tags))
    return float(np.mean(hits))


def substitute_exact_neighbors(clustering: Clustering, shards: ShardFiles, device: str) -> tuple[float, Clustering]:
    """Return the graph's recall on the evaluated shards, and a copy of `clustering` with their exact neighbors."""
    vectors = np.concatenate([Descriptors.from_table(table).vectors for table in shards])
    vectors = vectors[np.unique(clustering.unique_image_index, return_index=True)[1]]
    evaluated = np.unique(clustering.unique_image_index[: EVALUATED_SHARD_COUNT * ROWS_PER_SHARD])
    graph = NeighborGraph(clustering.graph.neighbors.copy(), clustering.graph.similarities.copy())
    exact = build_exact_graph(vectors, graph.neighbors.shape[1] + 1, device, vectors[evaluated])
    recall = (exact.neighbors[:, 1:, None] == graph.neighbors[evaluated, None]).any(axis=2).mean()
    graph.neighbors[evaluated], graph.similarities[evaluated] = exact.neighbors[:, 1:], exact.similarities[:, 1:]
    return float(recall), replace(clustering, graph=graph)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--save", action="store_true", help="write the figures to the results file")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    crawl, rows = SyntheticCrawl(), []
    # Warm-up: compiles the kernels and loads the word tables.
    cluster_corpus([crawl.generate_shard(0, ROWS_PER_SHARD)[0]], Settings(), options.device)
    for image_count in options.images:
        with tempfile.TemporaryDirectory() as directory:
            rows.append(measure_clustering(ShardFiles(Path(directory), crawl, image_count), options.device))
        rows[-1].figures["threads"] = options.threads
    record_results("cluster_scale", rows, options.device, RESULTS_PATH if options.save else None)


if __name__ == "__main__":
    main()
