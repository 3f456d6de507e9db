"""URL normalization, and the mapping from an image URL to candidate file names in an input directory."""

import base64
import binascii
import posixpath
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import lru_cache
from urllib.parse import quote, unquote, unquote_to_bytes

from gpulinks.errors import Reason, UnusableError

# A saved page gets a URL on a reserved host, below 32 dummy directories. Resolving `/x.jpg` removes all dummy
# directories and resolving `../x.jpg` removes none, so the two remain distinguishable.
_INPUT_HOST = "input.invalid"
_DUMMY_PREFIX = "/~" * 32
_URL_COMPONENTS = re.compile(r"(?:([a-zA-Z][a-zA-Z0-9+.-]*):)?(?://([^/?#]*))?([^?#]*)(\?[^#]*)?")
_HOST_DIRECTORY = re.compile(r"[\w-]+(?:\.[\w-]+)+(?:[:+]\d+)?|localhost(?:[:+]\d+)?")
_HOST_NAME = re.compile(
    r"(?:(?:[\w-]+\.)+(?!(?:js|php|s?html?|aspx?|jsp|cgi|old|bak|git|zip|epub|wacz|cbz)\b)[a-z]{2,24}"
    r"|localhost|\d+\.\d+\.\d+\.\d+)(?:[:+]\d+)?"
)


def make_page_url(path: str) -> str:
    """Return the base URL for the images of the saved page at `path`."""
    return f"file://{_INPUT_HOST}{_DUMMY_PREFIX}{_quote_path(_make_rooted(path))}"


def convert_to_url(reference: str) -> str:
    """Convert a URL or a path to a URL. In a path, `%`, `?` and `#` are literal."""
    if re.match(r"https?://|data:|file://", reference, re.IGNORECASE):
        return reference
    path = reference if "://" in reference else reference.replace("\\", "/")
    return "file://" + _quote_path(_make_rooted(path)) if _is_absolute(path) else _quote_path(path)


def canonicalize_url(url: str) -> str:
    """Return a key that ignores the scheme, `www.`, default ports, escapes, dot segments and the query's order."""
    _, host, path, query = _split_url(url)
    fields = sorted(_unquote_text(field.replace("+", " ")) for field in query[1:].split("&") if field)
    if "/." in (path := _unquote_text(path) or "/"):
        path = posixpath.normpath(path) + "/" * path.endswith("/")
    return f"{_canonicalize_host(host)}{path}?{'&'.join(fields)}"


@lru_cache(maxsize=256)
def _canonicalize_host(host: str) -> str:
    host = re.sub(r"^(?:.*@)?(?:www\.)?|\.?(?::(?:80|443)?)?$", "", host.lower())
    with suppress(UnicodeError):
        host = host if host.isascii() else host.encode("idna").decode()
    return host


def get_host(url: str) -> str:
    """Return the host of `url` as `canonicalize_url` spells it, or "" for a relative URL."""
    host = _split_url(url)[1]
    return host and _canonicalize_host(host.replace("+", ":"))


def get_url_path(url: str) -> str:
    return _split_url(url)[2]


def is_host_name(name: str) -> bool:
    """Return whether a directory `name` is that of a host in a mirror, unlike `v1.2` or `index.php`."""
    return bool(_HOST_NAME.fullmatch(name))


def get_rooted_url(url: str, hosts: Collection[str]) -> str | None:
    """Return the path and query of `url` if it is root-relative on a saved page, or is on one of `hosts`."""
    scheme, host, path, query = _split_url(url)
    if host in ("", _INPUT_HOST):
        is_rooted = path.startswith("/") and not path.startswith("/~/") and (host or not scheme)
    else:
        is_rooted = get_host(url) in hosts
    return "/" + path.lstrip("/") + query if is_rooted else None


def get_base_name(url: str) -> str | None:
    """Return the file name of a web URL, or of a relative URL without a directory; otherwise None."""
    path = _split_url(url)[2]
    return _unquote_text(path.rpartition("/")[2]) or None if is_web_url(url) or "/" not in path else None


def get_member_name(url: str) -> str | None:
    """Return `get_base_name(url)` or, for a relative URL with a directory, its normalized path."""
    scheme, host, path, _ = _split_url(url)
    return get_base_name(url) or (None if scheme or host else posixpath.normpath(_unquote_text(path)))


def list_member_names(archive_path: str, name: str) -> list[str]:
    """Return the names by which a table may refer to the member `name`, as if the archive were unpacked."""
    directory = archive_path.rpartition("/")[2].partition(".")[0]
    return list(dict.fromkeys([name.rpartition("/")[2], name, f"{directory}/{name}"]))


def infer_mirror_url(name: str) -> str | None:
    """Return the original URL of the file `name` if it is below a directory named after a host."""
    parts = name.split("/")
    depths = [depth for depth, part in enumerate(parts[:-1]) if "." in part and _HOST_DIRECTORY.fullmatch(part)]
    return "https://" + quote("/".join(parts[depths[0] :]), "/:?=&", errors="surrogateescape") if depths else None


