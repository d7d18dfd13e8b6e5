"""One file, understood: its devices, steps and parts as sets of time, from which every figure is taken."""

from functools import cached_property

from xla_callbacks.schema.names import Part
from xla_callbacks.schema.trace import Attribution
from xla_callbacks.traces import host
from xla_callbacks.traces.devices import find_devices
from xla_callbacks.traces.intervals import Intervals
from xla_callbacks.traces.landmarks import FROM_DEVICE, TO_DEVICE, Landmarks
from xla_callbacks.traces.steps import attribute, find_steps
from xla_callbacks.traces.table import Ints, Trace


class Capture:
    """The devices, steps and host parts that one file recorded."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.landmarks = Landmarks(trace)
        self.devices = find_devices(trace, self.landmarks)
        self.steps = find_steps(trace, self.landmarks)
        self.thread = host.training_thread(trace, self.landmarks, self.steps)
        self.to_device = host.Copies.find(trace, self.landmarks, TO_DEVICE)
        self.from_device = host.Copies.find(trace, self.landmarks, FROM_DEVICE)
        self.compiles = host.find_compiles(trace, self.landmarks, self.steps)
        self.working = Intervals.union(device.working for device in self.devices) if self.devices else None
        self.parts = host.host_parts(trace, self.landmarks, self.steps, self.thread, self.working)
        self.start, self.end = self._window()
        self.parts[Part.OTHER] = self.window - Intervals.union(self.parts.values())

    def _window(self) -> tuple[float, float]:
        """From the first work that we recognise to the last. A capture by hand has dead time around that."""
        known = [time for time in (self.working, *self.parts.values()) if time]
        if known:
            return min(float(time.starts[0]) for time in known), max(float(time.ends[-1]) for time in known)
        return (float(self.trace.start.min()), float(self.trace.end.max())) if len(self.trace) else (0.0, 0.0)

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

    @property
    def shows_tpu(self) -> bool:
        runtime = self.landmarks.rows("tpu_runtime", "put_tpu", "put_tpu_done", "get_tpu", "get_tpu_done")
        return len(runtime) > 0 or any("/device:TPU" in process for process in self.trace.process_stats)
