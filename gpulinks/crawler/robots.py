"""Robot exclusion: robots.txt (RFC 9309, plus Crawl-delay), tdmrep.json, opt-out headers and meta tags."""

import asyncio
import re
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from protego import Protego
from selectolax.lexbor import LexborHTMLParser

from gpulinks.crawler import consent
from gpulinks.crawler.client import MAX_WAIT_SECONDS, ROBOT_NAME, Client, Response
from gpulinks.crawler.urls import FailureReason, FetchError, Url

Rules = TypeVar("Rules")

_MAX_BYTES = 500 << 10
_CACHE_TTL_SECONDS = 24 * 3600
_MAX_CACHED_ORIGINS = 10_000
_AGENT_LINE = re.compile(r"\s*user[- ]?agent\s*:?\s*([\w*-]*)", re.IGNORECASE)
_RULE_LINE = re.compile(r"\s*(?:allow|di[as]{2,4}l|crawl[- ]delay)", re.IGNORECASE)
_PREFERENCE_LINE = re.compile(rf"\s*({'|'.join(consent.PREFERENCE_FIELDS)})s?\s*:([^#]*)", re.IGNORECASE)
_OPT_OUT_DIRECTIVES = frozenset({"noai", "noimageai", "noindex", "noimageindex", "none"})
NO_FOLLOW_DIRECTIVES = frozenset({"nofollow", "none"})
# A token before a colon is a robot name, except for these directives, which take a value.
_DIRECTIVE_WITH_VALUE = re.compile(r"max-(?:snippet|image-preview|video-preview)\s*:\s*[\w-]+|unavailable_after\s*:")
_DIRECTIVE_TOKEN = re.compile(r"(?<![\w-])([a-z][\w-]*+)\s*+(:?)")


@dataclass(frozen=True, slots=True)
class _RobotsRules:
    access: Protego
    preferences: dict[str, list[consent.PathRule]]
    """The rules for this robot, by the name of their field."""


class _PolicyFile(Generic[Rules]):
    """Fetches, parses and caches the file at `path` of each origin."""

    def __init__(self, client: Client, path: str, parse_response: Callable[[Response], Rules]) -> None:
        self._client, self._path, self._parse_response = client, path, parse_response
        self._tasks: OrderedDict[str, tuple[float, asyncio.Task[Rules | FetchError]]] = OrderedDict()

    async def get_rules(self, origin: str) -> Rules:
        """A missing file has no rules, and an unreachable one raises `FetchError`. Callers share one request."""
        if origin not in self._tasks or self._tasks[origin][0] < time.monotonic():
            self._tasks[origin] = time.monotonic() + _CACHE_TTL_SECONDS, asyncio.create_task(self._fetch_rules(origin))
        self._tasks.move_to_end(origin)
        if len(self._tasks) > _MAX_CACHED_ORIGINS:
            self._tasks.popitem(last=False)
        rules = await self._tasks[origin][1]
        if isinstance(rules, FetchError):
            reason = rules.reason if rules.reason is FailureReason.PRIVATE_ADDRESS else FailureReason.ROBOTS_UNREACHABLE
            raise FetchError(reason, f"{origin}{self._path}: {rules.detail}")
        return rules

    async def _fetch_rules(self, origin: str) -> Rules | FetchError:
        try:
            url = Url.from_string(self._path, origin)
            response = await self._client.fetch_with_redirects(url, truncate_at=_MAX_BYTES)
        except FetchError as error:
            return FetchError(error.reason, error.detail)
        if response.status >= 500:
            return FetchError(FailureReason.HTTP_ERROR, f"HTTP {response.status}")
        return await asyncio.to_thread(self._parse_response, response)


