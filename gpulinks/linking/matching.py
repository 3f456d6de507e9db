"""Inner products of each image's description with the paragraphs of its page, through an inverted index."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpulinks.linking.batch import Keys, LinkBatch, count_tokens, find_unique_keys, sort_keys
from gpulinks_kernels.ragged import SparseRows, Tile, compute_group_ids, compute_offsets, sum_by_group

LONG_PAGE_THRESHOLD = 256
"""Above this paragraph count the default linker prunes terms and candidates. A power of two, like the tile widths."""
_KEY_SHIFT = 32
_LOW_MASK = (1 << _KEY_SHIFT) - 1


def build_inverted_index(paragraphs: SparseRows, column_mask: Tensor) -> SparseRows:
    """Transpose `paragraphs` [P, columns] to [columns, P], keeping the columns in the bool `column_mask` [columns]."""
    selected = column_mask.take(paragraphs.columns).nonzero()[:, 0]
    columns, order = sort_keys(paragraphs.columns.take(selected))
    offsets, entries = compute_offsets(columns.bincount(minlength=len(column_mask))), selected.take(order)
    return SparseRows(offsets, compute_group_ids(paragraphs.offsets).take(entries), paragraphs.values.take(entries))


def select_discriminative_terms(description_frequency: Tensor, paragraph_frequency: Tensor) -> Tensor:
    """Return bool [columns]: the columns that occur in a description and in at most `LONG_PAGE_THRESHOLD` paragraphs.

    Both frequencies are counts [columns].
    """
    return (description_frequency > 0) & (paragraph_frequency <= LONG_PAGE_THRESHOLD)


@dataclass(frozen=True)
class Matcher:
    """Sparse inner products. Each column belongs to one page, and the cost is linear in the shared columns."""

    descriptions: SparseRows
    """float64 [N, columns]"""
    postings: SparseRows
    """float64 [columns, P], from `build_inverted_index`."""

    def __call__(self, tile: Tile) -> Tensor:
        """Return float64 [n, w] inner products, or [n, w, C] if both matrices have C values per entry.

        Each row of `tile.columns` must be increasing.
        """
        height, width = tile.columns.shape
        columns = tile.columns.numpy()
        rows, paragraphs, products = self._multiply_entries(tile.rows)
        if (np.diff(columns) > 1).any():
            tile_keys = (np.arange(height)[:, None] << _KEY_SHIFT | columns & _LOW_MASK).ravel()
            pair_keys = rows << _KEY_SHIFT | paragraphs
            cells = tile_keys.searchsorted(pair_keys).clip(max=len(tile_keys) - 1)
            in_tile = tile_keys.take(cells) == pair_keys
            cells, products = cells[in_tile], products[in_tile]
        else:
            cells = (np.arange(height) * width - columns[:, 0]).take(rows) + paragraphs
        sums = [np.bincount(cells, values, height * width) for values in np.atleast_2d(products.T)]
        return torch.from_numpy(np.stack(sums, 1, dtype=np.float64).reshape(height, width, *products.shape[1:]))

    def find_top_paragraphs(self, image_indexes: Tensor, count: int) -> Tensor:
        """Return int64 [n, count]: the paragraphs with the largest inner products for int64 `image_indexes` [n].

        All products must be positive. Rows are padded with -1.
        """
        rows, paragraphs, products = map(torch.from_numpy, self._multiply_entries(image_indexes))
        pair_keys, pair_indexes = find_unique_keys(_pack_keys(rows, paragraphs))
        # Positive floats have the same order as their bit patterns.
        score_bits = sum_by_group(pair_indexes, products, len(pair_keys)).float().view(torch.int32).long()
        rows = pair_keys >> _KEY_SHIFT
        order = sort_keys(_pack_keys(rows, -1 - score_bits))[1]
        row_offsets = compute_offsets(rows.bincount(minlength=len(image_indexes)))
        ranks = torch.arange(len(rows)) - row_offsets.take(rows)
        top, selected = image_indexes.new_full((len(image_indexes), count), -1), (ranks < count).nonzero()[:, 0]
        top[rows[selected], ranks[selected]] = pair_keys[order[selected]] & _LOW_MASK
        return top

    def _multiply_entries(self, image_indexes: Tensor) -> tuple[Keys, Keys, NDArray[np.float64]]:
        """Return, per column shared by a description and a paragraph: (row of `image_indexes`, paragraph, product)."""
        queries, postings = self.descriptions, self.postings
        rows, query_entries = _list_entries(queries.offsets.numpy(), image_indexes.numpy())
        pairs, posting_entries = _list_entries(postings.offsets.numpy(), queries.columns.numpy().take(query_entries))
        products = queries.values.numpy().take(query_entries.take(pairs), 0)
        products *= postings.values.numpy().take(posting_entries, 0)
        return rows.take(pairs), postings.columns.numpy().take(posting_entries), products


def _list_entries(offsets: Keys, rows: Keys) -> tuple[Keys, Keys]:
    """Return, for each entry in `rows` of a CSR matrix, its index into `rows` and its index among all entries."""
    ends = offsets.take(rows + 1)
    lengths = ends - offsets.take(rows)
    row_indexes = np.arange(len(rows)).repeat(lengths)
    return row_indexes, np.arange(len(row_indexes)) + (ends - lengths.cumsum()).take(row_indexes)


def build_bigram_matcher(batch: LinkBatch, slot_idf: Tensor) -> Matcher:
    """Build a matcher of consecutive term pairs, such as full names.

    A bigram's weight grows with its terms' `slot_idf`, float64 [slots], and falls with its paragraph frequency.
    """
    slots, texts, stride = batch.token_slots, batch.token_texts, max(len(slot_idf), 1)
    is_shared = ((batch.description_frequency > 0) & (batch.paragraph_frequency > 0)).take(slots)
    starts = (is_shared[:-1] & is_shared[1:] & (texts[:-1] == texts[1:])).nonzero()[:, 0]
    bigrams, columns = find_unique_keys(slots.take(starts) * stride + slots.take(starts + 1))
    image_count = len(batch.descriptions)
    counts, _ = count_tokens(columns, texts.take(starts), image_count + len(batch.paragraphs))
    descriptions, paragraphs = counts.split_rows(image_count)
    description_frequency = descriptions.columns.bincount(minlength=len(bigrams))
    paragraph_frequency = paragraphs.columns.bincount(minlength=len(bigrams))
    bigram_idf = slot_idf[bigrams // stride] + slot_idf[bigrams % stride]
    weights = bigram_idf * paragraph_frequency.clamp_min(1).double().rsqrt()
    column_mask = select_discriminative_terms(description_frequency, paragraph_frequency)
    return Matcher(
        descriptions.with_values(descriptions.values.sqrt() * weights[descriptions.columns]),
        build_inverted_index(paragraphs.with_values(paragraphs.values.sign()), column_mask),
    )


def _pack_keys(high: Tensor, low: Tensor) -> Tensor:
    """Return int64 keys that sort by (`high`, `low`), with negative `low` values after all others."""
    return high << _KEY_SHIFT | low & _LOW_MASK
