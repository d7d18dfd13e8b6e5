"""The screen of `watch`, fitted to a terminal of any size."""

from collections import Counter
from collections.abc import Sequence

from xla_callbacks.base.text import counted, percent
from xla_callbacks.report import lines, live_rows
from xla_callbacks.report.figures import run_seconds
from xla_callbacks.report.live_rows import LiveRow
from xla_callbacks.report.screen import NARROWEST, WIDEST, Screen, Text, line, width_of
from xla_callbacks.report.views.findings import card
from xla_callbacks.report.views.words import joined, report_command
from xla_callbacks.schema.merged import MergedRun

_LABEL = 14
_BAR = 20
_FIRST_ROWS = 3  # status, phase and step, which come before any finding
_LEVELS = "▁▂▃▄▅▆▇█"
_CUT = "..."


def live_screen(
    run: MergedRun,
    location: str,
    screen: Screen,
    *,
    height: int | None = None,
    elapsed: float = 0.0,
    trouble: str | None = None,
) -> list[Text]:
    """With a `height`, no line is wider than the screen. Pictures give way first, then notes, then the last rows.

    `elapsed` is the time since the run was read, and `trouble` why it has not been read since.
    """
    rows, findings = live_rows.rows(run, elapsed), live_rows.open_findings(run)
    title = line((" · ".join([location, *live_rows.context(run)]), "dim"))
    warning = lines.notices([trouble] if trouble else [], screen)
    notices = lines.notices(live_rows.notices(run), screen)
    spacious = [title, *warning, line(), *(text for row in rows for text in _in_full(row, screen)), line(), *notices]
    if height is None:
        found = _findings(run, screen, None)
        return [*spacious, *found, line(), lines.command(report_command(location))]
    compact = [title, *warning, *(text for row in rows for text in _wrapped(row, screen)), *notices]
    least = [*warning[:1], *(_lead(row) + line((_note_with_shares(row), "dim")) for row in rows)]
    layouts = [least] if (screen.width or WIDEST) < NARROWEST else [spacious, compact, least]
    # Room for the first finding with its fix, if any layout leaves that; else for a line of it.
    first = len(lines.card(card(findings[0], run_seconds(run)), screen, brief=True)) if findings else 0
    needs = (1 + first + min(len(findings[1:]), 2), 1 + min(len(findings), 2))
    top = next((each for need in needs for each in layouts if len(each) + need <= height), least)
    top = top[: max(height - 1, _FIRST_ROWS)]
    shown = [*top, *_findings(run, screen, height - len(top))][:height]
    return [cut(text, screen.width or WIDEST) for text in shown]


def cut(text: Text, width: int) -> Text:
    """What a terminal would fold is left out, and the gap is marked."""
    if width_of(text.plain.rstrip()) <= width:
        return text
    pieces, room = [], width - len(_CUT)
    for piece, style in text.pieces:
        kept = ""
        for character in piece:
            if (room := room - width_of(character)) >= 0:
                kept += character
        pieces.append((kept, style))
    return Text((*pieces, (_CUT[:width], "dim")))


def _lead(row: LiveRow) -> Text:
    return line(row.label.ljust(_LABEL), (row.value, joined("bold", row.colour, by=" ")), "  ")


def _note_with_shares(row: LiveRow) -> str:
    return joined(row.note, *(f"{percent(share.fraction)} {share.label}" for share in row.shares))


def _wrapped(row: LiveRow, screen: Screen) -> list[Text]:
    return screen.prose(_lead(row), _note_with_shares(row), "dim", indent=_LABEL)


def _in_full(row: LiveRow, screen: Screen) -> list[Text]:
    lead, margin, room = _lead(row), " " * _LABEL, (screen.width or WIDEST) - _LABEL
    if row.done is not None:
        done = min(max(row.done, 0.0), 1.0)
        width = min(_BAR, max(room - len(row.value) - len("   100%  "), 0))
        filled = int(width * done)
        lead += line(("█" * filled, "blue"), ("─" * (width - filled), "dim"), f" {int(100 * done)}%  ")
    drawn = screen.prose(lead, row.note, "dim", indent=_LABEL)
    if len(row.curve) > 2:
        legend = "  oldest to latest"
        drawn.append(line(margin, (_curve(row.curve[-max(room - len(legend), 1) :]), "blue"), (legend, "dim")))
    labels = max((len(share.label) for share in row.shares), default=0)
    for share in row.shares:
        figures = f"{percent(share.fraction):>4} {share.label:<{labels}} {share.amount:>8}  "
        width = min(_BAR, max(room - len(figures), 0))
        drawn.append(line(margin, figures, ("█" * round(width * min(share.fraction, 1.0)), "blue")))
    return drawn


def _curve(rates: Sequence[float]) -> str:
    """From zero up to the highest, so that noise does not look like a change."""
    top = max(rates)
    return "".join(_LEVELS[round(max(rate, 0.0) / top * (len(_LEVELS) - 1)) if top > 0 else 0] for rate in rates)


def _findings(run: MergedRun, screen: Screen, room: int | None) -> list[Text]:
    """In full while they fit, and then a line each."""
    found = live_rows.open_findings(run)
    if not found:
        return [line("Findings".ljust(_LABEL), ("none open", "bold"))]
    cards = [card(finding, run_seconds(run)) for finding in found]
    counts = Counter(finding.kind for finding in found)
    kinds = joined(*(f"{kind} ({count})" if count > 1 else kind for kind, count in counts.items()))
    shown = [line("Findings".ljust(_LABEL), (f"{len(found):,} open", "bold"), (f"  {kinds}", "dim"))]
    for index, view in enumerate(cards):
        full, waiting = lines.card(view, screen, brief=True), len(cards) - index - 1
        if room is None or len(shown) + len(full) + min(waiting, 2) <= room:
            shown += full
        elif len(shown) + 1 + min(waiting, 1) <= room:
            shown += lines.card_in_short(view, lines.message(view), Screen())
        else:
            return [*shown, line((f"and {counted(waiting + 1, 'more finding')}, in the report", "dim"))][:room]
    return shown
