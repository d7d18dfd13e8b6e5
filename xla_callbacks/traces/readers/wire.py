"""Protobuf's wire format, read without an object for each message.

`Messages` decodes thousands of small messages in lockstep: the first field of each, then the second, and so on. A
batch costs a few hundred numpy calls, however many messages it holds.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from xla_callbacks.traces.readers import limits
from xla_callbacks.traces.readers.limits import Unreadable
from xla_callbacks.traces.table import Floats, Ints

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5
CUT_OFF = "is cut off: it ends in the middle of a record"
DAMAGED = "is damaged: a record is not valid protobuf"

_FIXED_BYTES = {FIXED64: 8, FIXED32: 4}
_PADDING = bytes(32)  # a tag and a value are read before they are checked against the end of their message
_ONE = np.uint64(1)
_HIGH_BITS = np.uint64(0x8080808080808080)
_LOW_BITS = np.uint64(0x0101010101010101)
# Close the gaps between 7-bit groups: within pairs of bytes, then within fours, then within all eight.
_SQUEEZES = [
    (np.uint64(low), np.uint64(high), np.uint64(shift))
    for low, high, shift in (
        (0x007F007F007F007F, 0x7F007F007F007F00, 1),
        (0x00003FFF00003FFF, 0x3FFF00003FFF0000, 2),
        (0x000000000FFFFFFF, 0x0FFFFFFF00000000, 4),
    )
]


def tag(number: int, wire_type: int) -> int:
    return number << 3 | wire_type


def delimited_fields(message: memoryview, *, if_short: str = DAMAGED) -> Iterator[tuple[int, memoryview]]:
    """The strings and sub-messages of one large message, by field number, without copying them."""
    at = 0
    while at < len(message):
        key, at = _varint(message, at, if_short)
        if key & 7 in _FIXED_BYTES:
            size = _FIXED_BYTES[key & 7]
        elif key & 7 in (VARINT, DELIMITED) and key >> 3:
            value, at = _varint(message, at, if_short)
            size = value if key & 7 == DELIMITED else 0
        else:
            raise Unreadable(DAMAGED)
        if at + size > len(message):
            raise Unreadable(if_short)
        if key & 7 == DELIMITED:
            yield key >> 3, message[at : at + size]
        at += size


def _varint(message: memoryview, at: int, if_short: str) -> tuple[int, int]:
    if at < len(message) and (value := message[at]) < 0x80:
        return value, at + 1
    if at + 1 < len(message) and (high := message[at + 1]) < 0x80:
        return value & 0x7F | high << 7, at + 2
    value = 0
    for index, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise Unreadable(if_short if at + 10 > len(message) else DAMAGED)


class Fields(NamedTuple):
    """Fields with one tag, at most one from each message."""

    tag: int
    message: Ints  # whose they are
    value: Ints  # a varint, or the length of a delimited field
    at: Ints  # where the bytes of a fixed or delimited field begin


class Messages:
    """A batch of messages, laid end to end."""

    def __init__(self, messages: Sequence[bytes]) -> None:
        self.data = b"".join(messages) + _PADDING
        try:  # most events are short, and then this is twice as fast
            sizes = np.frombuffer(bytes(map(len, messages)), np.uint8).astype(np.int64)
        except ValueError:
            sizes = np.fromiter(map(len, messages), np.int64, len(messages))
        self.ends: Ints = np.cumsum(sizes)
        self.starts: Ints = self.ends - sizes
        self.bytes = np.frombuffer(self.data, np.uint8)
        # The eight bytes from every position, so that one look-up fetches a whole varint or double.
        self._words = np.ndarray((len(self.data) - 7,), "<u8", self.data, strides=(1,))

    def fields(self, starts: Ints, ends: Ints) -> Iterator[Fields]:
        """All fields of the messages, or sub-messages, that lie between `starts` and `ends`."""
        message, at = np.arange(len(starts)), starts
        for _ in range(limits.EVENT_FIELDS):
            if not (unfinished := at < ends).all():
                message, at, ends = message[unfinished], at[unfinished], ends[unfinished]
            if not len(message):
                return
            keys, at = self.varints(at)
            are_alike = bool((keys == keys[0]).all())  # as they mostly are
            values, payloads, at = self._values(keys[:1] & 7 if are_alike else keys & 7, at)
            if (at > ends).any() or (at < payloads).any():
                raise Unreadable(DAMAGED)
            if are_alike:
                yield Fields(int(keys[0]), message, values, payloads)
            else:
                yield from _by_tag(keys, message, values, payloads)
        raise Unreadable(f"has an event with {limits.EVENT_FIELDS:,} fields or more, which is past the limit")

    def _values(self, wire_types: Ints, at: Ints) -> tuple[Ints, Ints, Ints]:
        """Each field's varint, where its bytes begin, and where the next field does. One type may stand for all."""
        values, after = self.varints(at)
        delimited = wire_types == DELIMITED
        if (wire_types == VARINT).all():
            return values, after, after
        following = after + (values if delimited.all() else values * delimited)
        if not (usual := delimited | (wire_types == VARINT)).all():
            if not (usual | (wire_types == FIXED64) | (wire_types == FIXED32)).all():
                raise Unreadable(DAMAGED)
            after = np.where(usual, after, at)
            following = np.where(usual, following, at + np.where(wire_types == FIXED64, 8, 4))
        return values, after, following

    def varints(self, at: Ints) -> tuple[Ints, Ints]:
        """The varints that begin at `at`, as int64, and the positions after them."""
        first = self.bytes.take(at)
        if first.max(initial=0) < 0x80:
            return first.astype(np.int64), at + 1
        # In place where it can be: making an array costs more than the arithmetic on it.
        word = self._words[at]
        stops = ~word
        stops &= _HIGH_BITS
        own = stops - _ONE
        own ^= stops  # every bit up to the first byte that ends a varint
        word &= own
        own &= _LOW_BITS
        own *= _LOW_BITS
        own >>= np.uint64(56)
        after = at + own.view(np.int64)
        for low, high, shift in _SQUEEZES:
            np.bitwise_and(word, high, out=own)
            own >>= shift
            word &= low
            word |= own
        values = word.view(np.int64)
        if len(long := np.flatnonzero(stops == 0)):
            ninth, tenth = (self.bytes[after[long] + extra].astype(np.int64) for extra in (0, 1))
            values[long] |= (ninth & 0x7F) << 56 | (tenth & (ninth >> 7)) << 63
            after[long] += 1 + (ninth >> 7)
        return values, after

    def doubles(self, at: Ints) -> Floats:
        return self._words[at].view(np.float64)

    def strings(self, at: Ints, sizes: Ints) -> list[bytes]:
        return [self.data[start:end] for start, end in zip(at.tolist(), (at + sizes).tolist(), strict=True)]


def _by_tag(keys: Ints, message: Ints, values: Ints, payloads: Ints) -> Iterator[Fields]:
    # Our schema's tags take one byte. Longer ones belong to fields of the future, and fall together as 0.
    keys = np.where(keys >> 7 == 0, keys, 0)
    for key in np.flatnonzero(np.bincount(keys)):
        chosen = np.flatnonzero(keys == key)
        yield Fields(int(key), message[chosen], values[chosen], payloads[chosen])
