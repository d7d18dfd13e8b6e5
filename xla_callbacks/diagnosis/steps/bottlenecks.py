"""The part of the step that keeps the device waiting."""

import math

from xla_callbacks.base.text import duration, percent
from xla_callbacks.diagnosis.advice import pace as advice
from xla_callbacks.diagnosis.steps import wording
from xla_callbacks.diagnosis.steps.evidence import Evidence
from xla_callbacks.diagnosis.steps.trends import Bottleneck
from xla_callbacks.schema.findings import Finding, Remedy
from xla_callbacks.schema.names import Kind, Severity, Trainer


def input_bound(evidence: Evidence) -> list[Finding]:
    if not evidence.input.found:
        return []
    finding = _finding(Kind.INPUT_BOUND, evidence, evidence.input, *_loader_remedies(evidence))
    if evidence.setup.runs_behind_unseen:
        finding.severity, finding.seconds_lost, finding.cost_method = Severity.INFO, None, None
        finding.message += " on the host; whether the device waits for it cannot be told"
    return [finding]


def transfer_bound(evidence: Evidence) -> list[Finding]:
    if not evidence.transfer.found:
        return []
    remedies = [advice.COPY_IN_BACKGROUND(), advice.SEND_LESS()]
    if evidence.loader.copies_in_background or evidence.setup.trainer is Trainer.HUGGINGFACE:
        remedies = [advice.SEND_LESS_BESIDE_THE_BATCH()]
    return [_finding(Kind.TRANSFER_BOUND, evidence, evidence.transfer, *remedies)]


def host_bound(evidence: Evidence) -> list[Finding]:
    if not evidence.host.found or evidence.host.totals.busy_seconds is None:
        return []
    compile_it = [advice.TRACE_ONCE()] if evidence.setup.trainer is Trainer.LOOP else []
    finding = _finding(Kind.HOST_BOUND, evidence, evidence.host, advice.MORE_WORK_PER_STEP(), *compile_it)
    finding.severity = Severity.INFO
    return [finding]


def _finding(kind: Kind, evidence: Evidence, bottleneck: Bottleneck, *remedies: Remedy) -> Finding:
    totals, part = bottleneck.totals, bottleneck.part
    seconds = totals.spent(part)
    # Steps that compiled or were traced paid the same, but were not judged.
    lost = bottleneck.seconds_lost * (evidence.steps - evidence.compiles.steps) / evidence.undisturbed.steps
    message = f"{percent(seconds / totals.seconds)} of each {evidence.noun[0]} ({duration(seconds / totals.steps)})"
    message += f" goes to {evidence.setup.label_of(part)}"
    if totals.busy_seconds is not None:
        message += f", and the device is busy for {percent(totals.busy / totals.seconds)}"
    is_tiny = bottleneck.usual.spent(part) / bottleneck.usual.steps < evidence.thresholds.tiny_step_seconds
    return Finding(
        kind,
        Severity.INFO if is_tiny else wording.by_cost(evidence, lost),
        message,
        remedies=remedies,
        count=totals.steps,
        seconds_lost=min(lost, evidence.totals.spent(part)),
        cost_method=f"the time spent {evidence.setup.label_of(part)}, as far as the device was idle",
        first_step=bottleneck.first_step,
        stopped_step=bottleneck.stopped_at,
    )


def _loader_remedies(evidence: Evidence) -> list[Remedy]:
    loader, totals, cores = evidence.loader, evidence.input.totals, evidence.setup.cores
    may_be_a_stream = loader.batches is None and (loader.workers or 0) < 2
    split = [advice.SPLIT_THE_STREAM()] if may_be_a_stream else []
    if (workers := loader.workers) is None:
        return [advice.USE_WORKERS(), *split, advice.ALSO_PREPROCESS()]
    # Enough workers to make a batch in the time that the rest of the step takes.
    rest = max(totals.seconds - totals.input, totals.busy, 1e-9)
    is_overlapped = workers or loader.copies_in_background
    needed = math.ceil((totals.seconds if is_overlapped else totals.input) * max(workers, 1) / rest)
    wanted = min(max(needed, workers + 1, 2), cores, max(16, 2 * workers))
    if wanted <= workers:
        return [advice.PREPROCESS(value=cores, current=workers)]
    keep = [] if loader.keeps_workers else [advice.KEEP_WORKERS()]
    return [advice.MORE_WORKERS("num_workers", wanted, current=workers), *keep, *split, advice.ALSO_PREPROCESS()]
