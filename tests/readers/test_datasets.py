"""Image lists, and mmc4 and OBELICS documents."""

import base64
import gzip
import json
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import ImageOps

from gpulinks.errors import InputError, Reason
from gpulinks.io.file_systems import compute_digest
from gpulinks.pages.loading import find_missing_images
from gpulinks.readers.api import reread_image
from gpulinks.settings import InputsSettings
from tests.support.inputs import (
    HERON,
    TRAM,
    encode_image,
    make_html,
    make_image,
    make_jpeg,
    make_json_lines,
    make_page_response,
    make_tar,
    make_warc_gz,
    make_warc_response,
    write_files,
)

URL = "https://a.example/img/heron.jpg"
MMC4 = {
    "url": "https://a.example/",
    "text_list": [HERON, "A short sentence.", TRAM],
    "image_info": [{"image_name": "0a1b.jpg", "raw_url": URL, "matched_text_index": 0, "matched_sim": 0.3}],
    "similarity_matrix": [[0.3, 0.1, 0.1]],
}
OBELICS = {
    "images": [None, URL, None],
    "texts": [f"A heading\n\n{HERON}", None, f"Two words\n\n{TRAM} END_OF_DOCUMENT_TOKEN_TO_BE_REPLACED"],
    "metadata": json.dumps([None, {"src": URL, "alt_text": "A heron"}, None]),
    "general_metadata": json.dumps({"url": "https://a.example/"}),
}
DOWNLOADED = {"00000/007.jpg": make_jpeg(), "00000/007.json": json.dumps({"url": URL})}
BY_URL = {
    "shards": {"00000.tar": make_tar(DOWNLOADED)},
    "img2dataset directories": DOWNLOADED,
    "a crawl": {"a.warc.gz": make_warc_gz(make_warc_response(URL, make_jpeg()))},
    "a mirror": {"a.example/img/heron.jpg": make_jpeg(), "a.example/heron.jpg": make_jpeg(130)},
    "file names": {"heron.jpg": make_jpeg()},
}
BY_NAME = {
    "mmc4 directories": {"0/0a1b.jpg": make_jpeg()},
    "an archived directory": {"0.tar": make_tar({"0/0a1b.jpg": make_jpeg()})},
}


@pytest.mark.parametrize("as_separate_inputs", [False, True])
@pytest.mark.parametrize(
    ("row", "images"), [(MMC4, name) for name in BY_URL | BY_NAME] + [(OBELICS, n) for n in BY_URL]
)
def test_dataset_images_resolve_in_every_input_layout(site, load_inputs, row, images, as_separate_inputs):
    write_files(site / "docs", {"a.jsonl": make_json_lines(row)})
    write_files(site / "images", (BY_URL | BY_NAME)[images])
    loaded = load_inputs(site / "docs/a.jsonl", site / "images") if as_separate_inputs else load_inputs(site)
    assert [(page.name, [image.width for image in page.images]) for page in loaded.pages] == [(MMC4["url"], [120])]
    assert (loaded.skips, len(loaded.unused)) == ([], images == "a mirror")


