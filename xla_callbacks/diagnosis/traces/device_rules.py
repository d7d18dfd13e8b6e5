"""Findings on how well a busy device is used: its bandwidth, its precision and its memory."""

from collections.abc import Iterator

from xla_callbacks.base.text import counted, duration, percent, size
from xla_callbacks.diagnosis.advice import traces as advice
from xla_callbacks.diagnosis.traces.evidence import HostEvidence
from xla_callbacks.schema.findings import Finding, Remedy
from xla_callbacks.schema.names import Kind, Severity
from xla_callbacks.schema.trace import Allocator, Bound, OpClass, OpTime, ProgramMemory

LOW_PRECISION_FRACTION = 0.5
MEMORY_BOUND_FRACTION = 0.5  # of the window; every model has some ops that are bound by memory
LEAST_NEARNESS = 0.25  # ops that stay further from their bounds are held up by something else, such as their size
WORTHWHILE_GAIN = 0.1  # of the window
WORTHWHILE_PADDING = 0.05  # of a program's peak
NEARLY_FULL = 0.8  # with less of the memory in use, a slow allocation is not waiting for room
NAMED_OPS = 3


def device_findings(evidence: HostEvidence) -> list[Finding]:
    bandwidth = list(_bandwidth(evidence))
    # Both would say "use bfloat16", and the first can say what that gains.
    precision = [] if any(found.seconds_lost for found in bandwidth) else list(_precision(evidence))
    return [*bandwidth, *precision, *_memory(evidence)]


def _bandwidth(evidence: HostEvidence) -> Iterator[Finding]:
    mean = evidence.device_mean
    bound = mean(lambda device: device.memory_bound_seconds or 0)
    least = max(MEMORY_BOUND_FRACTION, evidence.thresholds.bound_fraction)
    if evidence.share(bound) <= least or mean(lambda device: device.roofline_fraction or 0) < LEAST_NEARNESS:
        return
    of_ops = min(bound / mean(lambda device: sum(device.classes.values())), 1)
    bandwidth, flops = mean(lambda d: d.memory_bandwidth_fraction or 0), mean(lambda d: d.flops_fraction or 0)
    ops = [op for op in evidence.ops if op.bound is Bound.MEMORY and op.op_class is not OpClass.COLLECTIVE][:NAMED_OPS]
    found = evidence.finding(
        Kind.MEMORY_BANDWIDTH_BOUND,
        Severity.INFO,
        f"{percent(of_ops)} of op time is bound by memory bandwidth ({percent(bandwidth)} of its peak, against "
        f"{percent(flops)} of peak FLOP/s)" + (f", led by {', '.join(map(_op_in_words, ops))}" if ops else ""),
        advice.MORE_WORK_PER_BYTE(),
    )
    found.sites = list(dict.fromkeys(op.site for op in ops if op.site))
    found.details |= {"memory_bound_fraction": round(of_ops, 6), "ops": [op.name for op in ops]}
    saving = mean(lambda device: device.bfloat16_saving_seconds or 0)
    types_are_known = any(device.bfloat16_saving_seconds is not None for device in evidence.devices)
    if types_are_known and evidence.share(saving) < WORTHWHILE_GAIN:
        yield found  # its arrays are narrow already, so no setting is sure to help
        return
    found.severity = Severity.INFO if evidence.severity(bound) is Severity.INFO else Severity.WARNING
    found.remedies = (evidence.use_bfloat16(),) if types_are_known else (evidence.use_bfloat16(), *found.remedies)
    if types_are_known:
        step, share = evidence.host.step_seconds, evidence.share(saving)
        gain = f"{duration(step * share)} of each {duration(step)} step" if step else f"{percent(share)} of the time"
        found.message += f"; bfloat16 activations would save at most {gain}"
        found.seconds_lost, found.details["fraction"] = round(saving, 9), round(share, 6)
        found.cost_method = "float32 arrays at half their size, moved at the same bandwidth"
    yield found


