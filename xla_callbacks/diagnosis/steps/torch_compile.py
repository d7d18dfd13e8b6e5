"""Functions that `torch.compile` compiles again and again, gives up on, or cuts into pieces."""

import re

from xla_callbacks.base.text import counted
from xla_callbacks.diagnosis.advice import torch_compile as advice
from xla_callbacks.diagnosis.steps import padding, recompilation, wording
from xla_callbacks.diagnosis.steps.compiled_code import BreakingLine, RecompiledFunction
from xla_callbacks.diagnosis.steps.evidence import Evidence
from xla_callbacks.diagnosis.steps.guards import GuardKind
from xla_callbacks.probes import stacks
from xla_callbacks.schema.findings import Finding, Remedy, Site
from xla_callbacks.schema.names import Kind, Severity

# Dynamo allows a function 8 graphs. A Python value that has changed this often will go on, and use them up.
_STEPS_OF_A_CHANGING_VALUE = 4
_LEARNING_RATE = re.compile(r"param_groups\[\d+\]\['lr'\]")
_MOST_SITES, _MOST_REASONS = 10, 3
_CURES = {
    GuardKind.NUMBER: advice.NUMBER_IN_A_TENSOR,
    GuardKind.VALUE: advice.VALUE_OUTSIDE,
    GuardKind.LENGTH: advice.VALUE_OUTSIDE,
    GuardKind.OBJECT: advice.SAME_OBJECT,
    GuardKind.SHAPE: advice.SAME_SHAPE,
}
# By a phrase in the first line of Dynamo's reason.
_BREAKS = (
    (r"generic_jump|[Dd]ata-dependent (branch|jump)", "a branch on a tensor's value", advice.BRANCH_IN_THE_GRAPH),
    (r"\.item|\.tolist|\.numpy|local_scalar", "a read of a tensor's value", advice.MOVE_OUT_OF_THE_GRAPH),
    (
        r"[Dd]ynamic shape op|[Dd]ata.dependent op",
        "an op whose result's shape depends on values",
        advice.MASK_IN_THE_GRAPH,
    ),
    (r"compiler\.disable|_dynamo\.graph_break", "code that asks not to be compiled", advice.LIST_THE_BREAKS),
    (r"builtin|[Ll]ogg(er|ing)", "a call of a Python function such as print", advice.MOVE_OUT_OF_THE_GRAPH),
)


def recompiles(evidence: Evidence) -> list[Finding]:
    """In place of what the runtime's own counts would say of the same steps."""
    code, by_counts = evidence.compiled_code, recompilation.find(evidence)
    if not code.functions:
        return by_counts
    # Past its limit Dynamo is silent, while the runtime goes on compiling for the same reason.
    has_given_up = any(function.limit_step is not None for function in code.functions.values())
    is_all = has_given_up or 2 * code.steps >= evidence.compiles.steps
    own = _recompiles(evidence, recurs=is_all and recompilation.is_recurring(evidence), is_all=is_all)
    return [own, *(finding for finding in by_counts if finding.topic or not is_all)]


def _recompiles(evidence: Evidence, *, recurs: bool, is_all: bool) -> Finding:
    code = evidence.compiled_code
    # A function is reported before those that resume it after a graph break, which only see its results.
    worst = max(code.functions.values(), key=lambda each: (each.limit_step is not None, each.main_guard.steps))
    failed, name = worst.main_guard, _name(worst)
    keeps_changing = failed.steps >= min(_STEPS_OF_A_CHANGING_VALUE, evidence.thresholds.recompile_steps)
    is_a_value = (
        failed.guard.kind not in (GuardKind.SHAPE, GuardKind.MODE) and evidence.thresholds.recompile_steps < 100
    )
    matters = recurs or worst.limit_step is not None or (keeps_changing and is_a_value)
    why, remedies = _explain(evidence, worst)
    message = f"torch.compile compiled {name} again in {wording.some_of_the_steps(evidence, code.steps)}: {why}"
    if worst.limit_step is not None:
        message = (
            f"torch.compile reached its recompile limit for {name} in {evidence.noun[0]} {worst.limit_step}, and now "
            f"runs it uncompiled, in eager mode, whenever no earlier graph fits: {why}"
        )
    lost = max(code.seconds, evidence.compiles.totals.compile if is_all else 0.0)
    function = (worst.definition,) if worst.definition else ()
    site = stacks.site((*failed.stack, *function, *worst.callers), None, None)
    return Finding(
        Kind.RECOMPILATION,
        wording.by_cost(evidence, lost) if matters else Severity.INFO,
        message,
        remedies=remedies if matters else (),
        count=sum(function.count for function in code.functions.values()),
        seconds_lost=None if worst.limit_step == evidence.first_step else lost,
        cost_method="the time of those compiles; what an uncompiled step loses is not counted",
        first_step=min(function.first_step for function in code.functions.values()),
        topic="torch_compile" if worst.limit_step is None else "recompile_limit",
        sites=[site] if site else [],
        details={
            "cause": "batch" if _is_the_batch(evidence, worst) else "step",
            "function": name,
            "guard": failed.guard.words,
            "limit_step": worst.limit_step,
        },
    )


