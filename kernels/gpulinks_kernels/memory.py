"""Device memory capacity."""

import os
from pathlib import Path

import torch

_CGROUP_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")


def get_total_memory(device: torch.device) -> float:
    """Return the bytes that this process can use on `device`, or infinity if the system does not report them."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    if not hasattr(os, "sysconf"):
        return torch.inf
    limit = _CGROUP_LIMIT_PATH.read_text().strip() if _CGROUP_LIMIT_PATH.exists() else "max"
    return min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), torch.inf if limit == "max" else int(limit))
