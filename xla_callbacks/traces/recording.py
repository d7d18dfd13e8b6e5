"""When the devices were being recorded. Outside that time, a device that shows no op need not have been idle."""

from dataclasses import dataclass

import numpy as np

from xla_callbacks.schema.names import Part
from xla_callbacks.traces.intervals import Intervals
from xla_callbacks.traces.program_runs import ProgramRuns
from xla_callbacks.traces.steps import Steps
from xla_callbacks.traces.table import Floats

FIRST, LAST = 0, -1
NOTICEABLE_FRACTION = 0.02  # of a trace


@dataclass(frozen=True)
class RecordingSigns:
    """What tells whether the time before the first op, or after the last, was recorded. No trace states it."""

    known_length: float  # of all that the host and the devices did
    markers: Steps
    parts: dict[Part, Intervals]
    launches: Floats  # when the host started each program
    runs: ProgramRuns
    dropped_until: float  # the end of the last report of dropped events

    def was_missed(self, start: float, end: float, edge: int) -> bool:
        """Whether to leave out the time from `start` to `end`, which lies before (`FIRST`) or after all ops."""
        time = Intervals.between(start, end)
        if not time or self.parts[Part.COMPILE].shared(time) > time.length / 2:
            return False
        if self.runs.lacks_ops(edge) or (edge == LAST and self.dropped_until > start):
            return True
        launches = int(np.count_nonzero((start <= self.launches) & (self.launches < end)))
        if self.markers:  # they show that the user meant to record this time, so it takes whole steps without an op
            steps = int(np.count_nonzero((start <= self.markers.start) & (self.markers.end <= end)))
            return (steps >= 1 and launches >= 2) if len(self.launches) else steps >= 2
        feeding = self.parts[Part.INPUT].shared(time) + self.parts[Part.TRANSFER].shared(time)
        return launches >= 2 or (feeding <= time.length / 2 and time.length > NOTICEABLE_FRACTION * self.known_length)
