"""The ranks of a job side by side, and the parts of a job that was restarted.

In lockstep every rank has the same step time, so ranks are told apart by what they spend it on: the one that waits
least for its device is the one that the others wait for.
"""

from collections.abc import Sequence

from xla_callbacks.base.text import ABSENT, duration, named, number
from xla_callbacks.diagnosis.ranks.rank import known_parts
from xla_callbacks.report.blocks import RankChart, RankColumn, Section, Share, Table
from xla_callbacks.report.figures import is_lazy, median_known, problems, sum_known
from xla_callbacks.report.views import axes
from xla_callbacks.report.views.words import joined, moment, step_range, whole
from xla_callbacks.schema.merged import MergedRun, RankDetails, RankRow, details_of
from xla_callbacks.schema.names import STEP_PARTS, Kind, Part, Status

MOST_ROWS = 12
MOST_COLUMNS = 128
_HEADINGS = dict(zip(STEP_PARTS, ("Input", "Copy", "Python", "Compile", "Wait"), strict=True))


def ranks_section(run: MergedRun) -> Section | None:
    rows, missing = run.rank_table, run.missing_ranks
    if not rows or len(rows) + len(missing) < 2:
        return None
    blamed = _blamed(run)
    chart = _chart(run, blamed)
    return Section("Ranks", [*([chart] if chart else []), _table(run, blamed)])


def attempts_section(run: MergedRun) -> Section | None:
    attempts = run.attempts
    if len(attempts) < 2:
        return None
    columns = ["Attempt", "Started", "Status", "Covers", "Time", "Ranks", "Steady samples/s"]
    rows = [
        [
            whole(attempt.attempt),
            moment(attempt.started_at),
            # An attempt that another has followed is not running any more: it was killed before it could say so.
            "killed" if attempt.status is Status.RUNNING and attempt is not attempts[-1] else attempt.status or ABSENT,
            step_range(attempt.first_step, attempt.last_step) or "no steps",
            duration(attempt.seconds),
            whole(attempt.world_size),
            number(attempt.steady_samples_per_second),
        ]
        for attempt in attempts[-MOST_ROWS:]
    ]
    if not any(attempt.steps for attempt in attempts):  # the other columns are about training
        columns, rows = columns[:3], [row[:3] for row in rows]
    note = joined(
        len(attempts) > MOST_ROWS and "--json has the earlier ones.", "This report is about the last attempt.", by=" "
    )
    return Section("Attempts in this folder", [Table("", columns, rows, range(4), note)])


def _blamed(run: MergedRun) -> set[int]:
    blamed: set[int] = set()
    for finding in problems(run):
        details = details_of(finding, RankDetails)
        blamed.update(details.never_arrived)
        if finding.kind in (Kind.STRAGGLER, Kind.RANK_DIVERGENCE):
            blamed.update(details.ranks)
    return blamed


def _suspicion(row: RankRow, blamed: set[int]) -> tuple[bool, float]:
    return row.rank in blamed, sum(
        seconds for part, seconds in known_parts(row).items() if part is not Part.DEVICE_WAIT
    )


def _table(run: MergedRun, blamed: set[int]) -> Table:
    rows, missing = run.rank_table, run.missing_ranks
    many = len(rows) > MOST_ROWS
    shown = sorted(rows, key=lambda row: _suspicion(row, blamed), reverse=True)[:MOST_ROWS] if many else rows
    times = {row.rank: _times(row) for row in rows}
    known = [name for name in times[rows[0].rank] if any(each[name] is not None for each in times.values())]
    if not is_lazy(run):  # it need not copy, compile or have a device to wait for
        known = [name for name in known if any(each[name] for each in times.values())]
    counts: dict[str, dict[int, int | None]] = {
        "Steps": {row.rank: row.steps for row in rows},
        "Compiles": {row.rank: row.compiles for row in rows},
    }
    counted = {name: each for name, each in counts.items() if sum_known(each.values()) is not None}
    cells = [
        [
            str(row.rank),
            joined(row.host or ABSENT, _ending(row), by=" "),
            *(whole(each[row.rank]) for each in counted.values()),
            *(duration(times[row.rank][name]) for name in known),
        ]
        for row in shown
    ]
    if many:
        medians = [whole(median_known(each.values())) for each in counted.values()]
        usual = [duration(median_known(each[name] for each in times.values())) for name in known]
        cells.append(["median", f"of {len(rows):,} ranks", *medians, *usual])
    note = joined(
        "Times are per step.",
        "Wait" in known and "Wait is the wait for the device, which includes waiting for slower ranks.",
        many and f"Shown are the {MOST_ROWS} ranks that wait least, after any that a finding names; --json has all.",
        missing and f"Missing: {named(missing)}.",
        by=" ",
    )
    marked = [index for index, row in enumerate(shown) if row.rank in blamed]
    return Table("", ["Rank", "Host", *counted, *known], cells, (0, 1), note, marked)


def _ending(row: RankRow) -> str:
    if row.silent:
        return "(went silent)"
    return "" if row.status in (None, Status.FINISHED) else f"({row.status})"


def _times(row: RankRow) -> dict[str, float | None]:
    parts = known_parts(row)
    by_part = {heading: parts.get(part) for part, heading in _HEADINGS.items()}
    return {"Step": row.step_seconds, **by_part, "Collectives": row.collective_seconds}


def _chart(run: MergedRun, blamed: set[int]) -> RankChart | None:
    """Where ranks must share a column, it shows the most suspect of them: a mean would hide a straggler."""
    rows, missing = run.rank_table, run.missing_ranks
    tallest = max(sum_known(known_parts(row).values()) or 0 for row in rows)
    if tallest <= 0:
        return None
    top, by_rank = axes.ceiling(tallest), {row.rank: row for row in rows}
    ranks = sorted({*by_rank, *missing})
    each = -(-len(ranks) // MOST_COLUMNS)
    columns = [_column(run, ranks[at : at + each], by_rank, blamed, top) for at in range(0, len(ranks), each)]
    title = joined("One step on each rank", each > 1 and f"a column is the busiest of {each} ranks", by="; ")
    legend = [(str(part), run.label_of(part)) for part in STEP_PARTS if any(known_parts(row).get(part) for row in rows)]
    return RankChart(
        title, columns, axes.ticks(top, duration), legend + [("missing", "a rank is missing")] * bool(missing)
    )


def _column(
    run: MergedRun, ranks: Sequence[int], by_rank: dict[int, RankRow], blamed: set[int], top: float
) -> RankColumn:
    found, missing = [by_rank[rank] for rank in ranks if rank in by_rank], [r for r in ranks if r not in by_rank]
    absent = missing and f"missing: {named(missing)}"
    if not found:
        return RankColumn(str(ranks[0]), joined(absent), [], marked=not blamed.isdisjoint(ranks), incomplete=True)
    row = max(found, key=lambda row: _suspicion(row, blamed))
    parts = {part: seconds for part, seconds in known_parts(row).items() if seconds}
    shares = [Share(part, run.label_of(part), seconds / top, duration(seconds)) for part, seconds in parts.items()]
    tip = joined(f"rank {row.rank}", *(f"{share.label} {share.amount}" for share in shares), absent)
    return RankColumn(str(ranks[0]), tip, shares, row.rank in blamed, incomplete=bool(missing))
