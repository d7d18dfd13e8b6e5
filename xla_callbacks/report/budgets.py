"""Whether a run keeps to its budgets. A budget whose figure is absent is not kept: nobody knows that it is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from xla_callbacks.base.text import counted, number
from xla_callbacks.measure.windows import ratio
from xla_callbacks.report.figures import usual_time, why_absent, why_unjudged
from xla_callbacks.schema.names import Basis, FigureName, Severity
from xla_callbacks.schema.run import Counts, Summary


@dataclass(frozen=True)
class Outcome:
    """One line that `check` prints."""

    passed: bool
    text: str


@dataclass(frozen=True)
class Budget:
    """A figure of a run that a flag can set a limit on."""

    what: str
    measure: Callable[[Summary], float | None]
    sources: tuple[FigureName, ...]  # what the figure is made of, by the names in the run's `absent` and `estimated`
    is_floor: bool = False
    is_count: bool = False

    def judge(self, run: Summary, limit: float) -> Outcome:
        value, wanted = self.measure(run), f"{'at least' if self.is_floor else 'at most'} {limit:g}"
        if value is None or why_unjudged(run):
            return Outcome(False, f"{self.what}: not measured ({self._why(run)}); {wanted} wanted")
        passed = value >= limit if self.is_floor else value <= limit
        # Rounding must not make a figure that fails look like its limit.
        shown = f"{value:.10g}" if self.is_count or (not passed and number(value) == number(limit)) else number(value)
        remark = " (estimated)" if any(name in run.estimated for name in self.sources) else ""
        return Outcome(passed, f"{self.what}: {shown}{remark}; {wanted} wanted")

    def _why(self, run: Summary) -> str:
        if reason := why_unjudged(run) or why_absent(run, *self.sources):
            return reason
        if not run.steps:
            return "no step finished"
        if self.is_floor:
            return "no samples were counted" if usual_time(run)[0] is Basis.STEADY else "the run has no steady steps"
        return "nothing ran on XLA" if _after_warmup(run).steps else "the run has no steps after warm-up"


def _after_warmup(run: Summary) -> Counts:
    """No steps give no evidence, though they count to zero."""
    return run.counts_after_warmup if run.counts_after_warmup and run.counts_after_warmup.steps else Counts()


def _fallback_calls(run: Summary) -> float | None:
    calls = _after_warmup(run).fallbacks
    return None if calls is None else sum(calls.values())


_COUNTS = (FigureName.COUNTS,)
BUDGETS = {
    "max_compiles": Budget("compiles after warm-up", lambda run: _after_warmup(run).compiles, _COUNTS, is_count=True),
    "max_reads_per_step": Budget(
        "device reads per step after warm-up",
        lambda run: ratio(_after_warmup(run).device_reads, _after_warmup(run).steps),
        _COUNTS,
    ),
    "max_fallbacks": Budget("calls of unlowered ops after warm-up", _fallback_calls, _COUNTS, is_count=True),
    "min_samples_per_second": Budget(
        "steady samples per second",
        lambda run: run.throughput.steady_samples_per_second,
        (FigureName.SAMPLES, FigureName.STEADY_SAMPLES_PER_SECOND),
        is_floor=True,
    ),
}


def judge(run: Summary, fail_on: Severity | None, limits: Mapping[str, float]) -> list[Outcome]:
    outcomes = [_findings(run, fail_on)] if fail_on else []
    return outcomes + [BUDGETS[name].judge(run, limit) for name, limit in limits.items()]


def _findings(run: Summary, fail_on: Severity) -> Outcome:
    level = f"of severity {fail_on}" + ("" if fail_on is Severity.CRITICAL else " or worse")
    worse = list(Severity)[: list(Severity).index(fail_on) + 1]
    if found := [finding for finding in run.findings if finding.severity in worse]:
        return Outcome(False, f"{counted(len(found), 'finding')} {level}")
    if reason := why_unjudged(run) or (not run.steps and "no step finished"):
        return Outcome(False, f"findings {level}: not measured ({reason})")
    return Outcome(True, f"no finding {level}")
