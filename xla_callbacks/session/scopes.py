"""Names that users give to parts of their step."""

import contextlib
import sys

from xla_callbacks.runtime.connect import mark
from xla_callbacks.runtime.protocol import Marker


class scope(contextlib.ContextDecorator):
    """Names a stretch of host time in the trace, as `with scope("name"):` or `@scope("name")`.

    Unlike `xp.Trace`, it may stay open across a barrier. It does nothing while nobody is tracing.
    """

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f'scope takes a name, as in @scope("forward"), not {type(name).__name__}')
        self._name = name
        self._open: list[Marker | None] = []

    def _recreate_cm(self) -> "scope":
        return scope(self._name)  # each call of a decorated function has its own, for threads

    def __enter__(self) -> None:
        # A '#' would begin the event's metadata.
        self._open.append(None if _dynamo_is_tracing() else mark(self._name.replace("#", "_"), scope=1))

    def __exit__(self, *error: object) -> None:
        marker = self._open.pop()
        if marker is not None:
            marker.__exit__(None, None, None)


def _dynamo_is_tracing() -> bool:
    """A call into the profiler would break the compiled graph."""
    return "torch" in sys.modules and sys.modules["torch"].compiler.is_compiling()
