"""What the trace rules are given: one host's figures, and no events."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from xla_callbacks.base.text import duration, percent
from xla_callbacks.base.thresholds import Thresholds
from xla_callbacks.diagnosis.advice import traces as advice
from xla_callbacks.schema.findings import Finding, Remedy
from xla_callbacks.schema.names import Kind, Phase, Severity
from xla_callbacks.schema.trace import Allocator, Framework, OpTime, ProgramMemory, TracedDevice, TracedHost

FIRST_GPU_WITH_BFLOAT16 = 8  # by compute capability


@dataclass(frozen=True)
class TracedCompile:
    """One compile that a trace recorded."""

    graph_hash: str | None
    step_index: int  # among the traced steps; -1 outside every step
    step: int | None
    seconds: float


@dataclass(frozen=True)
class HostEvidence:
    """The figures of one host and its devices."""

    host: TracedHost
    devices: list[TracedDevice]
    compiles: list[TracedCompile]
    ops: list[OpTime]  # the top ones
    allocators: list[Allocator]
    programs: list[ProgramMemory]  # largest first
    on_tpu: bool
    thresholds: Thresholds

    def share(self, seconds: float) -> float:
        return seconds / self.host.seconds if self.host.seconds else 0.0

    def of_window(self, seconds: float) -> str:
        return f"{percent(self.share(seconds))} of the trace ({duration(seconds)})"

    def device_mean(self, figure: Callable[[TracedDevice], float]) -> float:
        return fmean(map(figure, self.devices)) if self.devices else 0.0

    def severity(self, lost: float) -> Severity:
        if lost / max(self.host.steps, 1) < self.thresholds.tiny_step_seconds:
            return Severity.INFO
        return Severity.CRITICAL if self.share(lost) >= self.thresholds.critical_fraction else Severity.WARNING

    def use_bfloat16(self) -> Remedy:
        """Autocast takes the type of the device, which only some traces tell."""
        if self.host.framework is Framework.JAX:
            return advice.CAST_TO_BFLOAT16()
        if self.host.framework is not Framework.TORCH:
            return advice.USE_BFLOAT16("xla")
        generation = min((device.compute_capability or 0 for device in self.devices), default=0)  # only CUDA's have one
        if 0 < generation < FIRST_GPU_WITH_BFLOAT16:
            return advice.USE_FLOAT16()
        return advice.USE_BFLOAT16("cuda" if generation else None)

    def finding(
        self,
        kind: Kind,
        severity: Severity,
        message: str,
        *remedies: Remedy,
        lost: float | None = None,
        method: str | None = None,
        topic: str = "",
        count: int | None = None,
    ) -> Finding:
        """A finding about this host. `lost` is its cost in seconds, and `method` says how that was found."""
        found = Finding(kind, severity, message, remedies=remedies, count=count, cost_method=method, topic=topic)
        found.rank, found.phase, found.details = self.host.rank, Phase.TRACE, {"host": self.host.name}
        if lost is not None:
            found.seconds_lost, found.details["fraction"] = round(lost, 9), round(self.share(lost), 6)
        return found
