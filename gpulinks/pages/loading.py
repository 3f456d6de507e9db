"""Turn a `Document` into a `Page`; resolve and decode its informative images, or list those that are missing."""

import hashlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote, urljoin, urlsplit

from numpy import uint8
from numpy.typing import NDArray

from gpulinks.errors import Reason, Skip, UnusableError
from gpulinks.io.clip_files import CropSpec, resolve_clip_files
from gpulinks.io.files import escape_surrogates
from gpulinks.io.image_decode import IMAGE_SIZE, EncodedImage, remove_padding
from gpulinks.io.locator import ResolvedImage
from gpulinks.io.urls import is_web_url, list_saved_copy_urls
from gpulinks.pages.language import SAMPLE_LENGTH, detect_page_language
from gpulinks.pages.long_paragraphs import split_long_paragraphs
from gpulinks.pages.outline import MIN_PARAGRAPH_WORDS, clean_text, count_words
from gpulinks.pages.page import LoadedImage, LoadedPage, Page, PageImage
from gpulinks.pages.parser import read_page
from gpulinks.pages.placement import MAX_SHARED_TEXT_LENGTH
from gpulinks.planning.planner import create_plan
from gpulinks.readers.api import create_memory_document, read_shard
from gpulinks.readers.documents import Document
from gpulinks.readers.records import Record, Reference
from gpulinks.settings import PagesSettings, Settings
from gpulinks.storage import Location


def load_page(
    item: Document | Page,
    settings: Settings,
    keep_encoded: bool = False,
    defer_jpeg: bool = False,
    on_image: Callable[[], None] | None = None,
    root: Location | None = None,
) -> tuple[LoadedPage | None, list[Skip]]:
    """Return the loaded page and the skips. The page is None if it is unreadable, or is a single skipped image.

    If `item` is a `Page`, its images are resolved in `root`, its `url`'s directory or the working directory.
    `keep_encoded` keeps each file's bytes. `defer_jpeg` leaves plain JPEGs for the device to decode. `on_image` is
    called before each image. Images with identical bytes may share one `pixels` array.
    """
    is_truncated = False
    if isinstance(item, Page):
        document, page = _make_document_for_page(item, root)
    else:
        try:
            document, (page, is_truncated) = item, _parse_with_truncation_flag(item)
        except UnusableError as error:
            return None, [item.create_skip(error.reason, error.detail)]
    if settings.linking.method == "paper":
        page = page.drop_short_paragraphs()
    canonical_url = None if is_web_url(document.url or "") else page.canonical_url
    crop_spec = None if settings.vision.clip == "off" else resolve_clip_files(settings.vision.clip).crop_spec
    loader = _ImageLoader(document, settings.pages, keep_encoded, defer_jpeg, crop_spec, canonical_url)
    images: dict[str, LoadedImage] = {}
    skips = []
    if is_truncated:
        skips.append(document.create_skip(Reason.TRUNCATED, "only the start of the page was archived, and is used"))
    for markup in page.images:
        if on_image:
            on_image()
        result = loader.load_first_usable(markup)
        if isinstance(result, LoadedImage):
            images.setdefault(result.locator or result.name, result)
        elif result:
            skips.append(result)
    is_standalone = document.standalone_image_name is not None
    if is_standalone and loader.description and len(page.images) == 1 and not page.images[0].caption:
        reference = Reference(page.images[0].addresses, page.images[0].alt, loader.description)
        page = replace(build_page_from_record(Record([reference])), url=page.url)
        images = {key: replace(image, markup=page.images[0]) for key, image in images.items()}
    is_skipped_image = is_standalone and not images
    loaded = (
        None
        if is_skipped_image
        else LoadedPage(document.source, document.name, page, list(images.values()), document.site)
    )
    return loaded, list(dict.fromkeys(skips))


def parse_document(document: Document) -> Page:
    """Return the page of `document`. Raise `UnusableError` if it cannot be read or parsed."""
    return _parse_with_truncation_flag(document)[0]


