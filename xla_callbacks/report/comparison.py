"""What changed between two runs, as figures."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import asdict

from xla_callbacks.measure.windows import ratio
from xla_callbacks.report.figures import COMPILING, parts_per_step, problems
from xla_callbacks.schema.findings import Finding
from xla_callbacks.schema.names import STEP_PARTS, Basis, Part, Phase, Unit
from xla_callbacks.schema.run import Evaluations, StepTime, Summary

LEAST_WINDOWS = 3


@dataclass(frozen=True)
class RateChange:
    """The same rate of two runs."""

    basis: Basis  # global only if either run has no steady rate
    unit: Unit
    before: float
    after: float
    spread: float | None  # how far the two runs' windows scatter, as a fraction; None with too few windows
    phase: Phase = Phase.TRAIN

    @property
    def factor(self) -> float:
        return self.after / self.before

    @property
    def is_within_spread(self) -> bool:
        return self.spread is not None and abs(math.log(self.factor)) <= math.log1p(self.spread)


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
                one, other = spread(before, basis), spread(after, basis)
                return RateChange(
                    basis, unit, old, new, None if one is None or other is None else math.hypot(one, other)
                )
    return None


def evaluation_change(before: Summary, after: Summary) -> RateChange | None:
    """The same for evaluation, in which a batch is a step. It has no windows, and so no spread."""
    old, new = _evaluation_rates(before.evaluation), _evaluation_rates(after.evaluation)
    shared = next((key for key in old if key in new), None)
    return shared and RateChange(*shared, old[shared], new[shared], None, Phase.EVAL)


def _evaluation_rates(done: Evaluations | None) -> dict[tuple[Basis, Unit], float]:
    """Those that are known, the most telling first."""
    if done is None:
        return {}
    rates = {
        (Basis.STEADY, Unit.SAMPLES): done.steady_samples_per_second,
        (Basis.GLOBAL, Unit.SAMPLES): done.samples_per_second,
        (Basis.GLOBAL, Unit.STEPS): ratio(done.batches, done.seconds),
    }
    return {key: rate for key, rate in rates.items() if rate and rate > 0}


def spread(run: Summary, basis: Basis) -> float | None:
    """The standard deviation of the windows' rates over their mean. A window weighs as much as it has steps."""
    windows = run.throughput.windows
    if basis is Basis.STEADY:
        counted = [(window.steady_steps, window.steady_samples, window.steady_seconds) for window in windows]
    else:  # the first window always compiles, which is no noise
        counted = [(window.steps, window.samples, window.seconds) for window in windows[1:]]
    rated = [((samples or steps) / seconds, steps) for steps, samples, seconds in counted if steps > 0 and seconds]
    if len(rated) < LEAST_WINDOWS:
        return None
    weight = sum(steps for _, steps in rated)
    mean = sum(value * steps for value, steps in rated) / weight
    return ratio(math.sqrt(sum((value - mean) ** 2 * steps for value, steps in rated) / weight), mean)


def time_of(run: Summary, basis: Basis) -> StepTime:
    return (run.steady_time or StepTime()) if basis is Basis.STEADY else run.time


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


def saving(before: Summary, after: Summary, change: RateChange) -> Saving | None:
    """What the findings that are gone or much smaller were said to cost, beside what was gained."""
    work = _count(before, change.unit) or 0
    scale, gone = ratio(work, _count(after, change.unit)) or 1, only_in(before, after)
    left = {each.identity: each.seconds_lost for each in problems(after)}
    predicted = 0.0
    compiles_less = False
    for finding in before.findings:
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


def differences(before: Summary, after: Summary) -> list[tuple[str, object, object]]:
    """Settings, topology and versions. The folder is left out, since two runs always differ in it."""
    groups: list[tuple[Mapping[str, object], Mapping[str, object]]] = [
        (before.settings, after.settings),
        (asdict(before.topology), asdict(after.topology)),
        (before.versions, after.versions),
    ]
    values = ((name, old.get(name), new.get(name)) for old, new in groups for name in {**old, **new})
    return [(name, old, new) for name, old, new in values if old != new and name != "profiling_dir"]
