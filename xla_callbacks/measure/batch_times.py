"""What is kept of single evaluation batches: the first, windows of the later ones, and their latency."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from xla_callbacks.measure.latency import with_batches
from xla_callbacks.schema.records import NOTHING, Step, Totals, added
from xla_callbacks.schema.run import Latency

MOST_WINDOWS = 32
_FIRST_WINDOW_BATCHES = 4


class Tally(Struct, frozen=True):
    """Some batches. Its size is bounded: whenever there are too many windows, they are joined in pairs."""

    windows: tuple[Totals, ...] = ()
    open_window: Totals = NOTHING
    latency: Latency | None = None

    @property
    def totals(self) -> Totals:
        return added((*self.windows, self.open_window))

    def plus(self, batches: Sequence[tuple[Totals, bool]]) -> "Tally":
        """Each batch comes with whether its time is its own."""
        windows, window = self.windows, self.open_window
        for batch, _ in batches:
            window += batch
            if window.steps == (windows[0].steps if windows else _FIRST_WINDOW_BATCHES):
                windows, window = _bounded((*windows, window)), NOTHING
        seconds = [max(batch.seconds - batch.input, batch.busy) for batch, is_own in batches if is_own]
        return Tally(windows, window, with_batches(self.latency, seconds))


class BatchTimes(Struct, frozen=True):
    """Of all evaluations of a run. Batches that a trace or a probe has slowed are in neither tally."""

    first: Totals = NOTHING  # up to the first batch whose work ran; a device loader launches it in the next fetch
    later: Tally = Tally()
    steady: Tally = Tally()
    last_ran: bool = False

    def plus(self, batches: Iterable[tuple[Step, bool]]) -> "BatchTimes":
        """Each batch comes with whether it is steady."""
        first, last_ran, later, steady = self.first, self.last_ran, [], []
        for batch, is_steady in batches:
            ran = ran_its_work(batch.totals)
            # Otherwise it ran none of its own work, or that of the batch before too.
            entry, last_ran = (batch.totals, ran and last_ran), ran
            if not (first.steps and ran_its_work(first)):
                first += batch.totals
            elif not batch.is_disturbed:
                later.append(entry)
            if is_steady:
                steady.append(entry)
        return BatchTimes(first, self.later.plus(later), self.steady.plus(steady), last_ran)


def ran_its_work(batches: Totals, share: float = 0.0) -> bool:
    """Whether graphs ran, in at least that share of them. Without a barrier, a batch only adds to a later graph."""
    return not batches.tensors or bool(batches.without_device) or batches.executions >= max(1, share * batches.steps)


def _bounded(windows: tuple[Totals, ...]) -> tuple[Totals, ...]:
    if len(windows) < MOST_WINDOWS:
        return windows
    return tuple(one + other for one, other in zip(windows[::2], windows[1::2], strict=True))
