"""What the analysis of a trace holds. docs/trace-analysis.md describes each key. Unknown figures are None."""

from typing import Literal

from msgspec import Struct, field

from xla_callbacks.schema.findings import Finding
from xla_callbacks.schema.names import FORMAT_VERSION, OpenWord, Part


class OpClass(OpenWord):
    """The sort of work that an op does."""

    MATRIX = "matrix"
    VECTOR = "vector"
    DATA_MOVEMENT = "data_movement"
    COLLECTIVE = "collective"
    OTHER = "other"


class Attribution(OpenWord):
    """How a device's ops were assigned to steps."""

    CORRELATION = "correlation"
    LAUNCH_ORDER = "launch order"
    TIME = "time"


class LaneKind(OpenWord):
    """What a lane of the timeline shows."""

    STEPS = "steps"
    HOST = "host"
    DEVICE = "device"


class CopyTotals(Struct, frozen=True):
    """The copies in one direction between host and device."""

    count: int | None = None
    seconds: float | None = None
    bytes: int | None = None


class CompiledGraph(Struct, frozen=True):
    hash: str | None
    step: int | None
    seconds: float


class CompileTotals(Struct, kw_only=True):
    count: int | None = None
    seconds: float | None = None
    longest_seconds: float | None = None
    graphs: list[CompiledGraph] = field(default_factory=list)  # the longest


class TracedHost(Struct, kw_only=True):
    """One file's host, and the time of its training thread."""

    name: str
    rank: int | None = None
    file: str = ""
    events: int = 0
    seconds: float = 0.0
    steps: int = 0
    parts: dict[Part, float] = field(default_factory=dict)
    idle_parts: dict[Part, float] | None = None  # only the time when no device worked
    busy_seconds: float | None = None
    device_busy_seconds: float | None = None
    device_host_ratio: float | None = None
    overlap_seconds: float | None = None
    to_device: CopyTotals = CopyTotals()
    from_device: CopyTotals = CopyTotals()
    compiles: CompileTotals = field(default_factory=CompileTotals)
    step_attribution: Attribution | None = None


class Overlap(Struct, frozen=True):
    """Seconds in which two sorts of work ran at once."""

    matrix_vector: float = 0.0
    compute_collective: float = 0.0
    compute_data_movement: float = 0.0


class TracedDevice(Struct, kw_only=True):
    """One device that ran an op."""

    name: str
    host: str = ""
    kind: str = ""
    busy_seconds: float = 0.0
    async_seconds: float | None = None  # on a CPU: work that went on after its op's event had closed
    idle_seconds: float = 0.0
    busy_fraction: float | None = None
    classes: dict[OpClass, float] = field(default_factory=dict)
    categories: dict[str, float] = field(default_factory=dict)
    collective_seconds: float = 0.0
    exposed_collective_seconds: float = 0.0
    copy_wait_seconds: float = 0.0
    overlap: Overlap = Overlap()
    low_precision_fraction: float | None = None
    flops_per_second: float | None = None
    peak_flops_per_second: float | None = None
    flops_fraction: float | None = None
    step_busy_seconds: list[float] = field(default_factory=list)
    step_collective_seconds: list[float] = field(default_factory=list)


class TracedStep(Struct, kw_only=True):
    """One step on the host, and the device work that it launched."""

    step: int
    name: str = ""
    start_seconds: float = 0.0
    seconds: float = 0.0
    parts: dict[Part, float] = field(default_factory=dict)
    device_busy_seconds: float | None = None
    classes: dict[OpClass, float] | None = None
    device_host_ratio: float | None = None
    overlap_seconds: float | None = None
    to_device: CopyTotals = CopyTotals()
    from_device: CopyTotals = CopyTotals()
    compiles: int = 0
    graph_hashes: list[str] = field(default_factory=list)


class SelfTime(Struct, kw_only=True):
    """The self time of some ops, summed over all devices."""

    name: str
    count: int = 0
    seconds: float = 0.0
    fraction: float | None = None  # of all ops' self time


class CategoryTime(SelfTime, kw_only=True):
    op_class: OpClass = field(default=OpClass.OTHER, name="class")


class OpTime(CategoryTime, kw_only=True):
    module: str | None = None  # the program that holds it
    category: str = ""
    framework_op: str | None = None
    async_seconds: float | None = None
    flops_per_second: float | None = None


class ScopeTime(Struct, kw_only=True):
    """A named scope: its spans on the host, and its ops on the devices."""

    name: str
    count: int | None = None
    host_seconds: float | None = None
    device_seconds: float | None = None


class IdleGap(Struct, kw_only=True):
    """A time when no device of a host worked."""

    host: str = ""
    start_seconds: float = 0.0
    seconds: float = 0.0
    step: int | None = None
    part: Part = Part.OTHER
    span: str | None = None  # the innermost host event that covers half of it


class Allocator(Struct, kw_only=True):
    """The memory of one device."""

    host: str = ""
    name: str
    peak_bytes: int | None = None  # since the process began
    traced_peak_bytes: int = 0
    limit_bytes: int | None = None
    headroom_bytes: int | None = None
    fragmentation: float | None = None


class Segment(Struct, frozen=True, array_like=True):
    """A stretch of a lane."""

    start_seconds: float
    seconds: float
    label: str  # a step's name, a `Part` or an `OpClass`
    fill: float  # the share of it that was not empty


class Lane(Struct):
    name: str
    kind: LaneKind
    segments: list[Segment]


class TraceTimeline(Struct):
    """A coarse picture of one host and its first devices."""

    host: str
    seconds: float
    lanes: list[Lane]


class TraceAnalysis(Struct, kw_only=True):
    """The figures and findings of one capture."""

    type: Literal["trace"] = "trace"
    format_version: int = FORMAT_VERSION
    verdict: str = ""
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    traced_steps: list[int] = field(default_factory=list)
    seconds: float = 0.0
    device_busy_fraction: float | None = None
    hosts: list[TracedHost] = field(default_factory=list)
    devices: list[TracedDevice] = field(default_factory=list)
    steps: list[TracedStep] = field(default_factory=list)
    classes: dict[OpClass, float] | None = None
    categories: list[CategoryTime] = field(default_factory=list)
    top_ops: list[OpTime] = field(default_factory=list)
    framework_ops: list[SelfTime] = field(default_factory=list)
    scopes: list[ScopeTime] = field(default_factory=list)
    idle_gaps: list[IdleGap] = field(default_factory=list)
    memory: list[Allocator] = field(default_factory=list)
    timeline: TraceTimeline | None = None
