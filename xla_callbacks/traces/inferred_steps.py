"""Steps for a trace that has no markers, from what repeats in it."""

import itertools
from collections import Counter
from typing import NamedTuple

import numpy as np

from xla_callbacks.traces.devices import Device
from xla_callbacks.traces.figures import clipped
from xla_callbacks.traces.intervals import outermost
from xla_callbacks.traces.landmarks import Landmarks
from xla_callbacks.traces.program_runs import ProgramRuns
from xla_callbacks.traces.programs import without_id
from xla_callbacks.traces.steps import NO_STEPS, Steps
from xla_callbacks.traces.table import Floats, Ints, Trace

LEAST_COVERAGE = 0.5  # of the device's work, for what repeats to be the trace's loop
LEAST_REGULARITY = 0.8  # the share of steps that repeat the programs of another, in the same order
LEAST_WEIGHT = 0.05  # of the main program's run, for a rarer program to end a step: an optimizer's does, logging's not
SHORT_FRACTION = 0.6  # of the usual run, below which one at the edge is taken to be partial
MOST_CANDIDATES = 16


class _Cycles(NamedTuple):
    program: str
    first_runs: Ints  # the index of the run that begins each
    regularity: float


def steps_from_programs(runs: ProgramRuns, device: Device) -> Steps:
    """A step is one cycle of the programs that repeat. Its times are the device's."""
    if len(runs.names) < 2:
        return NO_STEPS
    first, last = int(_is_partial(runs, device, 0)), len(runs.names) - int(_is_partial(runs, device, -1))
    cycles = _cycles(runs.names, runs.work, first)
    if not cycles or cycles.regularity < LEAST_REGULARITY:
        # With several batch shapes, one step is several programs of the same name.
        cycles = _cycles([without_id(name) for name in runs.names], runs.work, first)
    if not cycles:
        return NO_STEPS
    borders = cycles.first_runs
    period = float(np.diff(runs.start[borders]).mean())
    edges, after = runs.start[borders], borders[-1] + int(np.median(np.diff(borders)))
    if after <= last:  # the last cycle is whole too
        edges = np.append(edges, runs.start[after] if after < len(runs.start) else device.ops.finish.max())
    if runs.work[borders[0] : after].sum() < LEAST_COVERAGE * runs.work[first:last].sum():
        return NO_STEPS
    return _numbered(edges, without_id(cycles.program), None, period)


def _is_partial(runs: ProgramRuns, device: Device, edge: int) -> bool:
    return runs.lacks_ops(edge) or (not device.is_cpu and runs.share_of_usual(runs.work, edge) < SHORT_FRACTION)


def _cycles(names: list[str], work: Floats, first: int) -> _Cycles | None:
    """The cycles from run `first` on."""
    where: dict[str, list[int]] = {}
    for index in range(first, len(names)):
        where.setdefault(names[index], []).append(index)
    repeated = sorted((name for name in where if name and len(where[name]) > 1), key=lambda n: -work[where[n]].sum())
    if not repeated:
        return None
    main = where[repeated[0]]
    # Under gradient accumulation the main program runs several times for each run of the one that ends the step.
    heavy = (
        name for name in repeated[1:MOST_CANDIDATES] if work[where[name]].mean() >= LEAST_WEIGHT * work[main].mean()
    )
    marks = min([main, *(where[name] for name in heavy if _keeps_time(where[name], main))], key=len)
    # A cycle begins as far before its mark as the runs there repeat.
    lead, room = 0, min(marks[0] - first, int(np.diff(marks).min()) - 1)
    while lead < room and names[marks[0] - lead - 1] == names[marks[1] - lead - 1]:
        lead += 1
    orders = Counter(tuple(names[start:end]) for start, end in itertools.pairwise(marks))
    covered = work[marks[0] - lead : 2 * marks[-1] - marks[-2]].sum() >= LEAST_REGULARITY * work[first:].sum()
    regularity = (max(orders.values()) - 1) / max(orders.total() - 1, 1) if covered else 0.0
    return _Cycles(repeated[0], np.array(marks) - lead, regularity)


def _keeps_time(runs: list[int], main: list[int]) -> bool:
    """Whether a program runs once for every so many runs of the main one, from the start of the trace to its end."""
    before = np.searchsorted(main, runs)
    every = int(before[1] - before[0])
    is_even = every > 1 and bool((np.diff(before) == every).all())
    return is_even and before[0] <= every and len(main) - before[-1] <= every


def steps_from_the_host(trace: Trace, landmarks: Landmarks) -> Steps:
    """An eager trace has no programs. A step ends with the optimizer's, or else begins with the loader's call."""
    for role, times in (("optimizer_step", trace.end), ("loading", trace.start)):
        if not len(rows := landmarks.on_host(landmarks.rows(role))):
            continue
        track = int(np.bincount(trace.track[rows]).argmax())
        rows = outermost(trace, rows[trace.track[rows] == track])
        rows = rows[trace.label[rows] == trace.label[rows[-1]]]  # a step may have several optimizers
        if len(edges := np.unique(times[rows])) > 1:
            name = "optimizer step" if role == "optimizer_step" else "batch"
            return _numbered(edges, name, track, float(np.diff(edges).mean()))
    return NO_STEPS


def _numbered(edges: Floats, name: str, track: int | None, period: float) -> Steps:
    count = len(edges) - 1
    return Steps(list(range(1, count + 1)), [clipped(name, 30)] * count, edges[:-1], edges[1:], track, period)
