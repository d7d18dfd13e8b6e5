"""From an op to the line of Python that made it."""

import re

from xla_callbacks.base.text import plain
from xla_callbacks.schema.findings import Frame, Site
from xla_callbacks.traces.figures import clipped
from xla_callbacks.traces.table import Label

LONGEST_PATH = 200

_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]|[/\\]lib[/\\]python3[.\d]*[/\\]|^<")
_PLACE = re.compile(r"(.+?):(\d{1,9})(?::-?\d+)?")


def recorded_stack(label: Label) -> list[Frame]:
    """The frames that a TPU's events carry as lines of 'file:line:column', innermost first."""
    lines = (label.stats.get("source_stack") or label.stats.get("source", ""))[:50_000].splitlines()
    return [Frame(match[1], int(match[2]), "") for line in lines if (match := _PLACE.fullmatch(line[-1000:]))]


def users_line(stack: list[Frame]) -> Site | None:
    """The innermost frame outside installed libraries, or the innermost of all if there is none."""
    if not stack:
        return None
    frame = next((frame for frame in stack if not _INSTALLED.search(frame.file)), stack[0])
    return Site(plain(frame.file[-LONGEST_PATH:]), frame.line, clipped(frame.function))
