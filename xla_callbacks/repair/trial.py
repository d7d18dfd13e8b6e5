"""Shows that padding changes nothing in a step that we do not know, by running it with and without.

Each run is on the host, in a forked process, so the job compiles no graph for it and keeps none of its effects.
"""

import inspect
import itertools
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from xla_callbacks.repair import padding
from xla_callbacks.repair.arrays import called, fields_of, is_array, with_fields
from xla_callbacks.repair.aside import AsideFailed, aside
from xla_callbacks.repair.batches import BatchNote, BatchRepairer, Notices
from xla_callbacks.repair.effects import Effects, differences, effects_of
from xla_callbacks.repair.guesses import guessed
from xla_callbacks.repair.host_copy import HostCopy
from xla_callbacks.repair.layout import BatchLayout, LayoutReader
from xla_callbacks.repair.lengths import Lengths, rung
from xla_callbacks.repair.loaders import data_loader_in
from xla_callbacks.repair.rules import Obstacle, PaddingRules
from xla_callbacks.schema.repair import MASK

_SECONDS = 180.0
_SAMPLE_BATCHES = 6
_MOST_ROWS = 4
_MOST_PARAMETERS = 10**9
_HEADROOM = 4  # for a model that names no longest position: how far beyond the sampled lengths it is tried


@dataclass(frozen=True)
class UserStep:
    """The user's code for one batch."""

    name: str  # as in "training_step"
    model: Any
    run: Callable[[Any, BatchNote], Mapping[str, Any]]  # returns what must not change; only called in a forked process
    owners: Sequence[object] = ()  # beside the model, the objects whose attributes it may change
    function: Any = None  # whose globals and closure it may change


class NoTrial(Obstacle):
    """The step could not be tried at all."""


def tried(step: UserStep, loader: Any, rules: PaddingRules) -> tuple[PaddingRules, list[Any]]:
    """The rules under which the step comes out the same, and the batches that were sampled. Raises `NoTrial`."""
    _check_that_it_can_be_copied(step)
    try:
        batches = aside(lambda: _first_batches(loader), _SECONDS)
        rules = guessed(rules, [fields_of(batch) for batch in batches])
        if not (rules.batch_size or any(_layout(batch, rules) for batch in batches)):
            return replace(rules, against_lengths=_untried(batches[0], rules)), batches
        copy = HostCopy(step.model, _namespaces_of(step))
        return aside(lambda: _Trial(step, rules, batches).verdict(copy), _SECONDS), batches
    except AsideFailed as failure:
        reason = str(failure).removeprefix("AsideFailed: ")
        raise NoTrial(None, f"{step.name} could not be tried on the host ({reason})") from None


def _check_that_it_can_be_copied(step: UserStep) -> None:
    runtime = sys.modules.get("torch_xla.runtime")
    if (runtime and runtime.is_spmd()) or any("FullySharded" in type(each).__name__ for each in step.model.modules()):
        raise NoTrial(None, f"the model is sharded, so {step.name} cannot be tried on the host")
    if sum(parameter.numel() for parameter in step.model.parameters()) > _MOST_PARAMETERS:
        raise NoTrial(None, f"the model is too large for {step.name} to be tried on the host")


def _first_batches(loader: Any) -> list[Any]:
    torch.set_num_threads(1)
    if (inner := data_loader_in(loader)) is not None:
        vars(inner).update(num_workers=0, persistent_workers=False, pin_memory=False, timeout=0)
    elif isinstance(loader, list | tuple):
        inner = loader
    else:
        raise TypeError("its batches do not come from a DataLoader")
    if not (batches := list(itertools.islice(inner, _SAMPLE_BATCHES))):
        raise ValueError("the loader is empty")
    return batches


def _layout(batch: Any, rules: PaddingRules) -> BatchLayout | None:
    try:
        return LayoutReader(rules).read(fields_of(batch))
    except Obstacle:
        return None


def _untried(batch: Any, rules: PaddingRules) -> Obstacle:
    try:
        LayoutReader(rules).read(fields_of(batch))
    except Obstacle as obstacle:
        return Obstacle(obstacle.field, obstacle.reason)
    return Obstacle(None, "no batch could be tried")


