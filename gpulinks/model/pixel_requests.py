"""The inputs and outputs of a model's pixel work, as named arrays with one row per image. Imports no torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from gpulinks.model.batches import Batch

Arrays = dict[str, np.ndarray]


class ArraySpec(NamedTuple):
    shape: tuple[int, ...]
    """Of one row."""
    dtype: str


@dataclass(frozen=True, slots=True)
class PixelRequest:
    """U unique images or, if `is_text`, U texts for the text encoder of `vision.clip`."""

    arrays: Arrays
    """Entries of `PixelModel.input_specs`."""
    encoded: list[bytes | None]
    """[U]: the image file, where the device decoder or a face detector needs it."""
    deferred_sizes: list[tuple[int, int] | None]
    """[U]: the width and height of each image that is still to be decoded on the device."""
    needs_histograms: bool = False
    is_text: bool = False

    @classmethod
    def from_batch(cls, batch: Batch, needs_histograms: bool = False) -> "PixelRequest":
        assert batch.pixels is not None
        widths, heights = (batch.images[name].to_numpy()[batch.unique_rows].tolist() for name in ("width", "height"))
        sizes = zip(widths, heights, strict=True)
        deferred_sizes = [size if flag else None for size, flag in zip(sizes, batch.needs_decoding, strict=True)]
        arrays = {"pixels": batch.pixels} | ({} if batch.crops is None else {"crops": batch.crops})
        return cls(arrays, batch.encoded, deferred_sizes, needs_histograms)

    @classmethod
    def from_tokens(cls, tokens: np.ndarray) -> "PixelRequest":
        return cls({"tokens": tokens}, [None] * len(tokens), [None] * len(tokens), is_text=True)

    def __len__(self) -> int:
        return len(self.encoded)

    def __getitem__(self, rows: slice) -> "PixelRequest":
        arrays = slice_arrays(self.arrays, rows)
        return PixelRequest(arrays, self.encoded[rows], self.deferred_sizes[rows], self.needs_histograms, self.is_text)

    def select_output_specs(self, specs: Mapping[str, ArraySpec]) -> dict[str, ArraySpec]:
        if self.is_text:
            return {"embeddings": specs["embeddings"]}
        return {name: spec for name, spec in specs.items() if self.needs_histograms or name != "histograms"}


class PixelBackend(Protocol):
    """`PixelModel`, or the client of a device server that holds one."""

    def submit_request(self, request: PixelRequest) -> Callable[[], Arrays]:
        """Return a function that waits for the entries of `PixelModel.output_specs`. `request` is not kept."""


def allocate_arrays(specs: Mapping[str, ArraySpec], row_count: int) -> Arrays:
    return {name: np.empty((row_count, *spec.shape), spec.dtype) for name, spec in specs.items()}


def slice_arrays(arrays: Arrays, rows: slice) -> Arrays:
    return {name: array[rows] for name, array in arrays.items()}
