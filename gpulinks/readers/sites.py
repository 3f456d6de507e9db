"""Infer the site of a saved page from the page's own URLs and the files that they name.

The result does not depend on other pages, so it is the same for a site alone, among other sites, and for one page.
"""

import html
import posixpath
import re
from collections import defaultdict
from itertools import islice
from typing import NamedTuple
from urllib.parse import unquote

from gpulinks.io.directories import InputDirectory
from gpulinks.io.urls import get_host, get_url_path, is_host_name

_MAX_TAGS = 24
_MAX_PATHS = 10
"""These two bound the work for one page. They apply separately to images, resources and anchors."""
_MAX_TAG_LENGTH = 2000
_TAG_PATTERNS = [
    re.compile(rb"<(?i:%b)\s[^<>]{0,%d}" % (names, _MAX_TAG_LENGTH))
    for names in (b"img|source|amp-img", b"link|script|base", b"a")
]
_URL_ATTRIBUTE = re.compile(rb"""(?i:src|srcset|href)\s*=\s*(?:"\s*([^"]*)|'\s*([^']*)|([^\s"']+))""")
_SRCSET_DESCRIPTOR = re.compile(r" [\d.]+[wx]\b[^\0]*")
_CANONICAL_TAG = re.compile(rb"<(?i:(?:link|meta)\s[^<>]{0,%d}?=[\"']?(?:canonical|og:url)\b)" % _MAX_TAG_LENGTH)
_CANONICAL_URL = re.compile(rb"""(?i:href|content)\s*=\s*["']?\s*([^\s"'>]+)""")
_UPWARD_LINK = re.compile(r"(?:\.\./)*\.\.(?:/[^/]*)?")
_HEAD_BYTES = 1 << 17


class Site(NamedTuple):
    key: str
    """Equal for the pages of one site."""
    roots: tuple[str, ...] = ("",)
    """Where root-relative URLs are resolved, relative to the input's directory. Several if the page has no evidence."""
    prefix: str = "/"
    """The URL path of the root, such as `/project/`."""
    hosts: frozenset[str] = frozenset()
    """Absolute URLs on these hosts are resolved as root-relative URLs."""


class _PageUrls(NamedTuple):
    images: list[str]
    resources: list[str]
    """Stylesheets, scripts and icons."""
    anchors: list[str]
    canonical: list[str]
    """At most one URL."""


def infer_site(directory: InputDirectory, base: str, markup: bytes) -> Site:
    """Return the site of the page `markup` in the subdirectory `base`, which is empty or has a trailing slash."""
    urls = _extract_urls(markup)
    ancestors = ["", *(base[: match.end()] for match in re.finditer("/", base))]
    archive = directory.find_archive(base)
    ancestors = [name for name in ancestors if name.startswith(archive)]
    mirror = next((name for name in ancestors[::-1] if is_host_name(_get_name(directory, name))), None)
    declared_host = get_host(urls.canonical[0]) if urls.canonical else ""
    hosts = {declared_host, "" if mirror is None else get_host("//" + _get_name(directory, mirror))} - {""}
    hosts = hosts or _infer_hosts(directory, ancestors, urls)
    paths = _PageUrls(*(_list_rooted_paths(group, hosts) for group in urls))
    if root := _select_root(directory, ancestors, paths, mirror):
        roots, (name, prefix) = [root[0]], root
    else:
        name = _find_highest_directory(base, urls, archive) if mirror is None else mirror
        roots, prefix = ancestors if mirror is None else [mirror, *ancestors], "/"
    path = posixpath.normpath(directory.root + name)
    key = f"{path}|{declared_host}" if declared_host and mirror is None else path
    return Site(key, tuple(roots), prefix, frozenset(hosts))


def _extract_urls(markup: bytes) -> _PageUrls:
    groups = []
    for pattern in _TAG_PATTERNS:
        tags = b">".join(match[0] for match in islice(pattern.finditer(markup), _MAX_TAGS))
        values = dict.fromkeys(map(b"".join, _URL_ATTRIBUTE.findall(tags)))
        groups.append(_SRCSET_DESCRIPTOR.sub("", _decode_value(b"\0".join(values))).split("\0") if values else [])
    tag = _CANONICAL_TAG.search(markup, 0, _HEAD_BYTES)
    url = tag and _CANONICAL_URL.search(markup[tag.start() : tag.end() + _MAX_TAG_LENGTH].partition(b">")[0])
    return _PageUrls(groups[0], groups[1], groups[2], [_decode_value(url[1])] if url else [])


