import pytest
import torch

from gpulinks.linking.batch import find_unique_keys, sort_keys

GENERATOR = torch.Generator().manual_seed(0)
HASHES = torch.randint(-(2**63), 2**63 - 1, (50,), generator=GENERATOR)
KEYS = {
    "empty": [],
    "single": [7],
    "small": torch.randint(-9, 9, (500,), generator=GENERATOR).tolist(),
    "hashes": HASHES[torch.randint(50, (500,), generator=GENERATOR)].tolist(),
    "differing only in low bits": [2**62 + 1, 2**62, -(2**63), 2**62 + 1, 2**63 - 1, 2**62],
}


@pytest.mark.parametrize("keys", KEYS.values(), ids=KEYS)
def test_sort_and_unique_match_torch(keys):
    keys = torch.tensor(keys, dtype=torch.int64)
    assert all(map(torch.equal, sort_keys(keys), keys.sort(stable=True)))
    assert all(map(torch.equal, find_unique_keys(keys), keys.unique(return_inverse=True)))
