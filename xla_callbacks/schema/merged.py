"""All ranks of a job as one run: what `report --json` prints. docs/run-folder.md describes each key."""

from typing import TypeVar

from msgspec import Struct, ValidationError, convert, field
from msgspec.structs import asdict

from xla_callbacks.schema.account import Restarts
from xla_callbacks.schema.findings import Finding
from xla_callbacks.schema.live import Liveness
from xla_callbacks.schema.names import Status
from xla_callbacks.schema.run import PartSeconds, Summary

Details = TypeVar("Details", bound=Struct)


class RankRow(Struct, kw_only=True):
    """One rank's own totals, and its seconds per step."""

    rank: int
    host: str | None = None
    status: Status | None = None
    attempt: int | None = None
    steps: int = 0
    last_step: int | None = None
    samples: int | None = None
    compiles: int | None = None
    executions: int | None = None
    step_seconds: float | None = None
    parts: PartSeconds | None = None
    input_seconds: float | None = None
    collective_seconds: float | None = None
    evaluation_batches: int | None = None
    evaluation_samples: int | None = None
    silent: bool = False  # its status is `running`, but it has stopped writing


class AttemptRow(Struct, kw_only=True):
    """One start of a job, as its lowest rank saw it."""

    attempt: int
    status: Status | None = None
    started_at: float | None = None
    updated_at: float | None = None
    first_step: int | None = None
    last_step: int | None = None
    steps: int = 0
    seconds: float | None = None
    samples: int | None = None
    steady_samples_per_second: float | None = None
    world_size: int = 1


class MergedRun(Summary, kw_only=True):
    """The latest attempt of a job, with all of its ranks that were found."""

    missing_ranks: list[int] = field(default_factory=list)
    rank_table: list[RankRow] = field(default_factory=list)
    attempts: list[AttemptRow] = field(default_factory=list)  # oldest first, ending with this one
    restarts: Restarts | None = None
    liveness: Liveness | None = None  # None unless the status is `running`
    notes: list[str] = field(default_factory=list)  # what was skipped, repaired or estimated while reading

    @classmethod
    def of(cls, summary: Summary) -> "MergedRun":
        """A shallow copy. What a single rank's summary lacks is empty."""
        return cls(**asdict(summary))


class RankDetails(Struct):
    """What merging adds to a finding's `details`."""

    ranks: list[int] = field(default_factory=list)  # those that have the finding, or that it blames
    never_arrived: list[int] = field(default_factory=list)  # in a stall, those that the others wait for


def details_of(finding: Finding, kind: type[Details]) -> Details:
    """A finding's open `details` as a type. Details of another form say nothing, and give the type's defaults."""
    try:
        return convert(finding.details, kind)
    except ValidationError:
        return kind()
