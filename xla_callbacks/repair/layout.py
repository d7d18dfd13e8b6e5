"""Works out which fields of a batch run along its tokens, and with what each can be padded."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from xla_callbacks.repair.arrays import called, is_array, is_integer, is_on_host, values_of
from xla_callbacks.repair.rules import Key, Obstacle, PaddingRules
from xla_callbacks.schema import repair as names


@dataclass(frozen=True)
class TokenAxis:
    """The fields that share one length: an encoder's, a decoder's, or those of a model that has only one."""

    length: int
    fillers: Mapping[Key, int]
    is_left: bool = False


@dataclass(frozen=True)
class BatchLayout:
    inputs: TokenAxis
    decoder: TokenAxis | None

    @property
    def lengths(self) -> tuple[int, int]:
        return self.inputs.length, self.decoder.length if self.decoder else 0


class NoTokens(Obstacle):
    """The batch is not text. That is only worth saying if its shape changes."""


class LayoutReader:
    """Reads the batches of one loader. It remembers what earlier ones showed, for a batch that has no padding."""

    def __init__(self, rules: PaddingRules) -> None:
        self._rules = rules
        self._pad_id, self._is_left = rules.pad_id, rules.pads_left
        self._has_token_labels, self._has_decoder = rules.has_token_labels, rules.has_decoder
        self._first_seen: dict[Key, tuple[tuple[int, ...], int]] = {}  # an unknown field's shape, and the length then
        self._fixed: set[Key] = set()

    def keys_by_name(self, fields: Mapping[Key, Any]) -> dict[str, Key]:
        """The arrays of a batch, under their usual names."""
        arrays = [key for key, value in fields.items() if is_array(value)]
        if away := [key for key in arrays if not is_on_host(fields[key])]:
            raise Obstacle(away[0], f"{called(away[0])} is already on the device, where padding would compile too")
        return {self._rules.names.get(key, called(key)): key for key in arrays}

    def read(self, fields: Mapping[Key, Any]) -> BatchLayout:
        """Raises `Obstacle` unless padding is known to leave every field's meaning as it is."""
        keys = self.keys_by_name(fields)
        if names.IDS not in keys or len(fields[keys[names.IDS]].shape) < 2:
            raise NoTokens(names.IDS, f"the batch has no {names.IDS} with a row for each sample")
        if self._rules.against_lengths:
            raise self._rules.against_lengths.with_traceback(None)
        arrays = {name: fields[key] for name, key in keys.items()}
        _refuse_packing_and_spans(arrays)
        ids = values_of(arrays[names.IDS])
        is_real = self._real_tokens(arrays, ids)
        own = [name for name in names.TOKEN_FIELDS if name in keys]
        decoder = [name for name in names.DECODER_FIELDS if name in keys]
        labels = [
            name for name in names.LABEL_FIELDS if name in keys and self._is_per_token(arrays[name], ids, decoder)
        ]
        (decoder if self._has_decoder else own).extend(labels)
        if self._is_left:
            self._check_left_padding(arrays, is_real, [] if self._has_decoder else labels)
        if self._pad_id is None and not labels:
            raise Obstacle(names.IDS, f"{names.IDS} has shown no pad id yet, by which a model may find its last token")
        known = {keys[name] for name in (*own, *decoder)}
        for key in fields.keys() - known:
            if not (key == keys.get(names.LABELS) and self._has_token_labels is False):
                self._check_unknown(key, fields[key], ids.shape[-1])
        is_padded = decoder and self._rules.pads_decoder
        return BatchLayout(
            self._axis(own, keys, arrays, self._is_left),
            self._axis(decoder, keys, arrays, False) if is_padded else None,
        )

    def _real_tokens(self, arrays: Mapping[str, Any], ids: np.ndarray) -> np.ndarray:
        """Also learns the side and the id of the padding."""
        if names.MASK not in arrays:
            if self._rules.needs_mask:
                raise Obstacle(names.MASK, f"the batch has no {names.MASK}, so the model would attend to the padding")
            return np.ones(ids.shape, bool)
        mask = values_of(arrays[names.MASK])
        if mask.shape != ids.shape:
            raise Obstacle(names.MASK, f"{names.MASK} has the shape {list(mask.shape)}, not that of {names.IDS}")
        is_real = mask == 1
        if not (is_real | (mask == 0)).all():
            raise Obstacle(names.MASK, f"{names.MASK} holds more than 0 and 1, as for packed sequences")
        if not is_real.any(-1).all():
            raise Obstacle(names.MASK, f"{names.MASK} hides a whole row, which then attends to all of its padding")
        on_left, on_right = not is_real[..., 0].all(), not is_real[..., -1].all()
        if on_left and on_right:
            raise Obstacle(names.MASK, f"{names.MASK} shows padding on both sides")
        if on_left or on_right:
            self._is_left = on_left
            if self._rules.pad_id is None and len(used := np.unique(ids[~is_real])) == 1:
                self._pad_id = int(used[0])
        if names.POSITIONS in arrays and (positions := values_of(arrays[names.POSITIONS])).shape == ids.shape:
            starts_again = (np.diff(positions) < 1) & is_real[..., 1:] & is_real[..., :-1]
            if starts_again.any():
                raise Obstacle(
                    names.POSITIONS, f"{names.POSITIONS} starts again within a row: the sequences are packed"
                )
        return is_real

    def _is_per_token(self, labels: Any, ids: np.ndarray, decoder_fields: list[str]) -> bool:
        if decoder_fields:
            self._has_decoder = True
        if len(labels.shape) != ids.ndim or not is_integer(labels) or self._has_token_labels is False:
            return False
        values = values_of(labels)
        if self._has_decoder or (values == self._rules.ignore_index).any() or np.array_equal(values, ids):
            self._has_token_labels = True
        gap = abs(labels.shape[-1] - ids.shape[-1])
        if self._has_token_labels and self._has_decoder is None and gap > 1:  # by one, they may only be shifted
            self._has_decoder = True
        return bool(self._has_token_labels)

    def _check_left_padding(self, arrays: Mapping[str, Any], is_real: np.ndarray, labels: list[str]) -> None:
        if not self._rules.may_pad_left and names.POSITIONS not in arrays:
            reason = (
                f"the batch is padded on the left and has no {names.POSITIONS}, so more padding would move its tokens"
            )
            raise Obstacle(names.POSITIONS, reason)
        for name in (name for name in labels if tuple(arrays[name].shape) == is_real.shape):
            up_to_first_token = np.cumsum(is_real, -1) <= 1
            if (values_of(arrays[name])[up_to_first_token] != self._rules.ignore_index).any():
                reason = f"{name} scores the first token of a left-padded row, which padding would then predict"
                raise Obstacle(name, reason)

    def _check_unknown(self, key: Key, value: Any, length: int) -> None:
        """It stays as it is, so it must not run along the tokens."""
        shape = _shape_of_a_row(key, value)
        if not shape:
            return
        first_shape, first_length = self._first_seen.setdefault(key, (shape, length))
        if shape != first_shape:
            self._first_seen[key] = (), 0
            raise Obstacle(key, f"{called(key)} changes its shape, and we know no value to pad it with")
        if length != first_length:
            self._fixed.add(key)
        if key not in self._fixed and any(size > 1 and abs(size - length) <= 1 for size in shape):
            raise Obstacle(key, f"{called(key)} may have a value for each token, and we know none to pad it with")

    def _axis(self, members: list[str], keys: Mapping[str, Key], arrays: Mapping[str, Any], left: bool) -> TokenAxis:
        length, fillers = arrays[members[0]].shape[-1], {}
        for name in members:
            if arrays[name].shape[-1] != length:
                raise Obstacle(keys[name], f"{called(keys[name])} is not as long as {called(keys[members[0]])}")
            fillers[keys[name]] = self._filler(name)
        return TokenAxis(length, fillers, left)

    def _filler(self, name: str) -> int:
        if name in names.LABEL_FIELDS:
            return self._rules.ignore_index
        if name in (names.IDS, names.DECODER_IDS):
            return self._pad_id or 0
        return int(name == "special_tokens_mask")


def _refuse_packing_and_spans(arrays: Mapping[str, Any]) -> None:
    for name in arrays:
        if name in names.PACKING_FIELDS:
            raise Obstacle(name, f"{name} shows that the sequences are packed")
        if name in names.SPAN_FIELDS:
            raise Obstacle(name, f"{name} is scored by a softmax over all positions, padding included")
    if names.POSITIONS in arrays and names.MASK not in arrays:
        raise Obstacle(names.POSITIONS, f"{names.POSITIONS} comes with no {names.MASK}, as for packed sequences")


def _shape_of_a_row(key: Key, value: Any) -> tuple[int, ...]:
    if is_array(value):
        return tuple(value.shape[1:])
    if value is None or isinstance(value, str | bytes | int | float):
        return ()
    if isinstance(value, list | tuple) and not any(is_array(row) or isinstance(row, Mapping) for row in value):
        widths = [len(row) for row in value if isinstance(row, list | tuple)]
        return (max(widths),) if widths else ()
    raise Obstacle(key, f"{called(key)} is a {type(value).__name__}, which may hold a value for each token")
