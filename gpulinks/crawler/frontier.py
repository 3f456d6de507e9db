"""The crawl state: jobs and saved records, in an SQLite database beside the archives."""

import json
import logging
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from gpulinks.crawler.archive import get_archive_path
from gpulinks.crawler.urls import PERMANENT_REASONS, FailureReason, FetchError, Url

logger = logging.getLogger(__name__)

DATABASE_NAME = ".gpulinks-crawl"
IMAGE_DEPTH = -1
"""The `Job.depth` of an image."""

# A job's state is 'waiting', 'running', 'done', or a `FailureReason`. A job with an empty host is never requested.
_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS jobs (
    url TEXT, is_image INTEGER, depth INTEGER, host TEXT, page TEXT, fallbacks TEXT, state TEXT, detail TEXT,
    UNIQUE (url, is_image));
CREATE INDEX IF NOT EXISTS waiting ON jobs (host) WHERE state = 'waiting';
CREATE TABLE IF NOT EXISTS records (url TEXT PRIMARY KEY, kind TEXT, archive INTEGER, ends_at INTEGER);
CREATE INDEX IF NOT EXISTS places ON records (archive, ends_at);
CREATE TABLE IF NOT EXISTS named (host TEXT, port INTEGER, PRIMARY KEY (host, port));
CREATE TABLE IF NOT EXISTS archives (number INTEGER PRIMARY KEY);
CREATE TABLE IF NOT EXISTS rules (text TEXT);
COMMIT;
"""
_UPSERT_JOB = """
INSERT INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE
SET depth = excluded.depth, host = excluded.host, state = excluded.state
WHERE excluded.host != '' AND (excluded.depth > depth OR host = '')
"""
_REQUEUE_JOBS = "UPDATE jobs SET state = 'waiting' WHERE host != '' AND state NOT IN (SELECT value FROM json_each(?))"
_CLAIM_JOB = """
UPDATE jobs SET state = 'running' WHERE rowid = (SELECT rowid FROM jobs WHERE state = 'waiting' AND host = ? LIMIT 1)
RETURNING url, depth, page, fallbacks
"""


@dataclass(frozen=True, slots=True)
class Job:
    url: str
    depth: int
    """The remaining link depth from this page, or `IMAGE_DEPTH`."""
    page: str | None = None
    """The URL of the referring page."""
    fallbacks: Sequence[str] = ()
    """Other URLs of the same image, tried in order if `url` fails."""


class Frontier:
    """The job queue. A transaction must commit only after the WARC records that it registers are written."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._db = sqlite3.connect(directory / DATABASE_NAME, timeout=0, check_same_thread=False)
        self.close = self._db.close
        try:
            self._db.executescript(_SCHEMA)
        except sqlite3.Error:
            self.close()
            raise

    def begin_transaction(self) -> AbstractContextManager[object]:
        return self._db

    def resume_crawl(self, options_fingerprint: str) -> None:
        """Requeue failed and interrupted jobs, and repair the archives.

        Permanent failures are requeued only if `options_fingerprint` differs from that of the previous crawl.
        """
        retained_states = ["waiting", "done", *PERMANENT_REASONS]
        if not self._db.execute("SELECT 1 FROM rules WHERE text = ?", [options_fingerprint]).fetchone():
            retained_states = ["waiting", "done"]
            self._db.execute("DELETE FROM jobs WHERE host = '' AND state = ?", [FailureReason.OPTED_OUT])
            self._db.execute("REPLACE INTO rules (rowid, text) VALUES (1, ?)", [options_fingerprint])
        self._db.execute(_REQUEUE_JOBS, [json.dumps(retained_states)])
        for (archive_id,) in self._db.execute("SELECT number FROM archives").fetchall():
            self._repair_archive(archive_id)

    def allocate_archive_id(self) -> int:
        """Return an ID that has no file. It is committed first, so that a partial file is known to be the crawler's."""
        (first_id,) = self._db.execute("SELECT coalesce(max(number) + 1, 0) FROM archives").fetchone()
        archive_id = next(
            candidate_id
            for candidate_id in count(first_id)
            if not get_archive_path(self._directory, candidate_id).exists()
        )
        self._db.execute("INSERT INTO archives VALUES (?)", [archive_id])
        self._db.commit()
        return archive_id

    def _repair_archive(self, archive_id: int) -> None:
        """Reconcile an archive with the database. It is longer after a kill, shorter after power loss or deletion."""
        path = get_archive_path(self._directory, archive_id)
        size = path.stat().st_size if path.exists() else 0
        if self._db.execute("DELETE FROM records WHERE archive = ? AND ends_at > ?", [archive_id, size]).rowcount:
            self._db.execute("UPDATE jobs SET state = 'waiting' WHERE state = 'done'")
        (end_offset,) = self._db.execute("SELECT max(ends_at) FROM records WHERE archive = ?", [archive_id]).fetchone()
        if not end_offset:
            path.unlink(missing_ok=True)
            self._db.execute("DELETE FROM archives WHERE number = ?", [archive_id])
        elif end_offset < size:
            logger.info("truncating %s from %d to %d bytes", path, size, end_offset)
            os.truncate(path, end_offset)

    def add_job(self, job: Job) -> str | None:
        """Queue `job`, or its first valid fallback. Return the host of the queued job, if any."""
        try:
            url = Url.from_string(job.url)
        except FetchError as error:
            self.reject_job(job, error)
            return self.add_fallback_job(job)
        self._insert_job(job, url.href, url.host, "waiting", None)
        return url.host

    def add_fallback_job(self, job: Job) -> str | None:
        return self.add_job(Job(job.fallbacks[0], IMAGE_DEPTH, job.page, job.fallbacks[1:])) if job.fallbacks else None

    def reject_job(self, job: Job, error: FetchError) -> None:
        self._insert_job(job, _escape_surrogates(job.url), "", error.reason, error.detail)

    def _insert_job(self, job: Job, url: str, host: str, state: str, detail: str | None) -> None:
        page = job.page and _escape_surrogates(job.page)
        row = [url, job.depth == IMAGE_DEPTH, job.depth, host, page, json.dumps(job.fallbacks), state, detail]
        self._db.execute(_UPSERT_JOB, row)

    def claim_job(self, host: str) -> Job | None:
        rows = self._db.execute(_CLAIM_JOB, [host]).fetchall()
        return next((Job(url, depth, page, json.loads(fallbacks)) for url, depth, page, fallbacks in rows), None)

    def finish_job(self, job: Job, error: FetchError | None) -> None:
        state, detail = (error.reason, _escape_surrogates(error.detail)) if error else ("done", None)
        self._db.execute(
            "UPDATE jobs SET state = ?, detail = ? WHERE url = ? AND is_image = ? AND depth = ?",
            [state, detail, job.url, job.depth == IMAGE_DEPTH, job.depth],
        )

    def get_record_kind(self, url: str) -> str | None:
        """Return 'page', 'image' or 'redirect', or None if `url` is not saved."""
        row = self._db.execute("SELECT kind FROM records WHERE url = ?", [url]).fetchone()
        return row and row[0]

    def register_record(self, url: str, kind: str, record_location: tuple[int, int]) -> None:
        self._db.execute("INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?)", [url, kind, *record_location])

    def register_seed_hosts(self, hosts: Iterable[tuple[str, int]]) -> list[tuple[str, int]]:
        """Store the (host, port) pairs of the user's URLs. Return them together with those of earlier crawls."""
        self._db.executemany("INSERT OR IGNORE INTO named VALUES (?, ?)", hosts)
        return self._db.execute("SELECT host, port FROM named").fetchall()

    def get_waiting_hosts(self) -> list[str]:
        return [host for (host,) in self._db.execute("SELECT DISTINCT host FROM jobs WHERE state = 'waiting'")]

    def count_records(self) -> dict[str, int]:
        return dict(self._db.execute("SELECT kind, count(*) FROM records GROUP BY kind"))

    def iter_failures(self) -> Iterator[tuple[str, str | None, str, str]]:
        """Yield (URL, referring page, reason, detail) for each failed job."""
        query = "SELECT url, page, state, detail FROM jobs WHERE state NOT IN ('waiting', 'running', 'done')"
        return self._db.execute(query)


def _escape_surrogates(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
