"""Compile every tile of every Triton kernel for a GPU that need not be present, and print one JSON line for each.

Run it in a separate process, without TRITON_INTERPRET: python compile_kernels.py CAPABILITY [COLUMN_COUNT ...]
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from gpulinks_kernels.affinity import gpu as affinity
from gpulinks_kernels.affinity import neighbour_graph
from gpulinks_kernels.affinity.dense import DenseGraph
from gpulinks_kernels.affinity.sparse import SparseGraph
from gpulinks_kernels.gabor import gpu as gabor
from gpulinks_kernels.kmeans import gpu as kmeans
from gpulinks_kernels.kmeans import gpu_half, gpu_sums
from gpulinks_kernels.neighbours import gpu as neighbours
from gpulinks_kernels.neighbours.approximate import _pack_points

target = GPUTarget("cuda", int(sys.argv[1]), 32)
triton.runtime.driver.set_active(
    SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
)


def compile_kernel(kernel, *arguments, **options):
    compiled = kernel.warmup(*arguments, grid=(1,), **options)
    ptx = compiled.asm["ptx"]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "kernel.ptx").write_text(ptx)
        architecture = re.search(r"\.target (\w+)", ptx)[1]
        command = [triton.knobs.nvidia.ptxas.path, "-v", f"--gpu-name={architecture}", "kernel.ptx"]
        log = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True).stderr
    return {
        "kernel": kernel.__name__,
        "registers": int(re.search(r"Used (\d+) registers", log)[1]),
        "spilled": sum(map(int, re.findall(r"(\d+) bytes spill", log))),
        "shared": compiled.metadata.shared,
        "tensor_cores": bool(re.search(r"mma\.sync|wgmma\.mma_async", ptx)),
        "options": options,
    }


def launch_each_tile(kernel, compute_grid, tiles, *arguments, autotune=False, **constants):
    for index, tile in enumerate(tiles):
        report = compile_kernel(kernel, *arguments, **constants, **tile.to_config().all_kwargs())
        print(json.dumps(report | {"is_default": index == 0}), flush=True)


for module in (affinity, gabor, kmeans, gpu_half, gpu_sums, neighbours):
    module.launch_kernel = launch_each_tile
for column_count in map(int, sys.argv[2:] or (3, 66, 128, 384)):
    points = torch.zeros(1000, column_count)
    packed = _pack_points(points, torch.arange(1000), 128)
    neighbours.compute_bin_maxima(packed[0], packed, 1000, 7)
    labels = torch.zeros(1000, dtype=torch.int64)
    kmeans.HalfPoints.from_points(points).label_points(points[:500])
    kmeans.sum_clusters(points, points[:500], labels, points[:, 0] if column_count == 3 else None)
    kmeans.assign_clusters(points, points[:500])
gabor.region_features(torch.zeros(1, 3, 160, 160, dtype=torch.uint8), exact=False, variance=False)
gabor.region_features(torch.zeros(1, 3, 160, 160), exact=True, variance=True)
sparse = SparseGraph.from_tensor(neighbour_graph(torch.zeros(33, 1, dtype=torch.int64), torch.zeros(33, 1)))
for graph in (DenseGraph(torch.zeros(32, 32)), DenseGraph(torch.zeros(33, 33)), sparse):
    affinity.create_messages(graph.get_edges(), 0.7, 1.0).update_messages(
        torch.zeros(graph.point_count), torch.zeros(graph.point_count)
    )
