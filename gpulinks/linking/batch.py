"""`LinkInputs` as tensors on the CPU, and the integer sorts that build them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpulinks.linking.inputs import DESCRIPTION_FIELDS, LinkInputs, MarkupColumn
from gpulinks_kernels.ragged import SparseRows, compute_group_ids, compute_offsets, sum_by_group

Keys = NDArray[np.int64]


@dataclass(frozen=True)
class LinkBatch:
    """N images and P paragraphs. A slot is a (page, term) pair, so texts of different pages share no column."""

    image_offsets: Tensor
    """int64 [pages + 1]"""
    paragraph_offsets: Tensor
    """int64 [pages + 1]"""
    term_ids: Tensor
    """int64 [T] the unique term ids, sorted."""
    slot_terms: Tensor
    """int64 [slots] indexes into `term_ids`."""
    slot_pages: Tensor
    """int64 [slots] page indexes."""
    paragraphs: SparseRows
    """float64 [P, slots] term counts."""
    descriptions: SparseRows
    """float64 [N, slots] term counts."""
    field_counts: Tensor
    """float64 [entries of `descriptions`, len(DESCRIPTION_FIELDS)] each term count, split by field."""
    first_token_indexes: Tensor
    """int64 [entries of `descriptions`] the smallest token index of the term within any field."""
    token_texts: Tensor
    """int64 [tokens] each token's text index, in token order: descriptions are 0 to N - 1, and paragraphs follow."""
    token_slots: Tensor
    """int64 [tokens]"""
    markup: Tensor
    """int64 [N, len(MarkupColumn)]"""
    citations: Tensor
    """int64 [N, MAX_CITATIONS], padded with -1."""
    paragraph_features: Tensor
    """float64 [P, len(PARAGRAPH_FEATURES)]"""
    neighbors: Tensor
    """int64 [N, NEIGHBOR_COUNT] paragraph indexes within the page, padded with -1."""
    relations: Tensor
    """int32 [N, NEIGHBOR_COUNT] the flags of `neighbors`."""
    histograms: Tensor
    """float32 [N, V] visterm histograms, on any device."""

    @classmethod
    def from_inputs(cls, inputs: LinkInputs, histograms: Tensor) -> "LinkBatch":
        """Convert `inputs`, whose images have the float32 `histograms` [N, V], and count the terms of each text."""

        def to_tensor(array: NDArray[np.generic] | list[int]) -> Tensor:
            return torch.from_numpy(np.array(array, np.int64))

        image_offsets = compute_offsets(to_tensor([len(page.image_names) for page in inputs.pages]))
        paragraph_offsets = compute_offsets(to_tensor([len(page.paragraphs) for page in inputs.pages]))
        image_count, field_count = inputs.image_count, len(DESCRIPTION_FIELDS)
        field_offsets = to_tensor(inputs.description_terms.offsets)
        token_fields = compute_group_ids(field_offsets)
        token_paragraphs = compute_group_ids(to_tensor(inputs.paragraph_terms.offsets))
        token_texts = torch.cat([token_fields // field_count, token_paragraphs + image_count])
        token_ids = np.concatenate([inputs.description_terms.ids, inputs.paragraph_terms.ids])
        term_ids, token_terms = find_unique_keys(to_tensor(token_ids))
        text_pages = torch.cat([compute_group_ids(image_offsets), compute_group_ids(paragraph_offsets)])
        page_stride = max(len(term_ids), 1)
        slot_keys, token_slots = find_unique_keys((text_pages * page_stride).take(token_texts) + token_terms)
        term_counts, token_entries = count_tokens(token_slots, token_texts, image_count + inputs.paragraph_count)
        descriptions, paragraphs = term_counts.split_rows(image_count)
        slot_pages = slot_keys // page_stride

        entry_count, description_entries = len(descriptions.columns), token_entries[: len(token_fields)]
        field_cells = description_entries * field_count + token_fields % field_count
        field_counts = field_cells.bincount(minlength=entry_count * field_count)
        token_indexes = torch.arange(len(token_fields)) - field_offsets[token_fields]
        return cls(
            image_offsets,
            paragraph_offsets,
            term_ids,
            slot_terms=slot_keys - slot_pages * page_stride,
            slot_pages=slot_pages,
            paragraphs=paragraphs,
            descriptions=descriptions,
            field_counts=field_counts.view(entry_count, field_count).double(),
            first_token_indexes=token_indexes.new_zeros(entry_count).scatter_reduce(
                0, description_entries, token_indexes, "amin", include_self=False
            ),
            token_texts=token_texts,
            token_slots=token_slots,
            markup=to_tensor(inputs.markup),
            citations=to_tensor(inputs.citations),
            paragraph_features=torch.tensor(inputs.paragraph_features, dtype=torch.float64),
            neighbors=to_tensor(inputs.neighbors[..., 0]),
            relations=torch.tensor(inputs.neighbors[..., 1]),
            histograms=histograms,
        )

    @property
    def page_count(self) -> int:
        return len(self.image_offsets) - 1

    @cached_property
    def image_pages(self) -> Tensor:
        """int64 [N] the page index of each image."""
        return compute_group_ids(self.image_offsets)

    @cached_property
    def paragraph_pages(self) -> Tensor:
        """int64 [P] the page index of each paragraph."""
        return compute_group_ids(self.paragraph_offsets)

    @cached_property
    def paragraph_starts(self) -> Tensor:
        """int64 [N] the batch index of the first paragraph of each image's page."""
        return self.paragraph_offsets[self.image_pages]

    @cached_property
    def paragraph_counts(self) -> Tensor:
        """int64 [N] the paragraph count of each image's page."""
        return self.paragraph_offsets.diff()[self.image_pages]

    @property
    def positions(self) -> Tensor:
        """int64 [N] the number of paragraphs that precede each image on its page."""
        return self.markup[:, MarkupColumn.POSITION]

    @cached_property
    def required_candidates(self) -> Tensor:
        """int64 [N, c] each image's neighbors and citing paragraphs, as indexes within the page, padded with -1."""
        return torch.cat([self.neighbors, self.citations], 1)

    @cached_property
    def caption_lengths(self) -> Tensor:
        """float64 [N] the token count of each image's caption."""
        counts = self.field_counts[:, DESCRIPTION_FIELDS.index("caption")]
        return sum_by_group(compute_group_ids(self.descriptions.offsets), counts, len(self.descriptions))

    @cached_property
    def paragraph_frequency(self) -> Tensor:
        """float64 [slots] the number of paragraphs that contain each slot."""
        return self.paragraphs.columns.bincount(minlength=len(self.slot_terms)).double()

    @cached_property
    def description_frequency(self) -> Tensor:
        """float64 [slots] the number of descriptions that contain each slot."""
        return self.descriptions.columns.bincount(minlength=len(self.slot_terms)).double()

    @cached_property
    def paragraph_order(self) -> Tensor:
        """int64 [P] paragraph indexes sorted by a hash of their terms, which makes a fit independent of page order."""
        ids = self.term_ids[self.slot_terms].take(self.paragraphs.columns) >> 24
        entry_paragraphs = compute_group_ids(self.paragraphs.offsets)
        hashes = sum_by_group(entry_paragraphs, ids * self.paragraphs.values.long(), len(self.paragraphs))
        return hashes.argsort(stable=True)

    def compute_tf_itsf(self, counts: SparseRows) -> SparseRows:
        """Weight `counts`, which is `paragraphs` or `descriptions`, by equation 1. Shape and dtype are unchanged."""
        return counts.with_values(counts.values * self._itsf[counts.columns])

    @cached_property
    def _itsf(self) -> Tensor:
        has_description = (self.descriptions.offsets.diff() > 0).long()
        text_counts = self.paragraph_offsets.diff() + sum_by_group(self.image_pages, has_description, self.page_count)
        return (text_counts[self.slot_pages] / (self.paragraph_frequency + self.description_frequency)).log()


def count_tokens(token_columns: Tensor, token_texts: Tensor, text_count: int) -> tuple[SparseRows, Tensor]:
    """Count tokens by text and column, given int64 `token_columns` and `token_texts` [tokens].

    Returns float64 counts [text_count, columns] with each row sorted by column, and each token's int64 entry [tokens].
    """
    columns = token_columns.numpy()
    column_bits = int(columns.max(initial=0)).bit_length()
    cells, token_entries, counts = _group_keys(token_texts.numpy() << column_bits | columns)
    offsets = cells.searchsorted(np.arange(text_count + 1) << column_bits)
    rows = SparseRows(*map(torch.from_numpy, (offsets, cells & ((1 << column_bits) - 1), counts.astype(np.float64))))
    return rows, torch.from_numpy(token_entries)


def sort_keys(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Equivalent to `keys.sort(stable=True)` for int64 `keys` [n]."""
    sorted_keys, order = _sort_keys(keys.numpy())
    return torch.from_numpy(sorted_keys), torch.from_numpy(order)


def find_unique_keys(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Equivalent to `keys.unique(return_inverse=True)` for int64 `keys` [n]."""
    unique_keys, inverse, _ = _group_keys(keys.numpy())
    return torch.from_numpy(unique_keys), torch.from_numpy(inverse)


def _sort_keys(keys: Keys) -> tuple[Keys, Keys]:
    """NumPy's vectorized sort of (key, index) pairs packed into int64 is several times faster than a stable argsort."""
    index_bits = len(keys).bit_length()
    key_bits = max(int(keys.max(initial=0)), -int(keys.min(initial=0))).bit_length()
    dropped_bits = max(0, key_bits + index_bits - 63)
    packed = keys >> dropped_bits
    packed <<= index_bits
    packed |= np.arange(len(keys))
    packed.sort()
    order = packed & ((1 << index_bits) - 1)
    if not dropped_bits:
        packed >>= index_bits
        return packed, order
    # Packing drops the low bits of hashes, which rarely affect the order.
    sorted_keys = keys.take(order)
    if (sorted_keys[:-1] > sorted_keys[1:]).any():
        order = keys.argsort(kind="stable")
        sorted_keys = keys.take(order)
    return sorted_keys, order


def _group_keys(keys: Keys) -> tuple[Keys, Keys, Keys]:
    """Return the sorted unique `keys`, each key's index among them, and their counts."""
    sorted_keys, order = _sort_keys(keys)
    is_boundary = np.ones(len(keys) + 1, bool)
    np.not_equal(sorted_keys[1:], sorted_keys[:-1], out=is_boundary[1:-1])
    boundaries, inverse = np.flatnonzero(is_boundary), np.empty_like(keys)
    inverse[order] = is_boundary[:-1].cumsum() - 1
    return sorted_keys.take(boundaries[:-1]), inverse, np.diff(boundaries)
