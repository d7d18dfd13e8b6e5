"""What the rules know of a run's seconds, tokens and bytes beside its steps."""

from dataclasses import dataclass, field

from xla_callbacks.measure.pauses import PausesByKind
from xla_callbacks.measure.tokens import LengthSample
from xla_callbacks.schema.memory import HeldTensor, Resident, TensorRole
from xla_callbacks.schema.records import Totals


def seconds_of_a_step(steps: Totals) -> float:
    """Without its compiles, behind which the device's work may have hidden."""
    return max(steps.seconds - steps.compile, steps.busy) / steps.steps


@dataclass
class Accounts:
    """Each value is replaced and never changed, so any thread may read it."""

    planned_steps: int | None = None  # the trainer's last step
    pauses: PausesByKind = field(default_factory=dict)
    lengths: LengthSample = field(default_factory=LengthSample)
    repair_padding: float = 0.0  # the share of the training tokens that `xla_repair` added
    tensors: tuple[HeldTensor, ...] = ()  # that stay on the device, largest first
    batch_tensors: tuple[HeldTensor, ...] = ()  # only under SPMD, and if they are large

    @property
    def resident(self) -> Resident | None:
        roles = (TensorRole.PARAMETER, TensorRole.GRADIENT, TensorRole.OPTIMIZER, TensorRole.BUFFER)
        tensors = self.tensors
        return Resident(*(sum(t.bytes for t in tensors if t.role is role) for role in roles)) if tensors else None
