"""What the comparison of two traces holds."""

from msgspec import Struct

from xla_callbacks.schema.trace import TraceAnalysis


class TimeChange(Struct, frozen=True):
    """The seconds of something in two traces."""

    name: str
    before: float
    after: float
    what: str | None = None

    @property
    def change(self) -> float:
        return round(self.after - self.before, 9)


class TraceComparison(Struct, kw_only=True):
    """Times are those of a mean device or host. Lists of work come with the largest change first."""

    before: TraceAnalysis
    after: TraceAnalysis
    per_step: bool  # else times are for the whole trace, since one has no steps
    total: TimeChange
    device_parts: list[TimeChange]  # by class, and idle; they add up to the total
    host_parts: list[TimeChange]  # so do these
    categories: list[TimeChange]
    collectives: list[TimeChange]
    ops: list[TimeChange]
    host_ops: list[TimeChange]
