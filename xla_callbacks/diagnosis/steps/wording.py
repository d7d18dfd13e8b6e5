"""What the rules share: sites from observations, severities and phrases."""

from collections import Counter
from collections.abc import Iterable

from xla_callbacks.base.text import counted
from xla_callbacks.diagnosis.steps.evidence import Evidence
from xla_callbacks.diagnosis.steps.occurrences import Occurrences
from xla_callbacks.probes import stacks
from xla_callbacks.probes.observations import Observation
from xla_callbacks.schema.findings import Site
from xla_callbacks.schema.names import Severity

_MAX_SITES = 10
_NEARLY_WHOLE = 0.05


def sites_of(observations: Iterable[Observation]) -> list[Site]:
    """One site for each of the user's lines: the most frequent first, and among equals the slowest."""
    counts: Counter[tuple] = Counter()
    seconds: dict[tuple, float] = {}
    examples: dict[tuple, stacks.Stack] = {}
    for observation in observations:
        key = stacks.split(observation.stack)[1], stacks.library_function(observation.stack)
        counts[key] += observation.count
        seconds[key] = seconds.get(key, 0.0) + observation.seconds
        examples.setdefault(key, observation.stack)
    ranked = sorted(counts, key=lambda key: (is_backward(examples[key]), -counts[key], -seconds[key]))[:_MAX_SITES]
    return [site for key in ranked if (site := stacks.site(examples[key], counts[key], key[1]))]


def is_backward(stack: stacks.Stack) -> bool:
    """Such a line comes last, since it only does again what a line of the forward pass asked for."""
    return bool(stack) and stack[0].module.startswith("torch.autograd")


def by_cost(evidence: Evidence, seconds_lost: float | None) -> Severity:
    """For a fault that is worth a warning in any case."""
    is_large = (seconds_lost or 0.0) >= evidence.thresholds.critical_fraction * evidence.totals.seconds > 0
    return Severity.CRITICAL if is_large else Severity.WARNING


def some_of_the_steps(evidence: Evidence, steps: int) -> str:
    """'37 of 40 steps'."""
    return f"{steps:,} of {counted(evidence.steps, *evidence.noun)}"


def in_which_steps(evidence: Evidence, seen: Occurrences) -> str:
    """'in every step', 'in every step from 301 on', 'in 16 of 64 steps'."""
    first, last, noun = seen.first_step or 0, seen.last_step or 0, evidence.noun[0]
    if seen.steps <= last - first or seen.steps < 3:
        return f"in {some_of_the_steps(evidence, seen.steps)}"
    if last < evidence.last_step:
        return f"in every {noun} from {first} to {last}"
    return f"in every {noun}" + (f" from {first} on" if first != evidence.first_step else "")


def how_often(evidence: Evidence, seen: Occurrences, count: int) -> str:
    """'once in every step', 'twice per step, in 16 of 64 steps', '15 times in all, in 8 of 63 steps'."""
    each, where, noun = count / max(seen.steps, 1), in_which_steps(evidence, seen), evidence.noun[0]
    whole = max(1, round(each))
    times = {1: "once", 2: "twice"}.get(whole, f"{whole:,} times")
    if where.startswith("in every"):
        return f"{'' if abs(each - whole) < _NEARLY_WHOLE else 'about '}{times} {where}"
    if each == 1:
        return where
    return f"{times} per {noun}, {where}" if each == whole else f"{count:,} times in all, {where}"
