"""Axes whose ticks are round numbers."""

import math
from collections.abc import Callable

from xla_callbacks.base.text import duration, number
from xla_callbacks.report.blocks import Tick

TICKS = 4


def round_step(top: float) -> float:
    """1, 2 or 5 times a power of ten, so that about TICKS of them reach `top`."""
    power = 10.0 ** math.floor(math.log10(top / TICKS))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power * (TICKS + 1) >= top * (1 - 1e-9))


def ceiling(top: float) -> float:
    step = round_step(top)
    return math.ceil(top / step - 1e-9) * step


def ticks(top: float, label: Callable[[float], str] = number, unit: float = 1) -> list[Tick]:
    if top <= 0:
        return []
    step = round_step(top / unit) * unit
    return [Tick(index * step / top, label(index * step)) for index in range(int(top / step + 1e-9) + 1)]


def time_ticks(seconds: float) -> list[Tick]:
    """Round in the unit that they are written in: 20 min, not 1,000 s."""
    name, unit = ("h", 3600) if seconds >= 4 * 3600 else ("min", 60) if seconds >= 4 * 60 else ("", 1)
    return ticks(seconds, lambda at: "0" if not at else f"{number(at / unit)} {name}" if name else duration(at), unit)
