"""The layout of `index/`, and the function that builds it. Searches use the indexes instead of scanning tables."""

import uuid
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from upath import UPath

from gpulinks.errors import InputError
from gpulinks.output_directory import Manifest, OutputLayout, VersionedModel
from gpulinks.results.descriptors import write_descriptor_index
from gpulinks.results.embeddings import write_embeddings
from gpulinks.results.keywords import write_keyword_index
from gpulinks.results.postings import write_flat_arrays
from gpulinks.results.segments import prune_terms, read_terms, write_segment_index
from gpulinks.results.tables import Table
from gpulinks.settings import Settings
from gpulinks.storage import read_ipc_table
from gpulinks.threads import Mapper, map_in_threads

if TYPE_CHECKING:  # Imports torch, and keyword search imports this module.
    from gpulinks.linking.retrieval import RetrievalModel, RetrievalVectors

# Relative to the output directory.
CATALOG_PATH = "index/catalog.json"
KEYWORD_INDEX_PATH = "index/keywords"
SEGMENT_INDEX_PATH = "index/segments"
PAGE_OFFSETS_PATH = "index/segments/pages.arrow"
DESCRIPTOR_INDEX_PATH = "index/looks"
# A query is analyzed once per language.
_MAX_QUERY_LANGUAGES = 16


class Catalog(VersionedModel):
    languages: list[str]
    """Page languages by descending frequency."""


def write_indexes(
    layout: OutputLayout, manifest: Manifest, images: Table, pages: Table, mapper: Mapper = map_in_threads
) -> None:
    """Write all indexes of `images` and `pages`, replacing existing ones. The catalog is written last.

    `mapper` reads the descriptors and encodes the paragraphs of each part. The caller merges them into blocks.
    """
    directory = layout.output_directory
    write_keyword_index(directory / KEYWORD_INDEX_PATH, images)
    tag_input_paths = [layout.get_tag_inputs_path(part.shard_id) for part in manifest.parts if part.images]
    write_descriptor_index(directory / DESCRIPTOR_INDEX_PATH, mapper(_read_descriptors, tag_input_paths))
    if manifest.settings.vision.clip != "off":
        _index_embeddings(layout, manifest, len(images))
    language_counts = _index_paragraphs(layout, manifest.settings, pages, mapper)
    languages = [language for language, _ in language_counts.most_common(_MAX_QUERY_LANGUAGES)]
    Catalog(languages=languages or ["en"]).write(directory / CATALOG_PATH)


def _split_table(table: Table) -> list[Table]:
    """Return a table for each part of `table` that has rows."""
    row_counts = zip(table.parts, np.diff(table.starts).tolist(), strict=True)
    return [Table(table.directory, table.schema, {part.name: count}) for part, count in row_counts if count]


def _index_paragraphs(layout: OutputLayout, settings: Settings, pages: Table, mapper: Mapper) -> Counter[str]:
    """Write the segment index, and return the page count per language."""
    language_counts: Counter[str] = Counter()
    page_lengths = [np.zeros(1, np.int64)]
    prune_terms(layout.output_directory, [part.stem for part in pages.parts])

    def iter_vectors() -> Iterator["RetrievalVectors"]:
        encode_part = partial(_encode_pages, layout.output_directory, layout.model, settings, uuid.uuid4().int)
        for languages, lengths, vectors in mapper(encode_part, _split_table(pages)):
            language_counts.update(languages)
            page_lengths.append(lengths)
            if vectors is not None:
                yield vectors

    write_segment_index(layout.output_directory / SEGMENT_INDEX_PATH, iter_vectors(), settings.seed)
    _load_retrieval_model.cache_clear()
    write_flat_arrays(layout.output_directory / PAGE_OFFSETS_PATH, {"starts": np.cumsum(np.concatenate(page_lengths))})
    return language_counts


def _index_embeddings(layout: OutputLayout, manifest: Manifest, row_count: int) -> None:
    from gpulinks.model.clip_rows import read_embeddings

    paths = [layout.get_linked_path(part.shard_id) for part in manifest.parts if part.images]
    shape = row_count, read_embeddings(read_ipc_table(paths[0])).shape[1]
    batches = (read_embeddings(read_ipc_table(path)) for path in paths)
    write_embeddings(layout.output_directory, batches, shape, manifest.settings.seed)


def _read_descriptors(tag_inputs_path: UPath) -> NDArray[np.float16]:
    from gpulinks.tagging.inputs import Descriptors

    return Descriptors.from_table(read_ipc_table(tag_inputs_path)).vectors


def _encode_pages(
    output_directory: UPath, model_directory: UPath, settings: Settings, build_id: int, pages: Table
) -> tuple[Counter[str], NDArray[np.int32], "RetrievalVectors | None"]:
    """Return, for the one part of `pages`, its languages, each page's paragraph count, and any segment vectors."""
    rows = pages.read(["language", "paragraphs"])
    languages = Counter(rows["language"].to_pylist())
    lengths = rows["paragraphs"].combine_chunks().value_lengths().to_numpy()
    if not (paragraph_count := int(lengths.sum())):
        return languages, lengths, None
    terms = read_terms(output_directory, pages.parts[0], settings.text)
    if len(terms.offsets) != paragraph_count + 1:
        raise InputError(
            f"the cached terms of {pages.parts[0]} cover {len(terms.offsets) - 1} paragraphs, "
            f"expected {paragraph_count}"
        )
    return languages, lengths, _load_retrieval_model(model_directory, settings, build_id).encode_segments(terms)


@lru_cache(maxsize=1)
def _load_retrieval_model(model_directory: UPath, settings: Settings, build_id: int) -> "RetrievalModel":
    """Load once per process and `build_id`: a later build may find another model in `model_directory`."""
    import torch

    from gpulinks.linking.linker import Linker
    from gpulinks.linking.retrieval import RetrievalModel

    return RetrievalModel(Linker.load(model_directory, settings, torch.device("cpu")))
