import numpy as np
import pytest
from scipy.sparse import csr_array

from gpulinks.tagging.network_fit import compute_term_similarity
from tests.support.tagging import ImageSpec, tag_images

# P(x, t): image 0 has zebra (1 + 0.7) / 2.7 and fence 1 / 2.7; image 1 has zebra 1; image 2 has no text.
SPECS = [
    ImageSpec("A zebra and a fence.", 0, markup={"title": "Zebra"}),
    ImageSpec("A zebra.", 0),
    ImageSpec(None, 0),
    *[ImageSpec("A train.", 1)] * 3,
]


def test_own_ranking_gives_term_probabilities():
    tags, _ = tag_images(SPECS, ranking="own", walk_steps=0)
    assert tags[:3] == [pytest.approx({"zebra": 1.7 / 2.7, "fence": 1 / 2.7}), {"zebra": 1}, {}]


def test_equation_1_gives_identical_tags_within_cluster():
    tags, _ = tag_images(SPECS, ranking="cluster", walk_steps=0)
    assert tags[0] == tags[1] == tags[2] == pytest.approx({"zebra": (1.7 / 2.7 + 1) / 2, "fence": 1 / 2.7 / 2})
    assert tags[3] == pytest.approx({"train": 1})


def test_random_walk_reranks_cluster_tags():
    # The only edge of "zebra" and "fence" is between them, so one step swaps their scores.
    zebra, fence = 22 / 27, 5 / 27
    tags, _ = tag_images(SPECS, ranking="cluster", walk_steps=1, restart=0.25)
    assert list(tags[0]) == ["fence", "zebra"]
    assert tags[0] == pytest.approx({"zebra": zebra / 4 + 0.75 * fence, "fence": fence / 4 + 0.75 * zebra})


def test_term_similarity_is_smoothed_cosine():
    term_weights = csr_array(np.array([[1, 1, 0], [1, 1, 1], [1, 0, 0]], np.float32))
    ab, ac, bc = 2 / (4 * 3) ** 0.5, 1 / (4 * 2) ** 0.5, 1 / (3 * 2) ** 0.5
    # The terms are not in WordNet, so the cosine is scaled by 0.7.
    expected = 0.7 * np.array([[0, ab, ac], [ab, 0, bc], [ac, bc, 0]])
    np.testing.assert_allclose(compute_term_similarity(["qa", "qb", "qc"], term_weights).toarray(), expected, 1e-6)


def test_wordnet_strengthens_edges_and_equation_2_normalizes_them():
    network = tag_images([ImageSpec("A dog, a wolf and a piano.")], ranking="own")[1].tagger.network
    dog, wolf, piano = (network.find_term(term) for term in ("dog", "wolf", "piano"))
    to_wolf, to_piano = network.similarity[dog, wolf], network.similarity[dog, piano]
    assert to_wolf > to_piano > 0
    assert network.transition[dog, wolf] == pytest.approx(to_wolf / (to_wolf + to_piano))


def test_edges_per_term_are_limited():
    term_weights = csr_array(np.random.default_rng(0).random((50, 100), np.float32))
    assert np.diff(compute_term_similarity([f"q{n}" for n in range(100)], term_weights).indptr).max() == 32
