import json

import pytest
from warcio import ArchiveIterator

from gpulinks.crawler import client
from gpulinks.crawler.api import crawl
from tests.support.web import MockNetwork


class CrawlOutput:
    """A crawl's output directory. It is read with warcio, independently of the FastWARC writer."""

    def __init__(self, path):
        self.path = path

    def crawl(self, *inputs, **options):
        return crawl(inputs, self.path, **{"delay": 0} | options)

    def read_records(self):
        records = []
        for archive in sorted(self.path.glob("*.warc.gz")):
            with archive.open("rb") as stream:
                records += [
                    (record.rec_headers["WARC-Target-URI"], record.http_headers, record.content_stream().read())
                    for record in ArchiveIterator(stream, check_digests="raise")
                    if record.rec_type == "response"
                ]
        return records

    def list_saved_paths(self):
        """Return the sorted URL paths, including duplicates."""
        return sorted(_get_url_path(url) for url, _, _ in self.read_records())

    def read_skip_log(self):
        return [json.loads(line) for line in (self.path / "skipped.log").read_text().splitlines()]

    def get_skip_reasons(self):
        return {_get_url_path(entry["url"]): entry["reason"] for entry in self.read_skip_log()}


def _get_url_path(url):
    return "/" + url.split("/", 3)[-1]


@pytest.fixture(autouse=True)
def network(monkeypatch):
    monkeypatch.setattr(client, "BACKOFF_SECONDS", (0.0, 0.0))
    network = MockNetwork(monkeypatch)
    yield network
    for site in network.sites:
        site.close()
    assert network.blocked_connections == []


@pytest.fixture
def site(network):
    return network.start_site()


@pytest.fixture
def output(tmp_path):
    return CrawlOutput(tmp_path / "crawl")
