"""Puts the repairs into a Lightning Trainer. It is only imported when `xla_repair` is on."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from xla_callbacks.base.options import Options
from xla_callbacks.base.patches import Patches
from xla_callbacks.integrations.lightning.context import context_of
from xla_callbacks.repair import loaders, models, padding
from xla_callbacks.repair.arrays import fields_of
from xla_callbacks.repair.batches import BatchNote
from xla_callbacks.repair.rules import LENGTHS, Obstacle, PaddingRules
from xla_callbacks.repair.run import RunRepairs
from xla_callbacks.repair.trial import UserStep, tried
from xla_callbacks.schema.names import Phase
from xla_callbacks.session.front_end import FrontEnd


class LightningRepairs:
    """The repairs of one call of `fit`, `validate`, `test` or `predict`."""

    def __init__(self, options: Options, trainer: Any, run: RunRepairs | None = None) -> None:
        known = context_of(trainer)
        # A logger's folder is a new version in each run, so a cache there would never be read.
        self.run = run or RunRepairs(options, known.folder, known.place, lasting_folder=trainer.default_root_dir)
        self._patches = Patches()
        self._rules: dict[str, tuple[PaddingRules, list[Any]]] = {}
        self._patches.wrap(trainer.strategy, "process_dataloader", functools.partial(self._process, trainer))

    def end(self) -> None:
        self._patches.undo()

    def _process(self, trainer: Any, process_dataloader: Callable[[Any], Any], /, loader: Any) -> Any:
        loader, stage = process_dataloader(loader), _stage(trainer)
        if stage not in self._rules:
            self._rules[stage] = self.run.decided(lambda: _rules(trainer, loader, stage))
        elif stage != "train" and "dataloader_idx" in _step_parameters(trainer.lightning_module, stage):
            # Only the first was tried, and the step may treat the others differently.
            self.run.notices.obstacle(LENGTHS, Obstacle(None, f"{stage}_step has several loaders"))
            return loader
        rules, samples = self._rules[stage]
        if stage == "train":
            rules = replace(rules, batch_size=rules.batch_size and loaders.size_to_fill(loader))
            feed = self.run.feed(Phase.TRAIN, rules, samples, trainer.accumulate_grad_batches)
        else:
            feed = self.run.feed(Phase.EVAL, rules, samples)
        return loaders.standing_in(loader, feed)


def _stage(trainer: Any) -> str:
    """As it is spelt in the names of hooks."""
    return (
        "train"
        if trainer.training
        else "test"
        if trainer.testing
        else "predict"
        if trainer.predicting
        else "validation"
    )


def _step_name(stage: str) -> str:
    return "training_step" if stage == "train" else f"{stage}_step"


def _step_parameters(module: Any, stage: str) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(getattr(module, _step_name(stage))).parameters


def _rules(trainer: Any, loader: Any, stage: str) -> tuple[PaddingRules, list[Any]]:
    module, name = trainer.lightning_module, _step_name(stage)
    function, parameters = getattr(type(module), name), _step_parameters(module, stage)
    if "dataloader_iter" in parameters:
        raise Obstacle(None, f"{name} fetches its own batches")
    if stage == "train" and not module.automatic_optimization:
        raise Obstacle(None, f"{name} runs its own optimizers, so it cannot be tried on the host")
    if "dataloader_idx" in parameters and parameters["dataloader_idx"].default is inspect.Parameter.empty:
        raise Obstacle(None, f"{name} has several loaders")
    if stage == "train" and _is_several(trainer.fit_loop._data_source.instance):
        raise Obstacle(None, f"{name} has several loaders")
    tokenizer = getattr(getattr(loaders.data_loader_in(loader), "collate_fn", None), "tokenizer", None)
    rules = models.rules_for(module, tokenizer)
    rules = replace(rules, batch_size=loaders.size_to_fill(loader) if stage == "train" else None)
    listeners = [each for each in trainer.callbacks if not _is_stock(each)]
    run = functools.partial(_step_on, trainer, stage, name, listeners)
    return tried(UserStep(name, module, run, listeners, function), loader, rules)


def _is_several(source: Any) -> bool:
    return isinstance(source, Mapping | list | tuple) or hasattr(source, "flattened")


def _is_stock(callback: Any) -> bool:
    return isinstance(callback, FrontEnd) or type(callback).__module__.startswith(("lightning.", "pytorch_lightning."))


def _step_on(trainer: Any, stage: str, name: str, listeners: list[Any], batch: Any, note: BatchNote) -> dict[str, Any]:
    """Only runs in a trial's forked process. Returns the step's output, and all that it logs."""
    module, results = trainer.lightning_module, {}
    rows = padding.rows_of(fields_of(batch))

    def log(key: str, value: Any, *args: Any, on_epoch: bool | None = None, batch_size: Any = None, **_: Any) -> None:
        results[f"the logged {key}"] = value
        if on_epoch or (on_epoch is None and stage != "train"):
            results[f"the weight of {key} in the epoch's mean"] = batch_size or rows

    def log_dict(values: Mapping[str, Any], *args: Any, **details: Any) -> None:
        for key, value in values.items():
            log(key, value, **details)

    for owner in (module, *listeners):
        owner.log, owner.log_dict = log, log_dict
    module.all_gather = lambda data, *args, **kwargs: data
    module._device = torch.device("cpu")
    if stage != "train":
        module.eval()
    if not trainer.optimizers:  # `configure_optimizers` is asking for the loader, and the step may log the rate
        trainer.optimizers = [torch.optim.SGD(module.parameters(), lr=0.0)]
    hooks = trainer.datamodule if _overrides_transfer(trainer.datamodule) else module
    batch = hooks.on_after_batch_transfer(hooks.on_before_batch_transfer(batch, 0), 0)
    takes_index = len(inspect.signature(step := getattr(module, name)).parameters) > 1
    output = step(batch, 0) if takes_index else step(batch)
    results["the loss" if stage == "train" else "the output"] = output
    return results


def _overrides_transfer(datamodule: Any) -> bool:
    hooks = (getattr(type(datamodule), f"on_{when}_batch_transfer", None) for when in ("before", "after"))
    return any(hook and not hook.__module__.startswith(("lightning.", "pytorch_lightning.")) for hook in hooks)
