import json
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from gpulinks.io.image_decode import EncodedImage, remove_padding
from gpulinks.io.image_metadata import EmbeddedMetadata, parse_img2dataset_orientation
from gpulinks.pages.loading import load_page
from gpulinks.planning.planner import create_plan
from gpulinks.readers.api import read_shard
from gpulinks.settings import Settings
from tests.support.inputs import encode_image, make_image, make_jpeg

TEXT = "Un héron & a fish"
ESCAPED = TEXT.replace("&", "&amp;")
XMP = (
    '<rdf:Description><dc:title><rdf:li>Title</rdf:li></dc:title><dc:description><rdf:Alt><rdf:li xml:lang="de">Reiher'
    f'</rdf:li><rdf:li xml:lang="x-default">{ESCAPED}</rdf:li></rdf:Alt></dc:description></rdf:Description>'
).encode()


def make_exif(description, endian=">"):
    tags = Image.Exif()
    tags.endian = endian
    tags.update({0x010E: description, 0x010F: "Acme", 0x0110: "Z 9"})
    return tags.tobytes()


def make_iptc_jpeg(caption):
    records = b"\x1c\x02\x00\0\x02\0\x04\x1c\x02\x78" + struct.pack(">H", len(caption)) + caption
    segment = b"Photoshop 3.0\08BIM\x04\x04\0\0" + struct.pack(">I", len(records)) + records
    return b"\xff\xd8\xff\xed" + struct.pack(">H", len(segment) + 2) + segment + make_jpeg()[2:]


def make_png(keyword, text):
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text(keyword, text, zip=True)
    return encode_image(make_image(), "PNG", pnginfo=chunks)


@pytest.mark.parametrize(
    "data",
    [
        *(encode_image(make_image(), name, exif=make_exif(TEXT.encode())) for name in ("JPEG", "PNG", "WEBP")),
        encode_image(make_image(), "TIFF", description=TEXT.encode()),
        encode_image(make_image(), exif=make_exif(TEXT.encode("cp1252"), "<")),
        *(encode_image(make_image(), name, xmp=XMP, exif=make_exif("Older")) for name in ("JPEG", "WEBP")),
        encode_image(make_image(), xmp=f"<rdf:Description dc:description='{ESCAPED}'/>".encode()),
        make_iptc_jpeg(TEXT.encode()),
        make_png("Description", TEXT),
        make_png("XML:com.adobe.xmp", PngImagePlugin.iTXt(XMP.decode(), "", "")),
    ],
    ids=range(11),
)
def test_description_is_read(data):
    assert EncodedImage(data).metadata.read_description() == TEXT


@pytest.mark.parametrize(
    "text", ["   ", "OLYMPUS DIGITAL CAMERA  ", "SONY DSC", "DCIM\\100MEDIA\\DJI_0001.JPG", "IMG_0042", "ACME Z 9"]
)
def test_camera_default_is_not_a_description(text):
    assert EmbeddedMetadata(exif=make_exif(text)).read_description() is None


@pytest.mark.parametrize("text", ["Heron", "DC skyline at night", "A man holds a digital camera", "Samsung store"])
def test_short_description_is_kept(text):
    assert EmbeddedMetadata(exif=make_exif(text)).read_description() == text


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.integers(0, 90), st.binary(max_size=4), st.integers(0, 200))
def test_damaged_blocks_do_not_raise(offset, replacement, length):
    blocks = make_exif(TEXT), XMP, make_iptc_jpeg(b"A heron")[20:]
    metadata = EmbeddedMetadata(
        b"", *((block[:offset] + replacement + block[offset + 2 :])[:length] for block in blocks)
    )
    assert metadata.read_orientation() in range(1, 9)
    assert metadata.read_description() != ""


@pytest.mark.parametrize(
    ("field", "expected"),
    [(json.dumps({"Image Orientation": "Rotated 90 CW"}), 6), ("{}", 1), (None, 1), ('{"Image Orientation', 1)],
)
def test_img2dataset_orientation_is_parsed(field, expected):
    assert parse_img2dataset_orientation(field) == expected


def test_description_is_the_caption_only_of_an_image_without_page_or_sidecar(tmp_path):
    for name in ("alone", "described"):
        (tmp_path / f"{name}.jpg").write_bytes(make_iptc_jpeg(b"A heron"))
    (tmp_path / "described.txt").write_text("A sidecar")
    (shard,) = create_plan([tmp_path], tmp_path / ".work").shards
    images = [load_page(document, Settings())[0].images[0] for document in read_shard(shard)]
    assert {image.name: image.markup.caption for image in images} == {
        "alone.jpg": "A heron",
        "described.jpg": "A sidecar",
    }


@pytest.mark.parametrize(("orientation", "transpose"), [(3, Image.ROTATE_180), (6, Image.ROTATE_270)])
def test_img2dataset_orientation_is_applied_after_cropping(orientation, transpose):
    padded = Image.new("RGB", (120, 120), "white")
    padded.paste(make_image(120, 80), (0, 20))
    data, expected = encode_image(padded, "PNG"), make_image(120, 80).transpose(transpose)
    image = EncodedImage(data, (120, 80, orientation))
    assert (image.width, image.height) == expected.size
    for actual in image, EncodedImage(remove_padding(data, (120, 80, orientation))):
        assert actual.decode_rgb().tobytes() == expected.tobytes()
