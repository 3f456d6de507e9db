"""Makes worker processes record each page that they load, and fail on selected pages.

Their root fork server is a new interpreter with the main process's `sys.path`, so it imports a `sitecustomize` there.
"""

import itertools
import logging
import os
import signal
import sys
import time
import zlib
from pathlib import Path

_HOOK = """import sys
if "gpulinks.executors.worker" in " ".join(sys.orig_argv):
    from tests.support.faults import FaultInjector
    FaultInjector({directory!r}).patch_worker()
"""


class FaultInjector:
    def __init__(self, directory):
        self.directory = Path(directory)

    def write_hook(self):
        self.directory.mkdir()
        (self.directory / "sitecustomize.py").write_text(_HOOK.format(directory=str(self.directory)))
        (self.directory / "log").touch()

    def set_fault(self, key, fault, operation="load"):
        """`key` is a page name for the operations fetch, load and analyze, a `hash_paragraph` value for tag,
        DIRECTORY-FILE for write, and the index of a device server's reply for serve.
        """
        (self.directory / f"{operation} {key}").write_text(fault)

    @staticmethod
    def hash_paragraph(paragraph):
        return zlib.crc32(paragraph.encode())

    def clear_fault(self, key, operation="load"):
        (self.directory / f"{operation} {key}").unlink()

    def list_loaded_pages(self):
        return [page for page, _, _ in self.read_log()]

    def read_log(self):
        """Return, for each load, the page, the worker's process ID, and whether it had imported torch or Numba."""
        lines = [line.split() for line in (self.directory / "log").read_text().splitlines()]
        return [(page, int(process_id), flag == "True") for page, process_id, flag in lines]

    def clear_log(self):
        (self.directory / "log").write_text("")

    def patch_worker(self):
        from gpulinks.executors import shard_loader
        from gpulinks.executors.channel import Channel
        from gpulinks.executors.device_client import ServerReply
        from gpulinks.tagging import inputs

        read_shard, load_page = shard_loader.read_shard, shard_loader.load_page
        prepare_batch, make_linked_text = shard_loader.prepare_batch, inputs.make_linked_text

        def read_shard_with_faults(*arguments):
            for document in read_shard(*arguments):
                self._inject_fault("fetch", document.name)
                yield document

        def load_page_with_faults(document, *arguments, **options):
            with (self.directory / "log").open("a") as log:
                log.write(f"{document.name} {os.getpid()} {bool({'torch', 'numba'} & sys.modules.keys())}\n")
            self._inject_fault("load", document.name)
            return load_page(document, *arguments, **options)

        def prepare_batch_with_faults(pages, *arguments):
            for page in pages:
                self._inject_fault("analyze", page.name)
            return prepare_batch(pages, *arguments)

        def make_linked_text_with_faults(paragraph, *arguments):
            self._inject_fault("tag", self.hash_paragraph(paragraph))
            return make_linked_text(paragraph, *arguments)

        def rename_with_faults(source, target):
            path = Path(target)
            self._inject_fault("write", f"{path.parent.name}-{path.name}")
            rename(source, target)

        def send_with_faults(channel, message, *descriptors):
            if isinstance(message, ServerReply):
                self._inject_fault("serve", next(reply_indexes))
            send_message(channel, message, *descriptors)

        rename, send_message, reply_indexes = os.replace, Channel.send_message, itertools.count()
        os.replace, Channel.send_message = rename_with_faults, send_with_faults
        shard_loader.read_shard, shard_loader.load_page = read_shard_with_faults, load_page_with_faults
        shard_loader.prepare_batch, inputs.make_linked_text = prepare_batch_with_faults, make_linked_text_with_faults

    def _inject_fault(self, operation, key):
        path = self.directory / f"{operation} {key}"
        fault = path.read_text() if path.exists() else ""
        if fault.endswith(" once"):
            path.unlink(missing_ok=True)
        if fault.startswith("kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault.startswith("stop"):
            os.kill(os.getpid(), signal.SIGSTOP)
        elif fault == "raise":
            raise ZeroDivisionError("a bug")
        elif fault.startswith("memory"):
            raise MemoryError
        elif fault == "unreachable":
            raise ConnectionError("the store is down")
        elif fault == "log":
            try:
                raise ValueError("invalid value")
            except ValueError:
                # The argument is not picklable.
                logging.getLogger("gpulinks.pages").warning("%s: %s", key, sys, exc_info=True)
        while fault in ("block", "block and log") and path.exists():
            if fault == "block and log":
                logging.getLogger("gpulinks.pages").warning("still blocked")
            time.sleep(0.02)
