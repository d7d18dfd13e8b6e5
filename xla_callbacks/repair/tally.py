"""Adds up what was done to the batches that a loop has taken."""

from collections import Counter
from collections.abc import Hashable

from xla_callbacks.repair.batches import BatchNote
from xla_callbacks.schema.names import Phase
from xla_callbacks.schema.repair import LengthCounts, PhaseRepairs


class RepairTally:
    """Of one phase. The training thread adds, and any thread may read."""

    def __init__(self, phase: Phase) -> None:
        self._phase = phase
        self._counts: Counter[str] = Counter()
        self._before: set[int] = set()  # hashes, as a run under accumulation may never see a step twice
        self._after: set[int] = set()
        self._step: list[tuple[Hashable, Hashable]] = []
        self._seen: tuple[Counter[int], Counter[int]] = Counter(), Counter()
        self._used: tuple[set[int], set[int]] = set(), set()

    def add(self, note: BatchNote, *, ends_step: bool) -> None:
        self._counts.update(
            batches=1,
            padded=bool(note.layout and note.lengths != note.layout.lengths),
            filled=bool(note.added_rows),
            rows=note.added_rows,
            tokens=note.tokens,
            added_tokens=note.added_tokens,
        )
        for side in (0, 1):
            if note.layout and note.lengths[side]:
                self._seen[side][note.layout.lengths[side]] += 1
                self._used[side].add(note.lengths[side])
        self._step.append((note.shape_before, note.shape_after))
        if ends_step:
            before, after = zip(*self._step, strict=True)
            self._before.add(hash(before))
            self._after.add(hash(after))
            self._step = []

    def repairs(self) -> PhaseRepairs:
        counts = self._counts
        return PhaseRepairs(
            phase=self._phase,
            batches=counts["batches"],
            padded_batches=counts["padded"],
            filled_batches=counts["filled"],
            added_rows=counts["rows"],
            lengths=sorted(self._used[0]),
            decoder_lengths=sorted(self._used[1]),
            tokens=counts["tokens"],
            added_tokens=counts["added_tokens"],
            shapes_before=len(self._before),
            shapes_after=len(self._after),
        )

    def lengths(self) -> LengthCounts | None:
        inputs, decoder = (dict(sorted(dict(counts).items())) for counts in self._seen)
        return LengthCounts(inputs=inputs, decoder=decoder, shapes=len(self._after)) if inputs else None
