"""The summary that a run prints when it ends. It fits one screen, unless the costliest fixes need more."""

import math
from collections.abc import Sequence

from xla_callbacks.base.text import counted, percent
from xla_callbacks.report import lines
from xla_callbacks.report.blocks import Breakdown, Command
from xla_callbacks.report.figures import main_phase, only_evaluated, run_seconds, usual_time, why_absent
from xla_callbacks.report.screen import WIDEST, Screen, Text, line
from xla_callbacks.report.views import account, evaluation, overview
from xla_callbacks.report.views.findings import card, cost, costliest, headline, is_costly
from xla_callbacks.report.views.repairs import repair_figure
from xla_callbacks.report.views.words import joined, report_command
from xla_callbacks.schema.merged import MergedRun
from xla_callbacks.schema.names import Basis, FigureName
from xla_callbacks.schema.run import Summary

HEIGHT = 24  # unless the terminal is taller
MOST_NOTICES = 3
_PARTS_OF_A_STEP = "parts"
_USUAL_STEP = {  # by whether the run only evaluated
    (False, Basis.STEADY): "A steady step",
    (False, Basis.GLOBAL): "A mean step",
    (True, Basis.STEADY): "A warm batch",
    (True, Basis.GLOBAL): "A mean batch",
}
_DISPENSABLE = (
    "Step time",
    "Profiler's time",
    "Overall rate",
    _PARTS_OF_A_STEP,
    "Time left",
    "MFU",
    "Peak memory",
    "Memory",
    "Host memory",
    "Slowest batch",
)


def closing(summary: Summary, location: str, screen: Screen) -> list[Text]:
    """Where room is short, later findings give way, then notices, then figures. A log has room for all."""
    run = MergedRun.of(summary)
    bottom = _next_steps(run, location, screen)
    room = max(HEIGHT, screen.rows - 1) if screen.width else math.inf  # the prompt takes a row
    cuts = [(notices, 0) for notices in range(MOST_NOTICES, -1, -1)]
    for notices, dropped in cuts + [(0, count) for count in range(1, len(_DISPENSABLE) + 1)]:
        top = [line(), *_head(run, screen, notices), *_figures(run, screen, _DISPENSABLE[:dropped]), line()]
        found = _findings(run, screen, room - screen.height([*top, *bottom]) - 1)
        shown = [*top, *found, *([line()] if found else []), *bottom]
        if screen.height(shown) <= room:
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
    if not (run.steps or run.evaluation):
        return []
    pace = (
        evaluation.figures(run)
        if only_evaluated(run)
        else [*overview.rates(run), overview.step_time(run), account.time_to_finish(run), overview.mfu(run)]
    )
    shown = [*pace, overview.memory(run), overview.overhead(run), repair_figure(run)]
    breakdown = overview.step_breakdown(run)
    if not isinstance(breakdown, Breakdown):
        parts = breakdown.text if breakdown else ""
    else:
        largest_first = sorted(breakdown.shares, key=lambda share: -share.fraction)
        parts = joined(*(f"{percent(part.fraction)} {part.label}" for part in largest_first if part.fraction >= 0.005))
    figures = lines.figures([figure for figure in shown if figure and figure.label not in left_out], screen)
    label = _USUAL_STEP[only_evaluated(run), usual_time(run)[0]]
    if parts and _PARTS_OF_A_STEP not in left_out:
        figures += screen.prose(line(label.ljust(lines.LABEL)), parts)
    if run.wall_clock:
        width = (screen.width or WIDEST) - lines.LABEL
        parts = account.wall_clock_line(run.wall_clock, width, "evaluation" if only_evaluated(run) else "training")
        figures.append(line("Wall clock".ljust(lines.LABEL), parts))
    return figures


def _findings(run: MergedRun, screen: Screen, room: float) -> list[Text]:
    """The worst problem and all that was costly, with their fixes. The rest shrink to fit, but no sentence is cut."""
    seconds = run_seconds(run)
    largest = costliest(run.findings, seconds)
    worst = next((finding for finding in run.findings if finding.is_problem), None)
    findings = sorted(
        run.findings, key=lambda each: (each is not worst, each is not largest, not is_costly(each, seconds))
    )
    shown: list[Text] = []
    for index, finding in enumerate(findings):
        view, waiting = card(finding, seconds, about=main_phase(run)), len(findings) - index - 1
        full = lines.card(view, screen, brief=True)
        if finding is worst or is_costly(finding, seconds):
            shown += full
            continue
        title = joined(headline(finding), cost(finding, seconds))
        shorter = [lines.card_in_short(view, text, screen) for text in (lines.message(view), title)]
        spare = room - screen.height(shown) - (1 if waiting else 0)
        forms = [full, *shorter] if finding.is_problem else shorter
        if not (form := next((form for form in forms if screen.height(form) <= spare), None)):
            return [*shown, line((f"and {counted(waiting + 1, 'more finding')} in the full report", "dim"))]
        shown += form
    return shown


def _next_steps(run: MergedRun, location: str, screen: Screen) -> list[Text]:
    report, trace = report_command(location), overview.trace_pointer(run, location)
    if isinstance(trace, Command):
        return [lines.command(command, len(trace.purpose) + 2) for command in (report, trace)]
    return [lines.command(report), *screen.prose(line(), trace.text, "dim")]
