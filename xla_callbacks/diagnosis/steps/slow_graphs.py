"""A single compile or execution that takes very long."""

from xla_callbacks.base.text import duration
from xla_callbacks.diagnosis.advice import graphs as advice
from xla_callbacks.diagnosis.steps.evidence import Evidence
from xla_callbacks.schema.findings import Finding
from xla_callbacks.schema.names import Kind, Severity


def slow_compile(evidence: Evidence) -> list[Finding]:
    slow = evidence.slow_compiles
    if not slow.count:
        return []
    return [
        Finding(
            Kind.SLOW_COMPILE,
            Severity.WARNING,
            f"one graph took {duration(slow.longest)} to compile",
            remedies=(advice.CACHE_AND_SHORTEN(),),
            count=slow.count,
            seconds_lost=slow.seconds,
            cost_method="the time of those compiles, which a cache saves in every later run",
            first_step=slow.first_step,
        )
    ]


def slow_execution(evidence: Evidence) -> list[Finding]:
    slow = evidence.slow_executions
    if not slow.count:
        return []
    return [
        Finding(
            Kind.SLOW_EXECUTION,
            Severity.WARNING,
            f"one graph ran for {duration(slow.longest)} on the device, not counting its time in the queue",
            remedies=(advice.LOOK_AT_TOP_OPS(),),
            count=slow.count,
            first_step=slow.first_step,
        )
    ]
