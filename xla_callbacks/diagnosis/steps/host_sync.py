"""Reads of device values, and waits for the device. Both stop the host; a read in mid-step also cuts the graph."""

from collections import defaultdict

from xla_callbacks.base.text import size
from xla_callbacks.diagnosis.advice import libraries as library_advice
from xla_callbacks.diagnosis.advice import reads as advice
from xla_callbacks.diagnosis.steps import libraries, op_remedies, wording
from xla_callbacks.diagnosis.steps.evidence import Evidence
from xla_callbacks.diagnosis.steps.libraries import LibraryBehaviour
from xla_callbacks.diagnosis.steps.occurrences import Occurrences
from xla_callbacks.diagnosis.steps.recompilation import is_recurring, read_behind_the_compiles
from xla_callbacks.probes import stacks
from xla_callbacks.probes.observations import Moment, Observation
from xla_callbacks.probes.source import ReadStyle
from xla_callbacks.schema.findings import Finding, Remedy
from xla_callbacks.schema.names import Kind, Phase, Severity, Trainer

_WHEN = {
    Moment.MID_STEP: "in mid-step, which cuts the graph",
    Moment.AFTER_BARRIER: "after the barrier, which keeps the host from running ahead",
    Moment.ONLY_LAUNCH: "at the end of the graph, which keeps the host from running ahead",
    Moment.CLOSURE: "in a step closure",
}
# For reads that the line does not ask for: why it reads, and the cure, unless that depends on the op.
_UNASKED = {
    ReadStyle.BRANCH: ("", advice.DECIDE_ON_DEVICE),
    ReadStyle.MIN_OR_MAX: ("Python's {op} compares a tensor", advice.CLAMP_ON_DEVICE),
    ReadStyle.MATH: ("math.{op} turns a tensor into a Python number", advice.TORCH_IN_PLACE_OF_MATH),
    ReadStyle.MISSING_CLASSES: ("one_hot has no num_classes, and looks for the largest label", advice.GIVE_NUM_CLASSES),
    ReadStyle.NUMBER: ("{op} takes a number as {argument}, and gets a tensor", None),
    ReadStyle.SIZE: ("{op} takes a number, and gets the tensor {argument}", None),
    ReadStyle.INDEX: ("the index {argument} is on the device", None),
}
_OVERLAP = "the time that host and device could have overlapped"
_ON_A_CPU = "; a CPU gains that only with cores to spare"
_BULK_BYTES = 1024  # in one read: more than a figure for a log
_MOST_REMEDIES = 3
_COLLECTS = "Trainer.evaluation_loop"  # the repair has it read each batch's results, which saves a graph a batch


def find(evidence: Evidence) -> list[Finding]:
    findings = [*_reads(evidence), *_waits(evidence)]
    problems = [finding for finding in findings if finding.is_problem and not finding.details.get("changes_graph")]
    for finding in problems if len(problems) > 1 else ():
        finding.remedies += (advice.FIX_ALL_READS(),)
    return findings


def _reads(evidence: Evidence) -> list[Finding]:
    observations = list(evidence.observations.reads.values())
    # Without a probe, reads in a step with a fallback may be that fallback's own.
    reads = evidence.reads if observations else evidence.reads_without_host_ops
    if reads.steps < 3:
        return []
    if not observations:
        return [_unlocated(evidence, reads)]
    # One whose value is compiled in stands apart, since the finding about those compiles takes its place.
    compiled_in = read_behind_the_compiles(evidence) if is_recurring(evidence) else None
    groups: dict[tuple[LibraryBehaviour | None, bool], list[Observation]] = defaultdict(list)
    for observation in observations:
        groups[libraries.recognise(libraries.READS, observation.stack), observation is compiled_in].append(observation)
    # While one read is left the host still waits, so those that recur share the wait evenly, however long each took.
    sharing = [key for key in groups if not (key[0] and key[0].is_expected)] or list(groups)
    findings = {
        key: _located(evidence, key[0], group, (key in sharing) / len(sharing)) for key, group in groups.items()
    }
    for (_, changes_graph), finding in findings.items():
        finding.details["changes_graph"] = changes_graph
        finding.topic = finding.topic or ("compiled_in" if changes_graph else "")
    return list(findings.values())


def _unlocated(evidence: Evidence, reads: Occurrences) -> Finding:
    lost = _overlap_lost(reads)
    # Trainers read an evaluation's results themselves, and a short one ends before a probe can tell whose read it is.
    matters = reads.recurs and (evidence.phase is Phase.TRAIN or evidence.setup.trainer is Trainer.LOOP)
    return Finding(
        Kind.HOST_SYNC,
        wording.by_cost(evidence, lost) if matters else Severity.INFO,
        f"a device value is read {wording.how_often(evidence, reads, reads.count)}",
        remedies=(_read_later(evidence),) if matters else (),
        count=reads.count,
        seconds_lost=lost or None,
        cost_method=_OVERLAP,
        first_step=reads.first_step,
        stopped_step=reads.stopped_at(evidence.steps),
    )


