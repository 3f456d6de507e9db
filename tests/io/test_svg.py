import base64
import gzip

import pytest

from gpulinks.errors import Reason, UnusableError
from gpulinks.io import svg
from gpulinks.io.image_decode import EncodedImage, decode_image
from tests.support.inputs import encode_image, make_image

NAMESPACES = 'xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink"'
RED_HALF = '<rect width="100" height="100" fill="red"/>'


def make_svg(content, attributes='width="200" height="100"'):
    return f"<svg {NAMESPACES} {attributes}>{content}</svg>".encode()


def make_image_element(reference, attribute="href"):
    return f'<image {attribute}="{reference}" width="100" height="100" preserveAspectRatio="none"/>'


def make_data_url(data):
    return f"data:text/plain;base64,{base64.b64encode(data).decode()}"


def get_error(data):
    with pytest.raises(UnusableError) as caught:
        decode_image(data, 160)
    return caught.value


@pytest.mark.parametrize(
    ("attributes", "size"),
    [
        ('width="1in" height="36pt"', (96, 48)),
        ('viewBox="-5,-5 2e2 80"', (200, 80)),
        ('viewBox="0 0 20 10" width="100%" height="300"', (600, 300)),
        ('viewBox="0 0 1e9 5e8"', (4096, 2048)),
        ('viewBox="0 0 0 0" width="1e999"', (300, 150)),
    ],
)
def test_size_is_in_css_pixels(attributes, size):
    image = EncodedImage(make_svg("", attributes))
    assert (image.width, image.height) == size


@pytest.mark.parametrize(
    "data",
    [
        make_svg(RED_HALF),
        make_svg(RED_HALF, 'width="2000" height="1000" viewBox="0 0 200 100"'),
        gzip.compress(make_svg(RED_HALF)),
        b"\xef\xbb\xbf<!--" + b"license " * 500 + b"-->" + make_svg(RED_HALF),
        b'<?xml version="1.0" encoding="ISO-8859-1"?>'
        + make_svg(RED_HALF + "<desc>e</desc>").replace(b">e<", b">\xe9<"),
        b'<!DOCTYPE svg PUBLIC "-//W3C//DTD SVG 1.1//EN" "svg11.dtd" [<!ENTITY ns_svg "http://www.w3.org/2000/svg">]>'
        + make_svg(RED_HALF).replace(b"http://www.w3.org/2000/svg", b"&ns_svg;"),
        make_svg(f'<defs><g id="a">{RED_HALF}</g></defs><use xlink:href="#a"/><script>remove()</script>'),
        make_svg('<style><![CDATA[svg > rect {fill: red}]]></style><rect width="100" height="100"/>'),
        make_svg(make_image_element(make_data_url(make_svg(RED_HALF, 'width="100" height="100"')))),
        make_svg(make_image_element(make_data_url(encode_image(make_image().point([255] * 256 + [0] * 512), "PNG")))),
    ],
    ids=range(10),
)
def test_drawing_is_rendered_on_white(data):
    pixels = decode_image(data, 160).pixels
    assert (pixels[:, 80, 70].tolist(), pixels[:, 80, 90].tolist()) == ([255, 0, 0], [255, 255, 255])


def test_full_size_rendering_has_the_stated_size():
    assert decode_image(make_svg(RED_HALF, 'width="200.4" height="99.6"')).pixels.shape == (3, 100, 200)


def test_local_files_are_not_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.png", "#a.png"):
        make_image().save(name)
    path = tmp_path / "a.png"
    nested = make_data_url(make_svg(make_image_element(path)))
    content = "".join(map(make_image_element, [path, path.as_uri(), "a.png", "#a.png", nested]))
    content += make_image_element(path, 'xmlns:other="http://www.w3.org/1999/xlink" other:href')
    content += f'<filter id="f"><feImage href="{path}"/></filter><rect width="99" height="99" filter="url(#f)"/>'
    assert (decode_image(make_svg(content)).pixels == 255).all()


@pytest.mark.parametrize("definition", ['"text"', 'SYSTEM "notes.txt"'])
def test_entities_are_not_expanded(definition):
    error = get_error(f"<!DOCTYPE svg [<!ENTITY a {definition}>]>".encode() + make_svg("<text>&a;</text>"))
    assert (error.reason, "entity 'a'" in error.detail) == (Reason.UNSUPPORTED, True)


def test_expanded_size_is_limited(monkeypatch):
    monkeypatch.setattr(svg, "MAX_SVG_BYTES", 1000)
    assert get_error(gzip.compress(make_svg(" " * 1000))).reason is Reason.TOO_LARGE


@pytest.mark.slow
def test_rendering_time_is_limited(monkeypatch):
    monkeypatch.setattr(svg, "MAX_CPU_SECONDS", 1)
    content = '<filter id="f"><feTurbulence baseFrequency="0.1" numOctaves="20"/></filter>'
    content += '<rect width="200" height="100" filter="url(#f)"/>' * 10_000
    error = get_error(make_svg(content))
    assert (error.reason, error.detail) == (Reason.TOO_LARGE, "rendering the SVG file takes more than 1 s")


def test_placeholder_without_elements_is_undecodable():
    with pytest.raises(UnusableError, match="draws nothing"):
        EncodedImage(make_svg(" ")).decode_pixels(160)
