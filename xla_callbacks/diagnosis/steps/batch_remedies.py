"""Chooses the cure for batches that change shape, in the terms of the user's loader, and counts the graphs left."""

import math
from typing import NamedTuple

from xla_callbacks.diagnosis.advice import graphs as advice
from xla_callbacks.diagnosis.advice import repair
from xla_callbacks.diagnosis.steps import padding
from xla_callbacks.diagnosis.steps.evidence import Evidence
from xla_callbacks.schema.findings import Remedy
from xla_callbacks.schema.names import Phase, Trainer

_WORTH_BUCKETS = 0.05  # less padding than with a multiple
_ROLES_OF_A_MICRO_BATCH = 3  # the first makes the gradients, the others add to them, and the last updates


class Cure(NamedTuple):
    """The remedies, and the mixes of batch shapes that would be left."""

    remedies: tuple[Remedy, ...]
    shapes_left: int = 1


def for_varying_batches(evidence: Evidence, varying: list[padding.Variation]) -> Cure:
    short = next(filter(padding.is_short_last_batch, varying), None)
    loader = evidence.loader
    has_no_short_end = loader.batch_size is not None and loader.last_batch_size == loader.batch_size
    if has_no_short_end or evidence.setup.settings.get("dataloader_drop_last"):
        short = None
    # Dropping a batch of an evaluation would change its metric.
    drop_last = (advice.DROP_LAST(value=max(short.sizes)),) if short and evidence.phase is Phase.TRAIN else ()
    to_pad = [variation for variation in varying if not (short and padding.is_short_last_batch(variation))]
    padded = _by_padding(evidence, to_pad) if to_pad else Cure(())
    return Cure((*padded.remedies, *drop_last), padded.shapes_left)


def batches_in_a_graph(evidence: Evidence) -> int:
    """Only a barrier ends the graph that sums the gradients. Hugging Face's are all between steps."""
    if _compiles_batches_apart(evidence):
        return 1
    totals = evidence.totals
    ends = totals.steps if evidence.setup.trainer is Trainer.HUGGINGFACE else max(totals.barriers, totals.steps)
    return max(1, round(evidence.batches / ends))


def _compiles_batches_apart(evidence: Evidence) -> bool:
    """An eager device and `torch.compile` compile for one batch's shape, whatever else is in the step."""
    return bool(evidence.totals.eager or evidence.compiled_code.functions)


def mixes_explain_the_compiles(evidence: Evidence) -> bool:
    """With accumulation, shapes that have all been seen still come in new orders."""
    mixed = batches_in_a_graph(evidence)
    return (
        mixed > 1
        and len(evidence.shapes) ** mixed >= evidence.compiles.steps
        and not evidence.observations.graphs.confirmations
    )


def _by_padding(evidence: Evidence, varying: list[padding.Variation]) -> Cure:
    """A graph that holds several batches is one for each mix of their shapes. A read cuts off one for each shape."""
    compiles, main, mixed = evidence.compiles, varying[0], batches_in_a_graph(evidence)
    batches = max(1, round(evidence.batches / evidence.steps))
    roles = min(batches // mixed, _ROLES_OF_A_MICRO_BATCH)
    cut_off = max(0, math.ceil((round(compiles.count / max(compiles.steps, 1)) - batches // mixed) / batches))
    if _compiles_batches_apart(evidence):
        roles, cut_off = 1, 0
    most_shapes = max(1, int(padding.FEW_SHAPES ** (1 / mixed) + 1e-9))
    if (shapes := len(set(zip(*(each.sizes for each in varying), strict=True)))) <= most_shapes:
        return Cure((), shapes**mixed)

    def effect(left: padding.Padding) -> dict:
        return {"graphs_left": roles * left.shapes**mixed + cut_off * left.shapes, "padding_fraction": left.fraction}

    settings = evidence.setup.settings
    is_text = main.dimension == 1 and any(path.endswith(("input_ids", "labels")) for path in main.paths)
    limit, current, place = (
        settings.get(name) if is_text else None for name in ("max_positions", "pad_to_multiple_of", "padding_set_in")
    )
    best = padding.best_multiple(varying, most_shapes, limit if isinstance(limit, int) else None)
    if main.dimension == 0 or not isinstance(place, str):
        entry = advice.FIX_BATCH_SIZE if main.dimension == 0 else advice.PAD_TO_MULTIPLE
        remedies = [entry(main.paths[0], best.multiple, **effect(best))]
        if len(varying) == 1:
            buckets = padding.best_buckets(main, most_shapes)
            if buckets.fraction < best.fraction - _WORTH_BUCKETS:
                remedies.append(advice.PAD_TO_BUCKETS(main.paths[0], buckets.buckets, **effect(buckets)))
    else:
        entry = advice.PAD_IN_COLLATOR if place == "collator" else advice.PAD_IN_CONFIG
        remedies = [entry(place, best.multiple, current=current if isinstance(current, int) else None, **effect(best))]
    lengths = padding.best_buckets(main, most_shapes).buckets if is_text and len(varying) == 1 else None
    remedies += repair.offered(evidence.shapes, settings, lengths)
    return Cure(tuple(remedies), best.shapes**mixed)
