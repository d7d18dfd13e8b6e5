"""A rate that has fallen and stays down."""

from xla_callbacks.base.text import duration, percent
from xla_callbacks.diagnosis.advice import pace as advice
from xla_callbacks.diagnosis.steps import wording
from xla_callbacks.diagnosis.steps.evidence import Evidence
from xla_callbacks.schema.findings import Finding
from xla_callbacks.schema.names import STEP_PARTS, Kind, Part, Phase, Severity

_CURES = {
    Part.INPUT: advice.CHECK_DATA_SOURCE,
    Part.TRANSFER: advice.CHECK_COPIES,
    Part.TRACING: advice.CHECK_PYTHON,
    Part.COMPILE: advice.CHECK_NEW_GRAPHS,
    Part.DEVICE_WAIT: advice.COMPARE_TRACES,
}


def find(evidence: Evidence) -> list[Finding]:
    trend = next((trend for trend in evidence.rates.values() if trend.found), None)
    if trend is None or evidence.phase is not Phase.TRAIN:
        return []
    before, after = trend.before, trend.after
    kept = trend.seconds_per_unit(before) / trend.seconds_per_unit(after)
    per_step = {part: (before.spent(part) / before.steps, after.spent(part) / after.steps) for part in STEP_PARTS}
    part = max(per_step, key=lambda name: per_step[name][1] - per_step[name][0])
    was, now = per_step[part]
    lost = after.seconds * (1 - kept)
    return [
        Finding(
            Kind.SLOWDOWN,
            Severity.INFO if trend.recovered else wording.by_cost(evidence, lost),
            f"the rate fell by {percent(1 - kept)} from step {trend.first_step} on: "
            f"{evidence.setup.label_of(part)} grew from {duration(was)} to {duration(now)} a step",
            remedies=(_CURES[part](),),
            count=after.steps,
            seconds_lost=lost,
            cost_method="the slow steps' time, less what they would have taken at the earlier rate",
            first_step=trend.first_step,
            stopped_step=trend.last_step if trend.recovered else None,
            details={"part": part},
        )
    ]
