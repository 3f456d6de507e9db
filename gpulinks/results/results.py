"""`Results`, the facade over a finished run. It passes its tables and manifest to the dataset, indexes and searches."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from numpy.typing import NDArray
from upath import UPath

from gpulinks import schemas
from gpulinks.errors import InputError, SettingsError
from gpulinks.output_directory import (
    Manifest,
    OutputLayout,
    find_results_directory,
    lock_output_directory,
    read_manifest,
)
from gpulinks.output_files import commit_run, publish_run, verify_run_files
from gpulinks.results.filters import FilterOptions, Filters, RowSelection, read_duplicate_groups
from gpulinks.results.tables import ImageHit, ParagraphHit, Table
from gpulinks.staging import discard_staged_files
from gpulinks.storage import Location, copy_file, map_io_calls, resolve_path

# These modules are imported on first use, so that `load` imports neither torch nor the text analyzer.
if TYPE_CHECKING:
    from gpulinks.model import Model
    from gpulinks.results.dataset import ResultsDataset
    from gpulinks.results.iterable_dataset import IterableResultsDataset
    from gpulinks.results.keyword_search import KeywordSearch
    from gpulinks.results.originals import OriginalReader
    from gpulinks.results.paragraph_search import ParagraphSearch
    from gpulinks.results.relocation import MovedInputs, Relocation
    from gpulinks.results.similar_search import SimilarSearch
    from gpulinks.vision.decode import AnyImage


class Results:
    """The output directory of a run. Tables, indexes and the model are read lazily.

    `images`, `pages` and `skipped` are its tables, and `manifest` is `run.json`.
    """

    def __init__(self, output_directory: UPath, manifest: Manifest, relocation: "Relocation | None" = None) -> None:
        self._relocation = relocation
        self._last_selection: tuple[Filters, RowSelection] | None = None
        self.output_directory = output_directory
        self.manifest = manifest
        self.layout = OutputLayout(output_directory)
        self.images = Table(self.layout.images, schemas.IMAGES, {part.name: part.images for part in manifest.parts})
        self.pages = Table(self.layout.pages, schemas.PAGES, {part.name: part.pages for part in manifest.parts})
        self.skipped = Table(self.layout.skipped, schemas.SKIPPED)

    def __len__(self) -> int:
        return len(self.images)

    def __repr__(self) -> str:
        return f"<Results in {self.output_directory}: {len(self):,} images, {self.manifest.counts.pages:,} pages>"

    def __reduce__(self) -> tuple[type["Results"], tuple[UPath, Manifest, "Relocation | None"]]:
        # The unpickled object reopens the indexes, so their contents are not serialized.
        return type(self), (self.output_directory, self.manifest, self._relocation)

    def search(
        self, query: str, top: int = 20, *, min_score: float = 0.0, **filters: Unpack[FilterOptions]
    ) -> list[ImageHit]:
        """Return up to `top` images whose tags match the words of `query`, by descending score.

        An image file that occurs on several pages is returned once, with the highest-scoring page. With
        `deduplicate`, so is each duplicate group.
        """
        if not isinstance(query, str):
            raise SettingsError(f"query must be a string, got {type(query).__name__}")
        _check_top(top)
        return self._keyword_search(query, top, *self._get_search_scope(Filters.from_options(min_score, filters)))

    def search_similar(
        self,
        image: "AnyImage",
        top: int = 20,
        *,
        model: "Model | None" = None,
        min_score: float = 0.0,
        **filters: Unpack[FilterOptions],
    ) -> list[ImageHit]:
        """Return up to `top` images that look like `image`, by descending cosine of their descriptors.

        `image` and `model` are as in `search_image`, and the filters as in `search`.
        """
        from gpulinks.vision.decode import to_path_or_bytes

        _check_top(top)
        scope = self._get_search_scope(Filters.from_options(min_score, filters))
        return self._similar_search(model or self.model, to_path_or_bytes(image), top, *scope)

    def search_image(
        self, image: "AnyImage", text: str | None = None, top: int = 10, *, model: "Model | None" = None
    ) -> list[ParagraphHit]:
        """Return up to `top` paragraphs from all pages for `image` and its caption `text`, by descending score.

        `image` is any input of `read_image`. Without `text`, the texts of the image's nearest neighbors in the run
        are used. `model` is the run's model; pass it to load it with a specific device or encoder.
        """
        from gpulinks.vision.decode import to_path_or_bytes

        if not isinstance(text, str | None):
            raise SettingsError(f"text must be a string, got {type(text).__name__}")
        _check_top(top)
        return self._paragraph_search(model or self.model, to_path_or_bytes(image), text or "", top)

    def embeddings(self) -> NDArray[np.float16]:
        """Return the unit-norm CLIP embedding of each row, [rows, E]. A local file is memory-mapped."""
        from gpulinks.results.embeddings import load_embeddings

        if self.manifest.settings.vision.clip == "off":
            raise InputError(f"{self.output_directory} has no embeddings: they need a run with --config clip")
        return load_embeddings(self.output_directory, len(self))

    @cached_property
    def model(self) -> "Model":
        """The model that produced these results."""
        from gpulinks.model import Model

        return Model.load(self.layout.model)

    def dataset(
        self,
        transform: Callable[..., Any] | None = None,
        min_score: float = 0.0,
        size: int | None = None,
        **filters: Unpack[FilterOptions],
    ) -> "ResultsDataset":
        """Return a map-style torch `Dataset` with one item per row that passes `min_score` and `filters`."""
        from gpulinks.results.dataset import ResultsDataset
        from gpulinks.results.items import ItemBuilder

        builder = ItemBuilder(self.create_original_reader(), transform, size)
        return ResultsDataset(self.images, self.select_rows(min_score, **filters), builder)

    def iterable_dataset(
        self,
        transform: Callable[..., Any] | None = None,
        min_score: float = 0.0,
        size: int | None = None,
        *,
        shuffle_buffer: int = 1000,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        drop_remainder: bool = False,
        **filters: Unpack[FilterOptions],
    ) -> "IterableResultsDataset":
        """Return a torch `IterableDataset` with the items of `dataset`, which reads the input in storage order.

        Each worker shuffles with a buffer of at most `shuffle_buffer` image files; 0 keeps the row order. `rank` and
        `world_size` default to those of `torch.distributed`. The item counts of the ranks differ by at most 1;
        `drop_remainder` makes them equal by omitting fewer than `world_size` rows.
        """
        from gpulinks.results.items import ItemBuilder
        from gpulinks.results.iterable_dataset import IterableResultsDataset

        return IterableResultsDataset(
            self.images,
            self.select_rows(min_score, **filters),
            ItemBuilder(self.create_original_reader(), transform, size),
            shuffle_buffer=shuffle_buffer,
            seed=seed,
            rank=rank,
            world_size=world_size,
            drop_remainder=drop_remainder,
        )

    def select_rows(self, min_score: float = 0.0, **filters: Unpack[FilterOptions]) -> RowSelection:
        """Return the `mask` of the rows of `images` that pass the filters, and the `left_out` count of each filter."""
        return Filters.from_options(min_score, filters).select_rows(self.images)

    def create_original_reader(self) -> "OriginalReader":
        """Return a reader of the rows' image files, at the current location of the input."""
        from gpulinks.results.originals import OriginalReader

        return OriginalReader(self.output_directory, self._relocation)

    def _get_search_scope(self, filters: Filters) -> tuple[NDArray[np.bool_] | None, NDArray[np.int64] | None]:
        """Return the row mask and the duplicate groups. A group's best row depends on the query, so none is removed."""
        groups = self._duplicate_groups if filters.deduplicate else None
        if (filters := replace(filters, deduplicate=False)) == Filters():
            return None, groups
        if (cached := self._last_selection) is None or cached[0] != filters:
            cached = self._last_selection = filters, filters.select_rows(self.images)
        return cached[1].mask, groups

    @cached_property
    def _duplicate_groups(self) -> NDArray[np.int64]:
        return read_duplicate_groups(self.images)

    @cached_property
    def _similar_search(self) -> "SimilarSearch":
        from gpulinks.results.similar_search import SimilarSearch

        return SimilarSearch(self.output_directory, self.images)

    @cached_property
    def _keyword_search(self) -> "KeywordSearch":
        if self.manifest.settings.vision.clip != "off":
            from gpulinks.results.clip_search import ClipSearch

            return ClipSearch(self.layout, self.manifest, self.images)
        from gpulinks.results.keyword_search import KeywordSearch

        return KeywordSearch(self.layout, self.manifest, self.images)

    @cached_property
    def _paragraph_search(self) -> "ParagraphSearch":
        from gpulinks.results.paragraph_search import ParagraphSearch

        return ParagraphSearch(self.output_directory, self.images, self.pages)