def _located(evidence: Evidence, known: LibraryBehaviour | None, group: list[Observation], share: float) -> Finding:
    reads, probed = evidence.reads, max(1, evidence.observations.steps)
    group = sorted(group, key=lambda each: (each.moment is Moment.MID_STEP, each.count), reverse=True)
    main, library = group[0], stacks.library_function(group[0].stack)
    # The other reads may be the trainer's on logging steps, which the probe need not have seen.
    count = min(reads.count, round(sum(each.count for each in group) / probed * reads.steps))
    repeated = sum(each.cut_seconds for each in group) / probed * reads.steps
    lost = _overlap_lost(reads, repeated) - (1 - share) * _overlap_lost(reads)
    often = wording.how_often(evidence, reads, count) if reads.recurs else wording.in_which_steps(evidence, reads)
    message = f"{_subject(known, library, main)} {_WHEN[main.moment or Moment.MID_STEP]}, {often}"
    if why := _UNASKED.get(main.reading.style, ("",))[0]:
        message += f": {why.format_map(main.reading._asdict())}"
    elif _is_bulk(main):
        message += f": {size(sum(each.bytes for each in group) / probed)} per {evidence.noun[0]}"
    own_remedies = tuple(dict.fromkeys(remedy_for(evidence, read) for read in group))[:_MOST_REMEDIES]
    on_a_cpu = evidence.setup.topology.device_kind == "cpu"
    return Finding(
        Kind.HOST_SYNC,
        wording.by_cost(evidence, lost) if _matters(evidence, known, main, lost) else Severity.INFO,
        message,
        remedies=own_remedies if known is None else known.remedies(evidence),
        count=count,
        seconds_lost=lost or None,  # steps that all compile cannot show it
        cost_method=f"{_OVERLAP}, and the device's time in the graphs that were cut off{_ON_A_CPU * on_a_cpu}",
        first_step=reads.first_step,
        stopped_step=reads.stopped_at(evidence.steps),
        topic=known.topic if known else "",
        sites=wording.sites_of(group),
        details={"moment": main.moment, "library": library},
    )


def _subject(known: LibraryBehaviour | None, library: str | None, main: Observation) -> str:
    if known:
        return f"{known.name} ({library}) reads a device value"
    if library and not library.startswith("numpy"):  # turning a tensor into an array is the user's doing
        return f"{library} reads a device value"
    return "tensors are copied to the host" if _is_bulk(main) else "a device value is read"


def _is_bulk(read: Observation) -> bool:
    return read.bytes >= _BULK_BYTES * read.count


def remedy_for(evidence: Evidence, read: Observation) -> Remedy:
    if read.moment is Moment.CLOSURE:
        return advice.CLOSURE_LESS_OFTEN()
    if read.reading.style in _UNASKED:
        cure = _UNASKED[read.reading.style][1]
        return cure(read.reading.op or None) if cure else op_remedies.for_a_tensor_argument(read.reading)
    if not (stacks.library_function(read.stack) or "numpy").startswith("numpy"):
        return library_advice.NO_KNOWN_SETTING()
    return advice.KEEP_ON_DEVICE() if _is_bulk(read) else _read_later(evidence)


def _read_later(evidence: Evidence) -> Remedy:
    """An evaluation has no logging steps. Lightning's `self.log` serves in both phases."""
    has_logging_steps = evidence.phase is Phase.TRAIN or evidence.setup.trainer is Trainer.LIGHTNING
    return advice.READ_LATER() if has_logging_steps else advice.READ_AFTER_THE_LOOP()


def _matters(evidence: Evidence, known: LibraryBehaviour | None, main: Observation, lost: float) -> bool:
    reads, limits = evidence.reads, evidence.thresholds
    if not reads.recurs or (known is not None and known.is_expected):
        return False
    if main.moment is Moment.MID_STEP:
        return True
    if evidence.setup.settings.get("xla_repair") and (stacks.library_function(main.stack) or "").endswith(_COLLECTS):
        return False
    is_costly = lost >= limits.bound_fraction * reads.totals.seconds and lost >= limits.tiny_step_seconds * reads.steps
    nearly_always = reads.within(10, reads.indexes[-1]) > min(5, evidence.steps / 2)
    return is_costly or (main.moment is Moment.AFTER_BARRIER and nearly_always)


def _waits(evidence: Evidence) -> list[Finding]:
    observations, waits = list(evidence.observations.waits.values()), evidence.idle_waits
    if not observations or not waits.recurs:
        return []
    lost = _overlap_lost(waits)
    return [
        Finding(
            Kind.HOST_SYNC,
            wording.by_cost(evidence, lost),
            f"the host waits for the device to finish each {evidence.noun[0]}, so the two never work at the same time",
            remedies=(advice.REMOVE_WAIT(),),
            count=waits.steps,
            seconds_lost=lost or None,
            cost_method=_OVERLAP,
            first_step=waits.first_step,
            stopped_step=waits.stopped_at(evidence.steps),
            topic="explicit_wait",
            sites=wording.sites_of(observations),
        )
    ]


def _overlap_lost(steps: Occurrences, repeated: float = 0.0) -> float:
    """Without reads, a step takes as long as the slower of host and device."""
    totals = steps.totals
    seconds = totals.seconds - totals.compile
    if totals.without_device:
        return totals.read_seconds
    host, device = seconds - totals.device_wait, totals.busy - min(repeated, totals.busy / 2)
    return max(0.0, seconds - max(host, device))
