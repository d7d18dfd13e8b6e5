"""Whether a run keeps to its budgets. A budget whose figure is absent is not kept: nobody knows that it is."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from xla_callbacks.base.text import counted, number
from xla_callbacks.measure.windows import ratio
from xla_callbacks.report.figures import fallback_calls, is_lazy, only_evaluated, usual_time, why_absent, why_unjudged
from xla_callbacks.report.views.words import joined
from xla_callbacks.schema.names import Basis, FigureName, Severity
from xla_callbacks.schema.run import Counts, Summary

_UNCOUNTED = "evaluation has no counts after warm-up"


@dataclass(frozen=True)
class Outcome:
    """One line that `check` prints."""

    passed: bool
    text: str


@dataclass(frozen=True)
class Measurement:
    """A budget's figure in one run."""

    value: float | None
    remark: str = ""  # what it covers, or why it is None


@dataclass(frozen=True)
class Budget:
    """A figure of a run that a flag can set a limit on."""

    what: str
    measure: Callable[[Summary], Measurement]
    is_floor: bool = False
    is_count: bool = False

    def judge(self, run: Summary, limit: float) -> Outcome:
        found = Measurement(None, reason) if (reason := _why_no_evidence(run)) else self.measure(run)
        value, wanted = found.value, f"{'at least' if self.is_floor else 'at most'} {limit:g} wanted"
        remark = found.remark and f" ({found.remark})"
        if value is None:
            return Outcome(False, f"{self.what}: not measured{remark}; {wanted}")
        passed = value >= limit if self.is_floor else value <= limit
        # Rounding must not make a figure that fails look like its limit.
        shown = f"{value:.10g}" if self.is_count or (not passed and number(value) == number(limit)) else number(value)
        return Outcome(passed, f"{self.what}: {shown}{remark}; {wanted}")


def _why_no_evidence(run: Summary) -> str | None:
    return why_unjudged(run) or (None if run.steps or run.evaluation else "no step finished")


def _after_warmup(
    pick: Callable[[Counts], float | None], combine: Callable[[Iterable[float]], float]
) -> Callable[[Summary], Measurement]:
    """Measures a count in training and in evaluation, and combines the two."""

    def measure(run: Summary) -> Measurement:
        # No steps give no evidence, though they count to zero.
        training, evaluation = (
            counts if counts and counts.steps else None
            for counts in (run.counts_after_warmup, run.evaluation and run.evaluation.counts_after_warmup)
        )
        reason = why_absent(run, FigureName.COUNTS)
        if not (training if run.steps else evaluation):
            return Measurement(None, reason or ("the run has no steps after warm-up" if run.steps else _UNCOUNTED))
        values = {}
        for phase, counts in (("training", training), ("evaluation", evaluation)):
            if counts:
                if (value := pick(counts)) is None:
                    unseen = f"nothing ran on XLA in {phase}" if is_lazy(run) else "this runtime does not count them"
                    return Measurement(None, reason or unseen)
                values[phase] = value
        remark = joined(
            FigureName.COUNTS in run.estimated and "estimated",
            *(f"{number(value)} in {phase}" for phase, value in values.items() if training and evaluation),
            not training and "in evaluation, where a step is a batch",
            run.evaluation and not evaluation and f"training only: {_UNCOUNTED}",
        )
        return Measurement(combine(values.values()), remark)

    return measure


def _compiles(run: Summary) -> Measurement:
    if any(finding.topic == "recompile_limit" for finding in run.findings):
        return Measurement(None, "torch.compile reached its recompile limit, which hides any more")
    return _after_warmup(lambda counts: counts.compiles, sum)(run)


def _steady_rate(run: Summary) -> Measurement:
    """Of training, unless the run only evaluated."""
    if run.evaluation and only_evaluated(run):
        if (value := run.evaluation.steady_samples_per_second) is None:
            if run.evaluation.samples is None:
                return Measurement(None, "no samples were counted")
            return Measurement(None, run.evaluation.why_not_steady or "evaluation has no warm rate")
        estimated = FigureName.EVALUATION in run.estimated and "estimated"
        return Measurement(value, joined("the warm rate of evaluation", estimated))
    sources = FigureName.SAMPLES, FigureName.STEADY_SAMPLES_PER_SECOND
    if (value := run.throughput.steady_samples_per_second) is None:
        reason = "no samples were counted" if usual_time(run)[0] is Basis.STEADY else "the run has no steady steps"
        return Measurement(None, why_absent(run, *sources) or reason)
    return Measurement(value, "estimated" if any(name in run.estimated for name in sources) else "")


BUDGETS = {
    "max_compiles": Budget("compiles after warm-up", _compiles, is_count=True),
    # The higher of the two: in a mean, a long evaluation without reads would hide those of training.
    "max_reads_per_step": Budget(
        "device reads per step after warm-up",
        _after_warmup(lambda counts: ratio(counts.device_reads, counts.steps), max),
    ),
    "max_fallbacks": Budget("CPU fallbacks after warm-up", _after_warmup(fallback_calls, sum), is_count=True),
    "min_samples_per_second": Budget("steady samples per second", _steady_rate, is_floor=True),
}


def judge(run: Summary, fail_on: Severity | None, limits: Mapping[str, float]) -> list[Outcome]:
    outcomes = [_findings(run, fail_on)] if fail_on else []
    return outcomes + [BUDGETS[name].judge(run, limit) for name, limit in limits.items()]


def _findings(run: Summary, fail_on: Severity) -> Outcome:
    level = f"of severity {fail_on}" + ("" if fail_on is Severity.CRITICAL else " or worse")
    worse = list(Severity)[: list(Severity).index(fail_on) + 1]
    if found := [finding for finding in run.findings if finding.severity in worse]:
        return Outcome(False, f"{counted(len(found), 'finding')} {level}")
    if reason := _why_no_evidence(run):
        return Outcome(False, f"findings {level}: not measured ({reason})")
    return Outcome(True, f"no finding {level}")
