"""What every front end shares: its options, its run, `summary()`, and how it shows in a notebook."""

import contextlib
import dataclasses
import importlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from xla_callbacks.base.faults import Faults
from xla_callbacks.base.options import Options, resolve
from xla_callbacks.probes import notebook
from xla_callbacks.schema import codec
from xla_callbacks.schema.names import FigureName, Pause, Phase
from xla_callbacks.schema.run import Summary, Throughput
from xla_callbacks.session.context import Context
from xla_callbacks.session.host_batches import HostBatches
from xla_callbacks.session.lifecycle import LiveRun
from xla_callbacks.storage.layout import SUMMARY

_NO_RUN = "no run has begun in this process; to see one in spawned processes, set profiling_dir"


class FrontEnd:
    """The base of `Profiler` and of each trainer's callback."""

    _injected = False  # by the launcher
    _repair: Any = None  # with `xla_repair`, what a front end has loaded for it; its `run` is a `RepairSource`
    _sampler: HostBatches | None = None  # of the running or the coming run

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = resolve(options)
        reserve_cache(self._options)
        self._created_at = time.time()
        self._run: LiveRun | None = None  # while it lasts
        self._last_run: LiveRun | None = None
        self._unannounced: LiveRun | None = None  # until its closing summary is printed
        self._joinable_in: object = None  # the last run's folder, unless that run has failed
        self._told: set[object] | None = None  # the news of the run that an evaluation has joined

    def summary(self) -> dict[str, Any]:
        """The latest run's `summary.json` as a dict, up to the last step that the device has finished."""
        if self._last_run is not None:
            return codec.as_dict(self._last_run.current_summary())
        nothing_yet = Summary(steps=0, samples=0, throughput=Throughput(), absent={FigureName.THROUGHPUT: _NO_RUN})
        return codec.as_dict(self._summary_of_spawned_run() or nothing_yet)

    def __repr__(self) -> str:
        from xla_callbacks.report.inline import in_a_line

        # As of the last review: a debugger or a log may ask for this in the middle of a step.
        run = self._last_run.summary() if self._last_run else self._summary_of_spawned_run()
        return f"<{type(self).__name__}: {in_a_line(run) if run else _NO_RUN}>"

    def _repr_html_(self) -> str | None:
        """The report on the latest run. Before there is one, a notebook shows `repr`."""
        from xla_callbacks.report.inline import in_a_cell
        from xla_callbacks.report.loaded_run import load_run

        if self._last_run is not None:
            return in_a_cell(codec.checked(self.summary(), Summary), self._last_run.location)
        folder = self._options.profiling_dir
        return load_run(folder)._repr_html_() if folder and self._summary_of_spawned_run() else None

    def __getstate__(self) -> dict[str, Any]:
        """A copy, also one for another process, has the options and no run."""
        return {name: None if name in self._per_run() else value for name, value in vars(self).items()}

    def _per_run(self) -> tuple[str, ...]:
        return "_run", "_last_run", "_unannounced", "_repair", "_sampler"

    def _host_batches(self) -> HostBatches:
        self._sampler = self._sampler or HostBatches()
        return self._sampler

    def _keeps_repairs(self, evaluation_only: bool) -> bool:
        """Whether those of the latest run go on: it still lasts, or an evaluation is about to join it."""
        goes_on = self._run is not None or (evaluation_only and self._joinable_in is not None)
        return goes_on and self._repair is not None

    def _begin(self, context: Callable[[], Context], evaluation_only: bool = False) -> LiveRun | None:
        """Start a run. An evaluation by itself joins the last run instead, so that its summary stays the latest."""
        self._finish()
        with Faults().guard("starting the profiler"):
            known, last = context(), self._last_run
            if self._repair is not None:
                settings = {**known.settings, "xla_repair": True}
                known = dataclasses.replace(known, repair=self._repair.run, settings=settings)
            folder = self._options.profiling_dir or known.folder
            if evaluation_only and folder == self._joinable_in and last is not None and last.reopen(known.loggers):
                self._run, self._told = last, _news(last)
            else:
                silenced = notebook.with_later_versions(self._options.profiling_silence)
                options = dataclasses.replace(self._options, profiling_silence=silenced)
                self._run = self._last_run = LiveRun(options, known)
                self._run.session.accountant.use(self._host_batches())
                self._joinable_in, self._told = folder, None
        return self._run

    def _finish(self, error: BaseException | None = None) -> None:
        """End the run, if there is one."""
        run, self._run = self._run, None
        if run is not None:
            self._unannounced, folder, self._joinable_in = run, self._joinable_in, None
            sampler, self._sampler = self._host_batches(), None
            with run.faults.guard("closing the run"):
                sampler.release()
                run.finish(error)
            if error is None:  # an evaluation that joined a failed run would end it as finished
                self._joinable_in = folder
            else:
                self._told = None

    def _print_closing(self) -> None:
        """After an evaluation that joined a run, only if the last one lacked something."""
        run, self._unannounced = self._unannounced, None
        if run is not None:
            with run.faults.guard("the closing summary"):
                if self._told is None or not _news(run) <= self._told:
                    run.print_closing()

    def _is_spare(self, callbacks: Iterable[object]) -> bool:
        """The launcher's callback stands down beside one of the user's."""
        return self._injected and any(isinstance(other, FrontEnd) and not other._injected for other in callbacks)

    def _section(self, name: str | None) -> None:
        if self._run is not None and self._run.session.tracer.is_recording:
            self._run.events.section(name)

    @contextlib.contextmanager
    def _pause(self, kind: Phase | Pause) -> Iterator[None]:
        run = self._run
        if run is not None:
            run.events.pause_begin(kind)
        try:
            yield
        finally:
            if run is not None and not run.is_finished:
                run.events.pause_end()

    def _summary_of_spawned_run(self) -> Summary | None:
        """After a spawn, the run was a copy's, and only its folder tells of it."""
        try:
            content = Path(os.fspath(self._options.profiling_dir or "\0"), SUMMARY).read_bytes()
            summary = codec.checked(codec.parsed(content), Summary)
        except (OSError, ValueError):
            return None
        return summary if (summary.started_at or 0.0) >= self._created_at else None


def reserve_cache(options: Options) -> None:
    """With `xla_repair`, as early as can be: the first compile decides whether the process has a persistent cache."""
    if options.xla_repair:
        with Faults().guard("the persistent cache"):
            importlib.import_module("xla_callbacks.repair.cache").reserve()


def _news(run: LiveRun) -> set[object]:
    summary = run.summary()
    problems = {(finding.kind, finding.phase) for finding in summary.findings if finding.is_problem}
    return {*problems, *(trace.path for trace in summary.traces)}
