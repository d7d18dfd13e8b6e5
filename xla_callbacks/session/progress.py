"""Where a run stands, for its heartbeat. The watchdog's thread keeps it current, so training does no work for it."""

from collections import deque
from itertools import pairwise

from xla_callbacks.measure.rates import step_time
from xla_callbacks.schema.live import EpochProgress, EvaluationProgress, LivePhase, RankProgress
from xla_callbacks.schema.names import Activity, Phase, Unit
from xla_callbacks.schema.records import NOTHING, Totals
from xla_callbacks.session.session import Session

_CURVE_POINTS = 40
_RECENT_SECONDS = 10.0
_PHASES = {
    Activity.START_UP: LivePhase.STARTING,
    Activity.INPUT: LivePhase.TRAINING,
    Activity.STEP: LivePhase.TRAINING,
    Activity.COMPILE: LivePhase.COMPILING,
    Activity.EVALUATION: LivePhase.EVALUATING,
    Activity.SAVING: LivePhase.SAVING,
    Activity.TRACE: LivePhase.PROFILING,
    Activity.OTHER: LivePhase.PAUSED,
}


class ProgressTracker:
    """One thread calls `note`, and any may ask. What they share is replaced, never changed."""

    def __init__(self, session: Session) -> None:
        self._session = session
        now = session.clock()
        self._phase, self._since = LivePhase.STARTING, now
        self._latest: tuple[LivePhase, float, Activity | None, float] = (self._phase, now, None, now)
        self._evaluated: deque[Totals] = deque([NOTHING], maxlen=_CURVE_POINTS + 1)  # running sums, as they were seen

    def note(self, activity: Activity, quiet_seconds: float, *, hangs: bool, unseen_seconds: float) -> None:
        """`unseen_seconds` is the longest that a new phase can have lasted without being noticed."""
        now, ledger = self._session.clock(), self._session.state.ledger
        phase = LivePhase.STALLED if hangs else _PHASES[activity]
        if phase is LivePhase.PAUSED and self._phase is LivePhase.STARTING and not ledger.training.totals.steps:
            phase = LivePhase.STARTING  # no loop has been entered yet
        if phase is not self._phase:
            self._phase, self._since = phase, now - (quiet_seconds if hangs else min(quiet_seconds, unseen_seconds))
        self._latest = phase, self._since, activity if hangs else None, now - quiet_seconds
        if ledger.evaluation.totals.steps > self._evaluated[-1].steps:
            self._evaluated.append(ledger.evaluation.totals)

    def current(self, trainer_step: int) -> RankProgress:
        """`trainer_step` is the one that is running, or the next."""
        session, (phase, since, stalled_in, moved_at) = self._session, self._latest
        now, total = session.clock(), session.accountant.accounts.planned_steps
        return RankProgress(
            phase=phase,
            phase_seconds=now - since,
            stalled_in=stalled_in,
            quiet_seconds=now - max(moved_at, session.recorder.last_event),
            step=trainer_step - 1,
            total_steps=total,
            epoch=self._epoch(trainer_step) if total is None else None,
            evaluation=self._evaluation() if session.recorder.loop.phase is Phase.EVAL else None,
            memory=session.publisher.memory,
        )

    def _epoch(self, trainer_step: int) -> EpochProgress | None:
        """None unless each batch is a step, since only batches are known ahead."""
        session = self._session
        loader, seen = session.setup.loaders.get(Phase.TRAIN), session.diagnosis.evidence[Phase.TRAIN]
        epochs, position = session.publisher.epochs, session.position(Phase.TRAIN)
        if not loader or not loader.length or seen.batches > seen.steps + 1:
            return None
        number = epochs[-1].epoch + 1 if epochs else 1
        forgotten = (number - 1 - len(epochs)) * loader.length  # only the latest epochs are kept
        done = position.steps_since_start - 1 + trainer_step - position.trainer_step
        steps = done - forgotten - sum(epoch.steps for epoch in epochs)
        unmeasured = max(steps - 1, 0) // loader.length  # epochs that the device has yet to finish
        steps -= unmeasured * loader.length
        return EpochProgress(number + unmeasured, steps, loader.length) if steps >= 0 else None

    def _evaluation(self) -> EvaluationProgress:
        session, sums = self._session, list(self._evaluated)
        ledger, loader = session.state.ledger, session.setup.loaders.get(Phase.EVAL)
        batches, total = ledger.evaluation.totals.steps - ledger.evaluated.steps, loader.length if loader else None
        spans = [later - earlier for earlier, later in pairwise(sums)]
        recent = _latest(spans)
        return EvaluationProgress(
            batches=batches,
            total_batches=total if total and total >= batches else None,  # else it has several loaders
            recent=step_time(recent) if recent.steps else None,
            recent_samples=session.publisher.rates.count(recent, Unit.SAMPLES) if recent.steps else None,
            curve=tuple(span.steps / span.seconds for span in spans if span.seconds > 0),
        )


def _latest(spans: list[Totals]) -> Totals:
    """The last few seconds of them. A compile that is over does not count."""
    recent = NOTHING
    for span in reversed(spans):
        if recent.seconds >= _RECENT_SECONDS or (recent.steps and span.compiles and not recent.compiles):
            break
        recent += span
    return recent
