"""Where torch_xla's device loaders still have a batch on the host."""

from collections.abc import Callable, Iterator
from typing import Any

TAKES_HOST_BATCHES = "_get_batch"  # the method of a `ParallelLoader` that gives its copying thread a list of them


def is_a(value: object, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(value).__mro__)


def source_of(loader: object) -> Any:
    """What an `MpDeviceLoader` takes its batches from. None for any other loader."""
    return vars(loader).get("_loader") if is_a(loader, "MpDeviceLoader") else None


def running_loader(batches: object) -> Any:
    """The `ParallelLoader` behind the result of its `per_device_loader`. None for anything else."""
    return vars(batches).get("_loader") if is_a(batches, "PerDeviceLoader") else None


def iterate_with_source(loader: Any, stand_in: Callable[[Any], object]) -> Iterator[Any]:
    """One pass of an `MpDeviceLoader` that reads from `stand_in(source)`. The loader keeps its own source."""
    source = loader._loader
    loader._loader = stand_in(source)
    try:
        return iter(loader)
    finally:
        loader._loader = source
