"""Sums the time outside training steps by kind, with its compiles and its first occurrence apart."""

from msgspec import Struct
from msgspec.structs import replace

from xla_callbacks.schema.names import Pause
from xla_callbacks.schema.records import Totals


class PauseSums(Struct, frozen=True):
    """The pauses of one kind. Those with no step between them count as one. No figure but `compile` has compiles."""

    compile: float = 0.0
    seconds: float = 0.0
    before_training: float = 0.0  # of both
    count: int = 0  # this and the rest are of the pauses that followed a step
    first_seconds: float = 0.0
    first_compile: float = 0.0
    later_seconds: float = 0.0
    first_step: int = 0
    last_step: int = 0
    first_gap: int = 0

    @property
    def usual_seconds(self) -> float | None:
        """The first also builds graphs and fills caches, so it takes a second to tell."""
        return self.later_seconds / (self.count - 1) if self.count > 1 else None

    @property
    def interval(self) -> float:
        """Steps from one to the next. A trainer adds one after its last step, which would pull the mean down."""
        return max(self.first_gap, (self.last_step - self.first_step) / max(self.count - 1, 1))

    def plus(self, totals: Totals, step: int | None, *, has_begun: bool) -> "PauseSums":
        """`step` is the last before it, while training goes on."""
        own = totals.seconds - totals.compile
        sums = replace(self, compile=self.compile + totals.compile, seconds=self.seconds + own)
        if step is None:
            return sums if has_begun else replace(sums, before_training=self.before_training + totals.seconds)
        count = self.count + (not self.count or step != self.last_step)
        if count == 1:
            first_seconds, first_compile = self.first_seconds + own, self.first_compile + totals.compile
            sums = replace(sums, first_seconds=first_seconds, first_compile=first_compile, first_step=step)
        else:
            first_gap = self.first_gap or step - self.first_step
            sums = replace(sums, later_seconds=self.later_seconds + own, first_gap=first_gap)
        return replace(sums, count=count, last_step=step)


PausesByKind = dict[Pause | None, PauseSums]  # None is time outside any loop, which nobody declared a pause
NO_PAUSES = PauseSums()


def with_pause(
    pauses: PausesByKind, kind: Pause | None, totals: Totals, step: int | None, *, has_begun: bool
) -> PausesByKind:
    return pauses | {kind: pauses.get(kind, NO_PAUSES).plus(totals, step, has_begun=has_begun)}
