"""The analysis of a trace in one or two sentences."""

from xla_callbacks.base.text import duration, percent
from xla_callbacks.schema.names import STEP_PARTS, Kind
from xla_callbacks.schema.trace import OpClass, TraceAnalysis, TracedHost

_HEADLINES = {
    Kind.INPUT_BOUND: "Input-bound",
    Kind.TRANSFER_BOUND: "Transfer-bound",
    Kind.COLLECTIVE_BOUND: "Collective-bound",
    Kind.HOST_BOUND: "Host-bound",
    Kind.RECOMPILATION: "Dominated by compiling",
}
_WORK = {
    OpClass.MATRIX: "matrix ops",
    OpClass.VECTOR: "vector ops",
    OpClass.DATA_MOVEMENT: "moving data",
    OpClass.COLLECTIVE: "collectives",
    OpClass.OTHER: "custom kernels and other ops",
}
_LEADING_FRACTION = 0.2  # of the window, for a finding that is only information to lead the verdict
_BUSY_FRACTION = 0.8


def verdict(trace: TraceAnalysis) -> str:
    if not any(host.events for host in trace.hosts):
        return "The trace holds no events."
    state = _device_state(trace, trace.classes) if trace.classes else _host_state(trace.hosts[0])
    for finding in trace.findings:
        share = finding.details.get("fraction", 0)
        if finding.kind in _HEADLINES and (finding.is_problem or share >= _LEADING_FRACTION):
            minor = finding.kind is Kind.RECOMPILATION and share < 0.5
            return f"{'Slowed by compiling' if minor else _HEADLINES[finding.kind]}: {finding.message}. {state}"
    return f"{_device_headline(trace, trace.classes)}. {state}" if trace.classes else state


def _device_headline(trace: TraceAnalysis, classes: dict[OpClass, float]) -> str:
    if (trace.device_busy_fraction or 0) < _BUSY_FRACTION:
        return "No single cause stands out"
    waiting = classes[OpClass.DATA_MOVEMENT] + classes[OpClass.COLLECTIVE]
    return "Compute-bound" if waiting < sum(classes.values()) / 2 else "Device-bound"


def _device_state(trace: TraceAnalysis, classes: dict[OpClass, float]) -> str:
    subject = "The device was" if len(trace.devices) == 1 else f"The {len(trace.devices)} devices were"
    state = f"{subject} busy for {percent(trace.device_busy_fraction)} of {duration(trace.seconds)}"
    whole, main = sum(classes.values()), max(classes, key=classes.__getitem__)
    # Work that went on in the CPU's thread pool is in no class, and the shares would mislead without it.
    if not whole or sum(device.async_seconds or 0 for device in trace.devices) > whole / 10:
        return f"{state}."
    return f"{state}, and {percent(classes[main] / whole)} of that went to {_WORK[main]}."


def _host_state(host: TracedHost) -> str:
    main = max(STEP_PARTS, key=host.parts.__getitem__)
    if not host.parts[main]:
        return "The trace has no device events and no host events that show a training loop."
    share = percent(host.parts[main] / host.seconds)
    return f"The trace has no device events; the host spent {share} of {duration(host.seconds)} {main.label}."
