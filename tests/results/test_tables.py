import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from upath import UPath

from gpulinks.errors import InputError
from gpulinks.results.tables import Table

SCHEMA = pa.schema({"number": pa.int64(), "text": pa.string()})
ROW_COUNTS = {"000000.parquet": 10, "000002.parquet": 0, "000005.parquet": 7}


def write_parts(directory):
    start = 0
    for name, row_count in ROW_COUNTS.items():
        numbers = range(start, start := start + row_count)
        pq.write_table(pa.table([list(numbers), list(map(str, numbers))], schema=SCHEMA), directory / name, 3)
    return UPath(directory)


@pytest.fixture(scope="module", params=[ROW_COUNTS, None], ids=["recorded", "counted"])
def table(request, tmp_path_factory):
    return Table(write_parts(tmp_path_factory.mktemp("parts [1]")), SCHEMA, request.param)


def test_parts_are_streamed_in_order(table):
    assert len(table) == 17
    assert [len(batch) for batch in table.batches()] == [10, 0, 7]
    assert list(table.rows(["number"])) == [{"number": number} for number in range(17)]
    assert table.read(["text", "number"]).column_names == ["text", "number"]


@given(st.lists(st.integers(0, 16)))
def test_take_preserves_order_and_duplicates(table, rows):
    assert table.take(rows).to_pydict() == {"number": rows, "text": list(map(str, rows))}


@pytest.mark.parametrize("row", [-1, 17])
def test_out_of_range_error_names_the_row(table, row):
    with pytest.raises(InputError, match=f"row {row} is out of range"):
        table.take([3, row])


def test_unknown_column_error_lists_columns(table):
    with pytest.raises(InputError, match="no column 'txt'; it has number, text"):
        table.read(["txt"])


def test_take_opens_only_required_parts(tmp_path):
    table = Table(write_parts(tmp_path), SCHEMA, ROW_COUNTS)
    (tmp_path / "000000.parquet").unlink()
    assert table.take([12])["number"].to_pylist() == [12]
    with pytest.raises(InputError, match=r"000000\.parquet is missing"):
        table.take([2])


def test_replaced_part_raises_input_error(tmp_path):
    table = Table(write_parts(tmp_path), SCHEMA, ROW_COUNTS)
    (tmp_path / "000005.parquet").replace(tmp_path / "000000.parquet")
    with pytest.raises(InputError, match="has changed"):
        table.take([0])


def test_missing_directory_is_an_empty_table(tmp_path):
    table = Table(UPath(tmp_path / "skipped"), SCHEMA)
    assert len(table) == 0
    assert table.read().schema == SCHEMA


def test_take_accepts_mask_scalar_row_and_single_column(table):
    assert table.take([number % 8 == 7 for number in range(17)], "number").to_pydict() == {"number": [7, 15]}
    assert table.take(3, "text").to_pydict() == {"text": ["3"]}


@pytest.mark.parametrize("rows", [[1.5], [True, False], [[1]], "1"])
def test_take_rejects_non_integer_rows(table, rows):
    with pytest.raises(InputError, match="integers or a boolean mask"):
        table.take(rows)


@pytest.mark.parametrize("columns", [None, ["added"], ["name", "added"], ["name"]])
def test_column_missing_from_older_part_is_null(tmp_path, columns):
    schema = pa.schema({"added": pa.int64(), "name": pa.string()})
    pq.write_table(pa.table({"name": ["a", "b", "c"]}), tmp_path / "000000.parquet", row_group_size=2)
    pq.write_table(pa.table({"added": [7], "name": ["d"]}), tmp_path / "000001.parquet")
    expected = pa.table({"added": [None, None, None, 7], "name": list("abcd")}).select(columns or schema.names)
    table = Table(UPath(tmp_path), schema)
    assert table.read(columns).equals(expected)
    assert table.take([3, 2, 0], columns).equals(expected.take([3, 2, 0]))
