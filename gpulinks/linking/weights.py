"""The default linker's pretrained weights. scripts/fit_link_weights.py fits them and writes weights.json."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files

import torch
from torch import Tensor

from gpulinks.linking.content import PAIR_FEATURES, RELEVANCE_FEATURES
from gpulinks.linking.relations import RELATION_FEATURES

WEIGHT_NAMES = {
    "content": PAIR_FEATURES,
    "sharing_logit": ("value",),
    "displacement_logit": ("value",),
    "local": ("text", "coverage_margin"),
    "side_log_odds": ("usual", "either", "unusual"),
    "relations": tuple(RELATION_FEATURES),
    "arrangement": ("trailing_images", "side_votes"),
    "relevance": RELEVANCE_FEATURES,
}
"""The keys of weights.json: the fields of `LinkWeights`, each with the names of its entries."""


@dataclass(frozen=True)
class LinkWeights:
    """All tensors are float64 vectors, with the entries that `WEIGHT_NAMES` lists."""

    content: Tensor
    sharing_logit: Tensor
    """The logit of the factor that multiplies a paragraph's probability when another image is linked to it."""
    displacement_logit: Tensor
    """The logit of the probability that one image is far from its paragraph, whatever its page's layout type."""
    local: Tensor
    """The weights of content in the choice between nearby paragraphs."""
    side_log_odds: Tensor
    """For a neighbor on the side that the layout type uses, on either side under `beside`, and on the other side."""
    relations: Tensor
    arrangement: Tensor
    """The weights of a page's image positions as evidence for `detached` and for `precedes`."""
    relevance: Tensor

    @classmethod
    def load_pretrained(cls) -> "LinkWeights":
        """Load the package's weights.json."""
        return cls.from_dict(json.loads(files("gpulinks.linking").joinpath("weights.json").read_bytes()))

    @classmethod
    def from_dict(cls, values: Mapping[str, Mapping[str, float]]) -> "LinkWeights":
        """Build the weights from `values`, which has the keys of weights.json."""
        rows = {field: [values[field][name] for name in names] for field, names in WEIGHT_NAMES.items()}
        return cls(**{field: torch.tensor(row, dtype=torch.float64) for field, row in rows.items()})

    def to_dict(self) -> dict[str, dict[str, float]]:
        """Invert `from_dict`."""
        return {
            field: dict(zip(names, getattr(self, field).tolist(), strict=True)) for field, names in WEIGHT_NAMES.items()
        }
