"""Sparse neighbor graphs: construction, duplicate detection and exemplar assignment, all processed in chunks."""

import warnings
from collections.abc import Iterator
from itertools import pairwise

import torch

from gpulinks_kernels.affinity.messages import Edges
from gpulinks_kernels.affinity.values import (
    DUPLICATE_TOLERANCE,
    MAX_OUTLIER_RATIO,
    check_max_similarity,
    get_chunk_size,
    normalize_values,
    sample_sorted,
)
from gpulinks_kernels.checks import check_matrix, describe_value
from gpulinks_kernels.errors import TensorError

# torch warns once per process that "CSR support is in beta". That happens here, because `catch_warnings` is not
# thread-safe and an import runs in one thread.
with warnings.catch_warnings(action="ignore", category=UserWarning):
    torch.zeros(1, 1, device="cpu").to_sparse_csr()


def neighbour_graph(neighbors: torch.Tensor, similarities: torch.Tensor) -> torch.Tensor:
    """Build a sparse CSR matrix [n, n] from integer `neighbors` [n, k] and their `similarities` [n, k].

    -1 in `neighbors` is padding. The values are float32, or float64 if `similarities` is.
    """
    check_matrix(neighbors, "neighbors", "[n, k]")
    check_matrix(similarities, "similarities", "[n, k]")
    point_count = len(neighbors)
    if neighbors.is_floating_point() or neighbors.shape != similarities.shape:
        raise TensorError(f"neighbors must be integers with the shape of similarities, got {describe_value(neighbors)}")
    if neighbors.numel() and int(neighbors.max()) >= point_count:
        raise TensorError(f"neighbors must be below the point count {point_count}, got {int(neighbors.max())}")
    index_dtype = torch.int32 if neighbors.numel() < 2**31 else torch.int64
    offsets = neighbors.new_zeros(point_count + 1, dtype=index_dtype)
    columns = neighbors.new_empty(neighbors.numel(), dtype=index_dtype)
    values = similarities.new_empty(neighbors.numel(), dtype=torch.promote_types(similarities.dtype, torch.float32))
    chunk_rows = max(1, get_chunk_size(neighbors.device) // max(1, neighbors.shape[1]))
    for first in range(0, point_count, chunk_rows):
        sorted_neighbors, order = neighbors[first : first + chunk_rows].sort(dim=1, stable=True)
        is_edge = sorted_neighbors >= 0
        is_edge[:, 1:] &= sorted_neighbors[:, 1:] != sorted_neighbors[:, :-1]
        last = first + len(sorted_neighbors)
        offsets[first + 1 : last + 1] = offsets[first] + is_edge.sum(1).cumsum(0)
        columns[offsets[first] : offsets[last]] = sorted_neighbors[is_edge]
        values[offsets[first] : offsets[last]] = similarities[first:last].gather(1, order)[is_edge]
    edge_count = int(offsets[-1])
    return torch.sparse_csr_tensor(
        offsets, columns[:edge_count], values[:edge_count], (point_count, point_count), check_invariants=False
    )


class SparseGraph:
    """A CSR similarity matrix: int64 `offsets` [n + 1], int32 `columns` [edges] and float32 `values` [edges].

    The values are scaled by 2**`exponent`.
    """

    def __init__(self, offsets: torch.Tensor, columns: torch.Tensor, values: torch.Tensor) -> None:
        self.offsets, self.columns = offsets.long(), columns.int()
        self.values, self.exponent = normalize_values(values)
        self.point_count = len(offsets) - 1

    @classmethod
    def from_tensor(cls, similarity: torch.Tensor) -> "SparseGraph":
        """Convert a sparse COO or CSR tensor [n, n]."""
        rows = similarity.to_sparse_csr()
        columns = rows.col_indices().contiguous()
        if len(columns) and not 0 <= int(columns.min()) <= int(columns.max()) < len(rows):
            raise TensorError(f"similarity has a column index outside [0, {len(rows)})")
        return cls(rows.crow_indices().contiguous(), columns, rows.values())

    def _iter_chunks(self) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
        """Yield slices of edges that cover whole rows, with the int64 row and column index of each edge."""
        chunk_starts = torch.arange(0, len(self.values), get_chunk_size(self.values.device), device=self.values.device)
        for first, last in pairwise([*torch.searchsorted(self.offsets, chunk_starts).tolist(), self.point_count]):
            edge_slice = slice(int(self.offsets[first]), int(self.offsets[last]))
            yield (
                edge_slice,
                torch.repeat_interleave(self.offsets[first : last + 1].diff()) + first,
                self.columns[edge_slice].long(),
            )

    def find_duplicates(self) -> torch.Tensor:
        """Return the lowest index among each point's duplicates, int64 [n].

        Duplicates are connected by edges of the graph's maximum similarity, and have the same mean edge similarity.
        """
        representatives = torch.arange(self.point_count, device=self.values.device)
        if not len(sampled := sample_sorted(self.values)):
            check_max_similarity(self.values)
            return representatives
        max_similarity = self.values.max()
        check_max_similarity(max_similarity)
        magnitude = min(abs(float(sampled[0])), MAX_OUTLIER_RATIO * abs(float(sampled[len(sampled) // 16])))
        tolerance = DUPLICATE_TOLERANCE * max(magnitude, abs(float(max_similarity)))
        mean_similarity = torch.segment_reduce(self.values, "mean", offsets=self.offsets, initial=0)
        pairs = []
        for edge_slice, rows, columns in self._iter_chunks():
            max_edges = ((self.values[edge_slice] >= max_similarity - tolerance) & (rows != columns)).nonzero()[:, 0]
            pair = torch.stack([rows[max_edges], columns[max_edges]])
            pairs.append(pair[:, (mean_similarity[pair[0]] - mean_similarity[pair[1]]).abs() <= tolerance].int())
        changed = True
        while changed:
            previous = representatives.clone()
            for pair in pairs:
                endpoints = representatives[pair]
                representatives.scatter_reduce_(0, endpoints.amax(0), endpoints.amin(0), "amin")
            representatives = representatives[representatives]
            changed = not torch.equal(representatives, previous)
        return representatives

    def merge_duplicates(self, unique_indexes: torch.Tensor, inverse_indexes: torch.Tensor) -> "SparseGraph":
        """Return the rows `unique_indexes` (int64 [m]), with one edge to each group of duplicates.

        `inverse_indexes` (int64 [n]) maps each point to its new index.
        """
        is_unique = torch.zeros_like(inverse_indexes, dtype=torch.bool).index_fill_(0, unique_indexes, True)
        has_duplicates = torch.bincount(inverse_indexes)[inverse_indexes] > 1
        offsets = inverse_indexes.new_zeros(len(unique_indexes) + 1)
        new_columns, new_values, edge_count = torch.empty_like(self.columns), torch.empty_like(self.values), 0
        for edge_slice, rows, columns in self._iter_chunks():
            keep_edge = is_unique[rows]
            repeat_candidates = (keep_edge & has_duplicates[columns]).nonzero()[:, 0]
            rows, columns = inverse_indexes[rows], inverse_indexes[columns]
            keys, order = (rows[repeat_candidates] * len(unique_indexes) + columns[repeat_candidates]).sort(stable=True)
            keep_edge[repeat_candidates[order[1:][keys[1:] == keys[:-1]]]] = False
            rows = rows[keep_edge]
            offsets.index_add_(0, rows + 1, torch.ones_like(rows))
            target = slice(edge_count, edge_count + len(rows))
            new_columns[target], new_values[target], edge_count = (
                columns[keep_edge],
                self.values[edge_slice][keep_edge],
                target.stop,
            )
        return SparseGraph(offsets.cumsum(0), new_columns[:edge_count], new_values[:edge_count])

    def get_edges(self) -> Edges:
        diagonal_indexes = [
            (rows == columns).nonzero()[:, 0] + edge_slice.start for edge_slice, rows, columns in self._iter_chunks()
        ]
        return Edges(self.values, torch.cat([self.offsets[:0], *diagonal_indexes]), self.offsets, self.columns)

    def assign_exemplars(self, exemplars: torch.Tensor, preference: torch.Tensor) -> torch.Tensor:
        """Return each point's most similar exemplar, int64 [n].

        `exemplars` is int64 [c] and `preference` float32 [n]. A point with no edge to an exemplar is assigned to
        itself.
        """
        assignment = torch.arange(self.point_count, device=exemplars.device)
        is_exemplar = torch.zeros_like(assignment, dtype=torch.bool).index_fill_(0, exemplars, True)
        max_similarity = torch.full_like(preference, -torch.inf)
        for edge_slice, rows, columns in self._iter_chunks():
            is_candidate = is_exemplar[columns] & ~is_exemplar[rows] & (self.values[edge_slice] > -torch.inf)
            candidates = is_candidate.nonzero()[:, 0]
            rows, columns, values = rows[candidates], columns[candidates], self.values[edge_slice][candidates]
            is_max = values == max_similarity.scatter_reduce_(0, rows, values, "amax")[rows]
            assignment.scatter_reduce_(0, rows[is_max], columns[is_max], "amin", include_self=False)
        return assignment
