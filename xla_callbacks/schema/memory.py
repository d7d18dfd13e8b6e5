"""What stays on a device, and what the runtime says when that is full. Sizes are bytes on one device."""

from msgspec import Struct

from xla_callbacks.schema.names import OpenWord


class TensorRole(OpenWord):
    """Why a tensor is on the device."""

    PARAMETER = "parameters"
    GRADIENT = "gradients"
    OPTIMIZER = "optimizer"
    BUFFER = "buffers"
    BATCH = "batch"


class Resident(Struct, frozen=True):
    """A floor: it has no activations, no padding and nothing that a program reserves."""

    parameters: int = 0
    gradients: int = 0
    optimizer: int = 0
    buffers: int = 0

    @property
    def total(self) -> int:
        return self.parameters + self.gradients + self.optimizer + self.buffers


class HeldTensor(Struct, frozen=True):
    """One tensor on the device. A gradient and an optimizer's state have the name of their parameter."""

    name: str
    role: TensorRole
    shape: tuple[int, ...]
    dtype: str
    bytes: int
    shards: int = 1
    state: str | None = None  # its key in the optimizer's state


class ShortageStage(OpenWord):
    """What the runtime was doing when memory ran out."""

    COMPILING = "compiling"
    LOADING = "loading"  # a program
    ALLOCATING = "allocating"  # a buffer


class ListedBuffer(Struct, frozen=True):
    """One of the largest allocations in an out-of-memory message."""

    shape: str | None  # as in f32[8,128]
    bytes: int | None
    padding_bytes: int | None = None
    op: str | None = None
    minor_to_major: tuple[int, ...] = ()  # its dimensions, from the one that changes fastest in memory


class Shortage(Struct, kw_only=True, frozen=True):
    """An out-of-memory message as figures: the `details` of its finding. What it does not say is None."""

    stage: ShortageStage | None = None
    memory_space: str | None = None
    needed_bytes: int | None = None
    limit_bytes: int | None = None  # the capacity when compiling, and else what could be had in one piece
    free_bytes: int | None = None
    reserved_bytes: int | None = None
    program_bytes: int | None = None
    argument_bytes: int | None = None
    is_scoped: bool = False  # the limit is that of one op's scratch space, which a flag sets
    largest_buffers: tuple[ListedBuffer, ...] = ()
    padding_bytes: int | None = None  # of those buffers
