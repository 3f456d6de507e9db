"""What the retries of a task know about earlier failures, and which documents they exclude."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field

from gpulinks.errors import GpulinksError, Reason
from gpulinks.executors.shared_memory import DEVICE_SERVER, NO_DOCUMENT, DocumentHash

_MAX_UNATTRIBUTED_FAILURES = 6
_MAX_SERVER_FAILURES = 3
# Multiplier of `run.timeout` for work that is not one page or image, such as loading a model or writing a shard.
_LONG_TIMEOUT_MULTIPLIER = 10


class WorkerFailure(Exception):
    """A worker crashed or timed out while it processed `document_hash`."""

    def __init__(self, document_hash: DocumentHash, reason: Reason, detail: str, is_transient: bool = False) -> None:
        """`is_transient`: whether the cause may be a lack of memory, so that a later run may succeed."""
        super().__init__(document_hash, reason, detail, is_transient)
        self.document_hash, self.reason, self.detail, self.is_transient = document_hash, reason, detail, is_transient


@dataclass(slots=True)
class FailureHistory:
    """The failed attempts of one task. Each attempt restarts the task, so its batches are those of the first."""

    failed_documents: list[DocumentHash] = field(default_factory=list)
    excluded_documents: dict[DocumentHash, WorkerFailure] = field(default_factory=dict)

    @property
    def unattributed_failure_count(self) -> int:
        return self.failed_documents.count(NO_DOCUMENT)

    @property
    def server_failure_count(self) -> int:
        return self.failed_documents.count(DEVICE_SERVER)

    @property
    def isolate_failures(self) -> bool:
        """Whether to process units, pages and paragraphs one at a time, to identify the one on which a worker fails."""
        return NO_DOCUMENT in self.failed_documents

    def record_failure(self, failure: WorkerFailure, task_description: str) -> None:
        """Exclude a document only at its second failure, because a worker can crash for reasons other than its input.

        Raise `GpulinksError` if the task should not be retried.
        """
        if failure.document_hash == NO_DOCUMENT:
            if self.unattributed_failure_count >= _MAX_UNATTRIBUTED_FAILURES:
                raise GpulinksError(f"workers keep failing on {task_description}: {failure.detail}")
        elif failure.document_hash == DEVICE_SERVER:
            if self.server_failure_count >= _MAX_SERVER_FAILURES:
                raise GpulinksError(f"the device server keeps failing on {task_description}: {failure.detail}")
        elif failure.document_hash in self.failed_documents:
            self.excluded_documents[failure.document_hash] = failure
        self.failed_documents.append(failure.document_hash)


@dataclass(frozen=True, slots=True)
class Attempt:
    """One execution of a task. It announces each operation, so that a failure can be attributed to it."""

    timeout: int
    """`run.timeout`."""
    history: FailureHistory = field(default_factory=FailureHistory)
    send_heartbeat: Callable[[DocumentHash, int], None] = lambda document_hash, timeout: None

    def start_operation(self, document_hash: DocumentHash, timeout_multiplier: int = 1) -> None:
        self.send_heartbeat(document_hash, timeout_multiplier * self.timeout)

    def start_long_operation(self, document_hash: DocumentHash = NO_DOCUMENT) -> None:
        """Its duration has no known bound, so the timeout doubles with each failure that no document caused."""
        failure_count = self.history.unattributed_failure_count + self.history.server_failure_count
        self.start_operation(document_hash, _LONG_TIMEOUT_MULTIPLIER << failure_count)


def hash_key(key: str) -> DocumentHash:
    """The result is positive."""
    return 1 + int.from_bytes(hashlib.blake2b(key.encode(errors="backslashreplace"), digest_size=7).digest())
