"""Guesses what the fields of some batches are, where their names do not say. Only a trial makes a guess safe to use."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from xla_callbacks.repair.arrays import is_array, is_integer, is_on_host, values_of
from xla_callbacks.repair.rules import Key, PaddingRules
from xla_callbacks.schema.repair import DECODER_FIELDS, IDS, LABEL_FIELDS, LABELS, MASK, SPAN_FIELDS, TOKEN_FIELDS

Samples = Mapping[Key, list[np.ndarray]]  # each field, from several batches
_TAKEN = (*TOKEN_FIELDS, *DECODER_FIELDS, *LABEL_FIELDS, *SPAN_FIELDS)


def guessed(rules: PaddingRules, batches: Sequence[Mapping[Key, Any]]) -> PaddingRules:
    samples = {
        key: [values_of(batch[key]) for batch in batches]
        for key in batches[0]
        if all(is_array(batch.get(key)) and is_on_host(batch[key]) for batch in batches)
    }
    keys = _keys_by_name(samples)
    rules = replace(rules, names={key: name for name, key in keys.items() if key != name})
    if IDS not in keys:
        return rules
    ids = samples[keys[IDS]]
    if MASK in keys and _alike(ids, samples[keys[MASK]]):
        hidden = [mask == 0 for mask in samples[keys[MASK]]]
        pad_id = _commonest([each[where] for each, where in zip(ids, hidden, strict=True)])
        rules = replace(rules, pads_left=rules.pads_left or any(where[..., 0].any() for where in hidden))
    else:
        pad_id = _commonest([each[..., -1] for each in ids])
        hidden = [each == pad_id for each in ids]
        rules = replace(rules, needs_mask=MASK in keys)
    rules = replace(rules, pad_id=(pad_id or 0) if rules.pad_id is None else rules.pad_id)
    labels = samples.get(keys.get(LABELS, LABELS), [])
    if labels and _alike(ids, labels) and is_integer(labels[0]) and _changes_width(labels):
        rules = replace(rules, has_token_labels=True)
        ignored = _commonest([each[where] for each, where in zip(labels, hidden, strict=True)])
        if ignored is not None and not any((each == rules.ignore_index).any() for each in labels):
            rules = replace(rules, ignore_index=ignored)
    return rules


def _keys_by_name(samples: Samples) -> dict[str, Key]:
    keys: dict[str, Key] = {name: name for name in (IDS, MASK, LABELS) if name in samples}

    def take(name: str, candidates: list[Key]) -> None:
        free = [key for key in candidates if key not in _TAKEN and key not in keys.values()]
        if free and name not in keys:
            keys[name] = free[0]

    integers = [key for key, arrays in samples.items() if is_integer(arrays[0])]
    take(IDS, [key for key in integers if _changes_width(samples[key]) and not _is_mask(samples[key])])
    per_token = [key for key in samples if IDS in keys and _alike(samples[keys[IDS]], samples[key])]
    take(MASK, [key for key in per_token if _is_mask(samples[key])])
    per_row = [key for key in integers if samples[key][0].ndim == 1]
    named = [key for key in integers if str(key) in ("label", "y", "target", "targets", "tags")]
    unnamed = [key for key in (*reversed(per_row), *reversed(per_token)) if isinstance(key, int) and key in integers]
    take(LABELS, [*named, *sorted(unnamed, key=lambda key: key in per_row)])
    return keys


def _changes_width(arrays: list[np.ndarray]) -> bool:
    return arrays[0].ndim == 2 and len({each.shape[1] for each in arrays}) > 1


def _alike(arrays: list[np.ndarray], others: list[np.ndarray]) -> bool:
    return all(one.shape == other.shape for one, other in zip(arrays, others, strict=True))


def _is_mask(arrays: list[np.ndarray]) -> bool:
    """Ones, with zeros at one end only."""
    if not all(each.ndim == 2 and np.isin(each, (0, 1)).all() and each.any(-1).all() for each in arrays):
        return False
    steps = np.concatenate([np.diff(each.astype(int)).ravel() for each in arrays])
    return bool((steps <= 0).all() or (steps >= 0).all())


def _commonest(arrays: list[np.ndarray]) -> int | None:
    counts = Counter(int(value) for each in arrays for value in each.ravel())
    return counts.most_common(1)[0][0] if counts else None
