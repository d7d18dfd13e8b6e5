"""One file, understood: its devices, steps and parts as sets of time, from which every figure is taken."""

from functools import cached_property

import numpy as np

from xla_callbacks.schema.names import EVAL_MARKER, Part
from xla_callbacks.schema.trace import Attribution, Framework
from xla_callbacks.traces import host
from xla_callbacks.traces.devices import find_devices
from xla_callbacks.traces.inferred_steps import steps_from_programs, steps_from_the_host
from xla_callbacks.traces.intervals import Intervals
from xla_callbacks.traces.landmarks import FROM_DEVICE, LAUNCHES, TO_DEVICE, Landmarks
from xla_callbacks.traces.program_runs import ProgramRuns
from xla_callbacks.traces.programs import Programs
from xla_callbacks.traces.recording import FIRST, LAST, RecordingSigns
from xla_callbacks.traces.steps import NO_STEPS, Steps, attribute, find_markers
from xla_callbacks.traces.table import Ints, Mask, Trace


class Capture:
    """The devices, steps and host parts that one file recorded. Times are picoseconds."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.landmarks = Landmarks(trace)
        self.programs = Programs(trace.programs)
        self.devices = find_devices(trace, self.landmarks, self.programs)
        self.working = Intervals.union(device.working for device in self.devices) if self.devices else None
        markers = find_markers(trace, self.landmarks)
        self.thread = host.training_thread(trace, self.landmarks, markers)
        parts = host.host_parts(trace, self.landmarks, markers, self.thread, self.working)
        known_start, known_end = self._known_time(parts)
        self.start, self.end = self._recorded_time(known_start, known_end, markers, parts)
        self.missed = (self.start - known_start, known_end - self.end)  # when only the host was recorded
        self.steps = markers.within(self.start, self.end) or self._inferred_steps()
        self.left_out_markers = len(markers) - (0 if self.steps.is_inferred else len(self.steps))
        self.parts = {part: time & self.window for part, time in parts.items()}
        if trace.is_eager and self.steps.is_inferred:
            self.parts[Part.TRACING] |= self.steps.time - Intervals.union(self.parts.values())
        self.parts[Part.OTHER] = self.window - Intervals.union(self.parts.values())
        self.to_device = host.Copies.find(trace, self.landmarks, TO_DEVICE)
        self.from_device = host.Copies.find(trace, self.landmarks, FROM_DEVICE)
        self.compiles = host.find_compiles(trace, self.landmarks, self.steps)

    def _known_time(self, parts: dict[Part, Intervals]) -> tuple[float, float]:
        """From the first work that we recognise to the last. A capture by hand has dead time around that."""
        known = [time for time in (self.working, *parts.values()) if time]
        if known:
            return min(float(time.starts[0]) for time in known), max(float(time.ends[-1]) for time in known)
        return (float(self.trace.start.min()), float(self.trace.end.max())) if len(self.trace) else (0.0, 0.0)

    def _recorded_time(
        self, start: float, end: float, markers: Steps, parts: dict[Part, Intervals]
    ) -> tuple[float, float]:
        if not self.working or self.devices[0].is_cpu:  # a CPU's ops are recorded with the host's events
            return start, end
        launches = self.trace.start[self.landmarks.acts(LAUNCHES, track=markers.track)]
        dropped_until = self.trace.end[self.landmarks.rows("dropped")].max(initial=-np.inf)
        signs = RecordingSigns(end - start, markers, parts, launches, self.program_runs, dropped_until)
        first, last = float(self.working.starts[0]), float(self.working.ends[-1])
        return first if signs.was_missed(start, first, FIRST) else start, last if signs.was_missed(
            last, end, LAST
        ) else end

    def _inferred_steps(self) -> Steps:
        steps = steps_from_programs(self.program_runs, self.devices[self._busiest]) if self.devices else NO_STEPS
        return (steps or steps_from_the_host(self.trace, self.landmarks)).within(self.start, self.end)

    @property
    def _busiest(self) -> int:
        return int(np.argmax([device.working.length for device in self.devices]))

    @cached_property
    def program_runs(self) -> ProgramRuns:
        """Those of the busiest device."""
        return ProgramRuns.on(self.trace, self.devices[self._busiest])

    @property
    def window(self) -> Intervals:
        return Intervals.between(self.start, self.end)

    @property
    def length(self) -> float:
        return self.end - self.start

    @cached_property
    def host_busy(self) -> Intervals:
        return Intervals.union(self.parts[part] for part in host.BUSY_PARTS)

    @cached_property
    def attributions(self) -> list[tuple[Ints, Attribution]]:
        """For each device, the step of each op and how it was found. Empty without steps."""
        return [attribute(self.trace, self.landmarks, self.steps, device) for device in self.devices if self.steps]

    @cached_property
    def usual_steps(self) -> Ints:
        """The indices of the steps that the figures for one step are about: training's, if there are any."""
        training = np.flatnonzero([name != EVAL_MARKER for name in self.steps.names])
        return training if len(training) else np.arange(len(self.steps))

    @cached_property
    def in_usual_steps(self) -> list[Mask]:
        """For each device, which of its ops those steps launched. Empty without steps."""
        is_usual = np.zeros(len(self.steps) + 1, bool)
        is_usual[self.usual_steps] = True
        return [is_usual[step] for step, _ in self.attributions]

    @cached_property
    def work_per_step(self) -> list[float]:
        """For each device, its mean working time for one of those steps. Empty without steps."""
        times = []
        for device, chosen in zip(self.devices, self.in_usual_steps, strict=False):
            ops = device.ops
            working = device.working if chosen.all() else Intervals.covering(ops.start[chosen], ops.finish[chosen])
            times.append(working.length / len(self.usual_steps))
        return times

    @property
    def framework(self) -> Framework | None:
        if len(self.landmarks.rows("barrier", "launch", "graph_compile")):
            return Framework.TORCH_XLA
        if self.trace.is_eager:
            return Framework.TORCH
        return Framework.JAX if len(self.landmarks.rows("jax_call")) else None

    @property
    def shows_tpu(self) -> bool:
        runtime = self.landmarks.rows("tpu_runtime", "put_tpu", "put_tpu_done", "get_tpu", "get_tpu_done")
        return len(runtime) > 0 or any("/device:TPU" in process for process in self.trace.process_stats)
