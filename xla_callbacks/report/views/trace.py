"""The report on a trace, alone or as a part of its run's."""

from statistics import fmean

from xla_callbacks.base.text import counted, duration, number, percent, size
from xla_callbacks.report.blocks import (
    Breakdown,
    Command,
    Figure,
    Note,
    Report,
    Section,
    Share,
    Span,
    Timeline,
    Verdict,
)
from xla_callbacks.report.views import axes
from xla_callbacks.report.views import trace_tables as tables
from xla_callbacks.report.views.findings import card, headline
from xla_callbacks.report.views.trace_tables import CLASSES
from xla_callbacks.report.views.words import joined, section, step_range
from xla_callbacks.schema.names import Part, Phase, Severity
from xla_callbacks.schema.trace import LaneKind, Segment, TraceAnalysis

_LABELS: dict[str, str] = dict([*((part, part.label) for part in Part), *CLASSES.items()])
_LABELS |= {"async": "in the thread pool", "idle": "idle"}


def trace_report(trace: TraceAnalysis, location: str, viewer: Command | None = None) -> Report:
    sections = [
        section("Where the time went", _timeline(trace), _host_time(trace), _device_time(trace)),
        section("Devices", tables.devices(trace), tables.overlap(trace)),
        section("Hosts and steps", tables.hosts(trace), tables.steps(trace), tables.compiles(trace)),
        section(
            "Ops", tables.top_ops(trace), tables.categories(trace), tables.framework_ops(trace), tables.scopes(trace)
        ),
        section("Idle gaps", tables.idle_gaps(trace)),
        section("Memory", tables.memory(trace)),
        section("Every event", viewer),
    ]
    return Report(
        location=location,
        context=_context(trace),
        verdict=_verdict(trace),
        notices=trace.notes,
        figures=_figures(trace),
        cards=[card(finding, about=Phase.TRACE) for finding in trace.findings],
        sections=list(filter(None, sections)),
    )


def inside_a_run(trace: TraceAnalysis, covered: str) -> list[Section]:
    """Its verdict is left out: the run's rests on every step, and has taken in the trace's findings that hold."""
    notes = Note(joined("Recording slows these steps, so judge rates by the whole run.", *trace.notes, by=" "))
    more = [tables.steps, tables.devices, tables.compiles, tables.idle_gaps, tables.memory]
    more += [tables.categories, tables.framework_ops, tables.scopes, tables.overlap, tables.hosts]
    sections = [
        section(
            f"Trace of {covered}",
            notes,
            _timeline(trace),
            _host_time(trace),
            _device_time(trace),
            tables.top_ops(trace, 8),
        ),
        section(f"More on {covered}", *(table(trace) for table in more), reference=True),
    ]
    return list(filter(None, sections))


def _context(trace: TraceAnalysis) -> list[str]:
    steps, events = trace.traced_steps, sum(host.events for host in trace.hosts)
    pieces = [
        step_range(steps[0], steps[-1]) if steps else "no step markers",
        duration(trace.seconds) if trace.seconds else "",
        counted(len(trace.devices), joined(trace.devices[0].kind, "device", by=" ")) if trace.devices else "",
        counted(len(trace.hosts), "host") if len(trace.hosts) > 1 else "",
        counted(events, "event") if events else "",
    ]
    return [piece for piece in pieces if piece]


def _verdict(trace: TraceAnalysis) -> Verdict:
    # A tiny step is worth no warning, but a device that mostly waits in it is still not healthy.
    if found := [finding for finding in trace.findings if finding.is_problem or finding.kind.endswith("_bound")]:
        return Verdict(found[0].severity, headline(found[0]), trace.verdict)
    if not trace.devices:
        return Verdict(Severity.INFO, "The trace shows no device work", trace.verdict)
    return Verdict("good", "No problem found", trace.verdict)


def _figures(trace: TraceAnalysis) -> list[Figure]:
    devices, busy = trace.devices, trace.device_busy_fraction
    ratio = trace.hosts[0].device_host_ratio if trace.hosts else None
    no_ratio = "the trace shows no host work" if devices else "no device events"
    figures = [
        Figure("Device busy", percent(busy), note="of the trace, mean over devices" if devices else "no device events"),
        Figure("Device/host", number(ratio), note=no_ratio if ratio is None else "ratio of their working times"),
    ]
    for label, fractions, note in (
        ("FLOP/s", [device.flops_fraction for device in devices], "of the chip's peak, from recorded FLOPs"),
        ("Low precision", [device.low_precision_fraction for device in devices], "of matrix time"),
    ):
        if known := [fraction for fraction in fractions if fraction is not None]:
            figures.append(Figure(label, percent(fmean(known)), note=note))
    if trace.memory:
        peak, limit = trace.memory[0].peak_bytes, trace.memory[0].limit_bytes
        figures.append(Figure("Peak memory", size(peak), note=f"of {size(limit)}" if limit else ""))
    return figures


def _breakdown(title: str, seconds: list[tuple[str, float]]) -> Breakdown | None:
    if not (everything := sum(time for _, time in seconds)):
        return None
    return Breakdown(title, [Share(key, _LABELS[key], s / everything, duration(s)) for key, s in seconds if s])


def _host_time(trace: TraceAnalysis) -> Breakdown | None:
    hosts = [host.parts for host in trace.hosts if host.parts]
    if not any(seconds for parts in hosts for part, seconds in parts.items() if part is not Part.OTHER):
        return None
    title = "The host" if len(hosts) == 1 else f"A host, mean of {len(hosts):,}"
    return _breakdown(title, [(part, fmean(parts.get(part, 0) for parts in hosts)) for part in Part])


def _device_time(trace: TraceAnalysis) -> Breakdown | None:
    if not (devices := trace.devices):
        return None
    summed: list[tuple[str, float]] = [(name, s) for name, s in (trace.classes or {}).items() if name in CLASSES]
    summed.append(("async", sum(device.async_seconds or 0 for device in devices)))
    summed.append(("idle", sum(device.idle_seconds for device in devices)))
    title = "The device" if len(devices) == 1 else f"A device, mean of {len(devices):,}"
    return _breakdown(title, [(name, seconds / len(devices)) for name, seconds in summed])


def _timeline(trace: TraceAnalysis) -> Timeline | None:
    if not trace.timeline or not (window := trace.timeline.seconds):
        return None

    def drawn(kind: LaneKind, segment: Segment) -> Span:
        key, name = segment.label, _LABELS.get(segment.label, segment.label)
        tip = f"{name}: {duration(segment.seconds)}"
        key = "step" if kind is LaneKind.STEPS else key
        return Span(key, segment.start_seconds / window, segment.seconds / window, tip, segment.fill)

    lanes = [(lane.name, [drawn(lane.kind, segment) for segment in lane.segments]) for lane in trace.timeline.lanes]
    keys = {span.key for _, spans in lanes for span in spans}
    legend = [(key, label) for key, label in _LABELS.items() if key in keys]
    return Timeline("Timeline", [lane for lane in lanes if lane[1]], axes.time_ticks(window), legend)
