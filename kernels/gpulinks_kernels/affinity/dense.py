"""Dense similarity matrices: duplicate detection and exemplar assignment."""

import torch

from gpulinks_kernels.affinity.messages import Edges
from gpulinks_kernels.affinity.values import (
    DUPLICATE_TOLERANCE,
    MAX_OUTLIER_RATIO,
    check_max_similarity,
    get_chunk_size,
    normalize_values,
)
from gpulinks_kernels.errors import TooLargeError
from gpulinks_kernels.memory import get_total_memory

_PROBE_COLUMNS = 16


class DenseGraph:
    """A similarity matrix, stored as contiguous float32 `values` [n, n] that are scaled by 2**`exponent`."""

    def __init__(self, similarity: torch.Tensor) -> None:
        point_count = len(similarity)
        is_zero_copy = similarity.dtype == torch.float32 and similarity.is_contiguous()
        required_bytes = 4 * point_count**2 * (3 if is_zero_copy else 4)
        available_bytes = get_total_memory(similarity.device)
        if required_bytes > available_bytes:
            raise TooLargeError(
                f"dense affinity propagation on {point_count:,} points needs {required_bytes / 1e9:,.1f} GB, "
                f"and {similarity.device} has {available_bytes / 1e9:,.1f} GB. "
                "Pass a sparse matrix of each point's nearest neighbors instead (see neighbour_graph)"
            )
        self.values, self.exponent = normalize_values(similarity)
        self.point_count = point_count
        self._chunk_rows = max(1, get_chunk_size(similarity.device) // point_count)

    def find_duplicates(self) -> torch.Tensor:
        """Return the lowest index among each point's duplicates, int64 [n].

        A duplicate has the maximum similarity in the point's row, and its own row is equal within the tolerance.
        """
        points = torch.arange(self.point_count, device=self.values.device)
        row_maxima = self.values.amax(1)
        check_max_similarity(row_maxima)
        probes = self.values[:, :: max(1, self.point_count // _PROBE_COLUMNS)].nan_to_num(neginf=0)
        largest = probes.abs().topk(3 if self.point_count >= _PROBE_COLUMNS else 1).values
        tolerance = DUPLICATE_TOLERANCE * largest[:, 0]
        row_tolerance = torch.minimum(tolerance, DUPLICATE_TOLERANCE * MAX_OUTLIER_RATIO * largest[:, -1])
        representatives = points.clone()
        for rows in self._find_duplicate_candidates(probes, tolerance).split(self._chunk_rows):
            block = self.values[rows]
            matches = (block >= row_maxima[rows, None] - tolerance[rows, None]).byte().argmax(1)
            is_equal = (block == self.values[matches]) | (
                (block - self.values[matches]).abs() <= row_tolerance[rows, None]
            )
            for diagonal_column in (rows, matches):
                is_equal.scatter_(1, diagonal_column[:, None], True)
            representatives[rows] = torch.where(is_equal.all(1) & (matches < rows), matches, rows)
        return representatives

    @staticmethod
    def _find_duplicate_candidates(probes: torch.Tensor, tolerance: torch.Tensor) -> torch.Tensor:
        """Return the points that are within `tolerance` of another in most columns of `probes`, sorted separately."""
        sorted_probes, order = probes.sort(0)
        is_close = sorted_probes.diff(dim=0) <= tolerance[order[1:]]
        padding = is_close.new_zeros((1, probes.shape[1]))
        has_close_value = torch.cat([padding, is_close]) | torch.cat([is_close, padding])
        close_counts = torch.empty_like(has_close_value).scatter_(0, order, has_close_value).sum(1)
        # The columns of the point and of its duplicate may hold a preference instead of a similarity.
        return (close_counts >= probes.shape[1] - 2).nonzero()[:, 0]

    def merge_duplicates(self, unique_indexes: torch.Tensor, inverse_indexes: torch.Tensor) -> "DenseGraph":
        """Return the submatrix of the int64 `unique_indexes` [m]. `inverse_indexes` is used only by `SparseGraph`."""
        return DenseGraph(self.values[unique_indexes[:, None], unique_indexes])

    def get_edges(self) -> Edges:
        diagonal = torch.arange(self.point_count, device=self.values.device) * (self.point_count + 1)
        return Edges(self.values, diagonal)

    def assign_exemplars(self, exemplars: torch.Tensor, preference: torch.Tensor) -> torch.Tensor:
        """Return each point's exemplar, int64 [n], given int64 `exemplars` [c] and float32 `preference` [n].

        Each cluster's exemplar is first replaced by its most central member.
        """
        assignment = self._find_nearest_exemplars(exemplars)
        centrality = preference.clone()
        # With points sorted by cluster, the clusters of a range of rows occupy one contiguous range of columns.
        clusters, order = assignment.sort(stable=True)
        starts, ends = (torch.searchsorted(clusters, clusters, right=right).tolist() for right in (False, True))
        for top in range(0, self.point_count, self._chunk_rows):
            rows = order[top : top + self._chunk_rows, None]
            columns = order[starts[top] : ends[top + len(rows) - 1]]
            is_same_cluster = (assignment[rows] == assignment[columns]) & (rows != columns)
            # Pairs from different clusters all read entry 0, which stays in cache.
            similarities = self.values.take((rows * self.point_count + columns) * is_same_cluster)
            centrality.index_add_(0, columns, torch.where(is_same_cluster, similarities, 0).sum(0))
        by_centrality = centrality.argsort(descending=True, stable=True)
        rank = torch.arange(self.point_count, device=assignment.device)
        best_ranks = torch.full_like(rank, self.point_count).scatter_reduce_(0, assignment[by_centrality], rank, "amin")
        return self._find_nearest_exemplars(by_centrality[best_ranks[best_ranks < self.point_count]])

    def _find_nearest_exemplars(self, exemplars: torch.Tensor) -> torch.Tensor:
        """Return each point's most similar exemplar. A point with no edge to an exemplar is assigned to itself."""
        blocks = self.values.split(max(1, get_chunk_size(exemplars.device) // len(exemplars)))
        maxima = [block.gather(1, exemplars.expand(len(block), -1)).max(1) for block in blocks]
        is_own_exemplar = (
            torch.cat([block_max.values for block_max in maxima]).isneginf().index_fill_(0, exemplars, True)
        )
        nearest = exemplars[torch.cat([block_max.indices for block_max in maxima])]
        return torch.where(is_own_exemplar, torch.arange(self.point_count, device=exemplars.device), nearest)
