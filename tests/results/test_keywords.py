import numpy as np
import pyarrow as pa
import pytest

from gpulinks.results.keywords import KeywordIndex
from gpulinks.schemas import TAGS


def build_index(*rows):
    return KeywordIndex.from_tags(pa.array([list(row.items()) for row in rows], TAGS))


def test_score_is_sum_of_term_weights_times_tag_scores():
    index = build_index({"dog": 0.5, "ball": 0.25}, {}, {"ball": 0.75}, {"cat": 1.0}, {"puppy": 1.0})
    rows, scores = index.rank_rows({"dog": 1, "ball": 1, "puppy": 0.5, "unheard": 9}, top=10)
    assert rows.tolist() == [0, 2, 4]
    assert scores.tolist() == [0.75, 0.75, 0.5]


@pytest.mark.parametrize(("weights", "top"), [({}, 5), ({"cat": 1}, 5), ({"dog": 1}, 0)])
def test_ranking_is_empty_without_matches_or_for_top_zero(weights, top):
    assert not len(build_index({"dog": 0.5}).rank_rows(weights, top)[0])


def test_duplicate_image_keys_count_as_one_hit():
    postings = build_index(*[{"fox": 0.75}] * 5000, {"fox": 1.0}, {"fox": 0.5}, {"fox": 0.25}).postings
    rows, _ = KeywordIndex(postings, np.array([1] * 5001 + [2, 3])).rank_rows({"fox": 1}, top=2)
    assert rows.tolist() == [5000, 5001]
