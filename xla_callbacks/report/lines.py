"""Blocks as lines for a terminal."""

import os
from collections.abc import Sequence

from xla_callbacks.base.text import counted, percent, plain
from xla_callbacks.report import blocks
from xla_callbacks.report.screen import Screen, Text, line, width_of
from xla_callbacks.report.views.words import joined
from xla_callbacks.schema.names import Severity

TONES = {Severity.CRITICAL: "bold red", Severity.WARNING: "bold yellow", Severity.INFO: "cyan", "good": "bold green"}
GUTTER = 10  # where a finding's text starts, after its severity
LABEL = 16  # where a figure starts, after its label
BAR = 24
MOST_PLACES = 3
MOST_THREADS = 2
MOST_FRAMES = 8
MOST_ROWS = 16
_INDENT = "  "
_LEVELS = "▁▂▃▄▅▆▇█"


def report(view: blocks.Report, screen: Screen) -> list[Text]:
    lines = head(view, screen) + ([line(), *figures(view.figures, screen)] if view.figures else [])
    for finding in view.cards:
        lines += [line(), *card(finding, screen)]
    for part in view.sections:
        lines += section(part, screen)
    return lines


def head(view: blocks.Report, screen: Screen) -> list[Text]:
    lines = [*verdict(view.verdict, screen), line((" · ".join([view.location, *view.context]), "dim"))]
    return lines + notices(view.notices, screen)


def verdict(view: blocks.Verdict, screen: Screen) -> list[Text]:
    return screen.prose(line((f"{view.headline}. ", TONES[view.tone])), view.detail, indent=0)


def notices(texts: Sequence[str], screen: Screen) -> list[Text]:
    return [row for text in texts for row in screen.prose(line(("note: ", "yellow")), text)]


def figures(views: Sequence[blocks.Figure], screen: Screen) -> list[Text]:
    values = [joined(view.value, view.unit, by=" ") for view in views]
    width = max(map(len, values), default=0) + 2
    leads = [
        line(view.label.ljust(LABEL), (value.ljust(width), "bold")) for view, value in zip(views, values, strict=True)
    ]
    return [row for lead, view in zip(leads, views, strict=True) for row in screen.prose(lead, view.note, "dim")]


def card(view: blocks.Card, screen: Screen, *, brief: bool = False) -> list[Text]:
    """A finding. A brief one has no stacks."""
    margin = " " * GUTTER
    lines = card_in_short(view, message(view), screen)
    for place in view.places[:MOST_PLACES]:
        lines.append(
            line(margin, (_near(place.where), "cyan"), place.source and f"    {place.source}", _aside(place.note))
        )
    stacks = [] if brief else _stacks(view.stacks)
    lines += [line(margin) + row for row in _more(view.places, MOST_PLACES, "place") + stacks]
    for label, text, style in (("cost: ", view.cost, "dim"), ("fix: ", view.fix, "green")):
        lines += screen.prose(line(margin, (label, style)), text) if text else []
    return lines


def message(view: blocks.Card) -> str:
    return joined(view.message, view.scope and f"({view.scope})", by=" ")


def card_in_short(view: blocks.Card, text: str, screen: Screen) -> list[Text]:
    """A finding's severity and kind, and then only `text`."""
    return screen.prose(_card_lead(view), text, indent=GUTTER)


def section(view: blocks.Section, screen: Screen) -> list[Text]:
    drawn = [] if view.reference else [lines for part in view.blocks if (lines := block(part, screen))]
    if not drawn:
        return []
    body = [line(_INDENT) + row for lines in drawn for row in [line(), *lines]]
    return [line(), line((view.title, "bold underline")), *body[1:]]


def block(view: blocks.ReportBlock, screen: Screen) -> list[Text]:
    inner = Screen(screen.width and screen.width - len(_INDENT))
    match view:
        case blocks.Card():
            return card(view, inner)
        case blocks.Note():
            return inner.prose(line(), view.text)
        case blocks.Command():
            return [command(view)]
        case blocks.Breakdown():
            return _titled(view.title, _bars(view.shares))
        case blocks.Table():
            return _titled(view.title, _table(view, inner))
        case blocks.Facts():
            return _titled(view.title, _facts(view.items, inner))
        case blocks.RateChart() if len({window.level for window in view.windows}) > 2:  # fewer rates make no curve
            return _titled(view.title, [_sparkline(view.windows, min(inner.width or 72, 72))])
    return []  # the other pictures need a page


