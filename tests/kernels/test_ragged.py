import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpulinks_kernels.ragged import SparseRows, compute_group_ids, compute_offsets, expand_ranges, iter_tiles
from tests.support.backends import to_sparse_rows

SHAPES = st.lists(st.tuples(st.integers(0, 20), st.integers(0, 70)), max_size=8)


def make_offsets(shapes):
    return compute_offsets(torch.tensor(shapes, dtype=torch.int64).view(-1, 2).T[0]), compute_offsets(
        torch.tensor([width for _, width in shapes], dtype=torch.int64)
    )


def to_dense(rows: SparseRows, width):
    return torch.zeros(len(rows), width).index_put((compute_group_ids(rows.offsets), rows.columns), rows.values.float())


def test_expand_ranges_concatenates_ranges():
    range_ids, elements = expand_ranges(torch.tensor([5, 9, 2**40]), torch.tensor([2, 0, 3]))
    assert range_ids.tolist() == [0, 0, 2, 2, 2]
    assert elements.tolist() == [5, 6, 2**40, 2**40 + 1, 2**40 + 2]


def test_sparse_rows_match_dense_matrix():
    matrix = torch.tensor([[0.0, 3, 4], [0, 0, 0], [2, 0, 0]])
    rows, other = to_sparse_rows(matrix), torch.arange(6.0).view(3, 2)
    assert torch.equal(rows @ other, matrix @ other)
    assert torch.equal(to_dense(rows.transpose_matrix(3), 3), matrix.T)
    assert torch.equal(to_dense(rows.take(torch.tensor([2, 0, 0])), 3), matrix[[2, 0, 0]])
    assert [to_dense(part, 3).tolist() for part in rows.split_rows(1)] == [matrix[:1].tolist(), matrix[1:].tolist()]
    assert to_dense(rows.normalize_rows(), 3).flatten().tolist() == pytest.approx([0, 0.6, 0.8, 0, 0, 0, 1, 0, 0])


@given(SHAPES, st.sampled_from([1, 300, 1 << 16]))
def test_tiles_cover_each_pair_of_a_page_once(shapes, max_pairs):
    row_offsets, column_offsets = make_offsets(shapes)
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.rand(int(offsets[-1]), 2, 3, generator=generator) for offsets in (row_offsets, column_offsets))
    actual = torch.zeros(len(left), len(right), 2)
    for tile in iter_tiles(row_offsets, column_offsets, max_pairs):
        products = tile.compute_products(left[tile.rows], right)
        actual.index_put_((tile.rows[:, None], tile.columns), products, accumulate=True)
    same_page = compute_group_ids(row_offsets)[:, None] == compute_group_ids(column_offsets)
    torch.testing.assert_close(actual, torch.einsum("ikd,jkd->ijk", left, right) * same_page[..., None])


def test_large_page_is_split_and_adds_no_padding_to_other_pages():
    page_tiles = list(iter_tiles(*make_offsets([(3, 12), (5000, 5000), (2, 30)])))
    assert max(tile.columns.numel() for tile in page_tiles) <= 1 << 16
    assert sum(tile.columns.numel() for tile in page_tiles) == 3 * 12 + 5000 * 5000 + 2 * 30
