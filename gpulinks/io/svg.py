"""Rasterizes SVG files with resvg, as a browser does in <img>: without scripts, and without external resources.

resvg has no network access and no script engine, but it opens local files and expands entities, so it gets a rewritten
document without either. Its time and memory are unbounded, so it runs in a child process.
"""

import base64
import gzip
import html
import io
import math
import re
import signal
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote_to_bytes
from xml.parsers import expat

from gpulinks.errors import Reason, UnusableError
from gpulinks.io import svg_process
from gpulinks.io.file_types import detect_image_format, is_svg_markup

MAX_SVG_BYTES = 32 << 20
MAX_SVG_SIDE = 4096
"""A larger drawing is scaled down to this many pixels."""
MAX_CPU_SECONDS = 10
MAX_MEMORY_BYTES = 2 << 30

_GZIP_SIGNATURE = b"\x1f\x8b"
_DEFAULT_SIZE = (300.0, 150.0)
_PIXELS_PER_UNIT = {
    "": 1,
    "px": 1,
    "pt": 96 / 72,
    "pc": 16,
    "in": 96,
    "cm": 96 / 2.54,
    "mm": 96 / 25.4,
    "em": 16,
    "ex": 8,
}
_NUMBER = r"[+-]?(?:\d++\.?\d*+|\.\d++)(?:[eE][+-]?\d++)?"
_NAMESPACES = {b"svg": b"http://www.w3.org/2000/svg", b"xlink": b"http://www.w3.org/1999/xlink"}
# Adobe Illustrator declares its namespaces as entities.
_NAMESPACE_ENTITY = re.compile(rb'<!ENTITY\s+ns_\w+\s+"[^"<&]*"\s*>|&ns_(\w+);')
_RASTER_FORMATS = ("JPEG", "PNG", "GIF", "WEBP")


def is_svg(data: bytes) -> bool:
    """Return whether `data` is an SVG file, or is compressed with gzip as an .svgz file is."""
    return data.startswith(_GZIP_SIGNATURE) or is_svg_markup(data)


class SvgFile:
    def __init__(self, data: bytes) -> None:
        self._document = _SanitizedDocument(data, is_nested=False)
        attributes = self._document.root_attributes
        view_box = [float(number) for number in re.findall(_NUMBER, attributes.get("viewBox", ""))]
        has_view_box = len(view_box) == 4 and all(0 < side < math.inf for side in view_box[2:])
        default_width, default_height = view_box[2:] if has_view_box else _DEFAULT_SIZE
        width, height = (_parse_length(attributes.get(name, "")) for name in ("width", "height"))
        if has_view_box:  # A missing side follows from the aspect ratio.
            width = width or (height and height * default_width / default_height)
            height = height or (width and width * default_height / default_width)
        width, height = width or default_width, height or default_height
        if not has_view_box:
            attributes["viewBox"] = f"0 0 {width} {height}"
        scale = min(1, MAX_SVG_SIDE / max(width, height))
        self.size = max(1, round(width * scale)), max(1, round(height * scale))

    def render_png(self, min_side: int | None) -> bytes:
        """Render at `self.size`, or with a shorter side of `2 * min_side` pixels if that is smaller."""
        import resvg_py

        if not self._document.has_child_elements:
            raise UnusableError(Reason.UNDECODABLE, "the SVG file draws nothing, like a lazy-loading placeholder")
        scale = min(1, 2 * min_side / min(self.size)) if min_side else 1
        width, height = (str(round(side * scale)) for side in self.size)
        arguments = [str(Path(resvg_py.__file__).parents[1]), str(MAX_CPU_SECONDS), str(MAX_MEMORY_BYTES)]
        command = [sys.executable, "-I", "-S", svg_process.__file__, *arguments]
        process = subprocess.run(
            command, input=self._document.serialize_xml(width=width, height=height), capture_output=True
        )
        message = process.stderr.decode(errors="replace").strip()[-200:]
        if process.returncode == 0:
            return process.stdout
        if process.returncode == -signal.SIGXCPU:
            raise UnusableError(Reason.TOO_LARGE, f"rendering the SVG file takes more than {MAX_CPU_SECONDS} s")
        if process.returncode == -signal.SIGKILL:
            raise MemoryError("the SVG renderer was killed")
        if b"memory allocation" in process.stderr:
            raise UnusableError(Reason.TOO_LARGE, f"rendering the SVG file takes over {MAX_MEMORY_BYTES >> 30} GiB")
        raise UnusableError(Reason.UNDECODABLE, f"the SVG renderer ended with status {process.returncode}: {message}")


