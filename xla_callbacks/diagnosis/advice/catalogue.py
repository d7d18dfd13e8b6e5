"""What an entry of the catalogue is, and how a finding's remedies become its `fix`."""

from collections.abc import Callable, Mapping
from enum import Enum, auto

from msgspec.structs import asdict, replace

from xla_callbacks.schema.findings import Finding, Remedy
from xla_callbacks.schema.names import RuntimeName, Trainer

# A template over the fields of a `Remedy`, such as "raise it to {value}", or a function of one.
Wording = str | Callable[[Remedy], str]

ENTRIES: dict[str, "Advice"] = {}  # by action; the other files of this folder fill it


class Untestable(Enum):
    """Why no test applies an entry. Every other one has a test that follows it as printed."""

    WHERE_TO_LOOK = auto()
    NO_CURE = auto()  # it says that we know none
    NEEDS_HARDWARE = auto()


class Advice:
    """One cure, with its words for each trainer that needs its own. Calling it gives a `Remedy`.

    Words that name torch_xla need others for the torch runtime: `on_torch`, for all trainers or by trainer.
    """

    def __init__(
        self,
        action: str,
        wording: Wording,
        *,
        lightning: Wording | None = None,
        huggingface: Wording | None = None,
        accelerate: Wording | None = None,
        on_torch: Wording | Mapping[Trainer, Wording] | None = None,
        untestable: Untestable | None = None,
    ) -> None:
        assert action not in ENTRIES, action
        own = {Trainer.LIGHTNING: lightning, Trainer.HUGGINGFACE: huggingface, Trainer.ACCELERATE: accelerate}
        self.action, self.untestable = action, untestable
        self.wordings = {Trainer.LOOP: wording} | {trainer: words for trainer, words in own.items() if words}
        self.torch_wordings = on_torch if isinstance(on_torch, Mapping) else on_torch and {Trainer.LOOP: on_torch}
        ENTRIES[action] = self

    def __call__(
        self,
        target: str | None = None,
        value: int | float | str | tuple[int, ...] | None = None,
        *,
        current: int | float | str | None = None,
        graphs_left: int | None = None,
        padding_fraction: float | None = None,
    ) -> Remedy:
        return Remedy(self.action, target, value, current, graphs_left, padding_fraction)


def words_for(remedy: Remedy, trainer: Trainer, runtime: RuntimeName = RuntimeName.XLA) -> str:
    entry = ENTRIES[remedy.action]
    wordings = entry.torch_wordings if runtime is RuntimeName.TORCH and entry.torch_wordings else entry.wordings
    wording = wordings.get(trainer, wordings[Trainer.LOOP])
    return wording.format_map(asdict(remedy)) if isinstance(wording, str) else wording(remedy)


def worded(finding: Finding, trainer: Trainer, runtime: RuntimeName = RuntimeName.XLA) -> Finding:
    """`finding` with its `fix`. One that another release wrote keeps the words that it has."""
    if not finding.remedies or any(remedy.action not in ENTRIES for remedy in finding.remedies):
        return finding
    return replace(finding, fix="; ".join(words_for(remedy, trainer, runtime) for remedy in finding.remedies))
