"""Explains an out-of-memory error: what did not fit, beside what the run knows, and which cure fits."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from xla_callbacks.base.text import percent, size
from xla_callbacks.diagnosis.advice import memory as advice
from xla_callbacks.diagnosis.advice import pace
from xla_callbacks.schema import codec
from xla_callbacks.schema.findings import Finding, Remedy
from xla_callbacks.schema.memory import ListedBuffer, Resident, Shortage, ShortageStage
from xla_callbacks.schema.names import Kind, Phase, Severity
from xla_callbacks.schema.records import Array

_TILE = (128, 8)  # the last two dimensions in memory, last first
_MUCH_PADDING = 0.25
_CROWDED = 0.9  # of the capacity, for what no batch size changes
_HEAVY = 0.5
_MARGIN = 0.9
_SETTLED_BATCHES = 10  # a shape that has run so often did fit
_MOST_FIELDS = 2


@dataclass(frozen=True)
class Circumstances:
    """What a run knew when memory ran out. A log knows none of it."""

    step: int | None = None
    phase: Phase = Phase.TRAIN
    batch: tuple[Array, ...] = ()
    batch_size: int | None = None
    accumulation: int = 1
    earlier_shapes: Mapping[tuple[Array, ...], int] = field(default_factory=dict)  # how often each has run
    resident: Resident | None = None
    has_f32_weights: bool = False
    checkpoints: bool = False
    capacity: int | None = None
    growth: tuple[int, int] | None = None  # of device memory, from and to


def explained(shortage: Shortage, known: Circumstances) -> Finding:
    pieces = [_what_failed(shortage), _largest_buffer(shortage), *_beside(shortage, known)]
    details = codec.as_dict(shortage) | {
        "resident_bytes": known.resident.total if known.resident else None,
        "is_new_shape": known.batch not in known.earlier_shapes if known.batch else None,
    }
    return Finding(
        Kind.OUT_OF_MEMORY,
        Severity.CRITICAL,
        "; ".join(filter(None, pieces)),
        remedies=tuple(_remedies(shortage, known)),
        first_step=known.step,
        phase=known.phase,
        details=details,
    )


def _what_failed(shortage: Shortage) -> str:
    needed, limit, space = shortage.needed_bytes, shortage.limit_bytes, shortage.memory_space
    if needed is None:
        return f"the device ran out of {space or 'memory'}, and we could not read how much was needed"
    if shortage.stage is ShortageStage.COMPILING:
        return f"{'one op' if _is_scratch(shortage) else 'a graph'} needs {size(needed)} of {size(limit)} {space}"
    what = "loading a program" if shortage.stage is ShortageStage.LOADING else "a new buffer"
    if _is_fragmented(shortage):
        return (
            f"{what} needs {size(needed)} in one piece, and of {size(shortage.free_bytes)} free only {size(limit)} is"
        )
    return f"{what} needs {size(needed)}" + ("" if limit is None else f", and {size(limit)} is free")


def _largest_buffer(shortage: Shortage) -> str:
    if not shortage.largest_buffers:
        return ""
    first, *others = shortage.largest_buffers
    text = f"the largest buffer is {first.shape or 'of unknown shape'}" + (f" ({first.op})" if first.op else "")
    if first.bytes is None:
        return text
    text += f", {size(first.bytes)}"
    if first.padding_bytes is not None:
        text += f", of which {size(first.padding_bytes)} is padding" if first.padding_bytes else ", with no padding"
    if (shortage.padding_bytes or 0) > (first.padding_bytes or 0):
        text += f" ({size(shortage.padding_bytes)} in the largest {len(others) + 1})"
    return text


def _beside(shortage: Shortage, known: Circumstances) -> Iterator[str]:
    if not _is_scratch(shortage):
        if known.resident:
            yield f"weights, gradients and state hold at least {size(known.resident.total)}"
        elif shortage.argument_bytes:
            yield f"its arguments, such as weights and their state, hold {size(shortage.argument_bytes)}"
    if known.batch:
        largest = sorted(known.batch, key=lambda array: -math.prod(array.shape))[:_MOST_FIELDS]
        batch = "the batch, " + ", ".join(f"{array.path} {list(array.shape)}" for array in largest)
        if runs := known.earlier_shapes.get(known.batch):
            yield f"{batch}, has a shape that had run {'once' if runs == 1 else f'{runs:,} times'}"
        else:
            yield f"{batch}, {'has a new shape' if known.earlier_shapes else 'was the first'}"
    if known.growth:
        yield "device memory had been growing, from {} to {}".format(*map(size, known.growth))


def _is_scratch(shortage: Shortage) -> bool:
    return shortage.memory_space not in (None, "hbm")


def _is_fragmented(shortage: Shortage) -> bool:
    return (shortage.limit_bytes or 0) < (shortage.needed_bytes or 0) <= (shortage.free_bytes or 0)


def _remedies(shortage: Shortage, known: Circumstances) -> Iterator[Remedy]:
    """The likeliest cure first, and no more than can be read at a glance."""
    if _is_scratch(shortage):
        op = next((buffer.op for buffer in shortage.largest_buffers if buffer.op), None)
        yield advice.CHANGE_THE_OP(op or "one op")
        if shortage.is_scoped and shortage.memory_space == "vmem":
            yield advice.RAISE_SCOPED_LIMIT(value=1024 * math.ceil((shortage.needed_bytes or 0) / 2**20))
        return
    if known.growth:
        yield pace.FIND_KEPT_TENSORS()
        return
    fixed, capacity = _fixed_bytes(shortage, known), _capacity(shortage, known)
    if capacity and fixed >= _CROWDED * capacity:
        yield advice.SHARD_MODEL()
        yield from [advice.HALVE_WEIGHTS()] * known.has_f32_weights
        return
    has_fitted = known.earlier_shapes.get(known.batch, 0) >= _SETTLED_BATCHES
    first = (
        _rounding(shortage) or _shape_limit(known) or (advice.AVOID_FRAGMENTS() if _is_fragmented(shortage) else None)
    )
    if first is None and has_fitted and shortage.stage in (ShortageStage.LOADING, ShortageStage.ALLOCATING):
        first = pace.FIND_KEPT_TENSORS()  # the same graph, so something else has taken the room
    yield from filter(None, (first, smaller := _smaller_batch(shortage, known)))
    if first is None or smaller is None:
        yield from _other_savings(shortage, known, is_heavy=bool(capacity and fixed >= _HEAVY * capacity))


def _other_savings(shortage: Shortage, known: Circumstances, *, is_heavy: bool) -> Iterator[Remedy]:
    if known.phase is Phase.TRAIN and not known.checkpoints:
        yield advice.CHECKPOINT_LAYERS()
    if is_heavy and known.has_f32_weights:
        yield advice.HALVE_WEIGHTS()
    elif shortage.largest_buffers and all(
        (each.shape or "").startswith("f32") for each in shortage.largest_buffers[:3]
    ):
        yield advice.HALVE_ACTIVATIONS()
    elif known.batch_size == 1 or is_heavy:
        yield advice.SHARD_MODEL()


def _capacity(shortage: Shortage, known: Circumstances) -> int | None:
    return shortage.limit_bytes if shortage.stage is ShortageStage.COMPILING else known.capacity


def _fixed_bytes(shortage: Shortage, known: Circumstances) -> int:
    """What no batch size changes. The runtime's own figure comes first; gradients are part of its program."""
    resident = known.resident or Resident()
    return resident.total if not shortage.argument_bytes else shortage.argument_bytes + resident.gradients


