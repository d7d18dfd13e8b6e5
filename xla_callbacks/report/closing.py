"""The summary that a run prints when it ends. It has to fit on one screen, whatever went wrong."""

from collections.abc import Sequence

from xla_callbacks.base.text import counted, percent
from xla_callbacks.report import lines
from xla_callbacks.report.blocks import Command, Note
from xla_callbacks.report.figures import run_seconds, usual_time, why_absent
from xla_callbacks.report.screen import WIDEST, Screen, Text, line
from xla_callbacks.report.views import account, overview
from xla_callbacks.report.views.findings import card, costliest
from xla_callbacks.report.views.repairs import repair_figure
from xla_callbacks.report.views.words import joined, report_command
from xla_callbacks.schema.merged import MergedRun
from xla_callbacks.schema.names import Basis, FigureName
from xla_callbacks.schema.run import Summary

HEIGHT = 24
MOST_NOTICES = 3
_PARTS_OF_A_STEP = "parts"
_DISPENSABLE = (
    "Step time",
    "Our overhead",
    "Overall rate",
    _PARTS_OF_A_STEP,
    "To finish",
    "MFU",
    "Peak memory",
    "Memory",
)


def closing(summary: Summary, location: str, screen: Screen) -> list[Text]:
    """Where room is short, later findings give way, then notices, then figures. The first problem's fix never does."""
    run = MergedRun.of(summary)
    bottom = _next_steps(run, location, screen)
    cuts = [(notices, 0) for notices in range(MOST_NOTICES, -1, -1)]
    for notices, dropped in cuts + [(0, count) for count in range(1, len(_DISPENSABLE) + 1)]:
        top = [line(), *_head(run, screen, notices), *_figures(run, screen, _DISPENSABLE[:dropped]), line()]
        found = _findings(run, screen, HEIGHT - screen.height([*top, *bottom]) - 1)
        shown = [*top, *found, *([line()] if found else []), *bottom]
        if screen.height(shown) <= HEIGHT:
            break
    return shown


def _head(run: MergedRun, screen: Screen, most_notices: int) -> list[Text]:
    no_trace = why_absent(run, FigureName.TRACES)  # that is said last
    notices = [notice for notice in overview.notices(run) if notice != no_trace]
    if rest := notices[most_notices:]:
        notices[most_notices:] = [f"see the full report for {counted(len(rest), 'note')}."]
    return [
        line(("xla-callbacks", "bold"), *((f" · {piece}", "dim") for piece in overview.context(run))),
        *lines.verdict(overview.verdict(run), screen),
        *lines.notices(notices, screen),
    ]


def _figures(run: MergedRun, screen: Screen, left_out: Sequence[str]) -> list[Text]:
    if not run.steps:
        evaluation = overview.evaluation_rate(run)
        return lines.figures([evaluation], screen) if evaluation else []
    shown = [
        *overview.rates(run),
        overview.step_time(run),
        account.time_to_finish(run),
        overview.mfu(run),
        overview.memory(run),
        overview.overhead(run),
        repair_figure(run),
    ]
    breakdown = overview.step_breakdown(run)
    if isinstance(breakdown, Note):
        parts = breakdown.text
    else:
        largest_first = sorted(breakdown.shares, key=lambda share: -share.fraction)
        parts = joined(*(f"{percent(part.fraction)} {part.label}" for part in largest_first if part.fraction >= 0.005))
    figures = lines.figures([figure for figure in shown if figure and figure.label not in left_out], screen)
    label = "A steady step" if usual_time(run)[0] is Basis.STEADY else "A mean step"
    if _PARTS_OF_A_STEP not in left_out:
        figures += screen.prose(line(label.ljust(lines.LABEL)), parts)
    if run.wall_clock:
        width = (screen.width or WIDEST) - lines.LABEL
        figures.append(line("Wall clock".ljust(lines.LABEL), account.wall_clock_line(run.wall_clock, width)))
    return figures


def _findings(run: MergedRun, screen: Screen, room: int) -> list[Text]:
    """Problems and the largest cost in full while they fit, then a line each, then a count.

    The first problem is always in full, and the largest cost comes next.
    """
    seconds = run_seconds(run)
    largest = costliest(run.findings, seconds)
    worst = next((finding for finding in run.findings if finding.is_problem), None)
    findings = sorted(run.findings, key=lambda finding: (finding is not worst, finding is not largest))
    shown: list[Text] = []
    for index, finding in enumerate(findings):
        view, waiting = card(finding, seconds), len(findings) - index - 1
        spare = room - screen.height(shown) - (1 if waiting else 0)
        full = lines.card(view, screen, brief=True)
        if finding is worst or ((finding.is_problem or finding is largest) and screen.height(full) <= spare):
            shown += full
        elif spare > 0:
            shown.append(lines.card_in_a_line(view, screen.width or WIDEST))
        else:
            return [*shown, line((f"and {counted(waiting + 1, 'more finding')} in the full report", "dim"))]
    return shown


def _next_steps(run: MergedRun, location: str, screen: Screen) -> list[Text]:
    report, trace = report_command(location), overview.trace_pointer(run, location)
    if isinstance(trace, Command):
        return [lines.command(command, len(trace.purpose) + 2) for command in (report, trace)]
    return [lines.command(report), *screen.prose(line(), trace.text, "dim")]
