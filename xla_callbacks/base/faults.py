"""Our own failures: one warning for each part, and training goes on. An error that is not ours is never kept."""

import contextlib
import functools
import logging
import signal
import traceback
from collections.abc import Callable, Iterator
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

from xla_callbacks.base.secrets import masked
from xla_callbacks.base.text import plain

# Not `warnings`: a run that turns warnings into errors must not be stopped by ours.
log = logging.getLogger("xla_callbacks")


class Faults:
    """Remembers which parts of one run have failed."""

    def __init__(self) -> None:
        self.messages: dict[str, str] = {}

    def __contains__(self, part: str) -> bool:
        return part in self.messages

    def warn(self, part: str, message: str) -> None:
        """Say `message`, unless something has already been said about `part`."""
        if part not in self.messages:
            self.messages[part] = message
            with ignoring_our_errors():
                log.warning("xla-callbacks: %s", plain(masked(message)))

    def failed(self, part: str, error: BaseException) -> None:
        """Warn that `part` is off. Raises `error` again if it is the user's to see."""
        raise_if_not_ours(error)
        first_line = ""
        with ignoring_our_errors():  # its __str__ is somebody else's code
            first_line = masked(str(error).splitlines()[0], 300)
        self.warn(part, f"{part} failed and is now off ({type(error).__name__}: {first_line}). Training goes on.")
        log.debug("the failure of %s", part, exc_info=error)

    @contextlib.contextmanager
    def guard(self, part: str) -> Iterator[None]:
        """Turn an exception of ours into the warning about `part`."""
        try:
            yield
        except Exception as error:
            self.failed(part, error)


@contextlib.contextmanager
def ignoring_our_errors() -> Iterator[None]:
    """`contextlib.suppress(Exception)`, for code that runs in the training thread."""
    try:
        yield
    except Exception as error:
        raise_if_not_ours(error)


def unguarded(function: Callable[..., object], *arguments: object) -> None:
    """Call something whose errors are the user's, such as a wait for their graphs. No guard of ours keeps those."""
    function(*arguments)


def raise_if_not_ours(error: BaseException) -> None:
    """Lets through what came from `unguarded`, or from a signal handler that happened to interrupt our code."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    theirs = {unguarded.__code__, *(_code_of(signal.getsignal(number)) for number in signal.valid_signals())}
    if any(frame.f_code in theirs or _has_interrupted(frame, caller) for caller, frame in pairwise(frames)):
        raise error


def _code_of(handler: Any) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(getattr(handler, "__call__", None), "__code__", None)  # noqa: B004


def _has_interrupted(frame: FrameType, caller: FrameType) -> bool:
    """A handler may have put another in its place by now, but it was given the frame that it interrupted."""
    if str(frame.f_globals.get("__name__")).startswith("xla_callbacks."):
        return False
    values = list(frame.f_locals.values())
    return any(value is caller or (type(value) is tuple and any(item is caller for item in value)) for value in values)
