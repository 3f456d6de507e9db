"""`Model`, which links and tags the images of new pages, and the inputs and result of `Model.annotate`."""

import logging
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, Self, TypeAlias

import pyarrow as pa
import torch
from PIL import Image
from torch import nn
from upath import UPath

from gpulinks.devices import Device, use_cpu_as_default_device
from gpulinks.errors import InputError, Skip
from gpulinks.io.file_types import FileType
from gpulinks.linking.linker import Linker
from gpulinks.model.batches import append_tag_columns, group_pages, prepare_batch
from gpulinks.model.clip_rows import rerank_tags
from gpulinks.model.extractor import Extractor
from gpulinks.model.pixel_backend import InferenceContext
from gpulinks.model.serialization import (
    ModelManifest,
    Plugins,
    SerializedModel,
    find_model,
    hash_path,
    read_verified_files,
    resolve_settings,
    write_model,
)
from gpulinks.pages.loading import get_local_path, load_page
from gpulinks.pages.page import LoadedPage, Page
from gpulinks.planning.planner import iter_input_documents, needs_plan
from gpulinks.readers.api import open_html_document, open_image_document
from gpulinks.readers.documents import Document
from gpulinks.readers.registry import REGISTRY
from gpulinks.schemas import IMAGES
from gpulinks.settings import Config, Overrides, Settings
from gpulinks.storage import Location, is_local, resolve_path
from gpulinks.tagging.descriptor import Descriptor
from gpulinks.tagging.tagger import Tagger
from gpulinks.text.analyzer import Analyzer
from gpulinks.vision.decode import AnyImage, to_path_or_bytes
from gpulinks.vision.faces import FaceDetector
from gpulinks.vision.features import FeatureExtractor
from gpulinks.vision.visterms import VistermEncoder

logger = logging.getLogger(__name__)

Item: TypeAlias = Location | Page | tuple[AnyImage, str | None]

_PATH_TYPES = str | os.PathLike | UPath


class Annotations(list[dict[str, Any]]):
    """One dict per informative image, with the columns of `images/`. `skipped` lists the omitted pages and images."""

    def __init__(self) -> None:
        super().__init__()
        self.skipped: list[Skip] = []

    def to_arrow(self) -> pa.Table:
        return pa.Table.from_pylist(self, IMAGES)


class Model:
    """A fitted model. Create one with `gpulinks.fit` or `Model.load`."""

    def __init__(self, extractor: Extractor, tagger: Tagger, manifest: ModelManifest) -> None:
        self._extractor, self._context, self._manifest = extractor, extractor.context, manifest
        self.settings: Settings = extractor.context.settings
        self.device = extractor.context.device
        self.visterms: VistermEncoder = extractor.visterms
        self.linker: Linker = extractor.linker
        self.descriptor: Descriptor = extractor.descriptor
        self.tagger = tagger
        self.pixel_tagger = extractor.pixel_tagger

    @property
    def analyzer(self) -> Analyzer:
        return self._context.analyzer

    @property
    def feature_extractor(self) -> FeatureExtractor:
        """Raises `SettingsError` if `faces` or `encoder` differs from the one used at fit time."""
        self._context.plugins.check_identifiers(self._manifest.plugins)
        return self._context.feature_extractor

    @classmethod
    @use_cpu_as_default_device()
    def load(
        cls,
        path: Location,
        device: Device = None,
        *,
        config: Config = None,
        set: Overrides = None,
        faces: FaceDetector | None = None,
        encoder: nn.Module | None = None,
    ) -> Self:
        """Load the model at `path`, which is the output directory of `fit` or of a run.

        `config` and `set` may change only the settings that need no refit. A model that was fitted with a custom
        `faces` or `encoder` needs the same objects again to process images.
        """
        directory, manifest = find_model(path)
        read_verified_files(directory, manifest)
        context = InferenceContext(resolve_settings(manifest, config, set), device, Plugins(faces, encoder))
        extractor = Extractor.load(directory, context)
        return cls(extractor, Tagger.load(directory, context.settings, context.device), manifest)

    def save(self, path: Location) -> None:
        """Write the model to the directory `path`, which must be new, empty, or a model, which is then replaced."""
        write_model(resolve_path(path), self.serialize_files())

    def serialize_files(self) -> SerializedModel:
        """Return the files that `save` writes."""
        manifest = self._manifest.model_copy(update={"settings": self.settings})
        return serialize_components(manifest, [self._extractor, self.tagger])

    def annotate(self, pages: Item | Iterable[Item], root: Location | None = None) -> Annotations:
        """Return the rows that a run would write to `images/`, as a list of dicts with a `skipped` attribute.

        An item of `pages` is the path of an HTML file, a `Page` from `read_page`, or an (image, text) pair whose image
        is a path, encoded bytes, a Pillow image or a uint8 tensor [3, H, W]. The path of an archive or table, such as
        a WARC file, is read as `run` reads it, together with the adjacent items of that kind.

        A page's images must be inside the directory `root`. The default is the input directory of the fit if that
        contains the page, and otherwise the page's own directory. A `Page` is located at its `url`; without a `url`,
        it is located in `root`, or else in the current directory.
        """
        rows = Annotations()
        rows.extend(self.iter_annotations(pages, root, on_skip=rows.skipped.append))
        return rows

    def iter_annotations(
        self,
        pages: Item | Iterable[Item],
        root: Location | None = None,
        *,
        on_skip: Callable[[Skip], object] | None = None,
    ) -> Iterator[dict[str, Any]]:
        """Yield the rows of `annotate`, one batch at a time. Each `Skip` goes to `on_skip`, or else is logged."""
        on_skip = on_skip or (lambda skip: logger.warning("skipped %s", skip))
        keep_encoded, batch_size = self.feature_extractor.needs_encoded, self.settings.run.batch_images
        roots = self._manifest.remove_paths().input_digests if root is None else [root]
        loaded_pages = _load_items(pages, roots, root is not None, self.settings, keep_encoded, on_skip)
        for group in group_pages((page for page in loaded_pages if page.images), batch_size):
            with self._context.text_lock:
                batch = prepare_batch(group, self.analyzer, self.settings)
            extracted = self._extractor.extract_batch(batch, self._context.extract_features(batch, batch_size))
            with self._context.text_lock:
                tag_inputs = extracted.tag_input_task()
            with self._context.acquire_device():
                clusters, tags = self.tagger.tag_rows(tag_inputs)
            if self.pixel_tagger:
                backend = self._extractor.create_pixel_model()
                tags = rerank_tags(self.pixel_tagger, tags, tag_inputs, extracted.linked_rows, backend, self.settings)
            yield from append_tag_columns(extracted.linked_rows, clusters, tags).to_pylist()