def test_mmc4_zip_preserves_segments_and_resolves_sibling_images(site, load_inputs):
    with zipfile.ZipFile(site / "docs.jsonl.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("docs.jsonl", make_json_lines(MMC4))
    (page,) = load_inputs(write_files(site, {"images/0/0a1b.jpg": make_jpeg()}) / "docs.jsonl.zip").pages
    assert page.page.paragraphs == MMC4["text_list"]
    assert (page.images[0].name, page.images[0].markup.position) == ("images/0/0a1b.jpg", 3)


def test_obelics_is_split_into_paragraphs(site, load_inputs):
    pq.write_table(pa.Table.from_pylist([OBELICS]), site / "train.parquet")
    (page,) = load_inputs(write_files(site, DOWNLOADED)).pages
    markup = page.images[0].markup
    assert page.page.paragraphs == [HERON, TRAM]
    assert (markup.position, markup.alt, markup.blocks) == (1, "A heron", [HERON, "Two words"])
    assert (markup.words_before, markup.words_after, page.images[0].name) == (0, 2, URL)


def test_file_name_shared_by_two_urls_is_ambiguous(site, load_inputs):
    other = OBELICS | {"images": [None, "https://b.example/heron.jpg", None]}
    loaded = load_inputs(write_files(site, {"a.jsonl": make_json_lines(OBELICS, other), "heron.jpg": make_jpeg()}))
    assert [skip.reason for skip in loaded.skips] == [Reason.MISSING] * 2


def test_find_missing_images_lists_unresolved_urls(site):
    page = make_page_response("https://b.example/", "here.jpg", '<img src="a.jpg" srcset="b.jpg 900w">')
    write_files(
        site,
        {
            "in/a.jsonl": make_json_lines(MMC4),
            "in/a.warc": page + make_warc_response("https://b.example/here.jpg", make_jpeg()),
        },
    )
    archived = ("https://b.example/", [["https://b.example/b.jpg", "https://b.example/a.jpg"]])
    assert [(item.page, item.image_urls) for item in find_missing_images([site / "in"])] == [
        archived,
        (MMC4["url"], [[URL]]),
    ]
    write_files(
        site, {"b.warc": make_warc_response(URL, make_html("x.jpg"), "text/html", http_headers=["x-robots-tag: noai"])}
    )
    assert [item.robots_headers for item in find_missing_images([site / "b.warc"])] == [[("x-robots-tag", "noai")]]
    write_files(site / "crawl", BY_URL["a crawl"])
    assert [(item.page, item.image_urls) for item in find_missing_images([site / "in", site / "crawl"])] == [archived]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_image_list_is_read_in_every_table_format(site, load_inputs, name):
    rows = [{"image": "img/50% #1?.jpg", "text": "A heron"}, {"image": str(site / "b.jpg"), "text": None}]
    lines = make_json_lines(*rows)
    files = {"a.csv": f"image,text\nimg\\50% #1?.jpg,A heron\n{site}/b.jpg,\n", "a.jsonl": lines}
    if name == "a.parquet":
        pq.write_table(pa.Table.from_pylist(rows), site / name)
    else:
        write_files(site, {name: files.get(name) or gzip.compress(lines.encode())})
    write_files(site, {"img/50% #1?.jpg": make_jpeg(), "b.jpg": make_jpeg(), "unlisted.jpg": make_jpeg()})
    for source in (site, site / name):
        loaded = load_inputs(source)
        assert loaded.captions == {"img/50% #1?.jpg": "A heron", "b.jpg": None}
        assert [page.name for page in loaded.pages] == [None, None]


@pytest.mark.parametrize("cell", ["../images/a/x.jpg", "{site}/images/a/x.jpg", "a/x.jpg", "x.jpg"])
def test_image_list_resolves_in_another_directory_only_if_it_is_an_input(site, load_inputs, cell):
    write_files(site, {"lists/a.csv": f"image,text\n{cell.format(site=site)},Heron\n", "images/a/x.jpg": make_jpeg()})
    assert load_inputs(site / "lists/a.csv", site / "images").captions == {"a/x.jpg": "Heron"}
    is_outside = cell.startswith(("..", "{"))
    assert list(load_inputs(site / "lists/a.csv").reasons.values()) == [
        Reason.OUTSIDE_ROOT if is_outside else Reason.MISSING
    ]


def test_missing_image_does_not_resolve_to_another_file_with_the_same_name(site, load_inputs):
    files = {"a.csv": "image,text\ncats/1.jpg,Cat\n2.jpg,Which", "dogs/1.jpg": make_jpeg()}
    loaded = load_inputs(write_files(site, files | {"dogs/2.jpg": make_jpeg(), "birds/2.jpg": make_jpeg(200)}))
    assert loaded.reasons == {"cats/1.jpg": Reason.MISSING, "2.jpg": Reason.MISSING}
    assert len(loaded.unused) == 3


def test_images_embedded_in_parquet_are_read(site, load_inputs):
    rows = [
        {"image": {"bytes": make_jpeg(100 + index), "path": "x.jpg"}, "caption": ["A", "heron"]} for index in range(3)
    ]
    pq.write_table(pa.Table.from_pylist(rows), site / "a.parquet")
    loaded = load_inputs(site)
    assert [(image.width, image.markup.caption) for image in loaded.images] == [(n, "A heron") for n in (100, 101, 102)]
    assert reread_image(loaded.pages[1].source, loaded.images[1].locator) == (make_jpeg(101), None)


def test_invalid_rows_are_skipped_and_valid_rows_are_read(site, load_inputs):
    valid_row = {"image": "x.jpg", "text": "A lone \ud83d surrogate"}
    invalid_lines = make_json_lines(
        [1], {"image": None, "text": "A"}, {"image": 7, "text": "A"}, MMC4 | {"text_list": "A"}
    )
    loaded = load_inputs(
        write_files(
            site,
            {
                "a.jsonl": make_json_lines(valid_row) + "{oops\n" + invalid_lines + make_json_lines(valid_row),
                "x.jpg": make_jpeg(),
            },
        )
    )
    assert [image.markup.caption for image in loaded.images] == ["A lone ? surrogate"] * 2
    assert [skip.detail.partition(":")[0] for skip in loaded.skips] == [f"line {index}" for index in range(2, 7)]


def test_truncated_table_preserves_complete_rows(site, load_inputs):
    rows = make_json_lines(*({"image": "x.jpg", "text": f"Heron {index**7}"} for index in range(40)))
    loaded = load_inputs(write_files(site, {"a.jsonl.gz": gzip.compress(rows.encode())[:-30], "x.jpg": make_jpeg()}))
    assert len(loaded.images) > 30
    assert loaded.reasons == {"a.jsonl.gz": Reason.TRUNCATED}


def test_table_without_image_columns_is_reported_in_a_directory(site, load_inputs):
    loaded = load_inputs(write_files(site, {"prices.csv": "item,price\ntea,2\n", "x.jpg": make_jpeg()}))
    assert (loaded.captions, list(loaded.unused_details)) == ({"x.jpg": None}, ["prices.csv"])


def test_img2dataset_parquet_images_are_read_and_unpadded(site, load_inputs):
    padded = encode_image(ImageOps.pad(make_image(400, 200), (128, 128), color="white"))
    sizes = {"width": 128, "height": 128, "original_width": 400, "original_height": 200}
    rows = [{"jpg": padded, "txt": "A heron", "error_message": None} | sizes, {"error_message": "HTTP Error 404"}]
    pq.write_table(pa.Table.from_pylist(rows), site / "00000.parquet")
    loaded = load_inputs(site)
    assert [(image.markup.caption, image.width, image.height) for image in loaded.images] == [("A heron", 400, 200)]
    assert loaded.images[0].pixels[:, :8].mean() < 100
    assert [skip.detail for skip in loaded.skips] == ["line 2: its image was not downloaded: HTTP Error 404"]


@pytest.mark.parametrize("codec", ["utf-16-le", "utf-16-be", "utf-16", "utf-32", "utf-8-sig"])
def test_tables_and_captions_are_decoded_with_or_without_bom(site, load_inputs, codec):
    texts = {"list.csv": "image,text\na.jpg,Un héron\n", "b.txt": "Un héron"}
    write_files(
        site, {name: text.encode(codec) for name, text in texts.items()} | {"a.jpg": make_jpeg(), "b.jpg": make_jpeg()}
    )
    assert load_inputs(site).captions == {"a.jpg": "Un héron", "b.jpg": "Un héron"}


def test_malformed_table_error_reports_the_first_line(site, load_inputs):
    with pytest.raises(InputError, match="line 1: not a JSON object"):
        load_inputs(write_files(site, {"a.jsonl": '{"image": "a.jpg",}\n'}) / "a.jsonl")


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("file_name,prompt", "x.jpg,A grey heron"),
        ("Filename;Caption", "x.jpg;A grey heron"),
        ("image_name| comment_number| comment", "x.jpg| 0| A grey heron"),
        ("id,bild,label,beschreibung", "7,x.jpg,bird,A grey heron"),
    ],
)
def test_list_columns_are_detected_by_name_or_content(site, load_inputs, header, row):
    loaded = load_inputs(write_files(site, {"a.csv": f"{header}\n{row}\n", "x.jpg": make_jpeg()}))
    assert (loaded.captions, loaded.unused) == ({"x.jpg": "A grey heron"}, [])


