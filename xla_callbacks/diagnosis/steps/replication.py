"""Under SPMD, a large tensor that every device holds whole while the rest is sharded."""

from collections import Counter
from collections.abc import Sequence

from xla_callbacks.base.text import counted, size
from xla_callbacks.diagnosis.advice import memory as advice
from xla_callbacks.diagnosis.steps.evidence import Evidence
from xla_callbacks.schema.findings import Finding, Remedy
from xla_callbacks.schema.memory import HeldTensor, TensorRole
from xla_callbacks.schema.names import Kind, Phase, Severity

LEAST_BYTES = 2**20
_LEAST_SHARE, _ALWAYS_BYTES = 0.1, 2**28  # of what is resident; and so much counts in any model
_NOUNS = {TensorRole.PARAMETER: "parameter", TensorRole.OPTIMIZER: "optimizer state", TensorRole.BATCH: "batch field"}


def find(evidence: Evidence) -> list[Finding]:
    accounts, devices = evidence.setup.accounts, evidence.setup.topology.devices
    if evidence.phase is not Phase.TRAIN or not evidence.setup.is_sharded or devices < 2:
        return []
    tensors, batch = accounts.tensors, accounts.batch_tensors
    sharded = {each.name for each in tensors if each.role is TensorRole.PARAMETER and each.shards > 1}
    whole = [each for each in (*tensors, *batch) if each.shards == 1 and each.bytes >= LEAST_BYTES]
    # Under data parallelism alone, every parameter is whole on purpose.
    groups = {
        TensorRole.PARAMETER: [each for each in whole if sharded and each.name not in sharded and each not in batch],
        TensorRole.OPTIMIZER: [each for each in whole if each.role is TensorRole.OPTIMIZER and each.name in sharded],
        TensorRole.BATCH: [each for each in whole if each in batch and (sharded or any(t.shards > 1 for t in batch))],
    }
    resident = sum(each.bytes for each in tensors)
    found = (_finding(role, group, devices, resident) for role, group in groups.items())
    return [finding for finding in found if finding]


def _finding(role: TensorRole, group: Sequence[HeldTensor], devices: int, resident: int) -> Finding | None:
    """A parameter's gradient and state are whole with it, and count towards it."""
    by_name: Counter[str] = Counter()
    for each in group:
        by_name[each.name] += each.bytes
    own = sorted((each for each in group if each.role is role), key=lambda each: -by_name[each.name])
    held = sum(by_name[name] for name in {each.name for each in own})
    if not own or (role is not TensorRole.BATCH and held < min(_LEAST_SHARE * resident, _ALWAYS_BYTES)):
        return None
    first, saved = own[0], held - held // devices
    name = f"{first.state} of {first.name}" if first.state else first.name
    message = f"each of the {devices} devices holds all of the {_NOUNS[role]} {name}, {first.dtype}{list(first.shape)}"
    message += f", {size(first.bytes)}, while the rest is sharded"
    others = f" and {counted(len(own) - 1, 'more')}".removesuffix("s") if len(own) > 1 else ""
    with_state = ", with gradients and state," if held > sum(each.bytes for each in own) else ""
    return Finding(
        Kind.REPLICATED_TENSOR,
        Severity.WARNING,
        f"{message}; sharding it{others}{with_state} would free {size(saved)} on each",
        remedies=(_remedy(first, devices),),
        count=len(own),
        topic=str(role),
        details={
            "bytes": first.bytes,
            "saved_bytes": saved,
            "tensors": list(dict.fromkeys(each.name for each in own))[:10],
        },
    )


def _remedy(tensor: HeldTensor, devices: int) -> Remedy:
    """A batch is cut into samples. Anything else along its longest dimension, if possible one that divides evenly."""
    shape = tensor.shape
    best = max(range(len(shape)), key=lambda each: (shape[each] % devices == 0, shape[each]))
    cut = tuple(int(each == (0 if tensor.role is TensorRole.BATCH else best)) for each in range(len(shape)))
    if tensor.role is TensorRole.BATCH:
        return advice.SHARD_BATCH(tensor.name if tensor.name.startswith("batch") else f'batch["{tensor.name}"]', cut)
    if tensor.role is TensorRole.OPTIMIZER:
        return advice.SHARD_STATE(tensor.name, cut, current=tensor.state)
    return advice.SHARD_PARAMETER(tensor.name, cut)
