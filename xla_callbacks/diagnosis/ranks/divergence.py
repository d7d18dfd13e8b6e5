"""Ranks that do not do the same as the others."""

from collections.abc import Callable, Sequence
from statistics import median_high, median_low
from typing import NamedTuple

from xla_callbacks.base.text import counted, named
from xla_callbacks.base.thresholds import Thresholds
from xla_callbacks.diagnosis.advice import ranks as advice
from xla_callbacks.diagnosis.advice.catalogue import Advice
from xla_callbacks.diagnosis.ranks.rank import CountsSoFar, Rank
from xla_callbacks.schema.findings import Finding
from xla_callbacks.schema.names import Kind, Severity, Status
from xla_callbacks.schema.run import Counts

ONE_OFF_GRAPHS = 2  # the main rank's first log and first save may each add one


class ComparedCount(NamedTuple):
    """A count that should be the same on all ranks, with the words for a rank whose count is not."""

    topic: str
    verb: str
    noun: str
    advice: Advice


_STEPS = ComparedCount("steps", "took", "step", advice.SAME_BATCH_COUNT_ON_ALL_RANKS)
_COMPILES = ComparedCount("compiles", "compiled", "graph", advice.SAME_GRAPHS_ON_ALL_RANKS)
_EXECUTIONS = ComparedCount("executions", "ran", "graph", advice.TENSOR_CODE_ON_ALL_RANKS)


def divergences(ranks: Sequence[Rank], thresholds: Thresholds) -> list[Finding]:
    stepped = [rank for rank in ranks if rank.steps]
    return _steps(ranks) + (_graphs(stepped, thresholds) if len(stepped) > 1 else [])


def _steps(ranks: Sequence[Rank]) -> list[Finding]:
    """A rank that was stopped, or is still running, may be behind. Only one that finished shows how many it had."""
    fewest = min((rank.steps for rank in ranks if rank.status is Status.FINISHED), default=None)
    if fewest is None:
        return []
    values = {rank.number: rank.steps for rank in ranks if rank.status is Status.FINISHED or rank.steps > fewest}
    usual = median_high(values.values())
    return _finding(_STEPS, Severity.WARNING, {rank: steps for rank, steps in values.items() if steps != usual}, usual)


def _graphs(ranks: Sequence[Rank], thresholds: Thresholds) -> list[Finding]:
    counts = _over_the_same_steps(ranks)
    compiling, usual = _outliers(counts, lambda each: each.compiles, ONE_OFF_GRAPHS)
    recurs = any(abs(count - usual) >= thresholds.recompile_steps for count in compiling.values())
    findings = _finding(_COMPILES, Severity.WARNING if recurs else Severity.INFO, compiling, usual)

    allowed = max(thresholds.recurring_fraction * min(rank.steps for rank in ranks), thresholds.recompile_steps)
    executing, usual = _outliers(counts, lambda each: each.executions, allowed)
    if recurs:  # each compile is an execution too, and the cause
        executing = {rank: count for rank, count in executing.items() if rank not in compiling}
    return findings + _finding(_EXECUTIONS, Severity.WARNING, executing, usual)


def _over_the_same_steps(ranks: Sequence[Rank]) -> dict[int, Counts | CountsSoFar]:
    """Each rank's counts up to the last step that all have reached, as their files may be a window apart."""
    if len({rank.steps for rank in ranks}) == 1:
        return {rank.number: rank.summary.counts for rank in ranks}
    step = max(set.intersection(*(set(rank.counts_at) for rank in ranks)), default=None)
    return {} if step is None else {rank.number: rank.counts_at[step] for rank in ranks}


def _outliers(
    counts: dict[int, Counts | CountsSoFar], pick: Callable[[Counts | CountsSoFar], int | None], allowed: float
) -> tuple[dict[int, int], int]:
    """The counts that lie more than `allowed` from the median, by rank, and that median."""
    values = {rank: value for rank, each in counts.items() if (value := pick(each)) is not None}
    usual = median_low(values.values()) if values else 0
    return {rank: value for rank, value in values.items() if abs(value - usual) > allowed}, usual


def _finding(what: ComparedCount, severity: Severity, odd: dict[int, int], usual: int) -> list[Finding]:
    if not odd:
        return []
    least, most = min(odd.values()), max(odd.values())
    amount = counted(most, what.noun) if least == most else f"{least:,} to {counted(most, what.noun)}"
    finding = Finding(
        Kind.RANK_DIVERGENCE,
        severity,
        f"{named(odd)} {what.verb} {amount}, where the usual rank {what.verb} {usual:,}",
        remedies=(what.advice(),),
        count=len(odd),
        rank=max(odd, key=lambda rank: abs(odd[rank] - usual)),
        topic=what.topic,
        details={"ranks": sorted(odd), "usual": usual, "values": {str(rank): odd[rank] for rank in sorted(odd)}},
    )
    return [finding]
