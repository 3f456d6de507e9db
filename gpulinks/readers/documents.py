"""An unparsed page, dataset document, or standalone image with its caption."""

from dataclasses import dataclass

from gpulinks.errors import Reason, Skip, UnusableError
from gpulinks.io import urls
from gpulinks.io.file_systems import compute_digest
from gpulinks.io.file_types import FileType, detect_image_format, is_svg_markup
from gpulinks.io.files import escape_surrogates
from gpulinks.io.http_body import Body
from gpulinks.io.locator import Locator, LocatorType, ResolvedImage
from gpulinks.readers.image_resolver import ImageResolver
from gpulinks.readers.records import Record, Reference


@dataclass(slots=True)
class Document:
    """Reads lazily, so a retry can skip a document that crashed a worker without reading it."""

    key: str
    """Unique within a run."""
    source: str
    name: str | None
    """The value of the `page` column."""
    resolver: ImageResolver
    locator: Locator | None = None
    """None for an in-memory document or a WARC revisit record."""
    url: str | None = None
    """The base URL for the references in its HTML."""
    record: Record | None = None
    """The content, unless it is HTML."""
    image: ResolvedImage | None = None
    """The only image, if the document is an image file or a sample in an archive."""
    _embedded: dict[str, Reference] | None = None

    @classmethod
    def from_image(cls, resolver: ImageResolver, source: str, image: ResolvedImage, caption: str | None) -> "Document":
        """Create the document of a standalone image in the input `source`."""
        record = Record([Reference([urls.convert_to_url(image.name)], caption=caption)])
        key = f"{image.locator.path}|{image.locator.offset}"
        return cls(key, escape_surrogates(source), None, resolver, None, None, record, image)

    @property
    def standalone_image_name(self) -> str | None:
        """The image's name if the document is not a page; otherwise None."""
        if self.name is not None or self.record is None:
            return None
        return self.image.name if self.image else self.get_image_name(self.record.references[0].urls[0])

    @property
    def site(self) -> str:
        """A key that is equal for the documents of one site: a host, or else the path of a directory."""
        if urls.is_web_url(self.name or ""):
            return urls.get_host(self.name or "")
        if self.record is None:
            return self.resolver.get_site().key
        return self.resolver.directory_path

    def create_skip(self, reason: Reason, detail: str, image: str | None = None) -> Skip:
        image = image or self.standalone_image_name
        return Skip(self.source, self.name, image and escape_surrogates(image), reason, escape_surrogates(detail))

    def read_html(self) -> Body:
        """Raises `UnusableError`."""
        self.locator = self.locator or self.resolver.resolve(self.url or "").locator
        body = self.resolver.store.read(self.locator)
        if self.resolver.file_type is FileType.PAGE:
            self.resolver.get_site(body.data)
        return body

    def resolve_url(self, url: str) -> ResolvedImage:
        """Raises `UnusableError`."""
        return self.resolver.resolve(url)

    def read_image(self, url: str) -> tuple[ResolvedImage, bytes]:
        """Raises `UnusableError`."""
        if self.image or not urls.is_data_url(url):
            image = self.image or self.resolve_url(url)
            return image, self.resolver.store.read(image.locator).data
        if self.locator and (reference := self._find_embedded_reference(url)) and reference.embedded:
            offset, size, columns = reference.embedded
            locator = Locator(self.locator.path, LocatorType.ROWS, offset, size, True, reference.original_size)
            locator = locator._replace(columns=tuple(columns))
            return ResolvedImage(url, locator, ""), self.resolver.store.read(locator).data
        data = urls.decode_data_url(url)
        digest = compute_digest(data)
        original_size = self.record.references[0].original_size if self.record else None
        locator = (self.locator or Locator(""))._replace(embedded_digest=digest, original_size=original_size)
        return ResolvedImage(get_embedded_name(data, digest), locator, ""), data

    def _find_embedded_reference(self, url: str) -> Reference | None:
        if self._embedded is None:
            references = self.record.references if self.record else ()
            self._embedded = {reference.urls[0]: reference for reference in references if reference.embedded}
        return self._embedded.get(url)

    def has_image(self, url: str) -> bool:
        """Return whether `url` is a `data:` URL or resolves to a file in one of the inputs."""
        try:
            return urls.is_data_url(url) or bool(self.resolve_url(url))
        except UnusableError:
            return False

    def get_image_name(self, url: str) -> str:
        """Return the `image` column for a `url` that could not be read."""
        if self.image:
            return self.image.name
        if self._find_embedded_reference(url):
            return url
        if urls.is_data_url(url):
            return f"{url[:64].partition(',')[0]},{compute_digest(url)}"
        return self.resolver.get_display_name(url)


def get_embedded_name(data: bytes, digest: str) -> str:
    """Return the `image` column for the embedded image file `data`, whose `compute_digest` is `digest`."""
    subtype = detect_image_format(data) or ("svg+xml" if is_svg_markup(data) else "unknown")
    return f"data:image/{subtype.lower()},{digest}"
