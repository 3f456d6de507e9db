"""The `mmc4` format: JSON Lines of interleaved image-text documents."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import accumulate

from upath import UPath

from gpulinks.exports.base import Destination, Exporter, ExportSummary, Row, Selection
from gpulinks.exports.jsonl import write_json_lines
from gpulinks.storage import write_bytes

PageKey = tuple[str, str | None]
# Bounds the repeated text, and the width of the matrix, for a gallery.
_MAX_TEXT_COPIES = 8


class Mmc4Exporter(Exporter):
    """One document per page with a linked image, and one per image that has a text but no page."""

    name = "mmc4"
    default_destination = "mmc4.jsonl"
    supports_image_directory = True

    def write_rows(self, selection: Selection, destination: Destination) -> ExportSummary:
        write_json_lines(_iter_documents(selection), destination)
        return selection.summary


def _iter_documents(selection: Selection) -> Iterator[Row]:
    for part_index in selection.part_indexes:
        pages = _group_by_page(selection, part_index)
        rows = [row for _, page_rows in pages for row in page_rows]
        if (image_directory := selection.options.image_directory) is not None:
            rows = [row for row, _ in selection.map_images(partial(_save_image, selection, image_directory), rows)]
        saved_ids = set(map(id, rows))
        for texts, page_rows in pages:
            if saved_rows := [selection.remove_paths(row) for row in page_rows if id(row) in saved_ids]:
                selection.summary.images += len(saved_rows)
                yield _build_document(texts, saved_rows, selection.options.resize)
    selection.check_input_available()


def _group_by_page(selection: Selection, part_index: int) -> list[tuple[list[str], list[Row]]]:
    """Return (paragraphs, linked rows) for each page of one part, in row order."""
    captures: defaultdict[PageKey, list[list[str]]] = defaultdict(list)
    for page in selection.results.pages.read_part(part_index, ["source", "page", "paragraphs"]).to_pylist():
        captures[page["source"], page["page"]].append(page["paragraphs"])
    documents: dict[int, tuple[list[str], list[Row]]] = {}
    for row in selection.read_rows(part_index):
        if row["page"] is None and (text := row["caption"] or row["paragraph"]):
            # The input pairs this text with the image, so the link is certain.
            texts, row = [text], {**row, "paragraph_index": 0, "link_score": 1.0, "candidates": []}
        elif row["page"] is not None and row["paragraph"] is not None:
            # An archive can contain several captures of one URL.
            texts = next(texts for texts in captures[row["source"], row["page"]] if _matches_capture(row, texts))
        else:
            selection.summary.left_out["no-paragraph"] += 1
            continue
        documents.setdefault(id(texts), (texts, []))[1].append(row)
    return list(documents.values())


def _matches_capture(row: Row, texts: list[str]) -> bool:
    """Return whether `texts` has the linked paragraph and all candidates of `row` at their recorded indexes."""
    links = [row, *row["candidates"]]
    return all(texts[(index := link["paragraph_index"]) : index + 1] == [link["paragraph"]] for link in links)


def _build_document(paragraphs: list[str], rows: list[Row], resize: int | None = None) -> Row:
    """Give each image its own copy of a shared paragraph.

    open_flamingo assigns images to texts one-to-one from `similarity_matrix`, and drops an image that gets no text.
    """
    link_counts = Counter(row["paragraph_index"] for row in rows)
    copy_counts = [min(link_counts[index], _MAX_TEXT_COPIES) or 1 for index in range(len(paragraphs))]
    starts = [0, *accumulate(copy_counts)]
    image_infos, matrix, used_counts = [], [], Counter[int]()
    for row in rows:
        paragraph_index = row["paragraph_index"]
        text_index = starts[paragraph_index] + used_counts[paragraph_index] % _MAX_TEXT_COPIES
        used_counts[paragraph_index] += 1
        # A run stores only the scores of the link and its candidates.
        scores = [0.0] * starts[-1]
        for candidate in row["candidates"]:
            scores[starts[candidate["paragraph_index"]]] = candidate["score"]
        scores[text_index] = row["link_score"]
        image_infos.append(_build_image_info(row, text_index, resize))
        matrix.append(scores)
    texts = [text for text, count in zip(paragraphs, copy_counts, strict=True) for _ in range(count)]
    url = rows[0]["page"] or rows[0]["image"]
    return {"url": url, "text_list": texts, "image_info": image_infos, "similarity_matrix": matrix}


def _get_image_name(row: Row, resize: int | None) -> str:
    """An existing file is not written again, so the name must determine the content."""
    return f"{row['sha256']}-{resize}.jpg" if resize else f"{row['sha256']}.jpg"


def _build_image_info(row: Row, text_index: int, resize: int | None) -> Row:
    return {
        "image_name": _get_image_name(row, resize),
        "raw_url": row["image"],
        "matched_text_index": text_index,
        "matched_sim": row["link_score"],
        "face_detections": None,
        "tags": [tag["term"] for tag in row["tags"]],
    }


def _save_image(selection: Selection, directory: UPath, row: Row) -> None:
    if not (path := directory / _get_image_name(row, selection.options.resize)).exists():
        write_bytes(path, selection.read_jpeg(row))
