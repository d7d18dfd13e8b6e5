"""Pads a batch to given lengths, and fills it to a given size."""

from collections.abc import Mapping
from typing import Any

from xla_callbacks.repair.arrays import called, is_array, is_integer, lengthened, values_of, widened
from xla_callbacks.repair.layout import BatchLayout
from xla_callbacks.repair.rules import Key, Obstacle, PaddingRules
from xla_callbacks.schema import repair as names


def padded(fields: Mapping[Key, Any], layout: BatchLayout, lengths: tuple[int, int]) -> dict[Key, Any]:
    """The fields that change."""
    return {
        key: widened(fields[key], length, filler, left=axis.is_left)
        for axis, length in zip((layout.inputs, layout.decoder), lengths, strict=True)
        if axis is not None and length > axis.length
        for key, filler in axis.fillers.items()
    }


def rows_of(fields: Mapping[Key, Any]) -> int:
    return next((len(value) for value in fields.values() if is_array(value) and len(value.shape)), 0)


def filled(fields: Mapping[Key, Any], keys: Mapping[str, Key], rules: PaddingRules, size: int) -> dict[Key, Any]:
    """All fields, with rows that the loss ignores. `keys` has those of the arrays, by their usual names."""
    if rules.against_rows:
        raise rules.against_rows.with_traceback(None)
    labels = [keys[name] for name in names.LABEL_FIELDS if name in keys]
    if not labels:
        raise Obstacle(names.LABELS, f"the batch has no {names.LABELS} by which to make the loss ignore a row")
    for key in labels:
        if not is_integer(fields[key]) or "uint" in str(fields[key].dtype):
            raise Obstacle(
                key, f"{called(key)} is {str(fields[key].dtype).removeprefix('torch.')}, with no ignore index"
            )
        is_shown = (values_of(fields[key]) == rules.ignore_index).any() or (
            not rules.rows_need_proof and (len(fields[key].shape) == 1 or rules.has_token_labels)
        )
        if not is_shown:
            raise Obstacle(key, f"nothing shows that the loss ignores {rules.ignore_index} in {called(key)}")
    if packing := [name for name in keys if name in (*names.PACKING_FIELDS, *names.SPAN_FIELDS)]:
        raise Obstacle(packing[0], f"{packing[0]} has no value that the loss ignores")
    if names.POSITIONS in keys and names.MASK not in keys:
        raise Obstacle(names.POSITIONS, f"{names.POSITIONS} comes with no {names.MASK}, as for packed sequences")
    fillers: dict[Key, int] = dict.fromkeys(labels, rules.ignore_index)
    if rules.masks_added_rows and names.MASK in keys:
        fillers[keys[names.MASK]] = 0
    rows, result = rows_of(fields), {}
    for key, value in fields.items():
        if value is None or isinstance(value, str | int | float) or (is_array(value) and not len(value.shape)):
            continue
        if not is_array(value) or len(value) != rows:
            raise Obstacle(key, f"{called(key)} is not an array with a row for each sample")
        if key not in labels and any(word in called(key) for word in ("label", "target", "weight")):
            raise Obstacle(key, f"{called(key)} may reach the loss, and has no ignore index that we know")
        result[key] = lengthened(value, size, fillers.get(key))
    return result
