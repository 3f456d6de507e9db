"""Select the image and text columns of an image list: by the settings, by their names, or by their cells."""

from typing import Any, NamedTuple

from gpulinks.io.file_types import detect_image_format
from gpulinks.readers.tables import Row, format_columns, is_image_path, normalize_column_name

# Of several primary columns, each row uses the first that has a value. Several secondary columns are ambiguous.
_PRIMARY_IMAGE_COLUMNS = ("image", "file_name", "jpg", "png", "webp")
_PRIMARY_TEXT_COLUMNS = ("text", "caption", "txt")
_SECONDARY_IMAGE_COLUMNS = {
    *("filename", "file", "path", "filepath", "file_path", "img", "img_path", "jpeg"),
    *("image_path", "image_file", "image_filename", "image_name", "image_url", "image_bytes"),
}
_SECONDARY_TEXT_COLUMNS = {"prompt", "captions", "description", "sentence", "sentences", "alt", "alt_text", "comment"}
_MIN_TEXT_WORDS = 3
"""The mean word count that distinguishes a column of captions from one of labels or IDs."""


class ListColumns(NamedTuple):
    image: tuple[str, ...]
    text: tuple[str, ...]


DEFAULT_COLUMNS = ListColumns(_PRIMARY_IMAGE_COLUMNS, _PRIMARY_TEXT_COLUMNS)


class ColumnError(ValueError):
    """The table is not an image list, or its columns are ambiguous."""


def is_list_header(names: set[str], settings: tuple[str, ...]) -> bool:
    image_column, text_column = map(normalize_column_name, settings or ("", ""))
    image_names = {image_column} if image_column else {*_PRIMARY_IMAGE_COLUMNS, *_SECONDARY_IMAGE_COLUMNS}
    text_names = {text_column} if text_column else {*_PRIMARY_TEXT_COLUMNS, *_SECONDARY_TEXT_COLUMNS}
    return bool(names & image_names and names & text_names)


def select_columns(rows: list[Row], settings: tuple[str, ...]) -> ListColumns:
    """Select from the first `rows` of a table. `settings` is `ScanCache.columns`. Raises `ColumnError`."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    image_column, text_column = map(normalize_column_name, settings or ("", ""))
    for setting, name in (("image_column", image_column), ("text_column", text_column)):
        if name and name not in names:
            raise ColumnError(
                f"it has no column {name!r} (inputs.{setting}); its columns are {format_columns(rows[0])}"
            )
    if image_column:
        image: tuple[str, ...] = (image_column,)
    elif set(names) & {*_PRIMARY_IMAGE_COLUMNS}:
        image = _PRIMARY_IMAGE_COLUMNS
    else:
        # A table of URLs, such as img2dataset's metadata, describes images that have their own rows.
        candidates = [name for name in names if name != "url" and _has_images(_get_cells(rows, name))]
        if "image_url" in names and not candidates:
            candidates = ["image_url"]
        image = _select_one(candidates, _SECONDARY_IMAGE_COLUMNS, "image", rows)
    if text_column:
        return ListColumns(image, (text_column,))
    if set(names) & {*_PRIMARY_TEXT_COLUMNS}:
        return ListColumns(image, _PRIMARY_TEXT_COLUMNS)
    # Label and ground truth files have a `page` or `category` column, and their texts are not captions.
    may_infer = not {"page", "category"} & set(names)
    candidates = [
        name
        for name in names
        if name not in image and (name in _SECONDARY_TEXT_COLUMNS or (may_infer and _has_texts(_get_cells(rows, name))))
    ]
    if may_infer and "title" in names and not candidates:  # open_clip's default.
        candidates = ["title"]
    return ListColumns(image, _select_one(candidates, _SECONDARY_TEXT_COLUMNS, "text", rows))


def _select_one(candidates: list[str], preferred: set[str], kind: str, rows: list[Row]) -> tuple[str]:
    candidates = [name for name in candidates if name in preferred] or candidates
    if len(candidates) > 1:
        names = ", ".join(repr(name[:40]) for name in candidates[:12])
        raise ColumnError(f"the {kind} column may be any of {names}: set inputs.{kind}_column")
    if not candidates:
        raise ColumnError(
            f"its columns are {format_columns(rows[0])}; a list needs the columns image and text, "
            "or the settings inputs.image_column and inputs.text_column"
        )
    return (candidates[0],)


def _get_cells(rows: list[Row], name: str) -> list[Any]:
    return [row[name] for row in rows if row.get(name) is not None]


def _has_images(cells: list[Any]) -> bool:
    def is_image(cell: Any) -> bool:
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, bytes):
            return detect_image_format(cell) is not None
        return isinstance(cell, str) and (cell.startswith("data:image/") or is_image_path(cell))

    return 2 * sum(map(is_image, cells)) > len(cells)


def _has_texts(cells: list[Any]) -> bool:
    texts = [cell[0] if isinstance(cell, list) and cell else cell for cell in cells]
    word_count = sum(len(text.split()) for text in texts if isinstance(text, str))
    return bool(cells) and word_count >= _MIN_TEXT_WORDS * len(cells) and not _has_images(cells)