def list_saved_copy_urls(url: str, page_url: str) -> list[str]:
    """If `url` is on the host of `page_url`, return it relative to the site's root and relative to the page."""
    host, _, page_path = canonicalize_url(page_url).partition("?")[0].partition("/")
    if not is_web_url(url) or canonicalize_url(url).partition("/")[0] != host:
        return []
    _, _, path, query = _split_url(url)
    path, directory = "/" + path.lstrip("/"), _quote_path("/" + page_path[: page_path.rfind("/") + 1])
    is_below_page = directory != "/" and path.startswith(directory)
    return [path + query, *([f"./{path.removeprefix(directory)}{query}"] if is_below_page else [])]


def is_web_url(url: str) -> bool:
    return url[:8].lower().startswith(("http://", "https://"))


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def encode_data_url(data: bytes) -> str:
    return "data:;base64," + base64.b64encode(data).decode()


def decode_data_url(url: str) -> bytes:
    header, _, payload = url.partition(",")
    if not header.rstrip().lower().endswith("base64"):
        return unquote_to_bytes(payload)
    try:
        return base64.b64decode(unquote_to_bytes(payload).partition(b"#")[0] + b"==")
    except binascii.Error as error:
        raise UnusableError(Reason.UNDECODABLE, "the data: address is not valid base64") from error


def get_display_name(url: str, root: str, base: str) -> str:
    """Return the `image` column for an unresolved `url`. `root` and `base` are as in `iter_candidate_names`."""
    scheme, host, path, _ = _split_url(url)
    if scheme not in ("", "file") or host not in ("", _INPUT_HOST):
        return url.replace("file://", "//", 1) if scheme == "file" else url
    return _make_relative(scheme, host, _unquote_text(path), root, base)


def iter_candidate_names(url: str, root: str, base: str) -> Iterator[str]:
    """Yield the file names that `url` may refer to, relative to the input directory `root`, most likely first.

    `base` is the directory of the page or table relative to `root`: empty, or with a trailing slash.
    """
    scheme, host, path, query = _split_url(url)
    if scheme not in ("", "file", "http", "https"):
        return
    # wget keeps the query in the file name, after `@` on Windows, and escapes slashes in it.
    saved_query = _unquote_text(query).replace("/", "%2F")
    suffixes = [saved_query, "@" + saved_query[1:], query, ""] if query else [""]
    names = (
        name + suffix
        for path_variant in (_unquote_text(path), path)
        for name in _iter_layout_names(scheme, host, path_variant, root, base)
        for suffix in suffixes
    )
    yield from dict.fromkeys(names)


def _iter_layout_names(scheme: str, host: str, path: str, root: str, base: str) -> Iterator[str]:
    directories = [*root.split("/")[-2:-1], *base.split("/")[:-1]]
    host_depths = [depth for depth, directory in enumerate(directories) if _HOST_DIRECTORY.fullmatch(directory)]
    if host in ("", _INPUT_HOST):
        yield _make_relative(scheme, host, path, root, base)
        if scheme and not host:
            yield path.lstrip("/")  # `/x.jpg` resolves to this on a page that was read with an ordinary file: URL.
        return
    host = host.rpartition("@")[2].lower()
    path = posixpath.normpath("/" + path.lstrip("/"))
    if host_depths and host_depths[0] == 0 and directories[0].lower().removeprefix("www.") == host.removeprefix("www."):
        yield path[1:] or "."
    if _HOST_DIRECTORY.fullmatch(host):
        alternate_host = host[4:] if host.startswith("www.") else "www." + host
        for mirror in ["".join(f"{directory}/" for directory in directories[1:depth]) for depth in host_depths] + [""]:
            yield from (mirror + name + path for name in (host, host.replace(":", "+"), alternate_host))


def _make_relative(scheme: str, host: str, path: str, root: str, base: str) -> str:
    """Return `path` relative to `root`. A result that starts with `../` or `/` is outside `root`."""
    root_path = _make_rooted(root)
    if not host and not scheme:
        return path.lstrip("/") if path.startswith("/") else posixpath.normpath(base + path)
    if not host:
        return posixpath.normpath(path).removeprefix(root_path)
    if path.startswith(_DUMMY_PREFIX + root_path):
        return path[len(_DUMMY_PREFIX + root_path) :].lstrip("/")
    return posixpath.relpath(path, _DUMMY_PREFIX + root_path) if path.startswith("/~/") else path.lstrip("/")


def _split_url(url: str) -> tuple[str, str, str, str]:
    match = _URL_COMPONENTS.match(url)
    scheme, host, path, query = match.groups("") if match else ("",) * 4
    return scheme.lower(), host, path.replace("\\", "/"), query


def _quote_path(path: str) -> str:
    return quote(path, errors="surrogateescape")


def _unquote_text(text: str) -> str:
    return unquote(text, errors="surrogateescape")


def _is_absolute(path: str) -> bool:
    return bool(re.match(r"/|[A-Za-z]:/|\w+://", path))


def _make_rooted(path: str) -> str:
    return "/" + path.replace("://", "/", 1).lstrip("/")
