"""All that the rules know about one phase of a run. It grows with each step, but not in size."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from xla_callbacks.base.thresholds import Thresholds
from xla_callbacks.diagnosis.steps.accounts import Accounts
from xla_callbacks.diagnosis.steps.compile_causes import START_UP_STEPS, CompileCauses
from xla_callbacks.diagnosis.steps.compiled_code import CompiledCode
from xla_callbacks.diagnosis.steps.occurrences import Occurrences
from xla_callbacks.diagnosis.steps.trends import (
    BLOCK_STEPS,
    Block,
    Bottleneck,
    MemoryReading,
    MemoryTrend,
    RateTrend,
    finest_unit,
)
from xla_callbacks.probes.observations import Observations
from xla_callbacks.runtime.protocol import Observable
from xla_callbacks.schema.names import Mode, Part, Phase, RuntimeName, Trainer, Unit
from xla_callbacks.schema.records import NOTHING, Array, BatchShape, LoaderFacts, Step, Totals, added
from xla_callbacks.schema.run import Memory, Topology

MAX_SHAPES = 1024


@dataclass
class Setup:
    """What is known about the run beside its steps, so that findings and advice can fit it."""

    trainer: Trainer = Trainer.LOOP
    settings: Mapping[str, object] = field(default_factory=dict)  # the trainer's
    model_device: str | None = None
    runtime: RuntimeName = RuntimeName.XLA
    torch_xla_fits: bool = True  # there is one for the installed torch
    observable: Observable = Observable.NOTHING
    topology: Topology = field(default_factory=Topology)
    cores: int = 16  # that this process may use
    runs_behind_unseen: bool = False  # so the host's times need not be the device's
    cache_loads: int = 0  # compiles that were loads from a cache on disk
    loaders: dict[Phase, LoaderFacts] = field(default_factory=dict)
    accounts: Accounts = field(default_factory=Accounts)

    @property
    def is_sharded(self) -> bool:
        return self.topology.mode is Mode.SPMD

    def label_of(self, part: Part) -> str:
        return part.label_on(self.runtime, on_cpu=self.topology.device_kind == "cpu")


@dataclass
class SlowEvents:
    """The compiles, or the executions, that took longer than a limit."""

    count: int = 0
    seconds: float = 0.0
    longest: float = 0.0
    first_step: int | None = None

    def add(self, seconds: float, trainer_step: int) -> None:
        self.count, self.seconds, self.longest = self.count + 1, self.seconds + seconds, max(self.longest, seconds)
        self.first_step = trainer_step if self.first_step is None else self.first_step


class Evidence:
    """Steps go in through `add`, and the rules read the attributes."""

    def __init__(self, phase: Phase, thresholds: Thresholds, setup: Setup, log_interval: int | None = None) -> None:
        self.phase, self.thresholds, self.setup = phase, thresholds, setup
        self.is_final = False
        self.observations = Observations()
        self.totals = NOTHING
        self.undisturbed = NOTHING  # steps after start-up with no compile, trace, probe or stall
        self.first_step: int | None = None
        self.last_step = 0
        self.shapes: Counter[tuple[Array, ...]] = Counter()  # how often each came; the first `MAX_SHAPES`
        self.batches = 0

        self._max_gap = 1 / max(thresholds.recurring_fraction, 1e-6)
        self.causes = CompileCauses(log_interval)
        self.compiled_code = CompiledCode()
        self.start_up = NOTHING
        self.compiles = Occurrences(lead_in=self._max_gap)  # after start-up
        self.unexplained_compiles = Occurrences(self._max_gap)  # those that no new batch shape explains
        self.reads = Occurrences(self._max_gap)
        self.reads_without_host_ops = Occurrences(self._max_gap)
        self.host_ops: dict[str, Occurrences] = {}
        self.idle_waits = Occurrences()  # the host slept until the device was done, and no read explains it
        self.without_barrier = Occurrences()
        self.longest_without_barrier = 0
        self.slow_compiles, self.slow_executions = SlowEvents(), SlowEvents()

        self.input = Bottleneck(Part.INPUT, thresholds.bound_fraction)
        self.transfer = Bottleneck(Part.TRANSFER, thresholds.bound_fraction)
        self.host = Bottleneck(Part.TRACING, thresholds.host_bound_fraction)
        self.rates = {unit: RateTrend(unit, thresholds) for unit in Unit}  # only like is set against like
        self.memory = Memory()
        self.device_memory, self.host_memory = MemoryTrend(), MemoryTrend()
        self.memory_rescues: dict[str, int] = {}
        self._block: list[Totals] = []
        self._block_from = 0
        self._last_batch: BatchShape | None = None
        self._repeats = 0  # of that batch, not yet in `shapes`
        self._last_new_shape = 0

    @property
    def steps(self) -> int:
        return self.totals.steps

    @property
    def noun(self) -> tuple[str, str]:
        return ("step", "steps") if self.phase is Phase.TRAIN else ("evaluation batch", "evaluation batches")

    @property
    def loader(self) -> LoaderFacts:
        return self.setup.loaders.get(self.phase) or LoaderFacts(self.phase)

    def add(self, steps: Sequence[Step]) -> None:
        if not steps:
            return
        self.first_step = steps[0].trainer_step if self.first_step is None else self.first_step
        self.last_step = steps[-1].trainer_step
        self.totals = added([self.totals, *[step.totals for step in steps]])
        for step in steps:
            self._add(step)
        self._count_repeats()

    def add_memory(self, memory: Memory) -> None:
        self.memory = memory
        if self.steps > START_UP_STEPS:
            for trend, value in ((self.device_memory, memory.used_bytes), (self.host_memory, memory.host_bytes)):
                if value is not None:
                    trend.add(MemoryReading(self.last_step, self.totals.compiles, value))

    def finish(self) -> None:
        """Judge a short run by what there is."""
        self.is_final = True
        if len(self._block) >= (BLOCK_STEPS // 2 if self.undisturbed.steps else 3):
            self._end_block(self.last_step)
        for bottleneck in (self.input, self.transfer, self.host):
            bottleneck.finish()
        for reads in (self.reads, self.reads_without_host_ops):
            if reads.streak > START_UP_STEPS and reads.streak >= self.steps - START_UP_STEPS:
                reads.begin_to_recur()

    def _add(self, step: Step) -> None:
        totals = step.totals
        for batch in step.batches:
            if batch is not self._last_batch:
                self._add_batch(step, batch)
            self._repeats += 1
        if totals.compiles or totals.reads or step.follows or step.host_ops:
            self._add_interruptions(step)
        if step.longest_execution > self.thresholds.slow_execution_seconds:
            self.slow_executions.add(step.longest_execution, step.trainer_step)
        if not (totals.barriers or totals.eager) and totals.tensors and (totals.compiles or not totals.executions):
            self.without_barrier.add(step, 1)
            self.longest_without_barrier = max(self.longest_without_barrier, self.without_barrier.streak)
        if step.steps_since_start <= START_UP_STEPS:
            self.start_up += totals
        elif not (totals.compiles or step.is_disturbed or self._is_a_stall(totals)):
            if step.left_device_idle and totals.busy >= self.thresholds.tiny_step_seconds and _slept(totals):
                self.idle_waits.add(step, 1)
            if not self._block:
                self._block_from = step.trainer_step
            self._block.append(totals)
            if len(self._block) >= BLOCK_STEPS:
                self._end_block(step.trainer_step)

    def _is_a_stall(self, totals: Totals) -> bool:
        """The watchdog reports its cost, and it says nothing of the other steps."""
        limits, usual = self.thresholds, self.undisturbed
        if totals.seconds < limits.stall_seconds or self.phase is not Phase.TRAIN or not usual.steps:
            return False
        return totals.seconds >= limits.stall_factor * usual.seconds / usual.steps

    def _add_batch(self, step: Step, batch: BatchShape) -> None:
        self._count_repeats()
        self._last_batch = batch
        if batch.arrays not in self.shapes:
            self._last_new_shape = step.steps_since_start
            self.causes.note_new_shape(step, batch, self.shapes)

    def _count_repeats(self) -> None:
        batch, repeats, self._repeats = self._last_batch, self._repeats, 0
        self.batches += repeats
        if batch is not None and (len(self.shapes) < MAX_SHAPES or batch.arrays in self.shapes):
            self.shapes[batch.arrays] += repeats

    def _add_interruptions(self, step: Step) -> None:
        totals = step.totals
        self.causes.add_step(step, is_first_launch=self.without_barrier.steps >= step.steps_since_start - 1)
        if step.follows and self.phase is Phase.EVAL:  # the read of its result has launched the last one's graph
            self.without_barrier.streak = 0
        if step.longest_compile > self.thresholds.slow_compile_seconds:
            self.slow_compiles.add(step.longest_compile, step.trainer_step)
        if totals.compiles and step.steps_since_start > START_UP_STEPS:
            self.compiles.add(step, totals.compiles)
            # A step's graph may hold the tail of the one before, such as its metrics.
            if step.steps_since_start - self._last_new_shape > 1:
                self.unexplained_compiles.add(step, totals.compiles)
        if totals.reads:
            self.reads.add(step, totals.reads)
            if not step.host_ops:
                self.reads_without_host_ops.add(step, totals.reads)
        for op, calls in (step.host_ops or {}).items():
            self.host_ops.setdefault(op, Occurrences(self._max_gap)).add(step, calls)

    def _end_block(self, last_step: int) -> None:
        block, self._block = Block(self._block_from, last_step, added(self._block), self._block), []
        self.undisturbed += block.totals
        for trend in (self.input, self.transfer, self.host, self.rates[finest_unit(block.totals)]):
            trend.add(block)


def _slept(totals: Totals) -> bool:
    return not totals.reads and totals.seconds - totals.cpu - totals.input >= totals.busy / 2
