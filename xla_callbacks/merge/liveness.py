"""Tells a live job from a dead one by the age of its ranks' last updates.

A heartbeat comes from a thread, so it goes on through a compile or a stall. Its time is on its host's clock, which may
be wrong, so it also says how far that clock is from the storage's.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from xla_callbacks.measure.windows import ratio
from xla_callbacks.schema.findings import StallDetails
from xla_callbacks.schema.live import Life, Liveness, LivePhase, RankHeartbeat
from xla_callbacks.schema.merged import details_of
from xla_callbacks.schema.names import Kind
from xla_callbacks.schema.run import Summary

LEAST_LIMIT_SECONDS = 45.0  # storage retries, and a native call may keep our threads from running
LEAST_LIMIT_WITHOUT_HEARTBEAT = 300.0
_MISSED_UPDATES = 3
_AHEAD_SECONDS = 30.0  # a time that lies further in the future is from a wrong clock
_LASTING_SECONDS = 15.0  # ranks change phase together, but do not write it down together


@dataclass(frozen=True)
class SignOfLife:
    """The latest that one running rank has written."""

    rank: int
    heartbeat: RankHeartbeat | None
    updated_at: float | None  # on its host's clock
    age_seconds: float | None  # None if it cannot be told
    limit_seconds: float


def sign_of_life(rank: int, summary: Summary, heartbeat: RankHeartbeat | Exception | None, now: float) -> SignOfLife:
    """`heartbeat` is None if the rank has written none, and the error if it cannot be read."""
    beat = heartbeat if isinstance(heartbeat, RankHeartbeat) else None
    times = [at for at in (summary.updated_at, beat.updated_at if beat else None) if at is not None]
    updated_at = max(times, default=None)
    # The reader's clock may be the storage's, or else the host's own.
    offsets = (0.0, beat.clock_offset_seconds or 0.0) if beat else (0.0,)
    ages = [] if updated_at is None else [now - updated_at - offset for offset in offsets]
    age = min((max(each, 0.0) for each in ages if each > -_AHEAD_SECONDS), default=None)
    if isinstance(heartbeat, Exception):  # it may hold a later time
        is_fresh = age is not None and age <= LEAST_LIMIT_SECONDS
        return SignOfLife(rank, None, updated_at, age if is_fresh else None, LEAST_LIMIT_SECONDS)
    if beat is None:
        return SignOfLife(rank, None, updated_at, age, max(LEAST_LIMIT_WITHOUT_HEARTBEAT, _longest_silence(summary)))
    return SignOfLife(rank, beat, updated_at, age, max(LEAST_LIMIT_SECONDS, _MISSED_UPDATES * beat.every_seconds))


def liveness(signs: Sequence[SignOfLife], now: float) -> Liveness:
    """`signs` are those of the ranks whose status is `running`, lowest first. There is at least one."""
    ages = {sign.rank: sign.age_seconds for sign in signs if sign.age_seconds is not None}
    # One limit for all, counted from the latest update: else a job that is killed whole would seem to die rank by rank.
    limit = max(sign.limit_seconds for sign in [each for each in signs if each.heartbeat] or signs)
    youngest = min(ages.values(), default=None)
    if youngest is not None and youngest <= limit:
        limits = {sign.rank: youngest + max(limit, sign.limit_seconds) for sign in signs}
        state, silent = Life.ALIVE, [rank for rank, age in ages.items() if age > limits[rank]]
    elif len(ages) == len(signs):
        state, silent = Life.DEAD, list(ages)
    else:
        state, silent, youngest = Life.UNKNOWN, [], None
    heard = signs if state is Life.DEAD else [sign for sign in signs if sign.rank not in silent]
    found = Liveness(state=state, checked_at=now, age_seconds=youngest, limit_seconds=limit, silent_ranks=silent)
    found.rank = heard[0].rank
    _add_progress(found, heard)
    return found


def _add_progress(found: Liveness, signs: Sequence[SignOfLife]) -> None:
    """That of the lowest rank, unless another has stalled."""
    known = [(sign, progress) for sign in signs if sign.heartbeat and (progress := sign.heartbeat.progress)]
    if not known:
        return
    lead, found.progress = next((each for each in known if each[1].phase is LivePhase.STALLED), known[0])
    found.rank, found.progress_age_seconds = lead.rank, lead.age_seconds
    others = defaultdict(list)
    for sign, progress in known:
        has_lasted = progress.phase_seconds + (sign.age_seconds or 0.0) >= _LASTING_SECONDS
        if (
            progress.phase is not found.progress.phase
            and has_lasted
            and found.progress.phase_seconds >= _LASTING_SECONDS
        ):
            others[progress.phase].append(sign.rank)
    found.other_phases = dict(others)


def _longest_silence(summary: Summary) -> float:
    """A release without heartbeats wrote only at the end of a window, and now and then during a stall."""
    steps = summary.settings.get("throughput_window_steps")
    window = (ratio(summary.seconds, summary.steps) or 0.0) * (steps if isinstance(steps, int) else 1)
    stalls = (details_of(finding, StallDetails) for finding in summary.findings if finding.kind is Kind.STALL)
    pauses = (_MISSED_UPDATES * event.seconds for event in summary.events)
    return max([_MISSED_UPDATES * window, *pauses, *(stall.seconds or 0.0 for stall in stalls if stall.ongoing)])
