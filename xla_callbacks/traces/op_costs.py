"""The FLOPs and bytes of one run of an op, as the compiler counted them."""

import math
import re
from functools import lru_cache
from typing import NamedTuple

from google.protobuf.message import DecodeError

from xla_callbacks.traces.readers.xplane_schema import message_classes
from xla_callbacks.traces.table import ACCESS_STAT, Label, as_number

# From xprof's op_metrics.proto.
_ACCESSES = message_classes(
    {"Accesses": ["repeated Access all 1"], "Access": ["int32 direction 1", "uint64 space 2", "uint64 size 3"]}
)["Accesses"]
_HBM, _CMEM, _VMEM = 1, 2, 3
_READ, _WRITE = 1, 2
_ON_CHIP = ((_CMEM, _READ), (_CMEM, _WRITE), (_VMEM, _READ), (_VMEM, _WRITE))

# An array in HLO text: its type, the type's bits, its dimensions and its layout, where S(n) means "not in HBM".
_ARRAY = re.compile(r"\b(pred|[a-z]+?(\d{1,3})\w{0,12})\[([\d,]{0,200})\](\{[^}]{0,200}\})?")
_ATTRIBUTES = re.compile(r"\), [a-z_]+=")


class OpCost(NamedTuple):
    """NaN where the trace does not say."""

    flops: float = math.nan  # that the model asks for
    hardware_flops: float = math.nan  # that the chip spends on them
    bytes: float = math.nan  # in all memories
    hbm_bytes: float = math.nan
    cmem_read_bytes: float = 0.0
    cmem_written_bytes: float = 0.0
    vmem_read_bytes: float = 0.0
    vmem_written_bytes: float = 0.0


UNKNOWN_COST = OpCost()


def cost_of(label: Label) -> OpCost:
    stats = label.stats
    if "flops" not in stats and "model_flops" not in stats and "bytes_accessed" not in stats:
        return UNKNOWN_COST
    return _cost(stats.get("model_flops"), stats.get("flops"), stats.get("bytes_accessed"), stats.get(ACCESS_STAT, ""))


@lru_cache(maxsize=4096)
def _cost(model_flops: str | None, hardware_flops: str | None, all_bytes: str | None, accesses: str) -> OpCost:
    model, hardware, size = (
        n if n >= 0 else math.nan for n in map(as_number, (model_flops, hardware_flops, all_bytes))
    )
    flops = model if model > 0 or math.isnan(hardware) else hardware
    hardware = hardware if hardware > 0 else flops
    try:
        moved = _ACCESSES.FromString(bytes.fromhex(accesses)).all
    except (DecodeError, ValueError):  # a JSON export writes "<opaque bytes>"
        return OpCost(flops, hardware, size)
    if not moved:  # like xprof, take all bytes to be HBM's
        return OpCost(flops, hardware, size, size)
    on_chip = (sum(one.size for one in moved if (one.space, one.direction) == wanted) for wanted in _ON_CHIP)
    return OpCost(flops, hardware, size, sum(one.size for one in moved if one.space == _HBM), *on_chip)


def shapes_in(long_name: str) -> list[str]:
    """The result's and the operands' shapes in an op's line of HLO text, without their layouts."""
    return [f"{kind}[{dimensions}]" for kind, _, dimensions, _ in _arrays(long_name)]


@lru_cache(maxsize=2**16)  # each device of a host asks for the same ops
def float32_share(long_name: str) -> float:
    """The share of an op's results and operands in HBM, by bytes, that is float32. NaN without its shapes."""
    whole = wide = 0.0
    for kind, bits, dimensions, layout in _arrays(long_name):
        if "S(" not in layout:
            size = int(bits or 8) * math.prod(float(side) for side in dimensions.split(",") if side)
            whole, wide = whole + size, wide + size * (kind == "f32")
    return wide / whole if whole else math.nan


def _arrays(long_name: str) -> list[tuple[str, str, str, str]]:
    return _ARRAY.findall(_ATTRIBUTES.split(long_name[:20_000], maxsplit=1)[0])
