"""Puts the repairs into a Hugging Face Trainer. It is only imported when `xla_repair` is on."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from xla_callbacks.base.options import Options
from xla_callbacks.base.patches import Patches
from xla_callbacks.repair import loaders, models
from xla_callbacks.repair.batches import BatchNote
from xla_callbacks.repair.outputs import unpadded
from xla_callbacks.repair.rules import LENGTHS, Obstacle, PaddingRules
from xla_callbacks.repair.run import Feed, RunRepairs
from xla_callbacks.repair.trial import UserStep, tried
from xla_callbacks.runtime.connect import Place
from xla_callbacks.schema.names import Phase

Method = Callable[..., Any]

_STOCK_TRAINERS = ("transformers.trainer", "transformers.trainer_seq2seq", "trl.trainer.sft_trainer")
_SHARED_METHODS = ("compute_loss", "_prepare_inputs", "_get_num_items_in_batch")
_METHODS = {
    Phase.TRAIN: (*_SHARED_METHODS, "training_step", "get_batch_samples"),
    Phase.EVAL: (*_SHARED_METHODS, "prediction_step"),
}
_MOST_BYTES_TO_READ = 2**28  # larger predictions are cut on the device, at the price of a small graph for each length


class TrainerRepairs:
    """The repairs of one training, or of one evaluation by itself."""

    def __init__(self, options: Options, trainer: Any, *, trains: bool) -> None:
        args = trainer.args
        place = Place(args.process_index, args.world_size, args.local_process_index)
        self.run = RunRepairs(options, args.output_dir, place)
        self._patches = Patches()
        self._undo: Callable[[], None] | None = None
        self._evaluation_rules: dict[object, tuple[PaddingRules, list[Any]]] = {}
        if trains:
            self._begin_training(trainer)

    def _begin_training(self, trainer: Any) -> None:
        loader = trainer.callback_handler.train_dataloader
        rules, samples = self.run.decided(lambda: _rules(trainer, loader, Phase.TRAIN, _train_on))
        feed = self.run.feed(Phase.TRAIN, rules, samples, trainer.args.gradient_accumulation_steps)
        self._undo = self._put_inside(loader, feed)
        if trainer.state.global_step:  # a resumed epoch gets a new loader, which no callback is shown
            skip = functools.partial(self._skip_first_batches, feed)
            self._patches.wrap(sys.modules["transformers.trainer"], "skip_first_batches", skip)

    def end_training(self) -> None:
        self._patches.undo()
        if self._undo is not None:
            self._undo()
        self._undo = None

    def evaluate(self, trainer: Any, evaluation_loop: Method, /, *args: Any, **kwargs: Any) -> Any:
        given = (
            dict(zip(("dataloader", "description", "prediction_loss_only", "ignore_keys"), args, strict=False)) | kwargs
        )
        loader, loss_only = given["dataloader"], given.get("prediction_loss_only")
        loss_only = trainer.args.prediction_loss_only if loss_only is None else loss_only
        if (kind := (given.get("description"), loss_only)) not in self._evaluation_rules:
            step = functools.partial(_predict_on, loss_only, given.get("ignore_keys"))
            self._evaluation_rules[kind] = self.run.decided(lambda: _evaluation_rules(trainer, loader, loss_only, step))
        rules, samples = self._evaluation_rules[kind]
        feed, patches = self.run.feed(Phase.EVAL, rules, samples), Patches()
        undo, held_for = self._put_inside(loader, feed), trainer.args.eval_accumulation_steps
        try:
            if undo is not None and rules.against_lengths is None:
                _Predictions(trainer, feed, is_generating=not rules.pads_decoder).take_over(patches)
            return evaluation_loop(*args, **kwargs)
        finally:
            trainer.args.eval_accumulation_steps = held_for
            patches.undo()
            if undo is not None:
                undo()

    def _put_inside(self, loader: Any, feed: Feed) -> Callable[[], None] | None:
        if (undo := loaders.put_inside(loader, feed)) is None:
            reason = f"the Trainer's loader is a {type(loader).__name__}, not one that Accelerate has prepared"
            self.run.notices.obstacle(LENGTHS, Obstacle(None, reason))
        return undo

    def _skip_first_batches(self, feed: Feed, skip: Method, /, loader: Any, *args: Any, **kwargs: Any) -> Any:
        if self._undo is None:
            return skip(loader, *args, **kwargs)
        self._undo()
        rest = skip(loader, *args, **kwargs)
        self._undo = loaders.put_inside(loader, feed)
        loaders.put_inside(rest, feed)
        return rest


class _Predictions:
    """Gives the evaluation loop each batch's results at their own width, so that metrics see what they would have."""

    def __init__(self, trainer: Any, feed: Feed, *, is_generating: bool) -> None:
        self._trainer, self._feed, self._is_generating = trainer, feed, is_generating
        self._device = trainer.args.device

    def take_over(self, patches: Patches) -> None:
        patches.wrap(self._trainer, "prediction_step", self._step)
        patches.wrap(self._trainer.accelerator, "pad_across_processes", self._unless_on_host)
        for name, around in (
            ("gather_function", self._unless_on_host),
            ("preprocess_logits_for_metrics", self._process),
        ):
            patches.wrap(self._trainer, name, around)

    def _step(self, prediction_step: Method, /, *args: Any, **kwargs: Any) -> Any:
        note = self._feed.notes.popleft() if self._feed.notes else BatchNote()
        loss, logits, labels = prediction_step(*args, **kwargs)
        if note.layout is None:
            return loss, logits, labels
        # Joined on the device, the results so far are a new shape in the graph of every batch.
        self._trainer.args.eval_accumulation_steps = 1
        if self._is_generating:
            return loss, logits, labels
        if self._device.type == "xla":
            sys.modules["torch_xla"].sync()  # the loop's own barrier, a moment early: a cut must not join the graph
        is_read = self._trainer.args.world_size == 1 and _bytes(logits) <= _MOST_BYTES_TO_READ
        return (loss, *_cut(logits, labels, note, (lambda tensor: tensor.cpu()) if is_read else None))

    def _unless_on_host(self, collective: Method, /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        """Results are only read early if there is no other rank."""
        is_on_host = self._device.type != "cpu" and all(each.device.type == "cpu" for each in _tensors(tensors))
        return tensors if is_on_host else collective(tensors, *args, **kwargs)

    def _process(self, preprocess: Method, /, *results: Any) -> Any:
        try:
            return preprocess(*results)
        except RuntimeError:  # it may have device tensors of its own
            return preprocess(*unpadded(results, BatchNote(), least_rank=0, before=lambda each: each.to(self._device)))


def _cut(logits: Any, labels: Any, note: BatchNote, before: Method | None = None) -> tuple[Any, Any]:
    axes = filter(None, (note.layout.inputs, note.layout.decoder)) if note.layout else ()
    were_padded = any("labels" in axis.fillers for axis in axes)
    labels = unpadded(labels, note if were_padded else BatchNote(), least_rank=2, before=before)
    return unpadded(logits, note, least_rank=3, before=before), labels


def _tensors(value: Any) -> list[Any]:
    if isinstance(value, Mapping | list | tuple):
        return [each for item in (value.values() if isinstance(value, Mapping) else value) for each in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _bytes(value: Any) -> int:
    return sum(each.numel() * each.element_size() for each in _tensors(value))


def _rules(trainer: Any, loader: Any, phase: Phase, step: Method) -> tuple[PaddingRules, list[Any]]:
    tokenizer = getattr(trainer.data_collator, "tokenizer", None) or trainer.processing_class
    rules = models.rules_for(trainer.model, tokenizer)
    if phase is Phase.TRAIN:
        if trainer.args.neftune_noise_alpha:
            raise Obstacle(None, "neftune_noise_alpha scales its noise by the padded length")
        counts_by_mask = any(kind.__name__ == "SFTTrainer" for kind in type(trainer).__mro__)
        counts_by_mask |= trainer.args.include_num_input_tokens_seen == "non_padding"
        rules = replace(rules, batch_size=loaders.size_to_fill(loader), masks_added_rows=counts_by_mask)
    own = _own_code(trainer, phase)
    if own is None and models.is_known(trainer.model):
        return rules, []
    name = own.__qualname__ if hasattr(own, "__qualname__") else f"{type(trainer.model).__name__}.forward"
    return tried(UserStep(name, trainer.model, functools.partial(step, trainer), [trainer], own), loader, rules)


def _evaluation_rules(trainer: Any, loader: Any, loss_only: bool, step: Method) -> tuple[PaddingRules, list[Any]]:
    args, config = trainer.args, getattr(trainer.model, "config", None)
    if type(trainer).evaluation_loop.__module__ not in _STOCK_TRAINERS:
        raise Obstacle(None, f"{type(trainer).__name__} has an evaluation loop of its own")
    if loss_only:
        return _rules(trainer, loader, Phase.EVAL, step)
    if "inputs" in args.include_for_metrics:
        raise Obstacle(None, "include_for_metrics hands the inputs of an evaluation to compute_metrics")
    if args.batch_eval_metrics:
        raise Obstacle(None, "batch_eval_metrics runs compute_metrics on the device, at each batch's own length")
    for name in ("output_attentions", "output_hidden_states"):
        if getattr(config, name, False):
            raise Obstacle(None, f"{name} adds predictions of the padded width")
    if not getattr(args, "predict_with_generate", False):
        return _rules(trainer, loader, Phase.EVAL, step)
    if _own_code(trainer, Phase.EVAL) or not (models.is_known(trainer.model) and config and config.is_encoder_decoder):
        raise Obstacle(None, "predict_with_generate may return the padding, or count it against max_length")
    return replace(_rules(trainer, loader, Phase.EVAL, step)[0], pads_decoder=False), []


def _own_code(trainer: Any, phase: Phase) -> Any:
    """The user's function that a batch goes through, if there is one."""
    for name in _METHODS[phase]:
        method = vars(trainer).get(name) or getattr(type(trainer), name, None)
        method = method and inspect.unwrap(method)
        if method is not None and getattr(method, "__module__", None) not in _STOCK_TRAINERS:
            return getattr(method, "__func__", method)
    return trainer.compute_loss_func


# The two below only run in a trial's forked process.


def _train_on(trainer: Any, batch: Any, note: BatchNote) -> dict[str, Any]:
    losses = _stand_alone(trainer)
    trainer.current_gradient_accumulation_steps = trainer.args.gradient_accumulation_steps
    (batch,), items = type(trainer).get_batch_samples(trainer, iter([batch]), 1, torch.device("cpu"))
    return {"the loss": trainer.training_step(trainer.model, batch, items), "the loss to learn from": losses}


def _predict_on(loss_only: bool, ignore_keys: Any, trainer: Any, batch: Any, note: BatchNote) -> dict[str, Any]:
    _stand_alone(trainer)
    trainer.model.eval()
    loss, logits, labels = type(trainer).prediction_step(trainer, trainer.model, batch, loss_only, ignore_keys)
    return dict(zip(("the loss", "the predictions", "the labels"), (loss, *_cut(logits, labels, note)), strict=True))


def _stand_alone(trainer: Any) -> list[Any]:
    """No other rank, optimizer or logger takes part. Returns the list that gets each loss of a backward pass."""
    losses: list[Any] = []
    trainer.accelerator.backward = lambda loss, **details: losses.append(loss)
    for name in ("gather", "gather_for_metrics", "reduce"):
        setattr(trainer.accelerator, name, lambda value, *args, **kwargs: value)
    trainer.logged_in_the_step = []
    trainer.log = lambda logs, *args, **kwargs: trainer.logged_in_the_step.append(logs)
    trainer.optimizer = None
    return losses
