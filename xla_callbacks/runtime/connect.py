"""Finds the runtime that the script is using, and this process's place in the job."""

import os
import sys
from typing import NamedTuple

from msgspec.structs import replace

from xla_callbacks.base.faults import Faults
from xla_callbacks.runtime import xla
from xla_callbacks.runtime.protocol import Placement, Runtime
from xla_callbacks.schema.names import Mode

mark = xla.mark


class Place(NamedTuple):
    """A process's place in the job, by the word of a trainer or a launcher."""

    rank: int
    world_size: int
    local_rank: int


def connect(faults: Faults) -> Runtime:
    """The runtime that the script has imported, or one that knows nothing. Imports no framework."""
    if "torch_xla" not in faults and xla.is_imported():
        with faults.guard("torch_xla"):
            return xla.TorchXla(faults)
    return Runtime()


def locate(runtime: Runtime, trainer_place: Place | None, faults: Faults) -> Placement:
    """The rank is that of torch.distributed, else the trainer's, else the runtime's, else torchrun's."""
    own = Placement()
    with faults.guard("reading the topology"):
        own = runtime.placement()
    topology = own.topology
    if topology.mode is Mode.THREADS:  # they share whatever else there is to ask
        return own
    runtime_place = Place(own.rank, topology.world_size, topology.local_rank)
    known = (_distributed_place(topology.local_rank), trainer_place, runtime_place, _torchrun_place())
    place = next((place for place in known if place and place.world_size > 1), None)
    if place is None:
        return own
    topology = replace(topology, world_size=place.world_size, local_rank=place.local_rank)
    if topology.mode is not Mode.SPMD:  # there every host sees the global batch
        topology = replace(topology, mode=Mode.PROCESSES, data_parallel_size=place.world_size, devices=place.world_size)
    return Placement(topology, place.rank)


def _distributed_place(local_rank: int) -> Place | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return None
    return Place(distributed.get_rank(), distributed.get_world_size(), _variable("LOCAL_RANK", local_rank))


def _torchrun_place() -> Place | None:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    return Place(_variable("RANK", 0), _variable("WORLD_SIZE", 1), _variable("LOCAL_RANK", 0))


def _variable(name: str, default: int) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else default
