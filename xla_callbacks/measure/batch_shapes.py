"""The shapes of a run's batches, cut down to a range for each array."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from xla_callbacks.schema.names import Phase
from xla_callbacks.schema.records import Array
from xla_callbacks.schema.run import FieldShapes

MOST_FIELDS = 16


def shape_ranges(seen: Mapping[Phase, Iterable[tuple[Array, ...]]]) -> dict[Phase, list[FieldShapes]]:
    """`seen` has the arrays of each different batch. Another thread may be adding to them."""
    return {phase: fields for phase, batches in seen.items() if (fields := _fields(list(batches)))}


def _fields(batches: Iterable[tuple[Array, ...]]) -> list[FieldShapes]:
    shapes = defaultdict(list)
    for array in {array for arrays in batches for array in arrays}:
        shapes[array.path, array.dtype, len(array.shape)].append(array.shape)
    fields = []
    for (path, dtype, _), each in sorted(shapes.items())[:MOST_FIELDS]:
        dimensions = list(zip(*each, strict=True))
        fields.append(FieldShapes(path, dtype, tuple(map(min, dimensions)), tuple(map(max, dimensions))))
    return fields
