"""Findings from one host's figures in a trace."""

import math
from collections.abc import Iterator

from xla_callbacks.base.text import counted, size
from xla_callbacks.diagnosis.advice import traces as advice
from xla_callbacks.diagnosis.traces.device_rules import device_findings
from xla_callbacks.diagnosis.traces.evidence import HostEvidence
from xla_callbacks.schema.findings import Finding
from xla_callbacks.schema.names import Kind, Part, Severity
from xla_callbacks.schema.trace import CopyTotals, Framework

STARTUP_STEPS = 4  # a healthy run may compile until then
DEVICE_COPIES = "device"  # the topic of copies between a device's memories


def host_findings(evidence: HostEvidence) -> list[Finding]:
    rules = (_no_device_events, _input, _host_copies, _device_copies, _collectives, _python, _compiles)
    return [finding for rule in rules for finding in rule(evidence)] + device_findings(evidence)


def _no_device_events(evidence: HostEvidence) -> Iterator[Finding]:
    if evidence.on_tpu and not evidence.devices:
        yield evidence.finding(
            Kind.CONFIGURATION,
            Severity.WARNING,
            "the trace of this TPU run has no device events, so it shows the host alone",
            advice.TRACE_THE_DEVICE(),
            topic="no device events",
        )


def _host_part(evidence: HostEvidence, part: Part) -> tuple[float, str, str]:
    """What a part of the host's time cost, how that was found, and who waited. Behind device work it is free."""
    if (idle := evidence.host.idle_parts) is not None:
        return idle[part], "time in the trace when the host did this and no device worked", "the device sat idle"
    return evidence.host.parts[part], "the host's time in the trace; device work may hide some", "the host waited"


def _input(evidence: HostEvidence) -> Iterator[Finding]:
    lost, method, waited = _host_part(evidence, Part.INPUT)
    if evidence.share(lost) > evidence.thresholds.bound_fraction:
        yield evidence.finding(
            Kind.INPUT_BOUND,
            evidence.severity(lost),
            f"{waited} for {evidence.of_window(lost)} while the loader made a batch",
            advice.LOAD_IN_WORKERS(),
            lost=lost,
            method=method,
        )


def _host_copies(evidence: HostEvidence) -> Iterator[Finding]:
    lost, method, waited = _host_part(evidence, Part.TRANSFER)
    if evidence.share(lost) > evidence.thresholds.bound_fraction:
        outward, back = evidence.host.to_device, evidence.host.from_device
        yield evidence.finding(
            Kind.TRANSFER_BOUND,
            evidence.severity(lost),
            f"{waited} for {evidence.of_window(lost)} during {_copies(outward)} to the device "
            f"and {_copies(back)} from it",
            advice.COPY_IN_BACKGROUND(evidence.host.framework),
            count=(outward.count or 0) + (back.count or 0),
            lost=lost,
            method=method,
            topic="host",
        )


def _copies(copies: CopyTotals) -> str:
    return counted(copies.count or 0, "copy", "copies") + (f" ({size(copies.bytes)})" if copies.bytes else "")


def _device_copies(evidence: HostEvidence) -> Iterator[Finding]:
    lost = evidence.device_mean(lambda device: device.copy_wait_seconds)
    if evidence.share(lost) > evidence.thresholds.bound_fraction:
        yield evidence.finding(
            Kind.TRANSFER_BOUND,
            evidence.severity(lost),
            f"the device waited for copies between memories for {evidence.of_window(lost)}, and computed nothing",
            advice.KEEP_ON_DEVICE(),
            lost=lost,
            method="time in copy ops while nothing computed, mean over the host's devices",
            topic=DEVICE_COPIES,
        )


def _collectives(evidence: HostEvidence) -> Iterator[Finding]:
    lost = evidence.device_mean(lambda device: device.exposed_collective_seconds)
    if evidence.share(lost) > evidence.thresholds.bound_fraction:
        yield evidence.finding(
            Kind.COLLECTIVE_BOUND,
            evidence.severity(lost),
            f"collectives took {evidence.of_window(lost)} with no computation to hide them",
            advice.HIDE_COLLECTIVES(),
            lost=lost,
            method="time in collective ops while nothing computed, mean over the host's devices",
        )


def _python(evidence: HostEvidence) -> Iterator[Finding]:
    if (idle := evidence.host.idle_parts) is None:
        return
    # Between marked steps the host evaluates or saves. Without markers, all that we cannot name is its loop.
    # A wait for a device that is idle is really a wait for the host's runtime.
    host = evidence.host
    lost = (
        idle[Part.TRACING]
        + idle[Part.DEVICE_WAIT]
        + (0 if host.steps and not host.steps_inferred else idle[Part.OTHER])
    )
    reads = (host.from_device.count or 0) if host.framework is Framework.TORCH and host.steps else 0
    if evidence.share(lost) > evidence.thresholds.host_bound_fraction:
        yield evidence.finding(
            Kind.HOST_BOUND,
            Severity.INFO,
            f"the device sat idle for {evidence.of_window(lost)} until the host gave it more work",
            *([advice.READ_LESS(current=round(reads / host.steps))] if reads >= max(host.steps, 1) else []),
            advice.FEED_THE_DEVICE(host.framework),
            lost=lost,
            method="time in the trace when no device worked and the host did not load, copy or compile",
        )


def _compiles(evidence: HostEvidence) -> Iterator[Finding]:
    if not (compiles := evidence.compiles):
        return
    totals, steps = evidence.host.compiles, sorted({one.step for one in compiles if one.step is not None})
    lost = min(totals.seconds or 0.0, evidence.host.seconds)  # threads can compile side by side
    where = f" in {len(steps)} of {counted(evidence.host.steps, 'traced step')}" if steps else ""
    severity, remedy = Severity.INFO, advice.TRACE_LATER()
    if _keeps_compiling(evidence):
        is_critical = evidence.share(lost) >= evidence.thresholds.critical_fraction
        severity, remedy = Severity.CRITICAL if is_critical else Severity.WARNING, advice.KEEP_SHAPES()
    found = evidence.finding(
        Kind.RECOMPILATION,
        severity,
        f"{counted(len(compiles), 'compile')}{where} took {evidence.of_window(lost)}",
        remedy,
        count=len(compiles),
        lost=lost,
        method="the compile events' time in the trace",
    )
    found.first_step = steps[0] if steps else None
    found.details["graph_hashes"] = [graph.hash for graph in totals.graphs if graph.hash][:5]
    yield found


def _keeps_compiling(evidence: HostEvidence) -> bool:
    """A few steps cannot prove it, so ask for most of them, up to the last, and not just a run's first."""
    count = evidence.host.steps
    steps = {one.step_index: one.step for one in evidence.compiles if one.step is not None}
    if math.isinf(evidence.thresholds.recompile_steps) or len(steps) < 2:
        return False
    settled = sum(number > STARTUP_STEPS for number in steps.values())
    if settled >= max(evidence.thresholds.recompile_steps, 2) or len(steps) == count >= 3:
        return True
    return count - 1 in steps and settled >= 2 and 2 * len(steps) > count