def _op_in_words(op: OpTime) -> str:
    what = op.meaning or op.framework_op
    return f"{op.name} ({f'{what}, ' if what else ''}{percent(op.fraction)})"


def _precision(evidence: HostEvidence) -> Iterator[Finding]:
    known = [d for d in evidence.devices if d.kind != "CPU" and d.low_precision_fraction is not None]
    matrix = sum(device.classes[OpClass.MATRIX] for device in known)
    if not matrix:
        return
    low = sum(device.classes[OpClass.MATRIX] * (device.low_precision_fraction or 0) for device in known) / matrix
    busy = [device.busy_classes or device.classes for device in known]
    share = sum(classes[OpClass.MATRIX] for classes in busy) / (sum(sum(classes.values()) for classes in busy) or 1)
    if low < LOW_PRECISION_FRACTION and share > evidence.thresholds.bound_fraction:
        found = evidence.finding(
            Kind.LOW_PRECISION_UNUSED,
            Severity.INFO,
            f"matrix ops take {percent(share)} of the device's busy time, and {percent(1 - low)} of that has operands "
            "of 32 bits or more",
            evidence.use_bfloat16(),
        )
        found.details["low_precision_fraction"] = round(low, 6)
        yield found


def _memory(evidence: HostEvidence) -> Iterator[Finding]:
    fullest = max(evidence.allocators, key=lambda allocator: allocator.fullness or 0, default=None)
    fullness, waited = fullest.fullness if fullest else None, evidence.host.allocation_wait_seconds or 0.0
    if fullness is not None and fullness < NEARLY_FULL:
        waited = 0.0
    limit = evidence.thresholds.memory_pressure_fraction
    is_blocked = limit <= 1 and evidence.share(waited) > evidence.thresholds.bound_fraction
    if (fullness or 0) <= limit and not is_blocked:
        return
    program = next((one for one in evidence.programs if one.runs != 0), None)
    pieces = [
        _how_full(fullest) if fullest and fullness else "device memory ran short",
        f", so the host was blocked for {duration(waited)} waiting for an allocation" if waited else "",
        f"; {_what_fills(program)}" if program else "",
    ]
    remedies = [*(_less_padding(program) if program else ()), advice.HOLD_LESS(evidence.host.framework)]
    found = evidence.finding(Kind.MEMORY_PRESSURE, Severity.WARNING, "".join(pieces), *remedies)
    found.details["allocation_wait_seconds"] = waited
    if fullest:
        found.details |= {"peak_bytes": fullest.peak_bytes, "limit_bytes": fullest.limit_bytes}
    buffers = program.largest_buffers[:NAMED_OPS] if program else []
    found.sites = list(dict.fromkeys(buffer.site for buffer in buffers if buffer.site))
    yield found


def _how_full(allocator: Allocator) -> str:
    used = f"{size(allocator.peak_bytes)} of {size(allocator.limit_bytes)}"
    if reserved := allocator.reserved_bytes:
        used += f", with {size(reserved)} set aside for programs' temporaries"
    return f"device memory peaked at {percent(allocator.fullness)} ({used})"


def _what_fills(program: ProgramMemory) -> str:
    padding = f"{size(program.padding_bytes)} of it padding" if program.padding_bytes else "no padding"
    needs = f"{program.name.partition('(')[0]} peaks at {size(program.peak_bytes)} ({padding})"
    if not program.largest_buffers:
        return needs
    first = program.largest_buffers[0]
    alike = sum(buffer.shape == first.shape for buffer in program.largest_buffers)
    each = " each" if alike > 1 else ""
    return f"{needs}, led by {counted(alike, 'buffer')} {first.shape} of {size(first.bytes)}{each}"


def _less_padding(program: ProgramMemory) -> Iterator[Remedy]:
    for padded in program.padded_shapes[:1]:
        if padded.bytes > WORTHWHILE_PADDING * program.peak_bytes:
            where = f"dimension {padded.dimension} of {padded.shape}"
            yield advice.FIT_THE_TILE(where, padded.multiple, current=padded.size)
