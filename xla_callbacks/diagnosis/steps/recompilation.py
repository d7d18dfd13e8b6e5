"""Graphs that keep being compiled: because the batch changes, or because a line of the step does."""

import math
from typing import NamedTuple

from xla_callbacks.base.text import counted
from xla_callbacks.diagnosis.advice import graphs as advice
from xla_callbacks.diagnosis.steps import batch_remedies, libraries, op_remedies, padding, wording
from xla_callbacks.diagnosis.steps.compile_causes import START_UP_STEPS
from xla_callbacks.diagnosis.steps.evidence import MAX_SHAPES, Evidence
from xla_callbacks.probes import source, stacks
from xla_callbacks.probes.graphs import ChangeKind, GraphChange
from xla_callbacks.probes.observations import Observation
from xla_callbacks.probes.source import ReadStyle
from xla_callbacks.schema.findings import Finding, Remedy
from xla_callbacks.schema.names import Kind, Phase, Severity

_ONE_OFF_COMPILES = 3  # at the first log, evaluation and save
_LEAST_QUIET_STEPS = 20
_MANY_GRAPHS_AT_START_UP = 16
_MOST_LAYERS = 4


class _Explanation(NamedTuple):
    text: str
    remedies: tuple[Remedy, ...]
    stack: stacks.Stack = ()
    shapes_left: int = 1


def find(evidence: Evidence) -> list[Finding]:
    return [*_after_start_up(evidence), *_at_start_up(evidence)]


def _after_start_up(evidence: Evidence) -> list[Finding]:
    compiles, recurs, shapes_vary = evidence.compiles, is_recurring(evidence), len(evidence.shapes) > 1
    if not (recurs or compiles.steps >= 3 or (compiles.steps and shapes_vary)):
        return []
    by_batch = batches_explain_them(evidence)
    why = explain_by_batch(evidence) if by_batch else _explain_by_line(evidence)
    change = evidence.observations.graphs.change
    from_cache = 2 * evidence.setup.cache_loads > evidence.totals.compiles
    graphs = counted(compiles.count, "new graph") if compiles.count >= 2 * compiles.steps else "a new graph"
    did = f"loaded {graphs} from the persistent cache" if from_cache else f"compiled {graphs}"
    finding = Finding(
        Kind.RECOMPILATION,
        Severity.INFO,
        f"{wording.some_of_the_steps(evidence, compiles.steps)} {did} after start-up",
        count=compiles.count,
        seconds_lost=compiles.totals.compile,
        cost_method="compile time after start-up, as the runtime measured it",
        first_step=compiles.first_step,
        stopped_step=compiles.stopped_at(evidence.steps, most_strays=_ONE_OFF_COMPILES),
        details={
            "cause": "batch" if by_batch else "step",
            "steps": compiles.steps,
            "of_a_shape": change is not None and change.kind is ChangeKind.SHAPE,
        },
    )
    if recurs:
        finding.seconds_lost = _seconds_lost(evidence, why.shapes_left)
        finding.cost_method = "the time of the steps that compiled, less a usual step's and the graphs still needed"
        finding.severity = wording.by_cost(evidence, finding.seconds_lost)
        site = stacks.site(why.stack, None, stacks.library_function(why.stack))
        finding.sites = [site] if site else []
    if recurs or by_batch:
        finding.message += f"; {why.text}"
        finding.remedies = why.remedies if recurs or why.shapes_left < len(evidence.shapes) else ()
    return [finding]


def _at_start_up(evidence: Evidence) -> list[Finding]:
    """A loop inside the step, as in `generate()`, compiles all its graphs in the first steps."""
    start_up = evidence.start_up
    if start_up.compiles < max(_MANY_GRAPHS_AT_START_UP, 2 * evidence.thresholds.recompile_steps) or not start_up.reads:
        return []
    known = [libraries.recognise(libraries.READS, each.stack) for each in evidence.observations.reads.values()]
    generates = any(each and each.topic == "generate" for each in known) or (
        evidence.phase is Phase.EVAL and bool(evidence.setup.settings.get("predict_with_generate"))
    )
    why = "generate() needs new graphs for each token" if generates else "each of its reads cuts off a new one"
    is_costly = start_up.compile >= evidence.thresholds.bound_fraction * evidence.totals.seconds
    return [
        Finding(
            Kind.RECOMPILATION,
            wording.by_cost(evidence, start_up.compile) if is_costly else Severity.INFO,
            f"the first {counted(start_up.steps, *evidence.noun)} compiled {start_up.compiles} graphs; {why}",
            remedies=(libraries.cure_for_generate(evidence)() if generates else advice.FEWER_GRAPHS_IN_A_STEP(),),
            count=start_up.compiles,
            seconds_lost=start_up.compile,
            cost_method="their compile time, as the runtime measured it",
            first_step=evidence.first_step,
            topic="start_up",
            details={"cause": "start_up"},
        )
    ]


