import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from upath import UPath

from gpulinks.errors import InputError
from gpulinks.results.postings import (
    BlockWriter,
    KeyedRows,
    Postings,
    count_block_rows,
    invert_rows,
    map_blocks,
    select_top_rows,
)
from gpulinks.results.shortlist import compute_exact_scores, select_candidates

VECTORS = st.dictionaries(st.sampled_from([-(2**63), -5, 0, 3, 4, 2**63 - 1]), st.sampled_from([0, 0.25, 0.5, 3]))


def make_keyed_rows(rows):
    return KeyedRows(
        np.array([key for row in rows for key in row], np.int64),
        np.array([weight for row in rows for weight in row.values()], np.float32),
        np.cumsum([0, *map(len, rows)]),
    )


@given(st.lists(st.lists(VECTORS, max_size=5), min_size=1, max_size=3), VECTORS)
def test_all_scoring_functions_match_inner_products(blocks, query):
    expected = [sum(row.get(key, 0) * weight for key, weight in query.items()) for rows in blocks for row in rows]
    postings = Postings(
        [invert_rows([make_keyed_rows(rows[:2]), make_keyed_rows(rows[2:])], keep_rows=True) for rows in blocks]
    )
    query_arrays = make_keyed_rows([query]).keys, make_keyed_rows([query]).weights
    assert postings.compute_scores(*query_arrays).tolist() == expected
    assert compute_exact_scores(postings, *query_arrays, np.arange(len(expected))[1::2]).tolist() == expected[1::2]
    assert (
        select_candidates(postings, *query_arrays, entry_budget=1000, count=1000).tolist()
        == np.flatnonzero(expected).tolist()
    )


def test_small_budget_reads_highest_weight_entries_in_proportion_to_query_weight():
    rows = [{1: weight / 100} for weight in range(1, 51)] + [{2: weight / 100} for weight in range(1, 51)]
    query = make_keyed_rows([{1: 3, 2: 1}])
    # Key 1 gets 9/10 of `entry_budget` and key 2 gets 1/10, each rounded up.
    actual = select_candidates(
        Postings([invert_rows([make_keyed_rows(rows)])]), query.keys, query.weights, entry_budget=9.5, count=100
    )
    assert actual.tolist() == [*range(41, 50), 99]


def write_blocks(directory, rows):
    writer = BlockWriter(directory, 4, invert_rows)
    for row in rows:
        writer.add_item(make_keyed_rows([row]), len(row))
    writer.flush()


@pytest.mark.parametrize("is_remote", [False, True])
def test_block_writer_bounds_size_and_replaces_only_block_files(tmp_path, is_remote):
    directory = UPath(f"memory://{tmp_path}" if is_remote else tmp_path)
    write_blocks(directory, [{7: 1, 8: 1}] * 20)
    (directory / "notes.txt").write_text("mine")
    write_blocks(directory, [{7: weight, 8: 1} for weight in range(5)])
    blocks = map_blocks(directory, 5, count_block_rows)
    assert list(map(count_block_rows, blocks)) == [2, 2, 1]
    assert Postings(blocks).compute_scores(np.array([7]), np.array([2.0])).tolist() == [0, 2, 4, 6, 8]
    assert (directory / "notes.txt").read_text() == "mine"


def test_missing_or_corrupt_block_raises_input_error(tmp_path):
    write_blocks(UPath(tmp_path), [{7: 1, 8: 1}] * 6)
    (tmp_path / "000001.arrow").unlink()
    with pytest.raises(InputError, match="4 of 6 rows"):
        map_blocks(UPath(tmp_path), 6, count_block_rows)
    (tmp_path / "000001.arrow").write_bytes(b"cut")
    with pytest.raises(InputError, match=r"000001\.arrow is missing or damaged"):
        map_blocks(UPath(tmp_path), 6, count_block_rows)


@given(st.integers(0, 3000), st.integers(0, 30), st.integers(1, 500))
def test_select_top_rows_matches_full_sort(length, top, levels):
    scores = np.random.default_rng(length).integers(0, levels, length).astype(np.float32)
    assert select_top_rows(scores, top).tolist() == sorted(np.flatnonzero(scores), key=lambda row: -scores[row])[:top]
