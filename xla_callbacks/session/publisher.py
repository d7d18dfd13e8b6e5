"""Hands a run's windows and findings to the run folder, the user's loggers and the console."""

from collections.abc import Sequence
from typing import Protocol

from msgspec.structs import replace

from xla_callbacks.base.faults import Faults
from xla_callbacks.base.options import Options
from xla_callbacks.measure.ledger import EpochTotals, Period, WindowTotals
from xla_callbacks.measure.rates import Flops, Rates
from xla_callbacks.measure.windows import MAX_WINDOWS, bounded
from xla_callbacks.runtime.protocol import Placement
from xla_callbacks.schema.findings import Finding
from xla_callbacks.schema.names import Phase, Unit
from xla_callbacks.schema.run import Epoch, Memory, Topology, Window
from xla_callbacks.session.announcer import Announcer
from xla_callbacks.session.context import Logger

_MAX_EPOCHS = 100
_PROMPT_WRITES = 10  # the first news is written at once; after that the writer keeps its own pace


class RunStorage(Protocol):
    """Where a session's results are kept. None of these waits."""

    def add_window(self, window: Window) -> None: ...

    def add_trace(self, data: bytes, *, first_step: int, last_step: int, phase: Phase) -> None: ...

    def changed(self, urgent: bool = False) -> None: ...


class Publisher:
    """It keeps the windows and epochs that a summary lists."""

    def __init__(
        self, options: Options, placement: Placement, loggers: Sequence[Logger], storage: RunStorage, faults: Faults
    ) -> None:
        self.announcer = Announcer(loggers, faults, main=placement.rank == 0)
        self.rates = Rates(placement.topology, _given_flops(options))
        self.memory = Memory()  # the latest reading
        self.windows: tuple[Window, ...] = ()
        self.epochs: tuple[Epoch, ...] = ()
        self._storage, self._data_parallel_size = storage, options.throughput_data_parallel_size
        self._news = 0
        self.use_topology(placement.topology)

    def use_topology(self, topology: Topology) -> None:
        topology = replace(topology, data_parallel_size=self._data_parallel_size or topology.data_parallel_size)
        self.rates = replace(self.rates, topology=topology)

    def periods(self, periods: Sequence[Period]) -> None:
        rates, announcer = self.rates, self.announcer
        for period in periods:
            if isinstance(period, WindowTotals):
                self._keep(rates.window(period, self.memory))
            elif isinstance(period, EpochTotals):
                self.epochs = (*self.epochs[1 - _MAX_EPOCHS :], rates.epoch(period))
        for period in periods if announcer.has_listeners else ():
            metrics = rates.metrics(period, self.memory)
            announcer.metrics(metrics, period.logger_step, with_findings=isinstance(period, WindowTotals))
        if periods:
            self._note_news()

    def unsaid(self, findings: Sequence[Finding]) -> list[Finding]:
        return [finding for finding in findings if finding.is_problem and not self.announcer.has_said(finding)]

    def findings(self, findings: list[Finding], logger_step: int, *, to_console: bool) -> None:
        if self.announcer.findings(findings, logger_step, console=to_console):
            self._note_news()

    def _keep(self, window: Window) -> None:
        self._storage.add_window(window)
        windows = [*self.windows, window]
        # With room to spare, so that merging is seldom.
        self.windows = tuple(bounded(windows, MAX_WINDOWS * 3 // 4) if len(windows) >= MAX_WINDOWS else windows)

    def _note_news(self) -> None:
        self._news += 1
        self._storage.changed(urgent=self._news <= _PROMPT_WRITES)


def _given_flops(options: Options) -> Flops | None:
    if options.throughput_flops_per_sample:
        return Flops(Unit.SAMPLES, options.throughput_flops_per_sample)
    return Flops(Unit.TOKENS, options.throughput_flops_per_token) if options.throughput_flops_per_token else None
