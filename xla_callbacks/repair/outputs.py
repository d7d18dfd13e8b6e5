"""Takes the padding off what a model returns for a padded batch."""

from collections.abc import Callable, Mapping
from typing import Any

from xla_callbacks.repair.arrays import is_array
from xla_callbacks.repair.batches import BatchNote


def unpadded(outputs: Any, note: BatchNote, *, least_rank: int, before: Callable[[Any], Any] | None = None) -> Any:
    """Cuts back dimension 1 of each tensor that has `least_rank` dimensions or more, and the padded length there.

    With a decoder, the first tensor is the decoder's and the others are the encoder's. `before` is applied to each
    tensor first, whether it is cut or not.
    """
    seen = 0

    def cut(value: Any) -> Any:
        nonlocal seen
        if isinstance(value, Mapping):
            return {key: cut(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(cut, value))
        if not is_array(value):
            return value
        value = before(value) if before else value
        if note.layout is None or len(value.shape) < least_rank:
            return value
        is_decoder, seen = note.layout.decoder is not None and not seen, seen + 1
        axis = note.layout.decoder if is_decoder else note.layout.inputs
        if axis is None or value.shape[1] != note.lengths[is_decoder]:
            return value
        return value[:, value.shape[1] - axis.length :] if axis.is_left else value[:, : axis.length]

    return cut(outputs)
