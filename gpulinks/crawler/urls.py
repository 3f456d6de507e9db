"""URL normalization by the WHATWG standard, and the reasons why a URL is not saved."""

from dataclasses import dataclass
from enum import StrEnum

import ada_url

_MAX_URL_LENGTH = 8000
_DEFAULT_PORTS = {"http:": 80, "https:": 443}


class FailureReason(StrEnum):
    """The `reason` values of `skipped.log`."""

    ROBOTS = "robots"
    OPTED_OUT = "opted-out"
    TOO_LARGE = "too-large"
    UNSUPPORTED = "unsupported"
    BAD_ADDRESS = "bad-address"
    PRIVATE_ADDRESS = "private-address"
    ROBOTS_UNREACHABLE = "robots-unreachable"
    HTTP_ERROR = "http-error"
    NOT_AN_IMAGE = "not-an-image"
    REDIRECT_LOOP = "redirect-loop"
    UNREADABLE = "unreadable"
    CONNECTION = "connection"
    TIMEOUT = "timeout"


PERMANENT_REASONS = (
    FailureReason.ROBOTS,
    FailureReason.OPTED_OUT,
    FailureReason.TOO_LARGE,
    FailureReason.UNSUPPORTED,
    FailureReason.BAD_ADDRESS,
)
"""Failures that a resumed crawl retries only if the options have changed."""


class FetchError(Exception):
    """One URL can't be fetched. The crawl records `reason` and `detail` and continues."""

    def __init__(self, reason: FailureReason, detail: str, *, transient: bool = False) -> None:
        super().__init__(detail)
        self.reason = reason
        self.detail = detail
        self.transient = transient
        """Whether a retry after a short backoff may succeed."""


@dataclass(frozen=True, slots=True)
class Url:
    """An absolute http or https URL without a fragment, as a browser would send it."""

    href: str
    origin: str
    host: str
    """An ASCII host name, or an IP address in canonical form."""
    port: int

    @classmethod
    def from_string(cls, text: str, base: str | None = None) -> "Url":
        try:
            parsed = ada_url.URL(text, base)
        except ValueError:
            raise FetchError(FailureReason.BAD_ADDRESS, "not a valid URL") from None
        parsed.hash = ""
        if parsed.protocol not in _DEFAULT_PORTS:
            raise FetchError(FailureReason.BAD_ADDRESS, "not an http or https URL")
        if parsed.username or parsed.password:
            raise FetchError(
                FailureReason.BAD_ADDRESS, "the URL contains a user name or password, which would be archived"
            )
        if len(parsed.href) > _MAX_URL_LENGTH:
            raise FetchError(FailureReason.BAD_ADDRESS, f"the URL is longer than {_MAX_URL_LENGTH} characters")
        return cls(
            parsed.href, parsed.origin, parsed.hostname.strip("[]"), int(parsed.port or _DEFAULT_PORTS[parsed.protocol])
        )

    @property
    def site(self) -> str:
        return self.host.removeprefix("www.")
