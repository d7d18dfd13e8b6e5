"""From trace files to the document that docs/trace-analysis.md describes."""

import contextlib
import gc
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import fmean

from xla_callbacks.base.text import counted, duration
from xla_callbacks.base.thresholds import Thresholds
from xla_callbacks.diagnosis.advice.catalogue import worded
from xla_callbacks.diagnosis.traces.evidence import HostEvidence
from xla_callbacks.diagnosis.traces.rules import host_findings
from xla_callbacks.diagnosis.traces.verdict import verdict
from xla_callbacks.schema.findings import Finding, in_order
from xla_callbacks.schema.names import EVAL_MARKER, Kind, Phase, RuntimeName, Trainer
from xla_callbacks.schema.trace import OpClass, TraceAnalysis, known_mean
from xla_callbacks.traces.buffers import PROGRAMS, largest_programs
from xla_callbacks.traces.capture import Capture
from xla_callbacks.traces.device_figures import device_figures
from xla_callbacks.traces.figures import clipped, rounded, seconds
from xla_callbacks.traces.host_figures import GAPS, host_figures, idle_gaps, step_figures, step_work
from xla_callbacks.traces.memory import memory_figures
from xla_callbacks.traces.notes import notes_on
from xla_callbacks.traces.op_kinds import CLASSES
from xla_callbacks.traces.rankings import Rankings
from xla_callbacks.traces.readers.files import TraceFile, find_files
from xla_callbacks.traces.table import as_number
from xla_callbacks.traces.timeline import timeline

