"""The repairs of one run: its cache, its plan of lengths, and the stream of each loader."""

import itertools
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from xla_callbacks.base.options import Options
from xla_callbacks.repair import cache, history
from xla_callbacks.repair.batches import BatchNote, BatchRepairer, Notices
from xla_callbacks.repair.lengths import LengthChooser
from xla_callbacks.repair.rules import CACHE, AlreadySaid, Obstacle, PaddingRules
from xla_callbacks.repair.tally import RepairTally
from xla_callbacks.runtime.connect import Place, connect, locate
from xla_callbacks.schema.names import Mode, Phase
from xla_callbacks.schema.repair import LengthCounts, LengthPlan, Repairs
from xla_callbacks.storage.layout import DEFAULT_FOLDER

_LOOK_AHEAD = 6  # batches; fewer than the device loader reads ahead anyway
_MOST_NOTES = 4096  # if nobody takes them, as when measuring has stopped


class RunRepairs:
    """What the session knows as a `RepairSource`. `folder` is the trainer's, and `lasting_folder` that of its cache."""

    def __init__(self, options: Options, folder: str, place: Place | None, lasting_folder: str | None = None) -> None:
        self.notices, self.plan = Notices(), LengthPlan()
        self._cache: str | None = None
        self._tallies = {phase: RepairTally(phase) for phase in (Phase.TRAIN, Phase.EVAL)}
        self._waiting: dict[Phase, deque[tuple[BatchNote, bool]]] = {}
        self._choosers: dict[tuple[Phase, int | None], LengthChooser] = {}
        faults = self.notices.faults
        placement = locate(connect(faults), place, faults)
        run_folder, cache_folder = (
            os.fspath(options.profiling_dir or os.path.join(each, DEFAULT_FOLDER))
            for each in (folder, lasting_folder or folder)
        )
        with faults.guard("the persistent cache"):
            try:
                if placement.is_first_thread:  # the threads of a process share one cache
                    self._cache = cache.turn_on(cache_folder, placement.rank)
            except Obstacle as obstacle:
                self.notices.obstacle(CACHE, obstacle)
        # Hosts that run one program must agree on its shapes, and each may find another history.
        if placement.topology.mode is not Mode.SPMD or placement.topology.world_size == 1:
            with faults.guard("choosing lengths from the earlier run"):
                self.plan = history.plan_from(history.earlier_run(run_folder))

    def feed(self, phase: Phase, rules: PaddingRules, samples: Sequence[Any] = (), accumulation: int = 1) -> "Feed":
        """For one loader. `samples` are some of its batches, if any have been seen."""
        new = LengthChooser(self.plan, rules.max_length)
        chooser = self._choosers.setdefault((phase, rules.max_length), new)
        repairer = BatchRepairer(rules, chooser.choose, self.notices)
        chooser.expect(repairer.lengths_of(samples))
        return Feed(repairer, chooser, accumulation, lambda notes: self._waiting.__setitem__(phase, notes))

    def decided(self, decide: Callable[[], tuple[PaddingRules, list[Any]]]) -> tuple[PaddingRules, list[Any]]:
        """Rules and samples. Whatever goes wrong on the way to them forbids every repair."""
        try:
            return decide()
        except Obstacle as obstacle:
            return PaddingRules().forbidding(obstacle), []
        except Exception as error:
            self.notices.fault(error)
            return PaddingRules().forbidding(AlreadySaid(None, "of a fault of ours")), []

    def take_batch(self, phase: Phase) -> int:
        """The loop has taken its next batch. Returns how many of its rows we added."""
        if not (waiting := self._waiting.get(phase)):
            return 0
        note, ends_step = waiting.popleft()
        self._tallies[phase].add(note, ends_step=ends_step)
        return note.added_rows

    def batch_lengths(self) -> LengthCounts | None:
        return self._tallies[Phase.TRAIN].lengths()

    def added_padding(self) -> float:
        done = self._tallies[Phase.TRAIN].repairs()
        return done.added_tokens / ((done.tokens + done.added_tokens) or 1)

    def faults(self) -> dict[str, str]:
        return dict(self.notices.faults.messages)

    def repairs(self, cache_loads: int) -> Repairs:
        phases = [each for tally in self._tallies.values() if (each := tally.repairs()).batches]
        tokens, added = sum(each.tokens for each in phases), sum(each.added_tokens for each in phases)
        return Repairs(
            phases=phases,
            added_padding_fraction=added / (tokens + added) if tokens else None,
            estimated_compiles_avoided=sum(max(0, each.shapes_before - each.shapes_after) for each in phases),
            plan=self.plan,
            cache=self._cache,
            cache_loads=cache_loads if "torch_xla" in sys.modules else None,
            left_alone=list(self.notices.left_alone),
        )


class Feed:
    """Turns each pass over a loader into its repaired batches. `notes` has those of the latest pass, in order."""

    def __init__(
        self, repairer: BatchRepairer, chooser: LengthChooser, accumulation: int, on_start: Callable[[deque], None]
    ) -> None:
        self._repairer, self._chooser, self._accumulation, self._on_start = repairer, chooser, accumulation, on_start
        self.notes: deque[BatchNote] = deque()

    def __call__(self, batches: Iterator[Any], is_prefetched: bool) -> Iterator[Any]:
        waiting: deque[tuple[BatchNote, bool]] = deque(maxlen=_MOST_NOTES)
        notes = self.notes = deque(maxlen=_MOST_NOTES)
        self._on_start(waiting)
        source = _ReadAhead(batches)
        if is_prefetched:
            self._chooser.expect(self._repairer.lengths_of(source.peek(_LOOK_AHEAD)))
        while step := source.take(self._accumulation):
            repaired = deque(self._repairer.repair(step))
            del step  # a reference of ours would keep a batch alive
            while repaired:
                waiting.append((repaired[0][1], len(repaired) == 1))
                notes.append(repaired[0][1])
                yield repaired.popleft()[0]


class _ReadAhead:
    """An error of the loader's comes after the batches before it, as it would have without us."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches
        self._ready: deque[Any] = deque()
        self._end: Exception | None = None

    def peek(self, count: int) -> list[Any]:
        while len(self._ready) < count and self._end is None:
            try:
                self._ready.append(next(self._batches))
            except Exception as error:
                self._end = error
        return list(itertools.islice(self._ready, count))

    def take(self, count: int) -> list[Any]:
        taken = [self._ready.popleft() for _ in self.peek(count)]
        if not taken and self._end is not None and not isinstance(self._end, StopIteration):
            raise self._end
        return taken
