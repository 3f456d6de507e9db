"""Region features compared with OpenCV, strided convolution and FFT."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.harness import check_result, is_installed, measure_peak_megabytes, measure_seconds, time_interleaved
from benchmarks.peers.gabor import compute_opencv_features, compute_torch_features
from benchmarks.records import PROJECT_NAME, BenchmarkRow
from benchmarks.setup import BenchmarkSetup
from gpulinks_kernels.gabor import bank, definition, region_features


def count_flops(exact: bool) -> int:
    """Return the FLOP per image of the folded separable filters: 7 vertical and 12 horizontal FMAs per tap pair."""
    return sum(
        2
        * ((scale.length + 1) // 2)
        * (bank.IMAGE_SIZE // scale.stride)
        * (7 * bank.IMAGE_SIZE + 12 * bank.IMAGE_SIZE // scale.stride)
        for scale in bank.make_scales(exact)
    )


def _tune_batch_size(setup: BenchmarkSetup, images: torch.Tensor, use_fft: bool) -> partial[torch.Tensor]:
    sizes = (512,) if setup.is_cuda else (1, 4, 16)
    # cuDNN benchmarks its algorithms for each new shape, which takes seconds, so CUDA has one size.
    sample = images[: sizes[-1]]
    trials = {batch_size: partial(compute_torch_features, sample, use_fft, batch_size) for batch_size in sizes}
    batch_size = min(sizes, key=lambda size: min(measure_seconds(trials[size]) for _ in range(2)))
    return partial(compute_torch_features, images, use_fft, batch_size)


def benchmark_features(setup: BenchmarkSetup) -> Iterator[BenchmarkRow]:
    for image_count in (2,) if setup.is_quick else (64, 8192) if setup.is_cuda else (1, 64):
        images = setup.load_photos(min(image_count, 512)).repeat(max(1, image_count // 512), 1, 1, 1)
        expected = definition.region_features(images[:4].cpu().double() / 255, exact=True, variance=False)
        workloads = {
            "default": partial(region_features, images),
            "exact": partial(region_features, images, exact=True),
            "torch conv2d at strides": _tune_batch_size(setup, images, use_fft=False),
            "torch FFT": _tune_batch_size(setup, images, use_fft=True),
        }
        if is_installed("cv2") and not setup.is_cuda:
            workloads["OpenCV filter2D"] = partial(compute_opencv_features, images)
        errors = {}
        for name, workload in workloads.items():
            difference = workload()[:4].cpu() - expected
            errors[name] = [
                float(difference[..., columns].norm() / expected[..., columns].norm())
                for columns in (slice(6, 36), slice(36, 66))
            ]
            bounds = (0.01, 0.03) if name in ("default", "torch conv2d at strides") else (1e-4, 1e-3)
            check_result(
                all(map(float.__lt__, errors[name], bounds)),
                f"region features by {name} have relative errors {errors[name]}",
            )
        timings = time_interleaved(workloads, setup.rounds)
        memory = {name: measure_peak_megabytes(workload, setup.device) for name, workload in workloads.items()}
        peers = list(workloads)[2:]
        for mode, mode_peers in (("default", peers), ("exact", peers[1:])):
            for name in (mode, *mode_peers):
                figures = dict(zip(("error of means", "error of deviations"), errors[name], strict=True))
                if name == mode:
                    figures |= setup.compute_flops_utilization(
                        image_count * count_flops(mode == "exact"), timings[name].median
                    )
                case = setup.format_case(f"{mode}, batch of {image_count:,}")
                implementation_name = PROJECT_NAME if name == mode else name
                yield BenchmarkRow(
                    case, implementation_name, timings[name], image_count, "images", memory[name], figures
                )
