"""What a reader must know about one file before trusting its figures."""

from collections.abc import Iterator

from xla_callbacks.base.text import counted, duration
from xla_callbacks.schema.trace import Framework, OpTime, TracedDevice
from xla_callbacks.traces.capture import Capture
from xla_callbacks.traces.figures import seconds
from xla_callbacks.traces.host_figures import STEPS
from xla_callbacks.traces.recording import NOTICEABLE_FRACTION


def notes_on(capture: Capture, devices: list[TracedDevice], ops: list[OpTime], unreadable: int) -> Iterator[str]:
    """`unreadable` counts the programs whose buffers could not be read."""
    yield from capture.trace.notes
    if len(capture.landmarks.rows("dropped")):
        yield "The device's trace buffer hit its event cap and dropped events, so its busy time is too low."
    if not devices:
        yield "The trace has no device events, so it has no figures on devices and their ops."
    yield from _on_steps(capture)
    for missed, edge in zip(capture.missed, ("start {} after", "end {} before"), strict=True):
        if missed > NOTICEABLE_FRACTION * capture.length:
            when = edge.format(duration(seconds(missed)))
            yield f"The device's events {when} the host's; idleness is judged only while it was being recorded."
    if capture.thread is None:
        yield "No host event shows a training loop, so the host's time is not split into parts."
    if any("SparseCore" in track.process for track in capture.trace.tracks):
        yield "Work on SparseCores is not counted."
    if any((device.async_seconds or 0) > device.busy_seconds / 10 for device in devices):
        yield "Large CPU ops ran on in the thread pool after their events closed; their self time leaves that out."
    if unreadable:
        yield (
            f"What fills memory is left out for {counted(unreadable, 'program')} whose HLO has no buffer assignment, "
            "is damaged, or comes from a newer XLA than this release reads."
        )
    yield from _on_programs(capture, devices, ops)


def _on_steps(capture: Capture) -> Iterator[str]:
    steps = capture.steps
    if steps.is_inferred:
        source = f"the runs of {steps.names[0]}" if steps.track is None else f"each {steps.names[0]}"
        lack = "no step marker while the device was recorded" if capture.left_out_markers else "no step markers"
        yield f"The trace has {lack}, so whole steps are inferred from {source}."
    elif capture.left_out_markers:
        yield f"Left out {counted(capture.left_out_markers, 'step')} that the device's recording does not cover."
    elif not steps:
        yield "The trace has no step markers and nothing that repeats, so there are no figures for each step."
    if len(steps) > STEPS:
        yield f"Totals cover all {len(steps):,} steps, and the first {STEPS} are listed."


def _on_programs(capture: Capture, devices: list[TracedDevice], ops: list[OpTime]) -> Iterator[str]:
    if not any(program for device in capture.devices for program in device.programs):
        return
    if not capture.programs.all:
        yield "The trace holds no HLO (a JSON export never does), so what fills memory is left out."
    if any(device.flops_per_second is not None and device.peak_flops_per_second is None for device in devices):
        yield "The trace does not state the chip's peaks (an .xplane.pb file does), so there is no roofline."
    if capture.framework is Framework.TORCH_XLA and not any(op.site or op.framework_op for op in ops):
        yield (
            "For each op's line, start Python with XLA_HLO_DEBUG=1, which can double its time to build a graph; "
            'xp.Trace("name") then names modules.'
        )
