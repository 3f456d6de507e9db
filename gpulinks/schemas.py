"""Arrow schemas of the tables in an output directory."""

import pyarrow as pa

FORMAT_VERSION = 2
"""The version that is written. All earlier versions are read; a column that a part lacks is read as null."""
PREVIEW_SIZE = 40
"""The side length of the grayscale preview of each image in `work/`."""
_METADATA = {"gpulinks.format_version": str(FORMAT_VERSION)}

CANDIDATES = pa.list_(pa.struct({"paragraph_index": pa.int32(), "paragraph": pa.string(), "score": pa.float32()}))
TAGS = pa.list_(pa.struct({"term": pa.string(), "score": pa.float32()}))

IMAGES = pa.schema(
    {
        "source": pa.string(),
        "page": pa.string(),
        "image": pa.string(),
        "sha256": pa.string(),
        "width": pa.int32(),
        "height": pa.int32(),
        "alt": pa.string(),
        "caption": pa.string(),
        "paragraph": pa.string(),
        "paragraph_index": pa.int32(),
        "link_score": pa.float32(),
        "candidates": CANDIDATES,
        "cluster": pa.int64(),
        "tags": TAGS,
        "locator": pa.string(),
        "duplicate_group": pa.int64(),
        "position": pa.int32(),
        "language": pa.string(),
        "clip_score": pa.float32(),
    },
    _METADATA,
)

PAGES = pa.schema(
    {
        "source": pa.string(),
        "page": pa.string(),
        "title": pa.string(),
        "language": pa.string(),
        "paragraphs": pa.list_(pa.string()),
        "image_count": pa.int32(),
    },
    _METADATA,
)

SKIPPED = pa.schema(dict.fromkeys(["source", "page", "image", "reason", "detail"], pa.string()), _METADATA)


def add_missing_columns(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return the columns of `schema`, in its order. One that `table` lacks, as in an earlier format, is null."""
    names = table.column_names
    if names == schema.names:
        return table
    columns = [table[field.name] if field.name in names else pa.nulls(len(table), field.type) for field in schema]
    return pa.table(columns, schema=schema)