def _name(function: RecompiledFunction) -> str:
    if (definition := function.definition) is None:
        return "a function"
    if stacks.split((definition,))[1] is not None:
        return f"{definition.function}()"
    caller = next((call for call in function.callers if "_dynamo" not in _library_file(call)), None)
    if caller and caller.function.endswith("_call_impl") and definition.function != "forward":  # but a wrapper of it
        return "a module's forward()"
    return f"{definition.function}() in {_library_file(definition)}"


def _library_file(call: stacks.Call) -> str:
    return call.file.rpartition("-packages/")[2]


def _is_the_batch(evidence: Evidence, function: RecompiledFunction) -> bool:
    is_a_shape = function.main_guard.guard.kind is GuardKind.SHAPE
    return is_a_shape and bool(padding.variations(evidence.shapes)) and recompilation.batches_explain_them(evidence)


def _explain(evidence: Evidence, function: RecompiledFunction) -> tuple[str, tuple[Remedy, ...]]:
    guard = function.main_guard.guard
    if _is_the_batch(evidence, function):
        by_batch = recompilation.explain_by_batch(evidence)
        return (
            f"the {'' if by_batch.text.startswith('batch') else 'batch field '}{by_batch.text}",
            by_batch.remedies or (advice.RAISE_THE_LIMIT(),),
        )
    if _LEARNING_RATE.search(guard.subject):
        return "the learning rate is a Python number, and each value is compiled in", (advice.RATE_IN_A_TENSOR(),)
    # A limit that is used up within one step is shared by many layers, each of which will stay as it is.
    if guard.kind is GuardKind.MODE or function.limit_step == evidence.first_step:
        return guard.words, (advice.RAISE_THE_LIMIT(),)
    return guard.words, (_CURES.get(guard.kind, advice.LIST_THE_GUARDS)(guard.subject),)


def graph_breaks(evidence: Evidence) -> list[Finding]:
    """What a break costs cannot be measured, so it is never a warning."""
    lines = list(evidence.compiled_code.breaks.values())
    if not lines:
        return []
    reasons = dict(map(_reason, lines))
    message = f"torch.compile has {counted(len(lines), 'graph break')}, where it leaves the graph and runs Python: "
    message += "; ".join(list(reasons)[:_MOST_REASONS])
    if skipped := next((line for line in lines if line.skips_function), None):
        message += f". Because of that, {skipped.stack[0].function}() is not compiled at all"
    own = dict(_reason(line) for line in lines if not stacks.split(line.stack)[0])
    return [
        Finding(
            Kind.GRAPH_BREAK,
            Severity.INFO,
            message,
            remedies=tuple(dict.fromkeys(own.values()))[:_MOST_REASONS] or (advice.LIST_THE_BREAKS(),),
            count=len(lines),
            first_step=min(line.first_step for line in lines),
            sites=_sites(lines),
            details={"lines": [f"{line.stack[0].file}:{line.stack[0].line}" for line in lines[:_MOST_SITES]]},
        )
    ]


def _reason(line: BreakingLine) -> tuple[str, Remedy]:
    headline = line.reason.strip().partition("\n")[0]
    known = ((words, cure()) for pattern, words, cure in _BREAKS if re.search(pattern, headline))
    words, remedy = next(known, (headline[:120], advice.LIST_THE_BREAKS()))
    inside, _ = stacks.split(line.stack)
    return words + (f" in {_library_file(inside[0])}:{inside[0].line}" if inside else ""), remedy


def _sites(lines: list[BreakingLine]) -> list[Site]:
    sites = (stacks.site(line.stack, None, None) for line in lines)
    return list({(site.file, site.line): site for site in sites if site}.values())[:_MOST_SITES]
