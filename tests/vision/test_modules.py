"""`RegionFeatures` and `VistermEncoder` as `nn.Module`s in training code."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from gpulinks import RegionFeatures, TensorError, VistermEncoder
from gpulinks.settings import VisionSettings
from tests.support.library import make_image_batch, needs_cuda, run_python

IMAGES = make_image_batch(3)


@pytest.fixture(params=["regions", "visterms"])
def module(request):
    if request.param == "regions":
        return RegionFeatures()
    return VistermEncoder.fit(RegionFeatures()(IMAGES), VisionSettings(visterms=16))


def assert_relative_error(actual, expected, tolerance=1e-4):
    assert actual.dtype == torch.float32
    assert actual.shape == expected.shape
    assert (actual.cpu() - expected).norm() <= tolerance * expected.norm()


def test_float_input_matches_uint8_input(module):
    for dtype in (torch.float32, torch.float64):
        assert_relative_error(module(IMAGES.to(dtype) / 255), module(IMAGES))
    for dtype in (torch.float16, torch.bfloat16):
        rounded = IMAGES.to(dtype) / 255
        assert_relative_error(module(rounded), module(rounded.float()))


@pytest.mark.parametrize("shape", [(0, 160, 160), (1, 1, 1), (2, 37, 411), (5, 161, 160)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_any_batch_and_image_size_is_accepted(module, shape, dtype):
    actual = module(torch.ones(shape[0], 3, *shape[1:], dtype=dtype))
    assert actual.shape == (shape[0], *module(IMAGES).shape[1:])
    assert actual.isfinite().all()


def test_output_is_independent_of_batch_and_memory_format(module):
    assert torch.equal(module(IMAGES[1:2]), module(IMAGES)[1:2])
    assert torch.equal(module(IMAGES.contiguous(memory_format=torch.channels_last)), module(IMAGES))


def test_state_dict_round_trips_as_submodule(module):
    restored = nn.Sequential(type(module)())
    restored.load_state_dict(nn.Sequential(module).state_dict())
    assert torch.equal(restored(IMAGES), module(IMAGES))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_to_converts_dtype(module, dtype):
    converted = copy.deepcopy(module).to(dtype)
    assert all(tensor.dtype == dtype for tensor in converted.state_dict().values())
    assert_relative_error(converted(IMAGES), module(IMAGES), 0.05)


def test_to_moves_device(module):
    shape = module(IMAGES).shape
    actual = module.to("meta")(IMAGES.to("meta"))
    assert (actual.device.type, actual.shape) == ("meta", shape)


@needs_cuda
def test_cuda_matches_cpu(module):
    expected = module(IMAGES)
    with torch.autocast("cuda"):
        assert_relative_error(module.cuda()(IMAGES.cuda()), expected, 0.05)


@pytest.mark.parametrize("with_gradient", [False, True])
def test_autocast_does_not_change_output(module, with_gradient):
    images = (IMAGES / 255).requires_grad_(with_gradient)
    with torch.autocast("cpu", torch.bfloat16):
        actual = module(images)
    assert torch.equal(actual, module(images))


def test_requires_grad_preserves_values_and_yields_finite_gradient(module):
    images = torch.cat([IMAGES[:1] / 255, torch.zeros(1, 3, 160, 160)]).requires_grad_()
    actual = module(images)
    assert_relative_error(actual.detach(), module(images.detach()))
    actual.square().sum().backward()
    assert images.grad.isfinite().all()
    assert images.grad[0].abs().sum() > 0


def test_region_features_gradient_matches_finite_differences():
    generator = torch.Generator().manual_seed(0)
    images, direction = torch.rand(2, 1, 3, 160, 160, generator=generator)
    weights = torch.rand(100, 66, generator=generator)

    def compute_weighted_sum(pixels):
        return (RegionFeatures()(pixels).double() * weights).sum()

    (gradient,) = torch.autograd.grad(compute_weighted_sum(images.requires_grad_()), images)
    with torch.no_grad():
        slope = (
            compute_weighted_sum(images + 0.01 * direction) - compute_weighted_sum(images - 0.01 * direction)
        ) / 0.02
    assert float((gradient * direction).sum()) == pytest.approx(float(slope), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_module_compiles_with_fullgraph(module, backend):
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend=backend)
    for images in (IMAGES, IMAGES[:2], make_image_batch(4, side=90) / 255):
        assert_relative_error(compiled(images), module(images))


@pytest.mark.slow
def test_module_compiles_with_fullgraph_and_gradients(module):
    torch.compiler.reset()
    images = (IMAGES[:1] / 255).requires_grad_()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    actual, expected = (
        torch.autograd.grad(function(images).square().sum(), images)[0] for function in (compiled, module)
    )
    assert_relative_error(actual, expected, 1e-3)


def apply_to_stack(module, images):
    return module(torch.stack(images))


def test_module_runs_in_forked_workers_after_multithreaded_use(module):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        expected = module(IMAGES.repeat(4, 1, 1, 1))[:3]
        options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
        loader = DataLoader(list(IMAGES), 2, collate_fn=partial(apply_to_stack, module), **options)
        assert torch.equal(torch.cat(list(loader)), expected)
    finally:
        torch.set_num_threads(threads)


SPAWN_SCRIPT = """
import torch, gpulinks
if __name__ == "__main__":
    images = torch.rand(2, 2, 3, 40, 40, generator=torch.Generator().manual_seed(0))
    encoder = gpulinks.VistermEncoder.fit(gpulinks.RegionFeatures()(images[0]))
    options = {"num_workers": 1, "multiprocessing_context": "spawn"}
    loader = torch.utils.data.DataLoader(images, None, collate_fn=encoder, **options)
    print([torch.equal(actual, encoder(batch)) for actual, batch in zip(loader, images)])
"""


@pytest.mark.slow
def test_modules_run_in_spawned_workers(tmp_path):
    (tmp_path / "script.py").write_text(SPAWN_SCRIPT)
    assert run_python(tmp_path / "script.py").stdout == "[True, True]\n"


@pytest.mark.parametrize("images", [IMAGES[0], IMAGES[:, :1], IMAGES.long(), IMAGES * torch.nan, IMAGES.numpy()])
def test_invalid_input_raises_tensor_error(module, images):
    with pytest.raises(TensorError):
        module(images)
