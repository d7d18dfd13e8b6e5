"""Ops that XLA cannot run, which go to the host and back."""

import re

from xla_callbacks.diagnosis.advice import fallbacks as advice
from xla_callbacks.diagnosis.advice.catalogue import Advice
from xla_callbacks.diagnosis.steps import libraries, wording
from xla_callbacks.diagnosis.steps.compile_causes import START_UP_STEPS
from xla_callbacks.diagnosis.steps.evidence import Evidence
from xla_callbacks.diagnosis.steps.occurrences import Occurrences
from xla_callbacks.probes.observations import Observation
from xla_callbacks.schema.findings import Finding, Remedy
from xla_callbacks.schema.names import Kind, Severity

# By a pattern for the op's plain name. The shape of what the first group returns depends on the data.
_CHANGING_SHAPE: dict[str, Advice | None] = {
    "nonzero|masked_select": advice.MASK_IN_PLACE_OF_SELECTION,
    "unique2?": advice.SORT_IN_PLACE_OF_UNIQUE,
    "bincount": advice.COUNT_INTO_FIXED_SIZE,
    "unique_.*|repeat_interleave": None,
}
_CURES = _CHANGING_SHAPE | {
    "glu": advice.WRITE_OUT_GLU,
    "upsample_.*2d(_aa)?|adaptive_avg_pool2d": advice.RESIZE_WITH_MATRICES,
    "upsample_.*1d": advice.RESIZE_WITH_A_MATRIX,
    "im2col": advice.UNFOLD_BY_CONVOLUTION,
    "weight_norm_interface": advice.WRITE_OUT_WEIGHT_NORM,
    "median": advice.MEDIAN_BY_SORTING,
    "histc": advice.HISTOGRAM_BY_COMPARING,
    "bucketize|searchsorted": advice.BUCKETS_BY_COMPARING,
    "isin": advice.ISIN_BY_COMPARING,
    "cdist": advice.DISTANCES_BY_NORM,
    "huber_loss": advice.HUBER_BY_SMOOTH_L1,
    "nansum": advice.SKIP_NANS_BY_MASK,
    "cummin_helper": advice.CUMMIN_BY_CUMMAX,
    "logaddexp": advice.LOGADDEXP_BY_LOGSUMEXP,
    "nested_tensor_from_mask.*": advice.NO_NESTED_TENSORS,
}
_STEPS_TO_RECUR = 3


def find(evidence: Evidence) -> list[Finding]:
    """One finding for the ops that recur, and one for those that ran during set-up or once."""
    recurring = [op for op, seen in evidence.host_ops.items() if _recurs(seen, evidence.steps)]
    rare = [op for op in evidence.host_ops if op not in recurring]
    findings = [_finding(evidence, recurring)] if recurring else []
    if rare:
        calls = sum(evidence.host_ops[op].count for op in rare)
        first = min(evidence.host_ops[op].first_step or 0 for op in rare)
        message = f"{', '.join(rare)} ran on the CPU, but only in a few steps"
        findings.append(Finding(Kind.CPU_FALLBACK, Severity.INFO, message, count=calls, first_step=first, topic="once"))
    return findings


def _recurs(seen: Occurrences, steps: int) -> bool:
    after_start_up = seen.within(steps - START_UP_STEPS, steps)
    return after_start_up >= _STEPS_TO_RECUR or seen.steps == steps >= _STEPS_TO_RECUR


def _finding(evidence: Evidence, ops: list[str]) -> Finding:
    seen = [evidence.host_ops[op] for op in ops]
    most = max(seen, key=lambda occurrences: occurrences.steps)
    observations = [each for each in evidence.observations.host_ops.values() if each.op in ops]
    if timed := sum(each.seconds for each in observations):
        calls_timed = sum(each.count for each in observations if each.seconds)
        lost = timed / calls_timed * sum(occurrences.count for occurrences in seen)
        method = "the time of those calls while we watched, for all of them"
    else:
        lost, method = most.totals.read_seconds, "the time spent reading their inputs from the device"
    lost = min(lost, most.totals.seconds - most.totals.compile)
    stops = [occurrences.stopped_at(evidence.steps) for occurrences in seen]
    verb = "has no XLA lowering and runs" if len(ops) == 1 else "have no XLA lowering and run"
    message = f"{', '.join(ops)} {verb} on the CPU, which cuts the graph, {wording.in_which_steps(evidence, most)}"
    if all("_backward" in op for op in ops):
        message += "; XLA can run the forward op, but not its gradient"
    return Finding(
        Kind.CPU_FALLBACK,
        wording.by_cost(evidence, lost),
        message,
        remedies=_remedies(evidence, ops, observations),
        count=sum(occurrences.count for occurrences in seen),
        seconds_lost=lost,
        cost_method=method,
        first_step=min(occurrences.first_step or 0 for occurrences in seen),
        stopped_step=None if None in stops else max(stop or 0 for stop in stops),
        sites=wording.sites_of(observations),
        details={
            "ops": {op: evidence.host_ops[op].count for op in ops},
            "changes_graph": any(map(_changes_shape, ops)),
        },
    )


def _plain_name(op: str) -> str:
    """`huber_loss` for `aten::huber_loss_backward.out`."""
    return op.rpartition("::")[2].partition(".")[0].strip("_").removesuffix("_backward").removesuffix("_forward")


def _changes_shape(op: str) -> bool:
    return any(re.fullmatch(pattern, _plain_name(op)) for pattern in _CHANGING_SHAPE)


def _remedies(evidence: Evidence, ops: list[str], observations: list[Observation]) -> tuple[Remedy, ...]:
    """A library's setting for the calls that have one, and a replacement for the others."""
    known = [(each, libraries.recognise(libraries.FALLBACKS, each.stack)) for each in observations]
    settings = [remedy for _, behaviour in known if behaviour for remedy in behaviour.remedies(evidence)]
    others = [each for each, behaviour in known if not behaviour]
    settled = {each.op for each in observations} - {each.op for each in others}
    places = [
        remedy
        for each in others
        if not wording.is_backward(each.stack)
        for remedy in libraries.where_to_edit(each.stack)
    ]
    return tuple(dict.fromkeys([*settings, *_replacements([op for op in ops if op not in settled]), *places[:1]]))


def _replacements(ops: list[str]) -> tuple[Remedy, ...]:
    names: dict[Advice, list[str]] = {}
    plain_names = dict.fromkeys(map(_plain_name, ops))
    if "im2col" in plain_names:
        plain_names.pop("col2im", None)  # its gradient
    for name in plain_names:
        cure = next((cure for pattern, cure in _CURES.items() if re.fullmatch(pattern, name)), None)
        names.setdefault(cure or advice.NO_KNOWN_REPLACEMENT, []).append(name)
    return tuple(cure(" or ".join(its_names)) for cure, its_names in names.items())
