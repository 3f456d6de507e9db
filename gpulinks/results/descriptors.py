"""The descriptor index: nearest-neighbor search over a run's images, by their descriptors."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from upath import UPath

from gpulinks.results.postings import Block, BlockWriter, RankedRows, map_blocks, select_top_rows

BLOCK_IMAGES = 1 << 19
# Rows per block that are preselected by Hamming distance of their sign bits (16 bytes per image), then rescored.
_CANDIDATE_COUNT = 2048
_INT8_SCALE = 127


class DescriptorIndex:
    def __init__(self, directory: UPath, image_count: int) -> None:
        self.blocks = map_blocks(directory, image_count, lambda block: block["shape"][0])

    def find_nearest(
        self, descriptor: NDArray[np.floating], top: int, mask: NDArray[np.bool_] | None = None
    ) -> RankedRows:
        """Return the `top` rows in `mask` nearest to the unit vector `descriptor` [D], and their positive cosines."""
        query, signs = descriptor.astype(np.float32), _pack_signs(descriptor[None])
        rows, cosines, start = [np.empty(0, np.intp)], [np.empty(0, np.float32)], 0
        for block in self.blocks:
            vectors = block["vectors"].reshape(block["shape"])
            equal_bits = np.bitwise_count(block["signs"].reshape(len(signs), -1) ^ ~signs).sum(axis=0, dtype=np.float32)
            if mask is not None:
                equal_bits *= mask[start : start + len(vectors)]
            candidates = select_top_rows(equal_bits, max(_CANDIDATE_COUNT, top))
            rows.append(start + candidates)
            cosines.append(vectors[candidates] @ query / _INT8_SCALE)
            start += len(vectors)
        best = select_top_rows(np.concatenate(cosines), top)
        return np.concatenate(rows)[best], np.concatenate(cosines)[best].clip(max=1)


def write_descriptor_index(directory: UPath, descriptors: Iterable[NDArray[np.floating]]) -> None:
    """`descriptors` yields batches of unit vectors [N, D] in row order. D must be a multiple of 64."""
    writer = BlockWriter(directory, BLOCK_IMAGES, _build_block)
    for batch in descriptors:
        writer.add_item(np.rint(batch.astype(np.float32) * _INT8_SCALE).astype(np.int8), len(batch))
    writer.flush()


def _build_block(batches: list[NDArray[np.int8]]) -> Block:
    vectors = np.concatenate(batches)
    return {"vectors": vectors, "signs": _pack_signs(vectors), "shape": np.array(vectors.shape)}


def _pack_signs(vectors: NDArray) -> NDArray[np.uint64]:
    """[N, D] -> uint64 [D / 64, N]."""
    return np.packbits(vectors > 0, axis=1).view("<u8").T
