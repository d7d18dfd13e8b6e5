"""Chooses the cure for an op whose argument changes, or is read from the device. What works differs from op to op."""

from xla_callbacks.diagnosis.advice import graphs, reads
from xla_callbacks.probes.source import Reading, ReadStyle
from xla_callbacks.schema.findings import Remedy

# By the name that the op has in a graph, or in the source.
_OF_THEIR_OWN = {
    "indexing": graphs.INDEX_ON_DEVICE,
    "assignment by index": graphs.INDEX_ON_DEVICE,
    "pow": graphs.EXPONENT_ON_DEVICE,
    "roll": graphs.ROLL_BY_INDEX,
    "topk": graphs.TOP_BY_MASK,
    "interpolate": graphs.FEW_SIZES,
    "upsample_bilinear2d": graphs.FEW_SIZES,
    "upsample_nearest2d": graphs.FEW_SIZES,
}
_SCALE_AN_OPERAND = ("add", "sub", "addcmul", "addcdiv", "addmm", "addmv", "addbmm", "baddbmm")
_FILL = ("full", "full_like", "new_full", "fill")


def for_a_changing_value(op: str) -> Remedy:
    return _OF_THEIR_OWN.get(op, graphs.KEEP_VALUE_FIXED)(op)


def for_a_changing_shape(op: str) -> Remedy:
    cure = _OF_THEIR_OWN.get(op)
    return cure(op) if cure is graphs.TOP_BY_MASK or cure is graphs.FEW_SIZES else graphs.KEEP_SHAPE_FIXED()


def for_a_tensor_argument(reading: Reading, op: str = "") -> Remedy:
    """For a value that is read, to be a number, a size or an index. `op` takes it, if the line does not show that."""
    name = (reading.op or op).rstrip("_")
    if reading.style is ReadStyle.NUMBER:
        cures = dict.fromkeys(_SCALE_AN_OPERAND, reads.NUMBER_AS_OPERAND) | dict.fromkeys(_FILL, reads.FILL_FROM_TENSOR)
        cure = reads.STACK_TENSORS if name == "tensor" else cures.get(name, reads.NUMBER_FROM_HOST)
        return cure(reading.op, reading.argument)
    if (own := _OF_THEIR_OWN.get(name)) and own is not graphs.INDEX_ON_DEVICE:
        return own(name)
    return reads.SIZE_FROM_HOST(name) if reading.style is ReadStyle.SIZE else graphs.MASK_IN_PLACE_OF_SLICE()