class _Trial:
    """Lives in the forked process, and forks again for each run of the step, so that all start from the same state."""

    def __init__(self, step: UserStep, rules: PaddingRules, batches: list[Any]) -> None:
        self._step, self._rules = step, replace(rules, may_pad_left=True)
        self._lengths = [layout.lengths for batch in batches if (layout := _layout(batch, self._rules))]
        usable = [batch for batch in batches if _layout(batch, self._rules)] or batches
        self._batch = _few_rows(min(usable, key=lambda batch: _size(batch, self._rules)))
        self._layout = _layout(self._batch, self._rules)
        self._expected: Effects = {}
        self._unrepeatable: set[str] = set()

    def verdict(self, copy: HostCopy) -> PaddingRules:
        with copy.in_place():
            self._expected, results = self._effects(self._batch, BatchNote())
            self._unrepeatable = set(differences(self._expected, self._effects(self._batch, BatchNote())[0]))
            if results & self._unrepeatable:  # the rest are such things as clock readings
                raise ValueError("it gives other results each time")
            if not all(np.isfinite(self._expected[name]).all() for name in results if "loss" in name):
                raise ValueError("its loss is not finite")
            rules = self._with_lengths_tried()
            return replace(rules, against_rows=rules.against_rows or self._try_rows())

    def _with_lengths_tried(self) -> PaddingRules:
        rules, layout = self._rules, self._layout
        if layout is None:
            return replace(rules, against_lengths=_untried(self._batch, rules))
        rules = replace(rules, may_pad_left=layout.inputs.is_left)
        own, decoder = layout.lengths
        # By different amounts, so that one length cannot be taken for the other.
        longer = rung(own + 8, limit=rules.max_length), decoder and min(decoder + 11, rules.max_length or sys.maxsize)
        if longer == layout.lengths:
            return replace(rules, max_length=None, against_lengths=Obstacle(None, "all that were tried were full"))
        if rules.max_length:
            return replace(rules, against_lengths=self._try_lengths(longer))
        if obstacle := self._try_lengths((own + 1, decoder and decoder + 2)):
            return replace(rules, against_lengths=obstacle)
        return self._with_limit_found(rules, max(own + 1, decoder + 2), bool(decoder))

    def _with_limit_found(self, rules: PaddingRules, works: int, has_decoder: bool) -> PaddingRules:
        """A table of positions raises an error on the host where the device would go on in silence."""
        fails, length = None, _HEADROOM * rung(max(map(max, self._lengths)))
        while length > works:
            obstacle = self._try_lengths((length, length * has_decoder))
            if obstacle and not isinstance(obstacle, NoTrial):
                return replace(rules, against_lengths=obstacle)
            works, fails = (works, length) if obstacle else (length, fails)
            length = (works + fails) // 2 if fails else works
        return replace(rules, max_length=works)

    def _try_lengths(self, lengths: Lengths) -> Obstacle | None:
        assert self._layout is not None
        key = next(iter(self._layout.inputs.fillers))
        what = f"padding {called(key)}" + ("" if self._rules.needs_mask else f", which comes with no {MASK},")
        obstacle = self._try(replace(self._rules, batch_size=None), lengths, what)
        return obstacle and type(obstacle)(key if self._rules.needs_mask else MASK, obstacle.reason)

    def _try_rows(self) -> Obstacle | None:
        if not self._rules.batch_size:
            return None
        rules = replace(self._rules, batch_size=padding.rows_of(fields_of(self._batch)) + 3)
        lengths = self._layout.lengths if self._layout else (0, 0)
        return self._try(rules, lengths, f"adding rows with a label of {rules.ignore_index}")

    def _try(self, rules: PaddingRules, lengths: Lengths, what: str) -> Obstacle | None:
        notices = Notices()
        ((batch, note),) = BatchRepairer(replace(rules, max_length=None), lambda _: lengths, notices).repair(
            [self._batch]
        )
        if batch is self._batch:
            why = notices.left_alone[-1] if notices.left_alone else None
            return Obstacle(why.field, why.reason) if why else Obstacle(None, f"{what} could not be tried")
        try:
            effects = self._effects(batch, note)[0]
        except AsideFailed as failure:
            return NoTrial(None, f"{what} made {self._step.name} fail in a trial ({failure})")
        changed = [
            name
            for name in differences(self._expected, effects)
            if name not in self._unrepeatable and not _only_records_the_length(name, self._expected, effects, note)
        ]
        return Obstacle(None, f"{what} changed {changed[0]} in a trial of {self._step.name}") if changed else None

    def _effects(self, batch: Any, note: BatchNote) -> tuple[Effects, set[str]]:
        """With the names of those that the step returned."""

        def run() -> tuple[Effects, set[str]]:
            torch.default_generator.manual_seed(0)
            random.seed(0)
            np.random.seed(0)
            results = effects_of(self._step.run(batch, note), ())
            return results | effects_of({}, _state_of(self._step)), set(results)

        return aside(run, _SECONDS)


def _namespaces_of(step: UserStep) -> list[dict[str, Any]]:
    script = getattr(inspect.unwrap(step.function), "__globals__", {})
    return [*map(vars, step.owners), script]


def _state_of(step: UserStep) -> list[tuple[str, Mapping[str, Any]]]:
    state: list[tuple[str, Mapping[str, Any]]] = [
        (f"self.{name}." if name else "self.", vars(module)) for name, module in step.model.named_modules()
    ]
    state += [(f"{type(owner).__name__}.", vars(owner)) for owner in step.owners]
    if inspect.isfunction(function := inspect.unwrap(step.function)):
        used = inspect.getclosurevars(function)
        variables = {**used.globals, **used.nonlocals}
        state.append(("", variables))
        objects = {
            name: each for name, each in variables.items() if not (inspect.ismodule(each) or inspect.isclass(each))
        }
        state += [(f"{name}.", vars(each)) for name, each in objects.items() if hasattr(each, "__dict__")]
    return state


def _only_records_the_length(name: str, before: Effects, after: Effects, note: BatchNote) -> bool:
    """A script may log its batches' width, or list their shapes. A sum of widths could go into the loss."""
    is_record = name.endswith("]") or name.startswith("the logged")
    if not (
        is_record and note.layout and name in before and name in after and before[name].size == after[name].size == 1
    ):
        return False
    return (before[name].item(), after[name].item()) in zip(note.layout.lengths, note.lengths, strict=True)


def _size(batch: Any, rules: PaddingRules) -> int:
    return sum(layout.lengths) if (layout := _layout(batch, rules)) else 0


def _few_rows(batch: Any) -> Any:
    fields = fields_of(batch)
    rows = padding.rows_of(fields)
    per_row = {
        key: value[:_MOST_ROWS]
        for key, value in fields.items()
        if (isinstance(value, list | tuple) or (is_array(value) and len(value.shape))) and len(value) == rows
    }
    return with_fields(batch, per_row)
