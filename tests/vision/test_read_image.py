import io

import numpy as np
import pytest
import torch
from PIL import Image

import gpulinks
from tests.support.library import encode_image, make_image


def test_all_input_types_give_the_same_pixels(tmp_path):
    path = tmp_path / "a [1].png"
    make_image(0).save(path)
    expected = torch.tensor(np.asarray(make_image(0))).permute(2, 0, 1)
    data = path.read_bytes()
    for source in (path, str(path), data, memoryview(data), io.BytesIO(data), make_image(0), expected):
        assert torch.equal(gpulinks.read_image(source), expected)


def test_size_resizes_bilinearly_to_a_square():
    expected = np.asarray(make_image(0, (300, 200)).resize((160, 160), Image.Resampling.BILINEAR))
    actual = gpulinks.read_image(encode_image(make_image(0, (300, 200)), "PNG"), size=160)
    np.testing.assert_array_equal(actual.permute(1, 2, 0), expected)


def test_transparency_is_composited_on_white():
    assert gpulinks.read_image(encode_image(Image.new("RGBA", (4, 3)), "PNG")).eq(255).all()


@pytest.mark.parametrize("name", ["missing.jpg", "truncated.jpg", "directory"])
def test_unusable_file_error_names_the_file(tmp_path, name):
    (tmp_path / "truncated.jpg").write_bytes(encode_image(make_image(0))[:-200])
    (tmp_path / "directory").mkdir()
    with pytest.raises(gpulinks.InputError, match=name):
        gpulinks.read_image(tmp_path / name)


@pytest.mark.parametrize(
    ("source", "size"), [(None, None), (torch.rand(3, 8, 8), None), (b"", None), (b"x", 0), (b"x", (2, 2))]
)
def test_invalid_arguments_raise_gpulinks_error(source, size):
    with pytest.raises(gpulinks.GpulinksError):
        gpulinks.read_image(source, size)
