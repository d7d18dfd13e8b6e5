"""The pipeline of one run: records become steps, steps become findings, and both go out. `process` shows it all."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence

from xla_callbacks.base.faults import Faults, ignoring_our_errors, raise_if_not_ours
from xla_callbacks.base.options import Options
from xla_callbacks.diagnosis.steps.diagnose import Diagnosis
from xla_callbacks.diagnosis.steps.evidence import Setup
from xla_callbacks.machine.packages import torch_xla_exists_for_torch
from xla_callbacks.measure.ledger import Measured
from xla_callbacks.measure.pipeline import MeasureState, Position, measure
from xla_callbacks.runtime.connect import connect, locate
from xla_callbacks.runtime.host import host_memory_reader
from xla_callbacks.runtime.protocol import Placement, Runtime
from xla_callbacks.schema.findings import Finding
from xla_callbacks.schema.names import Phase, RuntimeName
from xla_callbacks.schema.records import BatchShape, Record, RecordBlock
from xla_callbacks.schema.run import Memory
from xla_callbacks.session import schedule
from xla_callbacks.session.accountant import Accountant
from xla_callbacks.session.batches import COUNTING_SAMPLES, BatchReader
from xla_callbacks.session.context import Context
from xla_callbacks.session.prober import Prober
from xla_callbacks.session.publisher import Publisher, RunStorage
from xla_callbacks.session.recorder import Clocks, Recorder
from xla_callbacks.session.repairs import without_added_rows
from xla_callbacks.session.runtime_choice import accelerators_in_use
from xla_callbacks.session.speed_settings import model_settings
from xla_callbacks.session.tracer import Tracer

MEASURING = "measuring"
_DEFAULT_WINDOW_STEPS = 50


class Session:
    """Only the training thread changes it. What `summary.py` reads from other threads is replaced, never changed."""

    def __init__(
        self,
        options: Options,
        context: Context,
        runtime: Runtime,
        placement: Placement,
        storage: RunStorage,
        faults: Faults,
        clocks: Clocks,
    ) -> None:
        self.options, self.placement, self.faults, self.clock = options, placement, faults, clocks.wall
        self.window_steps = options.throughput_window_steps or context.log_interval or _DEFAULT_WINDOW_STEPS
        self.state = MeasureState.at_start(
            window_steps=self.window_steps,
            warmup_steps=options.throughput_warmup_steps,
            first_trainer_step=context.steps_before + 1,
        )
        self.setup = Setup(context.trainer, context.settings, context.model_device, runtime.name, cores=_cores())
        self.setup.torch_xla_fits = torch_xla_exists_for_torch()
        self.batches = BatchReader(options, faults, lambda value: self.recorder.runtime.on_device(value))
        self.repair = context.repair
        read_shape = self.batches.quickest if self.repair is None else self._read_repaired
        self.recorder = Recorder(clocks, runtime, read_shape, self.review, self.break_down)
        self.diagnosis = Diagnosis(
            options.thresholds, self.setup, context.log_interval, options.profiling_silence, faults
        )
        training = self.diagnosis.evidence[Phase.TRAIN]
        self.accountant = Accountant(context, training, self.recorder, faults, self._meet_the_model)
        self.publisher = Publisher(options, placement, context.loggers, storage, faults)
        self.tracer = Tracer(options, placement, self.recorder, faults, self.position, storage.add_trace)
        self.prober = Prober(faults, options.profiling_silence, lambda: self.recorder.fetch_began is not None)
        self.schedule = schedule.ReviewSchedule(self.window_steps)
        self.stall: Finding | None = None  # set by the watchdog
        self.is_measuring = True
        self.is_busy = self.is_closing = False
        self.when_free: Callable[[], None] | None = None  # called once, as soon as it is no longer busy
        self._trainer_place, self._has_located = context.place, runtime.is_started()
        self._host_memory = host_memory_reader()
        self._unmeasured: list[Record] = []
        self.setup.topology = self.publisher.rates.topology
        self.plan()

    def review(self) -> None:
        """The recorder calls this between two steps, every so many."""
        if not self.is_busy:
            with self.busy():
                if self.is_measuring:
                    self.process()
                else:
                    self.recorder.take()

    def process(self, *, device_idle_at: float | None = None, run_rules: bool = False) -> None:
        """Take in all that has been recorded. Only while `busy`. `device_idle_at` marks the last time."""
        phase = self.recorder.loop.phase
        measured = self._measure(device_idle_at)
        self.diagnosis.add(measured, self.recorder.runtime.compiler_notes(), is_last=device_idle_at is not None)
        self._read_memory(measured)
        self.accountant.review(self.state.ledger, self.batches.latest, is_last=device_idle_at is not None)
        self.tracer.after_review()
        has_answer = self.prober.end_step(phase, self.position(phase).steps_since_start, self.batches.latest.arrays)
        if run_rules or has_answer or self.is_closing or self.schedule.are_rules_due(self.clock(), phase, self.state):
            self._diagnose(is_last=device_idle_at is not None)
        self.publisher.periods(measured.periods)
        self.plan()

    def _measure(self, device_idle_at: float | None) -> Measured:
        runtime = self.connected_runtime()
        self._unmeasured += self.recorder.take()  # kept, should a signal's exception interrupt the next line
        self.state, measured = measure(self.state, RecordBlock(self._unmeasured, runtime.events(), device_idle_at))
        self._unmeasured = []
        self.setup.observable, self.setup.cache_loads = runtime.observable(), runtime.cache_loads()
        self.setup.runs_behind_unseen = runtime.runs_behind_unseen()
        self.schedule.note(measured.steps, self.state)
        self._warn_of_gaps()
        return measured

    def _diagnose(self, *, is_last: bool) -> None:
        began = self.clock()
        findings = self.diagnosis.diagnose(self.placement.rank)
        for evidence in self.diagnosis.evidence.values():
            if evidence.steps:
                self.prober.consider(evidence)
        self.schedule.note_rules_ran(began, self.clock())
        # One finding that waits for its line holds back the rest, which it may turn out to explain.
        running = [each for each in self.publisher.unsaid(findings) if each.phase is self.recorder.loop.phase]
        if is_last or not (self.is_closing or [finding for finding in running if self.prober.holds_back(finding)]):
            findings = [*findings, *([self.stall] if self.stall else [])]
            self.publisher.findings(findings, self.state.ledger.logger_step, to_console=not is_last)

    def plan(self) -> None:
        """Start a probe if one is due, and tell the recorder when to come back."""
        recorder, phase = self.recorder, self.recorder.loop.phase
        position, to_window = self.position(phase), self.tracer.steps_until_window(phase)
        if to_window == 0 or self.is_closing:
            self.prober.stop()
        elif not (recorder.loop.has_batch or position.has_begun):
            self.prober.start_if_due(phase, position.steps_since_start, recorder.runtime)
        if self.prober.is_running:
            recorder.note_disturbed(phase)
        gap = self.schedule.gap(phase, self.state, self.diagnosis.evidence[phase].undisturbed)
        to_probe = self.prober.steps_until_wanted(phase, position.steps_since_start)
        recorder.steps_until_review = max(1, min(each for each in (gap, to_window, to_probe) if each is not None))
        recorder.steps_after_a_surprise = schedule.CLOSE_GAP_STEPS if self.schedule.was_quiet else None
        recorder.review_at = self.clock() + schedule.LONGEST_GAP_SECONDS
        recorder.observer = self.tracer if to_window == 0 else None

    def position(self, phase: Phase) -> Position:
        return self.state.position(phase)

    def connected_runtime(self) -> Runtime:
        """A script may import the runtime, or start it, as late as in its first step."""
        if not self._has_located:
            is_absent = type(runtime := self.recorder.runtime) is Runtime
            self._use(connect(self.faults, self.options.profiling_runtime) if is_absent else runtime)
        return self.recorder.runtime

    def _meet_the_model(self, models: Sequence[object], batch: object) -> None:
        """A hand-written loop shows its model and its device only with its first batch."""
        with self.faults.guard("noting the model's settings"):
            self.setup.settings = {**self.setup.settings, **model_settings(models)}
        devices, wanted = accelerators_in_use(models, batch, self.faults), self.options.profiling_runtime
        if devices and (devices[0].type != "xla" or self.setup.runtime is RuntimeName.TORCH):
            self.setup.model_device = devices[0].type
            self.recorder.runtime.end()
            self._use(connect(self.faults, wanted, devices))

    def _use(self, runtime: Runtime) -> None:
        self.recorder.attach(runtime)
        self.setup.runtime, self._has_located = runtime.name, runtime.is_started()
        if self._has_located:
            self.publisher.use_topology(locate(runtime, self._trainer_place, self.faults).topology)
            self.setup.topology = self.publisher.rates.topology

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Around all work beyond recording. It keeps our faults in, and keeps out signals and our own probe."""
        was_busy, self.is_busy = self.is_busy, True
        try:
            self.prober.pause()
            yield
        except Exception as error:
            self.break_down(error)
        finally:
            self.is_busy = was_busy
            if not was_busy:
                if self.recorder.spent_on is self.recorder.loop.phase:
                    self.prober.resume()
                waiting, self.when_free = self.when_free, None
                if waiting is not None:
                    waiting()

    def break_down(self, error: Exception) -> None:
        """Stop measuring, and keep what has been measured."""
        raise_if_not_ours(error)
        if self.is_measuring:
            self.is_measuring = False
            self.faults.failed(MEASURING, error)
            self.prober.stop()
            self.recorder.stop_counting()
            with ignoring_our_errors():
                self.tracer.stop(wait=False)

    def _read_repaired(self, batch: object) -> BatchShape:
        assert self.repair is not None
        return without_added_rows(self.batches.quickest(batch), self.repair.take_batch(self.recorder.loop.phase))

    def _read_memory(self, measured: Measured) -> None:
        """An evaluation that collects its outputs is no leak, so only training shows growth."""
        runtime, evidence = self.recorder.runtime, self.diagnosis.evidence[Phase.TRAIN]
        if measured.steps and "reading memory" not in self.faults:
            with self.faults.guard("reading memory"):
                device = runtime.memory()
                memory = Memory(device.used_bytes, device.peak_bytes, device.limit_bytes, self._host_memory())
                self.publisher.memory = evidence.memory = memory
                evidence.memory_rescues = runtime.memory_rescues()
                if self.recorder.loop.phase is measured.steps[-1].phase is Phase.TRAIN:
                    evidence.add_memory(memory)

    def _warn_of_gaps(self) -> None:
        ledger, cutter = self.state.ledger, self.state.cutter
        training, evaluation = ledger.training.totals, ledger.evaluation.totals
        if (training.without_counters or evaluation.without_counters) and not cutter.launches_uncounted:
            message = "torch_xla's counters were cleared, so counts leave out some steps. Rates still hold."
            self.faults.warn("counters", message)
        if (training.without_samples or evaluation.without_samples) and self.options.batch_size_fn is None:
            why = "a batch's size cannot be told from its shapes"
            if cutter.disagreement and cutter.disagreement[1] is not None:
                why = "the loader puts {} samples in a batch, but its shapes show {}".format(*cutter.disagreement)
            self.faults.warn(COUNTING_SAMPLES, f"{why}, so samples are not counted: pass batch_size_fn.")


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
