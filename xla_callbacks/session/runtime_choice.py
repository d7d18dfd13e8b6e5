"""Decides which runtime a run observes, by the device that its model and its batches are on."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from xla_callbacks.base.faults import Faults
from xla_callbacks.base.options import Options
from xla_callbacks.runtime.connect import accelerators_of, connect
from xla_callbacks.runtime.protocol import Runtime
from xla_callbacks.session.context import Context

_MOST_DEPTH, _MOST_ITEMS = 4, 32  # of a batch's containers


def choose_runtime(options: Options, context: Context, faults: Faults) -> Runtime:
    """A hand-written loop names no model, so for it this holds only until the first batch."""
    return connect(faults, options.profiling_runtime, accelerators_in_use(context.models, None, faults))


def accelerators_in_use(models: Sequence[Any], batch: object, faults: Faults) -> list[Any]:
    """The batch's come first, since a search for models may also find those of an earlier run."""
    if "torch.nn" not in sys.modules:
        return []
    torch = sys.modules["torch"]
    with faults.guard("looking for the model's device"), torch._C.DisableTorchFunction():  # a mode must not see us
        of_batch = accelerators_of(_tensors_in(batch, torch.Tensor, _MOST_DEPTH))
        of_models = accelerators_of(parameter for model in models for parameter in model.parameters())
        of_models += [device for device in _of_replicas(models, torch) if device not in of_models]
        return of_models if set(of_batch) <= set(of_models) else of_batch
    return []


def _of_replicas(models: Iterable[Any], torch: Any) -> Iterator[Any]:
    """`DataParallel` keeps its parameters on one device, and copies them to the others in each step."""
    for model in models:
        if issubclass(type(model), torch.nn.DataParallel):
            yield from (torch.device(model.src_device_obj.type, index) for index in model.device_ids)


def _tensors_in(value: Any, tensor: type, depth: int) -> Iterator[Any]:
    kind = type(value)  # `isinstance` would ask the value itself
    if issubclass(kind, tensor):
        yield value
    elif depth and issubclass(kind, dict | list | tuple):
        items = dict.values(value) if issubclass(kind, dict) else value
        for item in islice(items, _MOST_ITEMS):
            yield from _tensors_in(item, tensor, depth - 1)
