"""What changed between two runs, as figures."""

import math
import statistics
from dataclasses import dataclass

from xla_callbacks.measure.windows import ratio
from xla_callbacks.report.figures import (
    COMPILING,
    main_phase,
    only_evaluated,
    parts_per_step,
    problems,
    time_of,
    usual_time,
)
from xla_callbacks.schema.findings import Finding
from xla_callbacks.schema.names import STEP_PARTS, Basis, Kind, Part, Phase, Unit
from xla_callbacks.schema.run import Evaluations, Summary

LEAST_WINDOWS = 3
_PART_OF = {Kind.INPUT_BOUND: Part.INPUT, Kind.TRANSFER_BOUND: Part.TRANSFER, Kind.HOST_BOUND: Part.TRACING}
_MOST = 0.8  # of a difference, for a part to explain it; of its time, for a part to be much as it was
_LEAST_REST = 0.05  # of the faster step: less than that cannot show how busy the machine was
_FAR_APART, _MANY_MORE_COMPILES = 1.25, 2  # factors
_REST_MAY_FOLLOW = 0.25  # of the part's change, as logarithms


@dataclass(frozen=True)
class WindowRates:
    """How the rates of one run's windows scatter."""

    unit: Unit
    count: int
    slowest: float
    median: float
    fastest: float
    spread: float | None  # their standard deviation over their mean; None with too few windows


@dataclass(frozen=True)
class RateChange:
    """The same rate of two runs."""

    basis: Basis  # global only if either run has no steady rate
    unit: Unit
    before: float
    after: float
    windows: tuple[WindowRates | None, WindowRates | None]
    phase: Phase = Phase.TRAIN

    @property
    def spread(self) -> float | None:
        """Of both runs together, as a fraction. None if either has too few windows."""
        one, other = (each.spread if each else None for each in self.windows)
        return None if one is None or other is None else math.hypot(one, other)

    @property
    def factor(self) -> float:
        return self.after / self.before

    @property
    def is_within_spread(self) -> bool:
        return self.spread is not None and abs(math.log(self.factor)) <= math.log1p(self.spread)


@dataclass(frozen=True)
class LonePart:
    """The one part of a step that has changed. Each pair is seconds per step, before and after."""

    part: Part
    seconds: tuple[float, float]
    rest: tuple[float, float]


@dataclass(frozen=True)
class Saving:
    """The seconds that a change saved on the work of the first run."""

    predicted: float
    measured: float | None


@dataclass(frozen=True)
class Scaling:
    """How well a run on more devices uses them."""

    small_devices: int
    large_devices: int
    efficiency: float  # the large run's rate per device over the small one's
    grew: tuple[Part, float, float] | None  # a part, and its seconds per step in the small and the large run
    same_batch: bool  # per device


def rate_change(before: Summary, after: Summary) -> RateChange | None:
    """Like with like: a steady rate is never set against one that includes compilation."""
    for basis in (Basis.STEADY, Basis.GLOBAL):
        for unit in Unit:
            old, new = before.throughput.rate(basis, unit) or 0.0, after.throughput.rate(basis, unit) or 0.0
            if old > 0 and new > 0:
                return RateChange(basis, unit, old, new, (_windows(before, basis, unit), _windows(after, basis, unit)))
    return None


def change_by_compiles(before: Summary, after: Summary, steady: RateChange) -> RateChange | None:
    """That of the overall rate, if far more or fewer compiles in as many steps set it apart from the steady one."""
    old, new = (run.throughput.rate(Basis.GLOBAL, steady.unit) for run in (before, after))
    compiles = ratio(before.counts.compiles, after.counts.compiles)
    if steady.basis is not Basis.STEADY or before.steps != after.steps or not (old and new and compiles):
        return None
    overall, direction = RateChange(Basis.GLOBAL, steady.unit, old, new, (None, None)), 1 if compiles > 1 else -1
    apart = min(overall.factor**direction, (overall.factor / steady.factor) ** direction)
    return overall if apart >= _FAR_APART and compiles**direction >= _MANY_MORE_COMPILES else None


