"""Keeps the evidence of a running job, and runs the rules whose evidence exists."""

from collections import deque
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from xla_callbacks.base.faults import Faults
from xla_callbacks.base.thresholds import Thresholds
from xla_callbacks.diagnosis.advice.catalogue import worded
from xla_callbacks.diagnosis.steps import (
    blocking_reads,
    bottlenecks,
    cpu_fallback,
    host_sync,
    memory,
    padding_waste,
    pauses,
    projection,
    replication,
    silent_faults,
    slow_graphs,
    slowdown,
    torch_compile,
)
from xla_callbacks.diagnosis.steps.compile_causes import all_causes
from xla_callbacks.diagnosis.steps.evidence import Evidence, Setup
from xla_callbacks.diagnosis.steps.recompilation import read_behind_the_compiles
from xla_callbacks.diagnosis.symptoms import absorb
from xla_callbacks.measure.ledger import Measured
from xla_callbacks.runtime import dynamo
from xla_callbacks.runtime.protocol import Observable
from xla_callbacks.schema.findings import Finding
from xla_callbacks.schema.names import CompileCause, Kind, Phase, Severity
from xla_callbacks.schema.records import CompilerNote
from xla_callbacks.schema.run import CompilesOfCause

_MOST_WAITING_NOTES = 4096

Rule = Callable[[Evidence], list[Finding]]


def _reads(evidence: Evidence) -> list[Finding]:
    return host_sync.find(evidence) if Observable.READS in evidence.setup.observable else blocking_reads.find(evidence)


# Each with what the runtime must be able to observe for it.
RULES: dict[Kind, tuple[Rule, Observable]] = {
    Kind.NOT_ON_XLA: (silent_faults.not_on_xla, Observable.NOTHING),
    Kind.MISSING_BARRIER: (silent_faults.missing_barrier, Observable.BARRIERS),
    Kind.CPU_FALLBACK: (cpu_fallback.find, Observable.FALLBACKS),
    Kind.RECOMPILATION: (torch_compile.recompiles, Observable.COMPILES),
    Kind.GRAPH_BREAK: (torch_compile.graph_breaks, Observable.COMPILES),
    Kind.HOST_SYNC: (_reads, Observable.NOTHING),
    Kind.SLOW_COMPILE: (slow_graphs.slow_compile, Observable.COMPILES),
    Kind.SLOW_EXECUTION: (slow_graphs.slow_execution, Observable.DEVICE_TIME),
    Kind.INPUT_BOUND: (bottlenecks.input_bound, Observable.NOTHING),
    Kind.TRANSFER_BOUND: (bottlenecks.transfer_bound, Observable.NOTHING),
    Kind.HOST_BOUND: (bottlenecks.host_bound, Observable.DEVICE_TIME),
    Kind.SLOWDOWN: (slowdown.find, Observable.NOTHING),
    Kind.MEMORY_PRESSURE: (memory.pressure, Observable.NOTHING),
    Kind.MEMORY_GROWTH: (memory.growth, Observable.NOTHING),
    Kind.REPLICATED_TENSOR: (replication.find, Observable.NOTHING),
    Kind.PADDING_WASTE: (padding_waste.find, Observable.NOTHING),
    Kind.PAUSE_BOUND: (pauses.find, Observable.NOTHING),
}


class Diagnosis:
    """`findings` and `compile_causes` are replaced and never changed, so any thread may read them."""

    def __init__(
        self, thresholds: Thresholds, setup: Setup, log_interval: int | None, silenced: Sequence[str], faults: Faults
    ) -> None:
        self.evidence = {phase: Evidence(phase, thresholds, setup, log_interval) for phase in (Phase.TRAIN, Phase.EVAL)}
        self.findings: list[Finding] = []
        self.compile_causes: list[CompilesOfCause] = []
        self._silenced, self._faults = silenced, faults
        self._notes: deque[CompilerNote] = deque(maxlen=_MOST_WAITING_NOTES)  # whose steps have not finished

    def add(self, measured: Measured, notes: Sequence[CompilerNote] = (), *, is_last: bool = False) -> None:
        self._notes += notes
        for step in measured.steps if self._notes else ():
            while self._notes and self._notes[0].time <= step.host_end:
                with self._faults.guard(dynamo.PART):
                    self.evidence[step.phase].compiled_code.add(self._notes.popleft(), step)
        compiles = sum(evidence.totals.compiles for evidence in self.evidence.values())
        for phase, evidence in self.evidence.items():
            evidence.add([step for step in measured.steps if step.phase is phase])
            if is_last:
                evidence.finish()
        for kind, totals, last_step in measured.other_compiles:
            self.evidence[Phase.TRAIN].causes.add_pause(kind, totals, last_step)
        if measured.other_compiles or compiles != sum(evidence.totals.compiles for evidence in self.evidence.values()):
            self._name_causes()

    def diagnose(self, rank: int) -> list[Finding]:
        findings = diagnose(list(self.evidence.values()), self._silenced, self._faults)
        # Readings of memory roll out of view, but growth that has stopped is still worth knowing.
        current = {finding.identity for finding in findings}
        for old in self.findings:
            if old.kind is Kind.MEMORY_GROWTH and old.identity not in current:
                stopped = old.stopped_step or self.evidence[Phase.TRAIN].last_step
                findings.append(replace(old, severity=Severity.INFO, stopped_step=stopped))
        self.findings = [replace(finding, rank=rank) for finding in findings]
        if self.evidence[Phase.TRAIN].unexplained_compiles.steps:
            self._name_causes()
        return self.findings

    def _name_causes(self) -> None:
        """A probe may have explained the compiles that the steps alone do not."""
        training, found = self.evidence[Phase.TRAIN], CompileCause.UNKNOWN
        if read_behind_the_compiles(training):
            found = CompileCause.READ
        elif training.observations.graphs.change:
            found = CompileCause.CHANGED_GRAPH
        self.compile_causes = all_causes((evidence.causes for evidence in self.evidence.values()), found)


def diagnose(phases: Sequence[Evidence], silenced: Sequence[str], faults: Faults) -> list[Finding]:
    """The findings of training and of evaluation. A rule that fails is left out from then on."""
    found = [finding for evidence in phases if evidence.steps for finding in _apply_rules(evidence, faults)]
    causes = absorb(found, {evidence.phase: evidence.last_step for evidence in phases}, silenced) if found else []
    with faults.guard("weighing and projecting findings"):
        padding_waste.agree_with_recompiles(causes, phases[0])
        projection.project_costs(causes, phases[0])
    return [worded(finding, phases[0].setup.trainer, phases[0].setup.runtime) for finding in causes]


def _apply_rules(evidence: Evidence, faults: Faults) -> list[Finding]:
    findings = []
    for kind, (rule, needs) in RULES.items():
        part = f"the rule for {kind}"
        if needs in evidence.setup.observable and part not in faults:
            try:
                findings += rule(evidence)
            except Exception as error:
                faults.failed(part, error)
    for finding in findings:
        finding.phase = evidence.phase
    return findings
