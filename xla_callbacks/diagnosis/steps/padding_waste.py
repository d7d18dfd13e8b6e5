"""Batches that are mostly padding, and one recommendation that also keeps the graphs few."""

import functools

from msgspec.structs import replace

from xla_callbacks.base.text import percent
from xla_callbacks.diagnosis.advice import tokens as advice
from xla_callbacks.diagnosis.steps import batching, padding, wording
from xla_callbacks.diagnosis.steps.batch_remedies import batches_in_a_graph
from xla_callbacks.diagnosis.steps.batching import Batching
from xla_callbacks.diagnosis.steps.evidence import Evidence
from xla_callbacks.measure.lengths import Rows
from xla_callbacks.schema.findings import Finding, Remedy
from xla_callbacks.schema.names import Kind, Phase, Severity

# Random lengths leave half of a batch empty however well it is padded, so a warning takes more than that.
_NOTABLE, _WASTEFUL = 0.3, 0.6
_LEAST_BATCHES, _LEAST_WIDTH = 8, 32
# Of the tokens that are left: what a way must save, and what it must save beyond a simpler one to take its place.
_WORTH_A_CHANGE, _WORTH_MORE_WORK = 0.2, 1 / 3


def find(evidence: Evidence) -> list[Finding]:
    sample, settings = evidence.setup.accounts.lengths, evidence.setup.settings
    fraction = sample.inputs.padding_fraction or 0.0
    own = 1 - (1 - fraction) / (1 - evidence.setup.accounts.repair_padding)  # no collator would undo the repair's
    if evidence.phase is not Phase.TRAIN or own < _NOTABLE or len(sample.latest) < _LEAST_BATCHES:
        return []
    width, field = max(each.width for each in sample.latest), sample.latest[0].field
    if width < _LEAST_WIDTH or not any(max(each.lengths) for each in sample.latest):
        return []
    most_shapes = max(1, int(padding.FEW_SHAPES ** (1 / batches_in_a_graph(evidence)) + 1e-9))
    limit = settings.get("max_positions")
    ways = _ways(sample.latest, sample.longest, most_shapes, limit if isinstance(limit, int) else None)
    remedies = _remedies(evidence, fraction, width, ways)
    if not remedies:
        return []
    saved = _saving(fraction, remedies[0].padding_fraction or 0.0)
    lost, lengths = _seconds_lost(evidence, saved), [length for each in sample.latest for length in each.lengths]
    message = f"{percent(fraction)} of {field} is padding: its sequences have {sum(lengths) / len(lengths):,.0f} tokens"
    message += f" on average and {sample.longest:,} at most, in rows of up to {width:,}"
    can_be_avoided = remedies[0].action != advice.PACK.action  # not every model can be given packed rows
    return [
        Finding(
            Kind.PADDING_WASTE,
            wording.by_cost(evidence, lost) if fraction >= _WASTEFUL and can_be_avoided else Severity.INFO,
            message,
            remedies=remedies,
            seconds_lost=lost,
            cost_method=f"the device's time on the {percent(saved)} of tokens that would go, unless the host hides it",
            first_step=evidence.first_step,
            details={
                "padding_fraction": fraction,
                "longest": sample.longest,
                "tokens_saved": {name: max(0.0, _saving(fraction, way.padding_fraction)) for name, way in ways.items()},
            },
        )
    ]


def agree_with_recompiles(findings: list[Finding], evidence: Evidence) -> None:
    """Less padding means more graphs, and the reverse. So where both are found, they get the same advice."""
    of_training = [finding for finding in findings if finding.phase is Phase.TRAIN]
    waste = next((each for each in of_training if each.kind is Kind.PADDING_WASTE), None)
    compiles = next((each for each in of_training if each.kind is Kind.RECOMPILATION and _pads(each)), None)
    if waste is None or compiles is None:
        return
    if waste.is_problem:
        shared = waste.remedies
    else:  # its figure is of the padding that it adds
        real = 1 - (evidence.setup.accounts.lengths.inputs.padding_fraction or 0.0)
        shared = tuple(
            replace(each, padding_fraction=1 - real * (1 - (each.padding_fraction or 0.0))) for each in _pads(compiles)
        )
        waste.seconds_lost = waste.cost_method = None
    others = (each for each in compiles.remedies if each.padding_fraction is None)
    waste.remedies, compiles.remedies = shared, (*shared, *others)


def _pads(finding: Finding) -> list[Remedy]:
    return [remedy for remedy in finding.remedies if remedy.padding_fraction is not None]


@functools.lru_cache(maxsize=1)
def _ways(batches: tuple[Rows, ...], longest: int, most_shapes: int, limit: int | None) -> dict[str, Batching]:
    """Simplest first."""
    widest = max(each.width for each in batches)
    shorter = batching.with_shorter_maximum(batches, longest)
    return {
        advice.SHORTEN_MAXIMUM.action: shorter,
        advice.PAD_TO_LONGEST.action: batching.padded_to_longest(batches, most_shapes, limit),
        advice.GROUP_BY_LENGTH.action: batching.grouped_by_length(batches, most_shapes, limit),
        advice.PACK.action: batching.packed(batches, widest),
    }


def _remedies(evidence: Evidence, fraction: float, width: int, ways: dict[str, Batching]) -> tuple[Remedy, ...]:
    shorter, longest, grouped, packed = ways.values()
    settings, mixed = evidence.setup.settings, batches_in_a_graph(evidence)
    has_strategy = "train_sampling_strategy" in settings  # transformers 5
    argument = 'train_sampling_strategy="group_by_length"' if has_strategy else "group_by_length=True"
    candidates = [
        advice.SHORTEN_MAXIMUM(value=shorter.size, current=width, padding_fraction=shorter.padding_fraction),
        advice.PAD_TO_LONGEST(
            value=longest.size, graphs_left=longest.shapes**mixed, padding_fraction=longest.padding_fraction
        ),
        advice.GROUP_BY_LENGTH(
            argument, grouped.size, graphs_left=grouped.shapes**mixed, padding_fraction=grouped.padding_fraction
        ),
    ]
    chosen: tuple[Remedy, ...] = ()
    for remedy in candidates:
        if _saving(fraction, left := remedy.padding_fraction or 0.0) >= (
            _WORTH_MORE_WORK if chosen else _WORTH_A_CHANGE
        ):
            chosen, fraction = (remedy,), left
    if _saving(fraction, packed.padding_fraction) >= _WORTH_A_CHANGE:
        chosen += (advice.PACK(value=packed.size, padding_fraction=packed.padding_fraction),)
    return chosen


def _saving(before: float, after: float) -> float:
    """The share of all tokens that goes when the padding falls from one share to the other."""
    return 1 - (1 - before) / (1 - after)


def _seconds_lost(evidence: Evidence, saved: float) -> float | None:
    """The device's time is taken to fall with the tokens. Attention's falls faster."""
    usual = evidence.undisturbed if evidence.undisturbed.steps else evidence.totals
    if (busy := usual.busy_seconds) is None:
        return None
    return min(busy * saved, usual.device_wait) * evidence.steps / usual.steps
