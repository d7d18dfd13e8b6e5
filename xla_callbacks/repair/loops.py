"""The repairs of a hand-written loop. Its loss is out of sight, so the batch's mask and labels have to vouch for it."""

import inspect
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from xla_callbacks.base.faults import Faults
from xla_callbacks.base.options import Options
from xla_callbacks.probes.resident import instances_of, outermost_modules
from xla_callbacks.repair import loaders, models
from xla_callbacks.repair.batches import BatchNote
from xla_callbacks.repair.outputs import unpadded
from xla_callbacks.repair.rules import Obstacle, PaddingRules
from xla_callbacks.repair.run import RunRepairs
from xla_callbacks.schema.names import Phase
from xla_callbacks.session.context import Context

_ORDINARY = inspect.Parameter.POSITIONAL_OR_KEYWORD


class LoopRepairs:
    """`known_models` are those that the front end can name. Without any, all that are alive are looked at."""

    def __init__(self, options: Options, context: Context, known_models: Iterable[Any] = ()) -> None:
        self.run = RunRepairs(options, context.folder, context.place)
        self._models = [weakref.ref(model) for model in known_models]
        self._rules: dict[Phase, tuple[PaddingRules, list[Any]]] = {}

    def loader(self, loader: Any, phase: Phase, accumulation: int) -> Any:
        """Stands in for `loader`, which stays as it is for other uses."""
        if phase not in self._rules:
            self._rules[phase] = self.run.decided(lambda: self._decide(loader))
        rules, samples = self._rules[phase]
        rules = replace(rules, batch_size=loaders.size_to_fill(loader) if phase is Phase.TRAIN else None)
        # Reading ahead in the user's own iterator would lose batches at a `break`.
        feed = self.run.feed(phase, rules, samples, 1 if isinstance(loader, Iterator) else accumulation)
        return loaders.standing_in(loader, feed)

    def _decide(self, loader: Any) -> tuple[PaddingRules, list[Any]]:
        found = [model for each in self._models if (model := each()) is not None] or _live_models()
        tokenizer = getattr(getattr(loaders.data_loader_in(loader), "collate_fn", None), "tokenizer", None)
        for model in found:
            if obstacle := models.mixing_layer(model):
                raise obstacle
        model = max(found, key=lambda each: sum(parameter.numel() for parameter in each.parameters()), default=None)
        rules = models.rules_for(model, tokenizer)
        limits = [limit for limit in (rules.max_length, *map(models.longest_position, found)) if limit]
        rules = replace(rules, max_length=min(limits, default=None))
        if model is not None and models.is_known(model):
            return rules, []
        rules = replace(rules, rows_need_proof=True)
        return (rules, []) if model is None else _tried(model, loader, rules, self.run.notices.faults)


def _tried(model: Any, loader: Any, rules: PaddingRules, faults: Faults) -> tuple[PaddingRules, list[Any]]:
    """A trial of the model's `forward`, which can only speak against padding."""
    from xla_callbacks.repair.trial import NoTrial, UserStep, tried

    def forward(batch: Mapping[str, Any], note: BatchNote) -> dict[str, Any]:
        outputs = model(**_arguments(model, batch))
        if isinstance(outputs, Mapping):
            outputs = {name: outputs[name] for name in ("loss", "logits") if name in outputs} or outputs
        return {"the output": unpadded(outputs, note, least_rank=3)}

    try:
        shown, samples = tried(UserStep(f"{type(model).__name__}.forward", model, forward), loader, rules)
    except NoTrial as failure:
        faults.warn("trying the model", f"{failure.reason}, so xla_repair takes your word that it ignores padding.")
        return rules, []
    # What was only guessed has not been shown for the loss.
    is_guessed = shown.names or not shown.needs_mask or shown.ignore_index != rules.ignore_index
    if is_guessed:
        return replace(rules, max_length=shown.max_length), samples
    against: Obstacle | None = shown.against_lengths
    return replace(shown, against_rows=against), samples


def _arguments(model: Any, batch: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that `forward` names, and for its other required parameters the remaining fields in their order."""
    parameters = inspect.signature(model.forward).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    required = [name for name, each in parameters.items() if each.default is each.empty]
    unnamed = [name for name in required if name not in batch and parameters[name].kind is _ORDINARY]
    renamed = dict(zip((name for name in batch if name not in parameters), unnamed, strict=False))
    fields = {renamed.get(name, name): value for name, value in batch.items()}
    return {name: value for name, value in fields.items() if takes_all or name in parameters}


def _live_models() -> list[Any]:
    """The modules with parameters that are part of no other: those on a device, if there are any."""
    if (torch := sys.modules.get("torch")) is None:
        return []
    modules = outermost_modules(instances_of(torch.nn.Module))
    roots = [module for module in modules if next(module.parameters(), None) is not None]
    return [root for root in roots if next(root.parameters()).device.type not in ("cpu", "meta")] or roots
