import io
import random
import struct
import warnings
from contextlib import suppress

import pytest
from PIL import Image

from gpulinks.io.image_decode import decode_image
from gpulinks.io.tiff import clean_tiff
from tests.support.inputs import encode_image, make_image


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw", "jpeg"])
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_cleaning_preserves_the_pixels(mode, compression):
    data = encode_image(make_image().convert(mode), "TIFF", compression=compression, description="A heron")
    original, cleaned = (Image.open(io.BytesIO(content)) for content in (data, clean_tiff(data)))
    assert (cleaned.tobytes(), cleaned.tag_v2[270]) == (original.tobytes(), "A heron")


def test_damaged_directory_gives_no_warning():
    data = encode_image(make_image(16, 16), "TIFF", description="A heron", dpi=(72, 72), tiffinfo={34665: {36867: "x"}})
    rng, decoded_count = random.Random(0), 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        for _ in range(500):
            damaged = bytearray(data)
            damaged[rng.randrange(8, 200)] = rng.choice([0, 2, 3, 4, 255])
            cleaned = clean_tiff(bytes(damaged))
            with suppress(Exception):
                Image.open(io.BytesIO(cleaned)).load()
                decoded_count += 1
    assert ([str(warning.message) for warning in caught], decoded_count > 250) == ([], True)


@pytest.mark.filterwarnings("error")
def test_file_with_a_damaged_description_is_decoded():
    data = encode_image(make_image(), "TIFF", description="A heron")
    damaged = data.replace(struct.pack("<HHI", 270, 2, 8), struct.pack("<HHI", 270, 2, 1 << 30))
    assert damaged != data
    assert (decode_image(damaged).pixels == decode_image(data).pixels).all()
