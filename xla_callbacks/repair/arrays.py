"""The few operations on batches and their fields, for tensors and NumPy arrays alike. None changes its argument."""

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np

from xla_callbacks.repair.rules import Key, Obstacle


def is_array(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def is_integer(array: Any) -> bool:
    return "int" in str(array.dtype)


def is_on_host(array: Any) -> bool:
    return getattr(getattr(array, "device", None), "type", "cpu") == "cpu"


def values_of(array: Any) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return array
    return (array.detach().float() if array.is_floating_point() else array).numpy()  # NumPy has no bfloat16


def fields_of(batch: Any) -> dict[Key, Any]:
    if isinstance(batch, Mapping):
        return dict(batch.items())
    if isinstance(batch, list | tuple):
        return dict(enumerate(batch))
    if is_array(batch):
        return {0: batch}
    raise Obstacle(None, f"a batch is a {type(batch).__name__}, not a dictionary or a tuple")


def with_fields(batch: Any, changed: Mapping[Key, Any]) -> Any:
    """A batch of the same type."""
    if not changed:
        return batch
    if isinstance(batch, MutableMapping):
        result = copy.copy(batch)
        for key, value in changed.items():
            result[key] = value
        return result
    if is_array(batch):
        return changed[0]
    kind: Any = type(batch)
    fields = fields_of(batch) | dict(changed)
    if isinstance(batch, Mapping):
        return kind(fields)
    return kind(*fields.values()) if hasattr(batch, "_fields") else kind(fields.values())


def widened(array: Any, width: int, value: int, *, left: bool) -> Any:
    """With `value` added along the last dimension."""
    shape, old = (*array.shape[:-1], width), array.shape[-1]
    result = np.full(shape, value, array.dtype) if isinstance(array, np.ndarray) else array.new_full(shape, value)
    result[..., slice(width - old, None) if left else slice(old)] = array
    return result


def lengthened(array: Any, rows: int, value: int | None) -> Any:
    """With more rows, which hold `value`, or else repeat the others: a real row is safe to compute with."""
    result = array[[row % len(array) for row in range(rows)]]
    if value is not None:
        result[len(array) :] = value
    return result


def called(key: Key) -> str:
    return key if isinstance(key, str) else f"batch[{key}]"
