"""Shared inputs of the kernel benchmarks: real photographs and the machine's measured peak rates."""

from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.harness import time_interleaved
from gpulinks_kernels.gabor import region_features
from gpulinks_kernels.simd import HAS_AVX512, fma, jit_kernel, load_vector, reduce_sum
from gpulinks_kernels.threads import parallel_for

# Enough independent accumulators to hide the latency of a multiply-add.
_PEAK_VECTOR_WIDTH = 256 if HAS_AVX512 else 64
_PEAK_STEPS = 1 << 20


@dataclass
class BenchmarkSetup:
    device: str
    photo_directory: Path
    is_quick: bool = False
    """Use tiny sizes, as a smoke test of the suite."""
    _views: torch.Tensor = field(default_factory=lambda: torch.empty(0), init=False)

    @property
    def is_cuda(self) -> bool:
        return self.device.startswith("cuda")

    @property
    def rounds(self) -> int:
        return 1 if self.is_quick else 3

    def format_case(self, text: str) -> str:
        thread_count = torch.get_num_threads()
        return text if self.is_cuda else f"{text}, {thread_count} thread{'s' * (thread_count > 1)}"

    @cached_property
    def _photos(self) -> list[Image.Image]:
        return [Image.open(path).convert("RGB") for path in sorted(self.photo_directory.rglob("*.jpg"))[:2000]]

    def load_photos(self, image_count: int) -> torch.Tensor:
        """Return uint8 [image_count, 3, 160, 160]: each photograph, then each one mirrored, then seeded crops."""
        if len(self._views) < image_count:
            self._views = self._create_views(image_count)
        return self._views[:image_count]

    def _create_views(self, image_count: int) -> torch.Tensor:
        generator, views = np.random.default_rng(0), []
        for index in range(image_count):
            repeat_index, photo = index // len(self._photos), self._photos[index % len(self._photos)]
            crop_fractions = generator.uniform(0, 0.35, 4) * (repeat_index > 1)
            box = tuple(np.abs([0, 0, 1, 1] - crop_fractions) * (photo.size * 2))
            view = np.asarray(photo.resize((160, 160), Image.Resampling.BILINEAR, box))
            views.append(view[:, ::-1] if repeat_index % 2 else view)
        return torch.from_numpy(np.stack(views)).permute(0, 3, 1, 2).contiguous().to(self.device)

    def compute_regions(self, region_count: int) -> torch.Tensor:
        """Return standardized features, float32 [region_count, 66]. Above 200,000, they repeat with noise."""
        regions = region_features(self.load_photos(min(-(-region_count // 100), 2000))).flatten(0, 1)
        regions = (regions - regions.mean(0)) / regions.std(0)
        if region_count <= len(regions):
            return regions[:region_count]
        generator = torch.Generator(self.device).manual_seed(0)
        repeated = regions.repeat(-(-region_count // len(regions)), 1)[:region_count]
        return repeated.add_(torch.randn(repeated.shape, generator=generator, device=self.device), alpha=0.1)

    def compute_flops_utilization(self, operations: float, seconds: float) -> dict[str, float]:
        return {
            "% of peak FLOP/s": 100 * operations / seconds / measure_peak_rates(self.device, torch.get_num_threads())[0]
        }

    def compute_bandwidth_utilization(self, moved_bytes: float, seconds: float) -> dict[str, float]:
        return {
            "% of bandwidth": 100 * moved_bytes / seconds / measure_peak_rates(self.device, torch.get_num_threads())[1]
        }


@jit_kernel
def _multiply_add(start: int, stop: int, seeds: np.ndarray, output: np.ndarray) -> None:
    for index in range(start, stop):
        sums = load_vector(seeds, 0, _PEAK_VECTOR_WIDTH)
        for _ in range(_PEAK_STEPS):
            sums = fma(sums, 0.5, 1.0)
        output[index] = reduce_sum(sums)


def run_multiply_adds(loop_count: int) -> np.ndarray:
    """Run a purely arithmetic load, distributed across threads like a kernel's work."""
    sums = np.empty(loop_count, np.float32)
    parallel_for(_multiply_add, loop_count, np.ones(_PEAK_VECTOR_WIDTH, np.float32), sums)
    return sums


@cache
def measure_peak_rates(device: str, thread_count: int) -> tuple[float, float]:
    """Return peak FLOP/s (float32 on the CPU, a float16 matmul on CUDA) and the bytes/s of an in-place update."""
    memory = torch.ones(1 << (26 if device == "cpu" else 29), device=device)
    if device == "cpu":
        operations = 2 * _PEAK_VECTOR_WIDTH * _PEAK_STEPS * 8 * thread_count
        workloads = {"arithmetic": lambda: run_multiply_adds(8 * thread_count)}
    else:
        operations, square = 2 * 8192**3, torch.randn(8192, 8192, device=device).half()
        workloads = {"arithmetic": lambda: square @ square}
    workloads["memory"] = lambda: memory.add_(1)
    timings = time_interleaved(workloads, rounds=3)
    return operations / timings["arithmetic"].fastest, 2 * memory.nbytes / timings["memory"].fastest
