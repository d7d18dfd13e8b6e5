"""The repairs of shapes as a wrapper of a collator, with no profiler."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from xla_callbacks.base import values
from xla_callbacks.base.errors import OptionError
from xla_callbacks.repair import models
from xla_callbacks.repair.batches import BatchRepairer, Notices
from xla_callbacks.repair.lengths import Lengths, rung
from xla_callbacks.repair.rules import LENGTHS, Obstacle, PaddingRules


def static_shapes(
    collate_fn: Callable[[Any], Any],
    *,
    lengths: Sequence[int] | None = None,
    decoder_lengths: Sequence[int] | None = None,
    max_length: int | None = None,
    batch_size: int | None = None,
    pad_token_id: int | None = None,
    ignore_index: int = -100,
    model: Any = None,
) -> Callable[[Any], Any]:
    """A collator that pads the batches of `collate_fn` to a few lengths. It can be pickled if `collate_fn` can.

    It does not see your loss, which must respect `attention_mask` and skip labels of `ignore_index`.
    A batch that cannot safely be padded is passed on as it is, with one warning that names the field.

    Args:
        lengths: the lengths to pad to. Without them, and beyond them, 32, 64, 128 and so on.
        decoder_lengths: the same for the decoder of an encoder-decoder model.
        max_length: the model's longest position. By default that of `model`, or of the collator's tokenizer.
        batch_size: fill shorter batches with rows that the loss ignores. Give it for training only.
        pad_token_id: by default that of `model` or of the tokenizer, or the id that the batches are padded with.
        ignore_index: the label that the loss skips.
        model: is only looked at, for its longest position, its pad id, and layers that padding would disturb.
    """
    if not callable(collate_fn):
        raise OptionError(f"collate_fn must be a function that makes a batch, not {collate_fn!r}")
    if model is not None and not hasattr(model, "named_modules"):
        raise OptionError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    rules = models.rules_for(model, getattr(collate_fn, "tokenizer", None))
    if model is not None and (obstacle := models.mixing_layer(model)):
        rules = rules.forbidding(obstacle)
    rules = replace(
        rules,
        max_length=_whole("max_length", max_length, 1) or rules.max_length,
        batch_size=_whole("batch_size", batch_size, 1),
        pad_id=rules.pad_id if pad_token_id is None else _whole("pad_token_id", pad_token_id, 0),
        ignore_index=_checked("ignore_index", ignore_index, -sys.maxsize),
    )
    return StaticShapes(collate_fn, rules, _several("lengths", lengths), _several("decoder_lengths", decoder_lengths))


class StaticShapes:
    """What `static_shapes` returns. Other attributes, such as `tokenizer`, are those of the collator inside."""

    def __init__(
        self, collate_fn: Callable[[Any], Any], rules: PaddingRules, inputs: Sequence[int], decoder: Sequence[int]
    ) -> None:
        self._collate_fn, self._limit, self._chosen = collate_fn, rules.max_length, (inputs, decoder)
        self._repairer = BatchRepairer(rules, self._rungs, _FirstWorkerNotices())

    def __call__(self, samples: Any) -> Any:
        return self._repairer.repair([self._collate_fn(samples)])[0][0]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._collate_fn, name)

    def _rungs(self, needed: Lengths) -> Lengths:
        """The same in every worker, so it depends on no earlier batch."""
        return rung(needed[0], self._chosen[0], self._limit), rung(needed[1], self._chosen[1], self._limit)


class _FirstWorkerNotices(Notices):
    """Each of a loader's workers has a copy, and all meet the same fields. Only a short batch comes to just one."""

    def obstacle(self, repair: str, obstacle: Obstacle) -> None:
        data = sys.modules.get("torch.utils.data")
        worker = data.get_worker_info() if data else None
        if worker is None or worker.id == 0 or repair != LENGTHS:
            super().obstacle(repair, obstacle)


def _checked(name: str, value: Any, least: int) -> int:
    try:
        return values.whole(least)(value)
    except ValueError as wanted:
        raise OptionError(f"{name} must be {wanted if least >= 0 else 'a whole number'}, not {value!r}") from None


def _whole(name: str, value: Any, least: int) -> int | None:
    return None if value is None else _checked(name, value, least)


def _several(name: str, given: Any) -> tuple[int, ...]:
    if given is None:
        return ()
    if isinstance(given, str) or not hasattr(given, "__iter__"):
        raise OptionError(f"{name} must be a list such as [64, 128], not {given!r}")
    return tuple(_checked(f"each of {name}", each, 1) for each in given)