def _parse_with_truncation_flag(document: Document) -> tuple[Page, bool]:
    if document.record:
        return build_page_from_record(document.record), False
    body = document.read_html()
    page = read_page(body.data, document.url, content_type=body.content_type)
    page.url = document.url if is_web_url(document.url or "") else None
    return page, body.is_truncated


def _make_document_for_page(page: Page, root: Location | None) -> tuple[Document, Page]:
    """Create a `Document` for the directory of a page that the caller has already parsed."""
    url = page.url or ""
    path = get_local_path(url)
    document = create_memory_document(root or Path(path).parent, page_path=path)
    document.name = document.name or escape_surrogates(url) or None
    return document, convert_to_file_urls(page) if url and path == url else page


def get_local_path(url: str) -> str:
    """Return the file path that a page's `url` refers to, or "" for a remote URL."""
    return unquote(urlsplit(url).path) if url.startswith("file:") else "" if "://" in url else url


def convert_to_file_urls(page: Page) -> Page:
    """Convert image paths to file URLs. If `page.url` is a plain path, they are relative to the working directory."""
    base_url = Path.cwd().as_uri() + "/"
    images = [replace(image, addresses=[urljoin(base_url, url) for url in image.addresses]) for image in page.images]
    return replace(page, images=images)


@dataclass(slots=True)
class _ImageLoader:
    document: Document
    settings: PagesSettings
    keep_encoded: bool
    defer_jpeg: bool
    crop_spec: CropSpec | None
    canonical_url: str | None
    """The original http(s) URL of a saved page."""
    description: str | None = None
    """The EXIF, XMP or IPTC description of the last loaded image, if it has no page and no caption."""

    def load_first_usable(self, markup: PageImage) -> LoadedImage | Skip | None:
        """Load the first of `markup.addresses` that gives an informative image, else return the most specific skip."""
        failures = []
        for url in markup.addresses:
            name = None
            try:
                resolved, data = self._read_image(url)
                name = resolved.name
                return self._load_image(markup, resolved, data)
            except UnusableError as error:
                skip = self.document.create_skip(error.reason, error.detail, name or self.document.get_image_name(url))
                failures.append(((error.reason is Reason.MISSING, is_web_url(url)), skip))
        return min(failures, key=lambda failure: failure[0])[1] if failures else None

    def _read_image(self, url: str) -> tuple[ResolvedImage, bytes]:
        try:
            return self.document.read_image(url)
        except UnusableError as error:
            copy_urls = (
                list_saved_copy_urls(url, self.canonical_url)
                if self.canonical_url and error.reason is Reason.MISSING
                else []
            )
            if copy_url := next(filter(self.document.has_image, copy_urls), None):
                return self.document.read_image(copy_url)
            raise

    def _load_image(self, markup: PageImage, resolved: ResolvedImage, data: bytes) -> LoadedImage:
        sha256, original_size = hashlib.sha256(data).hexdigest(), resolved.locator.original_size
        key = _CacheKey(sha256, original_size, [data])
        needs_description = self.document.name is None and not markup.caption
        width, height, pixels, crop, self.description = _decode_image(
            key, self.settings, self.defer_jpeg, self.crop_spec, needs_description
        )
        encoded = remove_padding(data, original_size) if self.keep_encoded or pixels is None else None
        locator = resolved.locator.to_string(self.document.resolver.root) if resolved.locator.path else ""
        name = escape_surrogates(resolved.name)
        return LoadedImage(markup, name, locator, sha256, width, height, pixels, encoded, crop)


@dataclass(frozen=True, slots=True)
class _CacheKey:
    sha256: str
    original_size: tuple[int, ...] | None
    data: list[bytes] = field(compare=False)
    """`_decode_image` empties this list, so that the cache does not retain the file's bytes."""