def batches_explain_them(evidence: Evidence) -> bool:
    are_mostly_new = 2 * evidence.unexplained_compiles.steps <= evidence.compiles.steps
    return len(evidence.shapes) > 1 and (are_mostly_new or batch_remedies.mixes_explain_the_compiles(evidence))


def is_recurring(evidence: Evidence) -> bool:
    limits, compiles, unexplained = evidence.thresholds, evidence.compiles, evidence.unexplained_compiles
    shapes = len(evidence.shapes)
    # Each batch shape may need a second graph, as the first step or beside a log.
    allowance = min(shapes, limits.batch_shapes) - 1
    if unexplained.steps >= limits.recompile_steps + max(allowance, 0):
        return True
    if shapes > limits.batch_shapes and compiles.steps > limits.batch_shapes - START_UP_STEPS:
        return _new_shapes_keep_coming(evidence)
    # A run too short to settle: it compiled in nearly every step to the end, and no batch shape came back.
    after_start_up = evidence.steps - START_UP_STEPS
    if not evidence.is_final or compiles.steps < max(3, 0.8 * after_start_up) or limits.recompile_steps > 100:
        return False
    many_shapes = shapes > padding.FEW_SHAPES and math.isfinite(limits.batch_shapes)
    return compiles.within(1, evidence.steps) > 0 and (unexplained.steps >= 3 or many_shapes)


