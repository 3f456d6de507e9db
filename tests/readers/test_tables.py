import csv
import io
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulinks.errors import InputError
from gpulinks.readers.tables import iter_csv_rows, read_rows
from tests.support.inputs import make_json_lines

STANDARD_CSV = 'image,text\na.jpg,"Un café crème, très chaud"\nb.jpg,\n'
ROWS = [{"image": "a.jpg", "text": "Un café crème, très chaud"}, {"image": "b.jpg", "text": None}]


def read_content(tmp_path, content, **options):
    (tmp_path / "list").write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_rows(tmp_path / "list", ["image", "text"], **options))


@pytest.mark.parametrize(
    "content",
    [
        STANDARD_CSV,
        STANDARD_CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        STANDARD_CSV.replace("\n", "\r"),
        STANDARD_CSV.encode("cp1252"),
        "image\ttext\r\na.jpg\tUn café crème, très chaud\r\nb.jpg\r\n".encode("utf-16"),
        "sep=;\nImage ; TEXT;;\na.jpg;Un café crème, très chaud;;\n;;;\n\nb.jpg;;;\n",
        "My photographs, 2024\n\n" + STANDARD_CSV,
        ',text,image\n0, "Un café crème, très chaud" , a.jpg\n1,,b.jpg',
        '\ufeff\n{"Image": "a.jpg", "text": "Un caf\\u00e9 crème, très chaud"}\r\n\r\n{"image": "b.jpg"}',
    ],
)
def test_encodings_and_dialects_give_the_same_rows(tmp_path, content):
    assert read_content(tmp_path, content) == ROWS


def test_parquet_and_optional_columns(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS).rename_columns(["Image", "Text"]), tmp_path / "a.parquet")
    assert list(read_rows(tmp_path / "a.parquet", ["image"], ["text", "page"])) == [
        row | {"page": None} for row in ROWS
    ]


def test_unbalanced_quotes_do_not_consume_following_rows(tmp_path):
    rows = read_content(tmp_path, 'image,text\na,"Open\nb,"Hi" she said\nc,"Two\nlines"\nd,5" nail\n')
    assert [(row.line, row["text"]) for row in rows] == [
        (2, '"Open'),
        (3, '"Hi" she said'),
        (4, "Two\nlines"),
        (6, '5" nail'),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("picture;text\na;b\n", "has no column image; it has 'picture', 'text'"),
        ("image,text\na,one, two\n", "line 2: 3 cells under 2 headers"),
        ("image,text,Text\na,b,c\n", "two columns are named text"),
        ('{"image": "a", "text": "b"}\n{"image"\n', "line 2: not a JSON object"),
        ('[{"image": "a", "text": "b"}]', "JSON array"),
        (b"PAR1 cut", "Parquet"),
        (b"\xd0\xcf\x11\xe0", "save it as CSV"),
    ],
)
def test_error_message_includes_the_path_and_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=f"list.*{message}"):
        read_content(tmp_path, content)


def test_first_json_row_may_omit_a_required_column(tmp_path):
    assert read_content(tmp_path, make_json_lines({"image": "b.jpg"}, ROWS[0])) == ROWS[::-1]


def test_xlsx_workbook_raises(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w") as archive:
        archive.writestr("[Content_Types].xml", "")
        archive.writestr("xl/workbook.xml", "")
    with pytest.raises(InputError, match="save it as CSV"):
        list(read_rows(tmp_path / "a.xlsx", ["image"]))


def test_missing_file_raises(tmp_path):
    with pytest.raises(InputError, match=r"absent\.csv: no such file"):
        list(read_rows(tmp_path / "absent.csv", ["image"]))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text('a",;\t\n\r é').map("x{}".format), max_size=5), st.sampled_from(",;\t"))
def test_csv_writer_output_round_trips(texts, delimiter):
    rows = [["image", "text"], *([f"{index}.jpg", text] for index, text in enumerate(texts))]
    stream = io.StringIO(newline="")
    csv.writer(stream, delimiter=delimiter).writerows(rows)
    stream.seek(0)
    assert [cells for _, cells in iter_csv_rows(stream, rows[0].__eq__)] == rows