@lru_cache(maxsize=256)
def _decode_image(
    key: _CacheKey, settings: PagesSettings, defer_jpeg: bool, crop_spec: CropSpec | None, needs_description: bool
) -> tuple[int, int, NDArray[uint8] | None, NDArray[uint8] | None, str | None]:
    """Return width, height, uint8 [3, 160, 160] pixels, crop and description. Cached, since logos recur."""
    image = EncodedImage(key.data.pop(), key.original_size)
    width, height = image.width, image.height
    if min(width, height) < settings.min_side:
        raise UnusableError(Reason.TOO_SMALL, f"{width} x {height} has a side below {settings.min_side} pixels")
    if max(width, height) > settings.max_aspect * min(width, height):
        raise UnusableError(Reason.ASPECT, f"{width} x {height} is more oblong than {settings.max_aspect:g} to 1")
    pixels = crop = None
    if crop_spec:
        pixels, crop = image.decode_with_crop(IMAGE_SIZE, crop_spec)
    elif not (defer_jpeg and image.is_plain_jpeg):
        pixels = image.decode_pixels(IMAGE_SIZE)
    return width, height, pixels, crop, image.metadata.read_description() if needs_description else None


def build_page_from_record(record: Record) -> Page:
    """Build a `Page` from content without markup: an image-text pair, or a document of a dataset."""
    page = Page(url=record.page if record.page and is_web_url(record.page) else None)
    preceding_blocks: list[str] = []
    images_awaiting_text: list[PageImage] = []  # Not yet followed by any text.
    images_since_paragraph: list[PageImage] = []  # Reset at each paragraph.
    short_word_count = 0
    for part in record.parts:
        if isinstance(part, Reference):
            alt, caption = (clean_text(text or "") or None for text in (part.alt, part.caption))
            image = PageImage(part.urls, len(page.paragraphs), alt, caption=caption, words_before=short_word_count)
            image.blocks = [caption] if caption else list(preceding_blocks)
            page.images.append(image)
            images_awaiting_text.append(image)
            images_since_paragraph.append(image)
            continue
        text = clean_text(part)
        word_count = count_words(text)
        # A segmented document lists its images separately from its text, so no text is adjacent to an image.
        preceding_blocks = [] if record.is_segmented else [text[:MAX_SHARED_TEXT_LENGTH]]
        for image in images_awaiting_text:
            image.blocks += preceding_blocks
        images_awaiting_text = []
        if word_count >= MIN_PARAGRAPH_WORDS or (record.is_segmented and text):
            page.paragraphs.append(text)
            _set_words_after(images_since_paragraph, short_word_count)
            images_since_paragraph, short_word_count = [], 0
        else:
            short_word_count += word_count
    _set_words_after(images_since_paragraph, short_word_count)
    texts = page.paragraphs[:20] or [image.caption or image.alt or "" for image in page.images[:20]]
    page.language = detect_page_language(None, " ".join(texts)[:SAMPLE_LENGTH])
    return split_long_paragraphs(page)


def _set_words_after(images: list[PageImage], short_word_count: int) -> None:
    for image in images:
        image.words_after = short_word_count - image.words_before


@dataclass(frozen=True, slots=True)
class MissingImages:
    page: str | None
    html: bytes | None
    image_urls: list[list[str]]
    """For each missing image, its http(s) URLs in order of preference."""
    robots_headers: list[tuple[str, str]] = field(default_factory=list)
    """The opt-out headers of an archived page."""


def find_missing_images(inputs: Sequence[Location]) -> Iterator[MissingImages]:
    """Yield one item per page that references an image that is not in `inputs`, for the crawler to fetch.

    Raises `InputError` for an invalid input.
    """
    with tempfile.TemporaryDirectory(prefix="gpulinks-") as work_directory:
        for shard in create_plan(inputs, work_directory).shards:
            for document in read_shard(shard):
                if (
                    isinstance(document, Document)
                    and not document.image
                    and (missing := _find_missing_in_document(document))
                ):
                    yield missing


def _find_missing_in_document(document: Document) -> MissingImages | None:
    try:
        candidates = [image.addresses for image in parse_document(document).images]
        unresolved = (references for references in candidates if not any(map(document.has_image, references)))
        image_urls = [urls for references in unresolved if (urls := list(filter(is_web_url, references)))]
        if not image_urls:
            return None
        if document.record:
            return MissingImages(document.name, None, image_urls)
        body = document.read_html()
        return MissingImages(document.name, body.data, image_urls, list(body.robots))
    except UnusableError:
        return None  # The pipeline reports this page as skipped.