def _new_shapes_keep_coming(evidence: Evidence) -> bool:
    """A dozen buckets look like ever new lengths at first, but soon come again."""
    shapes, compiles, twice_a_few = evidence.shapes, evidence.compiles, 2 * evidence.thresholds.batch_shapes
    quiet_steps = max(_LEAST_QUIET_STEPS, evidence.steps // 2)
    if evidence.steps > quiet_steps and not compiles.within(quiet_steps, evidence.steps):
        return False
    mostly_once = 2 * sum(count == 1 for count in shapes.values()) >= len(shapes)
    return len(shapes) > twice_a_few or (mostly_once and (evidence.is_final or evidence.steps > twice_a_few))


def read_behind_the_compiles(evidence: Evidence) -> Observation | None:
    """The read whose value is compiled into the graph, or which compiles a graph of its own each time."""
    seen = evidence.observations
    if batches_explain_them(evidence):
        return None
    if (change := seen.graphs.change) is None or not seen.graphs.confirmations:
        compiling = [read for read in seen.reads.values() if read.compiles >= 2 and read.compiles >= read.count / 2]
        return max(compiling, key=lambda read: read.compiles, default=None)
    if (known := libraries.recognise(libraries.CHANGES, change.stack)) and known.topic == "trainer_outputs":
        return None  # the Trainer reads their sizes too, but they grow because it joins them
    changing_line = stacks.split(change.stack)[1]
    for read in seen.reads.values() if changing_line and change.kind in (ChangeKind.VALUE, ChangeKind.SHAPE) else ():
        reading_line = stacks.split(read.stack)[1]
        is_used_there = reading_line == changing_line and read.reading.style in (ReadStyle.INDEX, ReadStyle.SIZE)
        if reading_line and changing_line and (is_used_there or source.feeds(reading_line, changing_line)):
            return read
    return None


def _seconds_lost(evidence: Evidence, shapes_left: int) -> float:
    compiling, usual = evidence.compiles.totals, evidence.undisturbed
    lost = compiling.compile
    if usual.steps:  # lowering a graph and running it for the first time cost too
        lost = max(lost, compiling.seconds - compiling.steps * usual.seconds / usual.steps)
    return lost * max(0.0, 1 - (shapes_left - 1) / compiling.steps)


def _explain_by_line(evidence: Evidence) -> _Explanation:
    graphs, read = evidence.observations.graphs, read_behind_the_compiles(evidence)
    if read is not None and graphs.change is not None and graphs.confirmations:
        what = read.reading.argument or "a value"
        text = f"{what} is read from the device, and the number is then compiled into {graphs.change.op}"
        return _Explanation(text, (op_remedies.for_a_tensor_argument(read.reading, graphs.change.op),), read.stack)
    if read is not None and evidence.setup.is_sharded:
        return _Explanation(
            "reading a sharded tensor compiles a gather each time", (advice.GATHER_LESS_OFTEN(),), read.stack
        )
    if read is not None:
        return _Explanation(
            "what this line reads is another graph each time", (advice.LOOK_FOR_THE_CHANGE(),), read.stack
        )
    if (change := graphs.change) is None:
        batch = "new batch shapes explain few of them" if len(evidence.shapes) > 1 else "the batch keeps its shape"
        return _Explanation(f"{batch}, so something in the step changes", (advice.LOOK_FOR_THE_CHANGE(),))
    text, remedy = _describe_change(change)
    if (known := libraries.recognise(libraries.CHANGES, change.stack)) and known.cure:
        return _Explanation(f"the cause is {known.name}: {text}", known.remedies(evidence), change.stack)
    return _Explanation(
        text if change.stack else f"in the backward pass, {text}",
        (remedy, *libraries.where_to_edit(change.stack)),
        change.stack,
    )


def _describe_change(change: GraphChange) -> tuple[str, Remedy]:
    op, values = change.op, f"{change.before}, then {change.after}"
    match change.kind:
        case ChangeKind.VALUE:
            remedy = op_remedies.for_a_changing_value(op)
            return f"{op} gets a Python value that changes{f' ({values})' if change.before else ''}", remedy
        case ChangeKind.SHAPE:
            return f"{op} works on a tensor whose shape changes ({values})", op_remedies.for_a_changing_shape(op)
        case ChangeKind.LAYERS:
            rest = len(change.layers) - _MOST_LAYERS
            names = ", ".join(change.layers[:_MOST_LAYERS]) + (f" and {rest} more" if rest > 0 else "")
            return f"layers run in some steps and not in others: {names}", advice.MASK_LAYERS()
        case ChangeKind.WIRING:
            return f"the ops and shapes stay, but {op} gets other tensors from step to step", advice.CHOOSE_ON_DEVICE()
        case ChangeKind.EQUAL_NUMBERS:
            text = (
                f"{op} gets a Python number that sometimes equals another, or 0 or 1, and each such pattern is a graph"
            )
            return text, advice.NUMBERS_AS_TENSOR()
    return f"{op} runs more often in some steps than in others", advice.RUN_SAME_OPS()


def explain_by_batch(evidence: Evidence) -> _Explanation:
    varying = padding.variations(evidence.shapes)
    if not varying:
        kinds = [{(array.path, len(array.shape), array.dtype) for array in arrays} for arrays in evidence.shapes]
        odd = sorted({path for path, *_ in set.union(*kinds) - set.intersection(*kinds)})
        return _Explanation(
            f"batches differ in their fields, ranks or types: {', '.join(odd[:3])}", (advice.SAME_FIELDS(),)
        )
    text = "; ".join(_describe_variation(each, is_capped=len(evidence.shapes) >= MAX_SHAPES) for each in varying[:2])
    if (mixed := batch_remedies.batches_in_a_graph(evidence)) > 1:
        text += f", and each mix of sizes in {mixed} accumulated batches is a graph"
    cure = batch_remedies.for_varying_batches(evidence, varying)
    return _Explanation(text, cure.remedies, shapes_left=cure.shapes_left)


def _describe_variation(variation: padding.Variation, *, is_capped: bool) -> str:
    sizes, paths = set(variation.sizes), variation.paths
    others = (
        f" (and {', '.join(paths[1:4])}{f' and {len(paths) - 4} more' if len(paths) > 4 else ''})"
        if len(paths) > 1
        else ""
    )
    count = f"{'at least ' if is_capped else ''}{len(sizes)} sizes"
    return f"{paths[0]}{others} changes in dimension {variation.dimension}: {count} from {min(sizes)} to {max(sizes)}"
