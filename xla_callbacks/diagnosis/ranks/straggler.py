"""The rank that the others wait for.

In lockstep every rank has the same step time, so the culprit is the one that spends more of it on work of its own.
The others' waiting shows as `device_wait`, or as `tracing` if the collective blocks the host, as gloo's do. The
CPU time of the training thread tells the latter from Python that really runs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median_high, median_low

from xla_callbacks.base.text import duration, named, percent
from xla_callbacks.base.thresholds import Thresholds
from xla_callbacks.diagnosis.advice import ranks as advice
from xla_callbacks.diagnosis.advice.catalogue import Advice
from xla_callbacks.diagnosis.ranks.pace import RankPace
from xla_callbacks.schema.findings import Finding
from xla_callbacks.schema.names import Kind, Part, Severity

LEAST_STEPS = 5


@dataclass(frozen=True)
class OwnWork:
    """A sort of work on which one rank can spend more of a step than the others."""

    part: Part | None  # None for the device's own work, which is no part of the host's step
    doing: str
    advice: Advice
    seconds: Callable[[RankPace], float | None]
    # For work that may be waiting in disguise: how long a rank is known to wait for the others.
    waiting: Callable[[RankPace], float] | None = None


def _in_part(part: Part, cure: Advice) -> OwnWork:
    return OwnWork(part, part.label, cure, lambda pace: pace.parts.get(part))


def _in_python(seconds: Callable[[RankPace], float | None]) -> OwnWork:
    """`seconds` of the time that builds the graph count as work, and the rest of it as waiting."""

    def waiting(pace: RankPace) -> float:
        return pace.parts.get(Part.DEVICE_WAIT, 0.0) + (pace.parts.get(Part.TRACING, 0.0) - (seconds(pace) or 0.0))

    return OwnWork(Part.TRACING, "running Python", advice.CHECK_RANK_PYTHON, seconds, waiting)


def _on_the_cpu(pace: RankPace) -> float | None:
    return None if pace.cpu_seconds is None else min(pace.cpu_seconds, pace.parts.get(Part.TRACING, 0.0))


# The first group that names a rank decides. Only the first three sorts can never be waiting in disguise.
_SUREST_FIRST = (
    (
        _in_part(Part.INPUT, advice.CHECK_RANK_DATA),
        _in_part(Part.TRANSFER, advice.CHECK_RANK_COPIES),
        _in_part(Part.COMPILE, advice.SAME_SHAPES_ON_ALL_RANKS),
    ),
    (OwnWork(None, "computing on its device", advice.SAME_WORK_ON_ALL_RANKS, lambda pace: pace.compute_seconds),),
    (_in_python(lambda pace: pace.parts.get(Part.TRACING)),),
    (_in_python(_on_the_cpu),),
)


def stragglers(paces: Sequence[RankPace], thresholds: Thresholds) -> list[Finding]:
    judged = [pace for pace in paces if pace.steps >= LEAST_STEPS and pace.seconds]
    for group in _SUREST_FIRST:
        if findings := [finding for work in group if (finding := _straggler(work, judged, thresholds))]:
            return findings
    return []


def _straggler(work: OwnWork, paces: Sequence[RankPace], thresholds: Thresholds) -> Finding | None:
    spends = {pace.rank.number: seconds for pace in paces if (seconds := work.seconds(pace)) is not None}
    if len(spends) < 2:
        return None
    usual = median_low(spends.values())
    usual_wait = median_high(map(work.waiting, paces)) if work.waiting else 0.0
    culprits = []
    for pace in paces:
        excess = spends.get(pace.rank.number, usual) - usual
        delay = min(excess, _most_delay(work, pace, usual_wait))
        least = max(thresholds.bound_fraction * (pace.seconds or 0.0), thresholds.tiny_step_seconds)
        # One hiccup, such as a worker's restart, does not make a straggler.
        hiccup = pace.rank.worst_window.get(work.part, 0.0) if work.part else 0.0
        if delay > least and excess - hiccup / pace.steps >= least / 2:
            culprits.append((delay, pace))
    if not culprits:
        return None
    delay, worst = max(culprits, key=lambda culprit: culprit[0])
    return _finding(work, worst, delay, usual, [pace.rank.number for _, pace in culprits], thresholds)


def _most_delay(work: OwnWork, pace: RankPace, usual_wait: float) -> float:
    """The most by which a rank's extra time in `work` can have held up a step."""
    seconds = pace.seconds or 0.0
    if work.part is None:
        return seconds
    idle = seconds - (pace.busy_seconds or 0.0)  # host work that hides behind the device's costs nothing
    return min(idle, usual_wait - work.waiting(pace)) if work.waiting else idle


def _finding(
    work: OwnWork, pace: RankPace, delay: float, usual: float, ranks: list[int], thresholds: Thresholds
) -> Finding:
    rank, host, spends = pace.rank.number, pace.rank.summary.host, work.seconds(pace)
    topic, share = str(work.part or "device"), delay / (pace.seconds or delay)
    message = (
        f"rank {rank}{f' on {host}' if host else ''} holds up the job: it spends {duration(spends)} of each step "
        f"{work.doing}, where the usual rank spends {duration(usual)} ({percent(share)} of the step is lost)"
    )
    if others := [other for other in ranks if other != rank]:
        message += f"; likewise {named(others)}"
    return Finding(
        Kind.STRAGGLER,
        Severity.CRITICAL if share >= thresholds.critical_fraction else Severity.WARNING,
        message,
        remedies=(work.advice(),),
        count=pace.steps,
        seconds_lost=delay * pace.steps,
        cost_method="its time in this part beyond the ranks' median, as far as that can have delayed a step",
        rank=rank,
        topic=topic,
        details={
            "ranks": ranks,
            "part": topic,
            "host": host,
            "seconds_per_step": spends,
            "usual_seconds_per_step": usual,
        },
    )