def evaluation_change(before: Summary, after: Summary) -> RateChange | None:
    """The same for evaluation, in which a batch is a step. Only its warm batches have windows."""
    old, new = _evaluation_rates(before.evaluation), _evaluation_rates(after.evaluation)
    if not (shared := next((key for key in old if key in new), None)):
        return None
    one, other = (_evaluation_windows(run.evaluation, *shared) for run in (before, after))
    return RateChange(*shared, old[shared], new[shared], (one, other), Phase.EVAL)


def _evaluation_rates(done: Evaluations | None) -> dict[tuple[Basis, Unit], float]:
    """Those that are known, the most telling first."""
    if done is None:
        return {}
    rates = {
        (Basis.STEADY, Unit.SAMPLES): done.warm_samples_per_second,
        (Basis.STEADY, Unit.STEPS): ratio(done.warm.batches, done.warm.seconds) if done.warm else None,
        (Basis.GLOBAL, Unit.SAMPLES): done.samples_per_second,
        (Basis.GLOBAL, Unit.STEPS): ratio(done.batches, done.seconds),
    }
    return {key: rate for key, rate in rates.items() if rate and rate > 0}


def _windows(run: Summary, basis: Basis, unit: Unit) -> WindowRates | None:
    windows = run.throughput.windows
    if basis is Basis.STEADY:
        counted = [(window.steady_steps, window.steady_samples, window.steady_seconds) for window in windows]
    else:  # the first window always compiles, which is no noise
        counted = [(window.steps, window.samples, window.seconds) for window in windows[1:]]
    unit = unit if unit is Unit.SAMPLES else Unit.STEPS  # a window does not count its steady tokens
    rated = [(ratio(samples if unit is Unit.SAMPLES else steps, time), steps) for steps, samples, time in counted]
    return _scatter(rated, unit)


def _evaluation_windows(done: Evaluations | None, basis: Basis, unit: Unit) -> WindowRates | None:
    rated = [
        (each.samples_per_second if unit is Unit.SAMPLES else ratio(each.batches, each.seconds), each.batches)
        for each in (done.windows if done and basis is Basis.STEADY else ())
    ]
    return _scatter(rated, unit)


def _scatter(windows: list[tuple[float | None, int]], unit: Unit) -> WindowRates | None:
    """Each window is its rate and its steps, and weighs as much as it has steps."""
    rated = [(rate, steps) for rate, steps in windows if rate and rate > 0 and steps > 0]
    if not rated:
        return None
    rates, weight = [rate for rate, _ in rated], sum(steps for _, steps in rated)
    mean = sum(rate * steps for rate, steps in rated) / weight
    deviation = math.sqrt(sum((rate - mean) ** 2 * steps for rate, steps in rated) / weight)
    spread = deviation / mean if len(rated) >= LEAST_WINDOWS else None
    return WindowRates(unit, len(rates), min(rates), statistics.median(rates), max(rates), spread)


def _count(run: Summary, unit: Unit) -> int | None:
    return {Unit.SAMPLES: run.samples, Unit.TOKENS: run.tokens, Unit.STEPS: run.steps}[unit]


def only_in(run: Summary, other: Summary) -> list[Finding]:
    """The findings of `run` that `other` lacks. A problem that is only `info` there counts as lacking."""
    is_problem = {finding.identity: finding.is_problem for finding in other.findings}
    return [
        finding
        for finding in run.findings
        if finding.identity not in is_problem or (finding.is_problem and not is_problem[finding.identity])
    ]


def still_as_slow(finding: Finding, before: Summary, after: Summary) -> bool:
    """Whether the part of a step that a finding of `before` is about takes much the same time for a sample."""
    part = _PART_OF.get(finding.kind)
    if part is None or not finding.phase == main_phase(before) == main_phase(after):
        return False
    old, new = (parts_per_step(usual_time(run)[1]).get(part) for run in (before, after))
    growth = ratio(_batch_size(after), _batch_size(before)) or 1.0
    return old is not None and new is not None and new / growth >= _MOST * old


