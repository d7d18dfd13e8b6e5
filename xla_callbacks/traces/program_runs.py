"""The runs of whole programs on a device, in order."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from xla_callbacks.traces.devices import Device
from xla_callbacks.traces.table import Floats, Trace

# Of the usual working time of a program's run. A run that is this short at the edge of a trace was cut off.
CUT_FRACTION = 0.9


@dataclass(frozen=True)
class ProgramRuns:
    """Only the first and the last run can be partial: the recording began or ended while they ran."""

    names: list[str]
    start: Floats
    op_counts: Floats
    work: Floats  # the device's working time from each start to the next
    overhang: tuple[float, float]  # how far the first and the last program's events reach beyond all ops

    @classmethod
    def on(cls, trace: Trace, device: Device) -> "ProgramRuns":
        ops, overhang = device.ops, (0.0, 0.0)
        order = np.argsort(ops.start, kind="stable")
        starts, last = ops.start[order], float(ops.finish.max())
        if len(device.modules):
            rows = device.modules[(trace.end[device.modules] > starts[0]) & (trace.start[device.modules] < last)]
            names, start = [trace.labels[label].name for label in trace.label[rows].tolist()], trace.start[rows]
            if len(rows):
                overhang = (starts[0] - start[0], trace.end[rows[-1]] - last)
            start = np.maximum(start, starts[0])
        else:
            start = device.executions if len(device.executions) else _starts_by_first_op(device)
            first_ops = ops.kind[order[np.searchsorted(starts, start)]]
            names = [device.programs[kind] or "" for kind in first_ops.tolist()]
            starts = starts[np.array([bool(program) for program in device.programs])[ops.kind[order]]]  # not copies
        edges = np.append(start, np.inf)
        counts = np.diff(np.searchsorted(starts, edges)).astype(float)
        return cls(names, start, counts, device.working.within(edges[:-1], edges[1:]), overhang)

    def counts(self) -> Counter[str]:
        """How often each program ran. Two halves of a run count as one."""
        ops = defaultdict(list)
        for name, count in zip(self.names, self.op_counts.tolist(), strict=True):
            ops[name].append(count)
        return Counter({name: round(sum(own) / (np.median(own) or 1)) or len(own) for name, own in ops.items()})

    def lacks_ops(self, edge: int) -> bool:
        """Whether the first (0) or the last (-1) run surely has ops that were not recorded."""
        if not self.names:
            return False
        is_short = self.share_of_usual(self.work, edge) < CUT_FRACTION
        overhangs = self.overhang[edge] > (1 - CUT_FRACTION) * self.work[edge]
        return self.share_of_usual(self.op_counts, edge) < 1 or (is_short and overhangs)

    def share_of_usual(self, values: Floats, edge: int) -> float:
        """A figure of the first or the last run, over that of the other runs of the same program."""
        own = edge % len(self.names)
        others = [index for index, name in enumerate(self.names) if name == self.names[own] and index != own]
        usual = float(np.median(values[others])) if others else 0.0
        return float(values[own]) / usual if usual else 1.0


def _starts_by_first_op(device: Device) -> Floats:
    """A GPU's trace has no event for a program. A run begins with the first of those ops that are in no loop."""
    ops, kinds_of = device.ops, defaultdict(list)
    for kind, program in enumerate(device.programs):
        if program:
            kinds_of[program].append(kind)
    if not kinds_of:
        return np.empty(0)
    counts, earliest = ops.total(), np.full(len(ops.kinds), np.inf)
    np.minimum.at(earliest, ops.kind, ops.start)
    leads = np.zeros(len(ops.kinds), bool)
    for kinds in kinds_of.values():
        runs = counts[kinds].min()
        once_a_run = (kind for kind in kinds if counts[kind] <= runs + (runs > 1))
        leads[min(once_a_run, key=earliest.__getitem__)] = True
    return np.sort(ops.start[leads[ops.kind]])
