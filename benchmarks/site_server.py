"""Serve a directory over HTTP on loopback, from a separate process."""

import multiprocessing
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aiohttp import web

_CONTENT_TYPES = {".html": "text/html", ".jpg": "image/jpeg"}


@contextmanager
def serve_directory(directory: Path) -> Iterator[str]:
    """Yield the base URL. Requests block until the server has started."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = multiprocessing.get_context("spawn").Process(target=_run_server, args=(directory, listener))
        server.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.kill()
            server.join()


def _run_server(directory: Path, listener: socket.socket) -> None:
    async def handle_request(request: web.Request) -> web.Response:
        if (file := files.get(request.path)) is None:
            raise web.HTTPNotFound
        return web.Response(body=file.read_bytes(), content_type=_CONTENT_TYPES[file.suffix])

    files = {f"/{file.relative_to(directory)}": file for file in directory.rglob("*") if file.suffix in _CONTENT_TYPES}
    application = web.Application()
    application.router.add_get("/{path:.*}", handle_request)
    web.run_app(application, sock=listener, print=None, access_log=None)
