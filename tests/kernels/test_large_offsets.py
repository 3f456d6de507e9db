"""Offsets above 2^31 elements, backed by a sparse file so that only accessed pages use memory."""

import numpy as np
import pytest
import torch

from gpulinks_kernels.affinity import definition
from gpulinks_kernels.affinity.messages import Edges
from gpulinks_kernels.backends import load_backend
from gpulinks_kernels.kmeans import cpu, nearest_centroid
from tests.support.backends import HAS_CUDA, fast_backends, make_generator, needs_triton

LARGE_OFFSET = 2**31 + 64


def store_at_large_offset(values, path, device):
    """Return a flat float32 tensor that holds `values` at LARGE_OFFSET."""
    size = LARGE_OFFSET + values.numel()
    storage = torch.zeros(size, device=device) if device == "cuda" else torch.from_file(str(path), True, size)
    storage[LARGE_OFFSET:] = values.flatten()
    return storage


@pytest.fixture(autouse=True)
def no_interpreter_copy_back(monkeypatch):
    """Triton's interpreter copies every argument's whole storage back after a launch."""
    if not HAS_CUDA:
        interpreter = pytest.importorskip("triton.runtime.interpreter")
        monkeypatch.setattr(interpreter.GridExecutor, "_restore_args_dev", lambda *_: None)


@fast_backends
def test_affinity_step_at_large_edge_offsets(backend, device, tmp_path):
    offsets, columns = torch.tensor([0, 2, 4, 6]), torch.tensor([1, 2, 0, 2, 0, 1], dtype=torch.int32)
    edges = [torch.randn(6, generator=make_generator(seed)) for seed in range(3)]
    large = [store_at_large_offset(values, tmp_path / str(index), device) for index, values in enumerate(edges)]
    large_columns = store_at_large_offset(torch.zeros(6), tmp_path / "columns", device).view(torch.int32)
    large_columns[LARGE_OFFSET:] = columns
    small_edges = Edges(edges[0], offsets[:0], offsets, columns)
    reference = definition.create_messages(small_edges, 0.5, 9)
    compiled = load_backend("affinity", large[0].device, backend).create_messages(small_edges, 0.5, 9)
    reference.responsibility, reference.availability = edges[1:]
    compiled.responsibility, compiled.availability = large[1:]
    compiled.edges = Edges(large[0], offsets[:0], (offsets + LARGE_OFFSET).to(device), large_columns)
    support, self_scores = torch.zeros(3), torch.full((3,), -2.0)
    actual = compiled.update_messages(support.to(device), self_scores.to(device))
    expected = reference.update_messages(support, self_scores)
    torch.testing.assert_close(actual, expected, check_device=False)
    torch.testing.assert_close(large[1][LARGE_OFFSET:].cpu(), edges[1])


def test_numba_assignment_at_large_point_offsets(tmp_path):
    points, centroids = torch.randn(5, 64, generator=make_generator()), torch.randn(9, 64, generator=make_generator(1))
    large = store_at_large_offset(points, tmp_path / "points", "cpu").view(-1, 64)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            cpu,
            "parallel_for",
            lambda kernel, point_count, *arguments, grain: kernel(point_count - 5, point_count, *arguments),
        )
        labels, distances = cpu.assign_clusters(large, centroids)
    torch.testing.assert_close((labels[-5:], distances[-5:]), nearest_centroid(points, centroids))


@needs_triton
def test_triton_assignment_at_large_point_offsets(tmp_path, monkeypatch):
    device = "cuda" if HAS_CUDA else "cpu"
    points, centroids = torch.randn(5, 64, generator=make_generator()), torch.randn(9, 64, generator=make_generator(1))
    large = store_at_large_offset(points, tmp_path / "points", device).view(-1, 64)
    backend_module = load_backend("kmeans", large.device, "triton")
    if not HAS_CUDA:  # Run only the last program in the interpreter.
        import triton.language as tl
        from triton.runtime.interpreter import TensorHandle, interpreter_builder

        from gpulinks_kernels.launch import launch_kernel

        def launch_last_program(kernel, compute_grid, tiles, *arguments, **constants):
            last = TensorHandle(np.int32([compute_grid(tiles[0].rows, tiles[0].columns)[0] - 1]), tl.int32)
            monkeypatch.setattr(interpreter_builder, "create_get_program_id", lambda _: last)
            launch_kernel(kernel, lambda *_: (1,), tiles, *arguments, **constants)

        monkeypatch.setattr(backend_module, "launch_kernel", launch_last_program)
    labels, distances = backend_module.assign_clusters(large, centroids.to(device))
    torch.testing.assert_close((labels[-5:].cpu(), distances[-5:].cpu()), nearest_centroid(points, centroids))