@use_cpu_as_default_device()
def serialize_components(manifest: ModelManifest, components: Sequence[Extractor | Tagger]) -> SerializedModel:
    """Save `components` to an in-memory file system, so that all file names are known before any file is written."""
    staging_directory = UPath(f"memory://gpulinks-{uuid.uuid4().hex}")
    staging_directory.mkdir()
    try:
        for component in components:
            component.save(staging_directory)
        files = {file.name: file.read_bytes() for file in staging_directory.iterdir()}
        return SerializedModel.from_files(manifest, files)
    finally:
        staging_directory.fs.rm(staging_directory.path, recursive=True)


def _load_items(
    items: Any,
    roots: Sequence[Location],
    is_root_explicit: bool,
    settings: Settings,
    keep_encoded: bool,
    on_skip: Callable[[Skip], object],
) -> Iterator[LoadedPage]:
    """Yield the pages of `items`, and pass their skips to `on_skip`.

    If `is_root_explicit`, a page must be inside `roots[0]`. Otherwise `roots` has the `hash_path` of each candidate.
    """
    if isinstance(items, _PATH_TYPES | Page | bytes) or not isinstance(items, Iterable) or _is_image_text_pair(items):
        items = [items]
    for item in _expand_archives(items, settings):
        if isinstance(item, Skip):
            page, page_skips = None, [item]
        elif isinstance(item, Page):
            page, page_skips = _load_parsed_page(item, roots, is_root_explicit, settings, keep_encoded)
        else:
            document = item if isinstance(item, Document) else _open_document(item, roots, is_root_explicit)
            page, page_skips = load_page(document, settings, keep_encoded)
        for skip in page_skips:
            on_skip(skip)
        if page is not None:
            yield page


def _expand_archives(items: Iterable[Any], settings: Settings) -> Iterator[Any]:
    """Replace consecutive paths of archives and tables with the documents and skips of a run on them."""
    for is_archive, group in groupby(items, lambda item: isinstance(item, _PATH_TYPES) and needs_plan(item)):
        if is_archive:
            yield from iter_input_documents(list(group), settings.inputs)
        else:
            yield from group


def _is_image_text_pair(items: Any) -> bool:
    """Distinguish a single (image, text) pair from a tuple of two items."""
    if not (isinstance(items, tuple) and len(items) == 2 and isinstance(items[1], str | None)):
        return False
    if isinstance(items[0], _PATH_TYPES):
        return _is_image_path(items[0]) and not _is_image_path(items[1])
    return isinstance(items[0], bytes | Image.Image | torch.Tensor)


def _is_image_path(path: object) -> bool:
    return REGISTRY.get_file_type(str(path)) is FileType.IMAGE


def _load_parsed_page(
    page: Page, roots: Sequence[Location], is_root_explicit: bool, settings: Settings, keep_encoded: bool
) -> tuple[LoadedPage | None, list[Skip]]:
    """Load `page` with the images and the name that an HTML file at `page.url` would get."""
    path = get_local_path(page.url or "")
    root = _find_root(resolve_path(path), roots, is_root_explicit) if path else roots[0] if is_root_explicit else None
    return load_page(page, settings, keep_encoded, root=root if root and is_local(resolve_path(root)) else None)


def _find_root(path: UPath, roots: Sequence[Location], is_root_explicit: bool) -> Location | None:
    if is_root_explicit:
        return roots[0]
    return next((parent for parent in reversed(path.parents) if hash_path(str(parent)) in roots), None)


def _open_document(item: Any, roots: Sequence[Location], is_root_explicit: bool) -> Document:
    if isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[1], str | None):
        return open_image_document(to_path_or_bytes(item[0]), item[1])
    if not isinstance(item, _PATH_TYPES):
        raise InputError(f"annotate takes HTML paths, Page objects and (image, text) pairs, not {type(item).__name__}")
    path = resolve_path(item)
    if not path.fs.isfile(path.path):
        hint = "use gpulinks.run for a directory, and gpulinks.read_page for markup"
        raise InputError(f"{item!s:.200} is not an HTML file's path: {hint}")
    if _is_image_path(path):
        return open_image_document(item, None)
    return open_html_document(item, _find_root(path, roots, is_root_explicit))
