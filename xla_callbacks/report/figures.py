"""Arithmetic on figures that may be absent, and the figures that more than one report derives from a run."""

import statistics
from collections.abc import Iterable

from xla_callbacks.schema.findings import Finding
from xla_callbacks.schema.names import STEP_PARTS, Basis, FigureName, Kind, Part, Phase, RuntimeName
from xla_callbacks.schema.run import Counts, PartSeconds, StepTime, Summary
from xla_callbacks.schema.trace import TraceAnalysis

ONLY_A_LOG = "this is only a log"
COMPILING = (Kind.RECOMPILATION, Kind.SLOW_COMPILE)
_MEASURING = "measuring"  # the entry of `faults` by which release 0.1.0 tells that it stopped in mid-run


def sum_known(values: Iterable[float | None]) -> float | None:
    """The sum of what is known, or None if nothing is."""
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def median_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def time_of(run: Summary, basis: Basis) -> StepTime:
    """Of its steps, or of its batches if it only evaluated."""
    source = run.evaluation if run.evaluation and only_evaluated(run) else run
    return (source.steady_time if basis is Basis.STEADY else source.time) or StepTime()


def usual_time(run: Summary) -> tuple[Basis, StepTime]:
    """The steps that show best how the run behaves: the steady ones, or all of them if it never settled."""
    basis = Basis.STEADY if time_of(run, Basis.STEADY).steps else Basis.GLOBAL
    return basis, time_of(run, basis)


def parts_per_step(time: StepTime) -> PartSeconds:
    parts = time.parts or {}
    return {part: parts[part] / time.steps for part in STEP_PARTS if part in parts and time.steps}


def parts_that_apply(run: Summary, time: StepTime) -> PartSeconds:
    """Seconds per step. Under PyTorch's own runtime, a run need not copy, compile or have a device to wait for."""
    parts = parts_per_step(time)
    return {part: each for part, each in parts.items() if each or is_lazy(run) or part in (Part.INPUT, Part.TRACING)}


def is_lazy(run: Summary) -> bool:
    """Whether ops are gathered into graphs, so that there are barriers and fallbacks to count."""
    return run.runtime is RuntimeName.XLA


def fallback_calls(counts: Counts) -> int | None:
    return None if counts.fallbacks is None else sum(counts.fallbacks.values())


def why_absent(run: Summary, *names: FigureName) -> str | None:
    """The reason that the run gives for the first of `names` that has one."""
    return next(filter(None, map(run.absent.get, names)), None)


def is_only_a_log(run: Summary) -> bool:
    return why_absent(run, FigureName.THROUGHPUT) == ONLY_A_LOG


def only_evaluated(run: Summary) -> bool:
    return not run.steps and run.evaluation is not None


def main_phase(run: Summary) -> Phase:
    """The phase that goes without saying."""
    return Phase.EVAL if only_evaluated(run) else Phase.TRAIN


def run_seconds(run: Summary) -> float | None:
    """The time of which a finding's cost is a share. A run that only evaluated has no wall time of training."""
    return run.seconds or (run.evaluation.seconds if run.evaluation else None)


def why_unjudged(run: Summary) -> str | None:
    """Why its figures and findings cannot be taken for those of the whole run, if they cannot."""
    if run.unmeasured_from_step is not None:
        return f"measuring stopped at step {run.unmeasured_from_step}, and training went on"
    if _MEASURING in run.faults:
        return "measuring stopped in mid-run"
    return "the steps of the loop could not be followed" if FigureName.STEPS in run.estimated else None


def problems(document: Summary | TraceAnalysis) -> list[Finding]:
    return [finding for finding in document.findings if finding.is_problem]
