import random
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
from upath import UPath

from gpulinks.errors import InputError
from gpulinks.schemas import TAGS
from gpulinks.settings import Settings
from gpulinks.tagging.clustering import Clustering, cluster_corpus
from gpulinks.tagging.inputs import TAG_INPUT_SCHEMA
from gpulinks.tagging.tagger import Tagger
from tests.support.tagging import (
    BACKGROUND_NOUNS,
    ImageSpec,
    make_background,
    make_settings,
    make_tag_inputs,
    tag_images,
    to_dicts,
)


@pytest.fixture(scope="module")
def table():
    rng = random.Random(0)
    nouns = [*BACKGROUND_NOUNS, "man", "person", "fence", "Zorbu", "Quexa", "Yarlo"]
    specs = [
        ImageSpec(
            " ".join(f"A {rng.choice(nouns)} and a {rng.choice(nouns)}." for _ in range(rng.randrange(4))),
            centroid_index=rng.randrange(6),
            image_seed=rng.randrange(300),
            page=f"site{index % 3}.example/{index // 9}.html",
            title=f"{BACKGROUND_NOUNS[index % 3]} news",
        )
        for index in range(150)
    ]
    return make_tag_inputs(specs)


def tag_in_shards(table, split_rows, settings):
    shards = [table[start:stop] for start, stop in pairwise([0, *split_rows, len(table)])]
    clustering = cluster_corpus(shards, settings)
    labels, tags = zip(*(clustering.tag_shard(*shard) for shard in enumerate(shards)), strict=True)
    assert all(part.type == TAGS for part in tags)
    return np.concatenate(labels).tolist(), pa.concat_arrays(tags).to_pylist()


@pytest.mark.parametrize(("max_terms", "tagging"), [(1000, {}), (8, {}), (1000, {"ranking": "cluster"})])
def test_rows_do_not_depend_on_shard_boundaries(table, monkeypatch, max_terms, tagging):
    for module in ("corpus", "clustering"):
        monkeypatch.setattr(f"gpulinks.tagging.{module}.MAX_TERMS", max_terms)
    settings = make_settings(**tagging)
    assert tag_in_shards(table, [], settings) == tag_in_shards(table, [0, 1, 2, 40, 40, 41, 97], settings)


def test_clusters_match_centroids_and_top_terms_match_captions():
    _, clustering = tag_images(make_background(12))
    clusters, network = clustering.tagger.clusters, clustering.tagger.network
    labels = clustering.labels[clustering.unique_image_index].reshape(5, 12)
    assert (labels == labels[:, :1]).all()
    assert clusters.sizes.tolist() == [12] * 5
    assert [clusters.get_top_terms(label, network, 1)[0][0] for label in labels[:, 0]] == BACKGROUND_NOUNS
    assert labels.ravel()[clusters.exemplar_rows].tolist() == list(range(5))


def test_clusters_setting_sets_cluster_count():
    assert len(tag_images(make_background(12), clusters=9)[1].tagger.clusters) == 9


def test_loaded_clustering_gives_identical_tags(table, tmp_path):
    clustering = cluster_corpus([table], Settings())
    clustering.save(UPath(tmp_path))
    assert Clustering.load(UPath(tmp_path), Settings()).tag_shard(0, table)[1] == clustering.tag_shard(0, table)[1]


@pytest.mark.parametrize("ranking", ["blend", "cluster"])
def test_loaded_tagger_tags_new_images(tmp_path, ranking):
    _, clustering = tag_images(make_background(), ranking=ranking)
    clustering.tagger.save(UPath(tmp_path))
    tagger = Tagger.load(UPath(tmp_path), make_settings(ranking=ranking))
    labels, tags = tagger.tag_rows(
        make_tag_inputs([ImageSpec("A pizza. A train.", 1), ImageSpec(None, 2)], first_index=500)
    )
    assert [next(iter(image_tags)) for image_tags in to_dicts(tags)] == ["train", "pizza"]
    assert labels.tolist() == clustering.labels[clustering.unique_image_index[[25, 50]]].tolist()
    assert len(tagger.tag_rows(TAG_INPUT_SCHEMA.empty_table())[1]) == 0


def test_tagger_fitted_on_one_textless_image_uses_own_terms():
    tagger = tag_images([ImageSpec()])[1].tagger
    [image_tags] = to_dicts(tagger.tag_rows(make_tag_inputs([ImageSpec("A photo of a zebra.", 3)]))[1])
    # The uninformative "photo" scores below the minimum.
    assert list(image_tags) == ["zebra"]


def test_invalid_inputs_raise_input_error(table, tmp_path):
    with pytest.raises(InputError, match="no image"):
        cluster_corpus([TAG_INPUT_SCHEMA.empty_table()], Settings())
    with pytest.raises(InputError, match="was clustered with 150"):
        cluster_corpus([table], Settings()).tag_shard(0, table[:3])
    with pytest.raises(InputError, match="missing or damaged"):
        Tagger.load(UPath(tmp_path), Settings())
