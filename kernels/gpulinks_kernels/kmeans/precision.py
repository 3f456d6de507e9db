"""The conversion of points to float32, without losing small differences or letting their squares underflow."""

import math
from dataclasses import dataclass

import torch

from gpulinks_kernels.kmeans.definition import find_origin

# Below this magnitude, the square of a float32 difference can be subnormal.
_MIN_MAGNITUDE = 2.0**-36


@dataclass(frozen=True)
class Float32Transform:
    """Maps x to (x - origin) * scale. For ordinary float32 points it is the identity and copies nothing."""

    origin: torch.Tensor | None
    scale: float

    @classmethod
    def fit(cls, reference: torch.Tensor, points: torch.Tensor) -> "Float32Transform":
        """Center float64 input on the rows `reference` [m, D], and scale it if they and `points` [N, D] are tiny."""
        is_float64 = torch.float64 in (reference.dtype, points.dtype)
        origin, magnitude = find_origin(reference.double()) if is_float64 else None, 0.0
        for rows in (reference[-8:], reference, points):
            magnitude = max(magnitude, float((rows.float() if origin is None else rows - origin).abs().max()))
            if not magnitude < _MIN_MAGNITUDE:
                return cls(origin, 1.0)
        return cls(origin, 2.0 ** min(-math.frexp(magnitude)[1], 1000))

    def convert_rows(self, rows: torch.Tensor) -> torch.Tensor:
        rows = rows.detach() if self.origin is None else rows.detach() - self.origin
        return (rows if self.scale == 1 else rows.double() * self.scale).float().contiguous()

    def restore_rows(self, rows: torch.Tensor) -> torch.Tensor:
        if self.origin is not None:
            return rows.double() / self.scale + self.origin
        return rows if self.scale == 1 else (rows.double() / self.scale).float()

    def restore_squares(self, squares: torch.Tensor) -> torch.Tensor:
        return squares if self.scale == 1 else (squares.double() / self.scale / self.scale).float()
