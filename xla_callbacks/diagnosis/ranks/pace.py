"""What each rank spends a step on."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

from xla_callbacks.diagnosis.ranks.rank import Rank, known_parts
from xla_callbacks.measure.windows import ratio
from xla_callbacks.schema.names import Phase
from xla_callbacks.schema.run import PartSeconds, StepTime
from xla_callbacks.schema.trace import TracedDevice


@dataclass(frozen=True)
class RankPace:
    """One rank's seconds per step, as a mean over `steps` steps."""

    rank: Rank
    steps: int
    seconds: float | None
    parts: PartSeconds  # only the wait for input if nothing ran on XLA
    has_parts: bool
    busy_seconds: float | None
    cpu_seconds: float | None  # of the training thread
    collective_seconds: float | None  # this and the next come from a trace
    compute_seconds: float | None


def paces(ranks: Sequence[Rank]) -> list[RankPace]:
    """Of the steady steps if every rank that took a step has some, and otherwise of all steps."""
    steady = [rank.summary.steady_time or StepTime() for rank in ranks]
    all_settled = all(time.steps for rank, time in zip(ranks, steady, strict=True) if rank.steps)
    return list(map(_pace, ranks, steady if all_settled else [rank.summary.time for rank in ranks]))


def _pace(rank: Rank, time: StepTime) -> RankPace:
    devices, traced_steps = _latest_trace(rank)
    return RankPace(
        rank,
        time.steps,
        seconds=ratio(time.seconds, time.steps),
        parts={part: seconds / time.steps for part, seconds in known_parts(time).items() if time.steps},
        has_parts=bool(time.steps and time.parts),
        busy_seconds=ratio(time.device_busy_seconds, time.steps),
        cpu_seconds=ratio(time.cpu_seconds, time.steps),
        collective_seconds=ratio(sum(device.collective_seconds for device in devices), traced_steps * len(devices)),
        compute_seconds=_compute_seconds(devices, traced_steps),
    )


def _latest_trace(rank: Rank) -> tuple[list[TracedDevice], int]:
    """The devices of the latest analysed training trace, and its number of steps."""
    for trace in reversed(rank.summary.traces):
        if trace.phase is Phase.TRAIN and trace.analysis and trace.analysis.devices:
            return trace.analysis.devices, len(trace.analysis.traced_steps) or trace.last_step - trace.first_step + 1
    return [], 0


def _compute_seconds(devices: list[TracedDevice], steps: int) -> float | None:
    """Of the median step: in a mean of three, one preemption inside an op would pass for a slow device."""
    lengths = {len(each) for device in devices for each in (device.step_busy_seconds, device.step_collective_seconds)}
    if len(lengths) == 1 and (listed := lengths.pop()):
        return median(
            fmean(device.step_busy_seconds[step] - device.step_collective_seconds[step] for device in devices)
            for step in range(listed)
        )
    return ratio(sum(device.busy_seconds - device.collective_seconds for device in devices), steps * len(devices))
