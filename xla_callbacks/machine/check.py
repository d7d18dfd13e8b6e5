"""The outcome of one check of a machine."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Check:
    """One line of what `doctor` prints."""

    status: Literal["ok", "advice", "broken"]
    topic: str
    message: str
    fix: str | None = None
