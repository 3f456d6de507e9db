"""Reservations against AI training: Content-Signal, Content-Usage (IETF AI Preferences) and TDMRep (W3C)."""

import fnmatch
import glob
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self
from urllib.parse import unquote

from selectolax.lexbor import LexborHTMLParser

from gpulinks.crawler.urls import Url

PREFERENCE_FIELDS = ("content-signal", "content-usage")
"""Each is both a robots.txt rule and an HTTP header."""
TDM_FIELD = "tdm-reservation"
TDM_FILE_PATH = "/.well-known/tdmrep.json"
# From the most specific to the most general. All but the first two are from earlier drafts of the vocabulary.
_TRAINING_CATEGORIES = ("train-ai", "ai-train", "ai", "bots", "all", "tdm")
_GENERATIVE_CATEGORIES = ("train-genai", "genai")
_PREFERENCE = re.compile(r"(?<![\w-])([\w-]++)\s*+=\s*+\"?([yn])(?:es|o)?(?![\w-])")
_TDM_VALUES = {"0": False, "1": True}


@dataclass(frozen=True, slots=True)
class PathRule:
    pattern: re.Pattern[str]
    is_reserved: bool

    @classmethod
    def from_path(cls, path: str, is_reserved: bool) -> Self:
        """`path` has the syntax of robots.txt: a prefix, in which * matches anything and a final $ matches the end."""
        wildcard = "*".join(glob.escape(unquote(part)) for part in path.removesuffix("$").split("*"))
        return cls(re.compile(fnmatch.translate(wildcard if path.endswith("$") else f"{wildcard}*")), is_reserved)


def is_url_reserved(url: Url, rules: list[PathRule]) -> bool:
    """Return the value of the first rule that matches `url`."""
    path = unquote(url.href.removeprefix(url.origin))
    return next((rule.is_reserved for rule in rules if rule.pattern.match(path)), False)


def parse_training_preference(expression: str) -> bool | None:
    """Return whether `expression`, such as "search=y, train-ai=n", reserves training, or None if it does not say."""
    values = dict(_PREFERENCE.findall(expression.lower()))
    if any(values.get(category) == "n" for category in _GENERATIVE_CATEGORIES):
        return True
    return next((values[category] == "n" for category in _TRAINING_CATEGORIES if category in values), None)


def parse_preference_rules(values: Iterable[str]) -> list[PathRule]:
    """Parse the values "[PATH] PREFERENCES" of robots.txt rules. The longest path is first, then a reservation."""
    rules = set()
    for value in values:
        path, *expression = value.split(maxsplit=1) if value.startswith("/") else ("", value)
        if (is_reserved := parse_training_preference("".join(expression))) is not None:
            rules.add((len(path), is_reserved, path))
    return [PathRule.from_path(path, is_reserved) for _, is_reserved, path in sorted(rules, reverse=True)]


def parse_tdm_file(body: bytes) -> list[PathRule]:
    """Return the rules of tdmrep.json in their order, which is their priority. Any other content has no rules."""
    try:
        entries = json.loads(body)
    except (ValueError, RecursionError):
        return []
    return [
        PathRule.from_path(location if location.startswith(("/", "*")) else f"/{location}", is_reserved)
        for entry in (entries if isinstance(entries, list) else [entries])
        if isinstance(entry, dict)
        and isinstance(location := entry.get("location"), str)
        and (is_reserved := _TDM_VALUES.get(str(entry.get(TDM_FIELD)))) is not None
    ]


def parse_tdm_reservation(headers: list[tuple[str, str]], tree: LexborHTMLParser | None) -> bool | None:
    """Return a resource's own TDMRep value, which supersedes tdmrep.json. A meta tag supersedes a header."""
    meta_values = [meta.attrs.get("content") or "" for meta in tree.css(f'meta[name="{TDM_FIELD}" i]')] if tree else []
    for values in meta_values, [value for name, value in headers if name.lower() == TDM_FIELD]:
        if flags := [_TDM_VALUES[flag] for flag in map(str.strip, ",".join(values).split(",")) if flag in _TDM_VALUES]:
            return any(flags)
    return None


def list_reservations(headers: list[tuple[str, str]], tree: LexborHTMLParser | None) -> list[str]:
    """Return the names of the headers and meta tags by which a resource reserves training."""
    names = {
        name.lower()
        for name, value in headers
        if name.lower() in PREFERENCE_FIELDS and parse_training_preference(value)
    }
    return sorted(names | {TDM_FIELD} if parse_tdm_reservation(headers, tree) else names)
