"""Resolve an image URL to a locator within the inputs."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from gpulinks.errors import Reason, UnusableError
from gpulinks.io import urls
from gpulinks.io.directories import InputDirectory
from gpulinks.io.file_types import FileType
from gpulinks.io.locator import Locator, LocatorType, ResolvedImage
from gpulinks.io.scan_cache import InputStore
from gpulinks.io.shards import USED_KEY, DependencyFingerprints, get_usage_key
from gpulinks.readers.sites import Site, infer_site

_Lookup = Callable[[], ResolvedImage | None]


class Scope(NamedTuple):
    """The file from which URLs are resolved. Stored by position: do not reorder the fields."""

    source: str
    unit_type: int
    name: str
    """The path of the page, archive or table, relative to the input's directory."""


class ImageResolver:
    def __init__(
        self, store: InputStore, scope: Scope, file_type: FileType, dependencies: DependencyFingerprints | None = None
    ) -> None:
        """`file_type`, the type of the scope's file, selects the lookups. Results are recorded in `dependencies`."""
        self.store, self._scope, self.file_type = store, scope, file_type
        self._directory = store.get_directory(scope.source)
        self.root = self._directory.root
        self._base = scope.name[: scope.name.rfind("/") + 1]
        self._dependencies = {} if dependencies is None else dependencies
        self._fingerprints = {} if dependencies is None else dependencies.setdefault(json.dumps(scope), {})
        self._site: Site | None = None

    @property
    def directory_path(self) -> str:
        """The absolute path of the directory that contains the scope's file."""
        return (self.root + self._base).rstrip("/")

    def get_site(self, markup: bytes | None = None) -> Site:
        """Return the site of the scope's saved page. Passing its `markup` avoids reading the page again."""
        if self._site is None:
            if markup is None and self._scope.name:
                with suppress(UnusableError):
                    markup = self.store.read(Locator(self.root + self._scope.name, LocatorType.PAGE)).data
            self._site = infer_site(self._directory, self._base, markup or b"")
        return self._site

    def resolve(self, url: str) -> ResolvedImage:
        """Raises `UnusableError` if no input contains `url`. Never fetches from the web."""
        first_error = None
        for lookup in self._iter_lookups(url):
            try:
                if image := lookup():
                    self._fingerprints[url] = image.fingerprint
                    locator = image.locator
                    offset = None if locator.locator_type == LocatorType.FILE else locator.offset
                    self._dependencies.setdefault(USED_KEY, {})[get_usage_key(locator.path, offset)] = ""
                    return image
            except UnusableError as error:
                first_error = first_error or error
        detail = "in none of the inputs; `gpulinks crawl` fetches images" if urls.is_web_url(url) else "no such file"
        first_error = first_error or UnusableError(Reason.MISSING, detail)
        self._fingerprints[url] = first_error.reason.value
        raise first_error

    def get_display_name(self, url: str) -> str:
        """Return the `image` column for an unresolved `url`."""
        if self.file_type is FileType.PAGE and (path := urls.get_rooted_url(url, ())):
            site = self.get_site()
            return site.roots[0] + urls.get_display_name("/" + path.removeprefix(site.prefix).lstrip("/"), "", "")
        return urls.get_display_name(url, self.root, self._base)

    def _iter_lookups(self, url: str) -> Iterator[_Lookup]:
        if urls.is_web_url(url):
            yield partial(self.store.index.find_by_url, url, self.root + self._scope.name)
        if self.file_type is FileType.PAGE_ARCHIVE:
            return
        is_page = self.file_type is FileType.PAGE
        if not (is_page and urls.get_rooted_url(url, ())):
            yield from _iter_directory_lookups(self._directory, url, self._base)
        if is_page:
            # `/x.jpg` becomes `file:///x.jpg` on a page that was parsed with an ordinary file: URL.
            yield from self._iter_site_lookups(url.removeprefix("file://") if url.startswith("file:///") else url)
        if self.file_type not in (FileType.TABLE, FileType.IMAGE_ARCHIVE):
            return
        # A dataset's images may be in another input, or in any subdirectory.
        other_url = urls.convert_to_url(self.root + self._base) + url if url.startswith("../") else url
        for directory in map(self.store.get_directory, self.store.index.directories):
            if directory.root != self.root + self._base:
                yield from _iter_directory_lookups(directory, other_url, "", skip_outside=True)
        if name := urls.get_member_name(url):
            yield partial(self._find_by_name, name, url)

    def _iter_site_lookups(self, url: str) -> Iterator[_Lookup]:
        if not urls.get_rooted_url(url, [urls.get_host(url)]):
            return  # A page-relative URL does not need the site.
        site = self.get_site()
        if path := urls.get_rooted_url(url, site.hosts):
            for root in site.roots:
                for name in urls.iter_candidate_names("/" + path.removeprefix(site.prefix).lstrip("/"), "/", ""):
                    yield partial(self._directory.find_file, root + name)

    def _find_by_name(self, name: str, url: str) -> ResolvedImage | None:
        image = self.store.index.find_by_name(name)
        if image and image.locator.locator_type == LocatorType.FILE and not urls.is_web_url(url):
            path = image.locator.path
            root = next((root for root in (self.root, *self.store.index.directories) if path.startswith(root)), "")
            return image._replace(name=path.removeprefix(root))
        return image and image._replace(name=self.get_display_name(url))


def _iter_directory_lookups(
    directory: InputDirectory, url: str, base: str, skip_outside: bool = False
) -> Iterator[_Lookup]:
    for name in urls.iter_candidate_names(url, directory.root, base):
        if not (skip_outside and name.startswith(("/", "../"))):
            yield partial(directory.find_file, name)
