"""Reads what a session needs from the user's batches and loaders, and survives whatever they turn out to be."""

import operator
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from xla_callbacks.base.faults import Faults, raise_if_not_ours
from xla_callbacks.base.options import Options
from xla_callbacks.measure.shapes import ShapeReader
from xla_callbacks.runtime.protocol import Runtime
from xla_callbacks.schema.names import Phase
from xla_callbacks.schema.records import BatchShape, LoaderFacts

COUNTING_SAMPLES = "counting samples"
_MOST_WRAPPERS = 4


class BatchReader(ShapeReader):
    """A batch's shapes, with the samples and tokens as the user counts them, if they do."""

    def __init__(self, options: Options, faults: Faults, on_device: Callable[[object], bool]) -> None:
        super().__init__()
        self._options, self._faults, self._on_device = options, faults, on_device
        self.quickest = self._read_and_ask if options.batch_size_fn or options.tokens_fn else self.read

    def _read_in_full(self, batch: Any) -> BatchShape:
        try:
            return super()._read_in_full(batch)
        except Exception as error:
            raise_if_not_ours(error)
            if self._options.batch_size_fn is None:
                message = f"a batch raised {type(error).__name__} when we looked at its shapes: pass batch_size_fn."
                self._faults.warn(COUNTING_SAMPLES, message)
            return BatchShape()

    def _read_and_ask(self, batch: object) -> BatchShape:
        shape, options = self.read(batch), self._options
        if options.batch_size_fn is not None:
            samples = self._ask("batch_size_fn", options.batch_size_fn, batch)
            shape = replace(shape, samples=samples, counted_by_user=True)
        if options.tokens_fn is not None:
            shape = replace(shape, tokens=self._ask("tokens_fn", options.tokens_fn, batch))
        return shape

    def _ask(self, name: str, function: Callable[[Any], int], batch: object) -> int | None:
        if name in self._faults:
            return None
        try:
            count = function(batch)
            if self._on_device(count):
                raise TypeError("it returned a device tensor, and reading that would change the run")
            count = operator.index(count)
            if count < 0:
                raise ValueError(f"it returned {count}")
            return count
        except Exception as error:
            self._faults.failed(name, error)
            return None


def loader_facts(loader: object, phase: Phase, runtime: Runtime) -> LoaderFacts:
    """Of the DataLoader behind any device loader or progress bar."""
    in_background = False
    for _ in range(_MOST_WRAPPERS):
        inner = runtime.inner_loader(loader)
        in_background = in_background or inner is not None
        inner = inner if inner is not None else getattr(loader, "__dict__", {}).get("iterable")
        if inner is None:
            break
        loader = inner
    workers = getattr(loader, "num_workers", None)
    if not isinstance(workers, int):
        length = len(loader) if isinstance(loader, list | tuple | range) else None  # others may not keep their word
        return LoaderFacts(phase, length=length, copies_in_background=in_background)
    size, last_size, batches = _batch_sizes(loader)
    return LoaderFacts(
        phase,
        size,
        last_size,
        batches,
        length=batches,
        workers=workers,
        keeps_workers=bool(getattr(loader, "persistent_workers", False)),
        copies_in_background=in_background,
    )


def _batch_sizes(loader: Any) -> tuple[int | None, int | None, int | None]:
    """The size of a batch, that of the last, and the batches in an epoch. Only these two samplers keep their word."""
    sampler = getattr(loader, "batch_sampler", None)
    name = type(sampler).__name__
    if sampler is None or type(loader).__name__ == "DataLoaderDispatcher":  # it splits what rank 0 has fetched
        return None, None, None
    if name == "BatchSamplerShard" and type(sampler.batch_sampler).__name__ == "BatchSampler":
        size = sampler.batch_size // (sampler.num_processes if sampler.split_batches else 1)
        return size, size if sampler.even_batches else None, None
    if name != "BatchSampler":
        return None, None, None
    size = sampler.batch_size
    try:
        whole, rest = divmod(len(sampler.sampler), size)
    except (TypeError, NotImplementedError):  # a stream
        return size, size if sampler.drop_last else None, None
    return (size, size, whole) if sampler.drop_last or not rest else (size, rest, whole + 1)