def command(view: blocks.Command, label_width: int = 0) -> Text:
    return line(f"{view.purpose}: ".ljust(label_width), (view.line, "bold"))


def _card_lead(view: blocks.Card) -> Text:
    return line((view.severity.ljust(GUTTER), TONES[view.severity]), (f"{view.kind}: ", "bold"))


def _stacks(stacks: Sequence[blocks.ThreadStack]) -> list[Text]:
    lines = []
    for stack in stacks[:MOST_THREADS]:
        cut = f", innermost {MOST_FRAMES} frames" if len(stack.frames) > MOST_FRAMES else ""
        lines += [
            line(f"{stack.title}{cut}:"),
            *(line(_INDENT, (_near(frame), "dim")) for frame in stack.frames[-MOST_FRAMES:]),
        ]
    return lines + _more(stacks, MOST_THREADS, "thread")


def _near(place: str) -> str:
    """`place` begins with a path. One under the current directory is shown from there."""
    try:
        return place.removeprefix(os.getcwd() + os.sep)
    except OSError:  # the directory is gone
        return place


def _more(items: Sequence[object], shown: int, noun: str) -> list[Text]:
    rest = len(items) - shown
    return [line((f"and {counted(rest, f'more {noun}')}, in report.html", "dim"))] if rest > 0 else []


def _aside(note: str) -> tuple[str, str]:
    return (note and f"  ({note})"), "dim"


def _titled(title: str, lines: list[Text]) -> list[Text]:
    return [line((title, "bold")), *lines] if title else lines


def _bars(shares: Sequence[blocks.Share]) -> list[Text]:
    rows = _aligned([(share.label, share.amount, percent(share.fraction)) for share in shares], text_columns=(0,))
    return [line(row, "  ", ("█" * round(BAR * s.fraction), "blue")) for row, s in zip(rows, shares, strict=True)]


def _table(view: blocks.Table, screen: Screen) -> list[Text]:
    header, *rows = _aligned([view.columns, *view.rows[:MOST_ROWS]], view.text_columns)
    lines = [line((header, "dim")), *(line((row, "yellow" * (i in view.marked))) for i, row in enumerate(rows))]
    rest = len(view.rows) - len(rows)
    note = joined(rest and f"And {counted(rest, 'more row')}, shown by --html.", view.note, by=" ")
    return lines + (screen.prose(line(), note, "dim") if note else [])


def _facts(items: Sequence[tuple[str, str]], screen: Screen) -> list[Text]:
    width = max((len(name) for name, _ in items), default=0) + 2
    return [row for name, value in items for row in screen.prose(line((name.ljust(width), "dim")), value)]


def _aligned(rows: Sequence[Sequence[str]], text_columns: Sequence[int]) -> list[str]:
    """Cells padded to their column's width. None is cut, since a name that is cut cannot be searched for."""
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(width_of, column)) for column in zip(*cells, strict=True)]

    def padded(index: int, cell: str) -> str:
        gap = " " * (widths[index] - width_of(cell))
        return cell + gap if index in text_columns else gap + cell

    return ["  ".join(padded(index, cell) for index, cell in enumerate(row)) for row in cells]


def _sparkline(windows: Sequence[blocks.ChartSpan], width: int) -> Text:
    """Time runs along the line, as on the page, so a pause is a gap."""

    def level(at: float) -> str:
        here = next((window for window in reversed(windows) if window.start <= at), None)
        if here is None or at > here.start + here.width:
            return " "
        return _LEVELS[min(int(here.level / top * len(_LEVELS)), len(_LEVELS) - 1)]

    top = max(window.level for window in windows) or 1
    return line(("".join(level((column + 0.5) / width) for column in range(width)), "blue"))
