"""All that a step gives and leaves behind, as numbers that can be compared."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from xla_callbacks.repair.arrays import is_on_host, values_of

Effects = dict[str, np.ndarray]  # by a name that the user would know

_TOLERANCE = 2e-5  # relative, for one step in float32
_MOST_DEPTH = 4
_MOST_ITEMS = 256  # the last of a list, where a step appends
_MOST_ELEMENTS = 2**22
_STRIDE = 97  # through a larger array
_NOT_STATE = ("_parameters", "_modules")


def effects_of(results: Mapping[str, Any], state: Sequence[tuple[str, Mapping[str, Any]]]) -> Effects:
    """`state` has namespaces, each with a prefix for its names."""
    found = {name: array for label, value in results.items() for name, array in _numbers(label, value, _MOST_DEPTH)}
    for prefix, namespace in state:
        for name, value in list(namespace.items()):
            if name not in _NOT_STATE and not name.startswith("__"):
                found.update(_numbers(f"{prefix}{name}", value, _MOST_DEPTH))
    return found


def differences(one: Effects, other: Effects) -> list[str]:
    return [name for name in one | other if name not in one or name not in other or not _same(one[name], other[name])]


def _same(one: np.ndarray, other: np.ndarray) -> bool:
    if one.shape != other.shape:
        return False
    if one.dtype.kind != "f":
        return bool((one == other).all())
    scale = np.abs(one[np.isfinite(one)]).max(initial=0.0)
    return bool(np.isclose(one, other, rtol=0.0, atol=_TOLERANCE * scale + 1e-7, equal_nan=True).all())


def _numbers(name: str, value: Any, depth: int) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, int | float | np.number):
        yield name, np.asarray(value)
    elif isinstance(value, np.ndarray | torch.Tensor):
        if is_on_host(value) and (array := values_of(value)).dtype.kind in "biuf":
            yield name, array.copy() if array.size <= _MOST_ELEMENTS else array.reshape(-1)[::_STRIDE].copy()
    elif depth and isinstance(value, Mapping) and len(value) <= _MOST_ITEMS:
        for key, item in list(value.items()):
            yield from _numbers(f"{name}[{key!r}]", item, depth - 1)
    elif depth and isinstance(value, list | tuple | deque):
        yield f"the length of {name}", np.asarray(len(value))
        if len(value) <= _MOST_ITEMS or not isinstance(value[-1], Mapping | list):  # or it is a data set
            for index in range(max(0, len(value) - _MOST_ITEMS), len(value)):
                yield from _numbers(f"{name}[{index}]", value[index], depth - 1)