def _smaller_batch(shortage: Shortage, known: Circumstances) -> Remedy | None:
    """All that is not fixed is taken to shrink with the batch."""
    needed, limit, share, how = shortage.needed_bytes, shortage.limit_bytes, 0.5, "a first guess"
    if needed and limit and needed > limit and shortage.stage is not ShortageStage.ALLOCATING:
        fixed = _fixed_bytes(shortage, known) if shortage.stage is ShortageStage.COMPILING else 0
        share, how = _MARGIN * (limit - fixed) / (needed - fixed), "an estimate"
    if (batch := known.batch_size) is None:
        times = 2 ** math.ceil(-math.log2(share))
        return advice.SMALLER_BATCH_BY(f"{how}: {percent(share)} may fit" if how == "an estimate" else how, times)
    if batch < 2 or batch * share < 1:
        return None
    # One that divides the batch keeps the samples of a step as they are.
    smaller = max(each for each in range(1, int(batch * share) + 1) if batch % each == 0)
    if known.phase is Phase.EVAL:
        return advice.SMALLER_EVALUATION_BATCH(how, smaller, current=batch)
    return advice.SMALLER_BATCH(how, (smaller, known.accumulation * batch // smaller), current=batch)


def _rounding(shortage: Shortage) -> Remedy | None:
    excess = (shortage.needed_bytes or 0) - (shortage.limit_bytes or 0)
    if not shortage.padding_bytes or shortage.padding_bytes < min(excess, _MUCH_PADDING * (shortage.needed_bytes or 0)):
        return None
    worst = max(shortage.largest_buffers, key=lambda buffer: buffer.padding_bytes or 0)
    share = (worst.padding_bytes or 0) / (worst.bytes or 1)
    if share < _MUCH_PADDING or (found := _padded_dimension(worst)) is None:
        return None
    dimension, current, padded = found
    return advice.ROUND_DIMENSION(
        f"dimension {dimension} of {worst.shape}", padded, current=current, padding_fraction=share
    )


def _padded_dimension(buffer: ListedBuffer) -> tuple[int, int, int] | None:
    """Its place, its size and the size that a tile makes of it, for the one that grows most."""
    sizes = [int(each) for each in re.findall(r"\d+", (buffer.shape or "").partition("[")[2])]
    order = buffer.minor_to_major if sorted(buffer.minor_to_major) == [*range(len(sizes))] else ()
    tiled = zip(order or reversed(range(len(sizes))), _TILE, strict=False)
    padded = [(place, sizes[place], -(-sizes[place] // tile) * tile) for place, tile in tiled if sizes[place] % tile]
    return max(padded, key=lambda each: each[2] / each[1], default=None)


def _shape_limit(known: Circumstances) -> Remedy | None:
    """For a batch that is larger than any before it."""
    for array in known.batch:
        earlier = [
            each.shape
            for arrays in known.earlier_shapes
            for each in arrays
            if each.path == array.path and len(each.shape) == len(array.shape)
        ]
        for dimension, sizes in enumerate(zip(*earlier, strict=True)):
            if array.shape[dimension] > max(sizes):
                return advice.LIMIT_SHAPE(f"dimension {dimension} of {array.path}", max(sizes))
    return None
