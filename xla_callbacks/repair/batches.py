"""Repairs the batches of one loader, and notes what it did to each."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xla_callbacks.base.faults import Faults, raise_if_not_ours
from xla_callbacks.repair import padding
from xla_callbacks.repair.arrays import called, fields_of, is_array, with_fields
from xla_callbacks.repair.layout import BatchLayout, LayoutReader, NoTokens
from xla_callbacks.repair.lengths import Lengths, longest
from xla_callbacks.repair.rules import CACHE, LENGTHS, ROWS, AlreadySaid, Key, Obstacle, PaddingRules
from xla_callbacks.schema.repair import LeftAlone

_WHAT_STAYS = {
    LENGTHS: "batches keep their lengths",
    ROWS: "a short batch is not filled",
    CACHE: "the persistent cache stays off",
}


class Notices:
    """Says each obstacle once, and each fault of ours once."""

    def __init__(self) -> None:
        self.faults = Faults()
        self._said = Faults()
        self.left_alone: tuple[LeftAlone, ...] = ()

    def obstacle(self, repair: str, obstacle: Obstacle) -> None:
        field = None if obstacle.field is None else called(obstacle.field)
        if (topic := field or obstacle.reason) not in self._said and not isinstance(obstacle, AlreadySaid):
            self.left_alone += (LeftAlone(repair, field, obstacle.reason),)
            self._said.warn(topic, f"{_WHAT_STAYS[repair]}, since {obstacle.reason}.")

    def fault(self, error: Exception) -> None:
        raise_if_not_ours(error)
        message = f"a repair failed ({type(error).__name__}: {error}), so such batches go on as they are."
        self.faults.warn("repairing batches", message.splitlines()[0])


@dataclass(frozen=True)
class BatchNote:
    """What was done to one batch."""

    shape_before: Hashable = None
    shape_after: Hashable = None
    layout: BatchLayout | None = None  # None if its lengths were left alone
    lengths: Lengths = (0, 0)  # afterwards
    rows: int = 0
    added_rows: int = 0
    tokens: int = 0
    added_tokens: int = 0


class BatchRepairer:
    """Never raises an error of ours, and never changes a batch in place."""

    def __init__(self, rules: PaddingRules, choose: Callable[[Lengths], Lengths], notices: Notices) -> None:
        self._rules, self._choose, self._notices = rules, choose, notices
        self._reader = LayoutReader(rules)
        self._first_row_shapes: Hashable = None

    def lengths_of(self, batches: Sequence[Any]) -> list[Lengths]:
        """Of those that can be padded."""
        return [layout.lengths for layout in map(self._layout, batches) if layout]

    def repair(self, batches: Sequence[Any]) -> list[tuple[Any, BatchNote]]:
        """The batches of one step get the same lengths, since a graph that holds them all is one for each mix."""
        try:
            layouts = [self._layout(batch) for batch in batches]
            needed = [layout.lengths for layout in layouts if layout]
            lengths = self._choose(longest(needed)) if needed else (0, 0)
            return [self._repaired(batch, layout, lengths) for batch, layout in zip(batches, layouts, strict=True)]
        except Exception as error:
            self._notices.fault(error)
            return [(batch, BatchNote()) for batch in batches]

    def _layout(self, batch: Any) -> BatchLayout | None:
        try:
            layout, limit = self._reader.read(fields_of(batch)), self._rules.max_length
            if limit and max(layout.lengths) > limit:
                raise Obstacle(None, f"some are longer than {limit}, the longest that the model is known to take")
            return layout
        except NoTokens as obstacle:
            row_shapes = tuple(shape[1:] for _, shape in _shape(fields_of(batch)))
            self._first_row_shapes = self._first_row_shapes or row_shapes
            if row_shapes != self._first_row_shapes:
                self._notices.obstacle(LENGTHS, self._rules.against_lengths or obstacle)
        except Obstacle as obstacle:
            self._notices.obstacle(LENGTHS, obstacle)
        except Exception as error:
            self._notices.fault(error)
        return None

    def _repaired(self, batch: Any, layout: BatchLayout | None, lengths: Lengths) -> tuple[Any, BatchNote]:
        try:
            fields = fields_of(batch)
        except Obstacle:
            return batch, BatchNote()
        changed = padding.padded(fields, layout, lengths) if layout else {}
        rows, size = padding.rows_of(fields), self._rules.batch_size or 0
        # A text batch that keeps its length needs a graph of its own anyway.
        if 0 < rows < size and (layout or self._first_row_shapes is not None):
            try:
                changed |= padding.filled(fields | changed, self._reader.keys_by_name(fields), self._rules, size)
            except Obstacle as obstacle:
                self._notices.obstacle(ROWS, obstacle)
        after = fields | changed
        tokens = _tokens(fields, layout)
        note = BatchNote(
            _shape(fields),
            _shape(after),
            layout,
            (lengths[0], lengths[1] if layout.decoder else 0) if layout else (0, 0),
            rows,
            padding.rows_of(after) - rows,
            tokens,
            _tokens(after, layout) - tokens,
        )
        return with_fields(batch, changed), note


def _shape(fields: Mapping[Key, Any]) -> tuple[tuple[Key, tuple[int, ...]], ...]:
    return tuple((key, tuple(value.shape)) for key, value in fields.items() if is_array(value))


def _tokens(fields: Mapping[Key, Any], layout: BatchLayout | None) -> int:
    axes = filter(None, (layout.inputs, layout.decoder)) if layout else ()
    return sum(math.prod(fields[next(iter(axis.fillers))].shape) for axis in axes)
