"""A new input format needs one class and one registry entry."""

import pytest

from gpulinks.errors import InputError, Reason
from gpulinks.io.file_types import FileType
from gpulinks.io.files import read_range
from gpulinks.io.locator import Locator, LocatorType, ResolvedImage
from gpulinks.io.shards import Shard, Unit, UnitType
from gpulinks.io.url_index import IndexEntry, compute_name_key, hash_text
from gpulinks.readers.api import read_shard, reread_image
from gpulinks.readers.base import Reader, Scan, Span
from gpulinks.readers.documents import Document
from gpulinks.readers.html import HtmlReader
from gpulinks.readers.registry import REGISTRY
from tests.support.inputs import HERON, make_html, make_jpeg, make_json_lines, write_files


class ToyReader(Reader):
    """A file is the line `TOY <caption>`, followed by an image file with its bytes reversed."""

    name = "toy"
    file_type = FileType.IMAGE_ARCHIVE
    extensions = ("toy",)
    unit_type = 100
    locator_type = 101

    def __init__(self):
        self.scanned_names = []

    def match_file(self, name, header):
        return header.startswith(b"TOY ")

    def scan_file(self, file, cache):
        self.scanned_names.append(file.name)
        offset = read_range(file.path, 0, 1024).find(b"\n") + 1
        if not offset:
            return Scan(errors=[(Reason.TRUNCATED, "no caption line")])
        size = file.size - offset
        key, fingerprint = compute_name_key(file.name.rpartition("/")[2]), hash_text(file.fingerprint)
        entry = IndexEntry(key, locator_type=self.locator_type, offset=offset, size=size, fingerprint=fingerprint)
        return Scan([Span(offset, size, 1, file.fingerprint)], image_count=1, index_entries=[entry])

    def read_documents(self, unit, resolver):
        path = resolver.root + unit.name
        image = ResolvedImage(unit.name, Locator(path, self.locator_type, unit.offset, unit.size), unit.fingerprint)
        yield Document.from_image(resolver, unit.source, image, read_range(path, 4, unit.offset - 5).decode())

    def read_bytes(self, locator, cache):
        body = super().read_bytes(locator, cache)
        return body._replace(data=body.data[::-1])


class ReversedHtmlReader(HtmlReader):
    """A page format that overrides an extension which is otherwise reported as unsupported."""

    name = "reversed-html"
    extensions = ("webarchive",)
    unit_type = locator_type = 102

    def read_bytes(self, locator, cache):
        body = super().read_bytes(locator, cache)
        return body._replace(data=body.data[::-1])


def make_toy_file(caption, width=120):
    return f"TOY {caption}\n".encode() + make_jpeg(width)[::-1]


@pytest.fixture(autouse=True)
def restored_registry(monkeypatch):
    for name, table in list(vars(REGISTRY).items()):
        monkeypatch.setattr(REGISTRY, name, dict(table))


@pytest.fixture
def toy_reader():
    reader = ToyReader()
    REGISTRY.register_reader(reader)
    return reader


def test_registered_reader_detects_scans_reads_and_rereads(site, load_inputs, toy_reader):
    files = {"a.toy": make_toy_file("A heron"), "no-extension": make_toy_file("A tram", 130), "empty.toy": b""}
    loaded = load_inputs(write_files(site, files | {"b.jpg": make_jpeg()}))
    assert loaded.captions == {"b.jpg": None, "a.toy": "A heron", "no-extension": "A tram"}
    assert loaded.reasons == {"empty.toy": Reason.TRUNCATED}
    assert reread_image(str(site), loaded.images[2].locator) == (make_jpeg(130), None)
    assert load_inputs(site / "no-extension").sizes == {"no-extension": (130, 80)}


def test_unregistered_format_is_unused(site, load_inputs):
    loaded = load_inputs(write_files(site, {"a.toy": make_toy_file("A heron"), "b.jpg": make_jpeg()}))
    assert (loaded.captions, list(loaded.unused_details)) == ({"b.jpg": None}, ["a.toy"])


def test_registered_reader_is_cached_resumed_and_indexed(site, load_inputs, toy_reader):
    table = make_json_lines({"image": "a.toy", "text": "A tram"})
    loaded = load_inputs(write_files(site, {"images/a.toy": make_toy_file("A heron"), "lists/a.jsonl": table}))
    assert loaded.captions == {"images/a.toy": "A heron", "lists/a.toy": "A tram"}
    assert not load_inputs(site, finished=loaded.provenances).pages
    assert toy_reader.scanned_names == ["images/a.toy"]


def test_registered_page_format_resolves_its_images(site, load_inputs):
    REGISTRY.register_reader(ReversedHtmlReader())
    loaded = load_inputs(
        write_files(site, {"a.webarchive": make_html("x.jpg")[::-1], "x.jpg": make_jpeg(), "x.txt": "A"})
    )
    assert [(page.name, page.page.paragraphs) for page in loaded.pages] == [("a.webarchive", [HERON])]
    assert (loaded.sizes, loaded.skips) == ({"x.jpg": (120, 80)}, [])


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("name", "warc", "name 'warc' is already registered"),
        ("extensions", ("toy", "jpg"), "extension 'jpg' is already registered"),
        ("unit_type", UnitType.ROWS, "unit_type 3 is already registered"),
        ("locator_type", LocatorType.FILE, "locator_type 0 is already registered"),
        ("locator_type", 256, r"must be in \[0, 255\], got 256"),
    ],
)
def test_conflicting_reader_is_rejected(attribute, value, message):
    reader = ToyReader()
    setattr(reader, attribute, value)
    with pytest.raises(ValueError, match=message):
        REGISTRY.register_reader(reader)
    assert REGISTRY.get_file_type("a.toy") is FileType.UNKNOWN


def test_stored_type_without_a_reader_raises(site):
    write_files(site, {"a.toy": make_toy_file("A heron")})
    with pytest.raises(InputError, match="no reader is registered for locator_type 101"):
        reread_image(str(site), '["a.toy",101,12,9,false,null,null]')
    with pytest.raises(InputError, match="no reader is registered for unit_type 100"):
        list(read_shard(Shard([Unit(str(site), 100, "a.toy", "")], "")))
