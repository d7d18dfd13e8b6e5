"""What a front end tells a session beside the events of every step, which go straight to the recorder."""

import contextlib
import time
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from xla_callbacks.measure.rates import Flops
from xla_callbacks.schema.names import Mode, Pause, Phase, Trainer, Unit
from xla_callbacks.schema.records import Cut, Ending, LoaderFacts, Notice
from xla_callbacks.session import tracer
from xla_callbacks.session.batches import loader_facts
from xla_callbacks.session.session import Session

_GLANCE_SECONDS = 0.01
_GRACE_SECONDS = 2.0  # for the device, when waiting for it could hang


class Events:
    """None of them raises an error of ours. `sleep` passes time on the session's clock."""

    def __init__(self, session: Session, sleep: Callable[[float], None] = time.sleep) -> None:
        self._session, self._recorder, self._sleep = session, session.recorder, sleep

    def use_loader(self, loader: object, *, starts_at_first_batch: bool = True, is_alone: bool = True) -> None:
        """The loader of the running phase. It is not alone if a step gets batches from others too."""
        session, phase = self._session, self._recorder.loop.phase
        facts, topology = LoaderFacts(phase), session.setup.topology
        with session.faults.guard("looking at the loader"):
            runtime = session.connected_runtime()
            facts = loader_facts(loader, phase, runtime)
            if facts.copies_in_background:
                runtime.expect_background_copies()
        facts = replace(facts, defines_samples=session.setup.trainer is Trainer.HUGGINGFACE)
        if not starts_at_first_batch:
            facts = replace(facts, batches=None, length=None)
        if not is_alone or (topology.mode is Mode.SPMD and topology.world_size > 1):  # there it may hold only a share
            facts = replace(facts, batch_size=None)
        self._recorder.records.append(facts)
        session.setup.loaders[phase] = facts
        if phase is Phase.TRAIN:
            self.note(device_loader=facts.copies_in_background, num_workers=facts.workers)

    def note(self, **settings: object) -> None:
        """Settings that only become known once the loop runs."""
        self._session.setup.settings = {**self._session.setup.settings, **settings}

    def estimate_flops(self, of_batch: Callable[[], float]) -> None:
        """The trainer's own estimate for a batch like the last, for when the user has given none."""
        publisher, tokens = self._session.publisher, self._session.batches.latest.tokens
        with self._session.faults.guard("estimating FLOPs"):
            if publisher.rates.flops is None and tokens and (flops := of_batch()):
                publisher.rates = replace(publisher.rates, flops=Flops(Unit.TOKENS, flops / tokens, is_estimated=True))

    def section(self, name: str | None) -> None:
        """Name what the step does from now on, in the trace."""
        with self._session.faults.guard(tracer.PART):
            self._session.tracer.section(name)

    def begin_loop(self, seconds_ago: float = 0.0) -> None:
        """An epoch or an evaluation begins, and has been starting its loader for that long."""
        with self._session.busy():
            self._recorder.begin_loop(seconds_ago)

    def reading(self) -> Cut | None:
        """For a loop that has been left, while it is not yet known how."""
        with self._session.busy():
            self._recorder.is_idle = True
            return self._recorder.reading()
        return None

    def end_unseen_step(self, ending: Ending) -> None:
        """A step has gone on, or has ended, outside any loop."""
        with self._guard():
            self._recorder.resume_step()
            self._recorder.step_end(ending)
            self._recorder.end_loop(self._recorder.reading(), is_epoch=False)

    def end_epoch(self, left_at: Cut | None = None) -> None:
        with self._guard():
            self._recorder.end_loop(left_at)
        with self._session.busy():
            self._recorder.review_at = 0.0
            self._session.schedule.run_rules_next_time()

    def pause_begin(self, kind: Phase | Pause, seconds_ago: float = 0.0) -> None:
        """`kind` is `Phase.EVAL` for an evaluation."""
        session = self._session
        with self._guard():
            self._recorder.settle()
        with session.busy():
            session.tracer.before_pause()
            self._recorder.pause_begin(kind, seconds_ago)
            if kind is Phase.EVAL and session.is_measuring:
                session.prober.stop()
                session.plan()

    def pause_end(self) -> None:
        session, recorder = self._session, self._recorder
        with session.busy():
            if recorder.spent_on is not Phase.EVAL or not session.is_measuring:
                recorder.pause_end()
                return
            recorder.settle(even_if_late=True)
            session.process()
            session.prober.stop()
            session.tracer.end_evaluation()
            recorder.pause_end()
            session.process(run_rules=True)
            recorder.review_at = 0.0  # the device may not have finished it yet
            session.schedule.run_rules_next_time()

    def catch_up(self) -> None:
        """Take in the steps that the device has finished, or finishes in a moment."""
        if self._session.is_measuring and not self._session.is_busy:
            with self._session.busy():
                self._recorder.settle()
                self._process_for(_GLANCE_SECONDS)

    def save_point(self, *, close_window: bool) -> None:
        """The job may be killed at any moment, or it may go on."""
        if self._session.is_measuring:
            with self._session.busy():
                self._recorder.settle()
                self._session.process()
                self._session.tracer.stop(wait=False)
                self._recorder.records += [Notice.WINDOW_ENDS] * close_window
                self._process_for(_GRACE_SECONDS)

    def close(self, *, wait: bool) -> None:
        """After an error the device is not waited for: it may be stuck in a collective."""
        session, recorder = self._session, self._recorder
        session.is_closing, session.tracer.may_wait = True, wait
        session.prober.stop()
        if not session.is_measuring:
            return
        with session.busy():
            recorder.settle_for_good()
            self._process_for(0.0 if wait else _GRACE_SECONDS)
            session.tracer.stop(wait=wait)
            recorder.finish()
            if wait and session.state.clock.backlog:
                recorder.runtime.wait_for_device()
            idle_at = session.clock()
            self._process_for(_GLANCE_SECONDS)  # the last timestamp comes a moment after the device is done
            recorder.records.append(Notice.TRAINING_ENDS)
            session.process(device_idle_at=idle_at)

    def reopen(self) -> None:
        """An evaluation follows the end of the run."""
        session = self._session
        session.is_closing, session.tracer.may_wait = False, True
        session.diagnosis.evidence[Phase.EVAL].is_final = False
        with session.busy():
            self._recorder.runtime.begin()
            self._recorder.runtime.events()  # what ran in between is not ours
            self._recorder.records.append(Notice.RECORDING_RESUMES)

    def _process_for(self, patience: float) -> None:
        session, until = self._session, self._session.clock() + patience
        session.process(run_rules=True)
        while session.state.clock.backlog and session.clock() < until:
            self._sleep(0.001)
            session.process(run_rules=True)

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        """For recording that may end a step, and so lead to a review."""
        try:
            yield
        except Exception as error:
            self._session.break_down(error)
