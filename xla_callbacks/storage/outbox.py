"""One rank's files on their way to the run folder."""

import contextlib
import shutil
import tempfile
import threading
from dataclasses import dataclass

from xla_callbacks.storage import layout
from xla_callbacks.storage.stores import LocalStore


@dataclass(eq=False)
class UnsentFile:
    """One version of a file."""

    size: int
    content: bytes | None  # None once it is in the spool


class Outbox:
    """Holds the latest version of each file until it has been sent, in memory or in a spool.

    A spool is a run folder of its own in the temporary folder. It keeps a copy of every file, sent or not.
    Whoever changes the outbox holds `lock`, and nobody holds it while waiting for the run folder.
    """

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self.lock = threading.Lock()
        self.attempt = 1  # provisional until the run folder has answered
        self.clock_offset: float | None = None  # the run folder's clock less ours, once it has had a heartbeat
        self.files: set[str] = set()  # all that belong in the run folder
        self.unsent: dict[str, UnsentFile] = {}
        self.spool: LocalStore | None = None

    def put(self, relative: str, content: bytes) -> None:
        self.files.add(relative)
        self.unsent[relative] = UnsentFile(len(content), content)

    def discard(self, relative: str) -> None:
        self.files.discard(relative)
        self.unsent.pop(relative, None)
        if self.spool:
            with contextlib.suppress(OSError):
                self.spool.remove(relative)

    def is_on_disk(self) -> bool:
        """Whether nothing is held only in memory. For any thread."""
        return all(file.content is None for file in list(self.unsent.values()))

    def unsent_bytes(self) -> int:
        """For any thread."""
        return sum(file.size for file in list(self.unsent.values()))

    def new_spool(self) -> LocalStore:
        return LocalStore(tempfile.mkdtemp(prefix=f"xla-callbacks-rank-{self._rank}-"))

    def move_to_spool(self) -> None:
        """Raises OSError."""
        self.spool = self.spool or self.new_spool()
        for relative in in_sending_order(self.unsent):
            file = self.unsent[relative]
            if file.content is not None:
                self.spool.write(relative, file.content)
                file.content = None

    def limit_memory(self) -> None:
        """With no disk to write to, give up what would pile up: traces, and all but the latest file of windows."""
        held = sorted(relative for relative, file in self.unsent.items() if file.content is not None)
        for relative in [*filter(layout.is_trace, held), *[*filter(layout.is_windows_file, held)][:-1]]:
            self.discard(relative)

    def renumber(self, attempt: int) -> None:
        if self.spool:
            for relative in self.files:
                if self.spool.exists(relative):
                    self.spool.move(relative, layout.renumbered(relative, attempt))
        self.files = {layout.renumbered(relative, attempt) for relative in self.files}
        self.unsent = {layout.renumbered(relative, attempt): file for relative, file in self.unsent.items()}
        self.attempt = attempt

    def remove_spool(self) -> None:
        spool, self.spool = self.spool, None
        if spool:
            shutil.rmtree(spool.locate(), ignore_errors=True)


def in_sending_order(files: dict[str, UnsentFile]) -> list[str]:
    """Small files first, but summaries last, so that what they list is already there."""
    return sorted(files, key=lambda name: (name.endswith(layout.SUMMARY), layout.is_trace(name), name))
