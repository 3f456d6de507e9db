"""One message-passing step in Triton. Each program makes two passes over its rows, the second mostly from cache."""

import torch
import triton
import triton.language as tl

from gpulinks_kernels.affinity.messages import MAX_AVAILABILITY, Messages, SelfMessages
from gpulinks_kernels.launch import Tile, launch_kernel

# One large program per multiprocessor keeps the rows in flight within the L2 cache.
DENSE_TILE = Tile(rows=1, columns=4096, warps=32)
SPARSE_TILE = Tile(rows=16, columns=32, warps=4)
_MAX_AVAILABILITY = tl.constexpr(MAX_AVAILABILITY)
_NEG_INF = tl.constexpr(float("-inf"))


class TritonMessages(Messages):
    def update_messages(self, support: torch.Tensor, self_scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        point_count, edges = len(self_scores), self.edges
        tile, scale = DENSE_TILE if edges.columns is None else SPARSE_TILE, self.compute_fixed_point_scale(point_count)
        max_scores, positive_sums = torch.empty_like(self_scores), torch.zeros_like(self_scores, dtype=torch.int64)
        tensors = (edges.similarity, self.responsibility, self.availability, edges.offsets, edges.columns)
        point_arguments = (support, self_scores, max_scores, positive_sums, point_count, float(self.damping), scale)
        launch_kernel(
            _update_messages,
            lambda rows, _: (triton.cdiv(point_count, rows),),
            [tile],
            *tensors,
            *point_arguments,
        )
        return max_scores, positive_sums.float() / scale


create_messages, create_self_messages = TritonMessages, SelfMessages


@triton.jit
def _update_messages(
    similarity: tl.tensor,
    responsibility: tl.tensor,
    availability: tl.tensor,
    offsets: tl.tensor,
    columns: tl.tensor,
    support: tl.tensor,
    self_scores: tl.tensor,
    max_scores: tl.tensor,
    positive_sums: tl.tensor,
    point_count: int,
    damping: float,
    scale: float,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    is_row = row < point_count
    if columns is None:
        start, length, max_length = row * point_count, point_count, point_count
    else:
        start = tl.load(offsets + row, is_row, 0)
        length = (tl.load(offsets + row + 1, is_row, 0) - start).to(tl.int32)
        max_length = tl.max(length)
    first = tl.full((ROWS, COLUMNS), _NEG_INF, tl.float32)
    second, max_indexes = first, tl.full((ROWS, COLUMNS), -1, tl.int32)
    for block_start in range(0, max_length, COLUMNS):
        index = block_start + tl.arange(0, COLUMNS)[None, :]
        edge, is_edge = start + index, is_row & (index < length)
        column = tl.broadcast_to(index, (ROWS, COLUMNS)) if columns is None else tl.load(columns + edge, is_edge, 0)
        a_undamped = tl.load(support + column, is_edge, 0.0) - tl.maximum(
            tl.load(responsibility + edge, is_edge, 0.0), 0.0
        )
        a_values = tl.load(availability + edge, is_edge, _NEG_INF, eviction_policy="evict_first")
        a_values = a_values * damping + tl.minimum(a_undamped, _MAX_AVAILABILITY) * (1 - damping)
        tl.store(availability + edge, a_values, is_edge, eviction_policy="evict_first")
        score = a_values + tl.load(similarity + edge, is_edge, 0.0)
        second = tl.maximum(second, tl.minimum(first, score))
        first, max_indexes = tl.maximum(first, score), tl.where(score > first, index, max_indexes)
    row_max = tl.max(first, 1, keep_dims=True)
    argmax = tl.max(tl.where(first == row_max, max_indexes, -1), 1, keep_dims=True)
    second_max = tl.max(tl.where(max_indexes == argmax, second, first), 1, keep_dims=True)
    tl.store(max_scores + row, row_max, is_row)
    self_score = tl.load(self_scores + row, is_row, 0.0)
    tl.debug_barrier()  # No thread may overwrite a responsibility that another has yet to read.
    # Iterate in reverse, starting with the most recently cached block.
    for processed in range(0, max_length, COLUMNS):
        index = (max_length - 1) // COLUMNS * COLUMNS - processed + tl.arange(0, COLUMNS)[None, :]
        edge, is_edge = start + index, is_row & (index < length)
        column = tl.broadcast_to(index, (ROWS, COLUMNS)) if columns is None else tl.load(columns + edge, is_edge, 0)
        competing_max = tl.maximum(tl.where(index == argmax, second_max, row_max), self_score)
        increment = tl.load(similarity + edge, is_edge, 0.0, eviction_policy="evict_first") - competing_max
        r_values = tl.load(responsibility + edge, is_edge, 0.0) * damping + increment * (1 - damping)
        tl.store(responsibility + edge, r_values, is_edge, eviction_policy="evict_first")
        # Few responsibilities are positive, so few atomics are issued.
        fixed_point = (tl.maximum(r_values, 0.0) * scale).to(tl.int64)
        tl.atomic_add(positive_sums + column, fixed_point, is_edge & (r_values > 0), sem="relaxed")
