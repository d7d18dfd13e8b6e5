"""Reads on an eager device: lines at which the host waits until the device has emptied its queue."""

from collections import defaultdict

from xla_callbacks.base.text import duration, percent
from xla_callbacks.diagnosis.advice import libraries as library_advice
from xla_callbacks.diagnosis.advice import reads as advice
from xla_callbacks.diagnosis.steps import host_sync, libraries, wording
from xla_callbacks.diagnosis.steps.evidence import Evidence
from xla_callbacks.diagnosis.steps.libraries import LibraryBehaviour
from xla_callbacks.probes import stacks
from xla_callbacks.probes.observations import BlockingLook, Observation
from xla_callbacks.schema.findings import Finding, Remedy
from xla_callbacks.schema.names import Kind, Severity

_LEAST_STEPS = 3
_LEAST_SHARE = 0.1  # of a step: on a busy host, a thread that was only put aside looks like a short stay
_NAN_FILTER = LibraryBehaviour(
    ("transformers.trainer",), (), "nan_filter", "the Trainer's check for a NaN loss", library_advice.NAN_FILTER
)


def find(evidence: Evidence) -> list[Finding]:
    looks = [look for look in evidence.observations.looks if look.steps >= _LEAST_STEPS]
    showing = [look for look in looks if _recurring(look)]
    if not showing:
        return []
    groups: dict[LibraryBehaviour | None, list[Observation]] = defaultdict(list)
    for read in _recurring(showing[-1]):
        groups[_library_of(read)].append(read)
    findings = [_finding(evidence, showing[-1], known, reads) for known, reads in groups.items()]
    for finding in findings:
        finding.first_step = showing[0].first_step
        if showing[-1] is not looks[-1]:
            finding.severity, finding.stopped_step = Severity.INFO, looks[-1].first_step - 1
    return findings


def _recurring(look: BlockingLook) -> list[Observation]:
    """The longest first. One that only a logging step has is left out."""
    steps, seconds = max(_LEAST_STEPS, look.steps - 1), _LEAST_SHARE * look.seconds
    reads = [read for read in look.reads.values() if read.count >= steps and read.seconds >= seconds]
    return sorted(reads, key=lambda read: -read.seconds)


def _library_of(read: Observation) -> LibraryBehaviour | None:
    inner = read.stack[0]
    if inner.module in _NAN_FILTER.modules and "isnan" in inner.text():
        return _NAN_FILTER
    return libraries.recognise(libraries.READS, read.stack)


def _finding(
    evidence: Evidence, look: BlockingLook, known: LibraryBehaviour | None, reads: list[Observation]
) -> Finding:
    """The wait itself is no loss, since the device works meanwhile. The idle time after it shows only in a trace."""
    waited, limits, library = (
        sum(read.seconds for read in reads),
        evidence.thresholds,
        stacks.library_function(reads[0].stack),
    )
    share, each = min(1.0, waited / look.seconds), waited / look.steps
    is_long = share >= limits.bound_fraction and each >= limits.tiny_step_seconds
    is_the_users = known is None and (library is None or library.startswith("torch."))
    who = known.name if known else "this line" if is_the_users else library
    does = "synchronizes with the device" if _is_a_wait(reads[0]) else "reads a device value"
    return Finding(
        Kind.HOST_SYNC,
        Severity.WARNING if is_long and is_the_users else Severity.INFO,
        f"{who} {does} in each step that we looked at: the host waits there for {duration(each)} "
        f"({percent(share)} of the step), and leaves the device with no work queued",
        remedies=known.remedies(evidence) if known else tuple(dict.fromkeys(_remedy(evidence, each) for each in reads)),
        topic=known.topic if known else "",
        sites=wording.sites_of(reads),
        details={"library": library, "steps_looked_at": look.steps, "waiting_seconds_per_step": each},
    )


def _is_a_wait(read: Observation) -> bool:
    return "synchronize" in read.stack[0].text()


def _remedy(evidence: Evidence, read: Observation) -> Remedy:
    return advice.REMOVE_WAIT() if _is_a_wait(read) else host_sync.remedy_for(evidence, read)
