"""The only thread that touches the run folder, since a bucket or a mounted disk can hang for ever."""

import contextlib
import shutil
import time
from collections.abc import Callable, Iterator

from xla_callbacks.base import urls
from xla_callbacks.base.faults import Faults
from xla_callbacks.storage import attempts, capture, layout
from xla_callbacks.storage.capture import CaptureRequest, RequestPoller
from xla_callbacks.storage.outbox import Outbox, UnsentFile, in_sending_order
from xla_callbacks.storage.stores import LocalStore, open_store
from xla_callbacks.storage.worker import Worker

LONGEST_RETRY_SECONDS = 30.0
SLOWEST_BYTES_PER_SECOND = 2 * 2**20  # an upload that keeps this pace is healthy


class Sender:
    """Empties an outbox into the run folder, and looks there for capture requests.

    `put_again` puts the latest summary and windows into the outbox once more. It is called with the outbox's lock.
    """

    def __init__(
        self,
        url: str,
        outbox: Outbox,
        *,
        rank: int,
        main: bool,
        faults: Faults,
        put_again: Callable[[], None],
        on_capture: Callable[[CaptureRequest], None],
    ) -> None:
        self.folder = open_store(url)
        self.is_local = isinstance(self.folder, LocalStore)
        self.worker = Worker("sender", self._round, faults)
        self.trouble: str | None = None  # why the folder is not taking files
        self.seconds_waited_in_vain = 0.0  # by the script, since the folder last took everything
        self._outbox, self._rank, self._main, self._faults, self._put_again = outbox, rank, main, faults, put_again
        self._requests = RequestPoller(self.folder, on_capture)
        self._claimed = self._has_compared_clocks = False
        self._sent: dict[str, int] = {}  # the size of each file of ours in the folder
        self._answer_due: float | None = None  # set while the folder keeps this thread waiting
        self._retry_seconds = self._next_poll = 0.0

    def has_sent_all(self) -> bool:
        return self._claimed and not self._outbox.unsent and self.trouble is None

    def silent_seconds(self) -> float:
        """How long the folder has left a request unanswered, beyond the time that its size explains."""
        due = self._answer_due
        return 0.0 if due is None else time.monotonic() - due

    def keep_local_copy(self) -> None:
        """Spool the outbox if the folder is a bucket or is in trouble, and warn of the trouble. Needs its lock."""
        outbox, trouble, where = self._outbox, self.trouble, self.folder.locate()
        if self.is_local and not trouble and not outbox.spool:
            return
        if trouble and not outbox.spool:
            self._put_again()
        try:
            if outbox.unsent:
                outbox.move_to_spool()
        except OSError:
            if trouble:
                outbox.limit_memory()
                self._faults.warn(
                    "local copy",
                    f"cannot write the files for {where} ({trouble}), not even to a temporary folder. "
                    "They are lost until that changes. Training goes on.",
                )
            return
        if trouble and outbox.spool and "local copy" not in self._faults:
            self._faults.warn(
                "storage",
                f"cannot write to {where} ({trouble}). "
                f"Until it can be written, the files are kept in {outbox.spool.locate()}. Training goes on.",
            )

    def _round(self) -> float:
        if self.worker.is_last_round and self._retry_seconds:
            return 0.0  # it has just been tried
        poll_seconds = capture.LOCAL_POLL_SECONDS if self.is_local else capture.REMOTE_POLL_SECONDS
        try:
            self._claim_attempt()
            self._send_all()
        except Exception as error:  # each storage client has errors of its own
            self._fail(error)
            self._retry_seconds = min(max(2 * self._retry_seconds, poll_seconds), LONGEST_RETRY_SECONDS)
            return self._retry_seconds
        self.trouble, self.seconds_waited_in_vain, self._retry_seconds = None, 0.0, 0.0
        if self.worker.is_last_round:
            with self._outbox.lock:
                if not self._outbox.unsent:
                    self._outbox.remove_spool()
        elif time.monotonic() >= self._next_poll:
            self._poll()
            self._next_poll = time.monotonic() + poll_seconds
        return self._next_poll - time.monotonic()

    @contextlib.contextmanager
    def _waiting(self, size: int = 0) -> Iterator[None]:
        self._answer_due = time.monotonic() + size / SLOWEST_BYTES_PER_SECOND
        try:
            yield
        finally:
            self._answer_due = None

    def _poll(self) -> None:
        with self._waiting():
            self._requests.poll()

    def _claim_attempt(self) -> None:
        if self._claimed:
            return
        with self._waiting():
            attempt = attempts.claim_attempt(self.folder, self._rank, main=self._main)
        self._poll()  # the first look, before anybody can have seen this run's summary
        with self._outbox.lock:
            if attempt != self._outbox.attempt:
                self._outbox.renumber(attempt)
                self._put_again()
                self.keep_local_copy()
        self._claimed = True

    def _send_all(self) -> None:
        outbox = self._outbox
        if not outbox.unsent:
            return
        if self.is_local:
            self._notice_deletion()
        with outbox.lock:
            unsent, discarded = dict(outbox.unsent), self._sent.keys() - outbox.files
        refusals = [self._remove(relative) for relative in discarded]  # first, since the disk may be full
        for relative in in_sending_order(unsent):
            self._send(relative, unsent[relative])
            if relative.endswith(layout.HEARTBEAT) and not self._has_compared_clocks:
                self._compare_clocks(relative)
            with outbox.lock:
                if outbox.unsent.get(relative) is unsent[relative]:
                    del outbox.unsent[relative]
        for relative in discarded:
            self._sent.pop(relative, None)
        if why := next(filter(None, refusals), None):
            self._faults.warn("old traces", f"cannot remove old traces from {self.folder.locate()} ({why}).")

    def _compare_clocks(self, just_written: str) -> None:
        """Readers judge by the age of a heartbeat, and a host's clock may be wrong."""
        self._has_compared_clocks, now = True, time.time()
        with self._waiting(), contextlib.suppress(Exception):  # not all storage keeps times
            self._outbox.clock_offset = round(self.folder.modified_at(just_written) - now, 1)

    def _remove(self, relative: str) -> str | None:
        """Returns why that failed. A bucket that allows no deletion must still get the other files."""
        try:
            with self._waiting(), contextlib.suppress(FileNotFoundError):
                self.folder.remove(relative)
        except Exception as error:
            return urls.reason(error, self.folder.url) if layout.is_trace(relative) else None  # a heartbeat may stay
        return None

    def _send(self, relative: str, file: UnsentFile) -> None:
        content, spool = file.content, self._outbox.spool
        with self._waiting():
            destination = attempts.destination(self.folder, relative, self._outbox.attempt, self._rank)
            if file.size > SLOWEST_BYTES_PER_SECOND:  # storage that hangs must not get the time of a large upload
                self.folder.exists(relative)
        try:
            with self._waiting(file.size):
                if content is not None:
                    self._write(destination, content)
                elif spool and layout.is_trace(relative):
                    self.folder.upload(spool.locate(relative), destination)
                elif spool:  # read at once, since it may be replaced meanwhile
                    self._write(destination, content := spool.read(relative))
        except FileNotFoundError:
            if content is not None or not spool or spool.exists(relative):
                raise
            return  # it was discarded meanwhile, or somebody has cleared the temporary folder
        self._sent[relative] = file.size if content is None else len(content)

    def _write(self, relative: str, content: bytes) -> None:
        if isinstance(self.folder, LocalStore) and layout.is_windows_file(relative):
            with contextlib.suppress(KeyError, OSError):  # else it is new or gone, or may end in a torn line
                return self.folder.append(relative, content[self._sent.pop(relative) :])
        self.folder.write(relative, content)

    def _notice_deletion(self) -> None:
        outbox, own = self._outbox, layout.rank_folder(self._outbox.attempt, self._rank)
        with self._waiting():
            if self.folder.exists(own):
                return
            self.folder.claim(own)
            lost = [relative for relative in self._sent if not self.folder.exists(relative)]
        with outbox.lock:
            for relative in lost:
                size = self._sent.pop(relative)
                if outbox.spool and outbox.spool.exists(relative):
                    outbox.unsent.setdefault(relative, UnsentFile(size, None))
                elif relative not in outbox.unsent:
                    outbox.discard(relative)
            self._put_again()
        self._faults.warn(
            "earlier records",
            f"the run folder {self.folder.locate()} was deleted and has been made again. "
            "Earlier traces and window records may be lost. Training goes on.",
        )

    def _fail(self, error: Exception) -> None:
        outbox, rescued = self._outbox, None
        if self.is_local and not outbox.spool and self._sent:
            with contextlib.suppress(OSError):
                rescued = self._rescue()
        with outbox.lock:
            self.trouble = urls.reason(error, self.folder.url)
            if rescued and outbox.spool:
                shutil.rmtree(rescued.locate(), ignore_errors=True)
            elif rescued:
                outbox.spool = rescued
                self._put_again()
            self.keep_local_copy()

    def _rescue(self) -> LocalStore:
        """A new spool, with all that can still be read from a local folder that has failed."""
        spool = self._outbox.new_spool()
        for relative in self._sent.keys() & set(self._outbox.files):
            with self._waiting(self._sent[relative]), contextlib.suppress(OSError):
                # Windows are appended to, so their file must not be shared with the folder.
                (spool.link if layout.is_trace(relative) else spool.upload)(self.folder.locate(relative), relative)
        return spool
