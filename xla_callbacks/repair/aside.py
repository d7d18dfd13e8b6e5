"""Calls a function in a forked copy of the process, so that what it does to memory, files and logs is not kept."""

import contextlib
import fcntl
import os
import pickle
import select
import signal
import stat
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")

_WRITING = os.O_WRONLY | os.O_RDWR
_REFUSED_EVENTS = ("socket.connect", "subprocess.Popen", "os.system", "os.remove", "os.rename", "shutil.rmtree")
_is_aside = False


class AsideFailed(Exception):
    """The function raised, crashed or took too long. The message says which."""


def aside(function: Callable[[], Result], seconds: float) -> Result:
    """Its result must be picklable. Like a loader's worker, it must not use the device."""
    read_end, write_end = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python 3.12 warns of any fork beside threads
        child = os.fork()
    if not child:
        try:
            os.close(read_end)
            _answer(function, write_end, seconds)
        finally:
            os._exit(0)
    os.close(write_end)
    try:
        content = _read_until(read_end, time.monotonic() + seconds)
    finally:
        os.close(read_end)
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    if not content:
        raise AsideFailed("it crashed" if content is not None else f"it took more than {seconds:.0f} s")
    failure, result = pickle.loads(content)
    if failure:
        raise AsideFailed(failure)
    return result


def _answer(function: Callable[[], Any], pipe: int, seconds: float) -> None:
    try:
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGALRM):
            signal.signal(number, signal.SIG_DFL)
        signal.alarm(int(seconds) + 1)  # should the parent be gone
        _cut_off(keep=pipe)
        content = pickle.dumps((None, function()))
    except BaseException as error:
        content = pickle.dumps((f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:120]}", None))
    with open(pipe, "wb") as file:
        file.write(content)


def _read_until(pipe: int, deadline: float) -> bytes | None:
    pieces: list[bytes] = []
    poll = select.poll()
    poll.register(pipe, select.POLLIN)
    while poll.poll(max(0.0, deadline - time.monotonic()) * 1000):
        if not (piece := os.read(pipe, 2**20)):
            return b"".join(pieces)
        pieces.append(piece)
    return None


def _cut_off(keep: int) -> None:
    """Files that are open for reading get a position of their own. All else that is open leads nowhere."""
    global _is_aside
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {keep, nowhere}:
        try:
            is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        except OSError:  # that of the listing itself
            continue
        if is_file and not fcntl.fcntl(descriptor, fcntl.F_GETFL) & _WRITING:
            own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
            os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, descriptor)
            os.close(own)
        else:
            os.dup2(nowhere, descriptor)
    sys.stdout = sys.stderr = open(nowhere, "w", closefd=False)  # noqa: SIM115  # a notebook's are no descriptors
    if not _is_aside:
        _is_aside, sys.dont_write_bytecode = True, True
        sys.addaudithook(_refuse_lasting_effects)


def _refuse_lasting_effects(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and not isinstance(arguments[0], int) and arguments[2] & _WRITING:
        if arguments[0] != os.devnull:
            raise PermissionError(f"a trial may not write {arguments[0]}")
    elif event in _REFUSED_EVENTS:
        raise PermissionError(f"a trial may not use {event}")
