"""HTTP servers on loopback, and a mock network that blocks every other connection."""

import io
import socket
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image

HTML_HEADERS = {"Content-Type": "text/html; charset=utf-8"}
PARAGRAPH = "The keeper of the lighthouse climbed its stairs each evening to trim the lamp before the ships came by."


def make_image_bytes(seed=0, image_format="JPEG"):
    stream = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (80, 96, 3), np.uint8)).save(stream, image_format)
    return stream.getvalue()


@dataclass
class Request:
    path: str
    headers: dict
    time: float


class MockSite:
    """`routes` maps a path to (status, headers, body), or to a function of the handler that returns that or None."""

    def __init__(self, tls=None):
        self.routes, self.requests, self.closing = {}, [], threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.site = self
        self.port = self._server.server_port
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def add_page(self, path, *images, head="", body="", headers=None):
        tags = "".join(f'<img src="{image}" alt="a lighthouse">' for image in images)
        html = f"<!DOCTYPE html><title>{path}</title>{head}<article><p>{PARAGRAPH}</p>{tags}{body}</article>"
        self.routes[path] = 200, HTML_HEADERS | (headers or {}), html.encode()
        return self.url + path

    def add_image(self, path, headers=None):
        self.routes[path] = 200, {"Content-Type": "image/jpeg"} | (headers or {}), make_image_bytes(len(self.routes))
        return self.url + path

    def add_redirect(self, path, target, status=302):
        self.routes[path] = status, {"Location": target}, b""
        return self.url + path

    def set_robots_txt(self, text):
        self.routes["/robots.txt"] = 200, {"Content-Type": "text/plain"}, text.encode()

    def pop_request_counts(self):
        """Return the number of requests for each path since the previous call."""
        requests, self.requests = self.requests, []
        return Counter(request.path for request in requests)

    def close(self):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        site = self.server.site
        site.requests.append(Request(self.path, dict(self.headers), time.monotonic()))
        route = site.routes.get(self.path) or site.routes.get(self.path.partition("?")[0], (404, {}, b"not here"))
        if not (response := route(self) if callable(route) else route):
            self.close_connection = True
            return
        status, headers, body = response
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class MockNetwork:
    """Resolves host names only from `dns_records`, and allows connections only to the servers in `sites`."""

    def __init__(self, monkeypatch):
        self.sites, self.dns_records, self.blocked_connections = [], {"localhost": ["127.0.0.1"]}, []
        self._connect = socket.socket.connect
        monkeypatch.setattr(socket, "getaddrinfo", self._resolve)
        monkeypatch.setattr(socket.socket, "connect", lambda *arguments: self._connect_if_allowed(*arguments))

    def start_site(self, tls=None):
        self.sites.append(MockSite(tls))
        return self.sites[-1]

    def _resolve(self, host, port, *_, **__):
        if host not in self.dns_records:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [
            (socket.AF_INET6, socket.SOCK_STREAM, 6, "", (address, port, 0, 0))
            if ":" in address
            else (socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, port))
            for address in self.dns_records[host]
        ]

    def _connect_if_allowed(self, sock, address):
        if sock.family != socket.AF_UNIX and address not in [("127.0.0.1", site.port) for site in self.sites]:
            self.blocked_connections.append(address)
            raise ConnectionRefusedError(f"{address} is not one of the test's servers")
        return self._connect(sock, address)
