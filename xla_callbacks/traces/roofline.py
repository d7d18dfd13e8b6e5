"""Each op against the chip's peaks: what bounds it, and how near it comes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from xla_callbacks.schema.trace import OpClass
from xla_callbacks.traces.op_costs import OpCost
from xla_callbacks.traces.op_kinds import OpKind
from xla_callbacks.traces.table import Floats, Mask, as_number

FLOPS, HARDWARE_FLOPS, BYTES, HBM_BYTES = range(4)  # columns of `Roofline.costs`; the on-chip memories follow


class Peaks(NamedTuple):
    """What a device can do in a second, as its trace states it. NaN where it does not."""

    flops: float
    hbm_bytes: float
    on_chip_bytes: tuple[float, ...]  # in the order of `OpCost`

    @classmethod
    def stated_in(cls, stats: dict[str, str]) -> "Peaks":
        def peak(stat: str, unit: float) -> float:
            value = as_number(stats.get(stat))
            return value * unit if value > 1e-9 else np.nan

        memories = ("hbm", "cmem_rd", "cmem_wr", "vmem_rd", "vmem_wr")
        hbm, *on_chip = (peak(f"peak_{memory}_bw_gigabytes_per_second", 1e9) for memory in memories)
        return cls(peak("peak_teraflops_per_second", 1e12), hbm, tuple(on_chip))


@dataclass(frozen=True)
class Roofline:
    """One device's ops. Each array has an entry for each kind of op, and covers all of its runs."""

    kinds: list[OpKind]
    count: Floats
    seconds: Floats  # of self time
    peaks: Peaks

    @cached_property
    def cost_of_one(self) -> Floats:
        return np.array([kind.cost for kind in self.kinds], float).reshape(-1, len(OpCost._fields))

    @cached_property
    def costs(self) -> Floats:
        return self.cost_of_one * self.count[:, None]

    def total(self, column: int) -> float | None:
        recorded = ~np.isnan(self.costs[:, column])
        return float(self.costs[recorded, column].sum()) if recorded.any() else None

    @cached_property
    def compute_seconds(self) -> Floats:
        """The least time for the arithmetic. NaN unless both peaks and the bytes are known, to weigh it against."""
        return np.nan_to_num(self.costs[:, HARDWARE_FLOPS]) / self.peaks.flops + 0 * self._hbm_seconds

    @cached_property
    def _hbm_seconds(self) -> Floats:
        return self.costs[:, HBM_BYTES] / self.peaks.hbm_bytes

    @cached_property
    def memory_seconds(self) -> Floats:
        """The least time for the traffic of the busiest memory."""
        on_chip = np.nan_to_num(self.costs[:, HBM_BYTES + 1 :] / np.array(self.peaks.on_chip_bytes)).max(axis=1)
        return np.maximum(self._hbm_seconds, on_chip) + 0 * self.compute_seconds

    @cached_property
    def _judged(self) -> Mask:
        """The time of a copy or a collective is spent waiting for a link, which the roofline knows nothing of."""
        waits = np.array([kind.is_copy or kind.op_class is OpClass.COLLECTIVE for kind in self.kinds], bool)
        return ~waits & (self.compute_seconds + self.memory_seconds > 0)

    @cached_property
    def hbm_bound(self) -> Mask:
        return self._judged & (self._hbm_seconds >= np.maximum(self.compute_seconds, self.memory_seconds))

    @property
    def compute_bound(self) -> Mask:
        return self._judged & (self.compute_seconds > self.memory_seconds)

    @property
    def is_known(self) -> bool:
        return bool(self.seconds[self._judged].sum() > 0)

    def nearness(self) -> float:
        """The time that the ops would take at their bounds, over the time that they took."""
        least = np.minimum(np.maximum(self.compute_seconds, self.memory_seconds), self.seconds)
        return float(least[self._judged].sum() / self.seconds[self._judged].sum())

    def saved_by_bfloat16(self, float32_share: Callable[[int], float]) -> float | None:
        """The seconds that HBM-bound ops would save if their float32 arrays were half as large.

        Each op keeps the bandwidth that it has now, and takes no less than its arithmetic needs.
        """
        chosen = np.flatnonzero(self.hbm_bound)
        shares = np.array([float32_share(index) for index in chosen.tolist()])
        if np.isnan(shares).all():
            return None
        seconds = self.seconds[chosen]
        shorter = np.maximum(seconds * (1 - np.nan_to_num(shares) / 2), self.compute_seconds[chosen])
        return float(np.maximum(seconds - shorter, 0).sum())
