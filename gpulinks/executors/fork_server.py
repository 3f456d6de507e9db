"""Starts processes by forking a single-threaded interpreter that has already imported their modules.

The root fork server is a new interpreter that imports none of the caller's modules. So a script needs no `__main__`
guard, and a process that holds threads or a CUDA context is never forked. When the main process exits, for any
reason, the root kills all its descendants.
"""

import ctypes
import gc
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from typing import NoReturn

from gpulinks.executors.channel import Channel, create_socket_pair

_ROOT_PROGRAM = (
    "import sys; from gpulinks.executors.worker import serve_as_root; serve_as_root(int(sys.argv[1]), int(sys.argv[2]))"
)
_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
# Otherwise glibc returns each image's buffers to the kernel, and page-faults them in again for the next image.
_MALLOC_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}
_PR_SET_PDEATHSIG = 1
_PARENT_POLL_SECONDS = 0.1


class ForkServer:
    """The main process's connection to a fork server."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._lock = channel, threading.Lock()

    def start_process(self, target: Callable[..., None], descriptors: Sequence[int] = ()) -> "ChildProcess":
        """Run `target(channel, *descriptors)` in a new process. If the server has exited, so does that process."""
        (parent_end, child_end), (status_end, server_end) = create_socket_pair(), create_socket_pair()
        with self._lock, suppress(OSError):
            self._channel.send_message(None, [server_end, child_end, *descriptors])
        os.close(child_end)
        os.close(server_end)
        process = ChildProcess(Channel(parent_end), Channel(status_end))
        with suppress(OSError):
            process.channel.send_message(target)
        return process

    def call_function(self, function: Callable[[], None]) -> None:
        """Have the server call `function`, whose effects the processes that it starts afterwards inherit."""
        with self._lock, suppress(OSError):
            self._channel.send_message(function)

    def has_exited(self) -> bool:
        # A fork server sends nothing on this channel, so it becomes readable only at its end.
        return self._channel.wait_readable(0)


class RootForkServer(ForkServer):
    def __init__(self) -> None:
        parent_end, child_end = create_socket_pair()
        super().__init__(Channel(parent_end))
        search_path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _ROOT_PROGRAM, str(child_end), str(os.getpid())],
                env=_MALLOC_ENVIRONMENT | os.environ | _SINGLE_THREAD_ENVIRONMENT | search_path,
                pass_fds=[child_end],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                # Ctrl-C then signals only the main process, so it is not mistaken for a worker crash.
                start_new_session=True,
            )
        finally:
            os.close(child_end)

    def kill_processes(self) -> None:
        """Kill the server and all its descendants."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill_processes()
        self._process.wait()
        self._channel.close()


class ChildProcess:
    """A child of a fork server, which reports first its process ID and then its exit status on `status_channel`."""

    def __init__(self, channel: Channel, status_channel: Channel) -> None:
        self.channel, self._status_channel = channel, status_channel
        self._status: int | None = None
        self._lock = threading.Lock()

    def kill_process(self) -> int:
        """Kill the process unless it has exited, wait for it, and return its exit status. Thread-safe."""
        with self._lock:
            if self._status is None:
                try:
                    process_id = self._status_channel.receive_message()
                    if not self._status_channel.wait_readable(0):
                        with suppress(ProcessLookupError):
                            os.kill(process_id, signal.SIGKILL)
                    self._status = self._status_channel.receive_message()
                except EOFError:
                    # The fork server has exited, which kills its children.
                    self._status = -signal.SIGKILL
                self._status_channel.close()
            return self._status

    def close(self) -> None:
        self.kill_process()
        # The other end closes when the process is gone, even if its fork server could not report that.
        self.channel.discard_until_closed()
        self.channel.close()


def describe_exit_status(status: int) -> str:
    return f"exited with status {status}" if status >= 0 else f"died of signal {-status} ({signal.strsignal(-status)})"


def call_before_forking(function: Callable[[], None]) -> None:
    """Call `function`, which loads objects that live as long as the process. A child reports any lasting error."""
    gc.disable()
    with suppress(Exception):
        function()
    # The garbage collector would write to these objects, which copies their pages in each child.
    gc.freeze()
    gc.enable()


def serve_forks(channel: Channel, parent_id: int) -> NoReturn:
    """Answer the requests of a `ForkServer` on `channel`. When the parent exits, kill the whole process group."""
    status_channels: dict[int, Channel] = {}
    wakeup_reader, wakeup_writer = os.pipe()
    os.set_blocking(wakeup_writer, False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wakeup_writer)
    server_id = os.getpid()
    with suppress(EOFError):
        # A process that the parent has forked may keep `channel` open, so its ID is polled too.
        while os.getppid() == parent_id:
            readable = wait([channel.fileno(), wakeup_reader], _PARENT_POLL_SECONDS)
            if wakeup_reader in readable:
                os.read(wakeup_reader, 1 << 16)
                _report_exits(status_channels)
            if channel.fileno() not in readable:
                continue
            function, descriptors = channel.receive_with_descriptors()
            if function:
                call_before_forking(function)
                continue
            status_descriptor = descriptors.pop(0)
            if not (process_id := os.fork()):
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for inherited in (channel, *status_channels.values()):
                    inherited.close()
                for descriptor in (status_descriptor, wakeup_reader, wakeup_writer):
                    os.close(descriptor)
                _run_child(server_id, *descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
            status_channels[process_id] = Channel(status_descriptor)
            with suppress(OSError):
                status_channels[process_id].send_message(process_id)
    os.killpg(0, signal.SIGKILL)
    os._exit(1)


def _report_exits(status_channels: dict[int, Channel]) -> None:
    for process_id in list(status_channels):
        exited_id, status = os.waitpid(process_id, os.WNOHANG)
        if exited_id:
            with suppress(OSError):
                status_channels[process_id].send_message(os.waitstatus_to_exitcode(status))
            status_channels.pop(process_id).close()


def _run_child(server_id: int, channel_descriptor: int, *descriptors: int) -> NoReturn:
    try:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() == server_id:
            channel = Channel(channel_descriptor)
            with suppress(EOFError, ConnectionError):
                channel.receive_message()(channel, *descriptors)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
