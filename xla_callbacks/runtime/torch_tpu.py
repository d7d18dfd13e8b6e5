"""What is particular to TorchTPU. Every name of theirs that we use is in `NAMES`, and a test finds each in their wheel.

None of this has run on a TPU. It avoids `torch.tpu`'s public functions where it can, since most of them warn or raise
when a library calls them; PyTorch's own `torch.accelerator` and `torch.Event` do the same work.
"""

import operator
import sys
import warnings
from time import perf_counter
from typing import Any

from xla_callbacks.base.faults import Faults
from xla_callbacks.schema.records import Interval

DEVICE_TYPE = "tpu"
PACKAGE = "torch_tpu"

_MISSES, _STATS = "counting TorchTPU's compiles", "timing TorchTPU's compiles"
_MODE, _CONFIG = "recognising TorchTPU's fused mode", "tracing the TPU itself"
# By the figure that needs it: a module that is loaded with the device, and a name in it.
NAMES = {
    _MISSES: ("torch.tpu", "_get_cache_misses"),
    _STATS: ("torch.tpu", "_get_cache_stats"),
    _MODE: ("torch_tpu._internal.execution_mode", "eager_mode"),
    _CONFIG: ("torch.tpu", "profiler.TpuProfilerConfig"),
}
FUSED_MODE = "DEFER_AND_FUSE"
CONFIG_FOLDER = "run_dir"
STATS_ENTRIES, ENTRY_DURATION = "per_entry_stats", "compilation_duration"  # these two are defined in C++


class TorchTpu:
    """Its compilation cache, its eager mode and its profiler's settings. A name that is gone loses one figure."""

    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._misses = self._all_misses() or 0
        self._seconds = self._all_seconds() or 0.0
        self._intervals: list[Interval] = []
        self._compiles = 0

    def compiles(self) -> int | None:
        """The cache's misses since we began: each op or graph that was compiled for a new shape."""
        if (misses := self._all_misses()) is None:
            return None
        if misses != self._misses:
            self._compiles += misses - self._misses if misses > self._misses else misses  # it may have been cleared
            self._misses = misses
            if (seconds := self._all_seconds()) is not None:
                # Only their length is known, so they are taken to have ended now.
                now, spent, self._seconds = perf_counter(), seconds - self._seconds, seconds
                self._intervals.append((now - max(spent, 0.0), now))
        return self._compiles

    @property
    def counts_compiles(self) -> bool:
        return _MISSES not in self._faults

    def compile_intervals(self) -> list[Interval]:
        """Since the last call."""
        intervals, self._intervals = self._intervals, []
        return intervals

    def fuses_ops(self) -> bool:
        """Then ops wait to be joined into one graph, and an event or a wait of ours would cut it."""
        if _MODE not in self._faults:
            with self._faults.guard(_MODE):
                return _find(_MODE).name == FUSED_MODE
        return True

    def profiler_config(self, folder: str) -> Any:
        """For `torch.profiler`, so that the TPU's own trace goes to `folder`. None if that cannot be said."""
        with self._faults.guard(_CONFIG), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # it says that it is experimental
            return _find(_CONFIG)(**{CONFIG_FOLDER: folder})
        return None

    def _all_misses(self) -> int | None:
        if _MISSES in self._faults:
            return None
        try:
            return _find(_MISSES)()
        except Exception as error:
            self._faults.failed(_MISSES, error)
            return None

    def _all_seconds(self) -> float | None:
        if _STATS not in self._faults:
            with self._faults.guard(_STATS):
                entries = getattr(_find(_STATS)(), STATS_ENTRIES)
                return sum(getattr(entry, ENTRY_DURATION).total_seconds() for entry in entries)
        return None


def _find(figure: str) -> Any:
    module, name = NAMES[figure]
    return operator.attrgetter(name)(sys.modules[module])