def _decode_value(value: bytes) -> str:
    return html.unescape(value.decode("utf-8", "surrogateescape"))


def _get_name(directory: InputDirectory, subdirectory: str) -> str:
    return (directory.root + subdirectory).rsplit("/", 2)[-2]


def _list_rooted_paths(urls: list[str], hosts: set[str]) -> list[str]:
    """Return the paths, without the leading slash, of the `urls` that are root-relative or on one of `hosts`."""
    candidates = [url for url in urls if url.startswith(("/", "http") if hosts else "/")]
    own_urls = (url for url in candidates if (get_host(url) in hosts if _has_host(url) else url[0] == "/"))
    paths = (unquote(get_url_path(url), errors="surrogateescape").lstrip("/") for url in own_urls)
    return list(dict.fromkeys(islice(filter(None, paths), _MAX_PATHS)))


def _has_host(url: str) -> bool:
    return url.startswith(("//", "http://", "https://"))


def _infer_hosts(directory: InputDirectory, ancestors: list[str], urls: _PageUrls) -> set[str]:
    """Return the hosts whose files are saved here. One match of a short path, such as `/logo.png`, is no evidence."""
    urls_by_host = defaultdict(list)
    for url in filter(_has_host, urls.images + urls.resources):
        urls_by_host[get_host(url)].append(url)
    hosts = set()
    for host, host_urls in urls_by_host.items():
        paths = _list_rooted_paths(host_urls, {host})
        if any(sum(path.count("/") for path in paths if directory.has_file(name + path)) >= 2 for name in ancestors):
            hosts.add(host)
    return hosts


def _select_root(
    directory: InputDirectory, ancestors: list[str], paths: _PageUrls, mirror: str | None
) -> tuple[str, str] | None:
    """Return the ancestor below which most of `paths` exist, and its URL path; None if no ancestor has any."""
    first_segments = {path.partition("/")[0] for group in paths for path in group}
    if not first_segments:
        return None
    # A site that was published below one directory, such as `/project/`, is often saved without it.
    shared_segment = first_segments.pop() + "/" if len(first_segments) == 1 else None
    scores: dict[tuple[str, str], float] = {}
    for name in ancestors:
        if shared_segment and name + shared_segment in ancestors:
            continue  # The next ancestor has the same files, with the prefix.
        scores[name, "/"] = sum(_score_paths(directory, name, paths, ""))
    for name in ancestors if shared_segment else ():
        image_score, *other_scores = _score_paths(directory, name, paths, shared_segment or "")
        # An image alone may only share its name with a file beside the page.
        if sum(other_scores) >= 1 or f"{_get_name(directory, name)}/" == shared_segment:
            scores[name, f"/{shared_segment}"] = image_score + sum(other_scores)
    best_score = max(scores.values(), default=0)
    best = [root for root, score in scores.items() if score == best_score >= 1]
    if len(best) > 1:
        best.sort(key=lambda root: (root[0] != mirror, not directory.has_file(root[0] + "index.html")))
    return best[0] if best else None


def _score_paths(directory: InputDirectory, root: str, paths: _PageUrls, prefix: str) -> list[float]:
    """Score each group of `paths`. An anchor counts half, because `/blog/` may also name a neighboring site."""

    def has_path(path: str) -> bool:
        name = root + path.removeprefix(prefix)
        is_directory = path.endswith("/") or "." not in path.rpartition("/")[2]
        if name == root:
            return False
        return directory.has_file(name) or (is_directory and directory.has_file(name + "/index.html"))

    return [weight * sum(map(has_path, group)) for weight, group in zip((1, 1, 0.5, 1), paths, strict=True)]


def _find_highest_directory(base: str, urls: _PageUrls, archive: str) -> str:
    """Return the highest directory that relative URLs reach, up to `archive` if the page is in one."""
    # Anchors may lead to other sites, so they count only on a page without a template, and only straight upward.
    has_template = any(not _has_host(url) for url in urls.resources)
    relative_urls = urls.images + (urls.resources if has_template else [*filter(_UPWARD_LINK.fullmatch, urls.anchors)])
    depth = max((posixpath.normpath(url).split("/").count("..") for url in relative_urls if url[:1] == "."), default=0)
    return base + "../" * (min(depth, base.count("/") - archive.count("/")) if archive else depth)