TRACED_STEPS = 1000
ALLOCATORS = 16
NOTES = 20
CLOCK_SKEW_SECONDS = 60  # between the hosts of one job
_COLLECTIVE = CLASSES.index(OpClass.COLLECTIVE)


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """An analysis makes many objects and no cycles, so the garbage collector would take a tenth of its time in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collecting()
def analyse_traces(
    paths: Sequence[str],
    *,
    thresholds: Thresholds = Thresholds(),
    progress: Callable[[int, int], None] | None = None,
    device_kind: str | None = None,
    trainer: Trainer = Trainer.LOOP,
    runtime: RuntimeName = RuntimeName.XLA,
    on_capture: Callable[[Capture], None] | None = None,
) -> TraceAnalysis:
    """Analyse trace files or folders, local or by fsspec URL, as one capture.

    `progress` is called with the bytes done and the bytes in all. `device_kind` is the hardware of the run, if the
    caller knows it, and advice is worded for `trainer` and `runtime`. `on_capture` is shown each file while its events
    are in memory. Input that cannot be used raises `InputError`.
    """
    files, notes = find_files(paths)
    merged = _MergedFiles(thresholds, on_tpu="TPU" in (device_kind or "").upper())
    total, done = sum(file.size for file in files), 0

    def advance(before: int, size: int, share: float) -> None:
        if progress:
            progress(before + int(size * min(share, 1)), total)

    for file in files:  # one at a time, so that a pod needs no more memory than a host
        advance(done, file.size, 0)
        capture = Capture(file.read(partial(advance, done, file.size)))
        merged.add(file, capture)
        if on_capture:
            on_capture(capture)
        del capture
        done += file.size
    advance(total, 0, 0)
    return merged.finish(notes, trainer, runtime)


class _MergedFiles:
    """The figures of the files so far, without their events."""

    def __init__(self, thresholds: Thresholds, *, on_tpu: bool) -> None:
        self._thresholds = thresholds
        self._on_tpu = on_tpu
        self._analysis = TraceAnalysis()
        self._rankings = Rankings()
        self._step_numbers: set[tuple[int, ...]] = set()
        self._recorded: list[tuple[float, float]] = []
        self._notes: dict[str, list[str]] = defaultdict(list)  # the hosts to which each applies

    def add(self, file: TraceFile, capture: Capture) -> None:
        name = self._name(file, capture)
        analysis, host = self._analysis, host_figures(capture, name, file.rank, file.name)
        devices = [device_figures(capture, index, name) for index in range(len(capture.devices))]
        work = step_work(capture)
        for device, (working, by_class) in zip(devices, work, strict=False):
            device.step_busy_seconds = [seconds(time) for time in working]
            device.step_collective_seconds = [seconds(time) for time in by_class[:, _COLLECTIVE]]
        if not analysis.hosts:
            analysis.steps, analysis.timeline = step_figures(capture, work), timeline(capture, name)
        analysis.hosts.append(host)
        analysis.devices += devices
        analysis.idle_gaps += idle_gaps(capture, name)
        rankings, allocators = Rankings.of(capture), memory_figures(capture.trace, name)
        runs = Counter({name: 1 for device in capture.devices for name in device.programs if name})
        runs |= capture.program_runs.counts() if runs else Counter()
        programs, unreadable = largest_programs(capture.programs.all, runs or None)
        self._rankings.merge(rankings)
        analysis.memory += allocators
        known = {(program.name, program.peak_bytes) for program in analysis.programs}  # hosts run the same ones
        analysis.programs += [program for program in programs if (program.name, program.peak_bytes) not in known]
        ops, on_tpu = rankings.top_ops(), self._on_tpu or capture.shows_tpu
        evidence = HostEvidence(host, devices, capture.compiles, ops, allocators, programs, on_tpu, self._thresholds)
        analysis.findings += host_findings(evidence)
        self._remember_when(capture)
        for note in notes_on(capture, devices, ops, unreadable):
            self._notes[clipped(note, 300)].append(name)

    def _name(self, file: TraceFile, capture: Capture) -> str:
        name = clipped(capture.trace.host or file.stem or file.name, 60)
        if file.rank is not None and capture.trace.host:
            name = f"{name} rank {file.rank}"
        taken = [host.name for host in self._analysis.hosts]
        return f"{name} ({len(taken) + 1})" if name in taken else name

    def _remember_when(self, capture: Capture) -> None:
        steps = list(zip(capture.steps.numbers, capture.steps.names, strict=True))
        numbers = tuple(n for n, name in steps if name != EVAL_MARKER) or tuple(capture.steps.numbers)
        self._step_numbers.add(numbers)
        stats = capture.trace.process_stats.get("Task Environment", {})
        start, stop = (as_number(stats.get(f"profile_{edge}_time")) / 1e9 for edge in ("start", "stop"))
        if start <= stop:
            self._recorded.append((start, stop))

    def finish(self, notes: list[str], trainer: Trainer, runtime: RuntimeName) -> TraceAnalysis:
        analysis, rankings = self._analysis, self._rankings
        fractions = [device.busy_fraction for device in analysis.devices if device.busy_fraction is not None]
        analysis.findings = [worded(finding, trainer, runtime) for finding in _once_each(analysis.findings)]
        analysis.steps_inferred = any(host.steps_inferred for host in analysis.hosts)
        step_seconds = known_mean(host.step_seconds for host in analysis.hosts)
        analysis.step_seconds = None if step_seconds is None else round(step_seconds, 9)
        analysis.programs = sorted(analysis.programs, key=lambda program: -program.peak_bytes)[:PROGRAMS]
        analysis.notes = [*(clipped(note, 400) for note in notes), *self._mismatches(), *self._host_notes()][:NOTES]
        analysis.traced_steps = sorted(set().union(*self._step_numbers))[:TRACED_STEPS]
        analysis.seconds = max(host.seconds for host in analysis.hosts)
        analysis.device_busy_fraction = rounded(fmean(fractions)) if fractions else None
        analysis.classes, analysis.categories = rankings.classes(), rankings.categories()
        analysis.top_ops, analysis.framework_ops = rankings.top_ops(), rankings.framework_ops()
        analysis.scopes, analysis.host_ops = rankings.scopes(), rankings.host_ops()
        analysis.idle_gaps = sorted(analysis.idle_gaps, key=lambda gap: -gap.seconds)[:GAPS]
        analysis.memory = sorted(analysis.memory, key=lambda allocator: -allocator.traced_peak_bytes)[:ALLOCATORS]
        analysis.verdict = verdict(analysis)
        return analysis

    def _mismatches(self) -> Iterator[str]:
        if len(self._step_numbers) > 1 and not self._analysis.steps_inferred:
            yield "The files hold different steps, and are merged as if they were hosts of one capture."
        if self._recorded:
            apart = max(start for start, _ in self._recorded) - min(stop for _, stop in self._recorded)
            if apart > CLOCK_SKEW_SECONDS:
                yield f"The files were recorded {duration(apart)} apart, so they may not be of one capture."

    def _host_notes(self) -> Iterator[str]:
        for note, hosts in self._notes.items():
            others = f" and {counted(len(hosts) - 3, 'other')}" if len(hosts) > 3 else ""
            yield note if len(hosts) >= len(self._analysis.hosts) else f"{', '.join(hosts[:3])}{others}: {note}"


def _once_each(findings: list[Finding]) -> list[Finding]:
    """The worst host's finding speaks for all hosts that have the same."""
    worst: dict[tuple[Kind, Phase, str], Finding] = {}
    for finding in in_order(findings):
        details = worst.setdefault(finding.identity, finding).details
        details["hosts"] = details.get("hosts", 0) + 1
    return list(worst.values())
