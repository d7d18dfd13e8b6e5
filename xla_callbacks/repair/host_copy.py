"""Moves a model to the host inside a forked process, and makes its step repeatable and sensitive to padding."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_DEVICES = ("xla", "tpu", "cuda", "xpu", "mps")
_NOISE = 0.3  # of a weight's usual scale


class HostCopy:
    """Made in the training process, since only that may read the device.

    `namespaces` are where else the step may find tensors and modules, such as a trainer's attributes.
    """

    def __init__(self, model: Any, namespaces: Sequence[dict[str, Any]]) -> None:
        others = [each for space in namespaces for each in space.values() if issubclass(type(each), torch.nn.Module)]
        self._modules = list({id(each): each for root in (model, *others) for each in root.modules()}.values())
        # A module keeps parameters and buffers in dictionaries, and a metric its defaults.
        own = [
            table for each in self._modules for table in (vars(each), *vars(each).values()) if isinstance(table, dict)
        ]
        self._places = [
            (table, name, value)
            for tables, are_own in ((own, True), (namespaces, False))
            for table in tables
            for name, value in table.items()
            if issubclass(type(value), torch.Tensor) and (are_own or value.device.type != "cpu")
        ]
        if any(value.device.type == "xla" for _, _, value in self._places):
            sys.modules["torch_xla"].sync()  # or each read would run what is pending by itself
        self._copies = {id(value): value.detach().cpu() for _, _, value in self._places}

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Only for a forked process: nothing is put back."""
        torch.set_num_threads(1)  # the parent's threads are gone
        generator, made = torch.Generator().manual_seed(0), {}
        for table, name, value in self._places:
            if id(value) not in made:
                made[id(value)] = _stand_in(value, self._copies[id(value)], generator)
            table[name] = made[id(value)]
        for module in self._modules:
            if isinstance(module, torch.nn.Embedding) and module.padding_idx is not None:
                original = next(value for table, _, value in self._places if table is module._parameters)
                module.weight.data[module.padding_idx] = self._copies[id(original)][module.padding_idx]  # often zero
            if isinstance(module, torch.nn.RNNBase):
                module.dropout = 0.0
                module._init_flat_weights()
            if isinstance(module, torch.nn.MultiheadAttention):
                module.dropout = 0.0
        _switch_off_dropout()
        _switch_off_barriers()
        with torch.no_grad(), _OnHost():
            yield


def _stand_in(value: Any, copy: Any, generator: Any) -> Any:
    """Fresh weights are tiny or zero, and would hide what a trained model makes of padding. So they get noise."""
    if not copy.is_floating_point():
        return copy.clone()  # it may lie in shared memory
    copy = copy.to(torch.promote_types(copy.dtype, torch.float32), copy=True)
    if not isinstance(value, torch.nn.Parameter):
        return copy
    if value.requires_grad and copy.numel():
        scale = _NOISE * (copy[0].numel() ** -0.5 if copy.dim() > 1 else 0.1)
        copy += scale * torch.randn(copy.shape, generator=generator)
    return torch.nn.Parameter(copy, value.requires_grad)


class _OnHost(TorchFunctionMode):
    """Sends to the host whatever the step sends to the device."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(_on_host, (args, kwargs or {}))
        if function is torch._C._nn.scaled_dot_product_attention:
            args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
            kwargs.pop("dropout_p", None)
        return function(*args, **kwargs)


def _on_host(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.device.type != "cpu":
        raise RuntimeError("the step uses a device tensor that is no part of the model")
    if isinstance(value, torch.device) or (isinstance(value, str) and value.partition(":")[0] in _DEVICES):
        return torch.device("cpu")
    return value


def _switch_off_dropout() -> None:
    for name in _DROPOUTS:
        setattr(torch.nn.functional, name, lambda input, *args, **kwargs: input)


def _switch_off_barriers() -> None:
    def at_once(closure: Callable[..., object], args: tuple = (), run_async: bool = False) -> None:
        closure(*args)

    if (xm := sys.modules.get("torch_xla.core.xla_model")) is not None:
        vars(sys.modules["torch_xla"])["sync"] = vars(xm)["mark_step"] = lambda *args, **kwargs: None
        vars(xm)["add_step_closure"] = at_once
