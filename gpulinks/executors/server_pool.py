"""The main process's side of the device servers: starting them, connecting workers, and replacing failed servers."""

import logging
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from gpulinks.executors.channel import Channel, create_socket_pair
from gpulinks.executors.fork_server import ForkServer, describe_exit_status
from gpulinks.executors.log_forwarding import get_log_level
from gpulinks.settings import Settings

if TYPE_CHECKING:
    from gpulinks.model.pixel_backend import InferenceContext

logger = logging.getLogger(__name__)


class ServerProcess:
    def __init__(
        self, get_fork_server: Callable[[], ForkServer], settings: Settings, device: str, use_graphs: bool = True
    ) -> None:
        self._get_fork_server, self._settings, self._device = get_fork_server, settings, device
        self.worker_count = 0
        self._process = get_fork_server().start_process(
            partial(_serve_device, settings, device, use_graphs, get_log_level())
        )

    def pass_connection(self, descriptor: int) -> None:
        # If the server has exited, the worker finds the connection closed.
        with suppress(OSError):
            self._process.channel.send_message(None, [descriptor])
        os.close(descriptor)

    def restart_server(self) -> "ServerProcess":
        """The replacement captures no CUDA graph, in case that caused the failure."""
        self.close()
        status = describe_exit_status(self._process.kill_process())
        logger.warning("restarting the device server of %s, which failed and %s", self._device, status)
        return ServerProcess(self._get_fork_server, self._settings, self._device, use_graphs=False)

    def close(self) -> None:
        self._process.close()


class InProcessServer:
    """Threads of the main process, for a caller's `faces` or `encoder` object, which may not be picklable."""

    def __init__(self, context: "InferenceContext") -> None:
        from gpulinks.executors.device_server import DeviceServer

        self._server, self.worker_count = DeviceServer(lambda: context, use_graphs=False), 0

    def pass_connection(self, descriptor: int) -> None:
        self._server.accept_connection(descriptor)

    def restart_server(self) -> "InProcessServer":
        """Raise the exception of the caller's object, if there was one. Otherwise the server was only slow."""
        if self._server.unexpected_error:
            raise self._server.unexpected_error
        return self

    def close(self) -> None:
        """Each thread ends when its worker does."""


ServerHandle = ServerProcess | InProcessServer


class ServerPool:
    def __init__(self, servers: Iterable[ServerHandle]) -> None:
        self._servers, self._lock = list(servers), threading.Lock()

    def connect_worker(self) -> tuple[ServerHandle, int]:
        """Return the server with the fewest workers, and the descriptor of a new connection to it."""
        worker_end, server_end = create_socket_pair()
        with self._lock:
            server = min(self._servers, key=lambda server: server.worker_count)
            server.worker_count += 1
            server.pass_connection(server_end)
        return server, worker_end

    def disconnect_worker(self, server: ServerHandle, has_failed: bool) -> None:
        """If `server` `has_failed`, replace it, unless that was done for another of its workers."""
        with self._lock:
            server.worker_count -= 1
            if has_failed and server in self._servers:
                self._servers[self._servers.index(server)] = server.restart_server()

    def close(self) -> None:
        while self._servers:
            self._servers.pop().close()


def _serve_device(settings: Settings, device: str, use_graphs: bool, log_level: int, channel: Channel) -> None:
    # Imports torch, which only the server process should do here.
    from gpulinks.executors.device_server import serve_device

    serve_device(settings, device, use_graphs, log_level, channel)