def _batch_size(run: Summary) -> float | None:
    done = run.evaluation if only_evaluated(run) else None
    return ratio(done.samples, done.batches) if done else ratio(run.samples, run.steps)


def lone_part(before: Summary, after: Summary, change: RateChange) -> LonePart | None:
    """The part that explains a change while the rest of the step stayed, which a busy machine would not do."""
    if not change.phase == main_phase(before) == main_phase(after):
        return None
    times = [time_of(run, change.basis) for run in (before, after)]
    (old, new), (old_step, new_step) = map(parts_per_step, times), (ratio(t.seconds, t.steps) for t in times)
    if not old_step or not new_step or old_step == new_step or (new_step < old_step) != (change.factor > 1):
        return None
    explained = {part: (new[part] - old[part]) / (new_step - old_step) for part in old if part in new}
    part = max(explained, key=explained.__getitem__, default=None)
    if part is None or explained[part] < _MOST:
        return None
    rest = old_step - old[part], new_step - new[part]
    if min(rest) < _LEAST_REST * min(old_step, new_step):
        return None
    if min(old[part], new[part]) > 0:
        moved, followed = math.log(new[part] / old[part]), math.log(rest[1] / rest[0])
        if followed > _REST_MAY_FOLLOW * moved > 0 or followed < _REST_MAY_FOLLOW * moved < 0:
            return None
    return LonePart(part, (old[part], new[part]), rest)


def saving(before: Summary, after: Summary, change: RateChange) -> Saving | None:
    """What the findings that are gone or much smaller were said to cost, beside what was gained."""
    work = _count(before, change.unit) or 0
    scale, gone = ratio(work, _count(after, change.unit)) or 1, only_in(before, after)
    left = {each.identity: each.seconds_lost for each in problems(after)}
    predicted = 0.0
    compiles_less = False
    for finding in (each for each in before.findings if not still_as_slow(each, before, after)):
        lost, rest = finding.seconds_lost, 0.0 if finding in gone else left.get(finding.identity)
        if lost and rest is not None and rest * scale <= lost / 2 and finding.phase is Phase.TRAIN:
            predicted += lost - rest * scale
            compiles_less |= finding.kind in COMPILING
    if not predicted:
        return None
    # Steady steps hold no compiles, so they cannot show what fewer compiles saved.
    if change.basis is Basis.STEADY and not compiles_less:
        old, new = ratio(1, change.before), ratio(1, change.after)
    else:
        old, new = (ratio(run.time.seconds, _count(run, change.unit)) for run in (before, after))
    measured = work * (old - new) if work and old and new else None
    return Saving(predicted, measured)


def scaling(before: Summary, after: Summary, change: RateChange) -> Scaling | None:
    """Steps per second say nothing about scaling: a step on more devices may or may not be more work."""
    small, large = sorted((before, after), key=_devices)
    if change.unit is Unit.STEPS or not 0 < _devices(small) < _devices(large):
        return None
    growth = _devices(large) / _devices(small)
    speed_up = change.factor if large is after else 1 / change.factor
    # A part may grow with its device's share of the batch, and has then not grown through scaling.
    batches = [ratio(_count(run, change.unit), run.steps) for run in (small, large)]
    work = (ratio(batches[1], batches[0]) or growth) / growth
    old, new = (parts_per_step(time_of(run, change.basis)) for run in (small, large))
    excess = {part: new[part] / work - old[part] for part in STEP_PARTS if part in old and part in new}
    part = max(excess, key=excess.__getitem__, default=None)
    grew = (part, old[part], new[part]) if part and excess[part] > 0 else None
    return Scaling(_devices(small), _devices(large), speed_up / growth, grew, math.isclose(work, 1, rel_tol=0.05))


def _devices(run: Summary) -> int:
    return run.topology.devices
