"""Reads a batch's shapes, and guesses its samples and tokens. It touches no value, so it never reads the device."""

import dataclasses
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from itertools import islice
from typing import Any

from xla_callbacks.schema.records import Array, BatchShape

_MAX_DEPTH = 6
_MAX_CHILDREN = 64
_MAX_NODES = 512
_MAX_OUTLINES = 1024

_TOKEN_IDS = re.compile(r"(?!.*decoder).*input_ids.*|tokens|token_ids|input_tokens")
_SAMPLE_FIELDS = (
    *("input_ids", "tokens", "token_ids", "input_tokens"),
    *("inputs_embeds", "input_features", "input_values", "pixel_values", "labels"),
)
_PACKING_FIELDS = re.compile(r"position_ids|cu_seq_?lens.*|seq_idx|seq_lengths")
_MOST_CHANNELS = 4
_ARRAY, _LIST, _NAMED = range(3)
_SHAPE_AND_TYPE = operator.attrgetter("shape", "dtype")


class ShapeReader:
    """Gives the same `BatchShape` object for batches that are alike, and is quickest for one like the last."""

    def __init__(self) -> None:
        self.latest = BatchShape()
        self._known: dict[Hashable, BatchShape] = {}
        # If the latest was a plain container of arrays: its type, its keys if it has any, and their shapes and types.
        self._kind: type | None = None
        self._keys: tuple | None = None
        self._arrays: list = []

    def read(self, batch: Any) -> BatchShape:
        kind: Any = type(batch)
        if kind is self._kind and len(batch) == len(self._arrays):
            try:
                if self._keys is None:
                    if [*map(_SHAPE_AND_TYPE, batch)] == self._arrays:
                        return self.latest
                elif [*map(_SHAPE_AND_TYPE, batch.values())] == self._arrays and tuple(batch) == self._keys:
                    return self.latest
            except AttributeError:
                pass
        return self._read_in_full(batch)

    def _read_in_full(self, batch: Any) -> BatchShape:
        kind, self._kind = type(batch), None
        outline = (_outliners.get(kind) or _choose_outliner(kind))(batch, _MAX_DEPTH, [_MAX_NODES])
        if (shape := self._known.get(outline)) is None:
            shape = _shape_of(outline)
            if len(self._known) < _MAX_OUTLINES:
                self._known[outline] = shape
        self.latest = shape
        if outline and outline[0] != _ARRAY and issubclass(kind, list | tuple | Mapping):
            children = outline[2]
            if len(children) == len(batch) and all(child and child[0] == _ARRAY for child in children):
                self._keys = outline[1] if issubclass(kind, Mapping) else None
                self._kind, self._arrays = kind, [child[1:] for child in children]
        return shape


# An outline is a batch's structure as nested tuples. It is made for every batch, so all else waits for a new one.
_Outliner = Callable[[Any, int, list[int]], Any]
_outliners: dict[type, _Outliner] = {}


def _choose_outliner(kind: type) -> _Outliner:
    outliner: _Outliner
    if hasattr(kind, "shape") and hasattr(kind, "dtype"):
        outliner = _outline_array
    elif issubclass(kind, Mapping):
        outliner = _outline_mapping
    elif issubclass(kind, list | tuple) and not hasattr(kind, "_fields"):
        outliner = _outline_list
    elif issubclass(kind, str | bytes | int | float | type(None) | type):
        outliner = _outline_nothing
    else:
        outliner = _outline_object
    if len(_outliners) < 256:  # some loaders make a class for each batch
        _outliners[kind] = outliner
    return outliner


def _outline_nothing(value: Any, depth: int, budget: list[int]) -> None:
    return None


def _outline_array(value: Any, depth: int, budget: list[int]) -> Any:
    return _ARRAY, value.shape, value.dtype


def _children(values: Any, count: int, depth: int, budget: list[int]) -> tuple[Any, ...]:
    count = min(count, _MAX_CHILDREN, budget[0]) if depth else 0
    budget[0] -= count
    children = []
    for child in islice(values, count):
        outliner = _outliners.get(type(child)) or _choose_outliner(type(child))
        is_array = outliner is _outline_array
        children.append((_ARRAY, child.shape, child.dtype) if is_array else outliner(child, depth - 1, budget))
    return tuple(children)


def _outline_list(value: Any, depth: int, budget: list[int]) -> Any:
    is_text = len(value) > 8 and isinstance(value[0], str) and isinstance(value[-1], str)
    return _LIST, len(value), () if is_text else _children(value, len(value), depth, budget)


def _outline_mapping(value: Any, depth: int, budget: list[int]) -> Any:
    children = _children(value.values(), len(value), depth, budget)
    return _NAMED, tuple(islice(value, len(children))), children