class _SanitizedDocument:
    """The elements and the text of an SVG file, without its DTD and without references to anything outside it."""

    def __init__(self, data: bytes, *, is_nested: bool) -> None:
        if data.startswith(_GZIP_SIGNATURE):
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_SVG_BYTES + 1)
        if len(data) > MAX_SVG_BYTES:
            raise UnusableError(Reason.TOO_LARGE, f"the SVG file is larger than {MAX_SVG_BYTES >> 20} MiB")
        if not is_svg_markup(data):
            raise UnusableError(Reason.UNDECODABLE, "not an image: a gzip file that is not SVG")
        self._is_nested = is_nested
        self._root_name = ""
        self.has_child_elements = False
        self.root_attributes: dict[str, str] = {}
        self._content = io.StringIO()
        parser = expat.ParserCreate()
        parser.buffer_text = parser.specified_attributes = True
        parser.EntityDeclHandler = _reject_entity
        parser.StartElementHandler = self._add_element
        parser.EndElementHandler = lambda name: self._content.write(f"</{name}>")
        parser.CharacterDataHandler = lambda text: self._content.write(html.escape(text, quote=False))
        try:
            parser.Parse(_NAMESPACE_ENTITY.sub(_replace_namespace_entity, data).lstrip(), True)
        except expat.ExpatError as error:
            raise UnusableError(Reason.UNDECODABLE, f"the SVG file is not valid XML: {error}") from error

    def serialize_xml(self, **root_attributes: str) -> bytes:
        namespaces = {"xmlns": _NAMESPACES[b"svg"].decode(), "xmlns:xlink": _NAMESPACES[b"xlink"].decode()}
        root = _format_start_tag(self._root_name, namespaces | self.root_attributes | root_attributes)
        return (root + self._content.getvalue()).encode()

    def _add_element(self, name: str, attributes: dict[str, str]) -> None:
        for key in [key for key in attributes if key.rpartition(":")[2] == "href" and not key.startswith("xmlns:")]:
            attributes[key] = self._sanitize_reference(attributes[key].strip())
        if self._root_name:
            self.has_child_elements = True
            self._content.write(_format_start_tag(name, attributes))
        else:
            self._root_name, self.root_attributes = name, attributes

    def _sanitize_reference(self, reference: str) -> str:
        """Keep a fragment, rewrite a data URL of an image, and return "" for any other reference."""
        if reference.startswith("#"):
            return reference
        header, _, payload = reference.partition(",")
        if not header.lower().startswith("data:"):
            return ""
        content = unquote_to_bytes(payload)
        try:
            content = base64.b64decode(content + b"==") if header.lower().endswith("base64") else content
        except ValueError:
            return ""
        image_format = detect_image_format(content) or ""
        if is_svg_markup(content) and not self._is_nested:  # Not gzip, so that the expanded size stays bounded.
            content, image_format = _SanitizedDocument(content, is_nested=True).serialize_xml(), "svg+xml"
        elif image_format not in _RASTER_FORMATS:
            return ""
        return f"data:image/{image_format.lower()};base64,{base64.b64encode(content).decode()}"


def _format_start_tag(name: str, attributes: dict[str, str]) -> str:
    return "".join([f"<{name}", *(f' {key}="{html.escape(value)}"' for key, value in attributes.items()), ">"])


def _replace_namespace_entity(match: re.Match[bytes]) -> bytes:
    return _NAMESPACES.get(match[1], b"urn:" + match[1]) if match[1] else b""


def _reject_entity(name: str, *_: object) -> None:
    raise UnusableError(
        Reason.UNSUPPORTED, f"the SVG file declares the entity {name[:50]!r}; entities are not expanded"
    )


def _parse_length(text: str) -> float:
    """Return CSS pixels, or 0 if `text` is not a positive absolute length."""
    match = re.fullmatch(rf"({_NUMBER})([a-z]*)", text.strip().lower())
    length = float(match[1]) * _PIXELS_PER_UNIT.get(match[2], 0) if match else 0
    return length if 0 < length < math.inf else 0
