"""Gets between a loader and the copy to the device, in the training process, where batches come in their order."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

Through = Callable[[Iterator[Any], bool], Iterator[Any]]  # gets the batches, and whether they are read ahead anyway
_MOST_WRAPPERS = 6


class RepairedLoader:
    """Stands in for a loader in all but its batches."""

    _inner: Any
    _through: Through
    _is_prefetched: bool

    def __init__(self, inner: Any, through: Through, is_prefetched: bool = False) -> None:
        vars(self).update(_inner=inner, _through=through, _is_prefetched=is_prefetched)
        if "base_dataloader" in getattr(inner, "__dict__", ()):  # where the session listens, to count the padding
            vars(self)["base_dataloader"] = inner.base_dataloader

    def __iter__(self) -> Iterator[Any]:
        return self._through(iter(self._inner), self._is_prefetched)

    def __len__(self) -> int:
        return len(self._inner)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_inner"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._inner, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is one of the loader itself."""
        return next, (iter([self._inner]),)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._inner.__class__


def put_inside(loader: Any, through: Through) -> Callable[[], None] | None:
    """For a loader that copies its batches to the device. Returns how to undo it, or None for any other loader."""
    if (name := _slot(loader)) is None:
        return None
    inner = _bare(vars(loader)[name])
    if name == "iterable" and (undo := put_inside(inner, through)):
        return undo
    vars(loader)[name] = RepairedLoader(inner, through, is_prefetched=name == "_loader")
    return lambda: vars(loader).update({name: inner})


def standing_in(loader: Any, through: Through) -> Any:
    """A loader with repaired batches, which leaves `loader` itself as it is."""
    if (name := _slot(loader)) is None:
        return RepairedLoader(loader, through)
    if name == "_loader":  # it has no state of its own between passes
        loader = copy.copy(loader)
        put_inside(loader, through)
        return loader
    return _RepairedWhileStarting(loader, through)


class _RepairedWhileStarting(RepairedLoader):
    """For a wrapper that others hold and watch. With its first batch, it has taken hold of the loader inside."""

    def __iter__(self) -> Iterator[Any]:
        undo = put_inside(self._inner, self._through)
        assert undo is not None
        try:
            batches = iter(self._inner)
            first = list(itertools.islice(batches, 1))
        finally:
            undo()
        if first:
            yield first.pop()
            yield from batches


def data_loader_in(loader: Any) -> Any:
    """The DataLoader under all wrappers, or None."""
    for _ in range(_MOST_WRAPPERS):
        loader = _bare(loader)
        if (name := _slot(loader)) is None:
            break
        loader = vars(loader)[name]
    return loader if "DataLoader" in _class_names(loader) else None


def size_to_fill(loader: Any) -> int | None:
    """The loader's batch size, if its last batch may be shorter."""
    inner = data_loader_in(loader)
    sampler: Any = getattr(inner, "batch_sampler", None)
    if type(sampler).__name__ == "SkipBatchSampler":
        sampler = sampler.batch_sampler
    if type(sampler).__name__ != "BatchSampler" or sampler.drop_last:  # Accelerate evens out the batches of ranks
        return None
    try:
        return sampler.batch_size if len(sampler.sampler) % sampler.batch_size and len(sampler) > 1 else None
    except (TypeError, NotImplementedError):  # a stream
        return sampler.batch_size


def _slot(loader: Any) -> str | None:
    """The attribute that holds the loader inside."""
    kinds = _class_names(loader)
    slots = {"MpDeviceLoader": "_loader", "DataLoaderShard": "base_dataloader", "tqdm": "iterable"}
    return next((name for kind, name in slots.items() if kind in kinds and name in vars(loader)), None)


def _class_names(value: object) -> set[str]:
    return {kind.__name__ for kind in type(value).__mro__}


def _bare(loader: Any) -> Any:
    return vars(loader)["_inner"] if issubclass(type(loader), RepairedLoader) else loader
