"""Pickled messages and file descriptors over a Unix socket."""

import pickle
import socket
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

_HEADER_BYTES = 8
_MAX_DESCRIPTORS = 4
_CLOSE_TIMEOUT = 5


class Channel:
    """One end of a connection. Receiving raises `EOFError`, and sending `OSError`, once the other end is closed."""

    def __init__(self, descriptor: int) -> None:
        """Take ownership of `descriptor`."""
        self._socket = socket.socket(fileno=descriptor)
        # After the caller's `socket.setdefaulttimeout`, new sockets are non-blocking.
        self._socket.setblocking(True)

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def send_message(self, message: object, descriptors: Sequence[int] = ()) -> None:
        """The receiver gets duplicates of `descriptors`."""
        payload = pickle.dumps(message, protocol=5)
        header = len(payload).to_bytes(_HEADER_BYTES)
        if descriptors:
            socket.send_fds(self._socket, [header], descriptors)
        else:
            self._socket.sendall(header)
        self._socket.sendall(payload)

    def wait_readable(self, timeout: float) -> bool:
        return bool(wait([self._socket], timeout))

    def receive_message(self) -> Any:
        return self.receive_with_descriptors()[0]

    def receive_with_descriptors(self) -> tuple[Any, list[int]]:
        try:
            header, descriptors, _, _ = socket.recv_fds(self._socket, _HEADER_BYTES, _MAX_DESCRIPTORS)
            header += self._receive_bytes(_HEADER_BYTES - len(header))
            payload = self._receive_bytes(int.from_bytes(header))
        except ConnectionResetError:
            raise EOFError from None
        return pickle.loads(payload), descriptors

    def discard_until_closed(self) -> None:
        with suppress(OSError):
            while self.wait_readable(_CLOSE_TIMEOUT) and self._socket.recv(1 << 16):
                pass

    def _receive_bytes(self, size: int) -> bytearray:
        content = bytearray(size)
        remaining = memoryview(content)
        while remaining:
            if not (count := self._socket.recv_into(remaining, 0, socket.MSG_WAITALL)):
                raise EOFError
            remaining = remaining[count:]
        return content


def create_socket_pair() -> tuple[int, int]:
    """Return the descriptors of both ends of a new connection."""
    first, second = socket.socketpair()
    return first.detach(), second.detach()
