"""The life of a run around its session: its start, its threads, SIGTERM, and its end."""

import atexit
import os
import platform
import threading
import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from xla_callbacks.base import flags
from xla_callbacks.base.faults import Faults
from xla_callbacks.base.options import Options
from xla_callbacks.diagnosis.environment import findings_of_run
from xla_callbacks.machine.packages import versions
from xla_callbacks.runtime.connect import locate
from xla_callbacks.schema.findings import Finding
from xla_callbacks.schema.names import Status
from xla_callbacks.schema.run import Failure, Summary
from xla_callbacks.session import ending, last_words
from xla_callbacks.session.context import Context, Logger
from xla_callbacks.session.events import Events
from xla_callbacks.session.process_clock import ProcessClock
from xla_callbacks.session.recorder import Clocks
from xla_callbacks.session.runtime_choice import choose_runtime
from xla_callbacks.session.session import Session
from xla_callbacks.session.summary import summarise
from xla_callbacks.session.termination import SignalEffect, Termination
from xla_callbacks.session.watchdog import Watchdog
from xla_callbacks.storage.layout import DEFAULT_FOLDER
from xla_callbacks.storage.writer import RunWriter

_HURRIED_SECONDS = 5.0
_STEPS_TO_OBEY_SIGTERM = 3  # a script that trains on for longer has survived it