class RobotsPolicy:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._robots_txt = _PolicyFile(client, "/robots.txt", _parse_robots_txt)
        self._tdm_file = _PolicyFile(client, consent.TDM_FILE_PATH, lambda reply: consent.parse_tdm_file(reply.body))

    async def check_url(self, url: Url) -> None:
        """Raise `FetchError` if robots.txt disallows `url`. Apply its Crawl-delay to the host's rate limiter."""
        rules = (await self._robots_txt.get_rules(url.origin)).access
        if not rules.can_fetch(url.href, ROBOT_NAME):
            raise FetchError(FailureReason.ROBOTS, f"{url.origin}/robots.txt disallows it")
        delay = rules.crawl_delay(ROBOT_NAME) or 0
        if delay > max(MAX_WAIT_SECONDS, self._client.options.delay):
            detail = f"robots.txt asks for {delay:g} s between requests; pass that as --delay"
            raise FetchError(FailureReason.ROBOTS, detail)
        rate_limiter = self._client.rate_limiters[url.host]
        rate_limiter.delay = max(rate_limiter.delay, delay)

    async def get_reservation_error(self, url: Url, *, use_tdm_file: bool) -> FetchError | None:
        """Return an error if robots.txt or tdmrep.json reserves `url` against AI training."""
        for name, rules in (await self._robots_txt.get_rules(url.origin)).preferences.items():
            if consent.is_url_reserved(url, rules):
                return FetchError(FailureReason.OPTED_OUT, f"reserved by {name} in {url.origin}/robots.txt")
        if use_tdm_file and consent.is_url_reserved(url, await self._tdm_file.get_rules(url.origin)):
            return FetchError(FailureReason.OPTED_OUT, f"reserved by {url.origin}{consent.TDM_FILE_PATH}")
        return None


def _parse_robots_txt(response: Response) -> _RobotsRules:
    """Normalize and parse the body of `response`.

    Without normalization, Protego matches the user agent "gpu" but not "gpulinks/1.0", and ends a group at an unknown
    line.
    """
    body = response.body
    is_partial = response.status == 206 and not response.headers.get("Content-Range", "").endswith(f"/{len(body)}")
    if len(body) > _MAX_BYTES or (is_partial and "Content-Range" in response.headers):
        body = body.rpartition(b"\n")[0]  # A prefix of a rule matches more URLs than the rule.
    lines, group_agents, is_in_rules = [], {"*", ROBOT_NAME}, True
    preferences: dict[str, list[tuple[str, str]]] = {"*": [], ROBOT_NAME: []}
    for line in body.decode("utf-8-sig", "replace").splitlines():
        if agent := _AGENT_LINE.match(line):
            name = agent[1].lower()
            group = name if name == "*" else ROBOT_NAME if name.strip("*") == ROBOT_NAME else "other"
            group_agents, is_in_rules = {group} if is_in_rules else group_agents | {group}, False
            lines.append(f"user-agent: {group}")
        elif _RULE_LINE.match(line):
            is_in_rules = True
            lines.append(line)
        elif preference := _PREFERENCE_LINE.match(line):
            is_in_rules = True
            if preference[1].lower() == "content-usage":  # Unlike Content-Signal, it is specified as a rule of a group.
                lines.append("disallow:")
            for group in group_agents & preferences.keys():
                preferences[group].append((preference[1].lower(), preference[2].strip()))
    own_preferences = preferences[ROBOT_NAME if f"user-agent: {ROBOT_NAME}" in lines else "*"]
    return _RobotsRules(
        Protego.parse("\n".join(lines)),
        {
            field: consent.parse_preference_rules(value for name, value in own_preferences if name == field)
            for field in consent.PREFERENCE_FIELDS
        },
    )


def parse_directives(headers: Iterable[tuple[str, str]], tree: LexborHTMLParser | None = None) -> set[str]:
    """Return the directives for all robots or for `ROBOT_NAME`, from X-Robots-Tag headers and meta tags."""
    values = [value for name, value in headers if name.lower() == "x-robots-tag"]
    if tree:
        meta_tags = tree.css(f'meta[name="robots" i], meta[name="{ROBOT_NAME}" i], meta[http-equiv="x-robots-tag" i]')
        values += [meta.attrs.get("content") or "" for meta in meta_tags]
    directives = set()
    for value in values:
        applies = True
        for word, colon in _DIRECTIVE_TOKEN.findall(_DIRECTIVE_WITH_VALUE.sub(" ", value.lower())):
            if colon:
                applies = word == ROBOT_NAME
            elif applies:
                directives.add(word)
    return directives


def get_opt_out_error(headers: list[tuple[str, str]], tree: LexborHTMLParser | None) -> FetchError | None:
    """A page that opts out only its images is skipped too: a run would pair it with copies from other pages."""
    signals = sorted(parse_directives(headers, tree) & _OPT_OUT_DIRECTIVES) + consent.list_reservations(headers, tree)
    return FetchError(FailureReason.OPTED_OUT, f"marked {', '.join(signals)}") if signals else None