def _outline_object(value: Any, depth: int, budget: list[int]) -> Any:
    """Only stored attributes: a property could do anything."""
    if isinstance(value, tuple):
        stored = value._asdict()  # type: ignore[attr-defined]
    elif dataclasses.is_dataclass(type(value)):
        stored = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    else:
        stored = getattr(value, "__dict__", {})
    return _outline_mapping(stored, depth, budget)


def _shape_of(outline: Any) -> BatchShape:
    arrays = tuple(_arrays_in(outline, ""))
    sized = [array for array in arrays if array.shape]
    children = outline[2] if outline and outline[0] != _ARRAY else ()
    inner_lengths = [child[1] for child in children if child and child[0] == _LIST]
    own_length = outline[1] if outline and outline[0] == _LIST else None
    is_packed = any(_PACKING_FIELDS.fullmatch(_name(each)) for each in sized) and all(
        each.shape[0] == 1 for each in sized if len(each.shape) > 1
    )
    if children and len(inner_lengths) == len(children) and len(set(inner_lengths)) == 1 and _are_items(children):
        samples = inner_lengths[0]  # each field keeps a list of samples, as detection models and raw text do
    elif own_length is not None and not sized:
        samples = own_length
    else:
        samples = None if is_packed or (own_length and _may_be_images(sized)) else _shared_size(sized)
    lengths = (*inner_lengths, *([] if own_length is None else [own_length]))
    return BatchShape(arrays, lengths, samples, _tokens(sized, outline), is_packed)


def _arrays_in(outline: Any, path: str) -> Iterator[Array]:
    if outline is None:
        return
    kind, first, second = outline
    if kind == _ARRAY:
        yield Array(path or "batch", tuple(int(size) for size in first), str(second).removeprefix("torch."))
    elif kind == _LIST:
        for index, child in enumerate(second):
            yield from _arrays_in(child, f"{path or 'batch'}[{index}]")
    else:
        for key, child in zip(first, second, strict=True):
            yield from _arrays_in(child, f"{path}.{key}" if path else str(key))


def _name(array: Array) -> str:
    """Its own key, without those above it and without an index."""
    return array.path.rpartition(".")[2].partition("[")[0]


def _are_items(lists: Any) -> bool:
    """False for lists such as `(x, y), (x, y)`, which group whole batches."""
    arrays = [array for each in lists for array in _arrays_in(each, "") if array.shape]
    return len({array.shape[0] for array in arrays}) != 1 or any(
        not items or not all(item and item[0] == _ARRAY for item in items) for _, _, items in lists
    )


def _may_be_images(arrays: list[Array]) -> bool:
    """A list of single images has their channels where a batch has its size."""
    alike = len({(len(array.shape), array.dtype, array.shape[0]) for array in arrays}) == 1
    return alike and len(arrays) > 2 and len(arrays[0].shape) == 3 and arrays[0].shape[0] <= _MOST_CHANNELS


def _shared_size(arrays: list[Array]) -> int | None:
    """The batch size, if the shapes leave no doubt about it."""
    leading = Counter(array.shape[0] for array in arrays)
    if len(leading) <= 1:
        return next(iter(leading), None)
    whole_fields = [array for array in arrays if not array.path.endswith("]") and "]." not in array.path]
    for name in _SAMPLE_FIELDS:
        if sizes := {array.shape[0] for array in whole_fields if _name(array) == name}:
            return sizes.pop() if len(sizes) == 1 else None
    # A time-major input beside batch-major labels.
    shared = [size for size in leading if all(size in array.shape[:2] for array in arrays)]
    if len(shared) == 1:
        return shared[0]
    size, votes = leading.most_common(1)[0]
    return size if 2 * votes > len(arrays) else None


def _tokens(arrays: list[Array], outline: Any) -> int | None:
    """The elements of all token ids, padding included: fields named so, or a first field that looks like one."""
    if named := [array for array in arrays if _TOKEN_IDS.fullmatch(_name(array))]:
        is_whole = all("int" in array.dtype for array in named) and not _is_cut_short(outline)
        return sum(math.prod(array.shape) for array in named) if is_whole else None
    if arrays and len(arrays[0].shape) == 2 and arrays[0].dtype in ("int32", "int64"):
        return math.prod(arrays[0].shape)
    return None


def _is_cut_short(outline: Any) -> bool:
    """Whether a list in it has arrays, and more items than were looked at."""
    if outline is None or outline[0] == _ARRAY:
        return False
    kind, length, children = outline
    is_cut = kind == _LIST and len(children) < length and any(_arrays_in(outline, ""))
    return is_cut or any(map(_is_cut_short, children))