def load(out: Location, inputs: "MovedInputs | None" = None) -> Results:
    """Open `out`, the output directory of a finished run. Raises `InputError` for any other directory.

    `inputs` is where the run's inputs are now, if they have moved: one path for each, the directory that contains them,
    or a mapping from old to new paths. A sample of images is checked against its hashes now, and each when it is read.
    """
    output_directory = find_results_directory(resolve_path(out))
    manifest = read_manifest(output_directory)
    if inputs is None:
        return Results(output_directory, manifest)
    from gpulinks.results.relocation import Relocation

    results = Results(output_directory, manifest, Relocation.from_inputs(manifest.inputs, inputs))
    results.create_original_reader().check_sample(results.images)
    return results


def build_indexes(results: Results) -> None:
    """Build the search indexes of `results` from its tables and model. Existing indexes stay until all are built."""
    from gpulinks.results.indexes import write_indexes

    if not results.layout.manifest.exists():
        write_indexes(results.layout, results.manifest, results.images, results.pages)
        return
    with lock_output_directory(results.layout.root):
        staged = _stage_without_indexes(results.layout.root)
        write_indexes(staged.layout, staged.manifest, staged.images, staged.pages)
        commit_run(staged.layout, staged.manifest)


def _stage_without_indexes(output_directory: UPath) -> Results:
    """Copy a finished run to its staging directory, except for its manifest, its checksums and its indexes."""
    publish_run(output_directory)
    layout = OutputLayout(output_directory)
    files, state_name = verify_run_files(layout), layout.get_name(layout.state)
    if damaged_names := sorted(name for name in files.damaged if not name.startswith("index/")):
        raise InputError(f"{output_directory / damaged_names[0]} is missing or damaged: repeat the run to repair it")
    discard_staged_files(output_directory, state_name)
    names = {name for name in files.intact if not name.startswith("index/") or name.startswith("index/terms/")}
    names -= {layout.manifest.name, layout.get_name(layout.checksums)}
    # The state is copied last, because a run resumes a staging directory that has it.
    for group in (names - {state_name}, names & {state_name}):
        map_io_calls(lambda name: copy_file(output_directory / name, layout.staging_directory / name), group)
    return Results(layout.staging_directory, read_manifest(output_directory))


def _check_top(top: int) -> None:
    if not hasattr(top, "__index__") or top < 0:
        raise SettingsError(f"top must be an integer >= 0, got {top!r}")