class LiveRun:
    """One attempt of one rank, from its first step until its folder is closed."""

    def __init__(self, options: Options, context: Context) -> None:
        created = time.perf_counter()
        flags.note_trainer_seen()
        last_words.take_back()
        self.faults = faults = Faults()
        runtime = choose_runtime(options, context, faults)
        placement = locate(runtime, context.place, faults)
        self._has_begun = False  # the writer's thread starts first
        self._writer = RunWriter(
            os.fspath(options.profiling_dir or os.path.join(context.folder, DEFAULT_FOLDER)),
            rank=placement.rank,
            host=platform.node(),
            main=placement.rank == 0,
            faults=faults,
            summarise=self.summary,
            on_capture=lambda request: self.session.tracer.request(request.first_step, request.steps),
            traces_kept=options.profiling_max_traces,
            progress=lambda: self._watchdog.progress() if self._has_begun else None,
        )
        clocks = Clocks(time.perf_counter, time.thread_time)
        self.session = Session(options, context, runtime, placement, self._writer, faults, clocks)
        self.recorder, self.events = self.session.recorder, Events(self.session)
        self.is_finished = False
        self._status = Status.RUNNING
        self._failure: Failure | None = None
        self._signalled_in_step: int | None = None
        self._is_saving = False
        self._out_of_memory: list[Finding] = []
        self._watchdog = Watchdog(self.session, self._on_stall)
        self._termination = Termination(self._on_sigterm, self._save_from_thread, lambda: self._is_saving)
        self._started_at, self._pid, self._thread = time.time(), os.getpid(), threading.get_ident()
        self._host, self._versions = platform.node(), versions()
        self._environment_findings = self._judge_environment()
        self._server = self._start_server()
        self._clock = ProcessClock(self.session, created)
        self._begin()

    @property
    def location(self) -> str:
        """The run folder, without credentials."""
        return self._writer.location

    def summary(self) -> Summary:
        """As of the last review. Any thread may ask."""
        summary = replace(
            self._clock.added_to(summarise(self.session, [*self._environment_findings, *self._out_of_memory])),
            status=Status.TERMINATED if self._status is Status.RUNNING and self._is_terminated() else self._status,
            error=self._failure,
            started_at=self._started_at,
            host=self._host,
            versions=self._versions,
        )
        summary = self._writer.stamp(summary)
        if any(trace.analysis for trace in summary.traces):
            with self.faults.guard("analysing the trace"):
                from xla_callbacks.diagnosis.traces.enrich import with_trace_findings

                return with_trace_findings(summary, self.session.options.thresholds)
        return summary

    def current_summary(self) -> Summary:
        if not self.is_finished and threading.get_ident() == self._thread:
            self.events.catch_up()
        return self.summary()

    def finish(self, error: BaseException | None = None) -> None:
        """Close the partial window and the trace, and write the run folder.

        An error of the last graphs comes to light here. It ends the run as failed, and is raised.
        """
        if self.is_finished or os.getpid() != self._pid:
            return
        self.is_finished, is_terminated = True, self._is_terminated()
        step = self._watchdog.trainer_step() + (self.recorder.training.due is not None)
        is_hurried = is_terminated or isinstance(error, KeyboardInterrupt)
        atexit.unregister(self._at_exit)
        try:
            self._watchdog.stop(was_stopped=error is not None or is_terminated)
            self.events.close(wait=error is None and not is_hurried)
        except BaseException as late_error:
            error = error or late_error
            self.events.close(wait=False)
            raise
        finally:
            status = ending.status_after(error)
            self._status = Status.TERMINATED if is_terminated else status
            if error is not None and self._status is not Status.FINISHED:
                self._explain(error, step)
                self._failure = ending.failure(error, step, self.session, ran_out_of_memory=bool(self._out_of_memory))
            self._close_folder(is_hurried=is_hurried)

    def reopen(self, loggers: Sequence[Logger]) -> bool:
        """Take an evaluation that follows the end of the run. Returns False if that cannot be done."""
        if self.is_finished and self.session.is_measuring and os.getpid() == self._pid:
            self.session.publisher.announcer.loggers, self._status = loggers, Status.RUNNING
            self.is_finished, self._thread = False, threading.get_ident()
            self._clock.resume()
            self.events.reopen()
            self._writer.reopen()
            self._begin()
        return not self.is_finished

    def print_closing(self) -> None:
        with self.faults.guard("the closing summary"):
            self.session.publisher.announcer.print_closing(self.summary(), self.location)

    def _begin(self) -> None:
        self._watchdog.start()
        self._has_begun = True
        self._writer.changed(urgent=True)
        atexit.register(self._at_exit)
        with self.faults.guard("saving on SIGTERM"):
            self._termination.install()

    def _explain(self, error: BaseException, step: int) -> None:
        with self.faults.guard("explaining the error"):
            if finding := last_words.out_of_memory(error, step, self.session):
                self._out_of_memory = [finding]
                if finding.kind not in self.session.options.profiling_silence:
                    last_words.say_after_the_traceback(finding)

    def _close_folder(self, *, is_hurried: bool) -> None:
        session, writer = self.session, self._writer
        self._clock.begin_closing()
        try:
            with self.faults.guard("closing the run"), session.busy():
                writer.changed(urgent=True)
                writer.wait_for_local_copy()  # so that the page knows the attempt and the traces
                if not is_hurried:
                    ending.analyse_own_traces(session, writer)
                if html := ending.write_page(session, writer, self.summary()):
                    session.publisher.announcer.report(html)
                self._clock.stop()
                writer.changed(urgent=True)
                writer.close(hurried=is_hurried)
                self._clock.extend_at_exit(writer.location, self._started_at)
        finally:
            self._clock.stop()
            writer.close(hurried=True)
            self._termination.remove()
            session.publisher.announcer.loggers, self._server = (), None

    def _at_exit(self) -> None:
        """For a loop that nobody closed, or a trainer that tells us nothing of its exception."""
        self.finish(ending.uncaught_error())

    def _is_terminated(self) -> bool:
        since = self._signalled_in_step
        return since is not None and self._watchdog.trainer_step() - since <= _STEPS_TO_OBEY_SIGTERM

    def _on_sigterm(self, effect: SignalEffect, proceed: Callable[[], None]) -> None:
        def save_and_proceed() -> None:
            self._is_saving = True
            try:
                if effect is SignalEffect.ENDS_THE_PROCESS:
                    self.finish()
                elif not self.is_finished:
                    self._save_now(is_last_chance=effect is SignalEffect.MAY_END_THE_PROCESS)
            finally:
                proceed()

        self._signalled_in_step, self._is_saving = self._watchdog.trainer_step(), False
        if threading.get_ident() == self._thread and not self.session.is_busy:
            save_and_proceed()
        else:
            self.session.when_free, self.recorder.review_at = save_and_proceed, 0.0

    def _save_now(self, *, is_last_chance: bool) -> None:
        self.events.save_point(close_window=is_last_chance)
        if is_last_chance:
            ending.write_page(self.session, self._writer, self.summary())
        self._save_from_thread()

    def _save_from_thread(self) -> None:
        if self._signalled_in_step is None:
            self._signalled_in_step = self._watchdog.trainer_step()
        self._writer.changed(urgent=True)
        self._writer.flush(_HURRIED_SECONDS)

    def _on_stall(self, is_new_hang: bool) -> None:
        if is_new_hang and (stall := self.session.stall):
            self.session.publisher.announcer.print_finding(stall)
        self._writer.changed(urgent=is_new_hang)

    def _judge_environment(self) -> list[Finding]:
        with self.faults.guard("checking the environment"):
            return findings_of_run(os.environ, self.session.setup)
        return []

    def _start_server(self) -> object | None:
        port, placement = self.session.options.profiling_server_port, self.session.placement
        if port and placement.is_first_thread:
            with self.faults.guard("the profiler server"):
                return self.recorder.runtime.start_server(port + placement.topology.local_rank)
        return None