def test_ambiguous_columns_are_reported_until_the_settings_name_them(site, load_inputs):
    rows = [{"before": make_jpeg(), "After": make_jpeg(130), "en": "A grey heron", "de": "Ein grauer Reiher"}]
    pq.write_table(pa.Table.from_pylist(rows), site / "a.parquet")
    with pytest.raises(InputError, match=r"may be any of 'before', 'after': set inputs\.image_column"):
        load_inputs(site)
    with pytest.raises(InputError, match="it has no column 'fr'"):
        load_inputs(site, settings=InputsSettings(image_column="After", text_column="fr"))
    for column, width in (("before", 120), ("After", 130)):
        (image,) = load_inputs(site, settings=InputsSettings(image_column=column, text_column="de")).images
        assert (image.width, image.markup.caption) == (width, "Ein grauer Reiher")
        assert reread_image(str(site), image.locator)[0] == make_jpeg(width)


def test_embedded_images_are_cached_as_bytes_and_format_1_locators_are_reread(site, tmp_path, load_inputs):
    data, url = make_jpeg(), "data:image/jpeg;base64," + base64.b64encode(make_jpeg(130)).decode()
    pq.write_table(pa.table({"image": [data], "text": ["Heron"]}), site / "a.parquet")
    loaded = load_inputs(write_files(site, {"b.jsonl": make_json_lines({"image": url, "text": "Tram"})}))
    assert next(iter(loaded.sizes)) == f"data:image/jpeg,{compute_digest(data)}"
    assert {file.read_bytes() for file in (tmp_path / "work").glob("*.unpacked")} == {data, make_jpeg(130)}
    locator = json.dumps(["a.parquet", 4, 0, 2500, False, None, compute_digest(data)])
    for cache_directory in (str(tmp_path / "work"), None):
        assert reread_image(str(site), locator, cache_directory) == (data, None)


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("list.tsv", "a.svg\tA heron in water\nb.jpg\tA tram in town\n"),
        ("list.csv", "A heron in water,a.svg\nA tram in town,b.jpg\n"),
        ("list.csv", "figure;legend\na.svg;A heron in water\nb.jpg;A tram in town\n"),
        (
            "list.jsonl",
            '{"image": "a.svg", "text": {"en": "A heron in water"}}\n'
            '{"image": "b.jpg", "text": ["A tram", null, {"caption": "in town"}]}\n',
        ),
    ],
    ids=["no header", "no header, text first", "unknown names", "nested texts"],
)
def test_list_form_gives_every_caption(site, load_inputs, name, table):
    svg = '<svg xmlns="http://www.w3.org/2000/svg" width="200" height="200"><circle r="90"/></svg>'
    loaded = load_inputs(write_files(site, {name: table, "a.svg": svg, "b.jpg": make_jpeg()}))
    assert loaded.captions == {"a.svg": "A heron in water", "b.jpg": "A tram in town"}


def test_open_clip_list_and_binary_texts(site, load_inputs):
    write_files(site, {"list.csv": "filepath\ttitle\na.jpg\tHeron\n", "a.jpg": make_jpeg(), "b.jpg": make_jpeg()})
    pq.write_table(pa.table({"image": ["b.jpg"], "txt": ["Café".encode()]}), site / "list.parquet")
    assert load_inputs(site).captions == {"a.jpg": "Heron", "b.jpg": "Café"}
